"""Inline elements and phrases that several renderers share."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from ..arrays.extent import Extent
from ..arrays.spec import Array, FeatureInfo
from ..core.advisors import get_roles
from ..core.catalog import Field, Key
from ..core.view import View
from ..demangling import format_context_name
from ..errors import Problem
from ..formats.watch_files import find_run_path
from ..redaction import redact_home
from ..stats.histogram import ValueHistogram
from ..text_formatting import format_count, truncate_text
from .elements import Element, Inline, InlineHistogram, Line, Notice, Span, render_note
from .number_formatting import compute_precision, format_exact_number, format_number, format_shape
from .screen import get_row_limit, is_rendering_report

MAX_PROBLEMS = 3
MAX_TEXT_BYTES = 1 << 16


def render_problems(problems: Sequence[Problem]) -> list[Notice]:
    notices = [
        Notice("error", _get_problem_title(problem), str(problem))
        for problem in problems[: get_row_limit(MAX_PROBLEMS)]
    ]
    if omitted_problems := problems[len(notices) :]:
        notices.append(Notice("error", f"{len(omitted_problems):,} more", "in log.problems."))
    return notices


def _get_problem_title(problem: Problem) -> str:
    return "Truncated." if problem.truncated else "Corrupt." if problem.byte_offset else "Skipped."


def _redact_if_report(path: str) -> str:
    """Redact the home directory before truncation, which would leave part of it unrecognizable."""
    return redact_home(path) if is_rendering_report() else path


def render_name(name: str, limit: int = 48, style: str = "name") -> Span:
    """Render a name, truncated so that its numbers and its last component remain."""
    if len(name) > limit:
        name = _redact_if_report(name)
    if len(name) <= limit or not re.fullmatch(r"[^\s(<]{1,500}\.[^\s(<]{1,100}", name):
        return _render_truncated_name(name, truncate_text(name, limit), style)
    components, text = name.split("."), name
    for index, component in enumerate(components[:-1]):
        if len(text) > limit and not component[-1:].isdigit():
            components[index] = "…"
            text = re.sub(r"\.?…[.…]*", "…", ".".join(components))
    return _render_truncated_name(name, _truncate_middle(text, limit, 0.25), style)


def render_distinct_names(
    names: Iterable[str], limit: int = 48, style: str = "name"
) -> dict[str, Span]:
    """Render each name truncated to `limit`, or longer if that is needed to keep them distinct."""
    unique_names = list(dict.fromkeys(names))
    spans = [render_name(name, limit, style) for name in unique_names]
    truncations = (
        (factor * limit, fraction) for factor in (1, 2, 4) for fraction in (0, 0.5, 0.75, 1)
    )
    while len({span.text for span in spans}) < len(spans) and (
        truncation := next(truncations, None)
    ):
        spans = [
            _render_truncated_name(name, _truncate_middle(name, *truncation), style)
            for name in unique_names
        ]
    return dict(zip(unique_names, spans, strict=True))


def _truncate_middle(name: str, limit: int, head_fraction: float) -> str:
    head_length = round((limit - 1) * head_fraction)
    tail_start = len(name) - (limit - 1 - head_length)
    return name if len(name) <= limit else f"{name[:head_length]}…{name[tail_start:]}"


def _render_truncated_name(name: str, text: str, style: str) -> Span:
    return Span(text, style, "" if text == name else truncate_text(name, 500))


def render_path(path: str, limit: int = 56) -> Span:
    """Render `path`, truncated from the left."""
    path = _redact_if_report(path)
    return Span(
        truncate_text(path[::-1], limit)[::-1], "name", path[-500:] if len(path) > limit else ""
    )


def render_context_name(name: str, limit: int = 72) -> Span:
    name = _redact_if_report(name)
    return Span(truncate_text(format_context_name(name), limit), "name", truncate_text(name, 500))


def render_context_location(file: str | None, context: str) -> Line:
    """Render a context after its file, if any. The inliner's contexts are unnamed."""
    if not file:
        return [render_context_name(context)]
    return (
        [render_path(file, 40)._replace(style="muted"), " ", render_context_name(context)]
        if context
        else [render_path(file)]
    )


def render_type(dtype: Any, shape: tuple[int, ...], info: FeatureInfo | None = None) -> Span:
    """Render a dtype and shape, using the original dtype and the axis names in `info`."""
    info = info or FeatureInfo()
    return Span(f"{info.original_type or dtype} {format_shape(shape, info.axes)}", "muted")


def render_number(value: Any, digits: int = 4, style: str = "") -> Span:
    text, exact_text = format_number(value, digits), format_exact_number(value)
    badge = {"NaN": "badge nan", "inf": "badge inf", "-inf": "badge negative-inf"}.get(text)
    return Span(text, badge or style, "" if text == exact_text else exact_text)


def render_range(extent: Extent) -> Line:
    if extent.min is None:
        return [Span("none finite" if extent.count else "no values", "muted")]
    if extent.is_constant and extent.count > 1:
        return [Span("always ", "muted"), render_number(extent.min, style="muted")]
    if extent.min == extent.max:
        return [render_number(extent.min)]
    digits = compute_precision(extent.min, extent.max)
    return [
        render_number(extent.min, digits),
        Span(" … ", "muted"),
        render_number(extent.max, digits),
    ]


def render_extent(extent: Extent) -> Line:
    return (
        [*render_range(extent), " ", *render_non_finite_badges(extent)]
        if extent.non_finite
        else render_range(extent)
    )


def render_non_finite_badges(extent: Extent) -> Line:
    counts = [
        (extent.nan, "NaN", "nan"),
        (extent.positive_inf, "inf", "inf"),
        (extent.negative_inf, "-inf", "negative-inf"),
    ]
    return join_with_spaces(
        [Span(f"{n:,} {text}", f"badge {style}") for n, text, style in counts if n]
    )


def join_with_spaces(inlines: Sequence[Inline]) -> Line:
    return [item for inline in inlines for item in (" ", inline)][1:]


def render_histogram(histogram: ValueHistogram, *, is_large: bool = False) -> Line:
    if histogram.extent.min == histogram.extent.max:
        return []
    value_range = " to ".join(
        map(format_exact_number, (histogram.extent.min, histogram.extent.max))
    )
    tooltip = (
        value_range if histogram.stride == 1 else f"{value_range}; 1 value in {histogram.stride:,}"
    )
    return [
        InlineHistogram(histogram.counts.tolist(), tooltip, size="large" if is_large else "medium")
    ]


def select_by_priority[Item](
    items: Sequence[Item], limit: int, get_priority: Callable[[Item], Any]
) -> tuple[list[Item], list[Item]]:
    """Split `items` into the `limit` of highest priority and the rest, both in original order."""
    limit = get_row_limit(limit)
    if len(items) <= limit:
        return list(items), []
    indices = sorted(range(len(items)), key=lambda index: -(get_priority(items[index]) or 0))
    selected_indices, omitted_indices = sorted(indices[:limit]), sorted(indices[limit:])
    return [items[index] for index in selected_indices], [items[index] for index in omitted_indices]


def format_value_coverage(view: View, key: Key) -> str:
    """Describe which values of column `key` the statistics cover, unless they cover all."""
    roles = get_roles(view)
    if key is not Field.SCORE:
        return "masked cells excluded" if key in roles.masked else ""
    measure, is_final, marker = roles.scoring.measure, roles.scoring.final, roles.scoring.marker
    phrases = [f"{measure} of each context" if is_final else "", roles.scoring.direction]
    return "; ".join(filter(None, [*phrases, f"the marker {marker} excluded" if marker else ""]))


def format_omitted_count(count: int, non_finite_count: int) -> str:
    subset = f"{non_finite_count:,}" if non_finite_count else "none"
    return f"{count:,} more not shown, {subset} with NaN or inf."


def format_mask_note(view: View) -> str:
    roles = get_roles(view)
    return (
        f"Cells where {truncate_text(roles.mask or '')} is 0 are excluded." if roles.masked else ""
    )


def render_truncation_note(shown_count: int, total_count: int) -> list[Element]:
    return (
        [render_note(f"These are the first {shown_count} of {total_count:,}.")]
        if shown_count < total_count
        else []
    )


def format_view_title(view: View) -> str:
    """Return the name of the log's file, or of the directory that contains its files."""
    if len(view.files) == 1:
        return view.files.names[0]
    files = view.all_files
    if files[0].real_paths[0] == files[-1].real_paths[0]:
        return PurePath(files[0].path).name
    if run_path := find_run_path([file.path for file in files]):
        return PurePath(run_path).name
    root = files[0].real_paths[0].removesuffix(files[0].name)
    return f"{PurePath(root).name}/" if root.endswith(os.sep) else format_count(len(files), "file")


def render_bytes_as_text(values: Array) -> Line:
    """Render uint8 `values` as text if they are printable UTF-8, and as nothing otherwise."""
    if values.dtype != np.uint8 or not 1 < values.size <= MAX_TEXT_BYTES or np.ma.is_masked(values):
        return []
    rows = np.asarray(values).reshape(-1, values.shape[-1])
    texts = [row.tobytes().rstrip(b"\0").decode(errors="surrogateescape") for row in rows]
    if not all(text.isprintable() for text in texts) or not any(texts) or values.shape[-1] == 1:
        return []
    return [render_name(", ".join(f"“{text}”" for text in texts), 100)]
