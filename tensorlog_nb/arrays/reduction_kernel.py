"""Triton kernels that compute the rows of `reduction` in one pass over device memory.

Each program reduces one chunk in float32, and merges its result into the row with float64
atomics. A chunk with a non-finite or extreme value is reduced again in float64.
"""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from triton.compiler import CompiledKernel

from .reduction import ALIGNMENT_BYTES, FAST_DTYPES
from .spec import Array
from .statistics_row import MAX_FLOAT32_SQUARES, MIN_FLOAT32_PEAK, Column

_TILE_WIDTH, _TILE_HEIGHT = 1024, 4
_TILE_LENGTH = _TILE_WIDTH * _TILE_HEIGHT
_MAX_CHUNK_LENGTH = 1 << 18
_BATCH_CHUNK_LENGTH = 1 << 16
# Enough programs to fill a GPU, and few enough that their atomics do not contend.
_PROGRAM_COUNT = 512

# A kernel can read only those globals that are constexpr.
_WIDTH, _HEIGHT = tl.constexpr(_TILE_WIDTH), tl.constexpr(_TILE_HEIGHT)
_MIN_PEAK, _MAX_SQUARES = tl.constexpr(MIN_FLOAT32_PEAK), tl.constexpr(MAX_FLOAT32_SQUARES)
_INF, _ROW_LENGTH = tl.constexpr(float("inf")), tl.constexpr(len(Column))
_MIN, _MAX, _SUM, _SQUARES, _NANS, _POSITIVE_INFS, _NEGATIVE_INFS, _NEGATIVES, _ZEROS, _COUNT = (
    tl.constexpr(int(column)) for column in Column
)

_compiled_kernels: dict[Hashable, CompiledKernel | None] = {}
"""By all that Triton specializes a kernel on. The interpreter compiles none."""


def reduce_into(
    values: torch.Tensor, rows: torch.Tensor, index: int, *, is_exact: bool = False
) -> None:
    """Merge the statistics of `values` into `rows[index]`, on the current device and stream.

    `values` must be dense in memory, in any axis order. With `is_exact`, every sum is accumulated
    in float64, and negative values and zeros are counted.
    """
    length = values.numel()
    tile_count = -(-length // (_PROGRAM_COUNT * _TILE_LENGTH))
    chunk_length = min(tile_count * _TILE_LENGTH, _MAX_CHUNK_LENGTH)
    grid, dtype = (-(-length // chunk_length), 1, 1), values.dtype
    is_fast = not is_exact and dtype in FAST_DTYPES
    arguments = values, rows, index, length, chunk_length, is_fast, is_exact
    # Triton's own lookup of a kernel takes twice as long as the launch.
    key = values.get_device(), dtype, is_exact, values.data_ptr() % ALIGNMENT_BYTES, length >> 31
    if kernel := _compiled_kernels.get(key):
        kernel[grid](*arguments, stream=torch._C._cuda_getCurrentRawStream(key[0]))
    else:
        _compiled_kernels[key] = _reduce_tensor[grid](*arguments, enable_fp_fusion=True)


class BatchReduction:
    """One launch for many dense, aligned tensors with the same device and one of `FAST_DTYPES`.

    It is valid for any tensors of the same lengths. `indices` are their positions in a longer list.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], indices: Sequence[int]) -> None:
        first = tensors[0]
        lengths = np.array([tensor.numel() for tensor in tensors])
        chunk_counts = -(-lengths // _BATCH_CHUNK_LENGTH)
        owners = np.repeat(np.arange(len(tensors)), chunk_counts)
        first_chunks = np.cumsum(chunk_counts) - chunk_counts
        starts = (np.arange(len(owners)) - first_chunks[owners]) * _BATCH_CHUNK_LENGTH
        columns = (
            starts * first.element_size(),
            np.minimum(lengths[owners] - starts, _BATCH_CHUNK_LENGTH),
            np.array(indices)[owners],
        )
        self._chunks = _upload_array(np.stack(columns, axis=1), first.device)
        self._addresses: Array = np.empty(0)
        self._device_addresses: torch.Tensor | None = None
        self._element_type = getattr(tl, str(first.dtype).removeprefix("torch."))

    def reduce_into(self, addresses: Array, rows: torch.Tensor, first_index: int) -> None:
        """Merge the statistics of the tensor at `addresses[i]` into `rows[first_index + i]`."""
        if not np.array_equal(addresses, self._addresses):
            self._device_addresses = _upload_array(addresses, rows.device)
            self._addresses = addresses
        arguments = self._chunks, self._device_addresses, rows, first_index, self._element_type
        _reduce_batch[(len(self._chunks),)](*arguments, enable_fp_fusion=True)


def _upload_array(array: Array, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    # A copy from pageable memory would wait for the stream.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


@triton.jit(do_not_specialize=["rows", "index", "length"])  # type: ignore[untyped-decorator]
def _reduce_tensor(
    values: tl.tensor,
    rows: tl.tensor,
    index: tl.tensor,
    length: tl.tensor,
    chunk_length: tl.tensor,
    is_fast: tl.constexpr,
    counts_signs: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * chunk_length
    own_length = tl.minimum(length - start, chunk_length).to(tl.int32)
    row = rows + index * _ROW_LENGTH
    if is_fast:
        _reduce_chunk(values + start, own_length, row)
    else:
        _reduce_in_float64(values + start, own_length, row, counts_signs)
    tl.atomic_add(row + _COUNT, own_length.to(tl.float64), sem="relaxed")


@triton.jit(do_not_specialize=["first_index"])  # type: ignore[untyped-decorator]
def _reduce_batch(
    chunks: tl.tensor,
    addresses: tl.tensor,
    rows: tl.tensor,
    first_index: tl.tensor,
    element_type: tl.constexpr,
) -> None:
    chunk = chunks + tl.program_id(0) * 3
    index = tl.load(chunk + 2)
    address = tl.load(addresses + index) + tl.load(chunk)
    values = tl.multiple_of(address.to(tl.pointer_type(element_type)), 16)
    length = tl.load(chunk + 1).to(tl.int32)
    row = rows + (first_index + index) * _ROW_LENGTH
    _reduce_chunk(values, length, row)
    tl.atomic_add(row + _COUNT, length.to(tl.float64), sem="relaxed")


@triton.jit  # type: ignore[untyped-decorator]
def _reduce_chunk(values: tl.tensor, length: tl.tensor, row: tl.tensor) -> None:
    """Reduce whole tiles with unmasked loads, which are vectorized, and the rest in float64."""
    offsets = tl.arange(0, _HEIGHT)[:, None] * _WIDTH + tl.arange(0, _WIDTH)[None, :]
    lows, highs = tl.full([_WIDTH], _INF, tl.float32), tl.full([_WIDTH], -_INF, tl.float32)
    totals, squares = tl.zeros([_WIDTH], tl.float32), tl.zeros([_WIDTH], tl.float32)
    tile_count = length // (_WIDTH * _HEIGHT)
    for tile_index in range(tile_count):
        tile = tl.load(values + tile_index * (_WIDTH * _HEIGHT) + offsets).to(tl.float32)
        lows, highs = tl.minimum(lows, tl.min(tile, 0)), tl.maximum(highs, tl.max(tile, 0))
        totals += tl.sum(tile, 0)
        squares += tl.sum(tile * tile, 0)
    low, high, square_sum = tl.min(lows), tl.max(highs), tl.sum(squares)
    total, peak = tl.sum(totals), tl.maximum(-low, high)
    is_accurate = (square_sum < _MAX_SQUARES) & ((peak >= _MIN_PEAK) | (peak == 0))
    if is_accurate:
        _merge_moments(row, low, high, total, square_sum)
    reduced_length = tl.where(is_accurate, tile_count * (_WIDTH * _HEIGHT), 0)
    if reduced_length < length:
        _reduce_in_float64(values + reduced_length, length - reduced_length, row, False)


@triton.jit  # type: ignore[untyped-decorator]
def _reduce_in_float64(
    values: tl.tensor, length: tl.tensor, row: tl.tensor, counts_signs: tl.constexpr
) -> None:
    width: tl.constexpr = _WIDTH // 4
    lows, highs = tl.full([width], _INF, tl.float64), tl.full([width], -_INF, tl.float64)
    totals, squares = tl.zeros([width], tl.float64), tl.zeros([width], tl.float64)
    nans = tl.zeros([width], tl.int32)
    positive_infs, negative_infs, negatives, zeros = nans, nans, nans, nans
    for start in range(0, length, width):
        offsets = start + tl.arange(0, width)
        is_inside = offsets < length
        block = tl.load(values + offsets, mask=is_inside, other=0)
        if block.dtype.is_bf16():
            block = block.to(tl.float32)
        block = block.to(tl.float64)
        is_finite = is_inside & (tl.abs(block) < _INF)
        finite = tl.where(is_finite, block, 0.0)
        lows = tl.where(is_finite & (block < lows), block, lows)
        highs = tl.where(is_finite & (block > highs), block, highs)
        totals += finite
        squares += finite * finite
        nans += (block != block).to(tl.int32)
        positive_infs += (block == _INF).to(tl.int32)
        negative_infs += (block == -_INF).to(tl.int32)
        if counts_signs:
            negatives += (finite < 0).to(tl.int32)
            zeros += (is_inside & (block == 0)).to(tl.int32)
    _merge_moments(row, tl.min(lows), tl.max(highs), tl.sum(totals), tl.sum(squares))
    _merge_count(row + _NANS, nans)
    _merge_count(row + _POSITIVE_INFS, positive_infs)
    _merge_count(row + _NEGATIVE_INFS, negative_infs)
    if counts_signs:
        _merge_count(row + _NEGATIVES, negatives)
        _merge_count(row + _ZEROS, zeros)


@triton.jit  # type: ignore[untyped-decorator]
def _merge_moments(
    row: tl.tensor, low: tl.tensor, high: tl.tensor, total: tl.tensor, square_sum: tl.tensor
) -> None:
    tl.atomic_min(row + _MIN, low.to(tl.float64), sem="relaxed")
    tl.atomic_max(row + _MAX, high.to(tl.float64), sem="relaxed")
    tl.atomic_add(row + _SUM, total.to(tl.float64), sem="relaxed")
    tl.atomic_add(row + _SQUARES, square_sum.to(tl.float64), sem="relaxed")


@triton.jit  # type: ignore[untyped-decorator]
def _merge_count(cell: tl.tensor, counts: tl.tensor) -> None:
    count = tl.sum(counts)
    tl.atomic_add(cell, count.to(tl.float64), mask=count > 0, sem="relaxed")
