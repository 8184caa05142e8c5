"""Parsing of the lines of a trail file, in versions 1 and 2."""

import json
from collections.abc import Iterator
from operator import index
from typing import Any, NamedTuple

from google_crc32c import extend
from msgspec import Struct, convert
from msgspec.structs import force_setattr

from ...core.trail import (
    DEFINITION_ROW,
    InliningEvent,
    Location,
    ObservationEvent,
    OpEvent,
    OriginEvent,
    Phase,
    Recorder,
    SkipEvent,
    SourceFileInfo,
    Stack,
    TraceEvent,
    Trail,
)
from ...errors import NotALogError
from . import MAX_FRAMES, SEAL_PREFIX, VERSION

# msgspec's ValidationError is a ValueError.
PARSE_ERRORS = ValueError, LookupError, TypeError, OverflowError, RecursionError
_CORRUPT = "the file is corrupt."
_EVENT_LIST = list[ObservationEvent | InliningEvent | OpEvent | OriginEvent | SkipEvent]


class Seal(NamedTuple):
    start: int
    """The offset of the seal line in the trail."""
    end: int
    log_length: int
    log_checksum: int
    trail_checksum: int


class _Version1Event(Struct, array_like=True, forbid_unknown_fields=True):
    """Version 1 stores every kind of event as one array, with the fields in this order."""

    row: int
    name: str
    stack_index: int
    time: float | None = None
    duration: float | None = None
    kind: str = ""
    """An op type, or the tab-separated fields of an origin."""
    inlined: bool | None = None
    ambiguous: bool = False
    tensor: str = ""
    nan_count: int = 0
    inf_count: int = 0

    def to_event(self, stacks: list[Stack], has_origins: bool) -> TraceEvent:
        common_fields = self.row, self.name, stacks[self.stack_index], self.time, self.duration
        if self.inlined is not None or self.ambiguous:
            return InliningEvent(*common_fields, self.inlined, self.ambiguous)
        if not (self.kind or self.tensor or self.row == DEFINITION_ROW):
            return ObservationEvent(*common_fields)
        counts = self.tensor, self.nan_count, self.inf_count
        phase, module_type, operation, source, precision, *_ = (self.kind + "\t" * 4).split("\t")
        if not (has_origins and phase in Phase):
            return OpEvent(*common_fields, *counts, self.kind)
        return OriginEvent(
            *common_fields,
            *counts,
            Phase(phase),
            module_type,
            operation,
            precision,
            # Version 1 does not record whether a GradScaler was active.
            is_scale_overflow=precision == "float16" and phase in (Phase.BACKWARD, Phase.LOSS),
            follows_infinity=bool(source),
        )


def parse_header(data: bytes) -> tuple[int, frozenset[Recorder]]:
    """Return the version and the recorders from the first line of a trail."""
    try:
        header = json.loads(data[: data.index(b"\n")])
        if (version := header["tensorlog_trail"]) in range(1, VERSION + 1):
            return version, frozenset(map(Recorder, header["recorders"]))
    except PARSE_ERRORS:
        raise NotALogError(_CORRUPT) from None
    raise NotALogError(f"a later release wrote it (supported: {VERSION}). Upgrade tensorlog_nb.")


def find_last_seal(data: bytes, max_log_length: int) -> Seal | None:
    """Return the last seal with `log_length <= max_log_length`, after verifying the trail to it."""
    try:
        seal = next((s for s in _iter_seals(data) if s.log_length <= max_log_length), None)
    except PARSE_ERRORS:
        raise NotALogError(_CORRUPT) from None
    if seal and extend(0, data[: seal.start]) != seal.trail_checksum:
        raise NotALogError(_CORRUPT)
    return seal


def parse_records(data: bytes, base_directory: str) -> tuple[Trail, list[Stack]]:
    """Return the trail in `data` and its stack table. Raise one of `PARSE_ERRORS` if invalid."""
    trail, stacks, quoted_by_name = Trail(), list[Stack](), dict[str, dict[int, str]]()
    has_origins = Recorder.WATCH in parse_header(data)[1]
    arrays, objects, stack_indices = list[Any](), list[Any](), list[int]()
    for record in json.loads(b"[%b]" % data.rstrip().replace(b"\n", b",")):
        if type(record) is list:
            arrays.append(record)
        elif "type" in record:
            objects.append(record)
            stack_indices.append(dict.pop(record, "stack"))
        elif "stack" in record:
            stacks.append(tuple(_parse_location(*frame) for frame in record["stack"][-MAX_FRAMES:]))
        elif "file" in record:
            name, path, digest, recorded_at, quoted_pairs = record["file"]
            quoted_lines = quoted_by_name.setdefault(name, {})
            quoted_lines |= {int(line): str(text) for line, text in quoted_pairs}
            trail.files[name] = SourceFileInfo(
                str(path), str(digest), float(recorded_at), quoted_lines, (), base_directory
            )
    events: list[TraceEvent] = convert(objects, _EVENT_LIST)
    for event, stack_index in zip(events, stack_indices, strict=True):
        force_setattr(event, "stack", stacks[stack_index])
    # A resumed version 1 trail continues with version 2 events.
    old_events = [
        old_event.to_event(stacks, has_origins)
        for old_event in convert(arrays, list[_Version1Event])
    ]
    for event in *old_events, *events:
        if not event.stack and getattr(event, "inlined", None) is not None:
            raise ValueError("an inlining decision has no call site")
        (trail.definitions if event.row == DEFINITION_ROW else trail.events).append(event)
    return trail, stacks


def _iter_seals(data: bytes) -> Iterator[Seal]:
    """Yield each complete seal line, last first."""
    offset = data.rfind(b"\n")
    while (offset := data.rfind(b"\n" + SEAL_PREFIX, 0, offset)) >= 0:
        end = data.index(b"\n", offset + 1) + 1
        yield Seal(offset + 1, end, *map(index, json.loads(data[offset:end])["seal"]))


def _parse_location(path: str, line: int, function: str) -> Location:
    return Location(str(path), int(line) % 2**32, str(function))
