"""Conversion between stored integers and real values, bit-identical to Arm NN's."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..errors import UsageError
from .spec import Array


class Quantization(NamedTuple):
    """A stored integer represents `(stored - offset) * scale`. `offset` is the zero point."""

    scale: Any
    offset: Any = 0
    axis: int | None = None


def dequantize_array(integers: Array, scale: Any, offset: Any, axis: int | None) -> Array:
    """Return `float32(stored - offset) * float32(scale)`. The subtraction is exact."""
    if integers.dtype.kind not in "iu":
        raise UsageError(f"Only integers can be dequantized, got dtype {integers.dtype}.")
    scales, offsets = _validate_parameters(integers.shape, integers.dtype, scale, offset, axis)
    values = np.asarray(integers)
    with np.errstate(over="ignore"):
        if values.itemsize < 8:
            steps = np.subtract(values, offsets, dtype=np.int64).astype(np.float32)
        else:
            steps = _subtract_64_bit(values, offsets)
        return _copy_mask(integers, np.asarray(steps * scales))


def quantize_array(real: Array, scale: Any, offset: Any, dtype: Any, axis: int | None) -> Array:
    """Return `real / scale` in float32, rounded half away from zero, plus `offset`, clamped."""
    dtype = np.dtype(dtype)
    if dtype.kind not in "iu" or dtype.itemsize > 4:
        raise UsageError(f"dtype must be an integer type of at most 32 bits, got {dtype}.")
    scales, offsets = _validate_parameters(real.shape, dtype, scale, offset, axis)
    with np.errstate(over="ignore"):
        steps = (np.ma.filled(real, 0).astype(np.float32) / scales).astype(np.float64)
    if np.isnan(steps).any():
        raise UsageError("NaN cannot be quantized.")
    rounded_steps = np.trunc(steps + np.copysign(0.5, steps)) + offsets
    limits = np.iinfo(dtype)
    return _copy_mask(real, np.asarray(np.clip(rounded_steps, limits.min, limits.max), dtype))


def unpack_bits(packed_bytes: Array, bit_width: int, dtype: np.dtype[Any]) -> Array:
    """Return the `bit_width`-bit fields of 1-D bytes, low bits first, as a one-byte `dtype`."""
    group_bits = math.lcm(bit_width, 8)
    groups = np.pad(packed_bytes, (0, -len(packed_bytes) % (group_bits // 8))).reshape(
        -1, group_bits // 8
    )
    words = groups[:, 0]
    for index in range(1, groups.shape[1]):
        words = words | groups[:, index].astype(np.uint32) << 8 * index
    fields = [words >> shift & (1 << bit_width) - 1 for shift in range(0, group_bits, bit_width)]
    return np.stack(fields, -1).astype(np.uint8, copy=False).ravel().view(dtype)


def _validate_parameters(
    shape: tuple[int, ...], dtype: np.dtype[Any], scale: Any, offset: Any, axis: int | None
) -> tuple[Array, Array]:
    """Return `scale` and `offset` as arrays that broadcast against `shape`."""
    with np.errstate(over="ignore"):
        scales = np.asarray(scale, np.float32)
    if (invalid_scales := scales[~np.isfinite(scales) | (scales == 0)]).size:
        raise UsageError(f"scale must be finite and nonzero as a float32, got {invalid_scales[0]}.")
    offsets = np.asarray(offset)
    if offsets.dtype.kind == "f" and (np.abs(offsets) < 2**53).all() and not (offsets % 1).any():
        offsets = offsets.astype(np.int64)
    low, high = min(np.iinfo(dtype).min, -(2**31)), max(np.iinfo(dtype).max, 2**31 - 1)
    if offsets.dtype.kind not in "iu" or ((offsets < low) | (offsets > high)).any():
        raise UsageError(f"offset must be an integer from {low} to {high}, got {offsets}.")
    return (
        _broadcast_along_axis(axis, shape, scales, "scale"),
        _broadcast_along_axis(axis, shape, offsets, "offset"),
    )


def _broadcast_along_axis(
    axis: int | None, shape: tuple[int, ...], values: Array, parameter_name: str
) -> Array:
    if axis is not None and not -len(shape) <= axis < len(shape):
        raise UsageError(f"axis {axis} is out of range for shape {shape}.")
    if values.size == 1:
        return values.reshape(())
    if axis is None:
        raise UsageError(f"axis is required, since {parameter_name} has {values.size} values.")
    if values.shape != (shape[axis],):
        raise UsageError(
            f"{parameter_name} has {values.size} values, "
            f"but axis {axis} of shape {shape} has length {shape[axis]}."
        )
    return values.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))


def _subtract_64_bit(values: Array, offsets: Array) -> Array:
    """Return `values - offsets` as float32."""
    # The difference needs 65 bits, so compute its sign and magnitude separately.
    first, second = values.astype(np.uint64), offsets.astype(np.uint64)
    is_positive = values >= offsets
    magnitudes = np.where(is_positive, first - second, second - first).astype(np.float32)
    overflows = (values > 0) & (offsets < 0) & (first >= second)
    return np.where(overflows, np.float32(2**64), np.where(is_positive, magnitudes, -magnitudes))


def _copy_mask(source: Array, values: Array) -> Array:
    is_masked = isinstance(source, np.ma.MaskedArray)
    return np.ma.MaskedArray(values, np.ma.getmask(source)) if is_masked else values
