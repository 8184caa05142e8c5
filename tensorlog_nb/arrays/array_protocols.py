"""The protocols that let NumPy, PyTorch, JAX and Python accept a `Tensor` as an array."""

import math
import operator
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from .axes import Axes, broadcast_axes, reduce_axes, resolve_axis
from .device_array import DeviceArray
from .spec import Array

_REDUCTION_NAMES = ["sum", "prod", "mean", "std", "var", "min", "max", "argmin", "argmax", "median"]
# The position of `axis` among the arguments that follow the array.
_AXIS_ARGUMENT_POSITIONS = {
    **dict.fromkeys([*_REDUCTION_NAMES, *(f"nan{name}" for name in _REDUCTION_NAMES)], 0),
    **dict.fromkeys(["any", "all", "amin", "amax", "ptp", "count_nonzero", "average"], 0),
    **dict.fromkeys(["cumsum", "cumprod", "squeeze"], 0),
    **dict.fromkeys(["norm", "quantile", "percentile"], 1),
}
_ELEMENTWISE_NAMES = {"round", "clip", "conj", "nan_to_num"}


class ArrayProtocols(NDArrayOperatorsMixin):
    """A mixin for `Tensor`. NumPy's functions return tensors wherever the axes are known."""

    resident_array: Array
    """The values where they reside. For a GPU tensor, this is a `DeviceArray`."""

    if TYPE_CHECKING:

        @property
        def axes(self) -> Axes: ...
        def transpose(self, *order: Any) -> Any: ...
        def _wrap_result(self, values: Array, axes: Axes | None) -> Any: ...

    @property
    def array(self) -> Array:
        """The values in host memory."""
        values: Array | DeviceArray = self.resident_array
        return values.host_array if isinstance(values, DeviceArray) else values

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self.resident_array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype of the values."""
        return self.resident_array.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    def swapaxes(self, axis1: str | int, axis2: str | int) -> Any:
        """Return the tensor with two axes, given by name or number, interchanged.

        >>> tl.tensor(np.ones((2, 3, 4)), dims="a b c").swapaxes("a", "c").dims
        ('c', 'b', 'a')
        """
        first, second = (resolve_axis(self.axes, key) for key in (axis1, axis2))
        swapped_axes = {first: second, second: first}
        return self.transpose([swapped_axes.get(number, number) for number in range(self.ndim)])

    def __getattr__(self, name: str) -> Any:
        # numpy.ma reads _mask and _data.
        is_private = name.startswith("_") and name not in ("_mask", "_data")
        if is_private or name.endswith("array") or not hasattr(self.resident_array, name):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        attribute = getattr(self.array, name)
        if name in _AXIS_ARGUMENT_POSITIONS or name in _ELEMENTWISE_NAMES:
            return partial(self._call_with_named_axes, name, attribute)
        return attribute

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(name for name in dir(np.ndarray) if name[0] != "_")]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.array, dtype) if copy else np.asarray(self.array, dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "at" and isinstance(inputs[0], ArrayProtocols):
            raise ValueError("assignment destination is read-only")
        if method == "reduce" and inputs[0] is self:
            reduce = partial(ufunc.reduce, self.array)
            return self._call_with_named_axes("sum", reduce, **{"axis": 0, **options})
        result = getattr(ufunc, method)(*unwrap_tensors(inputs), **unwrap_tensors(options))
        if not isinstance(result, np.ndarray) or not result.ndim or "out" in options:
            return result
        if method != "__call__" or ufunc.signature:
            return self._wrap_result(result, None)
        operands = [operand.axes for operand in inputs if isinstance(operand, ArrayProtocols)]
        return self._wrap_result(result, broadcast_axes(operands, result.shape))

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any
    ) -> Any:
        name = function.__name__
        if args and args[0] is self:
            if name in _AXIS_ARGUMENT_POSITIONS or name in _ELEMENTWISE_NAMES:
                bound = partial(function, self.array)
                return self._call_with_named_axes(name, bound, *args[1:], **kwargs)
            if name in ("transpose", "swapaxes", "moveaxis"):
                # On an empty array of shape (0, 1, 2, ...), the result's shape is the permutation.
                probe = np.empty(range(self.ndim), bool) if self.ndim else self.array
                return self.transpose(function(probe, *args[1:], **kwargs).shape)
        return function(*unwrap_tensors(args), **unwrap_tensors(kwargs))

    # Other libraries may write to their arguments, so they receive a copy.
    def __dlpack__(self, **options: Any) -> Any:
        return self._copy_unmasked().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def to_torch(tensor: ArrayProtocols) -> Any:
            return sys.modules["torch"].from_numpy(tensor._copy_unmasked())

        return function(*unwrap_tensors(args, to_torch), **unwrap_tensors(kwargs or {}, to_torch))

    def __len__(self) -> int:
        return len(self.resident_array)

    def __contains__(self, value: Any) -> bool:
        return value in self.array

    def __bool__(self) -> bool:
        return bool(self.array)

    # LLVM's scalars have shape (1,), which NumPy does not convert to Python numbers.
    def __int__(self) -> int:
        return int(self._get_scalar())

    def __float__(self) -> float:
        return float(self._get_scalar())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._get_scalar().item(), digits)

    def __index__(self) -> int:
        return operator.index(self._get_scalar())

    def __format__(self, format_spec: str) -> str:
        return format(self._get_scalar(), format_spec) if format_spec else str(self)

    def _call_with_named_axes(
        self, name: str, function: Callable[..., Any], /, *args: Any, **options: Any
    ) -> Any:
        """Call `function` with axis names resolved, and return a tensor with the remaining axes."""
        arguments, options = list(unwrap_tensors(args)), unwrap_tensors(options)
        reduced_axes: list[int] = []
        position = _AXIS_ARGUMENT_POSITIONS.get(name, len(args))
        container, key = (arguments, position) if position < len(args) else (options, "axis")
        if (axis := args[position] if position < len(args) else options.get("axis")) is not None:
            is_sequence = isinstance(axis, tuple | list)
            reduced_axes = [
                resolve_axis(self.axes, axis_key) for axis_key in (axis if is_sequence else [axis])
            ]
            container[key] = tuple(reduced_axes) if is_sequence else reduced_axes[0]  # type: ignore[index]
        elif name == "squeeze":
            reduced_axes = [number for number, length in enumerate(self.shape) if length == 1]
        result = function(*arguments, **options)
        if not isinstance(result, np.ndarray) or not result.ndim or options.get("out") is not None:
            return result
        axes = self.axes
        if name not in _ELEMENTWISE_NAMES and not name.startswith("cum"):
            axes = reduce_axes(axes, reduced_axes, bool(options.get("keepdims")))
        has_same_shape = tuple(len(axis.indices) for axis in axes) == result.shape
        return self._wrap_result(result, axes if has_same_shape else None)

    def _copy_unmasked(self) -> Array:
        if np.ma.is_masked(self.array):
            raise ValueError("This tensor has masked values. Replace them, as in t.filled(0).")
        return np.array(self.array, order="C")

    def _get_scalar(self) -> Any:
        if self.size != 1:
            raise TypeError(f"a tensor of shape {self.shape} cannot be converted to a scalar")
        return self.array.flat[0]

    def _reject_in_place(self, other: Any) -> Any:
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = _reject_in_place
    __ipow__ = __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = _reject_in_place


def unwrap_tensors(value: Any, convert: Callable[[Any], Any] = operator.attrgetter("array")) -> Any:
    """Return `value` with `convert` applied to each tensor in its dicts, lists and tuples."""
    if isinstance(value, ArrayProtocols):
        return convert(value)
    if isinstance(value, dict):
        return {key: unwrap_tensors(item, convert) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [unwrap_tensors(item, convert) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value
