"""One adapter per array library. No library is imported: its arrays imply that it is loaded."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

from ...errors import UsageError
from ..spec import Array
from .base import ArrayAdapter
from .jax import JaxAdapter
from .pandas import PandasAdapter
from .scipy import ScipySparseAdapter
from .torch import TorchAdapter
from .xarray import XarrayAdapter

__all__ = ["ArrayAdapter", "get_axis_names", "get_storage_key", "make_adapter", "to_numpy"]

_ADAPTERS = TorchAdapter, JaxAdapter, PandasAdapter, XarrayAdapter, ScipySparseAdapter


def make_adapter(array: Any) -> ArrayAdapter:
    """Return the adapter of the library that `array` belongs to, or the one for NumPy."""
    array_type: type = type(array)
    return _find_adapter_class(array_type)(array)


def to_numpy(array: Any) -> tuple[Array, str]:
    """Return the values of a dense array, and the name of its dtype if they were converted."""
    if hasattr(type(array), "original_type"):
        return array.array, array.original_type
    adapter = make_adapter(array)
    if adapter.is_sparse:
        raise UsageError("Expected a dense tensor, got a sparse one.", "Call to_dense() on it.")
    try:
        return adapter.to_numpy()
    except UsageError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(f"Cannot convert {type(array).__name__} to an array: {reason}") from None


def get_axis_names(array: Any) -> tuple[str | None, ...]:
    """Return the name of each axis, or () if no axis has one."""
    names = tuple(None if name is None else str(name) for name in make_adapter(array).axis_names)
    return names if any(names) else ()


def get_storage_key(array: Any) -> Hashable | None:
    """Return a key that is equal for tied weights, or None if the library does not tie them."""
    return make_adapter(array).storage_key


@lru_cache(maxsize=256)
def _find_adapter_class(array_type: type) -> type[ArrayAdapter]:
    return next((adapter for adapter in _ADAPTERS if adapter.can_adapt(array_type)), ArrayAdapter)
