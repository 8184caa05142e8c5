"""The layout of the row of floats that a device reduction returns for one tensor."""

import math
from enum import IntEnum

import numpy as np

from .spec import Array


class Column(IntEnum):
    """The minimum, the maximum and the sums cover the finite values only."""

    MIN = 0
    MAX = 1
    SUM = 2
    SUM_OF_SQUARES = 3
    NAN_COUNT = 4
    POSITIVE_INF_COUNT = 5
    NEGATIVE_INF_COUNT = 6
    NEGATIVE_COUNT = 7
    ZERO_COUNT = 8
    COUNT = 9


EMPTY_ROW = (math.inf, -math.inf) + (0.0,) * (len(Column) - 2)

# Outside these bounds float32 squares overflow or underflow, so float64 is used.
MIN_FLOAT32_PEAK = 1e-15
MAX_FLOAT32_SQUARES = 1e37


STATISTICS_DTYPE = np.dtype(
    [(name, "<f8") for name in ("rms", "mean", "min", "max")] + [("nans", "<i8"), ("infs", "<i8")]
)


def to_statistics(rows: Array) -> Array:
    """Convert rows to `STATISTICS_DTYPE`. As in NumPy, NaNs and infinities propagate."""
    statistics = np.empty(len(rows), STATISTICS_DTYPE)
    nans, counts = rows[:, Column.NAN_COUNT], rows[:, Column.COUNT]
    high = np.where(nans, np.nan, np.where(rows[:, Column.POSITIVE_INF_COUNT], np.inf, 0))
    low = np.where(nans, np.nan, np.where(rows[:, Column.NEGATIVE_INF_COUNT], -np.inf, 0))
    with np.errstate(all="ignore"):
        statistics["rms"] = np.sqrt(rows[:, Column.SUM_OF_SQUARES] / counts) + (high - low)
        statistics["mean"] = rows[:, Column.SUM] / counts + (high + low)
    statistics["min"] = np.where(low, low, rows[:, Column.MIN])
    statistics["max"] = np.where(high, high, rows[:, Column.MAX])
    statistics["nans"] = nans
    statistics["infs"] = rows[:, Column.POSITIVE_INF_COUNT] + rows[:, Column.NEGATIVE_INF_COUNT]
    return statistics
