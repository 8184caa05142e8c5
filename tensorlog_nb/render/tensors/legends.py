"""Legends and notes under a picture."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ...arrays.extent import Extent
from ...arrays.spec import Array
from ...arrays.tensor import Tensor
from ...text_formatting import format_list
from ..colormap import (
    BLANK,
    LINEAR_LEVELS,
    MASKED,
    MIXED,
    NAN,
    NEGATIVE_INF,
    POSITIVE_INF,
    ColorScale,
)
from ..components import join_with_spaces, render_number
from ..elements import ColorRamp, Element, Inline, Line, Paragraph, Span
from ..number_formatting import compute_precision, format_number
from ..pooling import ZeroLines
from .layout import PanelLayout, format_axis_label, format_index

MAX_LISTED_OUTLIERS = 3

_KEYS = {
    NAN: Span("NaN", "badge nan"),
    POSITIVE_INF: Span("inf", "badge inf"),
    NEGATIVE_INF: Span("-inf", "badge negative-inf"),
    MIXED: Span("mixed", "badge mixed"),
    MASKED: Span("masked", "badge missing"),
}


def render_legend(lines: Iterable[Line]) -> list[Element]:
    phrases = [line for line in lines if line]
    return [Paragraph(phrases, "legend")] if phrases else []


def render_special_keys(shades: Array) -> Line:
    special_shades = shades[shades > BLANK]
    return join_with_spaces(
        [key for shade, key in _KEYS.items() if special_shades.size and shade in special_shades]
    )


def render_color_scale(scale: ColorScale, extent: Extent) -> Line:
    if extent.min is None:
        return []
    digits = compute_precision(scale.low, scale.high)
    first, last = scale.to_shades(np.array([scale.low, scale.high])).tolist()
    stops = [(first, scale.low), (last, scale.high)]
    if scale.knee:
        knees = [(side * LINEAR_LEVELS, scale.origin + side * scale.knee) for side in (-1, 1)]
        stops[1:1] = [(shade, value) for shade, value in knees if first < shade < last]
    line: list[Inline] = [render_number(scale.low, digits)]
    for (start, _), (stop, value) in pairwise(stops):
        is_logarithmic = bool(scale.knee) and max(abs(start), abs(stop)) > LINEAR_LEVELS
        line += [ColorRamp(start, stop, is_short=is_logarithmic), render_number(value, digits)]
    if scale.knee:
        line.append(Span("(short segments are logarithmic)", "muted"))
    if extent.min < scale.low or extent.max > scale.high:
        line.append(Span("(values outside are clipped)", "muted"))
    return join_with_spaces(line)


def render_pooling_note(
    layout: PanelLayout, steps: Sequence[int], *, is_line: bool, is_mask: bool
) -> Line:
    if max(steps) == 1:
        return []
    if is_line:
        return [f"mean (line) and range (band) of every {steps[2]:,} values"]
    block = f"{steps[2]:,}" if layout.rows is None else f"{steps[1]:,} × {steps[2]:,}"
    if is_mask:
        return [f"each cell covers {block} values, and is pale if they differ"]
    return [f"per {block} values: any NaN, inf or outlier, else the dominant sign's largest"]


def render_outliers(
    tensor: Tensor, indices: Sequence[tuple[Any, ...]], *, is_circled: bool
) -> Line:
    texts = [
        f"{format_number(tensor.resident_array[index], 6)} at {format_index(tensor, index)}"
        for index in indices[:MAX_LISTED_OUTLIERS]
    ]
    suffix = (
        f" and {len(indices) - MAX_LISTED_OUTLIERS} more"
        if len(indices) > MAX_LISTED_OUTLIERS
        else ""
    )
    return [
        Span("○ outliers: " if is_circled else "outliers: ", "muted"),
        ", ".join(texts) + suffix,
    ]


def render_zero_lines(layout: PanelLayout, zero_lines: ZeroLines) -> list[Line]:
    phrases: list[Line] = []
    for axis_number, flags in zip((layout.rows, layout.columns), zero_lines, strict=True):
        axis, positions = layout.get_axis(axis_number), np.flatnonzero(flags.any(0))
        if len(positions):
            labels = [format_axis_label(axis, position) for position in positions[:8].tolist()]
            qualifier = "" if flags[:, positions].all() else " in some panels"
            text = f"{axis.title} at {format_list(labels, len(positions))}"
            phrases.append([Span(f"all zero{qualifier}: ", "muted"), text])
    return phrases
