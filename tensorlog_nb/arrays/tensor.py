"""An immutable array with a name, named axes and a record of its source."""

from collections.abc import Callable, Iterator, Sequence
from copy import replace
from functools import partial
from typing import Any, Literal, NamedTuple, Self, cast

import numpy as np

from ..errors import OutOfRangeError, Problem, UnknownNameError, UsageError
from ..frontend import load_frontend
from ..runtime.threads import map_in_order
from .adapters import get_axis_names, make_adapter, to_numpy
from .array_protocols import ArrayProtocols, unwrap_tensors
from .axes import (
    Axes,
    format_subscript,
    make_default_axes,
    resolve_axis,
    set_axis_labels,
    slice_axes,
)
from .device_array import DeviceArray, copy_on_device
from .quantization import Quantization, dequantize_array, quantize_array
from .result import Displayable
from .slabs import TASK_ELEMENTS, iter_slabs
from .spec import Array, FeatureInfo
from .summary import Summary, is_real

type DisplayKind = Literal["numbers", "heatmap", "line", "image"]

# A debugger calls repr on every variable at every step. Reading this many takes about 0.2 s.
MAX_REPR_VALUES = 1 << 25
# A second copy of a larger array could exhaust the memory.
MAX_COPIED_BYTES = 1 << 30


class TensorOrigin(NamedTuple):
    """The files and problems of the log that a tensor was read from."""

    real_paths: Sequence[str] = ()
    """Saving the tensor must not overwrite these."""
    problems: Sequence[Problem] = ()


NO_ORIGIN = TensorOrigin()


class DisplayOptions(NamedTuple):
    """The arguments of `Tensor.show`. None lets the display choose."""

    kind: DisplayKind | None = None
    rows: int | None = None
    columns: int | None = None
    limits: tuple[Any, Any] | Literal["panel"] | None = None


class Tensor(Displayable, ArrayProtocols):
    """An array with a rich display. It supports NumPy's indexing, methods and functions.

    `tl.tensor(x)` and `log[name]` return one. It is immutable: `t += 1` creates a new tensor, and
    `np.array(t)` a writable copy. Axis names and labels are preserved by slicing, transposition,
    arithmetic and reductions, and an axis name is accepted wherever an axis number is.

    >>> t = tl.tensor([[1, 2, 3], [4, 5, 6]], dims=["row", "token"], labels={"token": "abc"})
    >>> t.sum("row")[1:].labels, t.sum("row").tolist()
    ({'token': ('b', 'c')}, [5, 7, 9])
    """

    original_type: str = ""
    """The dtype that the values were converted from, such as bfloat16."""
    quantization: Quantization | None = None
    stored: Array | None = None
    """The integers that the values were dequantized from."""
    grad: Tensor | None = None
    """The gradient that a PyTorch tensor had when it was wrapped."""
    notes: tuple[str, ...] = ()
    """Details from the source library, such as the device."""
    mask_hides_values: bool = False
    """False if the mask marks values that are missing from a log."""
    display_options = DisplayOptions()

    def __init__(
        self,
        array: Array,
        name: str | None = None,
        *,
        axes: Axes | None = None,
        origin: TensorOrigin = NO_ORIGIN,
        remark: str = "",
    ) -> None:
        self.resident_array = _make_read_only(array)
        self.name = name
        self.origin = origin
        self.remark = remark
        """Extra text for the display."""
        self._axes = axes

    @property
    def axes(self) -> Axes:
        """The name, labels and original indices of each axis."""
        return self._axes or make_default_axes(self.shape)

    @property
    def dims(self) -> tuple[str | None, ...]:
        """The name of each axis, or None for an unnamed axis."""
        return tuple(axis.name for axis in self.axes)

    @property
    def labels(self) -> dict[str | int, Sequence[str]]:
        """The labels of each labeled axis, keyed by its name or else its number."""
        axes = enumerate(self.axes)
        return {axis.name or number: axis.labels for number, axis in axes if axis.labels}

    def show(
        self,
        *,
        kind: DisplayKind | None = None,
        rows: str | int | None = None,
        columns: str | int | None = None,
        limits: Sequence[Any] | Literal["panel"] | None = None,
    ) -> Tensor:
        """Return the same tensor with other display options.

        `kind` is "numbers", "heatmap", "line" or "image". `rows` and `columns` are the vertical
        and horizontal axes, by name or number; each index of the other axes gets a panel.
        `limits` is the `(low, high)` of the color scale, or "panel" for a scale per panel.

        >>> "↓ axis 2" in str(tl.tensor(np.ones((2, 3, 4))).show(rows=2, columns=0))
        True
        """
        kinds = ["numbers", "heatmap", "line", "image"]
        if kind is not None and kind not in kinds:
            raise UnknownNameError.from_known_names("kind", str(kind), kinds)
        row_axis, column_axis = (
            None if key is None else resolve_axis(self.axes, key) for key in (rows, columns)
        )
        if row_axis is not None and row_axis == column_axis:
            raise UsageError(f"rows and columns must be different axes, got {rows!r} for both.")
        if kind == "image" and self.ndim < 2:
            raise UsageError(f'kind="image" requires at least 2 axes, got shape {self.shape}.')
        options = DisplayOptions(kind, row_axis, column_axis, _validate_limits(limits))
        return self._replace_attributes(display_options=options)

    def summary(self) -> Summary:
        """Return exact counts, range, mean and standard deviation. Masked values are only counted.

        >>> tl.tensor([1.0, 3.0, np.nan]).summary().mean
        2.0
        """
        return Summary.from_values(self.resident_array)

    def to_numpy(self) -> Array:
        """Return the values as a read-only NumPy array. Only a GPU tensor is copied.

        >>> tl.tensor([1, 2]).to_numpy()
        array([1, 2])
        """
        return self.array

    def dequantize(self, scale: Any = None, offset: Any = 0, axis: int | None = None) -> Tensor:
        """Return `(self - offset) * scale` as float32.

        With `axis`, `scale` and `offset` may have one value per index. Without `scale`, the
        quantization recorded in the tensor's log is used.

        >>> tl.tensor(np.uint8([0, 130])).dequantize(0.5, 128).tolist()
        [-64.0, 1.0]
        """
        quantization = self.quantization if scale is None else Quantization(scale, offset, axis)
        if quantization is None:
            raise UsageError("scale is required, since this tensor has no recorded quantization.")
        if scale is None and self.stored is not None:
            return self
        real = dequantize_array(self.array, *quantization)
        return self._replace_attributes(
            array=real, stored=self.array, quantization=quantization, original_type=""
        )

    def quantize(
        self, scale: Any, offset: Any = 0, dtype: Any = np.uint8, axis: int | None = None
    ) -> Tensor:
        """Return the integers of `dtype` whose dequantized values are nearest to these values.

        >>> tl.tensor([-64.0, 1.0]).quantize(0.5, 128).tolist()
        [0, 130]
        """
        return self._replace_attributes(
            array=quantize_array(self.array, scale, offset, dtype, axis),
            stored=None,
            quantization=Quantization(scale, offset, axis),
            original_type="",
        )

    def get_slice(self, key: tuple[Any, ...]) -> Tensor:
        """Return `self[key]`, as a tensor even if it is a single element.

        >>> tl.tensor([4, 5], "x").get_slice((1,)).name
        'x[1]'
        """
        full_key = key if any(index is Ellipsis for index in key) else (*key, ...)
        try:
            result = self._rearrange_values(
                lambda array: array[full_key], partial(slice_axes, key=key)
            )
        except (IndexError, TypeError, ValueError) as error:
            subscript = f"{self.name or 'tensor'}{format_subscript(key)}"
            raise OutOfRangeError(f"{subscript}: {error}. Its shape is {self.shape}.") from None
        result.name = self.name and self.name + format_subscript(key)
        return result

    def transpose(self, *order: Any) -> Tensor:
        """Return the tensor with its axes in `order`, by name or number, or else reversed.

        >>> tl.tensor(np.ones((2, 3)), dims=["a", "b"]).transpose("b", "a").shape
        (3, 2)
        """
        if len(order) == 1 and not isinstance(order[0], str | int | np.integer):
            order = () if order[0] is None else tuple(order[0])
        permutation = [resolve_axis(self.axes, key) for key in order] or range(self.ndim)[::-1]
        return self._rearrange_values(
            lambda array: array.transpose(permutation),
            lambda axes: tuple(axes[number] for number in permutation),
        )

    @property
    def T(self) -> Tensor:
        """The tensor with its axes reversed."""
        return self.transpose()

    def __getitem__(self, key: Any) -> Any:
        key = unwrap_tensors(key if isinstance(key, tuple) else (key,))
        result = self.get_slice(key)
        return result if result.ndim or any(index is ... for index in key) else result.array[()]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.array) if self.ndim < 2 else map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        if self.size > MAX_REPR_VALUES:
            return load_frontend().format_unread_summary(self, self.size)
        return str(self)

    def __str__(self) -> str:
        return Displayable.__repr__(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "resident_array" in state:
            self.resident_array = _make_read_only(self.resident_array)

    def _wrap_result(self, values: Array, axes: Axes | None) -> Tensor:
        return Tensor(values, axes=axes, origin=self.origin)

    def _rearrange_values(
        self, transform: Callable[[Array], Array], transform_axes: Callable[[Axes], Axes | None]
    ) -> Tensor:
        """Apply an indexing operation to the values, the stored integers and the gradient."""
        quantization, grad = self.quantization, self.grad
        return self._replace_attributes(
            array=transform(self.resident_array),
            _axes=transform_axes(self.axes),
            stored=None if self.stored is None else transform(self.stored),
            grad=None if grad is None else grad._rearrange_values(transform, transform_axes),
            quantization=quantization if quantization and quantization.axis is None else None,
            display_options=self.display_options._replace(rows=None, columns=None),
        )

    def _replace_attributes(self, **changes: Any) -> Self:
        if "array" in changes:
            changes["resident_array"] = changes.pop("array")
        result = object.__new__(type(self))
        result.__setstate__(vars(self) | changes)
        return result


def add_observation_axis(info: FeatureInfo | None, rank: int) -> FeatureInfo:
    """Return `info` for a feature whose observations are stacked along a new first axis."""
    info = info or FeatureInfo()
    names = info.axes if len(info.axes) == rank - 1 else (None,) * (rank - 1)
    return replace(info, axes=("observation", *names))


def make_feature_tensor(
    values: Array, name: str, info: FeatureInfo | None, origin: TensorOrigin
) -> Tensor:
    """Return a tensor of values from a log, with the axes, dtype and scale of `info`."""
    if info is None:
        return Tensor(values, name, origin=origin)
    tensor = Tensor(values, name, axes=make_default_axes(values.shape, info.axes), origin=origin)
    tensor.original_type = info.original_type
    if info.scale is not None and values.dtype.kind in "iu":
        tensor.quantization = Quantization(info.scale, info.offset)
    return tensor


def to_tensor(array: Any, name: str | None = None, *, copy: bool = False) -> Tensor:
    """Return a dense array as a `Tensor`. Without `copy`, it may share memory with `array`."""
    if isinstance(array, Tensor):
        return array._replace_attributes(name=name or array.name)
    adapter = make_adapter(array)
    notes = adapter.notes
    device_array = adapter.to_device_array()
    if copy and device_array is not None:
        device_array = next(iter(copy_on_device([device_array])), None)
    if device_array is not None:
        values, original_type = cast(Array, device_array), device_array.original_type
    else:
        values, original_type = to_numpy(adapter.local_shard)
        if copy and not (original_type or adapter.is_on_accelerator):
            if values.nbytes <= MAX_COPIED_BYTES:
                values = _copy_array(values)
            else:
                notes += ("too large to copy, so it may change with its source",)
    labels = {
        axis: index.astype(str) if index.dtype.kind == "M" else index
        for axis, index in adapter.axis_indexes.items()
        if not (index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index))))
    }
    axes = set_axis_labels(make_default_axes(values.shape, get_axis_names(array)), labels)
    result = Tensor(values, name or adapter.name, axes=axes)
    result.original_type, result.mask_hides_values, result.notes = original_type, True, notes
    if quantized_values := adapter.get_quantized_values():
        result.stored, result.quantization = quantized_values
    return result


def _copy_array(values: Array) -> Array:
    """Return a copy of `values` in which broadcast axes stay broadcast."""
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.MaskedArray(_copy_array(values.data), np.ma.getmaskarray(values).copy())
    if values.size and 0 in values.strides:
        distinct = tuple(slice(None) if stride else slice(1) for stride in values.strides)
        return np.broadcast_to(values[distinct].copy(), values.shape)
    if values.size <= TASK_ELEMENTS or not values.flags.c_contiguous:
        return values.copy("K")
    # Page faults dominate a large copy, and threads take them in parallel.
    result = np.empty_like(values)
    pairs = zip(iter_slabs(result, TASK_ELEMENTS), iter_slabs(values, TASK_ELEMENTS), strict=True)
    list(map_in_order(lambda pair: np.copyto(*pair), pairs))
    return result


def _validate_limits(limits: Any) -> Any:
    if limits is None or (isinstance(limits, str) and limits == "panel"):
        return limits
    bounds = np.asarray(limits, object)
    if bounds.shape == (2,):
        bounds = np.array(bounds.tolist())
        if is_real(bounds.dtype) and np.isfinite(bounds).all() and bounds[0] < bounds[1]:
            return tuple(bounds)
    raise UsageError(
        f'limits must be "panel" or finite (low, high) with low < high, got {limits!r}.'
    )


def _make_read_only(array: Array) -> Array:
    if not isinstance(array, DeviceArray) and array.flags.writeable:
        array = array.view()
        array.flags.writeable = False
    return array
