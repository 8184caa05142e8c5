"""Writes a view as a trace, with one record per nonempty context. A lossy write raises."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np

from ...arrays.column_buffers import find_missing_rows
from ...arrays.spec import Array, TensorSpec
from ...core.advisors import get_roles
from ...core.catalog import Field, Key
from ...core.view import View
from ...errors import UsageError
from ...storage.failures import MAX_RECORD_BYTES
from ...storage.framing import frame_record
from ..metadata_document import METADATA_KEY
from ..stored_metadata import StoredMetadata
from ..trail.writer import encode_embedded_trail
from .reader import COST_KEY, IDS_KEY, MESSAGES, REWARD, UNSCORED_KEY

type _EncodedSteps = dict[Key, list[bytes]]


def write_trace(view: View, file: BinaryIO) -> None:
    names = {key: REWARD if key is Field.SCORE else name for key, name in view.names_by_key.items()}
    if len(set(names.values())) < len(names):
        raise _make_unrepresentable_error(REWARD, "names both a feature and, in a trace, the score")
    stored_metadata = replace(StoredMetadata.from_view(view), trail=encode_embedded_trail(view))
    example = MESSAGES.SequenceExample()
    metadata = stored_metadata.with_schema(view).to_text().encode()
    _add_context_feature(example, METADATA_KEY.encode(), bytes_list={"value": [metadata]})
    view = view.sort_by_row()

    def encode_chunk(chunk: View) -> _EncodedSteps:
        return {
            key: _encode_steps(column, view.specs[key], is_score=key is Field.SCORE)
            for key, column in chunk.read(names).items()
        }

    raw_names = {key: name.encode(errors="backslashreplace") for key, name in names.items()}
    # Training maximizes the reward, so a cost in its place would train the opposite policy.
    is_cost = Field.SCORE in names and get_roles(view).scoring.better == "lower"
    all_ids, first_position = view.read([Field.ID])[Field.ID], 0
    for context in _group_by_context(view, view.read_chunks("Saving", encode_chunk), names):
        feature_lists = {}
        for key, steps in context.items():
            if all(steps):
                feature_lists[raw_names[key]] = b"".join(steps)
            elif any(steps):
                reason = "is missing at some steps of a context"
                raise _make_unrepresentable_error(names[key], reason)
        if not feature_lists:
            reason = "has observations without any tensor"
            raise _make_unrepresentable_error(view.all_files[0].name, reason)
        rewards = feature_lists.get(REWARD.encode())
        if rewards is None or is_cost:
            # ml-compiler-opt requires a reward, and itself writes 0 for the default policy.
            feature_lists[REWARD.encode()] = _encode_step(np.zeros(1, np.float32)) * len(steps)
            _add_context_feature(example, UNSCORED_KEY, bytes_list={"value": [b""]})
        if rewards and is_cost:
            _add_context_feature(example, COST_KEY, bytes_list={"value": [rewards]})
        for name, feature_list in feature_lists.items():
            example.feature_lists.entries.add(name=name, feature_list=feature_list)
        ids = all_ids[first_position : (first_position := first_position + len(steps))].tolist()
        if ids != list(range(len(ids))):
            _add_context_feature(example, IDS_KEY, int64_list={"value": ids})
        file.writelines(frame_record(example.SerializeToString()))
        example = MESSAGES.SequenceExample()
    if not len(view):
        file.writelines(frame_record(example.SerializeToString()))


def _add_context_feature(example: Any, name: bytes, **fields: Any) -> None:
    feature = MESSAGES.Feature(**fields).SerializeToString()
    example.context.entries.add(name=name, feature_list=feature)


def _group_by_context(
    view: View, chunks: Iterator[_EncodedSteps], keys: Iterable[Key]
) -> Iterator[_EncodedSteps]:
    """Regroup the steps of `chunks` by context, omitting empty contexts."""
    chunk: _EncodedSteps = {key: [] for key in keys}
    offset = chunk_length = 0
    for name, length in zip(view.contexts.names, view.contexts.lengths.tolist(), strict=True):
        context = {key: steps[offset : offset + length] for key, steps in chunk.items()}
        offset, nbytes = offset + length, 0
        while offset > chunk_length and chunk:
            chunk, offset = next(chunks), offset - chunk_length
            for key, steps in chunk.items():
                context[key] += steps[:offset]
                nbytes, chunk_length = nbytes + sum(map(len, steps[:offset])), len(steps)
            if nbytes > MAX_RECORD_BYTES:
                reason = "is a context of over 1 GiB, which exceeds the limit for a record"
                raise _make_unrepresentable_error(name, reason)
        if length:
            yield context


def _encode_steps(column: Array, spec: TensorSpec, *, is_score: bool) -> list[bytes]:
    """Return each row as a one-step feature list, or b"" if the row is missing.

    Concatenating serialized lists concatenates their steps.
    """
    is_present = ~find_missing_rows(column)
    dtype = "<f4" if spec.dtype.kind == "f" or is_score else "<i8"
    values, encoded = np.asarray(column)[is_present], np.full(len(column), b"", object)
    if spec.is_text:
        encoded[is_present] = np.fromiter(map(_encode_text_step, values), object)
    elif column.dtype == object or not spec.size:
        steps = (_encode_step(_cast_losslessly(entry.ravel(), dtype, spec)) for entry in values)
        encoded[is_present] = np.fromiter(steps, object)
    elif len(values):
        rows = _cast_losslessly(values.reshape(len(values), spec.size), dtype, spec)
        encoded[is_present] = np.fromiter(_encode_uniform_steps(rows), object)
    return list(encoded.tolist())


def _encode_uniform_steps(rows: Array) -> Iterator[bytes]:
    raw_rows = rows.view(f"V{rows[0].nbytes}").ravel().tolist()
    if rows.dtype.kind == "f":
        # Packed floats are raw bytes, after a prefix that depends only on their count.
        prefix = _encode_step(rows[0])[: -rows[0].nbytes]
        return (prefix + raw_row for raw_row in raw_rows)
    steps_by_row = {row: _encode_step(np.frombuffer(row, rows.dtype)) for row in set(raw_rows)}
    return map(steps_by_row.__getitem__, raw_rows)


def _encode_step(values: Array) -> bytes:
    if values.dtype.kind == "f":
        packed_feature = {"float_list": {"value": [values.tobytes()] if values.size else []}}
        return bytes(MESSAGES.MergedList(steps=packed_feature).SerializeToString())
    return _serialize_step(int64_list={"value": values.tolist()})


def _encode_text_step(entry: Array) -> bytes:
    if entry.ndim < 2:
        return _serialize_step(bytes_list={"value": [entry.tobytes()]})
    return _serialize_step(bytes_list={"value": [row.tobytes().rstrip(b"\0") for row in entry]})


def _serialize_step(**fields: Any) -> bytes:
    return bytes(MESSAGES.FeatureList(steps=[fields]).SerializeToString())


def _cast_losslessly(values: Array, dtype: str, spec: TensorSpec) -> Array:
    if values.dtype == dtype:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        converted_values = values.astype(dtype)
        is_exact = (converted_values == values) & (converted_values.astype(values.dtype) == values)
    if len(inexact_values := values[~is_exact & (values == values)]):
        reason = f"contains {inexact_values[0]}, which {converted_values.dtype} cannot represent"
        raise _make_unrepresentable_error(spec.name, reason)
    return converted_values


def _make_unrepresentable_error(name: str, reason: str) -> UsageError:
    return UsageError(
        f"A trace cannot represent this log exactly: {name[:80]!r} {reason}.",
        "Save it as .parquet.",
    )
