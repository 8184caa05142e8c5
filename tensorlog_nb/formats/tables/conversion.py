"""Converts between a view and a table with one row per observation."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...arrays.spec import Array, Schema, TensorSpec
from ...core.catalog import Field, Key
from ...core.columns import Labels
from ...core.index import Block, LogIndex, to_row_array
from ...core.metadata import Metadata, Module
from ...core.trail import (
    InliningEvent,
    LazyTrail,
    Location,
    ObservationEvent,
    Recorder,
    TraceEvent,
    Trail,
)
from ...core.view import View
from ...storage.content import compute_digest
from ...text_formatting import make_unique_name
from ..blocks import ArrayBlock, DecodedColumn
from ..protocols import ReadResult
from ..stored_metadata import MODIFIED_WARNING, StoredMetadata
from ..trail.writer import encode_embedded_trail

OriginColumns = dict[str, Labels | Array]
"""The columns that locate each observation, such as file and context, by name."""


class TableChunk(NamedTuple):
    """The columns of some rows, in table order."""

    origin_columns: OriginColumns
    values: dict[Key, Array]


class TableColumns:
    def __init__(self, view: View, *, with_file: bool = True) -> None:
        self.view = view
        self.names: dict[Key, str] = {Field.ID: self.make_column_name("id")}
        self.names |= {name: escape_surrogates(name) for name in view.features}
        if Field.SCORE in view.specs:
            self.names[Field.SCORE] = self.make_column_name("score")
        self._origin_columns = {
            self.make_column_name(name): column
            for name, column in view.columns.items()
            if column.is_in_tables and (with_file or name != "file")
        }

    def make_column_name(self, name: str) -> str:
        """Return a name for an added column that differs from every feature name."""
        return make_unique_name(name, self.view.features)

    def iter_chunks(self) -> Iterator[TableChunk]:
        return self.view.read_chunks("Exporting", self.read_chunk)

    def read_chunk(self, chunk: View) -> TableChunk:
        specs = {key: self.view.specs[key] for key in self.names}
        return TableChunk(self.read_origin_columns(chunk), chunk.log_index.read(chunk.rows, specs))

    def read_origin_columns(self, chunk: View) -> OriginColumns:
        columns = {
            column_name: column.read(to_row_array(chunk.rows))
            for column_name, column in self._origin_columns.items()
        }
        return {
            column_name: Labels(list(map(escape_surrogates, values.names)), values.codes)
            if isinstance(values, Labels)
            else values
            for column_name, values in columns.items()
        }

    def encode_metadata(self) -> str:
        """Return the JSON metadata that is stored with the table."""
        view = self.view
        files = self._origin_columns.get(self.make_column_name("file"))
        ids = _compute_rows_digest(
            view.read([Field.ID])[Field.ID], files.read(to_row_array(view.rows)) if files else None
        )
        stored_metadata = replace(
            StoredMetadata.from_view(view), trail=encode_embedded_trail(view), ids_digest=ids
        )
        return stored_metadata.with_schema(view).to_text()


def escape_surrogates(text: str) -> str:
    """Escape lone surrogates, which JSON can represent but UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()


def build_table_schema(
    specs: Sequence[TensorSpec],
    stored_metadata: StoredMetadata | None,
    get_column_name: Callable[[str], str] = escape_surrogates,
) -> Schema:
    """Return the schema of the columns after the id. Any score is the last column.

    `get_column_name` maps a feature name to the column name that the format writes.
    """
    saved_schema = stored_metadata.schema if stored_metadata else None
    saved_specs = (
        {get_column_name(spec.name): spec for spec in saved_schema.features} if saved_schema else {}
    )
    features, score = list(specs), None
    if features and re.fullmatch("score_*", features[-1].name):
        if saved_schema is None:
            score = features.pop()
        elif saved_schema.score and features[-1].name not in saved_specs:
            score = replace(features.pop(), name=saved_schema.score.name)
    for index, spec in enumerate(features):
        if original := saved_specs.get(spec.name):
            features[index] = replace(spec, name=original.name, is_text=original.is_text)
    return Schema(tuple(features), score)


def build_table_result(
    schema: Schema,
    blocks: list[Block],
    origin_columns: OriginColumns,
    ids: Array,
    stored_metadata: StoredMetadata | None,
) -> ReadResult:
    """Build the result. If `stored_metadata` does not match the rows, infer it from the columns."""
    origin_columns = {
        column_name.rstrip("_"): column for column_name, column in origin_columns.items()
    }
    result = ReadResult([schema, *(block.schema for block in blocks)], blocks)
    contexts = _to_array(origin_columns["context"])
    is_unchanged = stored_metadata is not None and _has_saved_rows(
        stored_metadata, contexts, ids, origin_columns.get("file")
    )
    if stored_metadata and not (
        is_unchanged and _get_tensor_names(schema) == _get_tensor_names(stored_metadata.schema)
    ):
        result.warnings[MODIFIED_WARNING] = "Its rows or columns differ from those that were saved."
    if stored_metadata and is_unchanged:
        if stored_metadata.order:
            result.blocks = [_restore_file_order(result, np.argsort(stored_metadata.order))]
            result.schemas.append(result.blocks[0].schema)
    else:
        stored_metadata = _infer_metadata(origin_columns, contexts, ids, stored_metadata)
        result.lazy_trail = _infer_trail(origin_columns)
    result.context_names = list(stored_metadata.metadata.context_names)
    result.context_starts = np.cumsum([0, *(stored_metadata.lengths or ())])[:-1].tolist()
    result.stored[0] = stored_metadata
    return result


def _get_tensor_names(schema: Schema | None) -> list[str]:
    return [spec.name for spec in (*schema.features, schema.score) if spec] if schema else []


def _compute_rows_digest(ids: Array, files: Labels | Array | None) -> int:
    """Hash the ids and the file boundaries, since modules can have equal ids."""
    names = np.empty(0, object) if files is None else _to_array(files)
    starts = (np.flatnonzero(names[1:] != names[:-1]) + 1).tolist()
    boundaries = "".join(
        json.dumps([start, escape_surrogates(str(names[start]))]) for start in starts
    )
    return compute_digest(ids.tobytes() + boundaries.encode())


def _has_saved_rows(
    stored_metadata: StoredMetadata, contexts: Array, ids: Array, files: Labels | Array | None
) -> bool:
    """Return whether the rows have the saved ids, files and contexts, in the saved order."""
    names, lengths = stored_metadata.metadata.context_names, stored_metadata.lengths or []
    if len(lengths) != len(names) or sum(lengths) != len(ids):
        return False
    if stored_metadata.ids_digest != _compute_rows_digest(ids, files):
        return False
    expected = np.array(list(map(escape_surrogates, names)), object).repeat(lengths)
    return bool((expected[stored_metadata.order or slice(None)] == contexts).all())


def _restore_file_order(result: ReadResult, positions: Array) -> Block:
    log_index = LogIndex((), (), (), result.schemas, result.blocks)
    specs = log_index.get_specs(None)
    columns = log_index.read(positions, specs)
    features = [
        DecodedColumn(spec, columns[key]) for key, spec in specs.items() if isinstance(key, str)
    ]
    score = (
        DecodedColumn(specs[Field.SCORE], columns[Field.SCORE]) if Field.SCORE in specs else None
    )
    return ArrayBlock(features, columns[Field.ID], score)


def _infer_metadata(
    origin_columns: OriginColumns,
    contexts: Array,
    ids: Array,
    stale_metadata: StoredMetadata | None,
) -> StoredMetadata:
    files = (
        _to_array(origin_columns["file"])
        if "file" in origin_columns
        else np.full(len(ids), "", object)
    )
    is_file_start = np.append(len(ids) > 0, files[1:] != files[:-1])
    starts = np.flatnonzero(
        is_file_start | np.append(False, (contexts[1:] != contexts[:-1]) | (ids[1:] == 0))
    )
    metadata = stale_metadata.metadata if stale_metadata else Metadata()
    file_starts = np.flatnonzero(is_file_start)
    modules = [Module(name or "", metadata.scoring) for name in files[file_starts]] or [Module()]
    names = [name or "" for name in contexts[starts]]
    # Rows were removed or reordered, so no row is known to end its context.
    results = dict.fromkeys(range(len(names))) if stale_metadata else {}
    return StoredMetadata(
        Metadata(modules, names, metadata.roles, results, metadata.features),
        np.diff(starts, append=len(ids)).tolist(),
        tuple(starts.searchsorted(file_starts).tolist()) or (0,),
    )


def _infer_trail(origin_columns: Mapping[str, Labels | Array]) -> LazyTrail:
    column_names = [
        column_name for column_name in origin_columns if column_name not in ("file", "context")
    ]
    if "path" not in column_names:
        return LazyTrail()
    events: list[TraceEvent] = []
    for row, values in enumerate(
        zip(*(_to_array(origin_columns[key]).tolist() for key in column_names), strict=True)
    ):
        fields: dict[str, Any] = {
            key: value for key, value in zip(column_names, values, strict=True) if value is not None
        }
        location = Location(fields.get("path", ""), fields.get("line", 0), fields.get("caller", ""))
        event_fields = {
            name: fields[name] for name in ("time", "inlined", "ambiguous") if name in fields
        }
        if fields:
            event_type = InliningEvent if event_fields.keys() - {"time"} else ObservationEvent
            events.append(event_type(row, fields.get("callee", ""), (location,), **event_fields))
    recorders = {"callee": Recorder.REMARKS, "time": Recorder.WRITER}
    return LazyTrail.from_trail(
        Trail(events),
        *(recorder for column_name, recorder in recorders.items() if column_name in column_names),
    )


def _to_array(column: Labels | Array) -> Array:
    if isinstance(column, Labels):
        return np.asarray(np.array([*column.names, None], object)[column.codes])
    return column
