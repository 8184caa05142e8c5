"""Tensors that have no dense array: sparse tensors, and placeholders without values."""

import math
from typing import Any

import numpy as np

from ..errors import OutOfRangeError, UsageError
from .adapters import ArrayAdapter, to_numpy
from .axes import format_subscript, make_default_axes, slice_axes
from .extent import Extent
from .summary import Summary
from .tensor import NO_ORIGIN, Tensor


class _NonDenseTensor(Tensor):
    def __init__(self, adapter: ArrayAdapter, name: str | None) -> None:
        self.name, self.origin, self.remark = name, NO_ORIGIN, ""
        self._axes = make_default_axes(adapter.shape)
        self.notes = adapter.notes

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis.indices) for axis in self._axes or ())

    def __getattr__(self, name: str) -> Any:
        if name == "resident_array":
            raise self._make_dense_access_error()
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return str(self)

    def _make_dense_access_error(self) -> UsageError:
        raise NotImplementedError


class PlaceholderTensor(_NonDenseTensor):
    """A tensor with a dtype and a shape but no values, such as a meta tensor or a JAX tracer."""

    def __init__(self, adapter: ArrayAdapter, name: str | None) -> None:
        super().__init__(adapter, name)
        self.original_type = adapter.dtype_name

    @property
    def dtype(self) -> Any:
        return self.original_type

    def _make_dense_access_error(self) -> UsageError:
        return UsageError(f"{self.name or 'This tensor'} has shape {self.shape}, but no values.")


class SparseTensor(_NonDenseTensor):
    """A tensor in COO form, which is summarized, displayed and sliced without densifying it.

    `values` are the stored values, and `coordinates` has one row of their indices per axis.
    """

    def __init__(self, adapter: ArrayAdapter, name: str | None) -> None:
        super().__init__(adapter, name)
        coordinates, stored_values = adapter.get_sparse_entries()
        values, self.original_type = to_numpy(stored_values)
        if values.ndim > 1:
            # Each entry is a dense block, as in an embedding's gradient. List its elements.
            inner = np.indices(values.shape[1:]).reshape(values.ndim - 1, -1)
            outer = np.repeat(coordinates, inner.shape[1], axis=1)
            coordinates = np.concatenate([outer, np.tile(inner, len(values))])
        self.coordinates, self.values = coordinates.astype(np.int64), values.flatten()

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    def summary(self) -> Summary:
        """Return the statistics of all values, including the implicit zeros."""
        zero, count = self.dtype.type(0), self.size - len(self.values)
        zeros = Summary(Extent(count, min=zero, max=zero), zero=count) if count else Summary()
        return Summary.from_values(self.values) + zeros

    def to_dense(self) -> Tensor:
        """Return a dense tensor with the same values and axes."""
        array = np.zeros(self.size, self.dtype)
        strides = [math.prod(self.shape[axis + 1 :]) for axis in range(self.ndim)]
        array[np.array(strides, np.int64) @ self.coordinates] = self.values
        dense = Tensor(array.reshape(self.shape), self.name, axes=self.axes)
        return dense._replace_attributes(
            original_type=self.original_type, display_options=self.display_options
        )

    def get_slice(self, key: tuple[Any, ...]) -> Tensor:
        """Return the sparse tensor that the integers and slices in `key` select."""
        split = next((n for n, index in enumerate(key) if index is Ellipsis), len(key))
        trailing_indices = key[split + 1 :]
        full_key = (
            *key[:split],
            *[slice(None)] * (self.ndim - split - len(trailing_indices)),
            *trailing_indices,
        )
        is_selected, rows = np.ones(len(self.values), bool), []
        try:
            for index, length, indices in zip(full_key, self.shape, self.coordinates, strict=True):
                if isinstance(selection := range(length)[index], range):
                    rows.append((indices - selection.start) // selection.step)
                    is_selected &= (indices - selection.start) % selection.step == 0
                    is_selected &= (rows[-1] >= 0) & (rows[-1] < len(selection))
                else:
                    is_selected &= indices == selection
        except IndexError, TypeError, ValueError:
            raise OutOfRangeError(
                f"{format_subscript(key)} is invalid for a sparse tensor of shape {self.shape}.",
                "Only integers and slices are supported.",
            ) from None
        coordinates = np.array(rows, np.int64).reshape(len(rows), len(is_selected))
        result = self._replace_attributes(
            coordinates=coordinates[:, is_selected],
            values=self.values[is_selected],
            name=self.name and self.name + format_subscript(key),
            _axes=slice_axes(self.axes, full_key),
            grad=None,
        )
        return result if result.ndim else result.to_dense()

    def transpose(self, *order: Any) -> Tensor:
        """Return the tensor with its axes in `order`, by name or number, or else reversed."""
        probe = Tensor(np.empty(range(self.ndim), bool), axes=self.axes).transpose(*order)
        return self._replace_attributes(
            coordinates=self.coordinates[list(probe.shape)], _axes=probe.axes, grad=None
        )

    def _make_dense_access_error(self) -> UsageError:
        return UsageError(
            "This operation requires a dense tensor.", "Take a slice, and call to_dense() on it."
        )
