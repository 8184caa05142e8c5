"""The overview of a log: its contents, its problems and suggested next steps."""

import json
from collections.abc import Mapping

import numpy as np

from ...analysis.checks import get_overview_warnings, get_serious_findings
from ...analysis.checks.origins import get_python_recorders
from ...analysis.episodes import compute_context_scores
from ...analysis.shared_scores import get_whole_link
from ...core.advisors import get_advisors, get_roles
from ...core.catalog import Field, Key
from ...core.index_columns import LOSS
from ...core.metadata import MIXED_MEASURE
from ...core.view import View
from ...stats.histogram import ValueHistogram
from ...stats.layers import (
    get_feature_names,
    get_plain_features,
    get_statistic_features,
    get_summarized_tensors,
)
from ...stats.non_finite import find_non_finite_tensors
from ...stats.sketches import compute_sketches, find_missing_scores
from ...storage.file_status import is_locked
from ...text_formatting import format_count, truncate_text
from ..components import (
    format_mask_note,
    format_omitted_count,
    format_value_coverage,
    format_view_title,
    render_context_name,
    render_distinct_names,
    render_extent,
    render_histogram,
    render_name,
    render_non_finite_badges,
    render_number,
    render_problems,
    render_range,
    render_type,
    select_by_priority,
)
from ..dispatch import register_renderer
from ..elements import Element, Hints, Line, Metrics, Notice, Paragraph, Span, Table, render_note
from ..number_formatting import bytes_to_readable_str
from ..screen import get_row_limit
from .files import render_files_table
from .findings import render_finding_notices
from .layers import render_layers

MAX_FEATURES = 48
MAX_FILES = 6
MAX_FINDINGS = 3
MAX_SELECTED_ROWS = 12
NEXT_STEPS_TITLE = "Next, with this as log:"


@register_renderer(View, "", lambda result: [result])
def render_overview(view: View, hints: Hints | None = None) -> list[Element]:
    histograms = compute_sketches(view)
    elements: list[Element] = [
        _render_heading(view),
        *render_problems(view.problems),
        _render_metrics(view, histograms),
    ]
    elements += render_finding_notices(get_serious_findings(view), get_row_limit(MAX_FINDINGS))
    elements += render_finding_notices(get_overview_warnings(view), get_row_limit(MAX_FINDINGS))
    elements += (
        [*_render_selection(view), *_render_longest_context(view)]
        if len(view)
        else _render_empty_reason(view)
    )
    if len(view.files) > 1 or (view.is_whole and view.ignored_file_count):
        elements += render_files_table(view.files, get_row_limit(MAX_FILES))
    elements += render_layers(view)
    if names := get_plain_features(view):
        elements += _render_feature_table(view, names, histograms)
    if not len(view):
        return (
            [*elements, hints or render_next_steps(view)]
            if hints or _has_recorded_scores(view)
            else elements
        )
    notes = [format_mask_note(view), get_roles(view).advisor.footnote]
    if (stride := max((histograms[name].stride for name in names), default=1)) > 1:
        notes.append(
            f"Ranges and counts cover every value. Histograms are sampled, down to 1 value "
            f"in {stride:,}; log.plot.hist counts them all."
        )
    if any(notes):
        elements.append(render_note(" ".join(filter(None, notes))))
    return [*elements, hints or render_next_steps(view)]


def _has_recorded_scores(view: View) -> bool:
    """Return whether a capture scored any context of `view`, which needs no observations."""
    is_captured = all(module.policy for module in view.metadata.modules)
    scores = compute_context_scores(view) if is_captured and get_roles(view).scoring.final else None
    return scores is not None and bool(np.ma.count(scores))


def render_next_steps(view: View) -> Hints:
    if not len(view):
        return Hints(NEXT_STEPS_TITLE, ["log.describe_contexts()", "log.metadata"])
    commands = ["log.browse()", "log.check()", "log.describe()", "log[0]"]
    has_score = Field.SCORE in view.specs
    if name := select_example_feature(view):
        quoted_name = json.dumps(name, ensure_ascii=False)
        commands.append(f"log[{quoted_name}]")
        if not has_score:
            plot = "timeline" if name == LOSS or name in get_statistic_features(view) else "hist"
            commands.append(f"log.plot.{plot}({quoted_name})")
    optional_commands = {
        "log.plot.scores()": has_score,
        "log.source()": bool(view.recorders),
        "log.files": len(view.files) > 1,
        "log.contexts": len(view.contexts) > len(view.files),
    }
    commands += [command for command, is_applicable in optional_commands.items() if is_applicable]
    return Hints(NEXT_STEPS_TITLE, commands)


def select_example_feature(view: View) -> str | None:
    """Return the feature with the first NaN, or else the one with the most non-empty bins."""
    histograms, candidates = compute_sketches(view), get_plain_features(view)
    if get_summarized_tensors(view):
        candidates = [LOSS] if LOSS in view else get_feature_names(view, "rms")[-1:]
    nan_features = (
        tensor.name + suffix
        for tensor in find_non_finite_tensors(view, "nan")
        for suffix in (".rms", "")
    )
    return next(
        (name for name in nan_features if name in view.features and len(name) < 80), None
    ) or max(
        (name for name in candidates if len(name) < 60),
        key=lambda name: np.count_nonzero(histograms[name].counts),
        default=None,
    )


def _render_heading(view: View) -> Paragraph:
    files = [view.all_files[number] for number in view.files.numbers.tolist()]
    size = bytes_to_readable_str(sum(file.nbytes for file in files), include_b=True)
    size += f" out of {files[0].compression}" if len(files) == 1 and files[0].compression else ""
    phrases: list[Line] = [[render_name(format_view_title(view), 80, "title")]]
    if view.name is not None:
        phrases.append([Span("context ", "muted"), render_context_name(view.name)])
    # A Python recorder's name is more useful than the name of the LLVM format that it writes.
    recorder_phrases = [f"recorded by {name}" for name in get_python_recorders(view)]
    labels = [
        *(advisor.title for advisor in get_advisors(view)),
        *(recorder_phrases or dict.fromkeys(file.format for file in files)),
        size,
    ]
    if len(files) == 1 and is_locked(files[0].real_paths[0]):
        labels.append("still being written")
    return Paragraph([*phrases, *([Span(label, "muted")] for label in labels)])


def _render_metrics(view: View, histograms: Mapping[Key, ValueHistogram]) -> Metrics:
    def render_count(
        count: int, noun: str, detail: str = "", style: str = "strong"
    ) -> tuple[Line, str]:
        value, _, caption = format_count(count, noun).partition(" ")
        return [Span(value, style)], caption + detail

    empty_count = int(np.count_nonzero(view.contexts.lengths == 0))
    metrics = [
        render_count(
            len(view), "observation", "" if view.is_whole else f" of {view.total_length:,}"
        )
    ]
    if len(view.files) > 1:
        metrics.append(render_count(len(view.files), "file"))
    metrics.append(
        render_count(
            len(view.contexts), "context", f", {empty_count:,} empty" if empty_count else ""
        )
    )
    if tensors := get_summarized_tensors(view):
        metrics.append(render_count(len(tensors), "tensor", " summarized"))
    metrics.append(render_count(len(view.features), "feature"))
    kinds = (
        ("NaN", find_non_finite_tensors(view, "nan"), "red"),
        ("inf", find_non_finite_tensors(view, "inf"), "strong"),
    )
    for noun, non_finite, style in kinds:
        if non_finite:
            are_features = (
                all(tensor.name in view.features for tensor in non_finite) and not tensors
            )
            location = (
                f" in {format_count(len(non_finite), 'feature' if are_features else 'tensor')}"
            )
            metrics.append(
                render_count(sum(tensor.total for tensor in non_finite), noun, location, style)
            )
    if link := get_whole_link(view):
        metrics.append(([render_number(link.cost, 9, "strong")], link.measure))
    if _has_recorded_scores(view) and get_roles(view).scoring.measure != MIXED_MEASURE:
        metrics.append(_render_total_score(view))
    elif len(view) and Field.SCORE in view.specs:
        metrics.append(_render_score_range(view, histograms[Field.SCORE]))
    return Metrics(metrics)


def _render_selection(view: View) -> list[Element]:
    if view.is_whole:
        return []
    rows = view.rows
    text = ", ".join(map(str, rows[:MAX_SELECTED_ROWS])) + (
        ", …" if len(rows) > MAX_SELECTED_ROWS else ""
    )
    text = f"{rows[0]} to {rows[-1]}" if isinstance(rows, range) and len(rows) > 1 else text
    return [Paragraph([[Span("In the whole log: ", "muted"), text]])]


def _render_longest_context(view: View) -> list[Element]:
    if len(view.contexts) <= len(view.files):
        return []
    longest_context = view.contexts.select_by_position(int(view.contexts.lengths.argmax()))
    name = [Span("Longest context ", "muted"), render_context_name(longest_context.name or "")]
    return [Paragraph([name, [Span(format_count(len(longest_context), "observation"), "muted")]])]


def _render_empty_reason(view: View) -> list[Element]:
    if view.problems:
        return []
    if view.total_length:
        reason = "This context or selection is empty; the rest of the log is not."
    elif len(view.all_files) == 1 and is_locked(view.all_files[0].real_paths[0]):
        reason = "The writer has not written one yet. log.refresh() reads new ones."
    elif view.metadata.policy == "default" and view.contexts and not view.features:
        reason = "The compiler used its own heuristic, which reports no decisions."
    elif get_python_recorders(view):
        reason = "The program closed the log without writing any."
    elif not any(file.nbytes for file in view.all_files) and not view.metadata.warnings:
        reason = (
            "The file is empty. Compilers do not flush their log, so this one may still be "
            "running, or may have been killed or have stopped before the advisor ran."
        )
    elif not view.contexts:
        reason = (
            "There is only a header: the advisor was initialized but visited no function, "
            "or the compiler stopped early."
        )
    else:
        reason = (
            "The advisor ran but made no decision: there was no call to inline or no "
            "contested register, as is usual for small files."
        )
    return [Notice("info", "No observations.", reason)]


def _render_total_score(view: View) -> tuple[Line, str]:
    scores, scoring = compute_context_scores(view), get_roles(view).scoring
    assert scores is not None
    scored_count = int(np.ma.count(scores))
    subset = f" of {scored_count:,} of the contexts" if scored_count < len(scores) else ""
    caption = "; ".join(filter(None, [f"summed {scoring.measure}{subset}", scoring.direction]))
    return [render_number(scores.sum(), 9, "strong")], caption


def _render_score_range(view: View, histogram: ValueHistogram) -> tuple[Line, str]:
    extent = histogram.extent
    scoring = get_roles(view).scoring
    missing_count = len(find_missing_scores(view))
    value = [
        *render_range(extent),
        " ",
        *render_histogram(histogram, is_large=True),
        *render_non_finite_badges(extent),
    ]
    caption = format_value_coverage(view, Field.SCORE)
    if not scoring.final:
        caption = f"{scoring.measure} {truncate_text(view.specs[Field.SCORE].name)!r}; {caption}"
    return value, caption.removesuffix("; ") + (
        f", {missing_count:,} missing" if missing_count else ""
    )


def _render_feature_table(
    view: View, names: list[str], histograms: Mapping[Key, ValueHistogram]
) -> list[Element]:
    def count_non_finite(name: str) -> int:
        return histograms[name].extent.non_finite

    roles, specs, infos = get_roles(view), view.features, view.metadata.features
    visible_names, omitted_names = select_by_priority(names, MAX_FEATURES, count_non_finite)
    columns: dict[str, list[Line]] = {
        "feature": [[span] for span in render_distinct_names(visible_names).values()],
        "type": [
            [render_type(specs[name].dtype, specs[name].shape, infos.get(name))]
            for name in visible_names
        ],
        "range": [render_extent(histograms[name].extent) for name in visible_names if len(view)],
        "histogram": [render_histogram(histograms[name]) for name in visible_names],
        "meaning": [
            [Span(text, "muted")] if text else []
            for text in map(roles.describe_feature, visible_names)
        ],
    }
    non_empty = {title: lines for title, lines in columns.items() if any(lines)}
    table = Table(
        list(non_empty), list(zip(*non_empty.values(), strict=True)), (), "meaning" in non_empty
    )
    if not omitted_names:
        return [table]
    return [
        table,
        render_note(
            format_omitted_count(
                len(omitted_names), sum(map(bool, map(count_non_finite, omitted_names)))
            )
        ),
    ]
