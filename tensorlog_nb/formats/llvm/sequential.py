"""Reads a log sequentially, one observation at a time, in constant memory."""

import io
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from ...errors import DamagedLogError
from ...storage.failures import CorruptStreamError, MalformedDataError, convert_stream_error
from ...storage.streams import STREAM_ERRORS
from .syntax import (
    MAX_LINE_BYTES,
    OBSERVATION_PATTERN,
    EventKind,
    LogHeader,
    make_unmatched_outcome_error,
    parse_event,
    read_event,
    read_payload,
    read_up_to,
    resolve_header,
)


class RawObservation(NamedTuple):
    header: LogHeader
    context: str | None
    id: int
    record: bytes
    score: bytes | None = None


def read_events(
    file: IO[bytes], header: LogHeader | None = None, line: bytes = b""
) -> Iterator[tuple[EventKind, Any, LogHeader, bytes]]:
    """Yield each event's kind, value, current header and payload.

    It never reads ahead, so it suits a compiler that waits for a reply. To resume in the middle of
    a log, pass the current `header` and any `line` that was already read.
    """
    event = parse_event(line, header) if line else read_event(file, header)
    headers_by_id: dict[int, LogHeader] = {}
    while event:
        if header is None or event.kind is EventKind.HEADER:
            header = resolve_header(event.value, headers_by_id)
            event = event._replace(value=header)
        has_payload = event.kind <= EventKind.OUTCOME
        yield *event, header, read_payload(file, event, header) if has_payload else b""
        # A capture waits on this loop for every decision, so it makes as few calls as possible.
        size = header.record_bytes
        while match := OBSERVATION_PATTERN.fullmatch(line := file.readline(MAX_LINE_BYTES)):
            data = file.read(size + 1)
            if data[size:] != b"\n":
                # Finish a short read. If the payload is truncated or corrupt, this raises.
                data += read_up_to(file, size + 1 - len(data))
                read_payload(io.BytesIO(data), parse_event(line, header), header)
            yield EventKind.OBSERVATION, int(match[1]), header, data[:size]
        if not line:
            return
        event = read_event(file, header) if line.isspace() else parse_event(line, header)


def read_steps(file: IO[bytes], name: str, compression: str | None) -> Iterator[RawObservation]:
    """Yield every complete observation, and then raise if the log is truncated or corrupt."""
    context: str | None = None
    pending: RawObservation | None = None
    previous_kind, offset, row_count = EventKind.HEADER, 0, 0
    try:
        for kind, value, header, payload in read_events(file):
            if kind is EventKind.OUTCOME:
                if pending and pending.id == value:
                    yield pending._replace(score=payload)
                elif previous_kind is not EventKind.CONTEXT:
                    raise make_unmatched_outcome_error(value)
            elif pending:
                yield pending
            pending = None
            if kind is EventKind.HEADER:
                context = context if header.is_continuation else None
            elif kind is EventKind.CONTEXT:
                context = value
            elif kind is EventKind.OBSERVATION:
                row_count += 1
                if header.score:
                    pending = RawObservation(header, context, value, payload)
                else:
                    yield RawObservation(header, context, value, payload)
            previous_kind, offset = kind, file.tell()
        failure = None
    except MalformedDataError as error:
        failure = error
    except CorruptStreamError as error:
        raise DamagedLogError(
            f"{name}: the {compression} data is corrupt ({error}).",
            "Values that were read from it before may be wrong.",
        ) from None
    except STREAM_ERRORS as error:
        failure = convert_stream_error(error, compression)
    if pending:
        yield pending
    if failure:
        raise failure.to_problem(name, offset, context, row_count).to_error()
