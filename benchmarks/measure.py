"""Timing, and the tables that report it."""

import statistics
import subprocess
import sys
import time

SLOW_SECONDS = 2

# `ru_maxrss` would start from the size of the parent process; VmHWM does not.
_PRINT_PEAK_CODE = (
    "\nimport re; print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])"
)


def measure_medians(*functions, rounds=5):
    """Return each function's median seconds. They alternate, after one warm-up round.

    A function whose first timed run exceeds `SLOW_SECONDS` is not repeated.
    """
    for function in functions:
        function()
    times = [[measure_seconds(function)] for function in functions]
    for _ in range(rounds - 1):
        for function, seconds in zip(functions, times, strict=True):
            if seconds[0] <= SLOW_SECONDS:
                seconds.append(measure_seconds(function))
    return list(map(statistics.median, times))


def run_python(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True)


def measure_peak_megabytes(code):
    """Return the peak resident memory of a new interpreter that runs `code`."""
    return int(run_python(code + _PRINT_PEAK_CODE).split()[-1]) * 1024 / 1e6


def format_ms(seconds):
    return f"{seconds * 1000:,.{0 if seconds >= 0.1 else 1}f} ms"


def format_peer_time(peer, ours):
    return f"{format_ms(peer)} ({peer / ours:.{0 if peer > 20 * ours else 1}f}×)"


def print_table(title, columns, rows):
    print(f"\n### {title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def measure_seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start
