"""Reading

From a file to arrays, and to an overview. The NumPy loop is `benchmarks/baseline.py`, with its
best of up to three runs, and `fromfile` only copies the bytes. A saved selection has ids with gaps,
which need a slower scan.
"""

import gzip
import json
import statistics
from functools import partial

import numpy as np
from compilerinterface import log_reader as bridge

import tensorlog_nb as tl

from . import baseline
from .logs import MB, SHORT_CONTEXTS
from .measure import (
    SLOW_SECONDS,
    format_ms,
    format_peer_time,
    measure_medians,
    measure_peak_megabytes,
    measure_seconds,
    print_table,
    run_python,
)

LOG_NAMES = ["inline", "evict-scored", "priority", SHORT_CONTEXTS, "priority-scored"]
GAPPED = "inline, ids with gaps"
LOAD_EXT = """
import time, numpy, IPython
shell = IPython.InteractiveShell.instance()
start = time.perf_counter()
shell.run_line_magic("load_ext", "tensorlog_nb")
print(time.perf_counter() - start)
"""


def run(logs):
    columns = [
        "100 MB of",
        "`load().to_numpy()`",
        "NumPy loop",
        "compilerinterface, scaled from 5 MB",
        "`fromfile`",
    ]
    print_table("Arrays", columns, (_measure_to_numpy(name, logs) for name in [*LOG_NAMES, GAPPED]))
    columns = ["100 MB, gzipped, of", "`load().to_numpy()`", "`gzip.open().read()` alone"]
    print_table("Compressed logs", columns, (_measure_gzip(name, logs) for name in LOG_NAMES[:2]))
    columns = ["1 GB of", "load and overview", "NumPy loop, only reading", "our peak memory"]
    print_table(
        "Overview", columns, [_measure_overview(logs.write_by_size("evict-scored", 1000 * MB))]
    )
    seconds = statistics.median(float(run_python(LOAD_EXT)) for _ in range(7))
    print_table("Startup", ["`%load_ext`, with NumPy imported"], [[format_ms(seconds)]])


def _make_log(name, size, logs):
    if name != GAPPED:
        return logs.write_by_size(name, size)
    tl.load(logs.write_by_size("inline", 2 * size))[::2].save(
        path := logs.temporary_directory / f"gaps-{size}.log"
    )
    return path


def _measure_to_numpy(name, logs):
    path, small_path = (_make_log(name, size, logs) for size in (100 * MB, 5 * MB))
    ours, raw = measure_medians(
        lambda: tl.load(path).to_numpy(), lambda: np.fromfile(path, np.uint8), rounds=7
    )
    loop = _measure_loop(path)
    peer = measure_seconds(lambda: _read_with_bridge(small_path))
    peer *= path.stat().st_size / small_path.stat().st_size
    return (
        name,
        format_ms(ours),
        format_peer_time(loop, ours),
        format_peer_time(peer, ours),
        format_peer_time(raw, ours),
    )


def _measure_loop(path):
    """Return the best of up to three runs of the NumPy loop, which needs no warm-up."""
    read = partial(baseline.read, path)
    if (seconds := measure_seconds(read)) > SLOW_SECONDS:
        return seconds
    return min(seconds, measure_seconds(read), measure_seconds(read))


def _measure_gzip(name, logs):
    path = logs.temporary_directory / f"{name}.gz"
    path.write_bytes(gzip.compress(logs.write_by_size(name, 100 * MB).read_bytes(), 6))

    def decompress():
        with gzip.open(path) as file:
            file.read()

    ours, peer = measure_medians(lambda: tl.load(path).to_numpy(), decompress, rounds=3)
    return name, format_ms(ours), format_peer_time(peer, ours)


def _read_with_bridge(path):
    """Read with the peer's functions. Its `read_stream` mistakes event lines for tensor data."""
    with path.open("rb") as file:
        features, score, _ = bridge.read_header(file)
        for line in file:
            if "context" not in (event := json.loads(line)):
                for spec in features if "observation" in event else [score]:
                    bridge.read_tensor(file, spec)
                file.readline()


def _measure_overview(path):
    (ours,) = measure_medians(lambda: tl.load(path)._repr_html_(), rounds=3)
    loop = _measure_loop(path)
    peak = measure_peak_megabytes(
        f"import tensorlog_nb as tl; tl.load({str(path)!r})._repr_html_()"
    )
    return "evict-scored", format_ms(ours), format_peer_time(loop, ours), f"{peak:.0f} MB"
