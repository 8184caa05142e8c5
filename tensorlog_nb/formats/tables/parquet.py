"""Arrow and Parquet. A tensor is a flat list, with its shape in the field's metadata."""

import json
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from ...arrays.column_buffers import find_missing_rows
from ...arrays.spec import VARIABLE_LENGTH, Array, Schema, TensorSpec
from ...core.catalog import ID_SPEC, Field, Key
from ...core.columns import Labels
from ...core.index import Block
from ...core.view import View
from ...errors import NotALogError, TensorLogError, import_optional_dependency
from ...runtime.executor import LOCAL_EXECUTOR
from ...storage.checked_file import CheckedFile
from ...storage.content import Content
from ...storage.failures import MalformedDataError, check_size, make_corrupt_file_error
from ..blocks import DecodedColumn
from ..metadata_document import METADATA_KEY
from ..protocols import FileReader, FileWriter, ReadResult
from ..stored_metadata import StoredMetadata
from .conversion import TableColumns, build_table_result, build_table_schema

ROW_GROUP_BYTES = 48 << 20
MAX_DICTIONARY_ELEMENTS = 1 << 16
_READ_ERRORS = (
    MalformedDataError,
    OSError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    OverflowError,
)


class ParquetFormat(FileReader, FileWriter):
    name = "Parquet table"
    suffixes = (".parquet",)

    def can_read(self, head: bytes) -> bool:
        return head.startswith(b"PAR1")

    def read(self, content: Content) -> ReadResult:
        file = CheckedFile(content)
        with _translate_errors(content.name):
            return _read_table(file, content.name)

    def can_replace(self, content: Content) -> bool:
        with _translate_errors(content.name):
            return _is_saved_log(_open_parquet(CheckedFile(content)).schema_arrow)

    def write(self, view: View, file: BinaryIO) -> None:
        write_parquet(view, file)


def to_arrow(view: View) -> Any:
    table = TableColumns(view)
    return import_optional_dependency("pyarrow").Table.from_batches(
        [_build_record_batch(table, *table.read_chunk(view))]
    )


def write_parquet(view: View, file: BinaryIO, *, with_file: bool = True) -> None:
    arrow = import_optional_dependency("pyarrow")
    parquet = import_optional_dependency("pyarrow.parquet")
    table = TableColumns(view, with_file=with_file)
    schema = _build_record_batch(table, *table.read_chunk(view[:0])).schema.with_metadata(
        {METADATA_KEY: table.encode_metadata()}
    )
    # Arrow abandons a dictionary only between rows, so a large tensor would build a huge one.
    large_columns = {
        column_name
        for key, column_name in table.names.items()
        if view.specs[key].size > MAX_DICTIONARY_ELEMENTS
    }
    suffixes = ("", ".list.element")
    dictionary_columns = [
        column_name + suffix
        for column_name in schema.names
        if column_name not in large_columns
        for suffix in suffixes
    ]
    options = {"use_dictionary": dictionary_columns, "write_page_checksum": True}
    with parquet.ParquetWriter(file, schema, **options) as writer:
        for group in _iter_row_groups(table):
            writer.write_table(arrow.Table.from_batches(group))


def _iter_row_groups(table: TableColumns) -> Iterator[list[Any]]:
    group, size = [], 0
    for chunk in table.iter_chunks():
        group.append(_build_record_batch(table, *chunk))
        if (size := size + group[-1].nbytes) >= ROW_GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _build_record_batch(
    table: TableColumns, origin_columns: dict[str, Labels | Array], columns: dict[Key, Array]
) -> Any:
    arrow = import_optional_dependency("pyarrow")
    arrays = [
        arrow.DictionaryArray.from_arrays(
            arrow.array(values.codes, mask=values.codes < 0),
            arrow.array(values.names, arrow.string()),
        )
        if isinstance(values, Labels)
        else arrow.array(np.asarray(values), mask=np.ma.getmaskarray(values))
        for values in origin_columns.values()
    ]
    fields = [
        arrow.field(column_name, values.type)
        for column_name, values in zip(origin_columns, arrays, strict=True)
    ]
    for key, column in columns.items():
        spec = table.view.specs[key]
        arrays.append(
            (_build_nested_array if spec.ragged else _build_flat_array)(arrow, column, spec)
        )
        shape = {"shape": json.dumps(spec.shape)}
        fields.append(arrow.field(table.names[key], arrays[-1].type, metadata=shape))
    return arrow.RecordBatch.from_arrays(arrays, schema=arrow.schema(fields))


def _build_flat_array(arrow: Any, column: Array, spec: TensorSpec) -> Any:
    is_missing = find_missing_rows(column) if np.ma.is_masked(column) else None
    if spec.size == 1:
        return arrow.array(np.asarray(column).ravel(), mask=is_missing)
    is_present = np.ones(len(column), bool) if is_missing is None else ~is_missing
    values = np.asarray(column) if is_missing is None else np.asarray(column)[is_present]
    offsets = np.append(0, is_present.cumsum() * spec.size)
    return arrow.LargeListArray.from_arrays(offsets, values.ravel(), mask=arrow.array(~is_present))


def _build_nested_array(arrow: Any, column: Array, spec: TensorSpec) -> Any:
    """Encode a ragged column as nested lists, which preserve each shape."""
    is_missing = np.array([entry is None for entry in column], bool)
    entries = column[~is_missing]
    values = [np.empty(0, spec.dtype), *(entry.ravel() for entry in entries)]
    nested_array = arrow.array(np.concatenate(values, dtype=spec.dtype))
    shapes = np.zeros((len(column), len(spec.shape)), np.int64)
    for row, entry in zip(np.flatnonzero(~is_missing), entries, strict=True):
        shapes[row] = entry.shape if len(spec.shape) > 1 else entry.size
    for axis in reversed(range(len(spec.shape))):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        mask = None if axis else arrow.array(is_missing)
        nested_array = arrow.LargeListArray.from_arrays(
            np.append(0, lengths.cumsum()), nested_array, mask=mask
        )
    return nested_array


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    try:
        yield
    except TensorLogError:
        raise
    except (import_optional_dependency("pyarrow").ArrowException, *_READ_ERRORS) as error:
        raise make_corrupt_file_error(name, "Parquet file", error) from None


def _open_parquet(file: CheckedFile, footer: Any = None) -> Any:
    reader = import_optional_dependency("pyarrow.parquet").ParquetFile
    return reader(file.open_stream(), metadata=footer, page_checksum_verification=True)


def _is_tensor_field(field: Any) -> bool:
    return b"shape" in (field.metadata or {})


def _is_saved_log(fields: Sequence[Any]) -> bool:
    origin_names = [field.name.rstrip("_") for field in fields if not _is_tensor_field(field)]
    return len(origin_names) < len(fields) and "context" in origin_names


def _read_table(file: CheckedFile, name: str) -> ReadResult:
    parquet = _open_parquet(file)
    fields = list(parquet.schema_arrow)
    tensor_fields = list(filter(_is_tensor_field, fields))
    origin_names = [field.name for field in fields if field not in tensor_fields]
    if not _is_saved_log(fields):
        raise NotALogError(f"{name} is a Parquet file, but not one that log.save wrote.")
    document = (parquet.schema_arrow.metadata or {}).get(METADATA_KEY.encode())
    stored_metadata = StoredMetadata.from_json(document) if document else None
    schema = build_table_schema(
        [_parse_field_spec(field) for field in tensor_fields[1:]], stored_metadata
    )
    column_names = dict(enumerate(field.name for field in tensor_fields[1:]))
    column_names |= {Field.ID: tensor_fields[0].name, Field.SCORE: tensor_fields[-1].name}
    make_block = partial(_RowGroupBlock, file, name, parquet.metadata, schema, column_names)
    row_groups = LOCAL_EXECUTOR.map("Indexing", make_block, range(parquet.num_row_groups))
    blocks: list[Block] = list(filter(len, row_groups))
    origin_table = parquet.read([*origin_names, tensor_fields[0].name]).unify_dictionaries()
    columns = {
        column_name: _convert_origin_column(origin_table[column_name].combine_chunks())
        for column_name in origin_names
    }
    return build_table_result(
        schema, blocks, columns, origin_table[tensor_fields[0].name].to_numpy(), stored_metadata
    )


def _parse_field_spec(field: Any) -> TensorSpec:
    arrow_type, shape = field.type, tuple(map(operator.index, json.loads(field.metadata[b"shape"])))
    while hasattr(arrow_type, "value_type"):
        arrow_type = arrow_type.value_type
    spec = TensorSpec(field.name, 0, shape, np.dtype(arrow_type.to_pandas_dtype()))
    if spec.dtype.kind not in "iuf" or min(shape, default=0) < VARIABLE_LENGTH:
        raise MalformedDataError(f"the column {field.name!r} contains no tensors")
    check_size("a tensor", spec.nbytes)
    return spec


def _convert_origin_column(array: Any) -> Labels | Array:
    types = import_optional_dependency("pyarrow").types
    if types.is_primitive(array.type):
        values = array.fill_null(False if types.is_boolean(array.type) else 0)
        return np.ma.MaskedArray(np.array(values), np.array(array.is_null()))
    labels = array.dictionary_encode()
    return Labels(labels.dictionary.to_pylist(), np.array(labels.indices.fill_null(-1)))


class _RowGroupBlock:
    def __init__(
        self,
        file: CheckedFile,
        name: str,
        footer: Any,
        schema: Schema,
        column_names: Mapping[int, str],
        group_index: int,
    ) -> None:
        self._file, self._name, self._footer = file, name, footer
        self._group_index, self._column_names = group_index, column_names
        # The footer's statistics have the null counts too, but Arrow aborts if they are corrupt.
        table = _open_parquet(file, footer).read_row_group(group_index, use_threads=False)
        self._row_count = len(table)
        gaps = (
            slot for slot in range(len(schema.features)) if table[column_names[slot]].null_count
        )
        self.schema = replace(schema, gaps=frozenset(gaps))
        self.nbytes = self._row_count * (8 + sum(spec.nbytes for spec in schema.features))

    def __len__(self) -> int:
        return self._row_count

    def read(self, slots: Sequence[int], rows: slice | Array) -> list[Array]:
        specs = {Field.ID: ID_SPEC, Field.SCORE: self.schema.score or ID_SPEC}
        with _translate_errors(self._name):
            parquet = _open_parquet(self._file, self._footer)
            column_names = [self._column_names[slot] for slot in slots]
            table = parquet.read_row_group(self._group_index, column_names, use_threads=False)
            return [
                _convert_tensor_column(
                    table[column_name].combine_chunks(),
                    self.schema.features[slot] if slot >= 0 else specs[Field(slot)],
                )[rows]
                for slot, column_name in zip(slots, column_names, strict=True)
            ]


def _convert_tensor_column(array: Any, spec: TensorSpec) -> Array:
    if spec.ragged:
        entries = (
            _convert_nested_lists(entry.values, spec) if entry.is_valid else None for entry in array
        )
        return np.fromiter(entries, object, len(array))
    flat = np.asarray(array.drop_null() if spec.size == 1 else array.flatten(), spec.dtype)
    if not array.null_count:
        return flat.reshape(len(array), *spec.shape)
    present_rows = np.flatnonzero(np.array(array.is_valid()))
    return DecodedColumn.from_flat_values(spec, flat, [spec.shape], present_rows, len(array)).values


def _convert_nested_lists(values: Any, spec: TensorSpec) -> Array:
    """Return one tensor. Axes below an empty list get their declared length."""
    shape = [len(values)]
    for declared_length in spec.shape[1:]:
        lengths = np.asarray(values.value_lengths())
        if (lengths != lengths[:1]).any():
            raise MalformedDataError(f"the column {spec.name!r} contains rows of different lengths")
        shape.append(int(lengths[0]) if len(lengths) else max(0, declared_length))
        values = values.flatten()
    return np.array(values, spec.dtype).reshape(shape)
