"""A heat map, line plot or image as HTML: one picture with its rulers."""

from collections.abc import Sequence
from itertools import count, pairwise

from ...text_formatting import truncate_text
from ..elements import HeatMap, find_ruler_segments
from .data_uris import CURVE_PIXELS, STRIP_PIXELS, encode_heat_map, encode_rotated_labels
from .hover import encode_hover_data
from .markup import Markup, build_tag

# Target sizes as (width, height), which small cells are scaled up to.
MAP_PIXELS, SHEET_PIXELS = (780, 480), (920, 640)
# Each pair is (maximum panel count, side length). The last one applies to any larger count.
PANEL_SIDES = ((4, 260), (16, 200))
LABELED_PANEL_SIDES = ((4, 400), (9, 270), (16, 200))
IMAGE_SIDES = ((1, 320), (8, 224), (128, 96))
LINE_PIXELS = 720
MAX_CELL_PIXELS, MAX_PANEL_CELL_PIXELS = 22, 14
LABEL_PIXELS, MIN_LABEL_PIXELS = 13, 10
MAX_FULL_PITCH_LABELS = 64
MAX_LABEL_COUNT = 128
MAX_SPARSE_LABEL_LENGTH = 8
CHARACTER_PIXELS = 6


def build_heat_map(heat_map: HeatMap, *, has_hover: bool = False) -> Markup:
    row_count, column_count = heat_map.shades.shape
    cell_width, cell_height = _compute_cell_size(heat_map)
    width, height = round(column_count * cell_width), round(row_count * cell_height)
    is_image = heat_map.rgba_pixels is not None
    # In a narrow output a cell can shrink to one pixel, unless a label or an aspect ratio fixes it.
    min_width = width if heat_map.column_labels or is_image else min(column_count, width)
    image = build_tag(
        "img",
        "image",
        css=f"height:{height}px;min-width:{min_width}px",
        src=encode_heat_map(heat_map, cell_width, cell_height),
        width=width,
        height=height,
        alt="heat map",
        data_hover=encode_hover_data(heat_map) if has_hover else "",
    )
    if is_image and heat_map.panel_count > 1:
        return build_tag("div", "", image, css=f"width:{width}px")
    row_ruler = _build_row_ruler(heat_map, cell_height)
    column_ruler = _build_column_ruler(heat_map, cell_width, width)
    # The ruler is in percent of this box, which must therefore never be narrower than the image.
    css = f"width:{width}px;min-width:{min_width}px;max-width:100%"
    picture = build_tag("div", "", image, column_ruler, css=css)
    return build_tag("div", "scroll", build_tag("div", "map", row_ruler, picture))


def _get_side(sides: Sequence[tuple[int, int]], heat_map: HeatMap) -> int:
    return next((side for limit, side in sides if heat_map.panel_count <= limit), sides[-1][1])


def _compute_cell_size(heat_map: HeatMap) -> tuple[float, float]:
    """Return the width and height of a cell in pixels."""
    row_count, column_count = heat_map.shades.shape
    is_single = heat_map.panel_count == 1
    if heat_map.curve:
        curve_height = CURVE_PIXELS if is_single else CURVE_PIXELS // 2
        return max(LINE_PIXELS / column_count, 1), curve_height + STRIP_PIXELS
    if heat_map.shared_ruler_length:
        row_height = LABEL_PIXELS if heat_map.row_labels else max(MAP_PIXELS[1] // row_count, 1)
        return max(LINE_PIXELS / column_count, 1), row_height
    if row_count == 1 and not heat_map.row_labels:
        return max(min(MAP_PIXELS[0] // column_count, MAX_CELL_PIXELS), 1), MAX_CELL_PIXELS
    is_sheet, is_image = heat_map.tile != (1, 1), heat_map.rgba_pixels is not None
    if is_sheet and not is_image:
        max_width, max_height = SHEET_PIXELS
    elif is_sheet or (is_single and not is_image):
        max_width, max_height = MAP_PIXELS
    else:
        max_width = max_height = _get_side(IMAGE_SIDES if is_image else PANEL_SIDES, heat_map)
    max_side = MAX_CELL_PIXELS if is_single or is_image else MAX_PANEL_CELL_PIXELS
    side = max(1, min(max_width // column_count, max_height // row_count, max_side))
    if is_sheet or is_image:
        return side, side
    width = height = side
    # Cells are square, unless the picture would be very thin.
    if row_count > 2 * column_count:
        width = max(width, min(max_width // 2 // column_count, MAX_CELL_PIXELS))
    if column_count > 2 * row_count:
        height = max(height, min(max_height * 5 // 12 // row_count, 12))
    if heat_map.column_labels and column_count <= MAX_LABEL_COUNT:
        width = max(width, _compute_label_pitch(column_count, heat_map))
    if heat_map.row_labels:
        height = max(height, _compute_label_pitch(row_count, heat_map))
        width = max(width, min(max_width // column_count, height))
    return width, height


def _compute_label_pitch(label_count: int, heat_map: HeatMap) -> int:
    pitch = LABEL_PIXELS if label_count <= MAX_FULL_PITCH_LABELS else MIN_LABEL_PIXELS
    if heat_map.panel_count == 1:
        return pitch
    return min(pitch, _get_side(LABELED_PANEL_SIDES, heat_map) // label_count)


def _thin_labels(labels: Sequence[str], pitch: float) -> tuple[Sequence[str], int]:
    """Return the `labels` that fit at `pitch` pixels per cell, and the stride between them."""
    stride = int(-(-MIN_LABEL_PIXELS // pitch))
    if stride == 1:
        return labels, 1
    # Each label names the middle cell of its stride, and its dash is a tick mark for that cell.
    visible_labels = labels[stride // 2 : len(labels) - stride // 2 : stride]
    return [
        f"{truncate_text(label, MAX_SPARSE_LABEL_LENGTH)} -" for label in visible_labels
    ], stride


def _build_row_ruler(heat_map: HeatMap, cell_height: float) -> Markup:
    css = ""
    if curve := heat_map.curve:
        top_css = f"height:{cell_height - STRIP_PIXELS - 12:g}px"
        ticks = [
            build_tag("div", "row-label", curve.top, css=top_css),
            build_tag("div", "row-label", curve.bottom),
        ]
    elif heat_map.row_labels:
        labels, stride = _thin_labels(heat_map.row_labels, cell_height)
        label_css = f"line-height:{stride * cell_height:g}px;height:{stride * cell_height:g}px"
        ticks = [build_tag("div", "row-label", label, css=label_css) for label in labels]
        css = "" if stride % 2 else f"margin-top:{cell_height / 2:g}px"
    else:
        pitch = cell_height * heat_map.tile[0]
        spacing = 20 if len(heat_map.rows) <= 32 else 40
        ticks = [
            build_tag(
                "div",
                "row-label row-tick" if label else "row-label",
                "⋮" if label is None else label,
                css=f"height:{span * pitch:g}px",
            )
            for label, span in _select_ticks(heat_map.rows, pitch, spacing)
        ]
    if length := heat_map.shared_ruler_length:
        css = f"width:{(length + 1) * CHARACTER_PIXELS}px;{css}"
    return build_tag("div", "row-ruler shared-ruler" if length else "row-ruler", *ticks, css=css)


def _build_column_ruler(heat_map: HeatMap, cell_width: float, width: int) -> Markup:
    columns = heat_map.columns
    candidates = (columns[0], columns[-1]) if isinstance(columns, range) else columns
    label_width = CHARACTER_PIXELS * max(len(str(label or 0)) for label in candidates)
    if heat_map.column_labels and label_width + 3 > cell_width:
        # An untrusted notebook strips CSS rotation, so rotated labels are an image.
        labels, stride = _thin_labels(heat_map.column_labels, cell_width)
        height = max(map(len, labels), default=0) * CHARACTER_PIXELS + (8 if stride == 1 else 0)
        uri = encode_rotated_labels(labels, stride, cell_width, width, height)
        css = f"width:{width}px;height:{height}px;max-width:none"
        return build_tag("img", "image", css=css, src=uri, alt=" ".join(labels))
    spacing = 0 if heat_map.column_labels else label_width + (14 if len(columns) <= 32 else 50)
    ticks = (
        build_tag(
            "span",
            "column-break" if label is None else "column-tick",
            "⋯" if label is None else label,
            " ",
            css=f"width:{100 * span / len(columns):.4g}%",
        )
        for label, span in _select_ticks(columns, cell_width * heat_map.tile[1], spacing)
    )
    return build_tag("div", "column-ruler", *ticks)


def _select_ticks(
    entries: Sequence[int | str | None], pitch: float, spacing: float
) -> list[tuple[str | None, int]]:
    """Return each tick's label, or None for a break, and the number of entries that it spans.

    Every segment starts with a tick, followed by more at a round interval of `spacing` pixels.
    """
    round_steps = (factor * 10**power for power in count() for factor in (1, 2, 5))
    step = next(step for step in round_steps if step * pitch >= spacing)
    # A label that starts in the last entries of a segment would overflow it.
    end_margin = int(min(spacing * 0.7 / pitch, step - 1))
    labels: dict[int, str | None] = {0: None}
    for segment in find_ruler_segments(entries):
        for index in segment[: max(1, len(segment) - end_margin) : step]:
            labels[index] = str(entries[index])
        labels[segment.stop] = None
    starts = sorted({*labels, len(entries)})
    return [(labels[start], stop - start) for start, stop in pairwise(starts)]
