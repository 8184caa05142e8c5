"""The range of an array and its non-finite counts, which are exact and can be merged."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .spec import Array


@dataclass(frozen=True)
class Extent:
    """`min` and `max` are NumPy scalars of the values' dtype, or None if no value is finite."""

    count: int = 0
    nan: int = 0
    negative_inf: int = 0
    positive_inf: int = 0
    min: Any = None
    max: Any = None

    @classmethod
    def from_values(cls, values: Array) -> Extent:
        return split_finite(values)[0]

    @property
    def inf(self) -> int:
        return self.negative_inf + self.positive_inf

    @property
    def non_finite(self) -> int:
        return self.nan + self.inf

    @property
    def finite(self) -> int:
        return self.count - self.non_finite

    @property
    def is_constant(self) -> bool:
        return bool(self.count and not self.non_finite and self.min == self.max)

    def __add__(self, other: Extent) -> Extent:
        bounds = [
            bound for bound in (self.min, self.max, other.min, other.max) if bound is not None
        ]
        return Extent(
            self.count + other.count,
            self.nan + other.nan,
            self.negative_inf + other.negative_inf,
            self.positive_inf + other.positive_inf,
            min(bounds, default=None),
            max(bounds, default=None),
        )


def get_unmasked_values(values: Array) -> Array:
    """Return the unmasked values as a 1-D array."""
    # np.ma.compressed would first convert a plain array to a masked one.
    return np.asarray(
        values.compressed() if isinstance(values, np.ma.MaskedArray) else values.ravel()
    )


def split_finite(values: Array) -> tuple[Extent, Array]:
    """Return the extent of `values`, and their finite subset."""
    if not values.size:
        return Extent(), values
    low, high = values.min(), values.max()
    if values.dtype.kind != "f" or (-np.inf < low and high < np.inf):
        return Extent(values.size, min=low, max=high), values
    is_finite = np.isfinite(values)
    finite, non_finite = values[is_finite], values[~is_finite]
    negative, positive = (int(np.count_nonzero(non_finite == inf)) for inf in (-np.inf, np.inf))
    bounds = (finite.min(), finite.max()) if finite.size else (None, None)
    nan_count = non_finite.size - negative - positive
    return Extent(values.size, nan_count, negative, positive, *bounds), finite


def compute_offsets(values: Array, origin: Any) -> Array:
    """Return `values - origin` as float64. Large integers are subtracted before rounding."""
    if origin == 0:
        return np.asarray(values, np.float64)
    if values.dtype.kind == "f" or values.dtype.itemsize < 8 or abs(int(origin)) < 2**52:
        with np.errstate(invalid="ignore"):
            return np.asarray(np.subtract(values, float(origin), dtype=np.float64))
    base = values.dtype.type(origin)
    positive_offsets, negative_offsets = (
        np.asarray(delta).view(np.uint64) for delta in (values - base, base - values)
    )
    return np.where(values >= base, positive_offsets, -negative_offsets.astype(np.float64))
