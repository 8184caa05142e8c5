"""Tensors as heat maps and line plots that cover every value."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...arrays.device_array import DeviceArray
from ...arrays.extent import Extent, compute_offsets, get_unmasked_values
from ...arrays.spec import Array
from ...arrays.summary import Summary
from ..colormap import BLANK, FADED, LEVELS, MASKED, MIXED, ColorScale
from ..elements import Curve, Element, Line
from ..number_formatting import compute_precision, format_number, format_range
from ..pooling import (
    ZeroLines,
    compute_block_shape,
    downsample_values,
    find_isolated_cells,
    reduce_blocks,
    round_up_step,
)
from .layout import PanelLayout, TensorRenderOptions, format_element_value
from .legends import (
    MAX_LISTED_OUTLIERS,
    render_color_scale,
    render_legend,
    render_outliers,
    render_pooling_note,
    render_special_keys,
    render_zero_lines,
)
from .panels import MAX_FACETS, PanelArrangement, PanelCells, arrange_facets
from .sheets import arrange_sheet

# The maximum rows and columns of cells: in a single panel, in one of several, and in a short one.
MAP_CELLS = (240, 360)
PANEL_CELLS = (128, 128)
WIDE_CELLS = (48, 780)
MAX_RINGS = 12


class _ShadedCells(NamedTuple):
    """The cells of the visible panels. Each array has the axes (panel, row, column)."""

    values: Array
    shades: Array
    rings: Array
    priority_mask: Array
    scales: Sequence[ColorScale]
    """The color scale of each panel."""
    is_mask: bool
    """Whether each cell is shaded by the fraction of its values that are nonzero."""


def render_heat_map(
    layout: PanelLayout, summary: Summary, options: TensorRenderOptions, *, is_line: bool
) -> list[Element]:
    arrangement = _arrange_panels(layout, summary.extent)
    panels, steps = arrangement.take_visible_cells(layout.panels), arrangement.steps
    findings: list[Line] = []
    zero_mask = None
    if max(steps) > 1 and 1 < min(panels.shape[1:]) <= summary.zero:
        zero_lines = ZeroLines.from_panels(panels)
        zero_mask, findings = zero_lines.to_cell_mask(steps), render_zero_lines(layout, zero_lines)
    captions: list[str] = []
    if layout.tensor.display_options.limits == "panel" and len(layout.panels) > 1:
        cells = _shade_per_panel(panels, steps, zero_mask)
        scale_legend: Line = ["each panel has its own scale"]
        captions = [format_range(scale.low, scale.high) for scale in cells.scales]
    else:
        cells = _shade_cells(panels, steps, summary.extent, options.scale, zero_mask)
        scale_legend = render_color_scale(cells.scales[0], summary.extent)
    cells = _apply_marks(cells, arrangement, panels, options)
    if options.changed is not None:
        findings.append(["only the cells that changed are colored"])
    elif cells.rings.any():
        indices = [
            _find_value_index(arrangement, panels, cells, *cell)
            for cell in _sort_ringed_cells(cells)
        ]
        findings.append(render_outliers(layout.tensor, indices, is_circled=not is_line))
    curves = map(partial(_compute_curve, step=steps[2]), panels[:, 0], cells.scales, strict=False)
    probe = partial(_probe_cell, arrangement, panels, cells)
    panel_cells = PanelCells(
        cells.shades,
        probe,
        cells.values,
        cells.rings,
        cells.priority_mask,
        curves=list(curves) if is_line else (),
        captions=captions,
    )
    pooling_note = render_pooling_note(layout, steps, is_line=is_line, is_mask=cells.is_mask)
    return [
        arrangement.render_picture(panel_cells),
        *render_legend(
            [
                scale_legend,
                render_special_keys(cells.shades),
                *arrangement.render_axis_directions(),
                pooling_note,
            ]
        ),
        *render_legend(findings),
        *arrangement.render_omitted_note(),
    ]


def compute_cell_steps(count: int, height: int, width: int) -> list[int]:
    """Return the rows and columns per cell, for `count` panels of `height` by `width`."""
    is_short = height <= WIDE_CELLS[0] and (count == 1 or height == 1)
    max_cells = WIDE_CELLS if is_short else MAP_CELLS if count == 1 else PANEL_CELLS
    steps = list(map(round_up_step, compute_block_shape((height, width), max_cells)))
    return [max(steps)] * 2 if max(height, width) <= 2 * min(height, width) else steps


def _arrange_panels(layout: PanelLayout, extent: Extent) -> PanelArrangement:
    if len(layout.panels) > MAX_FACETS and layout.rows is not None:
        return arrange_sheet(layout, extent)
    return arrange_facets(
        layout, extent, [1, *compute_cell_steps(*layout.panels.shape)], MAX_FACETS
    )


def _shade_cells(
    panels: Array,
    steps: Sequence[int],
    extent: Extent,
    scale: ColorScale | None,
    zero_mask: Array | None,
) -> _ShadedCells:
    values, outliers, fractions, mixed_non_finite = downsample_values(panels, steps, extent)
    scale = scale or ColorScale.from_values(extent, values)
    shades = scale.to_shades(values)
    rings = priority_mask = outliers & (shades < BLANK)
    if fractions is not None:
        is_mixed = (fractions > 0) & (fractions < 1)
        # A cell with a single differing value must look different from both uniform cells.
        levels = np.rint(LEVELS * (0.25 + 0.35 * fractions[is_mixed]))
        shades[is_mixed] = levels if extent.max else -levels
        rings = priority_mask = find_isolated_cells(is_mixed)
    if zero_mask is not None:
        zero_mask = zero_mask & (shades < BLANK) & ~(outliers & (np.asarray(values) != 0))
        values[zero_mask], shades[zero_mask] = 0, 0
        rings, priority_mask = rings & ~zero_mask, priority_mask | zero_mask
    if mixed_non_finite is not None:
        shades[mixed_non_finite] = MIXED
    return _ShadedCells(
        values, shades, rings, priority_mask, [scale] * len(panels), fractions is not None
    )


def _shade_per_panel(panels: Array, steps: Sequence[int], zero_mask: Array | None) -> _ShadedCells:
    panel_cells = []
    for slot, panel in enumerate(np.asanyarray(panels)[:, None]):
        panel_zero_mask = None if zero_mask is None else zero_mask[slot, None]
        panel_cells.append(
            _shade_cells(
                panel, steps, Extent.from_values(get_unmasked_values(panel)), None, panel_zero_mask
            )
        )
    values, *flags, scales, masks = zip(*panel_cells, strict=True)
    shades, rings, priority_mask = map(np.concatenate, flags)
    panel_scales = [scale for (scale,) in scales]
    return _ShadedCells(
        np.ma.concatenate(values), shades, rings, priority_mask, panel_scales, all(masks)
    )


def _apply_marks(
    cells: _ShadedCells, arrangement: PanelArrangement, panels: Array, options: TensorRenderOptions
) -> _ShadedCells:
    """Fade the cells that are not highlighted or changed, and limit the number of rings."""
    if options.highlight:
        _fade_unselected_cells(
            cells.shades, reduce_blocks(options.highlight(panels), arrangement.steps, np.logical_or)
        )
    if options.changed is not None:
        is_changed = arrangement.take_visible_cells(arrangement.layout.to_panels(options.changed))
        is_changed = reduce_blocks(is_changed, arrangement.steps, np.logical_or)
        _fade_unselected_cells(cells.shades, is_changed)
        return cells._replace(
            rings=find_isolated_cells(is_changed) & (is_changed.sum() <= MAX_RINGS),
            priority_mask=is_changed,
        )
    if np.count_nonzero(cells.rings) <= MAX_RINGS:
        return cells
    # With many outliers, circle only the largest, and only if the scale has a knee.
    rings = np.zeros_like(cells.rings)
    for cell in _sort_ringed_cells(cells)[:MAX_LISTED_OUTLIERS] if cells.scales[0].knee else ():
        rings[tuple(cell)] = True
    return cells._replace(rings=rings)


def _fade_unselected_cells(shades: Array, is_selected: Array) -> None:
    shades[~is_selected & (shades < MASKED)] = FADED
    # Shade 0 looks the same as FADED.
    shades[is_selected & (shades == 0)] = 1


def _sort_ringed_cells(cells: _ShadedCells) -> Array:
    magnitudes = np.abs(np.asarray(cells.values)[cells.rings].astype(float))
    return np.argwhere(cells.rings).take(np.argsort(-magnitudes, kind="stable"), axis=0)


def _find_value_index(
    arrangement: PanelArrangement,
    panels: Array,
    cells: _ShadedCells,
    slot: int,
    row: int,
    column: int,
) -> tuple[Any, ...]:
    """Return the tensor subscript of the value that a cell shows."""
    block = panels[(slot, *arrangement.get_block_slices(row, column))]
    value = cells.values[slot, row, column]
    matches = block == value if value == value else block != block
    return arrangement.find_tensor_index(slot, row, column, matches)


def _probe_cell(
    arrangement: PanelArrangement,
    panels: Array,
    cells: _ShadedCells,
    slot: int,
    row: int,
    column: int,
) -> str:
    count = panels[(slot, *arrangement.get_block_slices(row, column))].size
    text = format_element_value(
        arrangement.layout.tensor, _find_value_index(arrangement, panels, cells, slot, row, column)
    )
    return f"{text}, one of {count:,} in this cell" if count > 1 else text


def _compute_curve(values: Array, scale: ColorScale, step: int) -> Curve:
    low, high = scale.limits
    with np.errstate(all="ignore"):
        # Offsets from the origin neither overflow for huge floats nor merge close integers.
        bottom, top = (float(limit - scale.origin) / scale.max_distance for limit in (low, high))
        lows, highs, means = (
            np.clip((line - bottom) / (top - bottom) if low < high else line * 0 + 0.5, 0, 1)
            for line in _pool_offsets(values, scale, step)
        )
    digits = compute_precision(low, high)
    zero = -bottom / (top - bottom) if low < 0 < high else None
    return Curve(
        lows,
        highs,
        means,
        format_number(scale.low, digits),
        format_number(scale.high, digits),
        zero,
    )


def _pool_offsets(values: Array | DeviceArray, scale: ColorScale, step: int) -> Sequence[Array]:
    """Return each block's finite minimum, maximum and mean, as scaled offsets from the origin."""

    def to_offsets(array: Array) -> Array:
        return compute_offsets(np.asarray(array), scale.origin) / float(scale.max_distance)

    if isinstance(values, DeviceArray):
        return list(map(to_offsets, values.pool_finite(step)))
    is_valid = np.isfinite(np.asarray(values)) & ~np.ma.getmaskarray(values)
    offsets, counts = to_offsets(values), reduce_blocks(is_valid, [step], np.add, np.int64)
    offsets[~is_valid] = 0
    means = reduce_blocks(offsets, [step], np.add) / counts
    offsets[~is_valid] = np.nan
    return reduce_blocks(offsets, [step], np.fmin), reduce_blocks(offsets, [step], np.fmax), means
