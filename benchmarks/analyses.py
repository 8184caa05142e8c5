"""Analyses

From a file to a result. For the quantiles, NumPy has the array in memory already.
"""

import numpy as np
import pandas as pd

import tensorlog_nb as tl
from tests.logs import encode_log

from . import baseline
from .logs import MB
from .measure import (
    format_ms,
    format_peer_time,
    measure_medians,
    measure_peak_megabytes,
    measure_seconds,
    print_table,
)

QUERY = "cost_estimate > 100 and callee_users != inlining_default"


def run(logs):
    path = logs.write_by_length("inline", 1_000_000)

    def read_frame():
        return pd.DataFrame(
            {name: a.ravel() for name, a in baseline.read(path)["features"].items()}
        )

    where, describe, check, to_numpy = measure_medians(
        lambda: tl.load(path).where(QUERY),
        lambda: tl.load(path).describe(),
        lambda: tl.load(path).check(),
        lambda: tl.load(path).to_numpy(),
        rounds=3,
    )
    peer_where = measure_seconds(lambda: read_frame().query(QUERY))
    peer_describe = measure_seconds(lambda: read_frame().describe())
    rows = [
        [
            "`where`",
            format_ms(where),
            f"NumPy loop and pandas: {format_peer_time(peer_where, where)}",
        ],
        [
            "`describe`",
            format_ms(describe),
            f"NumPy loop and pandas: {format_peer_time(peer_describe, describe)}",
        ],
        [
            "`check`",
            format_ms(check),
            f"our `load().to_numpy()`: {format_peer_time(to_numpy, check)}",
        ],
    ]
    print_table(
        "Queries and statistics", ["1,000,000 inliner observations", "ours", "against"], rows
    )
    columns = ["100 MB of continuous", "`load().describe()`", "`np.quantile`, `mean` and `std`"]
    print_table(
        "Exact quantiles",
        columns,
        (_measure_quantiles(logs, dtype) for dtype in ("float32", "float64")),
    )
    large = str(logs.write_by_size("inline", 2000 * MB))
    calls = [f"where({QUERY!r})", "describe()", "check()"]
    peaks = (
        measure_peak_megabytes(f"import tensorlog_nb as tl; tl.load({large!r}).{c}") for c in calls
    )
    print_table(
        "Peak memory on 2 GB",
        ["`where`", "`describe`", "`check`"],
        [[f"{p:.0f} MB" for p in peaks]],
    )


def _measure_quantiles(logs, dtype):
    """Time `describe`, which reads the file, beside NumPy with the array already in memory."""
    shape = (100 * MB // (1000 * np.dtype(dtype).itemsize), 1000)
    values = np.random.default_rng(0).standard_normal(shape, dtype)
    (path := logs.temporary_directory / dtype).write_bytes(encode_log({"x": values}))
    ours, peer = measure_medians(
        lambda: tl.load(path).describe(),
        lambda: (np.quantile(values, [0.25, 0.5, 0.75]), values.mean(), values.std()),
    )
    return dtype, format_ms(ours), format_peer_time(peer, ours)
