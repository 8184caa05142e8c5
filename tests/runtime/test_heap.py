import os
import subprocess
import sys

COUNT_PAGE_FAULTS = """
import resource
import numpy as np
from tensorlog_nb.runtime.heap import reserve_heap

def count_page_faults():
    start = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(50):
        np.ones(1 << 20, np.uint8)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - start

with reserve_heap():
    print(count_page_faults())
print(count_page_faults())
"""


def test_freed_memory_is_reused_under_dask_settings_only_inside_the_block():
    environment = os.environ | {"MALLOC_TRIM_THRESHOLD_": "65536"}
    output = subprocess.check_output([sys.executable, "-c", COUNT_PAGE_FAULTS], env=environment)
    inside_count, after_count = map(int, output.split())
    assert inside_count < after_count / 10
