"""The grammar of a log. Parsing never reads past the event that it returns."""

import json
import math
import re
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import IO, Any, NamedTuple

import numpy as np

from ...arrays.spec import MAX_NDIM, Schema, TensorSpec
from ...storage.failures import MalformedDataError, TruncatedDataError, check_size
from ...text_formatting import truncate_text
from ..metadata_document import METADATA_KEY

LLVM_FORMAT_NAME = "LLVM training log"
METADATA_MARKER = f',"{METADATA_KEY}":'.encode()
MAX_LINE_BYTES = 64 << 20
SHORT_HEADER_BYTES = 2 << 10
CACHED_HEADER_BYTES = 4 << 20
MAX_BLANK_BYTES = 64 << 10

DTYPES: dict[str, np.dtype[Any]] = {"float": np.dtype("<f4"), "double": np.dtype("<f8")}
DTYPES |= {
    f"{sign}int{8 * size}_t": np.dtype(f"<{sign or 'i'}{size}")
    for sign in ("", "u")
    for size in (1, 2, 4, 8)
}
# A context line whose name has no escapes, so that it needs no JSON parser.
PLAIN_CONTEXT_PATTERN = re.compile(rb'\{"context": ?"([^"\\\0-\x1f]*)"\}\n')
# Parsing this line as JSON would take most of the time of a capture.
OBSERVATION_PATTERN = re.compile(rb'\{"observation": ?(0|[1-9][0-9]{0,17})\}\n')
_HEADER_REFERENCE = re.compile(rb'\{"features":([0-9]{1,9})\}\n')


class EventKind(IntEnum):
    OBSERVATION = 0
    OUTCOME = 1
    CONTEXT = 2
    HEADER = 3


class LogEvent(NamedTuple):
    kind: EventKind
    value: Any
    """An id, a context's name or a `LogHeader`."""


@dataclass(frozen=True)
class LogHeader(Schema):
    advice: TensorSpec | None = None
    stored: Any = field(default=None, compare=False)
    """The JSON metadata that this package stored in the header."""
    repeated_id: int | None = field(default=None, compare=False)
    """For the line `{"features":N}`, which repeats the latest header whose stored id is N."""

    __hash__ = Schema.__hash__

    def with_stored(self, stored: Any) -> LogHeader:
        """Return a copy with other metadata, which shares the cached hash and offsets."""
        hash(self)
        vars(result := copy(self))["stored"] = stored
        return result

    @cached_property
    def offsets(self) -> list[int]:
        """The offset of each feature in an observation's payload, and then the end offset."""
        return [0, *accumulate(spec.nbytes for spec in self.features)]

    @cached_property
    def specs(self) -> dict[str, TensorSpec]:
        return {spec.name: spec for spec in self.features}

    @cached_property
    def record_dtype(self) -> np.dtype[Any]:
        """The payload as a structured dtype, with a field for each of `specs`."""
        offsets = {
            spec.name: offset for spec, offset in zip(self.features, self.offsets, strict=False)
        }
        return np.dtype(
            {
                "names": list(self.specs),
                "formats": [(spec.dtype, spec.shape) for spec in self.specs.values()],
                "offsets": list(offsets.values()),
                "itemsize": self.record_bytes,
            }
        )

    @property
    def is_continuation(self) -> bool:
        """Whether the previous log and context continue, with other tensors."""
        return isinstance(self.stored, dict) and self.stored.get("continues") is True

    @property
    def record_bytes(self) -> int:
        return self.offsets[-1]

    @property
    def score_bytes(self) -> int:
        return self.score.nbytes if self.score else 0


def has_header_prefix(head: bytes) -> bool:
    """Return whether `head` starts like a header, which may be truncated at any byte."""
    start = re.sub(rb"^\xef\xbb\xbf|\s", b"", head)
    keys = (b'{"features":[', b'{"score":{', b'{"advice":{')
    return any(start[: len(key)] == key[: len(start)] for key in keys)


def resolve_header(header: LogHeader, headers_by_id: dict[int, LogHeader]) -> LogHeader:
    """Return the header that `header` repeats, or else `header`, registered under any id."""
    if header.repeated_id is None:
        if header.is_continuation and type(header.stored.get("id")) is int:
            headers_by_id[header.stored["id"]] = header
        return header
    if header.repeated_id not in headers_by_id:
        raise MalformedDataError(f"header {header.repeated_id} is repeated before it is defined")
    return headers_by_id[header.repeated_id]


def read_event(file: IO[bytes], header: LogHeader | None) -> LogEvent | None:
    """Return the next event without its payload, or None at the end of the file."""
    blank_bytes = 0
    while (line := file.readline(MAX_LINE_BYTES)).isspace():
        if (blank_bytes := blank_bytes + len(line)) > MAX_BLANK_BYTES:
            raise MalformedDataError(f"blank lines exceed the limit of {MAX_BLANK_BYTES >> 10} KiB")
    return parse_event(line, header) if line else None


def parse_event(line: bytes, header: LogHeader | None) -> LogEvent:
    if header and (match := OBSERVATION_PATTERN.fullmatch(line)):
        return LogEvent(EventKind.OBSERVATION, int(match[1]))
    if len(line) >= MAX_LINE_BYTES:
        raise MalformedDataError(f"a line is longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
    if not line.lstrip(b"\xef\xbb\xbf \t").startswith(b"{"):
        raise _make_invalid_event_error(line)
    if not line.endswith(b"\n"):
        raise TruncatedDataError(
            f"the file ends inside {'an event line' if header else 'the header'}"
        )
    if header and (reference := _HEADER_REFERENCE.fullmatch(line)):
        return LogEvent(EventKind.HEADER, LogHeader((), repeated_id=int(reference[1])))
    if (
        header is None
        or line.startswith(b'{"features"')
        or (b'"features"' in line and "features" in _parse_object(line))
    ):
        return LogEvent(EventKind.HEADER, parse_header(line))
    match _parse_object(line):
        case {"context": str(name)}:
            return LogEvent(EventKind.CONTEXT, name)
        case {"observation": number} if _is_count(number):
            return LogEvent(EventKind.OBSERVATION, number)
        case {"outcome": number} if _is_count(number):
            if header.score is None:
                raise MalformedDataError(
                    f"outcome {number} appears, but the header declares no score"
                )
            return LogEvent(EventKind.OUTCOME, number)
        case fields if fields and not fields.keys() & {"context", "observation", "outcome"}:
            name = truncate_text(next(iter(fields)))
            raise MalformedDataError(
                f"unknown event {name!r}, whose length the header does not specify"
            )
    raise _make_invalid_event_error(line)


def read_payload(file: IO[bytes], event: LogEvent, header: LogHeader) -> bytes:
    """Return the tensors that follow an observation or outcome line."""
    is_outcome = event.kind is EventKind.OUTCOME
    specs = (header.score,) if is_outcome and header.score else header.features
    size = header.score_bytes if is_outcome else header.record_bytes
    data = read_up_to(file, size)
    end = file.read(1)
    if end == b"\n":
        return data
    description = f"{event.kind.name.lower()} {event.value}"
    if end:
        raise MalformedDataError(
            f"{description} does not end after the {size:,} bytes that the header specifies"
        )
    remaining_bytes = len(data)
    for spec in specs:
        if remaining_bytes < spec.nbytes:
            raise TruncatedDataError(
                f"the file ends in {description}: {format_truncated_tensor(spec, remaining_bytes)}"
            )
        remaining_bytes -= spec.nbytes
    raise TruncatedDataError(f"the file ends before the newline that closes {description}")


def skip_payload(file: IO[bytes], event: LogEvent, header: LogHeader) -> None:
    """Validate and skip a payload in a seekable file, without copying it."""
    start = file.tell()
    file.seek(
        start + (header.score_bytes if event.kind is EventKind.OUTCOME else header.record_bytes)
    )
    if file.read(1) != b"\n":
        file.seek(start)
        read_payload(file, event, header)


def read_up_to(file: IO[bytes], size: int) -> bytes:
    """Return `size` bytes, or all that remain. An unbuffered pipe returns short reads."""
    parts = []
    while size and (part := file.read(size)):
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


def format_truncated_tensor(spec: TensorSpec, remaining_bytes: int) -> str:
    name = truncate_text(spec.name)
    return f"tensor {name!r} needs {spec.nbytes:,} bytes but {remaining_bytes:,} remain"


def make_unmatched_outcome_error(observation_id: int) -> MalformedDataError:
    return MalformedDataError(
        f"outcome {observation_id} does not follow observation {observation_id}"
    )


def parse_header(line: bytes) -> LogHeader:
    if len(line) < SHORT_HEADER_BYTES:
        return _parse_short_header(line)
    # The ranks of a run have the same thousands of specs, but different metadata.
    specs_text, marker, metadata_text = line.partition(METADATA_MARKER)
    if marker and not line.endswith(b"\r\n"):
        with suppress(MalformedDataError):
            if len(fields := _parse_object(b"{" + marker[1:] + metadata_text)) == 1:
                return parse_header(specs_text + b"}\n").with_stored(fields[METADATA_KEY])
    return (_parse_long_header if len(line) < CACHED_HEADER_BYTES else _parse_header)(line)


def _parse_header(line: bytes) -> LogHeader:
    if line.endswith(b"\r\n"):
        raise MalformedDataError(
            "the header ends in CR LF, so the file was written or copied as text, which alters "
            "the bytes of its tensors; write and copy logs in binary mode"
        )
    fields = _parse_object(line)
    if not isinstance(fields.get("features"), list):
        raise MalformedDataError("the header has no list of features")
    score, advice = (
        None if fields.get(key) is None else parse_spec(fields[key]) for key in ("score", "advice")
    )
    header = LogHeader(
        _intern_specs(tuple(map(parse_spec, fields["features"]))),
        score,
        advice,
        fields.get(METADATA_KEY),
    )
    check_size("an observation", header.record_bytes + header.score_bytes)
    return header


# A log whose shapes vary cycles through hundreds of short headers.
_parse_short_header = lru_cache(maxsize=1024)(_parse_header)
_parse_long_header = lru_cache(maxsize=32)(_parse_header)


@lru_cache(maxsize=8)
def _intern_specs(specs: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
    """Return an equal tuple that was seen before, so that equal headers compare by identity."""
    return specs


def parse_spec(fields: Any) -> TensorSpec:
    match fields:
        case {"name": str(name), "type": str(element), "shape": list(shape)}:
            description = f"tensor {truncate_text(name)!r}"
        case _:
            raise MalformedDataError(
                f"a tensor lacks a name, type or shape: {truncate_text(repr(fields))}"
            )
    if element not in DTYPES:
        raise MalformedDataError(
            f"{description} has type {truncate_text(element)!r}, not one of {', '.join(DTYPES)}"
        )
    if len(shape) > MAX_NDIM or not all(map(_is_count, shape)):
        raise MalformedDataError(
            f"{description} has the invalid shape {truncate_text(repr(shape))}"
        )
    # Empty axes count as 1, so that [0, 10**18] is rejected too.
    size = math.prod(length or 1 for length in shape) * DTYPES[element].itemsize
    check_size(f"{description} of shape {truncate_text(repr(shape))}", size)
    # No reader uses the port, so one that is not an integer is ignored.
    port = port if isinstance(port := fields.get("port"), int) else 0
    return TensorSpec(name, port, tuple(shape), DTYPES[element], fields.get("text") is True)


def _parse_object(line: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(line.decode(errors="replace").removeprefix("\ufeff"))
    except ValueError, RecursionError:
        raise _make_invalid_event_error(line) from None
    if not isinstance(fields, dict):
        raise _make_invalid_event_error(line)
    return fields


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _make_invalid_event_error(line: bytes) -> MalformedDataError:
    excerpt = truncate_text(repr(line[:48])[1:], 56)
    return MalformedDataError(
        f"expected one line of JSON for a header or event, but found {excerpt}"
    )
