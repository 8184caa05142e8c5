"""A tensor's statistics, as one line above its values and as a full numeric summary."""

import numpy as np

from ...arrays.device_array import DeviceArray
from ...arrays.extent import Extent
from ...arrays.non_dense import SparseTensor
from ...arrays.object_arrays import extract_non_finite, iter_fields
from ...arrays.slabs import iter_slabs
from ...arrays.spec import Array, FeatureInfo
from ...arrays.summary import Summary, is_real
from ...arrays.tensor import Tensor
from ...stats.histogram import ValueHistogram
from ...stats.sketches import SAMPLE_PER_COLUMN, SKETCH_BINS
from ..components import (
    render_histogram,
    render_non_finite_badges,
    render_number,
    render_range,
    render_type,
)
from ..dispatch import register_renderer
from ..elements import Element, Line, Paragraph, Span, render_note
from ..number_formatting import compute_precision, format_exact_number, format_number
from ..pooling import sample_values
from .layout import format_index


def compute_numeric_summary(tensor: Tensor) -> Summary | None:
    has_numbers = tensor.size and isinstance(tensor.dtype, np.dtype) and is_real(tensor.dtype)
    return tensor.summary() if has_numbers else None


def render_tensor_type(tensor: Tensor) -> Span:
    info = FeatureInfo(tensor.original_type, tensor.dims)
    return render_type(tensor.dtype, tensor.shape, info)


def render_tensor_statistics(tensor: Tensor, summary: Summary) -> list[Line]:
    extent = summary.extent
    phrases = [render_range(extent)]
    if tensor.dtype == bool:
        phrases = [[f"{summary.positive:,} true"], [f"{summary.zero:,} false"]]
    elif extent.min != extent.max:
        bars, is_sampled = render_tensor_histogram(tensor, summary, SAMPLE_PER_COLUMN)
        phrases += [
            [
                Span("mean ", "muted"),
                render_number(summary.mean, compute_precision(extent.min, extent.max)),
            ],
            [Span("std ", "muted"), render_number(summary.std)],
            [*bars, Span(" sampled", "muted")] if is_sampled else bars,
        ]
    if extent.non_finite:
        first_index = format_index(tensor, _find_first_non_finite(tensor))
        phrases.append(
            [*render_non_finite_badges(extent), Span(f" first at {first_index}", "muted")]
        )
    if summary.masked:
        phrases.append([Span(f"{summary.masked:,} masked", "badge missing")])
    return phrases


def render_non_finite_fields(tensor: Tensor) -> list[Line]:
    """Return the NaN and inf counts of a tensor that has no numeric summary, per field."""
    lines: list[Line] = []
    for name, field in iter_fields(tensor.array):
        values = extract_non_finite(field)
        if (extent := Extent.from_values(values.ravel())).non_finite:
            index = np.unravel_index(np.argmax(values != 0), values.shape)[: tensor.ndim]
            location = f"{f' in {name}' if name else ''} first at {format_index(tensor, index)}"
            lines.append([*render_non_finite_badges(extent), Span(location, "muted")])
    return lines


def render_tensor_histogram(
    tensor: Tensor, summary: Summary, sample_size: int
) -> tuple[Line, bool]:
    """Render a histogram of at most `sample_size` values, and return whether it is sampled."""
    if isinstance(tensor, SparseTensor):
        sample, stride = sample_values(tensor.values, sample_size)
        histogram = ValueHistogram.from_sample(summary.extent, sample, stride, SKETCH_BINS)
        zero_count = (tensor.size - len(tensor.values)) // stride
        histogram.counts[histogram.bins.get_bin_indices(np.zeros(1, tensor.dtype))] += min(
            zero_count, 2**56
        )
    else:
        sample, stride = sample_values(tensor.resident_array, sample_size)
        histogram = ValueHistogram.from_sample(summary.extent, sample, stride, SKETCH_BINS)
    return render_histogram(histogram), stride > 1


@register_renderer(Summary, "Summary")
def render_summary(summary: Summary) -> list[Element]:
    return [
        Paragraph([[Span(f"{label} ", "muted"), text] for label, text in texts.items()])
        for texts in (_format_counts(summary), _format_moments(summary))
        if texts
    ]


def render_numeric_summary(tensor: Tensor) -> list[Element]:
    if not (summary := compute_numeric_summary(tensor)):
        return [render_note("There is no numeric summary, since there are no real numbers.")]
    return render_summary(summary)


def _find_first_non_finite(tensor: Tensor) -> list[int]:
    if isinstance(tensor, SparseTensor):
        return list(min(tensor.coordinates[:, ~np.isfinite(tensor.values)].T.tolist()))
    values: Array | DeviceArray = tensor.resident_array
    if isinstance(values, DeviceArray):
        return list(map(int, np.unravel_index(values.find_first_non_finite(), tensor.shape)))
    flat_index = 0
    for slab in iter_slabs(values):
        finite = np.ma.filled(np.isfinite(slab), True)
        if not finite.all():
            flat_index += int(finite.argmin())
            break
        flat_index += slab.size
    return list(map(int, np.unravel_index(flat_index, tensor.shape)))


def _format_counts(summary: Summary) -> dict[str, str]:
    labels = {"nan": "NaN", "neg": "negative", "pos": "positive"}
    return {
        labels.get(key, key): f"{count:,}"
        for key, count in summary.to_dict().items()
        if key not in ("min", "max", "mean", "std") and (count or key == "total")
    }


def _format_moments(summary: Summary) -> dict[str, str]:
    if summary.to_dict().get("min") is None:
        return {}
    return {
        "min": format_exact_number(summary.min),
        "max": format_exact_number(summary.max),
        "mean": format_number(summary.mean, 7),
        "std": format_number(summary.std, 7),
    }
