"""The arrays that a read fills: plain, masked where rows may be missing, or ragged."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from .spec import Array, TensorSpec

# NumPy requests huge pages for allocations of this size, and they fill five times as fast. So the
# columns of a large read share allocations, each small enough that retaining one costs little.
HUGE_PAGE_BYTES = 4 << 20
SHARED_BYTES = 32 << 20


class LazyColumnMapping[Key, Value](Mapping[Key, Value]):
    """Columns too large to load together. Each is read on access, and only the last is cached."""

    def __init__(self, keys: Iterable[Key], read_column: Callable[[Key], Value]) -> None:
        self._keys, self._read_column = dict.fromkeys(keys), read_column
        self._cache: dict[Key, Value] = {}

    def __getitem__(self, key: Key) -> Value:
        if key not in self._keys:
            raise KeyError(key)
        if key not in (cache := self._cache):
            cache = self._cache = {}
            cache[key] = self._read_column(key)
        return cache[key]

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[Key]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def make_unaligned_view(data: bytes | memoryview, dtype: str, offset: int = 0) -> Array:
    """Return a view with a value at every byte offset, so one index array can gather any."""
    count = max(0, len(data) - offset - np.dtype(dtype).itemsize + 1)
    return np.ndarray(count, dtype, data, min(offset, len(data)), (1,))


class Arena:
    """An allocator of about `nbytes` in total, whose arrays share large allocations."""

    def __init__(self, nbytes: int) -> None:
        self._remaining_bytes = nbytes if nbytes >= HUGE_PAGE_BYTES else 0
        self._free = np.empty(0, np.uint8)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = _align_size(math.prod(shape) * dtype.itemsize)
        if len(self._free) < size <= (block_size := min(self._remaining_bytes, SHARED_BYTES)):
            self._free = np.empty(block_size, np.uint8)
        self._remaining_bytes -= size
        if not 0 < size <= len(self._free):
            return np.empty(shape, dtype)
        array, self._free = np.ndarray(shape, dtype, self._free), self._free[size:]
        return array


def _align_size(nbytes: int) -> int:
    return -(-nbytes // 64) * 64


def allocate_columns[Key](
    specs: Mapping[Key, TensorSpec], row_count: int, masked_keys: Container[Key]
) -> dict[Key, Array]:
    """Return an uninitialized column for each spec. Those of `masked_keys` are fully masked."""
    arena = Arena(sum(_align_size(row_count * spec.nbytes) for spec in specs.values()))
    columns: dict[Key, Array] = {}
    for key, spec in specs.items():
        shape = (row_count, *spec.shape)
        if spec.ragged:
            columns[key] = np.empty(row_count, object)
        elif key in masked_keys:
            data = np.full(shape, _get_fill_value(spec.dtype), spec.dtype)
            columns[key] = np.ma.MaskedArray(data, np.ones(shape, bool))
        else:
            columns[key] = arena.empty(shape, spec.dtype)
    return columns


def store_rows(column: Array, positions: slice | Array, rows: Array) -> None:
    """Assign `rows` to `column[positions]`, converting them to a masked or ragged column's form."""
    if column.dtype == object and rows.dtype != object:
        values, flags = np.asarray(rows), enumerate(find_missing_rows(rows).tolist())
        entries = (None if is_missing else values[index, ...] for index, is_missing in flags)
        column[positions] = np.fromiter(entries, object, len(rows))
    elif isinstance(column, np.ma.MaskedArray):
        column.data[positions] = np.ma.filled(
            rows.astype(column.dtype, copy=False), _get_fill_value(column.dtype)
        )
        np.ma.getmaskarray(column)[positions] = np.ma.getmask(rows)
    else:
        column[positions] = rows


def find_missing_rows(column: Array) -> Array:
    """Return a boolean per row: whether it is None or has a masked element."""
    if column.dtype == object:
        return np.array([entry is None for entry in column], bool)
    return np.asarray(np.ma.getmaskarray(column).any(tuple(range(1, column.ndim))))


def freeze_columns[Key](columns: dict[Key, Array]) -> dict[Key, Array]:
    """Make `columns` read-only, so that they can be shared, and return them."""
    for column in columns.values():
        column.flags.writeable = False
        if isinstance(column, np.ma.MaskedArray):
            np.ma.getmaskarray(column).flags.writeable = False
        elif column.dtype == object:
            for entry in filter(lambda entry: entry is not None, column):
                entry.flags.writeable = False
    return columns


def _get_fill_value(dtype: np.dtype[Any]) -> float:
    # Code that drops the mask then sees NaN where possible, and not a plausible 0.
    return np.nan if dtype.kind == "f" else 0
