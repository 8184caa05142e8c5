"""The numbers inside object arrays and structured arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .extent import Extent
from .spec import Array

_INTEGER_TYPES = int, np.integer, np.bool_
_FLOAT_TYPES = float, np.floating


def find_exact_dtype(arrays: Sequence[Array]) -> np.dtype[Any] | None:
    """Return a numeric dtype that represents all values of `arrays` exactly, or None."""
    if any(array.dtype.kind not in "biufc" for array in arrays):
        return None
    dtype = np.result_type(*{array.dtype for array in arrays})
    integers = (np.ma.filled(array, 0) for array in arrays if array.dtype.kind in "iu")
    if dtype.kind in "fc" and any(((a > 2**53) | (a < -(2**53))).any() for a in integers):
        return None
    return dtype


def to_numeric_array(objects: Array) -> Array | None:
    """Return an object array as exact numbers with None masked, or None if that is impossible."""
    items = objects.ravel().tolist()
    if not all(isinstance(item, (*_INTEGER_TYPES, *_FLOAT_TYPES, type(None))) for item in items):
        return None
    non_null_items = [item for item in items if item is not None]
    numbers = np.array(non_null_items)
    if not non_null_items or numbers.dtype.kind == "O":
        return None
    integers = (int(item) for item in non_null_items if isinstance(item, _INTEGER_TYPES))
    if numbers.dtype.kind == "f" and any(abs(integer) > 2**53 for integer in integers):
        return None
    if len(non_null_items) == len(items):
        return numbers.reshape(objects.shape)
    mask = np.array([item is None for item in items])
    values = np.zeros(len(items), numbers.dtype)
    values[~mask] = numbers
    return np.ma.MaskedArray(values.reshape(objects.shape), mask.reshape(objects.shape))


def iter_fields(values: Array, name: str = "") -> Iterator[tuple[str, Array]]:
    """Yield the dotted name and the values of each field. A plain array is its own only field."""
    if not values.dtype.names:
        yield name, values
    for field in values.dtype.names or ():
        yield from iter_fields(values[field], f"{name}.{field}" if name else field)


def extract_non_finite(values: Array) -> Array:
    """Return a float array of the same shape, with the NaNs and infinities of `values`.

    All other elements are 0. An object that is an array stands for its first non-finite value.
    """
    if values.dtype.kind == "O":
        non_finite_values = np.fromiter(
            map(_find_non_finite, np.asarray(values).flat), float, values.size
        )
        return np.where(np.ma.getmaskarray(values), 0, non_finite_values.reshape(values.shape))
    if values.dtype.kind == "c":
        real, imaginary = extract_non_finite(values.real), extract_non_finite(values.imag)
        return np.where(np.isfinite(real), imaginary, real)
    if values.dtype.kind != "f":
        return np.zeros(values.shape, np.float32)
    filled_values = np.ma.filled(values, 0)
    return np.where(np.isfinite(filled_values), 0, filled_values).astype(np.float32)


def count_non_finite(values: Array) -> Extent:
    """Return the NaN and inf counts over all fields of `values`, without a range."""
    fields = (extract_non_finite(field).ravel() for _, field in iter_fields(values))
    return replace(sum(map(Extent.from_values, fields), Extent()), min=None, max=None)


def _find_non_finite(item: object) -> float:
    if isinstance(item, float):
        return item if item - item else 0.0
    if isinstance(item, np.ndarray | np.inexact | complex) and np.asarray(item).dtype.kind in "fc":
        non_finite_values = extract_non_finite(np.asanyarray(item))
        return float(next(iter(non_finite_values[non_finite_values != 0]), 0))
    return 0.0
