"""Encodes observations as an LLVM training log."""

import json
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from copy import replace
from itertools import groupby
from typing import Any, cast

import numpy as np

from ...arrays.column_buffers import find_missing_rows
from ...arrays.ragged import iter_uniform_runs
from ...arrays.spec import Array, FeatureInfo, TensorSpec
from ...core.catalog import Field, Key
from ...core.index import to_row_array
from ...core.view import View
from ...errors import UsageError
from ..metadata_document import METADATA_KEY, METADATA_VERSION
from ..stored_metadata import StoredMetadata
from ..trail.writer import encode_embedded_trail
from .syntax import DTYPES, LLVM_FORMAT_NAME, MAX_LINE_BYTES, LogHeader

CONTINUATION_METADATA = {"version": METADATA_VERSION, "continues": True}
_TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def encode_log(view: View, *, embeds_trail: bool) -> Iterator[bytes]:
    """Yield the header, and then the body in chunks. An unmodified log keeps its bytes."""
    log_index = view.log_index
    is_original = (
        view.is_whole
        and view.is_unmodified
        and log_index.spans
        and log_index.files[0].format == LLVM_FORMAT_NAME
    )
    if is_original and not (view.problems or (embeds_trail and log_index.recorders)):
        return (span.read() for span in log_index.spans)
    stored_metadata = StoredMetadata.from_view(view, with_names=False)
    float16_infos = {
        name: replace(view.metadata.features.get(name, FeatureInfo()), original_type="float16")
        for name, spec in view.features.items()
        if spec.dtype == np.float16
    }
    metadata = replace(
        stored_metadata.metadata, features={**float16_infos, **stored_metadata.metadata.features}
    )
    stored_metadata = replace(
        stored_metadata,
        metadata=metadata,
        trail=encode_embedded_trail(view) if embeds_trail else "",
    )
    return _LogEncoder(view.sort_by_row(), stored_metadata).encode()


def encode_event(**fields: Any) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def encode_observation(observation_id: int, record: bytes) -> bytes:
    return b'{"observation":%d}\n%b\n' % (observation_id, record)


def encode_outcome(observation_id: int, score: bytes) -> bytes:
    return b'{"outcome":%d}\n%b\n' % (observation_id, score)


def encode_header(header: LogHeader) -> bytes:
    optional_specs = {"score": header.score, "advice": header.advice}
    fields = {role: _encode_spec(spec) for role, spec in optional_specs.items() if spec}
    if header.stored is not None:
        fields[METADATA_KEY] = header.stored
    line = encode_event(features=list(map(_encode_spec, header.features)), **fields)
    if len(line) >= MAX_LINE_BYTES:
        raise UsageError(
            f"The header of this log would exceed the limit of {MAX_LINE_BYTES >> 20} MiB.",
            "Save it as .parquet, or save it in parts.",
        )
    return line


def _encode_spec(spec: TensorSpec) -> dict[str, Any]:
    if spec.dtype not in _TYPE_NAMES:
        raise UsageError(f"LLVM's format has no type for {spec.name!r}, which is {spec.dtype}.")
    fields = {"name": spec.name, "type": _TYPE_NAMES[spec.dtype], "port": spec.port}
    return fields | {"shape": list(spec.shape)} | ({"text": True} if spec.is_text else {})


class _LogEncoder:
    """Writes a continuation header wherever the schema changes."""

    def __init__(self, view: View, stored_metadata: StoredMetadata) -> None:
        self._view, self._stored = view, stored_metadata
        self._advice = next(
            (getattr(schema, "advice", None) for schema in view.log_index.schemas), None
        )
        self._header: LogHeader | None = None
        self._contexts = deque(view.contexts.numbers.tolist())
        self._column_indices = {key: index for index, key in enumerate(view.specs)}

    def encode(self) -> Iterator[bytes]:
        view = self._view
        declared_shapes = {key: np.maximum(spec.shape, 0) for key, spec in view.specs.items()}
        for chunks in view.read_chunks("Saving", _read_uniform_runs):
            for contexts, columns in chunks:
                if self._header is None and len(columns) < len(declared_shapes):
                    # Declare all columns first, to preserve their order and any empty ones.
                    yield from self._encode_changed_header(declared_shapes | _get_shapes(columns))
                yield from self._encode_changed_header(_get_shapes(columns))
                steps = zip(contexts.tolist(), _encode_steps(columns), strict=True)
                for context, group in groupby(steps, lambda step: step[0]):
                    yield from self._encode_pending_contexts(context)
                    yield b"".join(text for _, text in group)
        if self._header is None:
            yield from self._encode_changed_header(declared_shapes)
        yield from self._encode_pending_contexts(len(view.metadata.context_names))

    def _encode_changed_header(self, shapes: Mapping[Key, Iterable[int]]) -> Iterator[bytes]:
        all_specs = self._view.specs
        specs = {
            key: replace(
                all_specs[key],
                shape=tuple(map(int, shapes[key])),
                dtype=_get_storage_dtype(all_specs[key]),
            )
            for key in sorted(shapes, key=self._column_indices.__getitem__)
        }
        features = tuple(spec for key, spec in specs.items() if isinstance(key, str))
        header = LogHeader(features, specs.get(Field.SCORE), self._advice)
        if header != self._header:
            metadata_json = CONTINUATION_METADATA if self._header else self._stored.to_json()
            self._header = header
            yield encode_header(replace(header, stored=metadata_json))

    def _encode_pending_contexts(self, context: int) -> Iterator[bytes]:
        """Yield the context lines up to `context` that are not yet written."""
        while self._contexts and self._contexts[0] <= context:
            yield encode_event(context=self._view.metadata.context_names[self._contexts.popleft()])


def _read_uniform_runs(chunk: View) -> list[tuple[Array, dict[Key, Array]]]:
    """Return runs of rows with one schema, each with its context indices."""
    runs = []
    for _, group in groupby(
        chunk.log_index.split_by_block(chunk.rows), lambda selection: selection.block.schema
    ):
        spans = [cast(slice, selection.positions) for selection in group]
        rows = chunk.rows[spans[0].start : spans[-1].stop]
        keys = [*chunk.log_index.get_specs(rows), Field.SCORE]
        specs = {key: chunk.specs[key] for key in keys if key in chunk.specs}
        contexts = chunk.log_index.get_context_numbers(to_row_array(rows))
        for run, columns in iter_uniform_runs(
            chunk.log_index.read(rows, specs), len(rows), [Field.SCORE]
        ):
            storage_columns = {
                column_key: values.astype(_get_storage_dtype(specs[column_key]), copy=False)
                for column_key, values in columns.items()
            }
            runs.append((contexts[run], storage_columns))
    return runs


def _get_storage_dtype(spec: TensorSpec) -> np.dtype[Any]:
    """Return the dtype to write. LLVM has no float16, which float32 represents exactly."""
    return np.dtype(np.float32) if spec.dtype == np.float16 else spec.dtype


def _get_shapes(columns: dict[Key, Array]) -> dict[Key, Any]:
    return {key: column.shape[1:] for key, column in columns.items()}


def _encode_steps(columns: Mapping[Key, Array]) -> Iterator[bytes]:
    ids = columns[Field.ID].tolist()
    records = _encode_rows(
        [column for key, column in columns.items() if isinstance(key, str)], len(ids)
    )
    steps = list(map(encode_observation, ids, records, strict=False))
    if (scores := columns.get(Field.SCORE)) is not None:
        is_present = ~find_missing_rows(scores)
        payloads = _encode_rows([scores], len(ids))
        for index in np.flatnonzero(is_present).tolist():
            steps[index] += encode_outcome(ids[index], payloads[index])
    return iter(steps)


def _encode_rows(columns: list[Array], row_count: int) -> list[bytes]:
    byte_columns = [
        np.ascontiguousarray(column).reshape(row_count, -1).view(np.uint8)
        for column in columns
        if column.size
    ]
    if not byte_columns:
        return [b""] * row_count
    rows = np.concatenate(byte_columns, axis=1)
    return list(rows.view(f"V{rows.shape[1]}").ravel().tolist())
