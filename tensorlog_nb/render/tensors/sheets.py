"""Arrangement of many small panels as the tiles of one picture."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ...arrays.axes import Axis
from ...arrays.extent import Extent
from ...arrays.spec import Array
from ..colormap import BLANK
from ..elements import Element, HeatMap, Line
from ..pooling import compute_block_shape
from .layout import PanelLayout, format_axis_label
from .panels import PanelArrangement, PanelCells, compute_panel_priorities, format_gaps

# The maximum rows and columns of cells in a sheet, not counting its breaks.
SHEET_CELLS = (260, 360)
# A tile is not downsampled below this side length.
MIN_TILE_SIDE = 24
MIN_BREAK_CELLS = 8
# Rows and columns are selected in aligned windows, each wide enough for its own tick label.
MIN_WINDOW_COUNT = 6
WINDOW_LENGTHS = (1, 2, 5, 10, 20)


@dataclass(frozen=True)
class SheetArrangement(PanelArrangement):
    grid: Array
    """The number of the panel at each position of the complete sheet, or -1."""
    rows: Array
    """The rows of `grid` that are drawn."""
    columns: Array
    is_wrapped: bool
    """Whether panels continue from row to row, instead of one tensor axis running across."""

    def render_axis_directions(self) -> list[Line]:
        titles = [axis.title for axis in self._tile_axes]
        tiles = f"tiles along {', '.join(titles)}"
        if not self.is_wrapped:
            tiles = f"tiles ↓ {', '.join(titles[:-1])} → {titles[-1]}"
        within_tile = [item for line in super().render_axis_directions() for item in (" ", *line)]
        lines: list[Line] = [[tiles], ["in a tile", *within_tile]]
        has_breaks = len(self.visible_panels) < len(self.layout.panels)
        return [*lines, ["a dashed line marks an omitted range"]] if has_breaks else lines

    def render_picture(self, cells: PanelCells) -> Element:
        _, height, width = cells.shades.shape
        tile = height + 1, width + 1
        rows = _insert_breaks(self.rows, self.grid.shape[0], tile[0])
        columns = _insert_breaks(self.columns, self.grid.shape[1], tile[1])
        # The index -1 of a break selects the padding.
        panel_grid = np.pad(self.grid, (0, 1), constant_values=-1)[np.ix_(rows, columns)]
        slots = np.where(panel_grid < 0, -1, self.visible_panels.searchsorted(panel_grid))

        def probe(row: int, column: int) -> str:
            slot = slots[row // tile[0], column // tile[1]]
            row, column = row % tile[0], column % tile[1]
            is_inside = slot >= 0 and row < height and column < width
            return cells.probe(slot, row, column) if is_inside else ""

        return HeatMap(
            _assemble_tiles(cells.shades, slots, BLANK),
            [None if row < 0 else self._format_row(row) for row in rows.tolist()],
            [None if column < 0 else self._format_column(column) for column in columns.tolist()],
            probe,
            lambda: self._build_hover_data(panel_grid, _assemble_tiles(cells.values, slots)),
            region=partial(self._get_region, panel_grid, tile),
            name=self.layout.tensor.name or "",
            tile=tile,
            rings=_assemble_tiles(cells.rings, slots),
            priority_mask=_assemble_tiles(cells.priority_mask, slots),
            rgba_pixels=_assemble_tiles(cells.rgba_pixels, slots),
        )

    @property
    def _tile_axes(self) -> list[Axis]:
        axes = map(self.layout.get_axis, self.layout.panel_axes)
        return [axis for axis in axes if len(axis.indices) > 1]

    def _get_region(
        self, panel_grid: Array, tile: Sequence[int], rows: range, columns: range
    ) -> tuple[Any, ...]:
        sides = list(zip((rows, columns), tile, strict=True))
        covered_panels = panel_grid[tuple(slice(s[0] // n, s[-1] // n + 1) for s, n in sides)]
        if covered_panels.size == 1 and covered_panels.item() >= 0:
            within_tile = (range(s[0] % n, s[-1] % n + 1) for s, n in sides)
            slices = self._get_covered_slices(*within_tile)
            return self.layout.to_tensor_index(covered_panels.item(), *slices)
        panels = (
            covered_panels[covered_panels >= 0]
            if covered_panels.max() >= 0
            else self.visible_panels
        )
        return self.layout.get_bounding_index(panels.tolist())

    def _format_row(self, row: int) -> str:
        if self.is_wrapped:
            return _format_panel_index(self._tile_axes, self.grid[row, 0])
        return _format_panel_index(self._tile_axes[:-1], row)

    def _format_column(self, column: int) -> str:
        *outer_axes, axis = self._tile_axes
        if not self.is_wrapped:
            return format_axis_label(axis, column)
        # The offset is added to the row's index, so it follows the stride of a sliced axis.
        if isinstance(axis.indices, range) and not (outer_axes or axis.labels):
            column *= axis.indices.step
        return f"{column:+}"

    def _format_omitted_ranges(self) -> list[str]:
        if self.is_wrapped:
            return super()._format_omitted_ranges()
        row_gaps = format_gaps(self.rows, self.grid.shape[0], self._format_row)
        column_gaps = format_gaps(self.columns, self.grid.shape[1], self._format_column)
        return [*(f"rows {gap}" for gap in row_gaps), *(f"columns {gap}" for gap in column_gaps)]


def arrange_sheet(layout: PanelLayout, extent: Extent) -> SheetArrangement:
    count, *sides = layout.panels.shape[:3]
    max_side = max(MIN_TILE_SIDE, math.isqrt(math.prod(SHEET_CELLS) // (2 * count)))
    steps = compute_block_shape(sides, (max_side, max_side))
    if layout.channel is not None or max(sides) <= 4 * min(sides):
        steps = [max(steps)] * 2
    tile = [cell_count + 1 for cell_count in compute_block_shape(sides, steps)]
    max_rows, max_columns = (cells // side for cells, side in zip(SHEET_CELLS, tile, strict=True))

    shape = layout.tensor.shape
    *outer_lengths, width = (shape[axis] for axis in layout.panel_axes if shape[axis] > 1)
    is_too_large = count // width > max_rows or width > max_columns
    is_wrapped = (
        not outer_lengths or width < 4 or (is_too_large and count <= max_rows * max_columns)
    )
    if is_wrapped:
        # Aim for an aspect ratio of 2:1, with a power of two as the width.
        ideal_width = max(math.sqrt(2 * count * tile[0] / tile[1]), 1)
        width = min(2 ** math.ceil(math.log2(ideal_width)), max_columns, count)
    grid = np.pad(np.arange(count), (0, -count % width), constant_values=-1).reshape(-1, width)

    rows, columns = np.arange(len(grid)), np.arange(width)
    if len(grid) > max_rows or width > max_columns:
        priorities = np.append(compute_panel_priorities(layout, extent), 0)[grid]
        rows = _select_windows(priorities.max(1), max_rows)
        # Ranked over all rows, a column could be selected for a NaN in a row that is omitted.
        columns = _select_windows(priorities[rows].max(0), max_columns)
    visible_grid = grid[np.ix_(rows, columns)]
    return SheetArrangement(
        layout, [1, *steps], visible_grid[visible_grid >= 0], grid, rows, columns, is_wrapped
    )


def _select_windows(priorities: Array, limit: int) -> Array:
    """Return at most `limit` ascending positions, in the windows with the highest `priorities`."""
    if len(priorities) <= limit:
        return np.arange(len(priorities))
    length = max(n for n in WINDOW_LENGTHS if n == 1 or n * MIN_WINDOW_COUNT <= limit)
    window_priorities = np.maximum.reduceat(priorities, range(0, len(priorities), length))
    windows = np.argsort(-window_priorities, kind="stable")[: limit // length]
    return np.flatnonzero(np.isin(np.arange(len(priorities)) // length, windows))


def _insert_breaks(positions: Array, length: int, tile_side: int) -> Array:
    """Return `positions` with -1 inserted wherever a part of `range(length)` is missing."""
    gaps = np.flatnonzero(np.diff(positions, prepend=-1, append=length) > 1)
    return np.insert(positions, gaps.repeat(-(-MIN_BREAK_CELLS // tile_side)), -1)


def _assemble_tiles(panels: Array | None, slots: Array, fill_value: int = 0) -> Any:
    """Lay out `panels[slots]` as one matrix, with `fill_value` in the gutters and at slot -1."""
    if panels is None:
        return None
    if np.ma.isMaskedArray(panels):
        data, mask = np.asarray(panels), np.ma.getmaskarray(panels)
        return np.ma.MaskedArray(_assemble_tiles(data, slots), _assemble_tiles(mask, slots))
    padded_shape = *(length + 1 for length in panels.shape[:3]), *panels.shape[3:]
    padded_panels = np.full(padded_shape, fill_value, panels.dtype)
    padded_panels[:-1, :-1, :-1] = panels
    tiles = padded_panels.take(slots, 0).swapaxes(1, 2)
    return tiles.reshape(math.prod(tiles.shape[:2]), -1, *panels.shape[3:])


def _format_panel_index(axes: Sequence[Axis], flat_index: int) -> str:
    indices = np.unravel_index(flat_index, [len(axis.indices) for axis in axes])
    return ", ".join(map(format_axis_label, axes, map(int, indices), strict=True))
