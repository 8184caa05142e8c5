"""Read a dump into memory. A graph is a context, with an observation for each pass through it.

Eager ops and graph calls form the last context, with one observation each. Every host has its own
contexts, but a worker's traces refer to the graphs and stacks in the chief's files.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from ...arrays.spec import Array, FeatureInfo
from ...core.index import LogFile
from ...core.skipped import SkippedData
from ...core.trail import (
    LazyTrail,
    Location,
    OpEvent,
    Recorder,
    SourceFileInfo,
    Stack,
    TraceEvent,
    Trail,
    compute_text_digest,
)
from ...errors import NotALogError, TensorLogError
from ...storage.compression import COMPRESSIONS
from ...storage.content import CacheBudget, open_content
from ...storage.failures import MalformedDataError, TruncatedDataError, get_root_cause
from ...storage.framing import iter_records
from ...storage.streams import read_small_file
from ...text_formatting import format_count, truncate_text
from ..blocks import ArrayBlock
from ..protocols import ReadResult
from ..protos import parse_protobuf
from ..stored_metadata import NO_VALUES_WARNING, RING_BUFFER_WARNING
from ..trail import MAX_FRAMES
from .tensors import (
    FULL_TENSOR,
    MESSAGES,
    OPAQUE_DTYPES,
    ORIGINAL_TYPES,
    SHAPE,
    STRING,
    UNKNOWN_LENGTH,
    decode_output,
)

EAGER_CONTEXT = "eager"
RING_BUFFER_RECORDS = 1000
BLOCK_ROWS = 256
MAX_NAME_LENGTH = 256
MAX_FILE_BYTES = 4 << 30
MAX_METADATA_BYTES = 1 << 20


@dataclass
class _GraphPass:
    tensors: dict[str, Array] = field(default_factory=dict)
    events: dict[str, TraceEvent] = field(default_factory=dict)


class HostStart(NamedTuple):
    time: float = 0
    run_id: str = ""


def read_host_start(stem: str) -> HostStart:
    """Return the start time and run id of a host's files, or defaults if they are unreadable."""
    try:
        data = read_small_file(_find_file(stem, "metadata") or "", MAX_METADATA_BYTES)
        event = parse_protobuf(MESSAGES.DebugEvent, next(iter_records(data))[0])
    except TensorLogError, MalformedDataError, StopIteration:
        return HostStart()
    return HostStart(event.time, event.metadata.run)


class TfdbgReader:
    def __init__(self, stems: Sequence[str], format_name: str) -> None:
        """Read the dump. `stems` has an entry for each host, the chief's first."""
        self.result, self._format_name = ReadResult(), format_name
        self._stem = stems[0]
        """The stem of the host that is being read."""
        self._first_file_index = 0
        self._files: list[tuple[str, list[str]]] = []
        self._frames: dict[str, Location] = {}
        self._stacks: dict[bytes, Stack] = {}
        self._graphs: dict[str, str] = {}
        self._ops: dict[tuple[str, str], OpEvent] = {}
        self._steps: defaultdict[tuple[str, str | None], list[_GraphPass]] = defaultdict(list)
        self._dtypes: defaultdict[str, set[int]] = defaultdict(set)
        self._modes: set[int] = set()
        self._skipped: dict[str, SkippedData] = {}
        self._has_unknown_lengths = False
        self._real_paths: list[str] = []
        self._nbytes = 0
        for stem in stems:
            self._stem, self._first_file_index = stem, len(self._files)
            self._read_file("source_files", self._add_source_file)
            self._read_file("stack_frames", self._add_frame)
            self._read_file("graphs", self._add_graph_or_op)
        counts = []
        for kind, add_event in (
            ("graph_execution_traces", self._add_trace),
            ("execution", self._add_execution),
        ):
            for stem in stems:
                self._stem = stem
                counts.append(self._read_file(kind, add_event))
        self._real_paths += filter(None, (_find_file(stem, "metadata") for stem in stems))
        self._build_result()
        self._add_warnings(max(counts))

    def _read_file(self, kind: str, add_event: Callable[[Any], None]) -> int:
        if (path := _find_file(self._stem, kind)) is None:
            problem = TruncatedDataError("this file of the dump is missing").to_problem(
                f"{self._stem}.{kind}", 0, None, 0
            )
            self.result.problems.append(problem)
            return 0
        with open_content(path, CacheBudget(0)) as content:
            data = content.read(0, MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise NotALogError(
                f"{path} exceeds the limit of {MAX_FILE_BYTES >> 30} GiB for a dump."
            )
        self._nbytes += len(data)
        self._real_paths.append(os.path.realpath(path))
        count, intact_bytes, failure = 0, 0, None
        try:
            for payload, end in iter_records(data):
                add_event(parse_protobuf(MESSAGES.DebugEvent, payload))
                count, intact_bytes = count + 1, end
        except MalformedDataError as error:
            failure = error.copy_without_traceback()
        if failure := get_root_cause(failure, content.failure, content.compression):
            intact_count = sum(map(len, self._steps.values()))
            self.result.problems.append(failure.to_problem(path, intact_bytes, None, intact_count))
        return count

    def _add_source_file(self, event: Any) -> None:
        self._files.append((event.source_file.path, list(event.source_file.lines)))

    def _add_frame(self, event: Any) -> None:
        location = event.frame.location
        if 0 <= location.file < len(self._files) - self._first_file_index:
            path = self._files[self._first_file_index + location.file][0]
            self._frames[event.frame.id] = Location(path, location.line, location.function)

    def _get_stack(self, stack: Any) -> Stack:
        if (key := stack.SerializeToString()) not in self._stacks:
            frame_ids = stack.frame_ids[-MAX_FRAMES:]
            self._stacks[key] = tuple(filter(None, map(self._frames.get, frame_ids)))
        return self._stacks[key]

    def _add_graph_or_op(self, event: Any) -> None:
        if event.HasField("graph"):
            self._graphs[event.graph.id] = event.graph.name
        elif event.HasField("op"):
            op = event.op
            self._ops[op.graph_id, op.name] = OpEvent(
                -1, op.name, self._get_stack(op.stack), op_type=op.type
            )

    def _add_trace(self, event: Any) -> None:
        trace = event.trace
        op = self._ops.get((trace.graph_id, trace.op_name)) or OpEvent(-1, trace.op_name, ())
        name, steps = f"{op.name}:{trace.slot}", self._steps[self._stem, trace.graph_id]
        # No step number is written, so a pass ends where an output repeats.
        step = _GraphPass() if not steps or name in steps[-1].events else steps[-1]
        self._add_output(step, name, op, event.time, trace.mode, trace.tensor)
        if not steps or step is not steps[-1]:
            steps.append(step)

    def _add_execution(self, event: Any) -> None:
        execution, step = event.execution, _GraphPass()
        # The name is copied for each output.
        op = OpEvent(
            -1,
            truncate_text(execution.type, MAX_NAME_LENGTH),
            self._get_stack(execution.stack),
            op_type=execution.type,
        )
        for slot, tensor in enumerate(execution.tensors or [MESSAGES.Tensor()]):
            self._add_output(step, f"{op.name}:{slot}", op, event.time, execution.mode, tensor)
        self._steps[self._stem, None].append(step)

    def _add_output(
        self, step: _GraphPass, name: str, op: OpEvent, time: float, mode: int, tensor: Any
    ) -> None:
        tensors, nan_count, inf_count = decode_output(name, mode, tensor)
        self._modes.add(mode)
        if mode == FULL_TENSOR and tensors:
            self._dtypes[name].add(tensor.dtype)
        elif mode == FULL_TENSOR and tensor.dtype not in OPAQUE_DTYPES:
            reason = f"TensorFlow dtype {tensor.dtype} is not supported"
            self._skipped[name] = SkippedData("tensor", name, reason)
        if mode == SHAPE and tensors and UNKNOWN_LENGTH in tensors[f"{name}.shape"]:
            self._has_unknown_lengths = True
        step.tensors |= tensors
        step.events[name] = OpEvent(
            -1, op.name, op.stack, time, None, name, nan_count, inf_count, op.op_type
        )

    def _build_result(self) -> None:
        result, passes = self.result, list[_GraphPass]()
        text_names = {name for name, types in self._dtypes.items() if STRING in types}
        for name, (first, *other_dtypes) in self._dtypes.items():
            if first in ORIGINAL_TYPES and not other_dtypes:
                result.features[name] = FeatureInfo(ORIGINAL_TYPES[first])
        for (_, graph), steps in self._steps.items():
            result.context_names.append(
                EAGER_CONTEXT if graph is None else self._graphs.get(graph, "")
            )
            result.context_starts.append(len(passes))
            for start in range(0, len(steps), BLOCK_ROWS):
                rows = [step.tensors for step in steps[start : start + BLOCK_ROWS]]
                try:
                    table = ArrayBlock.from_rows(rows, start + np.arange(len(rows)), text_names)
                except MalformedDataError as failure:
                    raise NotALogError(f"{self._stem}: {failure}.") from None
                result.blocks.append(table)
                result.schemas.append(table.schema)
            passes += steps
        definitions, files = list[TraceEvent](self._ops.values()), self._files
        read = partial(_build_trail, [step.events for step in passes], definitions, files)
        result.lazy_trail = LazyTrail(frozenset({Recorder.DUMP}), read)
        directory = str(Path(self._stem).absolute().parent)
        result.skipped += self._skipped.values()
        result.files.append(
            LogFile(
                directory,
                Path(directory).name,
                self._format_name,
                self._nbytes,
                None,
                self._real_paths,
            )
        )

    def _add_warnings(self, max_record_count: int) -> None:
        warnings = self.result.warnings
        if max_record_count >= RING_BUFFER_RECORDS:
            warnings[RING_BUFFER_WARNING] = (
                f"By default a dump keeps only its last {RING_BUFFER_RECORDS:,} records, so "
                "the first NaN "
                "may be lost and the first observation partial. circular_buffer_size=-1 keeps all."
            )
        if self._has_unknown_lengths:
            warnings["Some shapes are incomplete"] = (
                "TensorFlow records the lengths of only the last six axes. "
                f"Each axis before those is shown as {UNKNOWN_LENGTH}."
            )
        if graphs := {graph for _, graph in self._steps if graph} - self._graphs.keys():
            warnings["Some graphs are missing"] = (
                f"The ops of {format_count(len(graphs), 'graph')} have no type or source "
                "line. If the "
                "job ran on several hosts, put the files of all of them in one directory."
            )
        if self._modes - {FULL_TENSOR}:
            content = "ops, times and stacks" if self._modes <= {0, 1} else "counts or shapes"
            warnings[NO_VALUES_WARNING] = (
                f'It contains only {content}. tensor_debug_mode="FULL_TENSOR" records values.'
            )


def _find_file(stem: str, kind: str) -> str | None:
    names = (f"{stem}.{kind}{suffix}" for suffix in ("", *(c.suffix for c in COMPRESSIONS)))
    return next(filter(os.path.exists, names), None)


def _build_trail(
    steps: list[dict[str, TraceEvent]],
    definitions: list[TraceEvent],
    files: list[tuple[str, list[str]]],
) -> Trail:
    timed_events = [
        (event.time or 0, row, event) for row, step in enumerate(steps) for event in step.values()
    ]
    events: list[TraceEvent] = []
    previous_time: float | None = None
    for time, row, event in sorted(timed_events, key=itemgetter(0)):
        duration = None if previous_time is None else round((time - previous_time) * 1e6, 1)
        events.append(replace(event, row=row, duration=duration))
        previous_time = time
    file_infos = {
        path: SourceFileInfo(path, compute_text_digest(text), text=text)
        for path, text in files
        if text
    }
    return Trail(events, definitions, file_infos)
