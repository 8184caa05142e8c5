"""Rendering of a `Diff`: its verdict, and the error of each tensor."""

import json
import math

from ...analysis.diff.error_statistics import ElementLocation
from ...analysis.diff.inputs import is_in_memory
from ...analysis.diff.results import Diff, TensorDiff
from ...core.view import View
from ...text_formatting import format_count, format_list, truncate_text
from ..components import format_view_title, render_distinct_names, render_name, render_number
from ..dispatch import register_renderer
from ..elements import (
    Element,
    Hints,
    Line,
    Meter,
    Metrics,
    Notice,
    Paragraph,
    Span,
    Table,
    drop_empty_columns,
    render_note,
)
from ..screen import get_row_limit
from .coverage import render_skipped_data
from .tensor_diff import (
    SIDE_NAMES,
    format_fraction,
    format_location,
    render_cosine,
    render_decibels,
    render_rearrangement_notices,
    render_tensor_diff,
)

MAX_ROWS = 24
MAX_NOTICES = 3
MIN_REPORTED_SATURATION = 0.02


@register_renderer(Diff, "Diff", lambda result: result.logs)
def render_diff(diff: Diff) -> list[Element]:
    heading = _render_heading(diff)
    if len(diff) == 1 and not diff.skipped:
        (tensor,) = diff.values()
        return [heading, *_render_unscaled_notice(diff), *render_tensor_diff(tensor)]
    rearrangements = [
        notice for tensor in diff.values() for notice in render_rearrangement_notices(tensor)
    ]
    elements: list[Element] = [
        heading,
        _render_metrics(diff),
        *_render_unscaled_notice(diff),
        *_render_verdict(diff),
        *_render_summaries_notice(diff),
        *rearrangements[:MAX_NOTICES],
        *render_skipped_data(diff.skipped),
        *_render_tensor_table(diff),
    ]
    if any(tensor.errors.mismatched for tensor in diff.values()):
        worst_name = min(diff.layers, key=lambda name: diff[name].errors.sqnr)
        name = json.dumps(worst_name if diff.suspect is None else diff.suspect, ensure_ascii=False)
        commands = [f"diff[{name}]", "diff.plot()", "diff.to_pandas()"]
        elements.append(Hints("Next, with this as diff:", commands))
    return elements


def _render_heading(diff: Diff) -> Paragraph:
    def render_title(view: View, side: str) -> Span:
        has_title = not is_in_memory(view) and len(view.files)
        return render_name(format_view_title(view) if has_title else side, 60)

    reference, other = map(render_title, diff.logs, SIDE_NAMES, strict=False)
    limits = "rtol {:g}, atol {:g}".format(*diff.tolerance.resolve_defaults(exact=False))
    if any(tensor.rounding_sqnr == math.inf for tensor in diff.values()):
        integer_limits = diff.tolerance.resolve_defaults(exact=True)
        limits += "; for integers {:g} and {:g}".format(*integer_limits)
    sides: Line = [reference, Span(" against ", "muted"), other]
    return Paragraph([[Span("Diff", "title")], sides, [Span(limits, "muted")]])


def _render_metrics(diff: Diff) -> Metrics:
    tensors = diff.layers.values()
    mismatched_count = sum(tensor.errors.mismatched > 0 for tensor in tensors)
    style = "red" if mismatched_count else "green" if diff.matches else ""
    entries: list[tuple[Line, str]] = [
        (
            [Span(f"{mismatched_count:,}", style)],
            f"of {format_count(len(tensors), 'tensor')} mismatched",
        )
    ]
    if diff.paired != 1:
        entries.append(([f"{diff.paired:,}"], "observations"))
    lowest_sqnr = min((tensor.errors.sqnr for tensor in tensors), default=math.inf)
    if non_finite_count := sum(tensor.errors.non_finite > 0 for tensor in tensors):
        entries.append(([Span(f"{non_finite_count:,}", "red")], "differ in NaN or inf"))
    elif math.isfinite(lowest_sqnr):
        entries.append(([render_decibels(lowest_sqnr), " dB"], "lowest SQNR"))
    if diff.unpaired:
        entries.append(([Span(f"{len(diff.unpaired):,}", "red")], "not paired"))
    return Metrics(entries)


def _render_unscaled_notice(diff: Diff) -> list[Element]:
    if not (names := [name for name, tensor in diff.items() if tensor.is_unscaled]):
        return []
    text = (
        f"The stored integers of {format_list(names, limit=3)} were compared without a scale. "
        "To dequantize them, use log.with_quantization(scales) or --quantization."
    )
    return [Notice("warning", "One side appears to be quantized.", text)]


def _render_summaries_notice(diff: Diff) -> list[Element]:
    summarized_names = {name.rpartition(".")[0] for name in diff.summaries}
    if diff.matches or not (missing_names := summarized_names.difference(diff)):
        return []
    subject = format_count(len(missing_names), "tensor")
    text = (
        f"The logs contain only summary statistics of {subject}, "
        "which cannot locate an error. Use tl.diff_models, or record both models with "
        "tl.watch(model, path, keep=True, steps=0)."
    )
    return [Notice("warning", "Not every layer's output was recorded.", text)]


def _render_verdict(diff: Diff) -> list[Element]:
    if diff.matches:
        return [Notice("info", "They match.", "Every value is within the tolerance.")]
    if diff.suspect is not None:
        return [_render_suspect(diff, diff[diff.suspect])]
    mismatched_tensors = [
        tensor
        for name, tensor in diff.items()
        if tensor.errors.mismatched and not tensor.is_unscaled and name not in diff.summaries
    ]
    if not mismatched_tensors:
        return []
    worst_tensor = min(mismatched_tensors, key=lambda tensor: tensor.errors.sqnr)
    name, sqnr = truncate_text(worst_tensor.name), worst_tensor.errors.sqnr
    text = f"The SQNR is lowest at {name}, with {sqnr:.1f} dB. "
    if diff.is_ordered:
        text += (
            f"The first mismatch is at {truncate_text(mismatched_tensors[0].name)}, "
            "and no drop is both lasting and larger than rounding explains."
        )
    else:
        text += "The tensors have no execution order, so they are ranked by SQNR."
    return [Notice("info", "No tensor stands out.", text)]


def _render_suspect(diff: Diff, tensor: TensorDiff) -> Notice:
    errors, layers = tensor.errors, list(diff.layers.values())
    position = layers.index(tensor)
    peers = layers[:position] if diff.is_ordered else layers[:position] + layers[position + 1 :]
    peer_sqnrs = [peer.errors.sqnr for peer in peers if peer.errors.mismatched]
    if errors.non_finite:
        location = format_location(tensor, errors.first_non_finite)
        text = f"A NaN or an infinity is on one side only{location}."
    elif not peer_sqnrs:
        rank = "first" if diff.is_ordered else "only one"
        text = f"It is the {rank} to mismatch, and its SQNR is {errors.sqnr:.1f} dB."
    elif not diff.is_ordered:
        text = f"Its SQNR is {errors.sqnr:.1f} dB, and the next lowest is {min(peer_sqnrs):.1f} dB."
    elif min(peer_sqnrs) > errors.sqnr:
        text = (
            f"Its SQNR is {errors.sqnr:.1f} dB, and the lowest before it is "
            f"{min(peer_sqnrs):.1f} dB."
        )
    else:
        text = f"Its SQNR is {errors.sqnr:.1f} dB. Later tensors recover from each earlier drop."
    if (
        tensor.saturated
        and (fraction := tensor.saturated / errors.count) >= MIN_REPORTED_SATURATION
    ):
        text += f" {format_fraction(fraction)} of its values saturate, so its scale is too small."
    name = truncate_text(tensor.name)
    return Notice(
        "error", f"The error enters at {name}." if diff.is_ordered else f"{name} stands out.", text
    )


def _render_tensor_table(diff: Diff) -> list[Element]:
    """Render all tensors, or in a long diff the suspect's neighbors and the worst of the rest."""
    row_limit = get_row_limit(MAX_ROWS)
    tensors = list((diff if len(diff) <= row_limit else diff.layers).values())
    neighbors = range(0)
    if diff.suspect is not None and diff.is_ordered:
        position = tensors.index(diff[diff.suspect])
        neighbors = range(position - MAX_ROWS // 4, position + MAX_ROWS // 4 + 1)

    def get_priority(index: int) -> tuple[bool, bool, bool, float]:
        errors = tensors[index].errors
        return index not in neighbors, not errors.non_finite, not errors.mismatched, errors.sqnr

    indices = sorted(range(len(tensors)), key=get_priority)[:row_limit]
    if diff.is_ordered:
        indices.sort()
    if len(indices) < len(tensors):
        indices = [index for index in indices if tensors[index].worst or index in neighbors]
    if not (visible_tensors := [tensors[index] for index in indices]):
        return []
    max_sqnr = max([40.0, *filter(math.isfinite, (tensor.errors.sqnr for tensor in tensors))])
    names = render_distinct_names([tensor.name for tensor in visible_tensors], 44)
    rows = [
        _render_row(tensor, names[tensor.name], max_sqnr, is_suspect=tensor.name == diff.suspect)
        for tensor in visible_tensors
    ]
    if len(visible_tensors) < len(tensors) and diff.is_ordered:
        rows = [
            {"#": [Span(str(index), "muted")]} | row
            for index, row in zip(indices, rows, strict=True)
        ]
    titles, cells = drop_empty_columns(rows)
    numeric_columns = [
        index for index, title in enumerate(titles) if title not in ("tensor", "", "at")
    ]
    table = Table(titles, cells, numeric_columns)
    if len(visible_tensors) == len(diff):
        return [table]
    if len(visible_tensors) == len(tensors):
        return [table, render_note(f"{len(diff) - len(tensors):,} summaries are not shown.")]
    selection = "those near the suspect, and the worst" if neighbors else "the worst"
    return [
        table,
        render_note(f"These are {len(visible_tensors)} of {len(tensors):,} tensors: {selection}."),
    ]


def _render_row(
    tensor: TensorDiff, name: Span, max_sqnr: float, *, is_suspect: bool
) -> dict[str, Line]:
    record, errors = tensor.to_dict(), tensor.errors
    has_error, location = bool(errors.noise), errors.max_abs_location
    sqnr: Line = [render_decibels(errors.sqnr)] if has_error else [Span("equal", "muted")]
    fraction = min(1, max(0, errors.sqnr / max_sqnr))
    if errors.non_finite:
        sqnr, fraction = [Span(f"{errors.non_finite:,} NaN or inf", "badge nan")], 0
    mismatch_text = format_fraction(errors.mismatched / (errors.count or 1))
    return {
        "tensor": [name._replace(style="name strong red") if is_suspect else name],
        "SQNR, dB": sqnr,
        "": [Meter(fraction)],
        "cosine": [render_cosine(errors.cosine)] if has_error else [],
        "mismatched": [Span(mismatch_text, "", f"{errors.mismatched:,}")]
        if errors.mismatched
        else [],
        "saturated": [format_fraction(record["saturated"])] if tensor.saturated else [],
        "max abs": [render_number(record["max_abs"], 3)] if has_error else [],
        "at": [Span(_format_index(tensor, location), "muted")] if location else [],
        "max rel": [render_number(record["max_rel"], 3)] if has_error else [],
    }


def _format_index(tensor: TensorDiff, location: ElementLocation) -> str:
    index = str(list(location.tensor_index)) if location.tensor_index else ""
    return f"{location.observation}: {index}" if len(tensor.sides.positions) > 1 else index
