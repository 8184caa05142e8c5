"""Vectorized decoding of a feature whose steps all have the same number of packed values.

A step is about six bytes of tags and lengths, followed by its values. Every byte is validated, and
any other encoding is left to protobuf.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...arrays.column_buffers import make_unaligned_view
from ...arrays.spec import Array

_VARINT = rb"([\x80-\xff]{0,4}[\x00-\x7f])"
_STEP_PATTERN = re.compile(rb"\x0a%b([\x12\x1a])%b\x0a%b" % (_VARINT, _VARINT, _VARINT))
_FLOAT_LIST_TAG = b"\x12"
_SHORT_HEADER_BYTES = 6
_MAX_VARINT_BYTES = 10


class UniformSteps(NamedTuple):
    values: Array
    """One row per step. If all integers are below 128, the dtype is uint8."""
    counts: Array
    """The number of steps in each list."""


def decode_uniform_steps(feature_lists: Sequence[bytes]) -> UniformSteps | None:
    """Decode one feature's serialized list from each record, or return None."""
    data = b"".join(feature_lists)
    if not (step := _STEP_PATTERN.match(data)):
        return None
    step_bytes, list_bytes, size = (_decode_varint(step[group]) for group in (1, 3, 4))
    end, is_float = step.end() + size, step[2] == _FLOAT_LIST_TAG
    if not size or {step.end(1) + step_bytes, step.end(3) + list_bytes} != {end} or end > len(data):
        return None
    sizes = np.fromiter(map(len, feature_lists), np.int64, len(feature_lists))
    # An integer below 128 is one byte.
    may_be_fixed_width = not (sizes % end).any() and (
        is_float or not step[0].isascii() or data.isascii()
    )
    if may_be_fixed_width and _has_common_row_prefix(data, step[0], end):
        values = np.frombuffer(data, np.uint8).reshape(-1, end)[:, step.end() :]
        if is_float:
            return None if size % 4 else UniformSteps(values.view("<f4"), sizes // end)
        if step[0].isascii() or values.max() < 128:
            return UniformSteps(values, sizes // end)
    if is_float or step.end() != _SHORT_HEADER_BYTES:
        return None
    return _decode_varint_steps(
        data, sizes, sum(octet < 128 for octet in data[_SHORT_HEADER_BYTES:end])
    )


def _decode_varint(varint: bytes) -> int:
    return sum((octet & 127) << (7 * offset) for offset, octet in enumerate(varint))


def _has_common_row_prefix(data: bytes, prefix: bytes, width: int) -> bool:
    words, expected = make_unaligned_view(data, "<u4"), make_unaligned_view(prefix, "<u4")
    offsets = {*range(0, len(expected), 4), len(expected) - 1}
    return all((words[offset::width] == expected[offset]).all() for offset in offsets)


def _decode_varint_steps(data: bytes, sizes: Array, value_count: int) -> UniformSteps | None:
    """Decode steps of `value_count` varints. Their terminal bytes form a regular table."""
    width, octets = _SHORT_HEADER_BYTES + value_count, np.frombuffer(data, np.uint8)
    is_last = octets < 128
    ends = sizes.cumsum()
    if not value_count or not is_last[ends[sizes > 0] - 1].all():
        return None
    table, continuation_offsets = octets[is_last], np.flatnonzero(~is_last)
    varints_before = ends - continuation_offsets.searchsorted(ends)
    if (varints_before % width).any():
        return None
    table = np.reshape(table, (-1, width))
    run_starts = np.append(
        0, np.flatnonzero(continuation_offsets[1:] != continuation_offsets[:-1] + 1) + 1
    )[: len(continuation_offsets)]
    starts = continuation_offsets[run_starts]
    continuation_counts = np.append(run_starts[1:], len(continuation_offsets)) - run_starts
    rows = (starts - run_starts) // width
    columns = starts - run_starts - rows * width
    payloads = value_count + np.bincount(rows, continuation_counts, len(table)).astype(np.int64)
    # The six bytes are 0A, the payload's length + 4, 1A, that length + 2, 0A and that length.
    headers = make_unaligned_view(table.reshape(-1).data, "<u4")
    if (
        columns.min(initial=width) < _SHORT_HEADER_BYTES
        or continuation_counts.max(initial=0) >= _MAX_VARINT_BYTES
        or payloads.max() + 4 >= 128
        or (headers[::width] != 0x021A040A + payloads * 0x01000100).any()
        or (headers[2::width] != 0x000A021A + payloads * 0x01000100).any()
    ):
        return None
    values = table[:, _SHORT_HEADER_BYTES:].astype(np.int64)
    values[rows, columns - _SHORT_HEADER_BYTES] = _decode_long_varints(
        data, starts, continuation_counts + 1
    )
    return UniformSteps(values, (varints_before - np.append(0, varints_before[:-1])) // width)


def _decode_long_varints(data: bytes, starts: Array, lengths: Array) -> Array:
    """Decode 8 bytes at a time: mask those past the end, then compact the 7-bit groups."""
    words = make_unaligned_view(data + bytes(16), "<u8")
    bits = np.uint64(8) * lengths.astype(np.uint64)
    unused_bits = np.uint64(64) - np.minimum(bits, np.uint64(64))
    low = words[starts] << unused_bits >> unused_bits
    for half_width, mask, gap in (
        (8, 0x007F007F007F007F, 1),
        (16, 0x3FFF00003FFF, 2),
        (32, 0xFFFFFFF, 4),
    ):
        bit_mask = np.uint64(mask)
        low = (low & bit_mask) | ((low >> np.uint64(half_width)) & bit_mask) << np.uint64(
            half_width - gap
        )
    if lengths.max(initial=0) <= 8:
        return np.asarray(low).view(np.int64)
    high_word = words[starts + 8]
    ninth_bytes = np.where(lengths > 8, high_word & np.uint64(127), np.uint64(0))
    tenth_bytes = np.where(lengths > 9, high_word >> np.uint64(8), np.uint64(0))
    return np.asarray(low | ninth_bytes << np.uint64(56) | tenth_bytes << np.uint64(63)).view(
        np.int64
    )
