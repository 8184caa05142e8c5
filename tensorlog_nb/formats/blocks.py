"""In-memory columns for observations whose tensors may be missing or vary in shape."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ..arrays.column_buffers import Arena
from ..arrays.spec import Array, Schema, TensorSpec, promote_specs
from ..core.catalog import Field
from ..storage.failures import MalformedDataError

ARRAY_OVERHEAD_BYTES = 200
MAX_COLUMNS = 20_000
# Missing values and padding use memory without occupying bytes in the file.
MAX_GAP_BYTES = 256 << 20
MAX_PADDING_BYTES = 1 << 20


class DecodedColumn(NamedTuple):
    spec: TensorSpec
    values: Array
    """The dtype may be narrower than `spec.dtype`."""

    @classmethod
    def from_flat_values(
        cls,
        spec: TensorSpec,
        flat: Array,
        shapes: Sequence[tuple[int, ...]],
        rows: Sequence[int] | Array,
        row_count: int,
    ) -> DecodedColumn:
        """Split `flat` into a tensor per entry of `rows`. `shapes` has one or all shapes."""
        distinct_shapes = set(shapes)
        spec = promote_specs(
            [replace(spec, shape=shape, dtype=flat.dtype) for shape in distinct_shapes]
        )
        if len(distinct_shapes) == 1 and len(rows) == row_count:
            return cls(spec, flat.reshape(row_count, *spec.shape))
        if len(distinct_shapes) == 1:
            masked_column: Array = np.ma.masked_all((row_count, *spec.shape), flat.dtype)
            masked_column[rows] = flat.reshape(len(rows), *spec.shape)
            return cls(spec, masked_column)
        bounds = pairwise(accumulate(map(math.prod, shapes), initial=0))
        tensors: Iterable[Array] = [flat[start:stop] for start, stop in bounds]
        if any(len(shape) != 1 for shape in distinct_shapes):
            tensors = map(np.ndarray.reshape, tensors, shapes, strict=False)
        ragged_column = np.empty(row_count, object)
        ragged_column[rows] = np.fromiter(tensors, object, len(shapes))
        return cls(spec, ragged_column)


class ArrayBlock:
    """A block whose values are in memory."""

    def __init__(
        self, columns: Sequence[DecodedColumn], ids: Array, score: DecodedColumn | None = None
    ) -> None:
        self._columns = {slot: column.values for slot, column in enumerate(columns)} | {
            Field.ID: ids
        }
        self._columns |= {Field.SCORE: score.values} if score else {}
        gaps = (slot for slot, column in self._columns.items() if np.ma.isMaskedArray(column))
        specs = tuple(column.spec for column in columns)
        self.schema = _intern_schema(
            Schema(specs, score.spec if score else None, gaps=frozenset(gaps))
        )
        self._promoted_dtypes = {
            slot: spec.dtype
            for slot, spec in enumerate(specs)
            if self._columns[slot].dtype not in (spec.dtype, object)
        }
        self.nbytes = sum(map(_estimate_nbytes, self._columns.values()))

    @classmethod
    def from_rows(
        cls, rows: Sequence[Mapping[str, Array]], ids: Array, text_names: set[str]
    ) -> ArrayBlock:
        """Build a block from one mapping per row. `text_names` lists the text tensors."""
        arrays_by_key: defaultdict[tuple[str, str], dict[int, Array]] = defaultdict(dict)
        for row_index, row in enumerate(rows):
            for name, array in row.items():
                arrays_by_key[name, array.dtype.kind][row_index] = array
        gaps = [
            (len(rows) - len(by_row), min(value.nbytes for value in by_row.values()))
            for by_row in arrays_by_key.values()
        ]
        check_columns(gaps)
        columns = []
        for (name, _), arrays in arrays_by_key.items():
            flat = np.concatenate(list(arrays.values()), axis=None)
            spec = TensorSpec(name, 0, (), flat.dtype, name in text_names)
            shapes = [tensor.shape for tensor in arrays.values()]
            columns.append(
                DecodedColumn.from_flat_values(spec, flat, shapes, list(arrays), len(rows))
            )
        return cls(columns, ids)

    def __len__(self) -> int:
        return len(self._columns[Field.ID])

    def move_to(self, arena: Arena) -> None:
        """Copy the columns into `arena`, so that they do not keep a larger base buffer alive."""
        for slot, column in self._columns.items():
            if type(column) is np.ndarray and column.dtype != object:
                self._columns[slot] = arena.empty(column.shape, column.dtype)
                self._columns[slot][...] = column

    def read(self, slots: Sequence[int], rows: slice | Array) -> list[Array]:
        selections = (
            (self._columns[slot][rows], self._promoted_dtypes.get(slot)) for slot in slots
        )
        return [values.astype(dtype) if dtype else values for values, dtype in selections]


@lru_cache(maxsize=64)
def _intern_schema(schema: Schema) -> Schema:
    """Return a canonical instance, so that thousands of files share one schema."""
    return schema


def check_columns(gaps: Sequence[tuple[int, int]]) -> None:
    """Enforce limits, given each column's missing row count and smallest tensor size."""
    if len(gaps) > MAX_COLUMNS:
        raise MalformedDataError(f"its tensors have more names than the limit of {MAX_COLUMNS:,}")
    # A missing value in a ragged column costs one pointer.
    if sum(row_count * max(8, nbytes) for row_count, nbytes in gaps) > MAX_GAP_BYTES:
        raise MalformedDataError(f"its missing tensors would occupy over {MAX_GAP_BYTES >> 20} MiB")


def encode_strings(strings: Sequence[bytes]) -> Array:
    """Return one string as its bytes, or several as rows padded with NUL."""
    if len(strings) == 1:
        return np.frombuffer(strings[0], np.uint8)
    width = max(map(len, strings), default=0)
    if width * len(strings) > 64 * sum(map(len, strings)) + MAX_PADDING_BYTES:
        raise MalformedDataError("the padding of a list of strings exceeds the limit")
    padded_bytes = b"".join(string.ljust(width, b"\0") for string in strings)
    return np.frombuffer(padded_bytes, np.uint8).reshape(len(strings), width)


def _estimate_nbytes(column: Array) -> int:
    if column.dtype != object:
        return column.nbytes + ARRAY_OVERHEAD_BYTES
    # The entries are views of one array, and each view is an object.
    first = next((entry for entry in column if entry is not None), np.empty(0))
    base = np.asarray(first if first.base is None else first.base)
    return int(base.nbytes) + ARRAY_OVERHEAD_BYTES * len(column)
