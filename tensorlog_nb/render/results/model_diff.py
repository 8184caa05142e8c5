"""Rendering of a `ModelDiff`: its verdict, the local error along the layers, and the worst ones."""

import json
import math

import numpy as np

from ...analysis.model_diff.results import LayerDiff, ModelDiff
from ...arrays.axes import Axis
from ...arrays.tensor import Tensor
from ...text_formatting import format_count, format_list, truncate_text
from ..colormap import ColorScale
from ..components import render_distinct_names, render_name
from ..dispatch import register_renderer
from ..elements import (
    Collapsible,
    Element,
    Hints,
    Line,
    Metrics,
    Notice,
    NoticeLevel,
    Paragraph,
    Span,
    Table,
    render_note,
    render_section_title,
)
from ..screen import get_row_limit
from ..tensors.layout import TensorRenderOptions
from ..tensors.values import render_values
from .coverage import render_skipped_data
from .diff import MIN_REPORTED_SATURATION
from .tensor_diff import format_fraction, render_decibels, render_tensor_diff

MAX_LAYERS = 8
MAX_CHANNELS = 4
MAX_VERDICT_NAMES = 3


@register_renderer(ModelDiff, "Model diff")
def render_model_diff(diff: ModelDiff) -> list[Element]:
    reference, other = (render_name(name, 60) for name in diff.model_names)
    metrics: list[tuple[Line, str]] = [
        (_render_sqnr(diff.output_sqnr), "output SQNR"),
        ([f"{len(diff):,}"], "tensors compared"),
        ([format_fraction(diff.paired_fraction)], "of the layers paired"),
    ]
    elements: list[Element] = [
        Paragraph([[Span("Model diff", "title")], [reference, Span(" against ", "muted"), other]]),
        _render_verdict(diff),
        Metrics(metrics),
        *_render_local_errors(diff),
    ]
    if worst_layers := diff.ranked_layers[: get_row_limit(MAX_LAYERS)]:
        names = render_distinct_names([layer.name for layer in worst_layers], 52)
        elements.append(render_section_title("Largest local errors"))
        elements += [_render_layer_row(diff, layer, names[layer.name]) for layer in worst_layers]
    elements += render_skipped_data(diff.skipped)
    if worst_layers:
        name = json.dumps(worst_layers[0].name, ensure_ascii=False)
        commands = [f"diff[{name}]", "diff.rank_layers(10)", "diff.plot()"]
        elements.append(Hints("Next, with this as diff:", commands))
    return elements


@register_renderer(LayerDiff, "Layer diff")
def render_layer_diff(layer: LayerDiff) -> list[Element]:
    heading, *cumulative = render_tensor_diff(layer)
    title = render_section_title("Cumulative error")
    return [heading, *_render_layer_details(layer), title, *cumulative]


def _render_verdict(diff: ModelDiff) -> Notice:
    if (layer := diff.dominant_layer) is not None:
        return _render_cause(diff, layer)
    if math.isnan(diff.output_sqnr):
        return Notice("warning", "No outputs are paired.", "Their names and sizes differ.")
    output = f"The output's SQNR is {_format_sqnr(diff.output_sqnr)}"
    divergent = ""
    if names := [layer.name for layer in diff.divergent_layers]:
        divergent = f" Below the limit for rounding: {format_list(names, limit=MAX_VERDICT_NAMES)}."
    if diff.is_degraded and diff.limitations:
        text = f"{output}, and part of the computation is not isolated.{divergent}"
        return Notice("warning", "The cause of the error was not found.", text)
    if diff.is_degraded and not diff.ranked_layers:
        text = f"{output}, but no paired layer has a local error."
        return Notice("warning", "The cause of the error was not found.", text)
    if diff.is_degraded:
        text = f"{output}, and no layer explains that alone.{divergent}"
        advice = "Keep the worst layers in float first."
        return Notice("warning", "The error has no single cause.", f"{text} {advice}")
    level: NoticeLevel = "warning" if diff.skipped or divergent else "info"
    if diff.output_sqnr == math.inf:
        return Notice(level, "The paired outputs are equal.", f"No layer changes them.{divergent}")
    heading = "No layer degrades the output." if divergent else "No layer stands out."
    return Notice(level, heading, f"{output}, which rounding can explain.{divergent}")


def _render_cause(diff: ModelDiff, layer: LayerDiff) -> Notice:
    name = truncate_text(layer.name) + _format_origin(layer)
    original_sqnr, restored_sqnr = map(
        _format_sqnr, (diff.layerwise_output_sqnr, layer.restored_sqnr)
    )
    if ancestors := layer.unpaired_ancestors:
        heading = f"The error enters at {name}, or at an unpaired layer before it."
        unpaired = format_list(ancestors, limit=MAX_VERDICT_NAMES)
        text = f"The output's SQNR is {original_sqnr}. Unpaired: {unpaired}."
        return Notice("error", heading, text)
    text = f"Restoring this layer raises the output's SQNR from {original_sqnr} to {restored_sqnr}."
    if (fraction := layer.to_dict()["saturated"] or 0) >= MIN_REPORTED_SATURATION:
        text += f" {format_fraction(fraction)} of its values saturate."
    return Notice("error", f"{name} causes the error.", text)


def _render_local_errors(diff: ModelDiff) -> list[Element]:
    """Plot each layer's local error as a fraction of its signal, so that a fault is a peak."""
    if len(diff) < 3 or not diff.ranked_layers:
        return []
    sqnrs = np.array([layer.local_sqnr for layer in diff.entries.values()])
    percentages = 100 * 10 ** (-sqnrs.clip(min=0) / 20)
    tensor = Tensor(percentages, axes=(Axis(range(len(diff)), "layer"),)).show(kind="line")
    summary = tensor.summary()
    options = TensorRenderOptions(scale=ColorScale.from_extent(summary.extent))
    title = render_section_title("Local error along the layers, in % of the signal")
    return [title, *render_values(tensor, summary, options)]


def _render_layer_row(diff: ModelDiff, layer: LayerDiff, name: Span) -> Collapsible:
    heading: Line = [
        Span(f"#{list(diff).index(layer.name)} ", "muted"),
        name._replace(style="name strong red") if layer.name == diff.suspect else name,
        Span(f" {layer.type_name}{_format_origin(layer)} · ", "muted"),
        *_render_sqnr(layer.local_sqnr),
    ]
    return Collapsible(heading, _render_layer_details(layer), layer.name == diff.suspect)


def _render_layer_details(layer: LayerDiff) -> list[Element]:
    record = layer.to_dict()
    metrics: list[tuple[Line, str]] = [
        (_render_sqnr(layer.local_sqnr), "local SQNR"),
        (_render_sqnr(record["sqnr"]), "cumulative SQNR"),
    ]
    if layer.restored_sqnr is not None:
        metrics.append((_render_sqnr(layer.restored_sqnr), "output SQNR if restored"))
    if layer.saturated is not None:
        metrics.append(([format_fraction(record["saturated"])], "saturated"))
    elements: list[Element] = [Metrics(metrics)]
    if channels := layer.worst_channels[:MAX_CHANNELS]:
        rows: list[list[Line]] = [
            [[str(channel)], [format_fraction(fraction)], [render_decibels(sqnr)]]
            for channel, fraction, sqnr in channels
        ]
        elements.append(Table(["worst channel", "of the error", "SQNR, dB"], rows, [0, 1, 2]))
    if ancestors := layer.unpaired_ancestors:
        count = format_count(len(ancestors), "unpaired layer")
        elements.append(render_note(f"Includes {count}: {format_list(ancestors)}."))
    if layer.fused:
        count = format_count(len(layer.fused), "fused layer")
        elements.append(render_note(f"Includes {count}: {format_list(layer.fused)}."))
    return elements


def _format_origin(layer: LayerDiff) -> str:
    return f" in {truncate_text(layer.module_path)}" if layer.module_path else ""


def _render_sqnr(sqnr: float) -> Line:
    return [_format_sqnr(sqnr)]


def _format_sqnr(sqnr: float | None) -> str:
    if sqnr is None or math.isnan(sqnr):
        return "unknown"
    return "exact" if sqnr == math.inf else f"{sqnr:.1f} dB"
