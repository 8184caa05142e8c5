"""The source locations and times of a log's observations, as typed events.

The tags and serialized field names of the events are part of the trail file format.
"""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from ..arrays.spec import Array
from ..demangling import demangle_symbol

# Matched on the path alone, because a log often comes from another machine.
_LIBRARY_PATH_PATTERN = re.compile(
    r"/(site|dist)-packages/|/lib(64)?/(python\d|clang/|gcc/)|^/usr/(local/)?include/|^<frozen "
    r"|/include/c\+\+/|^/usr/(bin/\.\./)?lib/|\.sdk/|/Lib/|/Windows Kits/"
    r"|/tensorflow/python/|/\.cargo/registry/|^/rustc/"
)

DEFINITION_ROW = -1
"""The `row` of an `OpEvent` that defines a graph op and belongs to no observation."""


class Location(NamedTuple):
    """A line of source code, which prints as `path:line`.

    >>> str(tl.Location("main.c", 3, "main"))
    'main.c:3'
    """

    path: str
    line: int
    function: str = ""

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"


type Stack = tuple[Location, ...]
"""Call frames, outermost first."""


class TraceEvent(Struct, frozen=True, omit_defaults=True, gc=False, tag_field="type"):
    """The base class of the events of an observation."""

    row: int = field(name="row")
    name: str = field(name="name", default="")
    stack: Stack = field(name="stack", default=())
    time: float | None = field(name="time", default=None)
    """Seconds since the Unix epoch."""
    duration: float | None = field(name="duration", default=None)
    """Microseconds since the previous event."""

    def get_column_value(self, column: str) -> Any:
        """Return this event's value for a trail column, or None if it has none."""
        if column in ("path", "line"):
            return getattr(get_user_location(self.stack), column, None) or None
        return getattr(self, column, None)


class ObservationEvent(TraceEvent, frozen=True, tag="observation"):
    """A program wrote an observation. `name` is the context."""


class InliningEvent(TraceEvent, frozen=True, tag="inlining"):
    """An inlining decision. `name` is the mangled callee."""

    inlined: bool | None = field(name="inlined", default=None)
    ambiguous: bool = field(name="ambiguous", default=False)
    """Whether several remarks match the observation, so that none was assigned."""

    @property
    def callee(self) -> str | None:
        return None if self.inlined is None else demangle_symbol(self.name)

    @property
    def caller(self) -> str | None:
        return None if self.inlined is None else demangle_symbol(self.stack[-1].function)


class TensorEvent(TraceEvent, frozen=True):
    """The base class of events that count the non-finite values of a tensor."""

    tensor: str = field(name="tensor", default="")
    nan_count: int = field(name="nans", default=0)
    inf_count: int = field(name="infs", default=0)
    """Includes NaNs if a TensorFlow dump does not distinguish them from infinities."""


class OpEvent(TensorEvent, frozen=True, tag="op"):
    """An output, or the definition, of the TensorFlow op `name`."""

    op_type: str = field(name="op_type", default="")


class Phase(StrEnum):
    """The part of a training step in which a non-finite value originated, in execution order."""

    PARAMETER = "parameter"
    """A parameter or buffer contained it before the forward pass."""
    INPUT = "input"
    FORWARD = "forward"
    BETWEEN = "between"
    """Code outside any module call, after `previous_module`."""
    LOSS = "loss"
    BACKWARD = "backward"
    BUFFER = "buffer"
    """The pass wrote it to a buffer, and the outputs stayed finite."""
    GRADIENT = "gradient"
    """Only parameter gradients contain it, as after an all-reduce."""
    OPTIMIZER = "optimizer"


class OriginEvent(TensorEvent, frozen=True, tag="origin"):
    """The origin of a NaN or an infinity in a watched model.

    `name` is the module, and `tensor` is the first recorded tensor that contains the value.
    """

    phase: Phase = field(name="phase", default=Phase.FORWARD)
    module_type: str = field(name="module_type", default="")
    operation: str = field(name="operation", default="")
    """Empty if unknown. In the phase `PARAMETER`, the name of the parameter."""
    precision: str = field(name="precision", default="")
    """The autocast dtype, if autocast was enabled."""
    previous_module: str = field(name="previous_module", default="")
    is_scale_overflow: bool = field(name="scale_overflow", default=False)
    """Whether only the loss scale of a GradScaler caused it."""
    follows_infinity: bool = field(name="follows_infinity", default=False)
    """Whether the preceding event is the origin of the infinity that produced this NaN."""


class SkipEvent(TraceEvent, frozen=True, tag="skip"):
    """The recorder could not summarize the tensor `name`."""

    reason: str = field(name="reason", default="")


class Recorder(StrEnum):
    """The producer of a trail's events. The values are stored in trail files."""

    REMARKS = "remarks"
    WRITER = "writer"
    DUMP = "dump"
    WATCH = "watch"


class SourceFileInfo(NamedTuple):
    """What a log records about one source file."""

    path: str
    digest: str = ""
    recorded_at: float = 0
    """Without a digest, a later modification time means that the file may have been edited."""
    quoted_lines: Mapping[int, str] = {}
    text: Sequence[str] = ()
    base_directory: str = ""
    """A directory besides the working directory against which a relative `path` resolves."""


@dataclass(eq=False)
class Trail:
    events: list[TraceEvent] = dataclasses.field(default_factory=list)
    """In chronological order."""
    definitions: list[TraceEvent] = dataclasses.field(default_factory=list)
    """The ops of graphs, including those that never ran."""
    files: dict[str, SourceFileInfo] = dataclasses.field(default_factory=dict)

    @classmethod
    def concatenate(cls, parts: Iterable[tuple[int, Callable[[], Trail]]]) -> Trail:
        """Join (first row, reader) pairs. Different files with one path get distinct names."""
        result, names_by_path = cls(), defaultdict[str, dict[str, str]](dict)
        for first_row, read in parts:
            part = read()
            renames: dict[str, str] = {}
            for path, info in part.files.items():
                names, version = names_by_path[path], info.digest or info.base_directory
                name = names.setdefault(version, f"{path} ({len(names) + 1})" if names else path)
                quoted_lines = {**result.files.get(name, info).quoted_lines, **info.quoted_lines}
                result.files[name] = info._replace(quoted_lines=quoted_lines)
                renames |= {path: name} if name != path else {}
            result.events += (_relocate_event(event, first_row, renames) for event in part.events)
            result.definitions += (_relocate_event(op, 0, renames) for op in part.definitions)
        return result

    def get_definitions(self, events: Iterable[TraceEvent]) -> list[TraceEvent]:
        """Return the definitions of the graph ops that produced `events`."""
        op_keys = {(event.name, event.stack) for event in events}
        return [op for op in self.definitions if (op.name, op.stack) in op_keys]

    def get_events(self, row: int) -> Sequence[TraceEvent]:
        return self._events_by_row.get(row, ())

    def get_primary_event(self, row: int) -> TraceEvent | None:
        """Return the row's first event with a NaN, else with an infinity, else its first."""
        return max(self.get_events(row), key=_get_priority, default=None)

    @cached_property
    def start_time(self) -> float | None:
        return min((event.time for event in self.events if event.time is not None), default=None)

    def get_elapsed_microseconds(self, event: TraceEvent) -> float:
        """Return the time since the first event, or NaN if `event` has no time."""
        if event.time is None:
            return np.nan
        return round((event.time - (self.start_time or 0)) * 1e6, 1)

    def get_elapsed_by_row(self, rows: Array) -> Array:
        """Return the elapsed microseconds at the first event of each row, or NaN."""
        row_events = map(self.get_events, rows.tolist())
        get_elapsed = self.get_elapsed_microseconds
        return np.array([get_elapsed(e[0]) if e else np.nan for e in row_events], float)

    @cached_property
    def _events_by_row(self) -> dict[int, list[TraceEvent]]:
        events_by_row = defaultdict(list)
        for event in self.events:
            events_by_row[event.row].append(event)
        return events_by_row


@dataclass(eq=False)
class LazyTrail:
    """A trail that is parsed on the first call."""

    recorders: frozenset[Recorder] = frozenset()
    read: Callable[[], Trail] = Trail
    verified_prefix: tuple[int, int] = (0, 0)
    """The length and checksum of the log bytes against which a trail file was verified."""
    _trail: Trail | None = None

    @classmethod
    def from_trail(cls, trail: Trail, *recorders: Recorder) -> LazyTrail:
        return cls(frozenset(recorders), _trail=trail)

    @classmethod
    def concatenate(cls, parts: Sequence[tuple[int, LazyTrail]]) -> LazyTrail:
        """Join (first row, trail) pairs without parsing them."""
        parts = [(first_row, part) for first_row, part in parts if part.recorders]
        if len(parts) == 1 and not parts[0][0]:
            return parts[0][1]
        recorders = frozenset(recorder for _, part in parts for recorder in part.recorders)
        return cls(recorders, partial(Trail.concatenate, parts))

    def __call__(self) -> Trail:
        self._trail = self._trail or self.read()
        return self._trail


def compute_text_digest(lines: Iterable[str]) -> str:
    """Return a digest of `lines` that ignores line terminators and trailing whitespace."""
    text = "\n".join(map(str.rstrip, lines)).rstrip()
    return xxh3_64_hexdigest(text.encode(errors="replace"))


@lru_cache(maxsize=4096)
def is_library_file(path: str) -> bool:
    """Return whether `path` belongs to an installed library or is a system header."""
    return bool(_LIBRARY_PATH_PATTERN.search(path.replace("\\", "/")))


def get_user_location(stack: Stack) -> Location | None:
    """Return the innermost frame outside libraries, or else the innermost frame."""
    user_frames = (frame for frame in reversed(stack) if not is_library_file(frame.path))
    return next(user_frames, stack[-1] if stack else None)


def get_tensor_name(event: TraceEvent) -> str:
    """Return the tensor that `event` concerns, or "" if it concerns a whole observation."""
    return event.tensor if isinstance(event, TensorEvent) else ""


def _get_priority(event: TraceEvent) -> int:
    if not isinstance(event, TensorEvent):
        return 0
    return 2 if event.nan_count else min(event.inf_count, 1)


def _relocate_event(event: TraceEvent, row_offset: int, renames: Mapping[str, str]) -> TraceEvent:
    stack = event.stack
    if renames:
        stack = tuple(frame._replace(path=renames.get(frame.path, frame.path)) for frame in stack)
    return replace(event, row=event.row + row_offset, stack=stack)
