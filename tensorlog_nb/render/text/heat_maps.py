"""A heat map, line plot or image as characters."""

from collections.abc import Sequence
from functools import cache
from itertools import count
from typing import NamedTuple

import numpy as np

from ...arrays.spec import Array
from ...text_formatting import escape_unprintable, format_list
from .. import colormap
from ..elements import Curve, HeatMap, find_ruler_segments
from ..pooling import reduce_blocks

MAP_LINES = 24
PANEL_LINES, PANEL_COLUMNS = 6, 32
# The total over all panels.
MAX_LABELED_LINES = 320
CURVE_LINES = 6
TICK_INTERVAL = 10

_SPECIAL_GLYPHS = {
    colormap.BLANK: " ",
    colormap.MASKED: "_",
    colormap.FADED: "·",
    colormap.NAN: "N",
    colormap.POSITIVE_INF: "I",
    colormap.NEGATIVE_INF: "i",
    colormap.MIXED: "!",
}


class TextHeatMap(NamedTuple):
    labels: list[str]
    ruler_lines: list[str]
    rows: list[str]
    notes: list[str]


def _get_glyph(shade: int) -> str:
    if shade in _SPECIAL_GLYPHS:
        return _SPECIAL_GLYPHS[shade]
    return ("·░▒▓█" if shade > 0 else "·-~=≡")[-(-4 * abs(shade) // colormap.LEVELS)]


_GLYPHS = np.array(list(map(_get_glyph, colormap.ALL_SHADES)))


@cache
def format_color_ramp(first: int, last: int) -> str:
    return "".join(dict.fromkeys(map(_get_glyph, range(first, last + 1))))


def rasterize_heat_map(heat_map: HeatMap, width: int) -> TextHeatMap:
    curve, (tile_height, tile_width) = heat_map.curve, heat_map.tile
    is_single = heat_map.panel_count == 1
    names = ["⋮" if name is None else str(name) for name in heat_map.row_labels or heat_map.rows]
    margin = max(map(len, [*names, *((curve.top, curve.bottom) if curve else ())]))
    margin = max(margin, heat_map.shared_ruler_length)
    max_lines, max_columns = MAP_LINES if is_single else PANEL_LINES, max(8, width - margin - 1)
    if 0 < len(heat_map.row_labels) * heat_map.panel_count <= MAX_LABELED_LINES:
        max_lines = len(heat_map.row_labels)
    elif not is_single and len(heat_map.shades) > 1:
        max_columns = min(max_columns, PANEL_COLUMNS)

    row_blocks = _group_cells(heat_map.rows, tile_height, max_lines)
    column_blocks = _group_cells(heat_map.columns, tile_width, max_columns)
    row_starts, column_starts = row_blocks[:, 0], column_blocks[:, 0]
    steps = row_blocks.shape[1], column_blocks.shape[1]
    shades = _pool_shades(heat_map, row_blocks, column_blocks)
    glyphs = _GLYPHS[np.ascontiguousarray(shades) - colormap.ALL_SHADES.start]
    glyphs[:, column_starts < 0], glyphs[row_starts < 0] = "┊", "┄"
    rows = glyphs.view(f"U{glyphs.shape[1]}").ravel().tolist()
    labels = ["⋮" if start < 0 else names[start // tile_height] for start in row_starts.tolist()]

    ruler_lines, notes = [], []
    if heat_map.column_labels and steps[1] == 1:
        is_square = steps[0] == 1 and heat_map.column_labels == heat_map.row_labels
        text = "as the rows" if is_square else format_list(heat_map.column_labels, limit=64)
        notes.append(f"→ {text}")
    else:
        ticks = [
            None if start < 0 else heat_map.columns[start // tile_width]
            for start in column_starts.tolist()
        ]
        ruler_lines = _format_ruler(ticks, max_columns)
    if max(steps) > 1 and is_single:
        notes.append(f"Each character covers {steps[0]} × {steps[1]} cells.")
    if heat_map.marked_column is not None:
        rows, labels = [*rows, " " * (heat_map.marked_column // steps[1]) + "^"], [*labels, ""]
    if curve:
        rows = [*_rasterize_curve(curve, steps[1]), *rows]
        labels = [curve.top, *[""] * (CURVE_LINES - 2), curve.bottom, *[""] * len(labels)]
    labels = [label.rjust(heat_map.shared_ruler_length) for label in labels]
    return TextHeatMap(labels, ruler_lines, rows, notes)


def _group_cells(entries: Sequence[int | str | None], tile_side: int, limit: int) -> Array:
    """Return the cells that each of about `limit` characters covers, as rows padded with -1.

    No character spans an omitted range. Each of those is one row that contains only -1.
    """
    segments = find_ruler_segments(entries)
    lengths = [len(segment) * tile_side for segment in segments]
    break_count = len(segments) - 1 + (entries[0] is None) + (entries[-1] is None)
    limit = max(limit - break_count, len(segments))
    steps = count(-(-sum(lengths) // limit))
    step = next(step for step in steps if sum(-(-length // step) for length in lengths) <= limit)
    cells: list[int] = []
    for segment, length in zip(segments, lengths, strict=True):
        cells += [-1] * (step if segment.start else 0)
        cells += range(segment.start * tile_side, segment.stop * tile_side)
        cells += [-1] * (-length % step)
    return np.array(cells + [-1] * (step if entries[-1] is None else 0)).reshape(-1, step)


def _format_ruler(ticks: Sequence[int | str | None], max_width: int) -> list[str]:
    """Label the start of every segment, on an extra line if needed, and later ticks that fit."""
    lines = [""]
    for segment in find_ruler_segments(ticks):
        end = segment.stop if segment.stop < len(ticks) else max_width
        for position in segment[::TICK_INTERVAL]:
            label = escape_unprintable(str(ticks[position]))
            free_lines = [
                index for index, line in enumerate(lines) if not line or len(line) < position
            ]
            if position > segment.start and (not free_lines or position + len(label) > end):
                continue
            if not free_lines:
                free_lines, lines = [len(lines)], [*lines, ""]
            lines[free_lines[0]] = lines[free_lines[0]].ljust(position) + label
    return lines[::-1]


def _pool_shades(heat_map: HeatMap, row_blocks: Array, column_blocks: Array) -> Array:
    """Return one shade per block: non-finite, else priority, else strongest of the main sign."""

    def gather(cells: Array, fill_value: int) -> Array:
        # Index -1 selects the padding. `np.pad` would take longer than the rest.
        padded_cells = np.full((len(cells) + 1, cells.shape[1] + 1), fill_value, cells.dtype)
        padded_cells[:-1, :-1] = cells
        return padded_cells.take(row_blocks.ravel(), 0).take(column_blocks.ravel(), 1)

    steps = row_blocks.shape[1], column_blocks.shape[1]
    shades, min_shade = gather(heat_map.shades, colormap.BLANK), colormap.ALL_SHADES.start
    if max(steps) == 1:
        return shades
    shades = shades.astype(np.int16)
    levels = shades * (shades < colormap.BLANK)
    main_signs = np.sign(reduce_blocks(levels, steps, np.add, np.int32)).astype(np.int16)
    ranks = np.abs(levels) + (shades != colormap.BLANK)
    ranks += np.int16(32) * (levels * main_signs.repeat(steps[0], 0).repeat(steps[1], 1) > 0)
    ranks += np.int16(128) * colormap.is_non_finite_shade(shades)
    if heat_map.priority_mask is not None and heat_map.priority_mask.any():
        ranks += np.int16(64) * gather(heat_map.priority_mask, False)
    # The shade is packed into the low six bits of its rank.
    packed_shades = reduce_blocks(ranks * 64 + (shades - min_shade), steps, np.maximum)
    return np.asarray(packed_shades % 64 + min_shade)


def _rasterize_curve(curve: Curve, step: int) -> list[str]:
    lows, highs = (
        np.minimum(reduce_blocks(heights, [step], reduction) * CURVE_LINES, CURVE_LINES - 0.5)
        for heights, reduction in ((curve.lows, np.fmin), (curve.highs, np.fmax))
    )
    return [
        "".join(np.where((lows < level + 1) & (highs >= level), "│", " ").tolist())
        for level in reversed(range(CURVE_LINES))
    ]
