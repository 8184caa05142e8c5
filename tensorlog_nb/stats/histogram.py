"""Bin selection, and histograms whose counts merge across chunks."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays.extent import Extent, compute_offsets
from ..arrays.slabs import SLAB_ELEMENTS, iter_slabs
from ..arrays.spec import Array
from ..runtime.threads import map_in_order


@dataclass(frozen=True, eq=False)
class Bins:
    """Edge `e` denotes `origin + e * unit`, so that 2**60 + 1 and 1e308 stay representable."""

    edges: Array
    origin: Any = 0
    unit: float = 1.0
    knee: float | None = None
    """For geometric bins, the distance from zero at which they begin to widen."""

    @classmethod
    def make_linear(cls, extent: Extent, bin_count: int) -> Bins:
        """Return at most `bin_count` equal bins. Bins of integers have an integer width."""
        low, high = (0, 0) if extent.min is None else (extent.min.item(), extent.max.item())
        origin, unit = _choose_origin_and_unit(low, high)
        first, last = (low - origin) / unit, (high - origin) / unit
        if isinstance(low, int):
            width = -(-(high - low + 1) // bin_count)
            steps = np.arange((high - low) // width + 2)
            return cls(first - 0.5 + steps * float(width), origin)
        if low == high:
            half_width = max(0.5, abs(first) / 16)
            return cls(np.array([first - half_width, first + half_width]), origin, unit)
        return cls(np.linspace(first, last, bin_count + 1), origin, unit)

    @classmethod
    def from_sample(
        cls, extent: Extent, bin_count: int, sample: Array, is_geometric: bool | None
    ) -> Bins:
        if is_geometric is None:
            is_geometric = _is_heavy_tailed(extent, sample)
        return (
            cls._make_geometric(extent, bin_count, sample)
            if is_geometric
            else cls.make_linear(extent, bin_count)
        )

    @classmethod
    def _make_geometric(cls, extent: Extent, bin_count: int, sample: Array) -> Bins:
        """Return bins of equal width on a logarithmic axis that is linear around zero."""
        linear = cls.make_linear(extent, bin_count)
        magnitudes = np.abs(sample[np.isfinite(sample) & (sample != 0)])
        if linear.origin or len(linear) < bin_count // 2 or not magnitudes.size:
            return linear
        is_integer = extent.min.dtype.kind != "f"
        first, last = linear.edges[0], extent.max.item() + 0.5 if is_integer else linear.edges[-1]
        small_magnitude = max(
            np.quantile(magnitudes, 0.02, method="lower") / linear.unit, (last - first) * 1e-40
        )
        knee = 10.0 ** math.floor(math.log10(small_magnitude))
        start, stop = math.asinh(first / knee), math.asinh(last / knee)
        inner_edges = knee * np.sinh(np.linspace(start, stop, bin_count + 1))
        inner_edges = np.floor(inner_edges[1:-1]) + 0.5 if is_integer else inner_edges[1:-1]
        return cls(np.unique([first, *inner_edges, last]), 0, linear.unit, knee)

    def __len__(self) -> int:
        return len(self.edges) - 1

    def to_coordinates(self, finite: Array) -> Array:
        offsets = compute_offsets(finite, self.origin)
        return offsets if self.unit == 1 else offsets / self.unit

    def get_bin_indices(self, finite: Array) -> Array:
        """Return the bin of each value. The last bin includes its upper edge."""
        return np.asarray(self.edges[1:-1].searchsorted(self.to_coordinates(finite), "right"))

    def count(self, values: Array) -> Array:
        """Return the number of finite values in each bin."""
        if values.size > SLAB_ELEMENTS:
            return np.asarray(sum(map_in_order(self.count, iter_slabs(values))))
        finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values.ravel()
        # A vectorized sort is faster than a binary search per value.
        sorted_coordinates = self.to_coordinates(np.sort(finite))
        boundaries = sorted_coordinates.searchsorted(self.edges[1:-1])
        return np.diff(np.concatenate(([0], boundaries, [finite.size])))


@dataclass(frozen=True, eq=False)
class ValueHistogram:
    """`extent` covers every value. `counts` covers one finite value in `stride`."""

    extent: Extent
    bins: Bins
    counts: Array
    stride: int = 1

    @classmethod
    def from_sample(
        cls, extent: Extent, sample: Array, stride: int, bin_count: int
    ) -> ValueHistogram:
        bins = Bins.make_linear(extent, bin_count)
        counts = bins.count(sample)
        if extent.finite:
            # A sample can miss the extremes, which the extent guarantees.
            counts[[0, -1]] = np.maximum(counts[[0, -1]], 1)
        return cls(extent, bins, counts, stride)


def _is_heavy_tailed(extent: Extent, sample: Array) -> bool:
    """Return whether most nonzero values would fall into one or two linear bins."""
    finite = sample[np.isfinite(sample) & (sample != 0)]
    if finite.size < 10:
        return False
    low, high = np.quantile(finite, [0.1, 0.9], method="nearest")
    max_magnitude = max(abs(low), abs(high))
    return bool(max_magnitude < float(extent.max) / 20 - float(extent.min) / 20)


def compute_sample_stride(total: int, max_size: int, period: int) -> int:
    """Return a stride that samples at most `max_size` values and is coprime with `period`."""
    stride = max(1, -(-total // max_size))
    while math.gcd(stride, max(period, 1)) > 1:
        stride += 1
    return stride


def _choose_origin_and_unit(low: float, high: float) -> tuple[float, float]:
    """Return an origin and unit that bring the range within a float's precision and range."""
    size = max(abs(low), abs(high))
    origin = low if high - low < size * 1e-9 else 0
    max_magnitude = max(abs(low - origin), abs(high - origin))
    is_representable = max_magnitude == 0 or 1e-100 < max_magnitude < 1e100
    return origin, 1.0 if is_representable else 10.0 ** max(
        math.floor(math.log10(max_magnitude)), -307
    )
