"""Diffs

`tl.diff` computes in float64, where the NumPy formulas compute in float32 on whole arrays. Each has
its best of five runs, since the time of the formulas varies widely with page faults.
"""

import timeit

import numpy as np

import tensorlog_nb as tl

from .measure import (
    format_ms,
    format_peer_time,
    measure_peak_megabytes,
    print_table,
)

SETUP_CODE = """
import numpy as np, tensorlog_nb as tl
a = np.random.default_rng(0).standard_normal({}, np.float32)
b = a * np.float32(1.001)
repr(tl.diff(a[:9], b[:9]))
"""


def run(logs):
    columns = ["float32 values", "`tl.diff`", "NumPy's formulas", "our memory beyond the arrays"]
    print_table("Arrays", columns, map(_measure_diff, (10**7, 10**8)))


def _measure_diff(value_count):
    a = np.random.default_rng(0).standard_normal(value_count, np.float32)
    b = a * np.float32(1.001)

    def compute_with_numpy():
        errors = np.abs(b - a)
        with np.errstate(all="ignore"):
            relative_errors = errors / np.abs(a)
        signal = a @ a
        return (
            errors.argmax(),
            relative_errors.argmax(),
            a @ b / np.sqrt(signal * (b @ b)),
            10 * np.log10(signal / (errors @ errors)),
            np.count_nonzero(errors > 1e-8 + 1e-5 * np.abs(a)),
        )

    calls = lambda: tl.diff(a, b).to_records(), compute_with_numpy
    ours, theirs = (min(timeit.repeat(call, number=1, repeat=5)) for call in calls)
    setup_code = SETUP_CODE.format(value_count)
    peak, baseline = map(measure_peak_megabytes, (f"{setup_code}repr(tl.diff(a, b))", setup_code))
    times = format_ms(ours), format_peer_time(theirs, ours)
    return f"{value_count:,}", *times, f"{peak - baseline:.0f} MB"
