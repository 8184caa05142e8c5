"""The layout of a tensor of any rank as panels of rows and columns."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from ...arrays.axes import Axis
from ...arrays.spec import Array
from ...arrays.tensor import Tensor
from ...query.ranges import Highlight
from ...text_formatting import escape_unprintable, truncate_text
from ..colormap import ColorScale
from ..elements import COLUMN_FIELD, COLUMN_LABEL_FIELD, ROW_FIELD, ROW_LABEL_FIELD, Line, Span
from ..number_formatting import format_exact_number
from ..screen import DEFAULT_COLUMNS

MAX_LABEL_LENGTH = 24


@dataclass(frozen=True)
class TensorRenderOptions:
    """Options from a widget or another renderer, in addition to those of `Tensor.show`."""

    mode: Literal["auto", "numbers", "heat map", "line", "image"] = "auto"
    highlight: Highlight | None = None
    scale: ColorScale | None = None
    columns: int = DEFAULT_COLUMNS
    """The text width for values that are too many for a grid."""
    show_indices: bool = False
    """Whether the tooltip of each number includes its index."""
    changed: Array | None = None
    """A mask of the values that differ from those of another tensor."""
    is_pooled: bool = False
    """Whether each element already represents a block, which starts at the element's index."""


@dataclass(frozen=True)
class PanelLayout:
    """The axes that are drawn as rows and columns. The remaining axes index the panels."""

    tensor: Tensor
    rows: int | None
    columns: int | None
    channel: int | None = None
    """The color axis of an image."""
    is_pooled: bool = False
    """As in `TensorRenderOptions`."""

    @classmethod
    def from_tensor(
        cls, tensor: Tensor, *, channel: int | None = None, is_line: bool = False
    ) -> PanelLayout:
        """Return the layout set by `Tensor.show`, by default the last two axes longer than 1."""
        rows = None if is_line else tensor.display_options.rows
        columns = tensor.display_options.columns
        assigned_axes = (rows, columns, channel)
        free_axes = [
            axis
            for axis, length in enumerate(tensor.shape)
            if length > 1 and axis not in assigned_axes
        ]
        if columns is None and free_axes:
            columns = free_axes.pop()
        if rows is None and free_axes and not is_line:
            rows = free_axes.pop()
        return cls(tensor, rows, columns, channel)

    @cached_property
    def panel_axes(self) -> list[int]:
        drawn_axes = (self.rows, self.columns, self.channel)
        return [axis for axis in range(self.tensor.ndim) if axis not in drawn_axes]

    @cached_property
    def panels(self) -> Array:
        """The values with the axes (panel, row, column), followed by any channel axis."""
        return self.to_panels(self.tensor.resident_array)

    def to_panels(self, array: Array) -> Array:
        drawn_axes = [self.rows, self.columns, *([] if self.channel is None else [self.channel])]
        order = [*self.panel_axes, *(axis for axis in drawn_axes if axis is not None)]
        lengths = [1 if axis is None else array.shape[axis] for axis in drawn_axes]
        return array.transpose(order).reshape(-1, *lengths)

    def get_axis(self, axis: int | None) -> Axis:
        return Axis(range(1)) if axis is None else self.tensor.axes[axis]

    def to_tensor_index(self, panel: int, row: Any, column: Any) -> tuple[Any, ...]:
        """Return the tensor subscript of a cell of `panel`. `row` and `column` may be slices."""
        indices: dict[int | None, Any] = {self.rows: row, self.columns: column}
        for axis in reversed(self.panel_axes):
            panel, indices[axis] = divmod(int(panel), self.tensor.shape[axis])
        return tuple(indices.get(axis, slice(None)) for axis in range(self.tensor.ndim))

    def get_bounding_index(self, panels: Sequence[int]) -> tuple[Any, ...]:
        """Return the subscript of the smallest slice of the tensor that contains all `panels`."""
        full_slice = slice(None)
        indices = zip(
            *(self.to_tensor_index(panel, full_slice, full_slice) for panel in panels), strict=True
        )
        return tuple(
            axis_indices[0]
            if axis_indices.count(axis_indices[0]) == len(axis_indices)
            else slice(min(axis_indices), max(axis_indices) + 1)
            for axis_indices in indices
        )

    def format_panel_title(self, panel: int) -> str:
        position, axes = self.to_tensor_index(panel, slice(None), slice(None)), self.tensor.axes
        panel_indices = [
            (axes[index], position[index])
            for index in self.panel_axes
            if self.tensor.shape[index] > 1
        ]
        if any(axis.name or axis.labels for axis, _ in panel_indices):
            return ", ".join(
                format_axis_label(axis, index)
                if axis.labels
                else f"{axis.title} {axis.indices[index]}"
                for axis, index in panel_indices
            )
        title = format_index(self.tensor, position)
        # Images are narrow, and trailing full slices do not change what the subscript selects.
        return title if self.channel is None else re.sub(r"(, :)+\]", "]", title)

    def format_index_templates(self, panels: Array) -> list[str]:
        """Return `format_index` of a cell in each of `panels`, with `HoverData` placeholders."""
        lengths = [self.tensor.shape[axis] for axis in self.panel_axes]
        positions = dict(zip(self.panel_axes, np.unravel_index(panels, lengths or 1), strict=False))
        placeholders = {
            self.rows: (ROW_FIELD, ROW_LABEL_FIELD),
            self.columns: (COLUMN_FIELD, COLUMN_LABEL_FIELD),
        }
        indices, labels = [], []
        for number, axis in enumerate(self.tensor.axes):
            index, label = placeholders.get(number, (":", ""))
            axis_indices, axis_labels = [index] * len(panels), [label] * len(panels)
            if number in positions:
                axis_indices, axis_labels = _format_positions(axis, positions[number].tolist())
            if _is_original(axis):
                indices.append(axis_indices)
            if axis.labels and number != self.channel:
                labels.append(axis_labels)
        prefix = "the block at " if self.is_pooled else ""
        template = prefix + _join_index(["{}"] * len(indices), ["{}"] * len(labels))
        if not (columns := [*indices, *labels]):
            return [template] * len(panels)
        return list(map(template.format, *columns, strict=True))

    def render_axis_directions(self) -> list[Line]:
        arrows = {"↓": self.rows, "→": self.columns}
        return [
            [Span(f"{arrow} {truncate_text(self.get_axis(axis).title, 48)}")]
            for arrow, axis in arrows.items()
            if axis is not None
        ]


def format_axis_label(axis: Axis, position: int) -> str:
    return truncate_text(axis.get_label(position), MAX_LABEL_LENGTH)


def format_index(tensor: Tensor, position: Sequence[Any]) -> str:
    """Format `position` as the indices that it had before any slicing, followed by its labels."""
    pairs = list(zip(tensor.axes, position, strict=True))
    original_pairs = [(axis, index) for axis, index in pairs if _is_original(axis)]
    indices = (
        ":" if isinstance(index, slice) else str(axis.indices[index])
        for axis, index in original_pairs
    )
    labels = [
        format_axis_label(axis, index)
        for axis, index in pairs
        if axis.labels and not isinstance(index, slice)
    ]
    return _join_index(indices, labels)


def format_block_ranges(axis: Axis, step: int) -> tuple[list[str], list[str]]:
    """Return the first and last index of each block of `step` elements, and likewise the labels."""

    def format_blocks(items: Sequence[object]) -> list[str]:
        if step == 1:
            return list(map(str, items))
        last_items = [*items[step - 1 : -1 : step], items[-1]]
        texts = [f"{first}…{last}" for first, last in zip(items[::step], last_items, strict=True)]
        return [*texts[:-1], str(items[-1])] if len(items) % step == 1 else texts

    labels = axis.labels and format_blocks(axis.labels)
    limit = MAX_LABEL_LENGTH * min(step, 2)
    return format_blocks(axis.indices), [
        escape_unprintable(truncate_text(x, limit)) for x in labels
    ]


def _format_positions(axis: Axis, positions: list[int]) -> list[list[str]]:
    """Return the index of each of `positions`, and likewise the labels. Most are repeated."""
    distinct = list(set(positions))
    return [
        texts and list(map(dict(zip(distinct, texts, strict=True)).__getitem__, positions))
        for texts in format_block_ranges(axis.select_positions(distinct), 1)
    ]


def _is_original(axis: Axis) -> bool:
    # The two sides of a diff are on a labeled axis that the original tensors do not have.
    return axis.number is not None or not axis.labels


def _join_index(indices: Iterable[str], labels: Sequence[str]) -> str:
    return f"[{', '.join(indices)}]" + (f" ({', '.join(labels)})" if labels else "")


def format_element_value(tensor: Tensor, position: tuple[Any, ...]) -> str:
    """Format the index and the exact value, or channel values, at `position`."""
    values = np.ma.ravel(tensor.resident_array[position])
    texts = ("masked" if value is np.ma.masked else format_exact_number(value) for value in values)
    text = f"{format_index(tensor, position)} = {', '.join(texts)}"
    return text if tensor.stored is None else f"{text}, stored as {tensor.stored[position]}"
