"""Arithmetic on one value per observation.

Floats are computed in the dtype that NumPy would use, where a literal takes the dtype of the other
operand. Integers never overflow, and missing values propagate.
"""

import operator
from collections.abc import Callable
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ..arrays.spec import Array


class QueryValue(NamedTuple):
    """Arrays whose first axis runs over the observations, or has length 1."""

    data: Array
    missing: Array = np.zeros(1, bool)
    masked: Array = np.zeros(1, bool)
    """The elements that reductions exclude."""
    is_literal: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape[1:]

    def broadcast_fields(self) -> QueryValue:
        """Return the value with its three arrays broadcast to one shape."""
        data, is_missing, is_masked = np.broadcast_arrays(*_align_ranks(*self[:3]))
        return QueryValue(data, is_missing, is_masked, self.is_literal)


def make_constant(number: float) -> QueryValue:
    return QueryValue(np.array([number]), is_literal=True)


def apply_elementwise(function: Callable[..., Array], *values: QueryValue) -> QueryValue:
    return QueryValue(
        function(*_align_ranks(*(value.data for value in values))),
        reduce(np.logical_or, _align_ranks(*(value.missing for value in values))),
        reduce(np.logical_or, _align_ranks(*(value.masked for value in values))),
        all(value.is_literal for value in values),
    )


def compare_values(
    comparison: Callable[[Any, Any], Any], left: QueryValue, right: QueryValue
) -> QueryValue:
    left, right = _cast_literal(left, right), _cast_literal(right, left)
    return apply_elementwise(
        lambda a, b: np.asarray(comparison(*make_comparable(a, b)), bool), left, right
    )


def apply_arithmetic(
    operation: Callable[[Any, Any], Any], left: QueryValue, right: QueryValue
) -> QueryValue:
    is_integer = "f" not in (left.data.dtype.kind, right.data.dtype.kind)
    if is_integer and operation is operator.pow and _is_integer_power(left.data, right.data):
        return apply_elementwise(
            lambda a, b: widen_integers(a.astype(object) ** b.astype(object)), left, right
        )
    if not is_integer or operation in (operator.truediv, operator.pow):
        left, right = _cast_literal(left, right), _cast_literal(right, left)
        dtype = _get_float_dtype(np.result_type(left.data, right.data))
        return apply_elementwise(
            lambda a, b: operation(a.astype(dtype), b.astype(dtype)), left, right
        )
    if operation in (operator.floordiv, operator.mod):
        safe_divisor = QueryValue(right.data + (right.data == 0), right.data == 0)
        right = apply_elementwise(lambda _, divisor: divisor, right, safe_divisor)
    return apply_elementwise(lambda a, b: _apply_exact_operation(operation, a, b), left, right)


def apply_logical(left: QueryValue, right: QueryValue, *, is_or: bool) -> QueryValue:
    """Apply `or` or `and` in three-valued logic, where one operand can decide the result."""
    left, right = to_boolean(left).broadcast_fields(), to_boolean(right).broadcast_fields()
    is_decisive = _align_ranks(*((side.data == is_or) & ~side.missing for side in (left, right)))
    result = apply_elementwise(np.logical_or if is_or else np.logical_and, left, right)
    return result._replace(missing=result.missing & ~is_decisive[0] & ~is_decisive[1])


def to_boolean(value: QueryValue) -> QueryValue:
    return value if value.data.dtype == bool else value._replace(data=value.data != 0)


def to_float(data: Array) -> Array:
    return data.astype(_get_float_dtype(data.dtype), copy=False)


def widen_integers(data: Array, factor: int = 1) -> Array:
    """Return integers in a dtype that can represent `factor` times the largest of them."""
    if data.dtype.kind == "f":
        return data
    is_in_range = max(map(abs, _get_bounds(data))) * factor < 2**63
    return data.astype(np.int64 if is_in_range else object, copy=False)


def _get_float_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.kind == "f" else np.dtype(np.float64)


def _is_integer_power(base: Array, exponent: Array) -> bool:
    """Return whether the power is an integer that is small enough to compute quickly."""
    min_exponent, max_exponent = _get_bounds(exponent)
    return (
        min_exponent >= 0
        and (max(map(abs, _get_bounds(base))) or 1).bit_length() * max_exponent <= 2048
    )


def _apply_exact_operation(
    operation: Callable[[Any, Any], Any], left: Array, right: Array
) -> Array:
    corners = list(product(_get_bounds(left), _get_bounds(right)))
    can_grow = operation in (operator.add, operator.sub, operator.mul)
    results = [operation(*corner) for corner in corners] if can_grow else []
    is_in_range = all(abs(number) < 2**63 for number in (*results, *corners[0], *corners[-1]))
    dtype = np.int64 if is_in_range else object
    return np.asarray(operation(left.astype(dtype, copy=False), right.astype(dtype, copy=False)))


def _get_bounds(data: Array) -> tuple[int, int]:
    return int(data.min(initial=0)), int(data.max(initial=0))


def _cast_literal(value: QueryValue, other: QueryValue) -> QueryValue:
    """Cast a literal to the float dtype of `other`, so that 0.1 equals float32(0.1)."""
    dtype = other.data.dtype
    if (
        not value.is_literal
        or dtype.kind != "f"
        or (other.is_literal and value.data.dtype.kind != "f")
    ):
        return value
    # A number that is too large for the dtype must not become infinite.
    is_in_range = all(
        abs(n) <= float(np.finfo(dtype).max) or abs(n) == np.inf for n in value.data.tolist()
    )
    return value._replace(data=value.data.astype(dtype)) if is_in_range else value


def make_comparable(left: Array, right: Array) -> tuple[Array, Array]:
    """Return operands that compare exactly. NumPy would round a large integer to a float."""
    for integers, floats in (left, right), (right, left):
        is_mixed = integers.dtype.kind in "iu" and floats.dtype.kind == "f"
        if is_mixed and max(map(abs, _get_bounds(integers))) > 2**53:
            return left.astype(object), right.astype(object)
    return left, right


def _align_ranks(*arrays: Array) -> list[Array]:
    """Insert axes after the first, so that tensors broadcast as within one observation."""
    rank = max(array.ndim for array in arrays)
    return [a.reshape(len(a), *[1] * (rank - a.ndim), *a.shape[1:]) for a in arrays]
