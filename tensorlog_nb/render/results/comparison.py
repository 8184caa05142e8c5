"""Renders the comparison of two runs."""

from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath

from ...analysis.comparison.feature_differences import Divergence
from ...analysis.comparison.many_runs import make_run_names
from ...analysis.comparison.score_changes import ScoreChange
from ...analysis.comparison.two_runs import Comparison
from ...analysis.episodes import get_module_scorings
from ...arrays.spec import Array, TensorSpec
from ...arrays.summary import Summary
from ...core.advisors import get_roles
from ...core.view import View
from ...demangling import format_context_name
from ...text_formatting import format_count, format_list
from ..components import (
    format_mask_note,
    render_context_location,
    render_name,
    render_non_finite_badges,
    render_number,
    render_truncation_note,
    render_type,
)
from ..dispatch import register_renderer
from ..elements import (
    Collapsible,
    Element,
    Hints,
    InlineHistogram,
    Line,
    Meter,
    Metrics,
    Notice,
    Paragraph,
    Span,
    Table,
    render_note,
    render_section_title,
)
from ..screen import get_row_limit, is_rendering_report
from .coverage import render_skipped_data
from .runs import (
    UNKNOWN_DIRECTION_NOTICE,
    format_policy,
    format_signed_number,
    format_total_caption,
    render_change,
    render_decisions,
    render_run_notices,
)

MAX_ROWS = 8
# Below this Kolmogorov-Smirnov distance, the drift table starts collapsed.
LARGE_DRIFT = 0.2


@register_renderer(Comparison, "Comparison", lambda result: result.views)
def render_comparison(comparison: Comparison) -> list[Element]:
    views = comparison.views
    elements: list[Element] = [
        *map(_render_heading, "ab", make_run_names(views), views, strict=False),
        *render_run_notices(dict(zip("ab", views, strict=True))),
        *_render_advice(comparison),
        *_render_verdict(comparison),
        *_render_exclusions(comparison),
    ]
    if all(view.total_length for view in views):
        elements += [*_render_divergence(comparison), *_render_schema(comparison)]
    elif any(view.total_length for view in views):
        run_label = "b" if views[0].total_length else "a"
        elements.append(
            render_note(f"Run {run_label} has no observations, so only scores are compared.")
        )
    elements += _render_changed_contexts(comparison)
    if is_rendering_report():
        elements += _render_departures(comparison)
    return [*elements, *_render_drift(comparison), *_render_hints(comparison)]


def _render_heading(run_label: str, name: str, view: View) -> Element:
    phrases: list[Line] = [[Span(f"{run_label} ", "muted"), render_name(name, 60, "title")]]
    if policy := format_policy(view):
        phrases.append([Span("policy ", "muted"), render_name(policy, 60, "strong")])
    return Paragraph([*phrases, [Span(format_count(len(view), "observation"), "muted")]])


def _render_advice(comparison: Comparison) -> Iterator[Element]:
    a, b = comparison.views
    if all(map(_is_network_log, (a, b))):
        yield Notice(
            "info",
            "These look like the tensors of a network.",
            "tl.diff(a, b) compares them elementwise, and finds the layer that causes an "
            "error. This comparison ranks only their distributions.",
        )
    compilers = a.metadata.compiler, b.metadata.compiler
    if all(compilers) and compilers[0] != compilers[1]:
        yield Notice("warning", "The compilers differ.", f"a: {compilers[0]}; b: {compilers[1]}.")


def _is_network_log(view: View) -> bool:
    roles = get_roles(view)
    has_tensors = any(spec.size > 1 or spec.ragged for spec in view.features.values())
    has_decisions = roles.advisors or roles.action
    return bool(view.features) and not has_decisions and (has_tensors or view.scoring is None)


def _render_verdict(comparison: Comparison) -> list[Element]:
    metrics: list[tuple[Line, str]] = [
        ([render_change(total)], format_total_caption(total, "b − a"))
        for total in filter(None, [comparison.linked, *comparison.totals.values()])
    ]
    if comparison.scored:
        labels = [("win", "wins"), ("tie", "ties"), ("loss", "losses")]
        if not comparison.has_direction:
            labels[::2] = [("lower", "lower"), ("higher", "higher")]
        for count, (singular, plural) in zip(comparison.outcome_counts, labels, strict=True):
            metrics.append(([f"{count:,}"], singular if count == 1 else plural))
    nan_count = len(comparison.scored) - sum(comparison.outcome_counts)
    nan_runs = Counter(map(_find_nan_run, comparison.scored[:nan_count]))
    metrics += [([f"{count:,}"], f"with a NaN score in {run}") for run, count in nan_runs.items()]
    elements: list[Element] = [Metrics(metrics)] if metrics else []
    if not comparison.has_direction:
        elements.append(UNKNOWN_DIRECTION_NOTICE)
    if not comparison.linked and any(m.details.link for v in comparison.views for m in v.modules):
        text = "These are the objects' scores. Linked files are compared only for whole captures."
        elements.append(render_note(text))
    if comparison.is_arbitrary_tie:
        text = "No context is worse than another, so this one is only an example."
        elements.append(Notice("info", "Every context ties.", text))
    return elements


def _find_nan_run(context: ScoreChange) -> str:
    return "b" if context.a == context.a else "a" if context.b == context.b else "both"


def _render_exclusions(comparison: Comparison) -> Iterator[Element]:
    """Render what the verdict does not cover, and why."""
    a, b = comparison.views
    descriptions = [_describe_scorings(view) for view in (a, b)]
    has_different_scorings = all(descriptions) and descriptions[0] != descriptions[1]
    if has_different_scorings and (
        not comparison.totals or any(context.scoring is None for context in comparison.contexts)
    ):
        texts = f"a has {format_list(descriptions[0])}, and b has {format_list(descriptions[1])}."
        yield Notice("warning", "The scores measure different things.", texts)
    elif len(comparison.totals) > 1:
        yield render_note("These scores measure different things, so each kind has its own total.")
    if any(map(_has_partial_sums, (a, b))):
        yield Notice(
            "warning",
            "Only some steps were selected.",
            "A partial sum is never compared with the sum of a whole context.",
        )
    if comparison.lacks_scores:
        yield Notice(
            "warning",
            "The selection excludes some scores.",
            "A context's score is on its last step, so a context whose last step was not "
            "selected is not counted. For the whole result, compare the logs before selecting.",
        )
    yield from _render_unidentified_records(comparison)
    yield from render_skipped_data(comparison.skipped)


def _has_partial_sums(view: View) -> bool:
    is_summed = view.scoring and not view.scoring.final
    return bool(is_summed and (view.contexts.lengths != view.contexts.full_lengths).any())


def _describe_scorings(view: View) -> list[str]:
    modules, scorings = view.metadata.modules, get_module_scorings(view)
    used = (scorings[index] for index in view.files.numbers.tolist() if modules[index].scoring)
    return sorted(
        {
            f"{scoring.measure} ({scoring.direction})" if scoring.better else scoring.measure
            for scoring in used
        }
    )


def _render_unidentified_records(comparison: Comparison) -> Iterator[Element]:
    first, second = map(len, comparison.alignment.unidentified)
    if not first:
        return
    if comparison.unidentified:
        effect = "They count in the total, but not as wins or losses."
    else:
        effect = "They are excluded, since a total needs equally many scores in each run."
    yield Notice(
        "warning",
        f"{format_count(first, 'record')} of a and {second:,} of b could not be paired.",
        f"Neither names nor data identify them. {effect} "
        "To name them, load each trace with its performance file as keys=.",
    )


def _render_divergence(comparison: Comparison) -> list[Element]:
    if not comparison.contexts:
        if comparison.unidentified:
            return []
        text = "Only features are compared. Corpora pair by the paths of their files."
        return [Notice("warning", "No context is in both runs.", text)]
    skipped_names = comparison.not_compared
    skipped_text = (
        f" Not compared: {format_list(skipped_names, limit=get_row_limit(4))}."
        if skipped_names
        else ""
    )
    if comparison.divergence:
        return [
            Notice(
                "info",
                "First divergence.",
                _format_divergence(comparison.divergence) + skipped_text,
            )
        ]
    if not set(comparison.views[0].features).difference(skipped_names):
        return [Notice("warning", "No feature could be compared.", skipped_text.strip())]
    subject = "The other features" if skipped_names else "The features"
    text = f"{skipped_text} {subject} agree at every paired step.".strip()
    title = "No divergence in what was compared." if skipped_names else "No divergence."
    return [Notice("warning" if skipped_names else "info", title, text)]


def _format_divergence(divergence: Divergence) -> str:
    step = next(step for step in (divergence.a, divergence.b) if step is not None)
    context = format_list([format_context_name(divergence.context)]) if divergence.context else None
    names = dict.fromkeys(filter(None, [context, step.view.get_corpus_file_name(step.row)]))
    location = f"Step {divergence.step:,}" + (f" of {' in '.join(names)}" if names else "")
    if step.location:
        location += f", at {PurePath(step.location.path).name}:{step.location.line}"
    if divergence.a is None or divergence.b is None:
        ended_run, other = ("a", "b") if divergence.a is None else ("b", "a")
        return f"{location}: {ended_run} has ended, and {other} continues."
    features = format_list(divergence.features, limit=get_row_limit(4))
    return (
        f"{location}: a[{divergence.a.position}] and b[{divergence.b.position}] differ in "
        f"{features}."
    )


def _render_schema(comparison: Comparison) -> list[Element]:
    def render_spec(spec: TensorSpec | None) -> Line:
        return [render_type(spec.dtype, spec.shape) if spec else Span("absent", "red")]

    visible_items = list(comparison.schema.items())[: get_row_limit(MAX_ROWS)]
    rows = [[[render_name(name)], *map(render_spec, specs)] for name, specs in visible_items]
    elements = [render_section_title("Schema differences"), Table(["", "a", "b"], rows)]
    return [*elements, *render_truncation_note(len(rows), len(comparison.schema))] if rows else []


def _render_changed_contexts(comparison: Comparison) -> list[Element]:
    def render_row(context: ScoreChange) -> list[Line]:
        cells: list[Line] = [[f"{context.steps_a:,} → {context.steps_b:,}"]]
        if comparison.scored:
            scores = [render_number(context.a, 9)], [render_number(context.b, 9)]
            cells = [[Span(format_signed_number(context.change), "strong")], *scores, *cells]
        name = "" if context.context == context.file else context.context
        return [*cells, render_context_location(context.file or (None if name else module), name)]

    module = next((module.name for module in comparison.views[0].metadata.modules), None)
    if comparison.scored:
        title = "Changed contexts, " + ("worst first" if comparison.has_direction else "by change")
        titles = ["change", "a", "b", "steps", "context"]
        changed_contexts = [context for context in comparison.scored if context.change != 0]
    else:
        title, titles = "Contexts whose length changed", ["steps", "context"]
        changed_contexts = [
            context for context in comparison.contexts if context.steps_a != context.steps_b
        ]
        changed_contexts.sort(key=lambda context: -abs(context.steps_b - context.steps_a))
    rows = list(map(render_row, changed_contexts[: get_row_limit(MAX_ROWS)]))
    table = Table(titles, rows, range(len(titles) - 1), can_truncate_last=True)
    return (
        [
            render_section_title(title),
            table,
            *render_truncation_note(len(rows), len(changed_contexts)),
        ]
        if rows
        else []
    )


def _render_drift(comparison: Comparison) -> list[Element]:
    def render_mean(summary: Summary) -> Line:
        number = render_number("–" if summary.mean is None else summary.mean)
        return (
            [number, " ", *render_non_finite_badges(summary.extent)]
            if summary.extent.non_finite
            else [number]
        )

    def render_histogram(a: Array, b: Array) -> InlineHistogram:
        return InlineHistogram(a.tolist(), overlay_counts=b.tolist())

    drifts = comparison.drifted
    rows: list[list[Line]] = [
        [
            [render_name(drift.name)],
            [f"{drift.distance:.2f} ", Meter(drift.distance)],
            render_mean(drift.a.summary),
            render_mean(drift.b.summary),
            [render_histogram(*drift.counts)],
        ]
        for drift in drifts[: get_row_limit(MAX_ROWS)]
    ]
    note = "Drift is the Kolmogorov–Smirnov distance, or the change in NaN or inf. "
    note += "Bars are a, and the line is b. "
    elements = [
        Table(["feature", "drift", "mean a", "mean b", "histograms"], rows),
        *render_truncation_note(len(rows), len(drifts)),
        render_note(note + format_mask_note(comparison.views[0])),
    ]
    if not rows:
        return []
    if drifts[0].distance >= LARGE_DRIFT:
        return [render_section_title("Features by drift"), *elements]
    heading = f"Features by drift (the largest is {drifts[0].distance:.2f})"
    return [Collapsible([heading], elements)]


def _render_departures(comparison: Comparison) -> Iterator[Element]:
    """Render the decisions that differ from the default, or all of b's without one."""
    for run_label, view in zip("ab", comparison.views, strict=True):
        action, default = get_roles(view).action, get_roles(view).default
        if action and default and view.specs[action].size == view.specs[default].size == 1:
            is_departure = view.get_column(action).reshape(-1) != view.get_column(default).reshape(
                -1
            )
            yield from render_decisions(
                view[is_departure], f"Where {run_label} departs from the default"
            )
        elif action and run_label == "b":
            yield from render_decisions(view, "The decisions of b")


def _render_hints(comparison: Comparison) -> list[Element]:
    hints = [".worst()"] if len(comparison.scored) > 1 and comparison.losses else []
    b = comparison.views[1]
    if len(comparison.scored) == 1 and comparison.total_change and b.metadata.command:
        hints += [".b.blame()", ".diff_assembly()"]
    if (divergence := comparison.divergence) and divergence.b is not None:
        hints += [".divergence.b", ".b.source()"] if b.recorders else [".divergence.b"]
    if comparison.drifted:
        hints.append(".plot()")
    return [Hints("Next:", [*hints, '.save("report.html")'])] if hints else []
