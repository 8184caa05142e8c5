"""Element-wise comparison of two operands."""

from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from functools import partial

import numpy as np

from ...arrays.device_array import DeviceArray
from ...arrays.spec import Array
from ...runtime.threads import map_in_order
from .error_statistics import ElementLocation, ErrorStatistics, Tolerance
from .operands import Operand, zip_slabs


def compare_operands(
    reference: Operand, other: Operand, positions: Array, times: Array, tolerance: Tolerance
) -> tuple[ErrorStatistics, int | None]:
    """Return the errors in the observations at `positions`, and the number of saturated values.

    That number is None unless a side is quantized. `times` orders those observations.
    """

    def locate(start: int, indices: int | Array) -> ElementLocation:
        rows, flat_indices = np.divmod(start + np.atleast_1d(indices), reference.size)
        row = rows[earliest := times[rows].argmin()]
        tensor_index = np.unravel_index(flat_indices[earliest], reference.shape)
        return ElementLocation(int(positions[row]), tuple(map(int, tensor_index)), int(times[row]))

    def iter_slabs() -> Iterator[tuple[int, Array, Array]]:
        start = 0
        for stored_values, other_stored in zip_slabs(reference.iter_slabs(), other.iter_slabs()):
            yield start, stored_values, other_stored
            start += stored_values.size

    def compare_slab(slab: tuple[int, Array, Array]) -> tuple[ErrorStatistics, int | None]:
        start, stored_values, other_stored = slab
        values, other_values = reference.dequantize(stored_values), other.dequantize(other_stored)
        errors = ErrorStatistics()
        errors.add(values, other_values, tolerance, partial(locate, start))
        if other.info.scale is not None:
            return errors, _count_saturated_values(other, other_stored, values)
        return errors, _count_saturated_values(reference, stored_values, other_values)

    total, saturated_count = ErrorStatistics(), None
    for errors, count in map_in_order(compare_slab, iter_slabs()):
        total.merge(errors)
        if count is not None:
            saturated_count = (saturated_count or 0) + count
    return total, saturated_count


def compare_on_device(
    reference: DeviceArray, other: DeviceArray, tolerance: Tolerance
) -> ErrorStatistics:
    """Return the errors of two arrays on one GPU. At most three small ranges are copied."""
    from ...arrays.difference_kernel import PROGRAM_ELEMENTS, compute_partial_errors

    partials = compute_partial_errors(reference, other, *tolerance.resolve_defaults(exact=False))

    def locate(start: int, indices: int | Array) -> ElementLocation:
        tensor_index = np.unravel_index(start + np.min(indices), reference.shape)
        return ElementLocation(0, tuple(map(int, tensor_index)))

    # The kernel records no indices, so the ranges that contain the extremes are compared again.
    extremes = ErrorStatistics()
    rows = partials.non_finite > 0, partials.max_abs, partials.max_rel
    for start in sorted({int(row.argmax()) * PROGRAM_ELEMENTS for row in rows if row.any()}):
        first, second = (
            np.asarray(side.reshape(-1)[start : start + PROGRAM_ELEMENTS])
            for side in (reference, other)
        )
        extremes.add(first, second, tolerance, partial(locate, start))
    return replace(
        extremes,
        count=reference.size,
        mismatched=int(partials.mismatched.sum() + partials.non_finite.sum()),
        non_finite=int(partials.non_finite.sum()),
        signal=Decimal(partials.signal.sum()),
        other_signal=Decimal(partials.other_signal.sum()),
        noise=Decimal(partials.noise.sum()),
        product=Decimal(partials.product.sum()),
    )


def _count_saturated_values(operand: Operand, integers: Array, expected: Array) -> int | None:
    """Count the integers at a limit of their dtype whose `expected` value is beyond it."""
    scale, offset = operand.info.scale, operand.info.offset
    if scale is None or integers.dtype.kind == "f":
        return None
    limits = np.iinfo(integers.dtype)
    # A symmetric range excludes the lowest integer.
    low = -limits.max if limits.min and not offset else limits.min
    with np.errstate(all="ignore"):
        steps = expected / np.float32(scale) + offset
    is_above = (integers == limits.max) & (steps > limits.max + 0.5)
    is_below = (integers <= low) & (steps < integers - 0.5)
    return int(np.count_nonzero(np.ma.filled(is_above | is_below, False)))
