"""Downsampling that preserves non-finite values, outliers and all-zero rows and columns.

A cell shows a value that its block contains. In order of precedence, that is a NaN or an infinity,
an outlier, the zero of an all-zero row or column, or else the largest value with the sign of the
block's sum.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arrays.device_array import DeviceArray
from ..arrays.extent import Extent, compute_offsets, get_unmasked_values
from ..arrays.spec import Array
from ..stats.histogram import compute_sample_stride
from .colormap import get_scale_origin

SAMPLE_SIZE = 1 << 13
MAX_UNROLLED_STEP = 10


class PooledCells(NamedTuple):
    """Arrays with one entry per cell."""

    values: Array
    outliers: Array
    """Whether the value is outside the bounds of `_compute_outlier_bounds`."""
    nonzero_fractions: Array | None = None
    """For a two-valued tensor such as a mask, the fraction of the block that is nonzero."""
    mixed_non_finite: Array | None = None
    """Whether the block contains more than one of NaN, inf and -inf."""


class ZeroLines(NamedTuple):
    """Masks of the all-zero rows and columns of each panel."""

    rows: Array
    columns: Array

    @classmethod
    def from_panels(cls, panels: Array) -> ZeroLines:
        """Find the all-zero rows and columns, except in a panel where most of them are zero."""
        is_zero = (~np.ma.filled(panels, 1).any(axis) for axis in (2, 1))
        return cls(*(lines & (lines.mean(1, keepdims=True) < 0.5) for lines in is_zero))

    def to_cell_mask(self, steps: Sequence[int]) -> Array:
        """Return a mask of the cells that the lines cross, unless they would hide most values."""
        crossed_cells = (
            reduce_blocks(lines, (1, step), np.logical_or)
            for lines, step in zip(self, steps[1:], strict=True)
        )
        rows, columns = (lines & (lines.mean(1, keepdims=True) <= 0.25) for lines in crossed_cells)
        return np.asarray(rows[:, :, None] | columns[:, None, :])


def compute_block_shape(shape: Sequence[int], limits: Sequence[int]) -> list[int]:
    return [-(-length // limit) for length, limit in zip(shape, limits, strict=True)]


def round_up_step(minimum: int) -> int:
    """Return the smallest step of at least `minimum` whose multiples are round numbers."""
    round_steps = (factor * 10**power for power in itertools.count() for factor in (1, 2, 4, 5))
    return int(next(step for step in round_steps if step >= minimum))


def sample_values(values: Array | DeviceArray, max_size: int = SAMPLE_SIZE) -> tuple[Array, int]:
    """Return a strided sample that covers all rows and columns, and its stride."""
    stride = compute_sample_stride(values.size, max_size, values.size)
    if isinstance(values, DeviceArray):
        return values.take_every(stride), stride
    if stride > 1 and not values.flags.c_contiguous:
        return get_unmasked_values(values.flat[::stride]), stride
    return get_unmasked_values(values.ravel()[::stride]), stride


def downsample_values(values: Array, steps: Sequence[int], extent: Extent) -> PooledCells:
    """Return one value per block of shape `steps`. `extent` must cover all `values`."""
    low, high = (0, 0) if extent.min is None else (extent.min, extent.max)
    origin = get_scale_origin(low, high)
    sample = sample_values(values)[0]
    with np.errstate(all="ignore"):
        floor, ceiling = _compute_outlier_bounds(
            compute_offsets(sample[np.isfinite(sample)], origin)
        )
        if max(steps) == 1:
            values = np.asanyarray(values)
            offsets = compute_offsets(np.ma.filled(values, high), origin)
            return PooledCells(values, (offsets < floor) | (offsets > ceiling))
        lows = reduce_blocks(np.ma.filled(values, high), steps, np.minimum)
        highs = reduce_blocks(np.ma.filled(values, low), steps, np.maximum)
        low_offsets, high_offsets = compute_offsets(lows, origin), compute_offsets(highs, origin)
        high_is_farther = np.abs(high_offsets) >= np.abs(low_offsets)
        take_high = high_is_farther
        if low < 0 < high:
            # Only the sign of a sum is used, so float32 needs no widening.
            sum_dtype = np.float32 if values.dtype == np.float32 else np.float64
            totals = reduce_blocks(np.ma.filled(values, 0), steps, np.add, sum_dtype)
            take_high = (totals > 0) | (~(totals < 0) & high_is_farther)
        too_low = (low_offsets < floor) | np.isinf(lows)
        too_high = (high_offsets > ceiling) | np.isinf(highs)
        take_high = np.where(too_low & too_high, high_is_farther, too_high | take_high & ~too_low)
    fractions = _compute_nonzero_fractions(values, steps, sample, low, high)
    if fractions is not None:
        # In a mask, show the value that is rarer in the block.
        is_mixed = (fractions > 0) & (fractions < 1) & np.isfinite(lows) & np.isfinite(highs)
        take_high = np.where(is_mixed, (fractions <= 0.5) == bool(high), take_high)
    pooled_values = np.where(take_high, highs, lows)
    if np.ma.is_masked(values):
        pooled_values = np.ma.MaskedArray(
            pooled_values, reduce_blocks(np.ma.getmaskarray(values), steps, np.logical_and)
        )
    mixed_non_finite = None
    if extent.inf:
        has_inf = reduce_blocks(np.isinf(np.ma.filled(values, 0)), steps, np.logical_or)
        mixed_non_finite = (np.isnan(lows) & has_inf) | (np.isneginf(lows) & np.isposinf(highs))
    return PooledCells(pooled_values, too_low | too_high, fractions, mixed_non_finite)


def reduce_blocks(
    values: Array | DeviceArray, steps: Sequence[int], reduction: np.ufunc, dtype: Any = None
) -> Array:
    if isinstance(values, DeviceArray):
        return values.pool(steps, reduction, dtype)
    for axis, step in enumerate(steps):
        if step == 1:
            continue
        if axis == values.ndim - 1:
            values = _reduce_last_axis(values, step, reduction, dtype)
            continue
        # On any but the last axis, `reduceat` is many times slower than reducing a reshaped array.
        leading_slices, length = (slice(None),) * axis, values.shape[axis]
        aligned_length = length - length % step
        shape = (*values.shape[:axis], aligned_length // step, step, *values.shape[axis + 1 :])
        parts = [
            reduction.reduce(
                values[(*leading_slices, slice(aligned_length))].reshape(shape), axis + 1, dtype
            )
        ]
        if aligned_length < length:
            remainder = values[(*leading_slices, slice(aligned_length, None))]
            parts.append(reduction.reduce(remainder, axis, dtype, keepdims=True))
        values = np.concatenate(parts, axis) if parts[1:] else parts[0]
    return values


def _reduce_last_axis(values: Array, step: int, reduction: np.ufunc, dtype: Any) -> Array:
    starts = np.arange(0, values.shape[-1], step)
    if step > MAX_UNROLLED_STEP or (dtype is None and reduction not in (np.minimum, np.maximum)):
        return reduction.reduceat(values, starts, -1, dtype)
    # `reduceat` has an overhead per block, which dominates if the blocks are short.
    result = values[..., ::step].astype(dtype or values.dtype)
    for offset in range(1, step):
        operand = values[..., offset::step]
        head = result[..., : operand.shape[-1]]
        reduction(head, operand, out=head)
    return result


def compute_block_means(values: Array, steps: Sequence[int], dtype: Any = np.float64) -> Array:
    means = np.asarray(reduce_blocks(values, steps, np.add, dtype), dtype)
    for axis, step in enumerate(steps):
        if step > 1:
            sizes = np.minimum(step, np.arange(values.shape[axis], 0, -step)).astype(dtype)
            means /= sizes.reshape(-1, *[1] * (values.ndim - 1 - axis))
    return means


def find_isolated_cells(flags: Array) -> Array:
    """Return a mask of the flagged cells that have none of their eight neighbors flagged."""
    padded_flags = np.pad(flags, [(0, 0)] * (flags.ndim - 2) + [(1, 1)] * 2).astype(np.int8)
    row_sums = padded_flags[..., :-2] + padded_flags[..., 1:-1] + padded_flags[..., 2:]
    return np.asarray(
        flags & (row_sums[..., :-2, :] + row_sums[..., 1:-1, :] + row_sums[..., 2:, :] == 1)
    )


def _compute_outlier_bounds(sample: Array) -> tuple[float, float]:
    """Return the bounds for outliers, about six standard deviations out for normal noise."""
    if not sample.size:
        return -np.inf, np.inf
    sorted_sample, margin = np.sort(sample), sample.size // 40
    low, high = sorted_sample[margin], sorted_sample[-1 - margin]
    return low - (high - low), high + (high - low)


def _compute_nonzero_fractions(
    values: Array, steps: Sequence[int], sample: Array, low: Any, high: Any
) -> Array | None:
    if (low == 0) == (high == 0) or not ((sample == low) | (sample == high)).all():
        return None
    data = np.ma.filled(values, 0)
    is_set = data == (high or low)
    if np.ma.is_masked(values) or reduce_blocks(is_set != (data != 0), steps, np.logical_or).any():
        return None
    return compute_block_means(is_set, steps)
