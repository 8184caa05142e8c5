"""Summaries and startup

Summaries of normally distributed values, and a whole run of the executable on a small log. Our time
and memory include the snapshot that `tl.tensor` takes of an array.
"""

import subprocess
import tracemalloc

import numpy as np
from lovely_numpy import lovely

import tensorlog_nb as tl
from tests.tools import TENSORLOG

from .measure import format_ms, format_peer_time, measure_medians, print_table, run_python


def run(logs):
    cases = [(dtype, size) for size in (10**6, 10**8) for dtype in ("float32", "int64")]
    print_table(
        "Summaries",
        ["values", "`summary()`", "lovely-numpy", "our memory"],
        map(_measure_summary, cases),
    )
    ours, numpy = measure_medians(
        lambda: subprocess.check_output([TENSORLOG, "info", tl.sample()]),
        lambda: run_python("import numpy"),
        rounds=15,
    )
    columns = ["`tensorlog info`", '`python -c "import numpy"`', "ratio"]
    print_table(
        "The executable", columns, [[format_ms(ours), format_ms(numpy), f"{ours / numpy:.2f}"]]
    )


def _measure_summary(case):
    dtype, size = case
    array = (100 * np.random.default_rng(0).standard_normal(size, np.float32)).astype(dtype)
    ours, theirs = measure_medians(
        lambda: repr(tl.tensor(array).summary()),
        lambda: lovely(array),
        rounds=15 if size < 10**7 else 5,
    )
    tracemalloc.start()
    tl.tensor(array).summary()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return (
        f"{size:,} {dtype}",
        format_ms(ours),
        format_peer_time(theirs, ours),
        f"{peak / 1e6:.1f} MB",
    )
