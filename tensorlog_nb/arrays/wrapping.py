"""`tl.tensor`: any library's array as a `Tensor`, and nested arrays as a `Tree`."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..errors import UnknownNameError, UsageError
from ..frontend import load_frontend
from .adapters import make_adapter
from .axes import set_axis_labels, set_axis_names
from .non_dense import PlaceholderTensor, SparseTensor
from .result import Displayable
from .tensor import MAX_REPR_VALUES, Tensor, to_tensor
from .trees import flatten_tree, is_tree


# `Any` replaces `Tree` in the return type, so that the usual case needs no isinstance check.
def tensor(
    array: Any,
    name: str | None = None,
    *,
    dims: str | Iterable[str | None] | None = None,
    labels: Mapping[Any, Iterable[Any]] | None = None,
) -> Tensor | Any:
    """Return a snapshot of a NumPy, PyTorch, JAX, xarray, pandas or SciPy array as a `Tensor`.

    `name` is its title. `dims` names each axis, and `labels` maps an axis name or number to one
    label per index. For a nested dict, list, dataclass, module or JAX tree, return a `Tree`.

    >>> tl.tensor(np.eye(2), dims=["query", "key"], labels={"key": ["a", "cat"]}).T.labels
    {'key': ('a', 'cat')}
    >>> list(tl.tensor({"layer": {"weight": np.eye(2), "bias": np.zeros(2)}}))
    ['layer.weight', 'layer.bias']
    """
    if is_tree(array):
        if dims is not None or labels is not None:
            raise UsageError(
                f"dims and labels require a single array, got a {type(array).__name__} of arrays.",
                "Stack them first, or wrap each one.",
            )
        if isinstance(array, Tree):
            return Tree(array.leaves, name or array.name)
        return Tree(flatten_tree(array), name)
    result = wrap_array(array, name)
    if dims is None and labels is None:
        return result
    axes = result.axes if dims is None else set_axis_names(result.axes, dims)
    axes = axes if labels is None else set_axis_labels(axes, labels)
    if result.grad is not None:
        result.grad = result.grad._replace_attributes(_axes=axes)
    return result._replace_attributes(_axes=axes)


def wrap_array(array: Any, name: str | None = None, *, copy: bool = True) -> Tensor:
    """Return a dense, sparse or placeholder array as a `Tensor`, with its gradient.

    Without `copy`, the result is valid only until `array` changes.
    """
    adapter = make_adapter(array)
    if adapter.is_placeholder:
        return PlaceholderTensor(adapter, name)
    result = SparseTensor(adapter, name) if adapter.is_sparse else to_tensor(array, name, copy=copy)
    if (gradient := adapter.gradient) is not None:
        result.grad = wrap_array(gradient, name and f"{name}.grad", copy=copy)
    return result


class Tree(Displayable, Mapping[str, Any]):
    """Nested arrays keyed by dotted names, as `tl.tensor` returns for a dict, list or module.

    A full name returns that `Tensor`, and a prefix returns the subtree. A tree copies nothing, so
    a large model takes no extra memory: each array is read when the tree is displayed.

    >>> tree = tl.tensor({"layers": [{"weight": np.eye(2)}, {"weight": np.eye(3)}]})
    >>> tree["layers.1.weight"].shape, list(tree["layers"])
    ((3, 3), ['0.weight', '1.weight'])
    """

    def __init__(self, leaves: dict[str, Any], name: str | None = None) -> None:
        self.leaves, self.name = leaves, name

    def __getitem__(self, name: str | int) -> Any:
        name = str(name)
        title = f"{self.name}.{name}" if self.name else name
        if name in self.leaves:
            return wrap_array(self.leaves[name], title)
        descendants = {
            path.removeprefix(f"{name}."): leaf
            for path, leaf in self.leaves.items()
            if path.startswith(f"{name}.")
        }
        if not descendants:
            raise UnknownNameError.from_known_names("tensor", name, self.leaves)
        return Tree(descendants, title)

    def __contains__(self, name: object) -> bool:
        return name in self.leaves

    def __iter__(self) -> Iterator[str]:
        return iter(self.leaves)

    def __len__(self) -> int:
        return len(self.leaves)

    def __repr__(self) -> str:
        count = sum(map(_count_dense_values, self.leaves.values()))
        if count > MAX_REPR_VALUES:
            return load_frontend().format_unread_summary(self, count)
        return str(self)

    def __str__(self) -> str:
        return Displayable.__repr__(self)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self.leaves)


def _count_dense_values(leaf: Any) -> int:
    adapter = make_adapter(leaf)
    return 0 if adapter.is_placeholder or adapter.is_sparse else math.prod(adapter.shape)
