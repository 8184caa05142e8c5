"""The decisions of a compile as an LLVM log, appended as they are made and scored at the end."""

import io
import shutil
from collections.abc import Callable, Mapping, Sequence
from copy import replace
from functools import partial
from typing import IO, Any

import numpy as np

from ...arrays.spec import Array, TensorSpec
from ...core.metadata import Metadata, Module
from ...core.view import View
from ...errors import UsageError
from ...formats.llvm.sequential import read_events
from ...formats.llvm.syntax import EventKind, LogHeader, parse_header
from ...formats.llvm.writer import (
    CONTINUATION_METADATA,
    encode_event,
    encode_header,
    encode_observation,
    encode_outcome,
)
from ...formats.stored_metadata import StoredMetadata
from ...io.loading import open_view
from ...recording.writer import STORAGE_DTYPES
from .capture_file import CaptureFile
from .decision import PendingObservation
from .scores import Costs

type _OutputSpec = tuple[str, tuple[int, ...], np.dtype[Any]]


class Transcript:
    """Buffers the header until the first decision, whose additional outputs become features."""

    def __init__(self, file: CaptureFile, module: Module) -> None:
        self._file, self._partial_metadata = file, Metadata([module])
        self._append: Callable[[bytes], None] | None = None
        """Set while a decision without outputs can be appended with no header or context line."""
        self.context_names: list[str] = []
        self._context_lengths: list[int] = []
        self._declared_specs: tuple[TensorSpec, ...] = ()
        self._written_header: LogHeader | None = None
        self._output_specs: list[_OutputSpec] | None = None
        self._output_names: dict[str, None] = {}
        self._buffer = bytearray()

    def declare_features(self, features: Sequence[TensorSpec], action: TensorSpec) -> None:
        """Set the specs of later decisions. The action is last, as in LLVM's development mode."""
        self._declared_specs, self._output_specs = (*features, action), None
        self._append = None

    def start_context(self, name: str) -> None:
        self.context_names.append(name)
        self._context_lengths.append(0)
        self._buffer += encode_event(context=name)
        self._append = None

    def add_decision(
        self, observation: PendingObservation, reply: bytes, outputs: Mapping[str, Any]
    ) -> None:
        """Append `observation`, the policy's additional `outputs` and the action in `reply`."""
        if self._append and not outputs:
            self._append(encode_observation(observation.id, observation.record + reply))
        else:
            arrays = {name: _to_storable_array(value) for name, value in outputs.items()}
            self._update_header([(name, a.shape, a.dtype) for name, a in arrays.items()])
            record = b"".join((observation.record, *(a.tobytes() for a in arrays.values()), reply))
            self._file.write(bytes(self._buffer) + encode_observation(observation.id, record))
            self._buffer.clear()
            self._append = None if outputs else self._file.recording_file.append
        self._context_lengths[-1] += 1

    def read_snapshot(self) -> View:
        """Return a copy of the decisions made so far."""
        if self._file.is_started:
            return self._file.read_snapshot()
        line = _encode_first_line(LogHeader(self._declared_specs), self._partial_metadata)
        return open_view(io.BytesIO(line))

    def finish(self, metadata: Metadata, costs: Costs | None) -> View:
        """Finalize the log. The last step of a context gets its cost, and other steps score 0."""
        if self._written_header is None:
            self._buffer[:0] = encode_header(LogHeader(self._declared_specs))
        self._file.write(bytes(self._buffer))
        (module,) = metadata.modules
        details = replace(module.details, policy_outputs=tuple(self._output_names))
        metadata = replace(metadata, modules=[replace(module, details=details)])
        if costs is None:
            return self._file.finalize_log(partial(_copy_with_metadata, metadata))
        results = self._assign_context_costs(costs)
        final_scores = [results[i] for i, length in enumerate(self._context_lengths) if length]
        if final_scores and not isinstance(costs, Mapping):
            final_scores[-1] = costs
        lengths = list(filter(None, self._context_lengths))
        metadata = replace(metadata, results=results)
        return self._file.finalize_log(partial(_copy_with_scores, metadata, lengths, final_scores))

    def _assign_context_costs(self, costs: Costs) -> dict[int, float | None]:
        """Return the cost of each context, such that every cost is counted exactly once."""
        names = self.context_names
        if not isinstance(costs, Mapping):
            return dict.fromkeys(range(len(names)), 0) | {len(names) - 1: costs}
        first_indexes = {name: index for index, name in reversed(list(enumerate(names)))}
        return {
            index: 0 if first_indexes[name] != index and name in costs else costs.get(name)
            for index, name in enumerate(names)
        }

    def _update_header(self, output_specs: list[_OutputSpec]) -> None:
        if output_specs == self._output_specs:
            return
        *features, action = self._declared_specs
        outputs = {name: TensorSpec(name, 0, shape, dtype) for name, shape, dtype in output_specs}
        for spec in self._declared_specs:
            if spec.name in outputs:
                raise UsageError(f"The policy's output {spec.name!r} has the name of a feature.")
        self._output_names |= dict.fromkeys(outputs)
        header = LogHeader((*features, *outputs.values(), action))
        if self._written_header is None:
            self._buffer[:0] = _encode_first_line(header, self._partial_metadata)
        elif header != self._written_header:
            self._buffer += encode_header(replace(header, stored=CONTINUATION_METADATA))
        self._written_header, self._output_specs = header, output_specs


def _to_storable_array(value: Any) -> Array:
    array: Array = np.atleast_1d(value)
    return array.astype(STORAGE_DTYPES.get(array.dtype.name, array.dtype))


def _encode_first_line(header: LogHeader, metadata: Metadata) -> bytes:
    return encode_header(replace(header, stored=StoredMetadata(metadata).to_json()))


def _copy_with_metadata(metadata: Metadata, source: IO[bytes], target: IO[bytes]) -> None:
    target.write(_encode_first_line(parse_header(source.readline()), metadata))
    shutil.copyfileobj(source, target)


def _copy_with_scores(
    metadata: Metadata,
    context_lengths: list[int],
    final_scores: list[float | None],
    source: IO[bytes],
    target: IO[bytes],
) -> None:
    values = np.array([score for score in final_scores if score is not None], np.float64)
    with np.errstate(over="ignore"):
        dtype = np.dtype("<f4" if (values.astype(np.float32) == values).all() else "<f8")
    score_spec, zero = TensorSpec("reward", 0, (1,), dtype), bytes(dtype.itemsize)
    scores_by_count = dict(zip(np.cumsum(context_lengths).tolist(), final_scores, strict=True))
    count = 0
    for kind, value, header, payload in read_events(source):
        if kind is EventKind.HEADER:
            scored_header = replace(header, score=score_spec)
            line = (
                encode_header(scored_header)
                if header.is_continuation
                else _encode_first_line(scored_header, metadata)
            )
            target.write(line)
        elif kind is EventKind.CONTEXT:
            target.write(encode_event(context=value))
        else:
            target.write(encode_observation(value, payload))
            count += 1
            if count not in scores_by_count:
                target.write(encode_outcome(value, zero))
            elif (score := scores_by_count[count]) is not None:
                target.write(encode_outcome(value, np.array(score, dtype).tobytes()))
