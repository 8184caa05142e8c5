"""Renders tables of statistics: by feature, by context, and about the action."""

from typing import Any

import numpy as np

from ...analysis.description import Description
from ...analysis.episodes import Episodes, describe_contexts
from ...analysis.policies.actions import Agreement, Ranking
from ...core.advisors import get_roles
from ...core.catalog import Field
from ...core.contexts import Contexts
from ...text_formatting import format_count
from ..components import (
    format_mask_note,
    format_omitted_count,
    format_value_coverage,
    render_context_location,
    render_name,
    render_number,
    render_path,
    render_problems,
    render_truncation_note,
    select_by_priority,
)
from ..dispatch import register_renderer
from ..elements import Element, Hints, Line, Meter, Paragraph, Span, Table, render_note
from ..number_formatting import compute_distinct_precision
from ..screen import get_row_limit

MAX_FEATURES = 100
MAX_CONTEXTS = 30
MAX_RANKED = 15
MAX_PAIRS = 12


@register_renderer(Description, "Description", lambda result: [result.log])
def render_description(description: Description) -> list[Element]:
    def count_non_finite(name: str) -> int:
        return int(description[name]["nan"] + description[name]["inf"])

    view = description.log
    visible_names, omitted_names = select_by_priority(
        list(description), MAX_FEATURES, count_non_finite
    )
    titles = [
        title
        for title in next(iter(description.values()), {})
        if title not in ("nan", "inf") or any(row[title] for row in description.values())
    ]
    rows = [
        [[render_name(name)], *_render_row(description[name], titles)] for name in visible_names
    ]
    titles = ["", *(title.replace("nan", "NaN") for title in titles)]
    notes = ["Statistics cover every finite value.", format_mask_note(view)]
    if Field.SCORE in view.specs and (text := format_value_coverage(view, Field.SCORE)):
        notes.append(f"{view.names_by_key[Field.SCORE]}: {text}.")
    if omitted_names:
        notes.append(
            format_omitted_count(
                len(omitted_names), sum(map(bool, map(count_non_finite, omitted_names)))
            )
        )
    table = Table(titles, rows, range(1, len(titles)))
    return [*render_problems(view.problems), table, render_note(" ".join(filter(None, notes)))]


def _render_row(statistics: dict[str, Any], titles: list[str]) -> list[Line]:
    """Render `statistics` with enough digits to distinguish the minimum, quantiles and maximum."""
    other_titles = "count", "nan", "inf", "mean", "std"
    quantiles = (statistics[title] for title in titles if title not in other_titles)
    digits = compute_distinct_precision(value for value in quantiles if value is not None)
    return [
        _render_statistic(title, statistics[title], 4 if title == "std" else digits)
        for title in titles
    ]


def _render_statistic(title: str, value: Any, digits: int) -> Line:
    if title in ("nan", "inf"):
        return [Span(f"{value:,}", f"badge {title}")] if value else []
    if title == "count" or value is None:
        return [Span("–" if value is None else f"{value:,}", "muted")]
    return [render_number(value, digits, style="" if value else "muted")]


@register_renderer(Contexts, "Contexts", lambda result: [result.view])
def render_contexts(contexts: Contexts) -> list[Element]:
    return render_episodes(describe_contexts(contexts.view))


@register_renderer(Episodes, "Episodes", lambda result: [result.log])
def render_episodes(episodes: Episodes) -> list[Element]:
    view, scoring = episodes.log, get_roles(episodes.log).scoring
    sizes, criterion = episodes.steps, "longest"
    if episodes.scores is not None and not episodes.steps.any():
        sizes = np.ma.filled(episodes.scores.astype(float), -np.inf)
        criterion = "with the highest scores"
    visible_indices = np.sort(
        np.argsort(-sizes, kind="stable")[: get_row_limit(MAX_CONTEXTS)]
    ).tolist()
    columns: dict[str, list[Line]] = {
        "": [[Span(str(index), "muted")] for index in visible_indices]
    }
    columns["steps"] = [
        [Span(f"{n:,}", "" if n else "muted")] for n in episodes.steps[visible_indices]
    ]
    if episodes.scores is not None:
        title = scoring.measure if scoring.final else f"summed {scoring.measure}"
        columns[title] = [
            _render_optional_number(score) for score in episodes.scores[visible_indices].tolist()
        ]
    if episodes.balance is not None:
        is_fraction = episodes.balance_label != "mean action"
        columns[episodes.balance_label] = [
            [f"{mean:.0%} ", Meter(mean)]
            if is_fraction and mean is not None
            else _render_optional_number(mean)
            for mean in episodes.balance[visible_indices].tolist()
        ]
    files = view.contexts.file_names
    columns["name"] = [
        render_context_location(files[index] if files else None, view.contexts.names[index])
        for index in visible_indices
    ]
    rows = list(zip(*columns.values(), strict=True))
    heading = [[Span(format_count(len(episodes), "context"), "title")]]
    if scoring.direction:
        heading.append([Span(scoring.direction, "muted")])
    return [
        Paragraph(heading),
        *render_problems(view.problems),
        Table(list(columns), rows, range(len(columns) - 1), can_truncate_last=True),
        *(
            [render_note(f"These are the {len(visible_indices):,} {criterion}.")]
            if len(visible_indices) < len(episodes)
            else []
        ),
    ]


def _render_optional_number(value: Any) -> Line:
    return [Span("–", "muted") if value is None else render_number(value, 6)]


@register_renderer(Agreement, "Agreement", lambda result: [result.log])
def render_agreement(agreement: Agreement) -> list[Element]:
    label, total = get_roles(agreement.log).format_action, agreement.total
    disagreement_count = len(agreement.disagreements)
    # Rounding must not turn "nearly always" into "always".
    rate = min(agreement.rate or 0, 0.999 if disagreement_count else 1)
    heading: list[Line] = [[Span(f"{rate:.1%} agreement" if total else "No decisions", "title")]]
    baseline_label = "" if agreement.policy else "the default"
    heading.append(
        [Span(f"{disagreement_count:,} of {total:,} differ from {baseline_label}", "muted")]
    )
    if agreement.policy:
        heading[-1] = [*heading[-1], render_path(agreement.policy)]
    pairs_by_count = sorted(agreement.counts.items(), key=lambda item: -item[1])
    rows: list[list[Line]] = [
        [
            [Span(label(action), "" if action == default else "strong")],
            [label(default)],
            [f"{count:,}"],
            [Meter(count / total)],
        ]
        for (action, default), count in pairs_by_count[: get_row_limit(MAX_PAIRS)]
    ]
    return [
        Paragraph(heading),
        *render_problems(agreement.log.problems),
        Table([*agreement.sides, "count", ""], rows, [2]),
        *render_truncation_note(len(rows), len(pairs_by_count)),
        *([Hints("As a log:", [".disagreements"])] if disagreement_count else []),
    ]


@register_renderer(Ranking, "Ranking", lambda result: [result.log])
def render_ranking(ranking: Ranking) -> list[Element]:
    rows: list[list[Line]] = [
        [
            [render_name(name)],
            [f"{value:+.2f}"],
            [Meter(value)],
            [Span(_describe_correlation(value), "muted")],
        ]
        for name, value in ranking[: get_row_limit(MAX_RANKED)]
    ]
    return [
        Paragraph([[Span("Association with the action", "title")], [Span(ranking.group, "muted")]]),
        *render_problems(ranking.log.problems),
        Table(["feature", "correlation", "", "in that group"], rows, [1]),
        *render_truncation_note(len(rows), len(ranking)),
        render_note(
            "This is the rank-biserial correlation, without NaNs. It shows trends, not causes. "
            "To rank the features by a model's own actions, pass it as the policy."
        ),
    ]


def _describe_correlation(correlation: float) -> str:
    return "similar" if abs(correlation) < 0.005 else "higher" if correlation > 0 else "lower"
