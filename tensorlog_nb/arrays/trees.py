"""Traversal of nested dicts, lists, tuples, dataclasses, PyTorch modules and JAX trees."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ..errors import UsageError
from ..text_formatting import make_numbered_name
from .adapters import make_adapter
from .adapters.jax import get_pytree_children

MAX_DEPTH = 100
# Subtrees can be shared, so a tiny file can describe a huge tree.
MAX_NODES = 1_000_000
MAX_LISTED_VALUES = 1 << 27

_SCALARS = (int, float, complex, str, bytes, np.generic, type(None))

type _Resolver = Callable[[Any], Any]


def flatten_tree(tree: Any, name: str = "", resolve: _Resolver | None = None) -> dict[str, Any]:
    """Return the leaves of `tree` in order, keyed by dotted names that start with `name`.

    A leaf is an array, a number, a list of plain numbers, a string or any other childless object.
    Leaves are not converted, and None is omitted. A repeated name gets the suffix `_2`, `_3`...
    `resolve` is applied to each node before it is examined.

    >>> flatten_tree({"a": [np.ones(1), {"b": 2}], "c": None}, "x")
    {'x.a.0': array([1.]), 'x.a.1.b': 2}
    """
    leaves, use_counts = dict[str, Any](), Counter[str]()
    for path, leaf in _iter_leaves(tree, name, 0, itertools.count(), resolve):
        leaves[make_numbered_name(path, use_counts)] = leaf
    return leaves


def is_tree(node: Any) -> bool:
    """Return whether `flatten_tree` would descend into `node`."""
    return _get_children(node) is not None


def _iter_leaves(
    node: Any, name: str, depth: int, node_counter: Iterator[int], resolve: _Resolver | None
) -> Iterator[tuple[str, Any]]:
    if depth > MAX_DEPTH:
        raise UsageError(f"The tree is deeper than the limit of {MAX_DEPTH}, or contains itself.")
    if next(node_counter) >= MAX_NODES:
        raise UsageError(f"The tree has more than the limit of {MAX_NODES:,} nodes.")
    node = resolve(node) if resolve else node
    if (children := _get_children(node)) is not None:
        for key, child in children:
            path = f"{name}.{key}" if name else str(key)
            yield from _iter_leaves(child, path, depth + 1, node_counter, resolve)
    elif node is not None:
        yield name, node


def _get_children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(node, Mapping):
        return _unpack_quantized_parameters(node)
    if hasattr(node, "__array__") or isinstance(node, (*_SCALARS, type)):
        return None
    if make_adapter(node).is_sparse:
        return None
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return zip(node._fields, node, strict=True)
    if isinstance(node, list | tuple):
        return None if _is_array_literal(node) else enumerate(node)
    if hasattr(node, "named_parameters"):
        # With keep_vars, the parameters keep their gradients.
        return _unpack_quantized_parameters(node.state_dict(keep_vars=True))
    if dataclasses.is_dataclass(node):
        return [(field.name, getattr(node, field.name)) for field in dataclasses.fields(node)]
    return get_pytree_children(node)


def _unpack_quantized_parameters(entries: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """Yield the items, with a quantized PyTorch layer's packed parameters under the float names."""
    for key, value in entries.items():
        layer, _, part = key.partition("_packed_params.") if isinstance(key, str) else ("", "", "")
        if part == "_packed_params" and isinstance(value, tuple) and len(value) == 2:
            yield from zip((f"{layer}weight", f"{layer}bias"), value, strict=True)
        elif part == "_packed_weight":
            yield f"{layer}weight", value
        elif part != "dtype":
            yield key, value


def _is_array_literal(values: Any) -> bool:
    """Return whether a list describes one array, as `[[1, 2], [3, 4]]` does."""
    first, size = values, 1
    for _ in range(MAX_DEPTH):
        if type(first) not in (list, tuple) or not first:
            break
        first, size = first[0], size * len(first)
    if first is None or not (isinstance(first, _SCALARS) or type(first) in (list, tuple)):
        return False
    if size > MAX_LISTED_VALUES:
        raise UsageError(f"The list has more than the limit of {MAX_LISTED_VALUES:,} values.")
    try:
        dtype = np.asarray(values).dtype
    except ValueError, TypeError, RuntimeError:
        return False
    # NumPy converts the numbers in ["loss", nan] to text, which would hide the NaN.
    if dtype.kind in "SU":
        return all(isinstance(item, str | bytes) for item in np.asarray(values, object).flat)
    return bool(dtype.kind != "O")
