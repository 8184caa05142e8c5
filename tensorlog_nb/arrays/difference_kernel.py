"""A Triton kernel that compares two GPU tensors in one pass.

Each program reduces `PROGRAM_ELEMENTS` consecutive pairs in float64, and writes one column.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .device_array import DeviceArray, copy_to_host
from .spec import Array

BLOCK_ELEMENTS = 1024
BLOCKS_PER_PROGRAM = 32
PROGRAM_ELEMENTS = BLOCK_ELEMENTS * BLOCKS_PER_PROGRAM


class PartialErrors(NamedTuple):
    """One value per program. All but `non_finite` cover the pairs that are finite on both sides."""

    mismatched: Array
    non_finite: Array
    max_abs: Array
    max_rel: Array
    signal: Array
    other_signal: Array
    noise: Array
    product: Array


def compute_partial_errors(
    reference: DeviceArray, other: DeviceArray, rtol: float, atol: float
) -> PartialErrors:
    """Compare two arrays of one size on one device."""
    program_count = triton.cdiv(reference.size, PROGRAM_ELEMENTS)
    options = {"dtype": torch.float64, "device": reference.device}
    partials = torch.empty((len(PartialErrors._fields), program_count), **options)
    # Triton would round a Python float argument to float32.
    tolerance = torch.tensor([rtol, atol], **options)
    inputs = reference.tensor.contiguous(), other.tensor.contiguous()
    with torch.cuda.device_of(partials):
        _reduce_errors[(program_count,)](
            *inputs,
            tolerance,
            partials,
            reference.size,
            BLOCK_ELEMENTS,
            BLOCKS_PER_PROGRAM,
            num_warps=8,
            enable_fp_fusion=False,
        )
    return PartialErrors(*copy_to_host(partials))


@triton.jit  # type: ignore[untyped-decorator]
def _reduce_errors(
    references: tl.tensor,
    others: tl.tensor,
    tolerance: tl.tensor,
    partials: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
) -> None:
    rtol, atol = tl.load(tolerance), tl.load(tolerance + 1)
    mismatched, non_finite = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    max_abs, max_rel = tl.zeros([BLOCK], tl.float64), tl.zeros([BLOCK], tl.float64)
    signal, other_signal = tl.zeros([BLOCK], tl.float64), tl.zeros([BLOCK], tl.float64)
    noise, product = tl.zeros([BLOCK], tl.float64), tl.zeros([BLOCK], tl.float64)
    start = tl.program_id(0).to(tl.int64) * (BLOCK * BLOCK_COUNT)
    for block in range(BLOCK_COUNT):
        indices = start + block * BLOCK + tl.arange(0, BLOCK)
        first = tl.load(references + indices, mask=indices < size, other=0).to(tl.float32)
        second = tl.load(others + indices, mask=indices < size, other=0).to(tl.float32)
        is_finite = (tl.abs(first) < float("inf")) & (tl.abs(second) < float("inf"))
        is_equal = (first == second) | ((first != first) & (second != second))
        non_finite += 1 - (is_finite | is_equal).to(tl.int32)
        reference = tl.where(is_finite, first, 0.0).to(tl.float64)
        other = tl.where(is_finite, second, 0.0).to(tl.float64)
        error, magnitude = tl.abs(other - reference), tl.abs(reference)
        mismatched += (error > atol + rtol * magnitude).to(tl.int32)
        max_abs = tl.maximum(max_abs, error)
        # An error relative to 0 does not count.
        relative = tl.where(magnitude > 0, error, 0.0) / tl.where(magnitude > 0, magnitude, 1.0)
        max_rel = tl.maximum(max_rel, relative)
        signal += reference * reference
        other_signal += other * other
        noise += error * error
        product += reference * other
    column, stride = partials + tl.program_id(0), tl.num_programs(0)
    tl.store(column, tl.sum(mismatched).to(tl.float64))
    tl.store(column + stride, tl.sum(non_finite).to(tl.float64))
    tl.store(column + 2 * stride, tl.max(max_abs))
    tl.store(column + 3 * stride, tl.max(max_rel))
    tl.store(column + 4 * stride, tl.sum(signal))
    tl.store(column + 5 * stride, tl.sum(other_signal))
    tl.store(column + 6 * stride, tl.sum(noise))
    tl.store(column + 7 * stride, tl.sum(product))
