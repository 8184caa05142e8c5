"""Evaluation of a query's AST for a chunk of observations. Any other node type is an error."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

import numpy as np

from ..arrays.ragged import iter_uniform_groups
from ..arrays.spec import Array
from ..core.advisors import Roles, get_roles
from ..core.catalog import Key
from ..core.columns import Labels
from ..core.index import to_row_array
from ..core.view import View
from ..errors import TensorLogError, UnknownNameError, UsageError
from ..text_formatting import truncate_text
from .functions import FUNCTIONS
from .slices import parse_slice
from .syntax import CONSTANTS, Query
from .units import Interval
from .values import (
    QueryValue,
    apply_arithmetic,
    apply_elementwise,
    apply_logical,
    compare_values,
    make_constant,
    to_boolean,
)

_Operator = Callable[[Any, Any], Any]
_ARITHMETIC: dict[type, _Operator] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_COMPARISONS: dict[type, _Operator] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_MISSING_VALUE = QueryValue(np.zeros(1, bool), np.ones(1, bool))


def evaluate_query(query: Query, chunk: View, as_truth: bool) -> Array:
    roles, keys = get_roles(chunk), set(query.keys.values())
    mask = roles.get_mask_keys(keys)
    rows, group_values, group_positions = to_row_array(chunk.rows), [], []
    for positions, columns in iter_uniform_groups(chunk.read([*keys, *mask]), len(chunk)):
        with np.errstate(all="ignore"):
            value = _QueryEvaluator(query, chunk, rows[positions], columns, roles).evaluate_root(
                as_truth
            )
        if math.prod(value.shape) != 1:
            hint = "reduce it with any(…), all(…), sum(…), max(…) or a slice"
            raise query.make_error(query.tree, f"has the shape {value.shape}; {hint}")
        data, is_missing = (
            np.broadcast_to(a.ravel(), len(positions)) for a in value.broadcast_fields()[:2]
        )
        group_values.append(np.ma.MaskedArray(data, is_missing))
        group_positions.append(positions)
    if len(group_values) == 1:
        return group_values[0]
    values: Array = np.ma.concatenate(group_values)[np.argsort(np.concatenate(group_positions))]
    return values


class _QueryEvaluator:
    def __init__(
        self, query: Query, chunk: View, rows: Array, columns: Mapping[Key, Array], roles: Roles
    ) -> None:
        self._query, self._chunk, self._rows = query, chunk, rows
        self._columns, self._roles = columns, roles
        self._column_cache: dict[str, Any] = {}

    def evaluate_root(self, as_truth: bool) -> QueryValue:
        """Evaluate the whole query. Text is a valid result, as a sort or group key."""
        tree = self._query.tree
        if as_truth:
            return to_boolean(self.evaluate_node(tree))
        return self._evaluate_text(tree) if self._is_text(tree) else self.evaluate_node(tree)

    def evaluate_node(self, node: ast.expr) -> QueryValue:
        try:
            return self._dispatch_node(node)
        except TensorLogError:
            raise
        except ValueError:
            raise self._query.make_error(node, "combines shapes that cannot be broadcast") from None
        except OverflowError:
            raise self._query.make_error(node, "is too large for a float") from None

    def _dispatch_node(self, node: ast.expr) -> QueryValue:
        match node:
            case ast.Constant(int() | float() as number):
                return make_constant(number)
            case ast.Name() | ast.Constant() if self._is_text(node):
                hint = 'compare it with text, as in context == "f" or "f" in context'
                raise self._query.make_error(node, f"is text; {hint}")
            case ast.Name(name) if name in self._query.keys:
                return self._get_feature_value(self._query.keys[name])
            case ast.Name(name) if name in self._query.columns:
                column = self._read_column(name)
                return QueryValue(np.asarray(column), np.ma.getmaskarray(column))
            case ast.Name(name) if name.lower() in CONSTANTS:
                return make_constant(CONSTANTS[name.lower()])
            case ast.Call(ast.Name("missing"), [subject], []) if self._is_text(subject):
                return FUNCTIONS["missing"](self._evaluate_text(subject))
            case ast.UnaryOp(ast.Not(), operand):
                return apply_elementwise(
                    np.logical_not, to_boolean(self._evaluate_condition(operand))
                )
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                factor = make_constant(-1 if isinstance(sign, ast.USub) else 1)
                return apply_arithmetic(operator.mul, factor, self.evaluate_node(operand))
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return apply_arithmetic(
                    _ARITHMETIC[type(op)], self.evaluate_node(left), self.evaluate_node(right)
                )
            case ast.BoolOp(op, operands):
                join = partial(apply_logical, is_or=isinstance(op, ast.Or))
                return reduce(join, map(self._evaluate_condition, operands))
            case ast.Compare(left, ops, rights):
                results = map(
                    partial(self._evaluate_comparison, node),
                    [left, *rights],
                    ops,
                    rights,
                    strict=False,
                )
                return reduce(partial(apply_logical, is_or=False), results)
            case ast.Subscript(operand, index):
                return self._evaluate_subscript(node, self._evaluate_operand(operand), index)
            case ast.Call(ast.Name(name), arguments, keywords):
                if name.lower() not in FUNCTIONS:
                    raise UnknownNameError.from_known_names("function", name, FUNCTIONS)
                if len(arguments) != 1 or keywords:
                    raise self._query.make_error(node, "takes exactly one argument")
                return FUNCTIONS[name.lower()](self._evaluate_operand(arguments[0]))
            case ast.Tuple():
                raise UsageError(
                    f"The query ‹{truncate_text(self._query.text)}› has a comma outside a list.",
                    'Write numbers as 1000.5, and combine conditions with "and".',
                )
        raise self._query.make_error(node, "is not supported in a query")

    def _evaluate_operand(self, node: ast.expr) -> QueryValue:
        """Evaluate the operand of a slice or function, with a text feature as bytes."""
        if isinstance(node, ast.Name) and node.id in self._query.keys:
            return self._get_feature_value(self._query.keys[node.id])
        return self.evaluate_node(node)

    def _evaluate_condition(self, node: ast.expr) -> QueryValue:
        value = self.evaluate_node(node)
        if self._query.has_bitwise_operators and value.data.dtype != bool:
            hint = "& | ~ require booleans; to extract bits, use // and %"
            raise self._query.make_error(node, f"is a number, but {hint}")
        return value

    def _get_feature_value(self, key: Key) -> QueryValue:
        if key not in self._columns:
            return _MISSING_VALUE
        value = QueryValue(np.asarray(self._columns[key]))
        if np.ma.is_masked(self._columns[key]):
            value = value._replace(missing=np.ma.getmaskarray(self._columns[key]))
        if key in self._roles.masked and (mask := self._roles.mask):
            is_ruled_out = np.ma.filled(self._columns[mask], 1) == 0
            value = value._replace(masked=is_ruled_out & np.isfinite(value.data))
        return value

    def _evaluate_comparison(
        self, comparison: ast.expr, left: ast.expr, op: ast.cmpop, right: ast.expr
    ) -> QueryValue:
        match left, op, right:
            case _, ast.NotIn(), _:
                return apply_elementwise(
                    np.logical_not, self._evaluate_comparison(comparison, left, ast.In(), right)
                )
            case _, ast.In(), ast.List(items) | ast.Tuple(items) | ast.Set(items):
                results = (
                    self._evaluate_comparison(comparison, left, ast.Eq(), item) for item in items
                )
                return reduce(partial(apply_logical, is_or=True), results, make_constant(False))
            case _, ast.In(), ast.Name(name) if name in self._query.intervals:
                return self._evaluate_interval(
                    self.evaluate_node(left), self._query.intervals[name]
                )
        predicate = _COMPARISONS.get(type(op))
        if self._is_text(left) and self._is_text(right):
            if isinstance(op, ast.NotEq):
                return apply_elementwise(
                    np.logical_not, self._evaluate_comparison(comparison, left, ast.Eq(), right)
                )
            if predicate := _is_substring if isinstance(op, ast.In) else predicate:
                return self._compare_text(predicate, left, right)
        if predicate is None:
            raise self._query.make_error(comparison, "is not a supported comparison")
        return compare_values(predicate, self.evaluate_node(left), self.evaluate_node(right))

    def _evaluate_interval(self, value: QueryValue, interval: Interval) -> QueryValue:
        lower_test = operator.ge if interval.start_included else operator.gt
        upper_test = operator.le if interval.end_included else operator.lt
        low, high = make_constant(interval.start), make_constant(interval.end)
        return apply_logical(
            compare_values(lower_test, value, low),
            compare_values(upper_test, value, high),
            is_or=False,
        )

    def _read_column(self, name: str) -> Any:
        """Return a built-in column, or a text feature as `Labels`."""
        if name not in self._column_cache:
            if name in self._query.keys:
                self._column_cache[name] = _decode_labels(
                    self._get_feature_value(self._query.keys[name])
                )
            else:
                column = self._chunk.columns[self._query.columns[name]]
                self._column_cache[name] = (column.read_for_query or column.read)(self._rows)
        return self._column_cache[name]

    def _is_text(self, node: ast.expr) -> bool:
        match node:
            case ast.Name(name) if name in self._query.keys:
                return self._chunk.specs[self._query.keys[name]].is_text
            case ast.Name(name) if name in self._query.columns:
                return isinstance(self._read_column(name), Labels)
        return isinstance(node, ast.Constant) and isinstance(node.value, str)

    def _get_labels(self, node: ast.expr) -> Labels:
        if isinstance(node, ast.Name):
            labels: Labels = self._read_column(node.id)
            return labels
        return Labels([ast.literal_eval(node)], np.zeros(1, np.int32))

    def _evaluate_text(self, node: ast.expr) -> QueryValue:
        names, codes = self._get_labels(node)
        return QueryValue(np.array([*names, ""], object)[codes], codes < 0)

    def _get_label_aliases(self, node: ast.expr, predicate: _Operator) -> list[list[str]]:
        """Return the strings that match each label. Ordering uses only the raw one."""
        converters: list[Callable[[str], str | None]] = [str]
        if isinstance(node, ast.Name) and node.id in self._query.columns:
            column = self._chunk.columns[self._query.columns[node.id]]
            if predicate in (operator.eq, _is_substring):
                converters.append(column.to_search_text)
            if predicate is operator.eq:
                converters.append(column.get_alias)
        aliases = (
            [convert(name) for convert in converters] for name in self._get_labels(node).names
        )
        return [[text for text in texts if text is not None] for texts in aliases]

    def _compare_text(self, predicate: _Operator, left: ast.expr, right: ast.expr) -> QueryValue:
        """Apply `predicate` once to each distinct pair of labels."""
        left_aliases, right_aliases = (
            [*self._get_label_aliases(side, predicate), []] for side in (left, right)
        )

        def compare_codes(left_codes: Array, right_codes: Array) -> Array:
            pairs = left_codes % len(left_aliases) * np.int64(
                len(right_aliases)
            ) + right_codes % len(right_aliases)
            distinct, inverse = np.unique(pairs.ravel(), return_inverse=True)
            pair_results = [
                any(predicate(x, y) for x in left_aliases[first] for y in right_aliases[second])
                for first, second in (
                    divmod(pair, len(right_aliases)) for pair in distinct.tolist()
                )
            ]
            return np.asarray(np.array(pair_results, bool)[inverse].reshape(pairs.shape))

        codes = (self._get_labels(side).codes.astype(np.int64) for side in (left, right))
        return apply_elementwise(compare_codes, *(QueryValue(side, side < 0) for side in codes))

    def _evaluate_subscript(self, node: ast.expr, value: QueryValue, index: ast.expr) -> QueryValue:
        indices = index.elts if isinstance(index, ast.Tuple) else [index]
        key = (slice(None), *parse_slice(f"[{', '.join(map(ast.unparse, indices))}]"))
        try:
            return QueryValue(*(array[key] for array in value.broadcast_fields()[:3]))  # type: ignore[arg-type]
        except IndexError:
            if any(self._chunk.specs[name].ragged for name in self._query.keys.values()):
                return _MISSING_VALUE
            raise self._query.make_error(node, f"is out of range for shape {value.shape}") from None


def _is_substring(substring: str, text: str) -> bool:
    return substring in text


def _decode_labels(value: QueryValue) -> Labels:
    """Decode the zero-padded UTF-8 strings along the last axis."""
    data, is_missing, _, _ = value.broadcast_fields()
    if data.ndim == 1:
        return Labels([], np.full(len(data), -1))
    rows = data.reshape(math.prod(data.shape[:-1]), data.shape[-1])
    texts = [row.tobytes().rstrip(b"\0").decode(errors="replace") for row in rows]
    names, codes = Labels.from_indices(texts, np.arange(len(texts)))
    return Labels(names, np.where(is_missing.any(-1), -1, codes.reshape(data.shape[:-1])))
