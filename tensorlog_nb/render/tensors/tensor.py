"""Rendering of a tensor: a line of statistics, notes on its origin, and its values."""

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np

from ...arrays.non_dense import PlaceholderTensor, SparseTensor
from ...arrays.quantization import Quantization
from ...arrays.spec import Array
from ...arrays.summary import Summary
from ...arrays.tensor import Tensor
from ...query.ranges import Highlight
from ...text_formatting import format_list, truncate_text
from ..colormap import ColorScale
from ..components import (
    render_bytes_as_text,
    render_name,
    render_non_finite_badges,
    render_number,
    render_problems,
    render_range,
)
from ..dispatch import register_renderer
from ..elements import Element, Line, Paragraph, Span, render_note
from ..number_formatting import format_exact_number, format_number
from ..screen import screen
from ..text.writer import to_text
from .heat_maps import compute_cell_steps
from .layout import TensorRenderOptions
from .panels import MAX_FACETS
from .summary import (
    compute_numeric_summary,
    render_non_finite_fields,
    render_tensor_statistics,
    render_tensor_type,
)
from .values import render_values

MAX_NON_NUMERIC_VALUES = 20


@register_renderer(Tensor, "Tensor")
def render_tensor(tensor: Tensor, options: TensorRenderOptions | None = None) -> list[Element]:
    options, summary = options or TensorRenderOptions(), compute_numeric_summary(tensor)
    return [
        *_render_heading(tensor, summary, options.highlight),
        *_render_body(tensor, summary, options),
    ]


def render_tensor_heading(tensor: Tensor, highlight: Highlight | None) -> list[Element]:
    return _render_heading(tensor, compute_numeric_summary(tensor), highlight)


@register_renderer(PlaceholderTensor, "Placeholder")
def render_placeholder(tensor: Tensor) -> list[Element]:
    return [
        Paragraph([*_render_title(tensor), [Span("no values", "muted")], *_render_notes(tensor)])
    ]


def format_unread_tensor(tensor: Tensor) -> str:
    """Describe a huge tensor without reading its values."""
    unread_note = [f"{tensor.size:,} values, not read here; print() it for their range and any NaN"]
    heading = Paragraph([*_render_title(tensor), unread_note])
    return to_text([heading, *render_problems(tensor.origin.problems)], screen.columns)


@register_renderer(SparseTensor, "Sparse")
def render_sparse(tensor: SparseTensor) -> list[Element]:
    percent = format_number(100 * len(tensor.values) / max(tensor.size, 1), 2)
    sparsity_text = f"sparse, {len(tensor.values):,} stored ({percent}%)"
    summary = compute_numeric_summary(tensor)
    statistics = render_tensor_statistics(tensor, summary) if summary else []
    elements = [
        Paragraph([*_render_title(tensor), [sparsity_text], *statistics, *_render_notes(tensor)]),
        *_render_gradient(tensor),
    ]
    if not tensor.size:
        return elements
    corner = _slice_first_panels(tensor)
    *leading_shape, height, width = 1, 1, *corner.shape
    steps = [
        *[1] * len(leading_shape),
        *compute_cell_steps(math.prod(leading_shape), height, width),
    ][2:]
    cells = _max_pool_sparse(corner, steps)
    options = TensorRenderOptions(is_pooled=math.prod(steps) > 1)
    elements += _render_body(cells, compute_numeric_summary(cells), options)
    if options.is_pooled:
        block = " × ".join(f"{step:,}" for step in steps[-2:])
        elements.append(
            render_note(f"Each cell is the largest of {block} values, at the index of the first.")
        )
    if corner is not tensor:
        elements.append(
            render_note(f"Only {corner.name} is drawn. Slice the tensor to see the other panels.")
        )
    return elements


def _render_title(tensor: Tensor) -> list[Line]:
    name: list[Line] = [[render_name(tensor.name, 80, "title")]] if tensor.name else []
    return [*name, [render_tensor_type(tensor)]]


def _render_heading(
    tensor: Tensor, summary: Summary | None, highlight: Highlight | None
) -> list[Element]:
    array, phrases = tensor.resident_array, _render_title(tensor)
    if not array.size:
        phrases.append([Span("empty", "muted")])
    elif summary and array.size == 1:
        phrases.append([_render_scalar(array.flat[0])])
    elif summary:
        phrases += render_tensor_statistics(tensor, summary)
    else:
        phrases += render_non_finite_fields(tensor)
    if summary and summary.masked and tensor.mask_hides_values:
        masked_extent = Summary.from_values(np.asarray(array)[np.ma.getmaskarray(array)]).extent
        if masked_extent.non_finite:
            phrases.append(
                [*render_non_finite_badges(masked_extent), Span(" under the mask", "muted")]
            )
    phrases += _render_notes(tensor)
    elements: list[Element] = [Paragraph(phrases), *render_problems(tensor.origin.problems)]
    if not tensor.quantization and (text := render_bytes_as_text(array)):
        elements.append(Paragraph([text]))
    elements += _render_gradient(tensor)
    return [*elements, _render_highlight_count(array, highlight)] if highlight else elements


def _render_scalar(value: Any) -> Span:
    if value is np.ma.masked:
        return Span("masked", "badge missing")
    return (
        Span(format_exact_number(value), "strong") if np.isfinite(value) else render_number(value)
    )


def _render_notes(tensor: Tensor) -> list[Line]:
    """Describe how the values were dequantized or widened, and the framework's attributes."""
    texts = []
    if tensor.stored is not None:
        texts.append(f"dequantized from {tensor.original_type or tensor.stored.dtype}")
    elif re.fullmatch(r"qu?int\w+|[IT]?Q\d\w*|\w+FP4|\w+Tensor", tensor.original_type):
        texts.append(f"dequantized from {tensor.original_type}")
    elif tensor.original_type not in ("", str(tensor.dtype)):
        texts.append(f"widened from {tensor.original_type} to {tensor.dtype}")
    if quantization := tensor.quantization:
        offset = "zero point" if tensor.original_type.startswith("q") else "offset"
        texts = [
            f"{texts[0] if texts else 'quantized'}, {_format_quantization(quantization, offset)}"
        ]
    phrases: list[Line] = [[Span(text, "muted")] for text in texts]
    if tensor.stored is not None:
        phrases.append(
            [Span("stored ", "muted"), *render_range(Summary.from_values(tensor.stored).extent)]
        )
    return phrases + [[Span(text, "muted")] for text in (*tensor.notes, tensor.remark) if text]


def _render_gradient(tensor: Tensor) -> list[Element]:
    if tensor.grad is None or not (summary := compute_numeric_summary(tensor.grad)):
        return []
    return [
        Paragraph([[Span(".grad", "name strong")], *render_tensor_statistics(tensor.grad, summary)])
    ]


def _format_quantization(quantization: Quantization, offset_term: str) -> str:
    def format_limits(values: Any) -> str:
        return " to ".join(
            dict.fromkeys(format_number(reduction(values), 7) for reduction in (np.min, np.max))
        )

    axis_note = (
        f", per index of axis {quantization.axis}"
        if max(map(np.size, quantization[:2])) > 1
        else ""
    )
    return (
        f"scale {format_limits(quantization.scale)}, {offset_term} "
        f"{format_limits(quantization.offset)}{axis_note}"
    )


def _render_highlight_count(array: Array, highlight: Highlight) -> Paragraph:
    count = highlight.count_matches(array)
    percentage = f" ({count / array.size:.2%})" if array.size else ""
    count_label = Span(f"{count:,} of {array.size:,}{percentage}", "strong picked")
    return Paragraph([[count_label, Span(f" highlighted in {highlight.description}", "muted")]])


def _render_body(
    tensor: Tensor, summary: Summary | None, options: TensorRenderOptions
) -> list[Element]:
    if summary:
        return render_values(tensor, summary, options) if tensor.size > 1 else []
    if tensor.dtype.kind == "c" and tensor.dtype.itemsize <= 16 and tensor.size > 1:
        return [
            *(_render_first_values(tensor) if tensor.size <= MAX_NON_NUMERIC_VALUES else []),
            *_render_complex(tensor, options),
        ]
    return _render_first_values(tensor) if tensor.size else []


def _render_complex(tensor: Tensor, options: TensorRenderOptions) -> list[Element]:
    with np.errstate(all="ignore"):
        magnitude = tensor._replace_attributes(array=np.abs(tensor.array))
        angles = np.arctan2(tensor.array.imag, tensor.array.real)
    phase = tensor._replace_attributes(
        array=angles, display_options=tensor.display_options._replace(limits=None)
    )
    pi = angles.dtype.type(np.pi)
    magnitude_summary = magnitude.summary()
    return [
        Paragraph(
            [
                [Span("magnitude", "strong")],
                *render_tensor_statistics(magnitude, magnitude_summary),
            ],
            "section",
        ),
        *render_values(magnitude, magnitude_summary, options),
        Paragraph([[Span("phase", "strong")], [Span("in radians", "muted")]], "section"),
        *render_values(phase, phase.summary(), replace(options, scale=ColorScale(-pi, pi))),
    ]


def _render_first_values(tensor: Tensor) -> list[Element]:
    """List the first values of a tensor of strings or objects, which have no color scale."""
    paragraph = Paragraph(
        [[truncate_text(str(value))] for value in tensor.array.flat[:MAX_NON_NUMERIC_VALUES]]
    )
    elements: list[Element] = [paragraph]
    if tensor.ndim == 2 and (labels := tensor.axes[1].labels):
        elements.insert(0, render_note(f"Columns: {format_list(labels)}"))
    if tensor.size > MAX_NON_NUMERIC_VALUES:
        elements.append(
            render_note(f"These are the first {MAX_NON_NUMERIC_VALUES} of {tensor.size:,}.")
        )
    return elements


def _slice_first_panels(tensor: SparseTensor) -> SparseTensor:
    if math.prod(tensor.shape[:-2]) <= MAX_FACETS:
        return tensor
    key: list[slice] = []
    remaining_count = MAX_FACETS
    for length in reversed(tensor.shape[:-2]):
        key.insert(0, slice(min(length, remaining_count)))
        remaining_count //= min(length, remaining_count)
    corner = tensor._replace_attributes(name=tensor.name or "tensor").get_slice(tuple(key))
    assert isinstance(corner, SparseTensor)
    return corner


def _max_pool_sparse(tensor: SparseTensor, steps: list[int]) -> Tensor:
    axes = tuple(
        axis.select_positions(slice(None, None, step))
        for axis, step in zip(tensor.axes, steps, strict=True)
    )
    # The last value assigned to a cell wins, and NaN sorts last.
    order = np.argsort(np.abs(tensor.values.astype(complex)), kind="stable")
    coordinates = tensor.coordinates[:, order] // np.array(steps, np.int64)[:, None]
    return tensor._replace_attributes(
        coordinates=coordinates, values=tensor.values[order], _axes=axes
    ).to_dense()
