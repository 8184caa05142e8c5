"""Arrangement of a tensor's panels side by side, and selection of those that fit.

Panels are never merged. If not all of them fit, those with a NaN, an infinity or an extreme value
have priority, and a note lists the omitted ones.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...arrays.axes import Axis
from ...arrays.extent import Extent
from ...arrays.spec import Array
from ...text_formatting import format_list
from ..elements import (
    COLUMN_FIELD,
    COLUMN_LABEL_FIELD,
    ROW_FIELD,
    ROW_LABEL_FIELD,
    Curve,
    Element,
    Facets,
    HeatMap,
    HoverData,
    Line,
    render_note,
)
from .layout import PanelLayout, format_axis_label, format_block_ranges

MAX_FACETS = 16
MAX_LABELED_ROWS = 128


class PanelCells(NamedTuple):
    """The cells of the visible panels. Each array has the axes (panel, row, column)."""

    shades: Array
    probe: Callable[[int, int, int], str]
    values: Array | None
    rings: Array | None = None
    priority_mask: Array | None = None
    rgba_pixels: Array | None = None
    curves: Sequence[Curve] = ()
    captions: Sequence[str] = ()


@dataclass(frozen=True)
class PanelArrangement:
    """Panels side by side, each with its own title and rulers."""

    layout: PanelLayout
    steps: Sequence[int]
    """The number of panels, rows and columns in one cell. The first is always 1."""
    visible_panels: Array
    """The numbers of the panels that are drawn, in ascending order."""

    def take_visible_cells(self, panels: Array) -> Array:
        return panels if len(self.visible_panels) == len(panels) else panels[self.visible_panels]

    def get_block_slices(self, row: int, column: int) -> tuple[slice, slice]:
        """Return the rows and columns of a panel that the cell at (`row`, `column`) covers."""
        return self._get_covered_slices(range(row, row + 1), range(column, column + 1))

    def find_tensor_index(self, slot: int, row: int, column: int, mask: Array) -> tuple[Any, ...]:
        """Return the subscript of the first True of `mask`, in a cell of visible panel `slot`."""
        rows, columns = self.get_block_slices(row, column)
        row, column = divmod(int(np.ma.filled(mask, False).argmax()), mask.shape[1])
        panel = self.visible_panels[slot]
        return self.layout.to_tensor_index(panel, rows.start + row, columns.start + column)

    def render_picture(self, cells: PanelCells) -> Element:
        heat_maps = [self._render_panel(cells, slot) for slot in range(len(self.visible_panels))]
        if len(heat_maps) == 1:
            return heat_maps[0]
        titles = list(map(self.layout.format_panel_title, self.visible_panels.tolist()))
        if cells.captions:
            titles = list(map(": ".join, zip(titles, cells.captions, strict=True)))
        return Facets(list(zip(titles, heat_maps, strict=True)))

    def render_axis_directions(self) -> list[Line]:
        return self.layout.render_axis_directions()

    def render_omitted_note(self) -> list[Element]:
        panel_count = len(self.layout.panels)
        if not (omitted_count := panel_count - len(self.visible_panels)):
            return []
        has_non_finite = _compute_panel_ranges(self.layout)[2]
        non_finite_count = np.delete(has_non_finite, self.visible_panels).sum()
        subset = f"{non_finite_count:,}" if non_finite_count else "none"
        ranges = format_list(self._format_omitted_ranges(), limit=4)
        return [
            render_note(
                f"{omitted_count:,} of {panel_count:,} panels are omitted, {subset} with NaN or "
                f"inf: {ranges}. Slice the tensor to see them."
            )
        ]

    def _format_omitted_ranges(self) -> list[str]:
        panel_count = len(self.layout.panels)
        return format_gaps(self.visible_panels, panel_count, self.layout.format_panel_title)

    def _get_covered_slices(self, rows: range, columns: range) -> tuple[slice, slice]:
        row_slice, column_slice = (
            slice(min(cells.start * step, length - 1), min(cells.stop * step, length))
            for cells, step, length in zip(
                (rows, columns), self.steps[1:], self.layout.panels.shape[1:3], strict=True
            )
        )
        return row_slice, column_slice

    def _build_hover_data(self, panel_grid: Array, values: Array | None) -> HoverData:
        """Build the hover data. `panel_grid` contains each tile's panel index, or -1."""
        layout, (_, row_step, column_step) = self.layout, self.steps
        templates = np.full(panel_grid.shape, "", object)
        templates[panel_grid >= 0] = layout.format_index_templates(panel_grid[panel_grid >= 0])
        row_ranges = format_block_ranges(layout.get_axis(layout.rows), row_step)
        column_ranges = format_block_ranges(layout.get_axis(layout.columns), column_step)
        return HoverData(
            templates.tolist(),
            dict(zip((ROW_FIELD, ROW_LABEL_FIELD), row_ranges, strict=True)),
            dict(zip((COLUMN_FIELD, COLUMN_LABEL_FIELD), column_ranges, strict=True)),
            values,
            is_pooled=layout.is_pooled or max(self.steps) > 1,
        )

    def _render_panel(self, cells: PanelCells, slot: int) -> HeatMap:
        def select(array: Array | None) -> Array | None:
            return None if array is None else array[slot]

        layout, (_, row_step, column_step) = self.layout, self.steps
        panel = self.visible_panels[slot]
        rows, row_labels = _build_ruler(layout.get_axis(layout.rows), row_step)
        columns, column_labels = _build_ruler(layout.get_axis(layout.columns), column_step)
        return HeatMap(
            cells.shades[slot],
            [""] if layout.rows is None else rows,
            columns,
            partial(cells.probe, slot),
            partial(self._build_hover_data, np.array([[panel]]), select(cells.values)),
            panel_count=len(self.visible_panels),
            region=lambda *spans: layout.to_tensor_index(panel, *self._get_covered_slices(*spans)),
            name=layout.tensor.name or "",
            row_labels=row_labels if row_step == 1 and len(rows) <= MAX_LABELED_ROWS else (),
            column_labels=column_labels,
            rings=select(cells.rings),
            priority_mask=select(cells.priority_mask),
            rgba_pixels=select(cells.rgba_pixels),
            curve=cells.curves[slot] if cells.curves else None,
        )


def arrange_facets(
    layout: PanelLayout, extent: Extent, steps: Sequence[int], max_count: int
) -> PanelArrangement:
    panels = np.arange(len(layout.panels))
    if len(panels) > max_count:
        by_priority = np.argsort(-compute_panel_priorities(layout, extent), kind="stable")
        panels = np.sort(by_priority[:max_count])
    return PanelArrangement(layout, steps, panels)


def compute_panel_priorities(layout: PanelLayout, extent: Extent) -> Array:
    """Rank each panel: first NaN, then an infinity, then the minimum or maximum of `extent`."""
    minimums, maximums, has_non_finite = _compute_panel_ranges(layout)
    priorities = 2 * np.isnan(minimums) + 2 * has_non_finite
    priorities[[np.argmax(minimums == extent.min), np.argmax(maximums == extent.max)]] += 1
    return np.asarray(priorities)


def format_gaps(indices: Array, length: int, format_position: Callable[[int], str]) -> list[str]:
    """Format each run of `range(length)` that is missing from the ascending array `indices`."""
    bounds = np.concatenate([[-1], indices, [length]])
    return [
        " to ".join(dict.fromkeys(map(format_position, (bounds[gap] + 1, bounds[gap + 1] - 1))))
        for gap in np.flatnonzero(np.diff(bounds) > 1)
    ]


def _build_ruler(axis: Axis, step: int) -> tuple[Sequence[int | str], Sequence[str]]:
    """Return the tick text of each cell, and the labels if the axis is not a plain range."""
    if not axis.labels and isinstance(axis.indices, range):
        return axis.indices[::step], ()
    labels = [format_axis_label(axis, index) for index in range(0, len(axis.indices), step)]
    return labels, labels


def _compute_panel_ranges(layout: PanelLayout) -> tuple[Array, Array, Array]:
    """Return the minimum and maximum of each panel, and whether it contains NaN or inf."""
    cell_axes = tuple(range(1, layout.panels.ndim))
    values = np.ma.filled(layout.panels, 0)
    minimums, maximums = values.min(cell_axes), values.max(cell_axes)
    return minimums, maximums, ~(np.isfinite(minimums) & np.isfinite(maximums))
