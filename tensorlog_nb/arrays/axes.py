"""The names, labels and original indices of a tensor's axes, and how operations change them."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import UnknownNameError, UsageError
from ..text_formatting import format_count


class Axis(NamedTuple):
    indices: Sequence[int]
    """The index that each element had before slicing."""
    name: str | None = None
    labels: Sequence[str] = ()
    number: int | None = None
    """The axis number before slicing and transposition."""

    @property
    def title(self) -> str:
        return self.name or ("new axis" if self.number is None else f"axis {self.number}")

    def get_label(self, position: int) -> str:
        return self.labels[position] if self.labels else str(self.indices[position])

    def select_positions(self, positions: slice | Sequence[int]) -> Axis:
        def select_items(items: Sequence[Any]) -> Sequence[Any]:
            if isinstance(positions, slice):
                return items[positions]
            return items and tuple(items[position] for position in positions)

        return self._replace(indices=select_items(self.indices), labels=select_items(self.labels))


type Axes = tuple[Axis, ...]


def make_default_axes(shape: Sequence[int], names: Sequence[str | None] = ()) -> Axes:
    """Return unlabeled axes. `names` is ignored unless it has one item per axis."""
    names = names if len(names) == len(shape) else [None] * len(shape)
    lengths = enumerate(shape)
    return tuple(Axis(range(length), names[number], (), number) for number, length in lengths)


def set_axis_names(axes: Axes, dims: str | Iterable[str | None]) -> Axes:
    items = dims.replace(",", " ").split() if isinstance(dims, str) else dims
    names = [None if name is None else str(name) for name in items]
    if len(names) != len(axes):
        shape = tuple(len(axis.indices) for axis in axes)
        raise UsageError(f"dims has {format_count(len(names), 'name')}, but the shape is {shape}.")
    non_empty_names = [name for name in names if name]
    if len(set(non_empty_names)) < len(non_empty_names):
        raise UsageError(f"dims must not repeat a name, got {names}.")
    return tuple(axis._replace(name=name) for axis, name in zip(axes, names, strict=True))


def set_axis_labels(axes: Axes, labels: Mapping[Any, Iterable[Any]]) -> Axes:
    if not isinstance(labels, Mapping):
        raise UsageError(
            "labels must map an axis name or number to its labels, as in {0: tokens}, "
            f"got {type(labels).__name__}."
        )
    result = list(axes)
    for key, items in labels.items():
        axis = axes[number := resolve_axis(axes, key)]
        texts = tuple(map(str, items.tolist() if hasattr(items, "tolist") else items))
        if len(texts) != len(axis.indices):
            raise UsageError(
                f"labels has {format_count(len(texts), 'label')} for {axis.title}, "
                f"whose length is {len(axis.indices):,}."
            )
        result[number] = axis._replace(labels=texts)
    return tuple(result)


def resolve_axis(axes: Axes, key: Any) -> int:
    """Return the non-negative number of the axis with the name or NumPy number `key`."""
    if isinstance(key, str):
        names = [axis.name for axis in axes]
        if key not in names:
            raise UnknownNameError.from_known_names("axis", key, [name for name in names if name])
        return names.index(key)
    if not isinstance(key, int | np.integer) or not -len(axes) <= key < len(axes):
        raise UsageError(f"A tensor of rank {len(axes)} has no axis {key!r}.")
    return operator.index(key) % len(axes)


def slice_axes(axes: Axes, key: tuple[Any, ...]) -> Axes | None:
    """Return the axes after indexing by `key`, or None if `key` merges several axes."""
    arrays = [position for position, index in enumerate(key) if not _is_basic_index(index)]
    if len(arrays) > 1 or any(np.ndim(key[position]) != 1 for position in arrays):
        return None
    remaining_axes, result = list(axes), []
    ellipsis_length = len(axes) - sum(index is not None and index is not Ellipsis for index in key)
    # NumPy moves an index array's axis to the front if a slice separates it from an integer.
    advanced_positions = [n for n, index in enumerate(key) if n in arrays or _is_integer(index)]
    is_separated = bool(advanced_positions) and advanced_positions[-1] - advanced_positions[
        0
    ] >= len(advanced_positions)
    for index in key:
        if index is None:
            result.append(Axis(range(1)))
        elif index is Ellipsis:
            result += remaining_axes[:ellipsis_length]
            del remaining_axes[:ellipsis_length]
        elif isinstance(index, slice):
            result.append(remaining_axes.pop(0).select_positions(index))
        elif _is_integer(index):
            del remaining_axes[0]
        else:
            axis = remaining_axes.pop(0)
            positions = np.arange(len(axis.indices))[index].tolist()
            result.insert(0 if is_separated else len(result), axis.select_positions(positions))
    return (*result, *remaining_axes)


def reduce_axes(axes: Axes, reduced_axes: Sequence[int], keepdims: bool) -> Axes:
    """Return the axes after a reduction along the axis numbers `reduced_axes`."""
    if keepdims:
        return tuple(
            axis._replace(indices=range(1), labels=()) if number in reduced_axes else axis
            for number, axis in enumerate(axes)
        )
    return tuple(axis for number, axis in enumerate(axes) if number not in reduced_axes)


def broadcast_axes(operands: Sequence[Axes], shape: tuple[int, ...]) -> Axes:
    """Return the axes of an elementwise result, without attributes on which `operands` differ."""
    result = []
    for position, default in enumerate(make_default_axes(shape), -len(shape)):
        aligned_axes = [axes[position] for axes in operands if -position <= len(axes)]
        aligned_axes = [axis for axis in aligned_axes if len(axis.indices) == len(default.indices)]
        numbers = [axes[position].number for axes in operands if len(axes) == len(shape)]
        result.append(
            Axis(
                _get_common_value([axis.indices for axis in aligned_axes], default.indices),
                _get_common_value([axis.name for axis in aligned_axes if axis.name], None),
                _get_common_value([axis.labels for axis in aligned_axes if axis.labels], ()),
                _get_common_value(numbers, default.number),
            )
        )
    return tuple(result)


def format_subscript(key: tuple[Any, ...]) -> str:
    """Return `key` in Python syntax, with `…` for an index array."""
    return f"[{', '.join(map(_format_index, key)) or '()'}]"


def _get_common_value(values: list[Any], default: Any) -> Any:
    return values[0] if values and values.count(values[0]) == len(values) else default


def _is_integer(index: Any) -> bool:
    return isinstance(index, int | np.integer) and not isinstance(index, bool)


def _is_basic_index(index: Any) -> bool:
    return _is_integer(index) or isinstance(index, slice) or index is None or index is Ellipsis


def _format_index(index: Any) -> str:
    if isinstance(index, slice):
        bounds = index.start, index.stop, index.step
        return ":".join("" if bound is None else str(bound) for bound in bounds).removesuffix(":")
    if index is Ellipsis:
        return "..."
    return str(index) if _is_basic_index(index) else "…"
