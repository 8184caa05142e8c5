"""Conversion to pandas and Dask DataFrames."""

import os
from collections.abc import Container
from typing import Any

import numpy as np

from ...arrays.column_buffers import find_missing_rows
from ...arrays.spec import Array
from ...core.catalog import Key
from ...core.columns import Labels
from ...core.index import to_row_array
from ...core.view import View
from ...errors import import_optional_dependency
from ...runtime.threads import run_as_worker
from .conversion import TableColumns

PARTITION_BYTES = 64 << 20


def to_pandas(view: View, nullable: Container[Key] | None = None) -> Any:
    """Return a DataFrame. With `nullable`, dtypes do not depend on which values are missing."""
    pandas, table = import_optional_dependency("pandas"), TableColumns(view)
    origin_columns, columns = table.read_chunk(view)
    series = {
        name: pandas.Categorical.from_codes(origin.codes, pandas.Index(origin.names, dtype=str))
        if isinstance(origin, Labels)
        else _to_scalar_array(pandas, origin, nullable is not None)
        for name, origin in origin_columns.items()
    }
    for key, column in columns.items():
        if column.dtype == object:
            values = column
        elif view.specs[key].size != 1:
            rows = zip(np.asarray(column), find_missing_rows(column), strict=True)
            values = np.fromiter(
                (None if is_missing else row for row, is_missing in rows), object, len(view)
            )
        else:
            values = _to_scalar_array(pandas, column.ravel(), key in (nullable or ()))
        series[table.names[key]] = values
    index = pandas.RangeIndex(view.offset, view.offset + len(view))
    return pandas.DataFrame(series, index, copy=False)


def to_dask(view: View) -> Any:
    dask, dask_dataframe = (
        import_optional_dependency("dask"),
        import_optional_dependency("dask.dataframe"),
    )
    nullable = view.log_index.find_nullable_keys(
        view.log_index.split_by_block(view.rows),
        view.specs.keys() - view.log_index.added_columns.keys(),
    )
    for name, column in view.log_index.added_columns.items():
        if np.ma.is_masked(column.read(to_row_array(view.rows))):
            nullable.add(name)
    bounds = view.compute_chunk_bounds(PARTITION_BYTES) or [(0, 0)]
    # All partitions depend on one task, so the index is serialized once.
    delayed_view = dask.delayed(lambda: view, name=f"tensorlog-{os.urandom(16).hex()}")()
    partitions = [
        dask.delayed(_read_partition)(delayed_view, *bound, frozenset(nullable)) for bound in bounds
    ]
    meta = dask_dataframe.utils.clear_known_categories(to_pandas(view.select_chunk(0, 0), nullable))
    divisions = [*(start for start, _ in bounds), len(view) - 1] if len(view) else None
    # Dask would turn a column of tensors into strings.
    with dask.config.set({"dataframe.convert-string": False}):
        return dask_dataframe.from_delayed(partitions, meta, divisions)


def _read_partition(view: View, start: int, stop: int, nullable: Container[Key]) -> Any:
    with run_as_worker():
        return to_pandas(view.select_chunk(start, stop), nullable)


def _to_scalar_array(pandas: Any, column: Array, is_nullable: bool) -> Any:
    if not (is_nullable or np.ma.is_masked(column)):
        return np.asarray(column)
    array_types = {"f": pandas.arrays.FloatingArray, "b": pandas.arrays.BooleanArray}
    data = np.asarray(column, np.float32 if column.dtype == np.float16 else None)
    return array_types.get(data.dtype.kind, pandas.arrays.IntegerArray)(
        data, np.ma.getmaskarray(column)
    )
