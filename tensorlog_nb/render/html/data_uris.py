"""Pictures as data URIs, the only kind of drawing that an untrusted notebook preserves."""

import base64
import io
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import batched
from urllib.parse import quote

import numpy as np
from markupsafe import escape

from ...arrays.spec import Array
from ...text_formatting import escape_unprintable
from ..colormap import ALL_SHADES, BLANK, is_non_finite_shade, to_css_color, to_rgba
from ..elements import Curve, HeatMap, find_ruler_segments
from ..pooling import find_isolated_cells
from .png import encode_color_png, encode_indexed_png

MAX_DOTS = 400
# With more non-finite cells than this, only the isolated ones get a dot.
MAX_ADJACENT_DOTS = 30
CURVE_PIXELS = 130
STRIP_PIXELS = 10
# A larger image is encoded as JPEG, which is about a tenth of the size.
MAX_LOSSLESS_PIXELS = 48 * 48


@lru_cache(maxsize=256)
def encode_histogram(
    counts: tuple[int, ...], overlay_counts: tuple[int, ...], width: int, height: int
) -> str:
    """Encode bars for `counts`, each nonzero one visible, and an overlay scaled to equal area."""
    overlay_heights = [
        count * sum(counts) / max(sum(overlay_counts), 1) for count in overlay_counts
    ]
    pitch, max_count = compute_bar_pitch(len(counts), width), max(*counts, *overlay_heights, 1)
    bars = "".join(
        f"M{(index + 0.5) * pitch:.4g} {height}v-{max(2, round(height * count / max_count))}"
        for index, count in enumerate(counts)
        if count
    )
    body = (
        f"<path d='M0 {height}h{pitch * len(counts):.4g}' stroke='#8888'/>"
        f"<path d='{bars}' stroke='#4a90e8' stroke-width='{pitch * 0.82:.3g}'/>"
    )
    if overlay_heights:
        steps = "".join(
            f"V{height - (height - 1) * n / max_count:.3g}h{pitch:.4g}" for n in overlay_heights
        )
        body += f"<path d='M0 {height}{steps}V{height}' fill='none' stroke='#e8960c'/>"
    return encode_svg(width, height, body)


def compute_bar_pitch(count: int, width: int) -> float:
    return width / max(count, 8)


def encode_heat_map(heat_map: HeatMap, cell_width: float, cell_height: float) -> str:
    """Encode a bitmap with one pixel per cell, in an SVG that adds markers and axis breaks.

    `cell_width` and `cell_height` are the size of a cell on the page, in pixels.
    """
    shades, curve = heat_map.shades, heat_map.curve
    rows, columns = shades.shape
    height, top = (cell_height, cell_height - STRIP_PIXELS) if curve else (rows, 0)
    body = (
        f"<image y='{top}' width='{columns}' height='{height - top}' preserveAspectRatio='none' "
        f"style='image-rendering:pixelated' href='{_encode_bitmap(shades, heat_map.rgba_pixels)}'/>"
    )
    if curve:
        body += _draw_curve(curve, top)

    def get_centers(flags: Array) -> list[list[float]]:
        """Return the centers of the flagged cells, moved inward so that no marker is clipped."""
        margins = np.minimum([5 / cell_height, 5 / cell_width], np.divide(flags.shape, 2))
        centers = np.clip(np.argwhere(flags)[:MAX_DOTS] + 0.5, margins, flags.shape - margins)
        return list(centers.round(2).tolist())

    needs_dots = min(cell_width, cell_height) < 7 or curve
    for shade in sorted(set(shades[is_non_finite_shade(shades)].tolist())) if needs_dots else ():
        flags = shades == shade
        centers = get_centers(
            flags if flags.sum() <= MAX_ADJACENT_DOTS else find_isolated_cells(flags)
        )
        marks = "".join(f"M{x} 0V{top}" if curve else f"M{x} {y}h0" for y, x in centers)
        if not curve:
            body += _draw_path(marks, "#fff", 13)
        body += _draw_path(marks, to_css_color(shade), 2 if curve else 10)
    if heat_map.rings is not None and heat_map.rings.any() and not curve:
        size = max(min(cell_width, cell_height) * 0.9, 7)
        radii = f"rx='{size / cell_width:.3g}' ry='{size / cell_height:.3g}'"
        for y, x in get_centers(heat_map.rings):
            for color, width in (("#fff", 3.5), ("#222", 1.5)):
                body += f"<ellipse cx='{x}' cy='{y}' {radii} {_format_stroke(color, width)}/>"
    body += _draw_breaks(heat_map)
    if heat_map.marked_column is not None:
        body += _draw_path(f"M{heat_map.marked_column} 0h1V{height}h-1z", "#e8960c", 2)
    return encode_svg(columns, height, body)


def encode_rotated_labels(
    labels: Sequence[str], stride: int, cell_width: float, width: int, height: int
) -> str:
    """Encode a vertical label for the middle of every `stride` cells, in a theme-neutral gray."""
    texts = "".join(
        f"<text x='-2' y='{(index * stride + stride // 2 + 0.5) * cell_width + 3:g}'>"
        f"{quote(escape(escape_unprintable(label)))}</text>"
        for index, label in enumerate(labels)
    )
    font = "font-family='system-ui,sans-serif' font-size='10' fill='#808080' text-anchor='end'"
    return encode_svg(width, height, f"<g transform='rotate(-90)' {font}>{texts}</g>")


def _draw_breaks(heat_map: HeatMap) -> str:
    """Draw a dashed line through the middle of each omitted range of rows or columns."""
    height, width = heat_map.shades.shape
    path = ""
    for entries, tile_side, line in (
        (heat_map.rows, heat_map.tile[0], f"M0 {{:g}}H{width}"),
        (heat_map.columns, heat_map.tile[1], f"M{{:g}} 0V{height}"),
    ):
        edges = [edge for run in find_ruler_segments(entries) for edge in (run.start, run.stop)]
        for start, stop in batched([0, *edges, len(entries)], 2, strict=True):
            # The last cell of each tile is a gutter, which widens the gap by one cell.
            path += line.format(((start + stop) * tile_side - 1) / 2) if start < stop else ""
    return path and f"<path d='{path}' stroke-dasharray='3 5' {_format_stroke('#888', 1.5)}/>"


def _draw_curve(curve: Curve, height: float) -> str:
    def to_pixels(fractions: Array) -> Array:
        return np.asarray(np.round(3 + (1 - fractions) * (height - 8), 1))

    def format_points(indices: Array, heights: Array) -> str:
        pairs = zip(indices.tolist(), heights[indices].tolist(), strict=True)
        return " ".join(f"{x}.5 {y:g}" for x, y in pairs)

    lows, highs, means = map(to_pixels, curve[:3])
    valid_indices = np.flatnonzero(~np.isnan(means))
    runs = [
        run
        for run in np.split(valid_indices, np.flatnonzero(np.diff(valid_indices) > 1) + 1)
        if len(run)
    ]
    body = ""
    if curve.zero is not None:
        body += _draw_path(f"M0 {to_pixels(np.array(curve.zero)):g}H{len(means)}", "#8888", 1)
    if (lows[valid_indices] != highs[valid_indices]).any():
        band = "".join(
            f"M{format_points(run, highs)} {format_points(run[::-1], lows)}z" for run in runs
        )
        body += f"<path d='{band}' {_format_stroke('#4a90e877', 1, '#4a90e855')}/>"
    return body + _draw_path(
        "".join(f"M{format_points(run, means)}h0" for run in runs), "#3080e0", 1.2
    )


def _draw_path(path: str, color: str, width: float) -> str:
    return f"<path d='{path}' {_format_stroke(color, width)}/>"


def _format_stroke(color: str, width: float, fill: str = "none") -> str:
    return (
        f"fill='{fill}' stroke='{color}' stroke-width='{width}' stroke-linecap='round' "
        "stroke-linejoin='round' vector-effect='non-scaling-stroke'"
    )


def _encode_bitmap(shades: Array, pixels: Array | None) -> str:
    palette_indices = (shades - ALL_SHADES.start).astype(np.uint8)
    if pixels is None:
        return _encode_data_uri("png", encode_indexed_png(palette_indices, _build_palette()))
    if (is_special := shades > BLANK).any():
        pixels = np.where(is_special[..., None], _build_palette()[palette_indices], pixels)
    if pixels[..., 3].min() < 255:
        return _encode_data_uri("png", encode_color_png(pixels))
    if shades.size <= MAX_LOSSLESS_PIXELS:
        return _encode_data_uri("png", encode_color_png(pixels[..., :3]))
    from PIL import Image

    Image.fromarray(pixels).convert("RGB").save(file := io.BytesIO(), "jpeg", quality=85)
    return _encode_data_uri("jpeg", file.getvalue())


def _encode_data_uri(image_format: str, data: bytes) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(data).decode()}"


@cache
def _build_palette() -> Array:
    return np.array(
        [(*rgb, round(alpha * 255)) for *rgb, alpha in map(to_rgba, ALL_SHADES)], np.uint8
    )


def encode_svg(width: float, height: float, body: str) -> str:
    svg = (
        f"<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' "
        f"preserveAspectRatio='none'>{body}</svg>"
    )
    # Labels are already quoted, and `quote` on the rest would take longer than the drawing.
    return "data:image/svg+xml," + svg.replace("#", "%23").replace("<", "%3C").replace(">", "%3E")
