"""The streaming reader, with the API of LLVM's and ML-Compiler-Bridge's `log_reader`.

It supports empty contexts, missing outcomes, repeated headers and compressed files. For a truncated
or corrupt file, it yields the complete observations and then raises.
"""

import ctypes
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import IO, Any

import numpy as np

from .arrays import spec as internal
from .errors import DamagedLogError, TruncatedLogError
from .formats.bridge.messages import read_message
from .formats.llvm import syntax
from .formats.llvm.dump import format_batches, format_tensor_line, iter_step_batches
from .formats.llvm.sequential import RawObservation, read_events, read_steps
from .formats.llvm.syntax import EventKind, LogEvent, LogHeader
from .formats.protocols import HEAD_BYTES
from .formats.unsupported_formats import make_not_a_log_error
from .storage.failures import MalformedDataError, TruncatedDataError
from .storage.streams import get_file_name, open_binary_input, open_decompressed

__all__ = [
    "TensorSpec",
    "TensorValue",
    "main",
    "pretty_print_tensor_value",
    "read_header",
    "read_one_observation",
    "read_stream",
    "read_stream2",
    "read_tensor",
]


@dataclass(frozen=True)
class TensorSpec:
    name: str
    port: int
    shape: list[int]
    element_type: type

    @staticmethod
    def from_dict(d: dict[str, Any]) -> TensorSpec:
        with _translate_errors(None):
            return _from_internal_spec(syntax.parse_spec(d))

    @cached_property
    def _internal_spec(self) -> internal.TensorSpec:
        dtype: Any = self.element_type
        return internal.TensorSpec(self.name, self.port, tuple(self.shape), np.dtype(dtype))

    @cached_property
    def _nbytes(self) -> int:
        return self._internal_spec.nbytes


class TensorValue:
    """The elements of a tensor, flat, as Python numbers."""

    __slots__ = ("_buffer", "_spec")

    def __init__(self, spec: TensorSpec, buffer: bytes) -> None:
        self._spec = spec
        self._buffer = buffer

    def spec(self) -> TensorSpec:
        return self._spec

    def __len__(self) -> int:
        return self._spec._internal_spec.size

    def __getitem__(self, index: int) -> Any:
        if not 0 <= index < len(self):
            raise IndexError(f"index {index} is out of range for a tensor of {len(self)} elements")
        return self._get_elements()[index]

    def __iter__(self) -> Iterator[Any]:
        yield from self._get_elements()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> internal.Array:
        return np.array(self._get_elements(), dtype, copy=copy)

    def _get_elements(self) -> Any:
        code: Any = self._spec._internal_spec.dtype.char
        return memoryview(self._buffer).cast(code)


type Record = tuple[str | None, int | None, list[TensorValue], TensorValue | None]


def read_header(f: IO[bytes]) -> tuple[list[TensorSpec], TensorSpec | None, TensorSpec | None]:
    """Return the specs of the features, the score and the advice."""
    with _translate_errors(f):
        header = _read_required_event(f, None).value
    features, score = _convert_header_specs(header)
    return list(features), score, _from_internal_spec(header.advice) if header.advice else None


def read_tensor(fs: IO[bytes], ts: TensorSpec) -> TensorValue:
    data = syntax.read_up_to(fs, ts._nbytes)
    if len(data) < ts._nbytes:
        with _translate_errors(fs):
            raise TruncatedDataError(
                "the file ends early: "
                + syntax.format_truncated_tensor(ts._internal_spec, len(data))
            )
    return TensorValue(ts, data)


def read_one_observation(
    context: str | None,
    event_str: str | bytes,
    f: IO[bytes],
    tensor_specs: Sequence[TensorSpec],
    score_spec: TensorSpec | None,
) -> Record:
    """Return the next observation, given the line that the caller has just read.

    Empty contexts are skipped. If only those remain, the id is None and there are no features.
    """
    header = LogHeader(
        tuple(ts._internal_spec for ts in tensor_specs),
        score_spec._internal_spec if score_spec else None,
    )
    line = event_str.encode() if isinstance(event_str, str) else event_str
    with _translate_errors(f):
        for kind, value, event_header, payload in read_events(f, header, line.strip() + b"\n"):
            if (event_header.features, event_header.score) != (header.features, header.score):
                raise MalformedDataError("a second header changes the features; use read_stream")
            if kind is EventKind.CONTEXT:
                context = value
            elif kind is EventKind.OBSERVATION:
                score = _read_outcome(f, value, header) if score_spec else None
                features = _split_record(payload, tensor_specs, header)
                return context, value, features, _make_optional_value(score_spec, score)
    return context, None, [], None


def read_stream(fname: Any) -> Iterator[Record]:
    """Yield `(context, id, features, score)` for each observation of a path or binary file."""
    for header, context, observation_id, record, score in iter_file_steps(fname):
        features, score_spec = _convert_header_specs(header)
        yield (
            context,
            observation_id,
            _split_record(record, features, header),
            _make_optional_value(score_spec, score),
        )


def read_stream2(f: IO[bytes]) -> Iterator[Record]:
    """Yield ML-Compiler-Bridge messages. The caller may consume each length prefix."""
    while True:
        with _translate_errors(f):
            if (message := read_message(f)) is None:
                return
        header, record = message
        yield None, None, _split_record(record, _convert_header_specs(header)[0], header), None


def pretty_print_tensor_value(tv: TensorValue) -> None:
    print(format_tensor_line(tv.spec().name, tv))


def main(args: Sequence[str]) -> None:
    """Print the log at `args[1]`."""
    sys.stdout.writelines(format_batches(iter_step_batches(iter_file_steps(args[1]))))


def iter_file_steps(fname: Any) -> Iterator[RawObservation]:
    with open_binary_input(fname) as file, open_decompressed(file) as (stream, compression):
        if not compression and not syntax.has_header_prefix(head := stream.peek(HEAD_BYTES)):
            raise make_not_a_log_error(
                get_file_name(file), head + stream.read(HEAD_BYTES)[len(head) :]
            )
        yield from read_steps(stream, get_file_name(file), compression)


def _from_internal_spec(spec: internal.TensorSpec) -> TensorSpec:
    element_type: type[ctypes._SimpleCData[Any]] = np.ctypeslib.as_ctypes_type(spec.dtype)
    return TensorSpec(spec.name, spec.port, list(spec.shape), element_type)


@lru_cache(maxsize=64)
def _convert_header_specs(header: LogHeader) -> tuple[list[TensorSpec], TensorSpec | None]:
    score = _from_internal_spec(header.score) if header.score else None
    return list(map(_from_internal_spec, header.features)), score


def _split_record(
    record: bytes, specs: Sequence[TensorSpec], header: LogHeader
) -> list[TensorValue]:
    bounds = zip(specs, header.offsets, header.offsets[1:], strict=False)
    return [TensorValue(spec, record[start:stop]) for spec, start, stop in bounds]


def _make_optional_value(spec: TensorSpec | None, data: bytes | None) -> TensorValue | None:
    return None if spec is None or data is None else TensorValue(spec, data)


def _read_required_event(f: IO[bytes], header: LogHeader | None) -> LogEvent:
    if event := syntax.read_event(f, header):
        return event
    raise TruncatedDataError("the file ends before its header")


def _read_outcome(f: IO[bytes], observation_id: int, header: LogHeader) -> bytes | None:
    """Return the score that follows, if any. Any other event remains unread."""
    position = f.tell() if f.seekable() else None
    if position is None and hasattr(f, "peek") and not b'{"outcome"'.startswith(f.peek()[:10]):
        return None
    event = syntax.read_event(f, header)
    if event is None:
        return None
    if event.kind is not EventKind.OUTCOME and position is not None:
        f.seek(position)
        return None
    if event != LogEvent(EventKind.OUTCOME, observation_id):
        raise MalformedDataError(f"observation {observation_id} is not followed by its outcome")
    return syntax.read_payload(f, event, header)


@contextmanager
def _translate_errors(f: IO[bytes] | None) -> Iterator[None]:
    try:
        yield
    except MalformedDataError as failure:
        error_type = (
            TruncatedLogError if isinstance(failure, TruncatedDataError) else DamagedLogError
        )
        prefix = "" if f is None else f"{get_file_name(f)}: "
        raise error_type(f"{prefix}{failure}.") from None


if __name__ == "__main__":
    from .cli.shell import main as run_command

    sys.exit(run_command(["dump", *sys.argv[1:]]))
