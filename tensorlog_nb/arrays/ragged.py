"""A column whose shape varies between observations."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from .extent import get_unmasked_values
from .result import Displayable
from .spec import Array, FeatureInfo, TensorSpec
from .summary import Summary
from .tensor import Tensor, TensorOrigin, make_feature_tensor


@dataclass(frozen=True, eq=False, repr=False)
class Ragged(Displayable):
    """One tensor per observation, or None where an observation lacks the feature.

    `log[name]` returns one for a feature whose shape varies. An integer index returns a tensor.

    >>> log = tl.load(tl.sample())[:2].with_column("sizes", [[1], [2, 3]])
    >>> [entry.shape for entry in log["sizes"]]
    [(1,), (2,)]
    """

    array: Array
    name: str
    spec: TensorSpec
    origin: TensorOrigin
    info: FeatureInfo | None = None

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[Tensor | None]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        row, *inner_key = key if isinstance(key, tuple) else (key,)
        if isinstance(row, int | np.integer):
            if (values := self.array[row]) is None:
                return None
            entry = make_feature_tensor(values, f"{self.name}[{row}]", self.info, self.origin)
            return entry[tuple(inner_key)] if inner_key else entry
        return replace(self, array=self.array[key])

    def summary(self) -> Summary:
        """Return exact counts, range, mean and standard deviation over all observations.

        >>> tl.load(tl.sample())[:2].with_column("sizes", [[1], [2, 3]])["sizes"].summary().total
        3
        """
        return Summary.from_values(flatten_column(self.array, self.spec))


def flatten_column(column: Array, spec: TensorSpec) -> Array:
    """Return all values of `column` as a 1-D array, without masked and missing ones."""
    if column.dtype == object:
        entries = [entry for entry in column.tolist() if entry is not None]
        return np.concatenate([np.empty(0, spec.dtype), *entries], axis=None)
    return get_unmasked_values(column)


def iter_uniform_groups[Key](
    columns: Mapping[Key, Array], row_count: int
) -> Iterator[tuple[Array, dict[Key, Array]]]:
    """Group the rows by the shapes of their ragged entries. Yield positions and dense columns."""
    ragged_columns = [column for column in columns.values() if column.dtype == object]
    codes = _compute_shape_codes(ragged_columns, row_count)
    order = np.argsort(codes, kind="stable")
    for positions in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
        yield positions, _stack_rows(columns, positions if codes.any() else slice(None), columns)


def iter_uniform_runs[Key](
    columns: Mapping[Key, Array], row_count: int, maskable_keys: Container[Key]
) -> Iterator[tuple[slice, dict[Key, Array]]]:
    """Yield the runs of rows with the same shapes and the same columns, and their dense columns.

    The columns of `maskable_keys` stay masked where they are missing, and do not split a run.
    """
    varying_columns = [
        column
        for key, column in columns.items()
        if column.dtype == object or (key not in maskable_keys and np.ma.is_masked(column))
    ]
    codes = _compute_shape_codes(varying_columns, row_count)
    starts = np.flatnonzero(np.diff(codes, prepend=-1)).tolist()
    for start, stop in pairwise([*starts, row_count]):
        yield slice(start, stop), _stack_rows(columns, slice(start, stop), maskable_keys)


def _compute_shape_codes(columns: list[Array], row_count: int) -> Array:
    """Return an integer per row, equal for rows with the same shapes and missing entries."""
    signatures = [
        [None if entry is None else entry.shape for entry in column]
        if column.dtype == object
        else np.ma.getmaskarray(column).reshape(row_count, -1).all(1).tolist()
        for column in columns
    ]
    code_by_row: dict[object, int] = {}
    codes = [code_by_row.setdefault(row, len(code_by_row)) for row in zip(*signatures, strict=True)]
    return np.array(codes, np.int64) if signatures else np.zeros(row_count, np.int64)


def _stack_rows[Key](
    columns: Mapping[Key, Array], rows: slice | Array, maskable_keys: Container[Key]
) -> dict[Key, Array]:
    dense_columns = {}
    for key, column in columns.items():
        selected_rows = column[rows]
        if selected_rows.dtype != object:
            if key in maskable_keys or not np.ma.is_masked(selected_rows):
                dense_columns[key] = selected_rows
        elif len(selected_rows) and selected_rows[0] is not None:
            dense_columns[key] = np.stack(list(selected_rows))
    return dense_columns
