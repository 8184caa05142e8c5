"""Statistics that never overflow, are computed in bounded memory, and merge exactly."""

import math
from dataclasses import dataclass, field, replace
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from ..errors import UsageError
from ..runtime.threads import map_in_order
from .device_array import DeviceArray
from .extent import Extent, compute_offsets, get_unmasked_values, split_finite
from .result import Displayable
from .slabs import SLAB_ELEMENTS, TASK_ELEMENTS, iter_slabs
from .spec import Array
from .statistics_row import Column
from .sums import compute_dot_product, compute_sum

# With smaller slabs, threads lose more time exchanging the GIL than they gain in the CPU cache.
SUMMARY_SLAB_ELEMENTS = 2 * SLAB_ELEMENTS


@dataclass(frozen=True, repr=False)
class Summary(Displayable):
    """Six disjoint counts, and the range, mean and standard deviation of the finite values.

    >>> summary = tl.tensor([-1.0, 0.0, 4.0, np.nan]).summary()
    >>> summary.negative, summary.zero, summary.positive, summary.nan, summary.mean
    (1, 1, 1, 1, 1.0)
    """

    extent: Extent = field(default_factory=Extent)
    negative: int = 0
    zero: int = 0
    masked: int = 0
    sum: Fraction = Fraction()
    sum_of_squares: Fraction = Fraction()

    @classmethod
    def from_values(cls, values: Array | DeviceArray) -> Summary:
        if not is_real(values.dtype):
            raise UsageError(f"A summary requires real numbers, got dtype {values.dtype}.")
        if isinstance(values, DeviceArray):
            return _summarize_on_device(values)
        if values.size <= SUMMARY_SLAB_ELEMENTS:
            return _summarize_slab(values)

        def summarize_task(task: Array) -> Summary:
            return sum(map(_summarize_slab, iter_slabs(task, SUMMARY_SLAB_ELEMENTS)), cls())

        return sum(map_in_order(summarize_task, iter_slabs(values, TASK_ELEMENTS)), cls())

    @classmethod
    def from_counts(cls, distinct: Array, counts: Array) -> Summary:
        """Summarize the sorted, finite values `distinct`, each repeated `counts` times."""
        if not len(distinct):
            return cls()
        extent = Extent(int(counts.sum()), min=distinct[0], max=distinct[-1])
        negative, zero = (int(counts[flags].sum()) for flags in (distinct < 0, distinct == 0))
        return cls(extent, negative, zero, 0, *_compute_sums(distinct, extent, counts))

    @property
    def total(self) -> int:
        """The number of unmasked values."""
        return self.extent.count

    @property
    def nan(self) -> int:
        """The number of NaNs."""
        return self.extent.nan

    @property
    def negative_inf(self) -> int:
        """The number of values that are -inf."""
        return self.extent.negative_inf

    @property
    def positive_inf(self) -> int:
        """The number of values that are +inf."""
        return self.extent.positive_inf

    @property
    def positive(self) -> int:
        """The number of finite values greater than zero."""
        return self.extent.finite - self.negative - self.zero

    @property
    def min(self) -> Any:
        """The smallest finite value, in the values' dtype, or None if there is none."""
        return self.extent.min

    @property
    def max(self) -> Any:
        """The largest finite value, in the values' dtype, or None if there is none."""
        return self.extent.max

    @property
    def mean(self) -> float | None:
        """The mean of the finite values, or None if there are none."""
        return float(self.sum / self.extent.finite) if self.extent.finite else None

    @property
    def std(self) -> float | None:
        """The population standard deviation of the finite values, or None if there are none."""
        if not (count := self.extent.finite):
            return None
        variance = max(self.sum_of_squares / count - (self.sum / count) ** 2, Fraction())
        # The variance can overflow a float although its square root does not.
        return float((Decimal(variance.numerator) / variance.denominator).sqrt())

    def to_dict(self) -> dict[str, Any]:
        """Return the statistics as Python numbers. Booleans have only true and false counts."""
        total = {"total": self.total} | ({"masked": self.masked} if self.masked else {})
        if isinstance(self.min, np.bool_):
            return {"false": self.zero, "true": self.positive} | total
        counts = {"nan": self.nan, "-inf": self.negative_inf, "neg": self.negative}
        counts |= {"zero": self.zero, "pos": self.positive, "+inf": self.positive_inf}
        low, high = (None if bound is None else bound.item() for bound in (self.min, self.max))
        return counts | total | {"min": low, "max": high, "mean": self.mean, "std": self.std}

    def __add__(self, other: Summary) -> Summary:
        return Summary(**{name: value + vars(other)[name] for name, value in vars(self).items()})


def is_real(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def _summarize_slab(slab: Array) -> Summary:
    values = get_unmasked_values(slab)
    extent, finite = split_finite(values)
    masked_count = slab.size - values.size
    if not finite.size:
        return Summary(extent, masked=masked_count)
    negative = int(np.count_nonzero(finite < 0)) if extent.min < 0 else 0
    zero = int(np.count_nonzero(finite == 0)) if extent.min <= 0 <= extent.max else 0
    return Summary(extent, negative, zero, masked_count, *_compute_sums(finite, extent))


def _summarize_on_device(values: DeviceArray) -> Summary:
    row, origin = values.reduce_statistics(), 0
    non_finite = Column.NAN_COUNT, Column.NEGATIVE_INF_COUNT, Column.POSITIVE_INF_COUNT
    extent = Extent(values.size, *(int(row[column]) for column in non_finite))
    if not extent.finite:
        return Summary(extent)
    low, high = (values.dtype.type(row[column]) for column in (Column.MIN, Column.MAX))
    extent = replace(extent, min=low, max=high)
    negative, zero = int(row[Column.NEGATIVE_COUNT]), int(row[Column.ZERO_COUNT])
    # If the variance is tiny next to the mean square, it is lost in the rounding of the sums.
    if row[Column.SUM] ** 2 / extent.finite > (1 - 1e-4) * row[Column.SUM_OF_SQUARES]:
        row = values.reduce_statistics(origin := _choose_origin(extent))
    total, squares = (
        Fraction(row[column].item()) for column in (Column.SUM, Column.SUM_OF_SQUARES)
    )
    return Summary(extent, negative, zero, 0, *_shift_sums(total, squares, origin, extent.finite))


def _choose_origin(extent: Extent) -> Any:
    """Return the point of the range nearest to zero. Sums about it lose the least precision."""
    return min(max(0, extent.min.item()), extent.max.item())


def _compute_sums(
    finite: Array, extent: Extent, counts: Array | None = None
) -> tuple[Fraction, Fraction]:
    """Return the sum and the sum of squares."""
    origin = _choose_origin(extent)
    offsets = compute_offsets(finite, origin)
    exponent = math.frexp(max(extent.max.item() - origin, origin - extent.min.item()))[1]
    if is_scaled := abs(exponent) > 400:
        offsets = np.ldexp(offsets, -exponent)
    weighted_offsets = offsets if counts is None else offsets * counts
    total, squares = map(
        Fraction, (compute_sum(weighted_offsets), compute_dot_product(weighted_offsets, offsets))
    )
    if is_scaled:
        total, squares = total * Fraction(2) ** exponent, squares * Fraction(4) ** exponent
    return _shift_sums(total, squares, origin, extent.finite)


def _shift_sums(
    total: Fraction, squares: Fraction, origin: Any, count: int
) -> tuple[Fraction, Fraction]:
    """Convert the sums of `count` offsets from `origin` to sums of the values."""
    if not origin:
        return total, squares
    base = Fraction(origin)
    return count * base + total, count * base**2 + 2 * base * total + squares
