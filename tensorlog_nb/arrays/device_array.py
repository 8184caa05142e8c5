"""A PyTorch tensor on a GPU, which is reduced and downsampled there."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from .slabs import FLAT_SLAB_ELEMENTS
from .spec import Array

# The squares of these dtypes are exact in float64, and their sums cannot overflow it.
DEVICE_DTYPE_NAMES = frozenset({"float16", "bfloat16", "float32"})
# A slice or elementwise result of at most this size is returned as a NumPy array.
MAX_HOST_ELEMENTS = 1 << 16
# This bounds the size of temporary arrays.
DEVICE_SLAB_ELEMENTS = 1 << 26
# Snapshots must leave the program most of the free GPU memory.
MAX_FREE_MEMORY_FRACTION = 0.25

_ELEMENTWISE_METHODS = {"equal": "eq", "not_equal": "ne", "invert": "bitwise_not"}
_ELEMENTWISE_METHODS |= {name: name for name in ("isnan", "isinf", "isfinite")}
_REDUCTION_METHODS = {"minimum": "amin", "maximum": "amax", "logical_or": "any", "add": "sum"}


class DeviceArray(NDArrayOperatorsMixin):
    """The subset of `np.ndarray` that displays use. Any other operation copies it to the host."""

    def __init__(self, tensor: Any) -> None:
        self.tensor, self.device = tensor, tensor.device
        self.shape: tuple[int, ...] = tuple(tensor.shape)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        dtype_name = str(tensor.dtype).removeprefix("torch.")
        self.original_type = dtype_name if dtype_name == "bfloat16" else ""
        self.dtype = np.dtype("float32" if self.original_type else dtype_name)
        """The dtype of the values on the host."""
        self.itemsize, self.nbytes = self.dtype.itemsize, self.size * self.dtype.itemsize

    @cached_property
    def host_array(self) -> Array:
        """A read-only copy in host memory."""
        values = copy_to_host(self.tensor)
        values.flags.writeable = False
        return values

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        indices = key if isinstance(key, tuple) else (key,)
        if all(map(_is_view_index, indices)):
            result = _wrap_result(self.tensor[key])
            return result if result.ndim or any(i is Ellipsis for i in indices) else result[()]
        if isinstance(key, np.ndarray) and key.dtype.kind == "i":
            return _wrap_result(self.tensor[sys.modules["torch"].tensor(key)])
        return self.host_array[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'DeviceArray' object has no attribute {name!r}")
        return getattr(self.host_array, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.host_array,)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.host_array, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name, other_inputs = _ELEMENTWISE_METHODS.get(ufunc.__name__), inputs[1:]
        if name and method == "__call__" and not options and inputs[0] is self:
            if all(isinstance(other, DeviceArray) for other in other_inputs):
                return _wrap_result(
                    getattr(self.tensor, name)(*(other.tensor for other in other_inputs))
                )
            if self._can_represent(other_inputs[0]):
                return _wrap_result(getattr(self.tensor, name)(float(other_inputs[0])))
        arrays = (np.asarray(a) if isinstance(a, DeviceArray) else a for a in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def filled(self, fill_value: Any = None) -> DeviceArray:
        """Return `self`, which has no mask. `np.ma.filled` calls this."""
        return self

    def transpose(self, order: Sequence[int]) -> DeviceArray:
        return DeviceArray(self.tensor.permute(tuple(order)))

    def reshape(self, *shape: int) -> DeviceArray:
        return DeviceArray(self.tensor.reshape(*shape))

    def min(self, axis: int | tuple[int, ...]) -> Array:
        return copy_to_host(self.tensor.amin(axis))

    def max(self, axis: int | tuple[int, ...]) -> Array:
        return copy_to_host(self.tensor.amax(axis))

    def any(self, axis: int) -> Array:
        return copy_to_host(self.tensor.any(axis))

    def iter_host_slabs(self) -> Iterator[Array]:
        """Copy the values to the host one slab at a time, as `iter_flat_slabs` splits them."""
        return map(copy_to_host, self.tensor.reshape(-1).split(FLAT_SLAB_ELEMENTS))

    def reduce_statistics(self, origin: float = 0) -> Array:
        """Return the statistics of `self - origin` as one row, indexed by `Column`."""
        from .reduction import create_rows
        from .reduction_kernel import reduce_into

        rows = create_rows(1, self.device)
        with sys.modules["torch"].cuda.device_of(rows):
            for part in self._split_flat() if origin else [self.tensor.contiguous()]:
                reduce_into(part.double() - origin if origin else part, rows, 0, is_exact=True)
        return copy_to_host(rows[0])

    def take_every(self, stride: int) -> Array:
        """Return every `stride`-th value in row-major order."""
        indices = sys.modules["torch"].arange(0, self.size, stride, device=self.device)
        return copy_to_host(self.tensor.take(indices))

    def find_first_non_finite(self) -> int:
        """Return the flat index of the first NaN or infinity, or `size` if there is none."""
        for number, part in enumerate(self._split_flat()):
            is_finite, index = part.isfinite().min(0)
            if not is_finite:
                return number * DEVICE_SLAB_ELEMENTS + int(index)
        return self.size

    def pool(self, steps: Sequence[int], reduction: np.ufunc, dtype: Any = None) -> Array:
        """Reduce each block of `steps` to one value. The last block of an axis may be shorter."""
        torch, tensor = sys.modules["torch"], self.tensor
        reduce: Callable[..., Any] = getattr(torch, _REDUCTION_METHODS[reduction.__name__])
        if reduction is np.add:
            # For any other pair of dtypes, PyTorch would first make a widened copy.
            tensor = tensor.half() if tensor.dtype == torch.bool else tensor
            reduce = partial(reduce, dtype=torch.float32)
        for axis, step in enumerate(steps):
            if step > 1:
                count, remainder = divmod(tensor.shape[axis], step)
                blocks, last = tensor.split([count * step, remainder], axis)
                parts = [reduce(blocks.unflatten(axis, (count, step)), axis + 1)]
                parts += [reduce(last, axis, keepdim=True)] if remainder else []
                tensor = torch.cat(parts, axis)
        return np.asarray(copy_to_host(tensor), dtype)

    def pool_finite(self, step: int) -> tuple[Array, Array, Array]:
        """Return the minimum, maximum and mean of the finite values in each block of a vector."""

        def pool_with(fill_value: float, reduction: np.ufunc) -> Array:
            finite = self.tensor.nan_to_num(fill_value, fill_value, fill_value)
            return DeviceArray(finite).pool([step], reduction, np.float64)

        counts = DeviceArray(self.tensor.isfinite()).pool([step], np.add)
        lows = np.where(counts, pool_with(math.inf, np.minimum), np.nan)
        highs = np.where(counts, pool_with(-math.inf, np.maximum), np.nan)
        # The sums are float32, so they can round or overflow to outside the block's range.
        means = np.nan_to_num(pool_with(0, np.add)) / np.maximum(counts, 1)
        return lows, highs, np.clip(means, lows, highs)

    def _split_flat(self) -> Sequence[Any]:
        return tuple(self.tensor.reshape(-1).split(DEVICE_SLAB_ELEMENTS))

    def _can_represent(self, value: Any) -> bool:
        """Return whether `value` is a scalar that PyTorch would not round before comparing."""
        if not isinstance(value, int | float | np.number):
            return False
        rounded_value = sys.modules["torch"].tensor(float(value), dtype=self.tensor.dtype)
        return bool(rounded_value.item() == float(value))


def copy_on_device(arrays: Sequence[DeviceArray]) -> list[DeviceArray]:
    """Return contiguous copies of all `arrays`, or [] if they would take too much GPU memory."""
    tensors = [array.tensor for array in arrays]
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        cuda = sys.modules["torch"].cuda
        cached_bytes = cuda.memory_reserved(device) - cuda.memory_allocated(device)
        max_bytes = MAX_FREE_MEMORY_FRACTION * (cuda.mem_get_info(device)[0] + cached_bytes)
        if sum(tensor.nbytes for tensor in tensors if tensor.device == device) > max_bytes:
            return []
    return [DeviceArray(tensor.new_empty(tensor.shape).copy_(tensor)) for tensor in tensors]


def copy_to_host(tensor: Any) -> Array:
    """Return a PyTorch tensor as a NumPy array, with bfloat16 widened to float32."""
    on_host = tensor.cpu()
    is_bfloat16 = on_host.dtype == sys.modules["torch"].bfloat16
    values: Array = (on_host.float() if is_bfloat16 else on_host).numpy()
    return values


def _wrap_result(tensor: Any) -> Any:
    return DeviceArray(tensor) if tensor.numel() > MAX_HOST_ELEMENTS else copy_to_host(tensor)


def _is_view_index(index: Any) -> bool:
    """Return whether PyTorch applies `index` as NumPy does."""
    if isinstance(index, slice):
        return index.step is None or index.step > 0
    is_integer = isinstance(index, int | np.integer) and not isinstance(index, bool)
    return is_integer or index is None or index is Ellipsis
