"""Rendering of a `TensorDiff`: its metrics, both sides and their difference."""

import numpy as np

from ...analysis.diff.error_statistics import ElementLocation, compute_differences
from ...analysis.diff.results import TensorDiff
from ...arrays.axes import Axis, format_subscript
from ...arrays.tensor import Tensor
from ...text_formatting import truncate_text
from ..colormap import ColorScale
from ..components import render_name, render_number, render_type
from ..dispatch import register_renderer
from ..elements import Element, Line, Metrics, Notice, Paragraph, Span, render_note
from ..tensors.layout import TensorRenderOptions
from ..tensors.values import render_values
from .coverage import render_skipped_data

# The maximum rows and columns of a heat map, and the length of a row of numbers.
MAX_SIDE = 100
MAX_LENGTH = 12
MAX_NUMBERS = 36
SIDE_NAMES = ("reference", "other", "difference")


@register_renderer(TensorDiff, "Tensor diff")
def render_tensor_diff(tensor: TensorDiff) -> list[Element]:
    reference, other = tensor.operands
    record, errors = tensor.to_dict(), tensor.errors
    types = [render_type(side.dtype, side.shape, side.info) for side in (reference, other)]
    names = dict.fromkeys([tensor.name, tensor.sides.names[tensor.name]])
    heading = Paragraph(
        [
            [render_name(" / ".join(names), 80, "title")],
            [types[0], Span(" against ", "muted"), types[1]],
        ]
    )
    mismatch_span = Span(f"{errors.mismatched:,}", "red" if errors.mismatched else "green")
    entries: list[tuple[Line, str]] = [([mismatch_span], f"of {errors.count:,} values mismatched")]
    if errors.non_finite:
        location = format_location(tensor, errors.first_non_finite)
        entries.append(([Span(f"{errors.non_finite:,}", "red")], f"differ in NaN or inf{location}"))
    if errors.noise:
        entries += [
            ([render_decibels(errors.sqnr), " dB"], "SQNR"),
            ([render_cosine(errors.cosine)], "cosine"),
            (
                [render_number(record["max_abs"])],
                "max abs" + format_location(tensor, errors.max_abs_location),
            ),
            (
                [render_number(record["max_rel"])],
                "max rel" + format_location(tensor, errors.max_rel_location),
            ),
        ]
    if tensor.saturated:
        entries.append(([Span(format_fraction(record["saturated"]), "red")], "saturated"))
    return [
        heading,
        Metrics(entries),
        *render_rearrangement_notices(tensor),
        *render_skipped_data(tensor.skipped),
        *_render_worst_plane(tensor),
    ]


def render_rearrangement_notices(tensor: TensorDiff) -> list[Element]:
    if tensor.rearrangement is None:
        return []
    title = f"The values of {truncate_text(tensor.name)} have another layout:"
    return [Notice("warning", title, f"{tensor.rearrangement}.")]


def _render_worst_plane(tensor: TensorDiff) -> list[Element]:
    """Render the plane of the two longest axes that contains the worst error."""
    reference, other = tensor.operands
    shape, worst_location = reference.shape, tensor.worst
    if not (worst_location and reference.size):
        return []
    longest_axes = sorted(range(len(shape)), key=lambda axis: -shape[axis])[:2]
    plane_axes = sorted(axis for axis in longest_axes if shape[axis] > 1)
    max_length = MAX_SIDE if len(plane_axes) == 2 else MAX_LENGTH
    window = [
        _get_window(index, length, max_length if axis in plane_axes else 1)
        for axis, (index, length) in enumerate(zip(worst_location.tensor_index, shape, strict=True))
    ]
    flat_indices = np.ravel_multi_index(np.ix_(*window), shape) if shape else 0
    flat_indices = np.atleast_1d(flat_indices)
    first, second = reference.take(flat_indices), other.take(flat_indices)
    difference = compute_differences(first, second)
    if is_complex := difference.dtype.kind == "c":
        first, second, difference = map(np.abs, (first, second, difference))
    if difference.dtype == object:
        # No dtype represents both sides and their difference exactly.
        index = np.array([np.ravel_multi_index(worst_location.tensor_index, shape) if shape else 0])
        return [
            render_note(
                f"The two values are {reference.take(index)[0]} and {other.take(index)[0]}."
            )
        ]
    is_inexact = reference.is_inexact or other.is_inexact
    dtype = np.result_type(first, second, np.float32) if is_inexact else np.int64
    with np.errstate(over="ignore"):
        sides = [first, second, difference]
        stacked_sides = np.ma.stack(sides) if np.ma.is_masked(difference) else np.stack(sides)
        stacked_sides = stacked_sides.astype(dtype)
    axes = [Axis(indices, number=axis) for axis, indices in enumerate(window)] or [Axis(range(1))]
    plane = Tensor(stacked_sides, axes=(Axis(range(3), "side", SIDE_NAMES), *axes))
    plane = plane.show(kind="numbers" if first.size <= MAX_NUMBERS else "heatmap")
    summary = plane.summary()
    elements = render_values(
        plane, summary, TensorRenderOptions(scale=ColorScale.from_extent(summary.extent))
    )
    if is_complex:
        elements.append(render_note("Complex values are shown by their moduli."))
    if first.size == reference.size and len(tensor.sides.positions) == 1:
        return elements
    subscript = tuple(
        indices[0]
        if axis not in plane_axes
        else slice(None)
        if len(indices) == shape[axis]
        else slice(indices.start, indices.stop)
        for axis, indices in enumerate(window)
    )
    suffix = (
        f" of observation {worst_location.observation:,}" if len(tensor.sides.positions) > 1 else ""
    )
    return [
        *elements,
        render_note(
            f"This is {format_subscript(subscript)}{suffix}, which contains the worst error."
        ),
    ]


def _get_window(index: int, length: int, max_length: int) -> range:
    start = max(0, min(index - max_length // 2, length - max_length))
    if max_length == MAX_SIDE and index < start - start % 10 + max_length:
        # A round start gives round labels.
        start -= start % 10
    return range(length)[start : start + max_length]


def format_location(tensor: TensorDiff, location: ElementLocation | None) -> str:
    if location is None:
        return ""
    index = f", at {list(location.tensor_index)}" if location.tensor_index else ""
    if len(tensor.sides.positions) > 1:
        return f"{index} in observation {location.observation:,}"
    return index


def render_decibels(sqnr: float) -> Span:
    return Span(f"{sqnr:.1f}")


def render_cosine(cosine: float) -> Span:
    return Span(f"{cosine:.5f}", "", repr(cosine))


def format_fraction(fraction: float) -> str:
    """Format a percentage that is 0% or 100% only if it is exactly so."""
    if 0 < fraction < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < fraction < 1 else f"{fraction:.1%}"
