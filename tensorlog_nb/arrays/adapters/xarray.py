"""xarray's DataArray."""

from typing import Any

from .base import ArrayAdapter, is_library_subclass


class XarrayAdapter(ArrayAdapter):
    @staticmethod
    def can_adapt(array_type: type) -> bool:
        return is_library_subclass(array_type, "xarray", "DataArray")

    @property
    def name(self) -> str | None:
        return None if self.array.name is None else str(self.array.name)

    @property
    def axis_indexes(self) -> dict[int, Any]:
        indexes = self.array.indexes
        return {axis: indexes[dim] for axis, dim in enumerate(self.array.dims) if dim in indexes}
