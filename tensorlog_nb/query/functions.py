"""The functions that a query may call."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays.spec import Array
from .values import QueryValue, apply_elementwise, to_float, widen_integers

QueryFunction = Callable[[QueryValue], QueryValue]


def _make_elementwise(function: np.ufunc) -> QueryFunction:
    return lambda value: apply_elementwise(lambda data: function(to_float(data)), value)


def _make_reduction(
    function: Callable[[Array, Array], Array], *, has_identity: bool
) -> QueryFunction:
    """Wrap `function`, which takes one row of values per observation and an include mask."""

    def reduce_rows(value: QueryValue) -> QueryValue:
        shape = len((value := value.broadcast_fields()).data), math.prod(value.shape)
        data, missing_mask, is_masked = (array.reshape(shape) for array in value[:3])
        is_included = ~(missing_mask | is_masked)
        is_missing = (
            missing_mask.any(1) & missing_mask.all(1) if has_identity else ~is_included.any(1)
        )
        return QueryValue(np.asarray(function(data, is_included)), np.asarray(is_missing))

    return reduce_rows


def _make_extremum(output: str, *, largest: bool) -> QueryFunction:
    def reduce_included(data: Array, is_included: Array) -> Array:
        if not data.size:
            return np.zeros(len(data), int)
        # An excluded element takes the value of the first included one.
        first = is_included.argmax(1)
        rows = np.where(is_included, data, data[np.arange(len(data)), first][:, None])
        indices = rows.argmax(1) if largest else rows.argmin(1)
        indices = np.maximum(indices, first)
        return indices if output == "index" else np.asarray(rows[np.arange(len(rows)), indices])

    return _make_reduction(reduce_included, has_identity=False)


def _detect_missing_values(value: QueryValue) -> QueryValue:
    missing_mask = value.broadcast_fields().missing
    return QueryValue(np.asarray(missing_mask.any(tuple(range(1, missing_mask.ndim)))))


def _sum_rows(data: Array, is_included: Array) -> Array:
    data = widen_integers(data, data.shape[1])
    return np.asarray(np.where(is_included, data, data.dtype.type(0)).sum(1))


def _make_moment(function: Callable[..., Any]) -> QueryFunction:
    def reduce_included(data: Array, is_included: Array) -> Array:
        if not data.size:
            return np.zeros(len(data))
        # A row with no included element has a missing result, and NumPy would warn about it.
        is_included = is_included | ~is_included.any(1, keepdims=True)
        return np.asarray(
            function(to_float(data), axis=1, where=bool(is_included.all()) or is_included)
        )

    return _make_reduction(reduce_included, has_identity=False)


FUNCTIONS: dict[str, QueryFunction] = {
    "abs": lambda value: apply_elementwise(lambda data: np.abs(widen_integers(data)), value),
    "missing": _detect_missing_values,
    **{
        name: _make_elementwise(getattr(np, name))
        for name in ("isnan", "isinf", "isfinite", "sqrt", "exp", "log", "log2", "log10")
    },
    "any": _make_reduction(lambda data, counts: ((data != 0) & counts).any(1), has_identity=True),
    "all": _make_reduction(lambda data, counts: ((data != 0) | ~counts).all(1), has_identity=True),
    "count": _make_reduction(lambda data, counts: ((data != 0) & counts).sum(1), has_identity=True),
    "len": _make_reduction(lambda data, counts: counts.sum(1), has_identity=True),
    "sum": _make_reduction(_sum_rows, has_identity=True),
    "min": _make_extremum("value", largest=False),
    "max": _make_extremum("value", largest=True),
    "argmin": _make_extremum("index", largest=False),
    "argmax": _make_extremum("index", largest=True),
    "mean": _make_moment(np.mean),
    "std": _make_moment(np.std),
}
