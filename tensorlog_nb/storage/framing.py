"""Length-prefixed records: ML-Compiler-Bridge messages, and TFRecords with checksums."""

import struct
from collections.abc import Iterator
from functools import lru_cache

import google_crc32c

from .failures import MalformedDataError, TruncatedDataError, check_size

PREFIX_BYTES = 12

_LENGTH = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")


def has_message_prefix(head: bytes) -> bool:
    return head[7:9] == b"\0{" and head[9:].lstrip()[:1] in b'"}'


def has_record_prefix(head: bytes) -> bool:
    return len(head) >= PREFIX_BYTES and head[7] == 0 and head[8:12] == _compute_checksum(head[:8])


def iter_message_bounds(data: bytes) -> Iterator[tuple[int, int]]:
    """Yield the start and end offset of each message body."""
    end, size, unpack = 0, len(data), _LENGTH.unpack_from
    while end < size:
        if (start := end + 8) > size:
            raise TruncatedDataError("the file ends inside the length of a message")
        if (end := start + unpack(data, end)[0]) > size:
            raise _make_truncation_error("message", end - start, size - start)
        yield start, end


def iter_records(data: bytes) -> Iterator[tuple[bytes, int]]:
    """Yield each payload, and the end offset of its record."""
    end = 0
    while end < len(data):
        if (start := end + PREFIX_BYTES) > len(data):
            raise TruncatedDataError("the file ends inside the length of a record")
        if data[end + 8 : start] != _compute_length_checksum(data[end : end + 8]):
            raise MalformedDataError("the checksum of a record's length does not match")
        if (end := start + _LENGTH.unpack_from(data, end)[0] + 4) > len(data):
            raise _make_truncation_error("record", end - start, len(data) - start)
        if data[end - 4 : end] != _compute_checksum(payload := data[start : end - 4]):
            raise MalformedDataError("the checksum of a record does not match")
        yield payload, end


def frame_message(body: bytes) -> bytes:
    return _LENGTH.pack(len(body)) + body


def frame_record(payload: bytes) -> list[bytes]:
    length = _LENGTH.pack(len(payload))
    return [length, _compute_checksum(length), payload, _compute_checksum(payload)]


def _compute_checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return _CHECKSUM.pack(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


_compute_length_checksum = lru_cache(maxsize=1024)(_compute_checksum)


def _make_truncation_error(
    record_type: str, required_bytes: int, remaining_bytes: int
) -> TruncatedDataError:
    check_size(f"a {record_type} of {required_bytes:,} bytes", required_bytes)
    return TruncatedDataError(
        f"the file ends in a {record_type} that needs {required_bytes:,} bytes, "
        f"where {remaining_bytes:,} remain"
    )
