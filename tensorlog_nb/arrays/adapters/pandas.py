"""pandas' Series and DataFrame, including mixed and nullable dtypes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..object_arrays import find_exact_dtype
from ..spec import Array
from .base import ArrayAdapter, is_library_subclass


class PandasAdapter(ArrayAdapter):
    @staticmethod
    def can_adapt(array_type: type) -> bool:
        return is_library_subclass(array_type, "pandas", "Series", "DataFrame")

    @property
    def name(self) -> str | None:
        return None if self.array.ndim > 1 or self.array.name is None else str(self.array.name)

    @property
    def axis_names(self) -> Sequence[Any]:
        return [index.name for index in self.array.axes]

    @property
    def axis_indexes(self) -> dict[int, Any]:
        return dict(enumerate(self.array.axes))

    def to_numpy(self) -> tuple[Array, str]:
        if self.array.ndim == 1:
            return _convert_series(self.array), ""
        dtypes = set(self.array.dtypes)
        if len(dtypes) < 2 and all(map(_is_plain_dtype, dtypes)):
            return ArrayAdapter(self.array.to_numpy()).to_numpy()
        columns = [_convert_series(column) for _, column in self.array.items()]
        if (dtype := find_exact_dtype(columns)) is None:
            return self.array.to_numpy(object), ""
        stack: Any = np.ma.stack if any(map(np.ma.is_masked, columns)) else np.stack
        return stack([column.astype(dtype) for column in columns], axis=1), ""


def _is_plain_dtype(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind != "O"


def _convert_series(series: Any) -> Array:
    """Return the values. NA becomes NaN in a float column, and is masked in other numbers."""
    dtype = getattr(series.dtype, "numpy_dtype", None)
    if dtype is None or dtype.kind not in "biuf":
        return ArrayAdapter(np.asarray(series)).to_numpy()[0]
    values: Array = series.to_numpy(
        dtype, na_value=dtype.type(np.nan if dtype.kind == "f" else 0).item()
    )
    if dtype.kind == "f" or not series.hasnans:
        return values
    return np.ma.MaskedArray(values, series.isna().to_numpy())
