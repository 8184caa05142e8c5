"""Values as grids of numbers, with enough digits to distinguish them."""

from collections.abc import Iterable, Sequence

import numpy as np

from ...arrays.axes import Axis
from ...arrays.extent import Extent, get_unmasked_values
from ...arrays.spec import Array
from ..colormap import MASKED, ColorScale
from ..elements import Element, Facets, Grid, GridCell, Line, Paragraph, Span
from ..number_formatting import (
    compute_precision,
    format_compact_number,
    format_distinct_floats,
    format_exact_number,
)
from .layout import PanelLayout, TensorRenderOptions, format_axis_label, format_element_value

DENSE_ABOVE_COLUMNS = 12


def build_grid_cells(
    values: Array, scale: ColorScale, *, is_dense: bool, marks: Iterable[bool] | None = None
) -> list[GridCell]:
    """Return a cell for each of `values`. The tooltip of a rounded number has its exact value."""
    cells = []
    data, shades = np.asarray(values), scale.to_shades(values).tolist()
    marks = [False] * len(values) if marks is None else marks
    texts = _format_values(data, scale, is_dense)
    for value, text, shade, is_marked in zip(data, texts, shades, marks, strict=True):
        if shade == MASKED:
            cells.append(GridCell("–", "", shade))
        else:
            exact_text = format_exact_number(value) if value else text
            cells.append(
                GridCell(
                    text,
                    "" if text == exact_text else exact_text,
                    shade,
                    "marked" if is_marked else "",
                )
            )
    return cells


def render_number_grids(
    layout: PanelLayout, scale: ColorScale | None, options: TensorRenderOptions
) -> list[Element]:
    """Render each panel as a grid. If `scale` is None, each panel has its own."""
    panels, tensor = layout.panels, layout.tensor
    count, height, width = panels.shape
    is_dense = height > 1 and width > DENSE_ABOVE_COLUMNS
    cells: list[GridCell] = []
    for values in panels.reshape(1 if scale else count, -1):
        marks = options.highlight(values).tolist() if options.highlight else None
        cells += build_grid_cells(
            values,
            scale or ColorScale.from_extent(Extent.from_values(get_unmasked_values(values))),
            is_dense=is_dense,
            marks=marks,
        )
    if tensor.stored is not None:
        stored_values = layout.to_panels(tensor.stored).flat
        cells = [
            cell._replace(secondary_text=str(integer))
            for cell, integer in zip(cells, stored_values, strict=True)
        ]
    if options.show_indices:
        tooltips = (
            format_element_value(tensor, layout.to_tensor_index(*position))
            for position in np.ndindex(panels.shape)
        )
        cells = [
            cell._replace(tooltip=tooltip) for cell, tooltip in zip(cells, tooltips, strict=True)
        ]
    if options.changed is not None:
        for index in np.flatnonzero(layout.to_panels(options.changed)):
            cells[index] = cells[index]._replace(mark="changed")
    columns, rows = layout.get_axis(layout.columns), layout.get_axis(layout.rows)
    if layout.rows is None:
        return _render_vector(cells, columns)
    labels: list[Line] = [[_render_axis_label(rows, index, "muted")] for index in range(height)]
    titles = [_render_axis_label(columns, index) for index in range(width)]
    cell_rows = [cells[start : start + width] for start in range(0, len(cells), width)]
    grids = [
        Grid(
            "", titles, list(zip(labels, cell_rows[start : start + height], strict=True)), is_dense
        )
        for start in range(0, len(cell_rows), height)
    ]
    titled_grids = [(layout.format_panel_title(index), grid) for index, grid in enumerate(grids)]
    notes = layout.render_axis_directions()
    if is_dense and any(cell.text == "·" for cell in cells):
        notes.append(["· is 0"])
    if not scale:
        notes.append(["each panel is shaded on its own scale"])
    return [grids[0] if count == 1 else Facets(titled_grids), Paragraph(notes, "note")]


def _format_values(values: Array, scale: ColorScale, is_dense: bool) -> list[str]:
    """Format `values`, in about three characters if `is_dense` and most remain distinct."""
    if values.dtype.kind != "f":
        return list(map(format_compact_number if is_dense else str, values))
    digits = compute_precision(scale.low, scale.high)
    if is_dense and digits == 4:
        texts = list(map(format_compact_number, values))
        if 2 * len(set(texts)) > min(len(set(values[values == values].tolist())), 20):
            return texts
    return format_distinct_floats(values, digits)


def _render_axis_label(axis: Axis, position: int, style: str = "") -> Span:
    text, label = format_axis_label(axis, position), axis.get_label(position)
    return Span(text, "plain" if axis.labels else style, "" if text == label else label)


def _render_vector(cells: Sequence[GridCell], axis: Axis) -> list[Element]:
    width = 10 if max(len(cell.text) for cell in cells) < 10 else 5
    starts, indices = range(0, len(cells), width), axis.indices
    corner = axis.name or ""
    if len(starts) > 1 and isinstance(indices, range) and not axis.labels:
        offsets = [Span(f"{index * indices.step:+}") for index in range(width)]
        rows = [
            ([_render_axis_label(axis, index, "muted")], cells[index : index + width])
            for index in starts
        ]
        return [Grid(corner, offsets, rows)]
    titles = [_render_axis_label(axis, index) for index in range(len(cells))]
    return [
        Grid(corner, titles[index : index + width], [([], cells[index : index + width])])
        for index in starts
    ]
