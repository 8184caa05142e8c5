"""The adapter interface, implemented for NumPy and for anything that `np.asarray` accepts."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..device_array import DeviceArray
from ..object_arrays import to_numeric_array
from ..quantization import Quantization
from ..spec import Array


def is_library_subclass(array_type: type, module_name: str, *class_names: str) -> bool:
    """Return whether `array_type` derives from a class of a module, without importing it."""
    module = sys.modules.get(module_name)
    return issubclass(array_type, tuple(getattr(module, name, ()) for name in class_names))


class ArrayAdapter:
    """Uniform access to one array. Each library's subclass overrides what that library has."""

    def __init__(self, array: Any) -> None:
        self.array = array

    @staticmethod
    def can_adapt(array_type: type) -> bool:
        """Return whether instances of `array_type` belong to this adapter's library."""
        return True

    @property
    def is_sparse(self) -> bool:
        return False

    @property
    def is_placeholder(self) -> bool:
        """Whether the array has a dtype and a shape but no values."""
        return False

    @property
    def is_on_accelerator(self) -> bool:
        """Whether `to_numpy` returns a copy, since the values are not in host memory."""
        return False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.array, "shape", ()))

    @property
    def dtype_name(self) -> str:
        return str(self.array.dtype)

    @property
    def name(self) -> str | None:
        return None

    @property
    def axis_names(self) -> Sequence[Any]:
        names = getattr(self.array, "dims", None)
        return names if isinstance(names, tuple) else ()

    @property
    def axis_indexes(self) -> dict[int, Any]:
        """The pandas index of each axis that has one."""
        return {}

    @property
    def notes(self) -> tuple[str, ...]:
        """Text about the array's device and autograd state."""
        return ()

    @property
    def gradient(self) -> Any:
        return None

    @property
    def storage_key(self) -> Hashable | None:
        return None

    @property
    def local_shard(self) -> Any:
        """The part of the array that this process can read without communication."""
        return self.array

    def to_numpy(self) -> tuple[Array, str]:
        """Return the values, and the name of their dtype if they were converted."""
        if isinstance(self.array, np.ma.MaskedArray):
            return self.array, ""
        values = np.asarray(self.array)
        if isinstance(self.array, np.ndarray) and values.dtype.kind == "O":
            numbers = to_numeric_array(values)
            return (values, "") if numbers is None else (numbers, "object")
        # Most NumPy functions reject the dtypes of ml_dtypes, such as bfloat16 and int4.
        if values.dtype.isbuiltin == 2 and np.can_cast(values.dtype, np.float32):
            return values.astype(np.float32), values.dtype.name
        return values.astype(values.dtype.newbyteorder("="), copy=False), ""

    def to_device_array(self) -> DeviceArray | None:
        """Return the values on their GPU, or None if they are to be processed on the host."""
        return None

    def get_quantized_values(self) -> tuple[Array, Quantization] | None:
        """Return the stored integers and their quantization, if the array has them."""
        return None

    def get_sparse_entries(self) -> tuple[Array, Any]:
        """Return the COO coordinates, one row per sparse axis, and the stored values."""
        raise NotImplementedError
