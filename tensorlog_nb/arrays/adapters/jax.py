"""JAX arrays, tracers, sparse arrays and pytrees."""

import sys
from typing import Any

import numpy as np

from ..spec import Array
from .base import ArrayAdapter, is_library_subclass


class JaxAdapter(ArrayAdapter):
    @staticmethod
    def can_adapt(array_type: type) -> bool:
        return (
            is_library_subclass(array_type, "jax", "Array")
            or _is_placeholder_type(array_type)
            or _is_sparse_type(array_type)
        )

    @property
    def is_sparse(self) -> bool:
        return _is_sparse_type(type(self.array))

    @property
    def is_placeholder(self) -> bool:
        return _is_placeholder_type(type(self.array))

    @property
    def notes(self) -> tuple[str, ...]:
        if self.is_placeholder or self.is_sparse:
            return ()
        devices = sorted(f"{device.platform}:{device.id}" for device in self.array.devices())
        return (f"JAX on {devices[0] if len(devices) == 1 else f'{len(devices)} devices'}",)

    def get_sparse_entries(self) -> tuple[Array, Any]:
        entries = self.array.to_bcoo() if hasattr(self.array, "to_bcoo") else self.array
        entries = entries.update_layout(n_batch=0, n_dense=0).sum_duplicates()
        return np.asarray(entries.indices).T, entries.data


def get_pytree_children(node: Any) -> list[tuple[str, Any]] | None:
    """Return the children of a node whose class is registered with JAX, or None."""
    if not (tree_util := getattr(sys.modules.get("jax"), "tree_util", None)):
        return None
    children, _ = tree_util.tree_flatten_with_path(node, is_leaf=lambda child: child is not node)
    if children and not children[0][0]:
        return None
    return [(_format_key(path[0]), child) for path, child in children]


def _format_key(key: Any) -> str:
    return str(next(getattr(key, name) for name in ("key", "name", "idx") if hasattr(key, name)))


def _is_placeholder_type(array_type: type) -> bool:
    is_tracer = is_library_subclass(array_type, "jax.core", "Tracer")
    return is_tracer or is_library_subclass(array_type, "jax", "ShapeDtypeStruct")


def _is_sparse_type(array_type: type) -> bool:
    return is_library_subclass(array_type, "jax.experimental.sparse", "BCOO", "BCSR")
