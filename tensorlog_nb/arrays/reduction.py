"""Statistics of a PyTorch tensor, computed on its own device with plain PyTorch operations.

The result is a row of floats, indexed by `Column`. `reduction_kernel` computes the same row in
one pass on CUDA.
"""

import math
from collections.abc import Sequence

import torch

from .statistics_row import EMPTY_ROW, MAX_FLOAT32_SQUARES, MIN_FLOAT32_PEAK, Column

FAST_DTYPES = torch.float16, torch.bfloat16, torch.float32
"""The dtypes whose partial sums are accumulated in float32."""

ALIGNMENT_BYTES = 16
"""The alignment at which the kernel's loads are vectorized."""

# A CPU slab stays in the L2 cache, and is short enough for an accurate float32 dot product.
_CPU_SLAB_LENGTH = 1 << 18
_DEVICE_SLAB_LENGTH = 1 << 22


def create_rows(row_count: int, device: torch.device) -> torch.Tensor:
    """Return `row_count` copies of `EMPTY_ROW` on `device`."""
    dtype = torch.float32 if device.type == "mps" else torch.float64
    return torch.tensor(EMPTY_ROW, dtype=dtype, device=device).repeat(row_count, 1)


def reduce_into(
    values: torch.Tensor, rows: torch.Tensor, index: int, *, is_exact: bool = False
) -> None:
    """Merge the statistics of `values` into `rows[index]`, without waiting for the device.

    `Column.NEGATIVE_COUNT` and `Column.ZERO_COUNT` are computed only with `is_exact`.
    """
    row = rows[index]
    for slab in flatten_in_memory_order(values).split(_DEVICE_SLAB_LENGTH):
        slab = slab.to(rows.dtype)
        is_finite = slab.isfinite()
        finite = slab.where(is_finite, 0)
        masks = [slab.isnan(), slab == math.inf, slab == -math.inf]
        masks += [finite < 0, slab == 0] if is_exact else []
        sums = [finite.sum(), finite.square().sum(), *(m.sum(dtype=rows.dtype) for m in masks)]
        row[Column.SUM : Column.SUM + len(sums)] += torch.stack(sums)
        row[Column.MIN].clamp_(max=slab.where(is_finite, math.inf).amin())
        row[Column.MAX].clamp_(min=slab.where(is_finite, -math.inf).amax())
    row[Column.COUNT] += values.numel()


def compute_cpu_row(values: torch.Tensor) -> Sequence[float]:
    """Return the row of a CPU tensor. Finite values of usual magnitude take a faster path."""
    if values.dtype in FAST_DTYPES:
        flat, length = flatten_in_memory_order(values), values.numel()
        low, high, total, squares = math.inf, -math.inf, 0.0, 0.0
        for slab in flat.split(_CPU_SLAB_LENGTH) if length > _CPU_SLAB_LENGTH else (flat,):
            slab = slab.float()
            slab_low, slab_high = slab.aminmax()
            low, high = min(low, slab_low.item()), max(high, slab_high.item())
            total, squares = total + slab.sum().item(), squares + slab.dot(slab).item()
        if squares < MAX_FLOAT32_SQUARES and not 0 < max(-low, high) < MIN_FLOAT32_PEAK:
            return low, high, total, squares, 0, 0, 0, 0, 0, length
    rows = create_rows(1, values.device)
    reduce_into(values, rows, 0)
    row: list[float] = rows[0].tolist()
    return row


def flatten_in_memory_order(values: torch.Tensor) -> torch.Tensor:
    """Return `values` with one axis. Only a tensor with gaps or overlaps is copied."""
    if not values.is_contiguous():
        values = values.permute(sorted(range(values.ndim), key=values.stride, reverse=True))
    return values.contiguous().view(-1)
