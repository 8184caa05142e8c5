"""Reads messages from a stream one at a time, without reading ahead."""

import io
from itertools import chain, islice
from typing import IO

from ...arrays.spec import TensorSpec
from ...storage.failures import TruncatedDataError, check_size
from ..llvm import syntax
from ..llvm.syntax import EventKind, LogEvent, LogHeader
from .bytes_mode import has_header_prefix
from .json_mode import parse_json_message


def read_message(file: IO[bytes]) -> tuple[LogHeader, bytes] | None:
    """Return the next message, with or without its length prefix, or None at the end."""
    if not (start := syntax.read_up_to(file, 8)):
        return None
    # The high byte of a length is 0, which JSON never contains.
    if start[7:] == b"\0":
        return parse_message(read_body(file, start))
    if start == b'{"featur':
        return _read_bytes_message(start + file.readline(syntax.MAX_LINE_BYTES), file)
    return _convert_json_message(_read_object(file, start))


def _read_object(file: IO[bytes], start: bytes) -> bytes:
    """Read up to the first closing brace outside a string, since objects are not nested."""
    body, is_in_string, is_escaped = bytearray(), False, False
    remaining_bytes = chain.from_iterable(iter(lambda: file.read(1), b""))
    for byte in islice(chain(start, remaining_bytes), syntax.MAX_LINE_BYTES):
        body.append(byte)
        if byte == ord("}") and not is_in_string:
            return bytes(body) + start[len(body) :]
        is_in_string ^= byte == ord('"') and not is_escaped
        is_escaped = byte == ord("\\") and not is_escaped
    raise TruncatedDataError("the stream ends inside a message")


def read_body(file: IO[bytes], prefix: bytes) -> bytes:
    check_size("a message", length := int.from_bytes(prefix, "little"))
    if len(body := syntax.read_up_to(file, length)) < length:
        raise TruncatedDataError("the stream ends inside a message")
    return body


def parse_message(body: bytes) -> tuple[LogHeader, bytes]:
    file = io.BytesIO(body)
    return (
        _read_bytes_message(file.readline(), file)
        if has_header_prefix(body)
        else _convert_json_message(body)
    )


def _read_bytes_message(line: bytes, file: IO[bytes]) -> tuple[LogHeader, bytes]:
    if not line.endswith(b"\n"):
        raise TruncatedDataError("the stream ends inside the header of a message")
    header = syntax.parse_header(line)
    return header, syntax.read_payload(file, LogEvent(EventKind.OBSERVATION, 0), header)


def _convert_json_message(body: bytes) -> tuple[LogHeader, bytes]:
    text_names: set[str] = set()
    arrays = parse_json_message(body, text_names)
    specs = (
        TensorSpec(name, 0, array.shape, array.dtype, name in text_names)
        for name, array in arrays.items()
    )
    return LogHeader(tuple(specs)), b"".join(array.tobytes() for array in arrays.values())
