"""Renders many runs: a row for each run, and one for each module that regressed."""

from collections.abc import Iterable, Iterator

import numpy as np

from ...analysis.comparison.many_runs import Comparisons
from ...arrays.wrapping import tensor
from ...text_formatting import format_count, format_list
from ..colormap import BLANK, is_non_finite_shade
from ..components import (
    render_distinct_names,
    render_name,
    render_number,
    render_path,
    render_truncation_note,
    select_by_priority,
)
from ..dispatch import register_renderer, render_nested
from ..elements import (
    Collapsible,
    Element,
    HeatMap,
    Hints,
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
    format_total_measure,
    render_change,
    render_run_notices,
)

MAX_RUNS = 40
MAX_MODULES = 8
MIN_CURVE_RUNS = 5


@register_renderer(Comparisons, "Comparisons", lambda result: result.views)
def render_comparisons(runs: Comparisons) -> list[Element]:
    first = runs.summaries[0]
    title = Span(format_count(len(runs), "run"), "title")
    elements: list[Element] = [
        Paragraph([[title, Span(" against ", "muted"), render_name(first.name, 60, "strong")]]),
        *render_run_notices(dict(zip(runs.names, runs.views, strict=True))),
        *_render_verdict(runs),
        *_render_exclusions(runs),
        *render_skipped_data(runs.skipped),
        *_render_run_table(runs),
        *_render_curve(runs),
        *_render_regressions(runs),
    ]
    featured_name = runs.best if runs.best and runs.best != first.name else runs.names[-1]
    if is_rendering_report():
        return [*elements, *_render_pairs(runs, dict.fromkeys([featured_name, runs.names[-1]]))]
    hints = [f"[{featured_name!r}]", ".plot()", ".to_pandas()", '.save("report.html")']
    return [*elements, Hints("Next:", hints)]


def _render_verdict(runs: Comparisons) -> Iterator[Element]:
    best_run = next((run for run in runs.summaries if run.name == runs.lowest_loss_name), None)
    if not (best_run and best_run.total and runs.scoring):
        return
    label = "the best run" if runs.scoring.better else "the lowest total"
    metrics: list[tuple[Line, str]] = [([render_name(best_run.name, 32, "")], label)]
    if best_run is not runs.summaries[0]:
        metrics.append(
            (
                [render_change(best_run.total)],
                format_total_caption(best_run.total, "against the first"),
            )
        )
    if _has_spread(runs):
        ratio = f"{len(runs.regressions):,} of {len(runs.summaries[0].modules):,}"
        metrics.append(
            ([ratio], f"{_get_unit_noun(runs)}s {_get_regression_label(runs)} in some run")
        )
    yield Metrics(metrics)
    if not runs.has_direction:
        yield UNKNOWN_DIRECTION_NOTICE


def _render_curve(runs: Comparisons) -> Iterator[Element]:
    changes = [float(run.total.change) if run.total else None for run in runs.summaries]
    if len(runs) >= MIN_CURVE_RUNS and runs.scoring:
        values = np.ma.MaskedArray(
            [change or 0 for change in changes], [c is None for c in changes]
        )
        line = tensor(values, dims=["run"]).show(kind="line")
        yield render_section_title("Change of the total, by run index")
        for element in render_nested(line):
            if isinstance(element, HeatMap):
                # The strip colors by sign, whereas the table's meters color by better or worse.
                shades = np.where(is_non_finite_shade(element.shades), element.shades, BLANK)
                yield element._replace(shades=shades)


def _render_exclusions(runs: Comparisons) -> Iterator[Element]:
    if unscored_names := [run.name for run in runs.summaries[1:] if run.total is None]:
        yield Notice(
            "warning",
            f"No score compares with the first run's in {format_list(unscored_names)}.",
            f"To see why, open the pair with [{unscored_names[0]!r}].",
        )
    if runs.left_out and runs.scoring:
        yield Notice(
            "warning",
            f"{format_count(runs.left_out, 'context')} of the first run left out.",
            "Every total covers the same contexts: those that all the runs have a score for.",
        )
    if any(
        run.total and run.total.steps_a > sum(module.steps_a for module in run.modules.values())
        for run in runs.summaries
    ):
        yield Notice(
            "warning",
            "Some records could not be paired.",
            "They count only in the totals. To name them, load each trace with its performance "
            "file as keys=.",
        )


def _render_run_table(runs: Comparisons) -> Iterator[Element]:
    records, best_name, names = runs.to_records(), runs.lowest_loss_name, runs.names
    losses = [float(run.total.loss) if run.total else np.nan for run in runs.summaries]
    max_loss = max(filter(np.isfinite, map(abs, losses)), default=0) or 1
    policies = list(map(format_policy, runs.views))
    # A policy's name is often that of its run, and would then be redundant.
    has_policies = any(policies) and policies != names
    policy_spans = render_distinct_names(policies, 24, "muted")
    titles = ["#", "run", *(["policy"] if has_policies else []), "total", "change", ""]
    if _has_spread(runs):
        comparative = "better" if runs.scoring and runs.scoring.better else "lower"
        titles += [comparative, _get_regression_label(runs), "min", "median", "max"]

    def render_row(number: int) -> list[Line]:
        total, record, name = runs.summaries[number].total, records[number], names[number]
        cells: list[Line] = [
            [Span(str(number), "muted")],
            [render_name(name, 40, "name strong" if name == best_name else "name")],
        ]
        if has_policies:
            cells.append([policy_spans[policies[number]]])
        cells.append([render_number(total.b, 9)] if total else [Span("–", "muted")])
        if total and number:
            fraction = -losses[number] / max_loss
            cells += [[render_change(total)], [Meter(fraction)] if abs(fraction) <= 1 else []]
            wins, _, loss_count = runs.summaries[number].outcome_counts
            cells += [[f"{wins:,}"], [f"{loss_count:,}"]]
            cells += [
                [_format_spread(runs, record[quantile])] for quantile in ("min", "50%", "max")
            ]
        return (cells + [[]] * len(titles))[: len(titles)]

    priority_names = (best_name, names[0], names[-1])
    visible_indices, omitted_indices = select_by_priority(
        range(len(runs)), MAX_RUNS, lambda number: names[number] in priority_names
    )
    yield Table(
        titles,
        list(map(render_row, visible_indices)),
        [0, *range(titles.index("total"), len(titles))],
    )
    if omitted_indices:
        yield render_note(f"{format_count(len(omitted_indices), 'more run')} not shown.")
    if runs.scoring:
        scoring_text = "; ".join(
            filter(None, [format_total_measure(runs.scoring), runs.scoring.direction])
        )
        spread = (
            f" The last five columns count {_get_unit_noun(runs)}s, and give the spread of "
            "their changes."
        )
        yield render_note(f"A total is the {scoring_text}.{spread if _has_spread(runs) else ''}")


def _render_regressions(runs: Comparisons) -> Iterator[Element]:
    by_name, last = {run.name: run for run in runs.summaries}, runs.summaries[-1]
    rows: list[list[Line]] = []
    for name, changes in list(runs.regressions.items())[: get_row_limit(MAX_MODULES)]:
        modules = {run: by_name[run].modules[name] for run in changes}
        regressions = {run: module for run, module in modules.items() if not module.loss <= 0}
        worst_run = max(
            regressions,
            key=lambda run: (regressions[run].loss != regressions[run].loss, regressions[run].loss),
        )
        rows.append(
            [
                [render_path(name, 44) if runs.is_by_module else render_name(name, 44)],
                [render_change(regressions[worst_run])],
                [render_name(worst_run, 24)],
                [f"{len(regressions):,} of {len(changes):,}"],
                [format_signed_number(changes[last.name])] if last.name in changes else [],
            ]
        )
    if rows and _has_spread(runs):
        label = _get_regression_label(runs)
        yield render_section_title(f"{_get_unit_noun(runs).capitalize()}s that got {label}")
        yield Table(
            [_get_unit_noun(runs), "at most", "in run", f"runs {label}", "last run"],
            rows,
            [1, 3, 4],
        )
        yield from render_truncation_note(len(rows), len(runs.regressions))


def _render_pairs(runs: Comparisons, names: Iterable[str]) -> Iterator[Element]:
    """Render the named pairs in full, since a report cannot open them on demand."""
    yield render_section_title("In detail")
    for name in names:
        yield Collapsible(
            [render_name(name), " against ", render_name(runs.names[0])], render_nested(runs[name])
        )


def _format_spread(runs: Comparisons, change: float | None) -> str:
    if change is None:
        return ""
    return (
        f"{change:+.1%}"
        if runs.is_relative and change and np.isfinite(change)
        else format_signed_number(change, 4)
    )


def _has_spread(runs: Comparisons) -> bool:
    return len(runs.summaries[0].modules) > 1


def _get_unit_noun(runs: Comparisons) -> str:
    return "module" if runs.is_by_module else "context"


def _get_regression_label(runs: Comparisons) -> str:
    return "worse" if runs.scoring and runs.scoring.better else "higher"
