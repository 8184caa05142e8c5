"""The displays of `Blame` and `Advantages`: a score change for each decision."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from ...analysis.comparison.two_runs import format_policy_names
from ...compiler.replay.advantages import Advantage, Advantages
from ...compiler.replay.blame import (
    GROWTH_LIMIT,
    LINK_INTERACTIONS,
    RECURSIVE_CALLS,
    Blame,
    BlameEntry,
)
from ...compiler.replay.decision_costs import DecisionCosts
from ...core.advisors import get_roles
from ...demangling import format_context_name
from ...provenance import AnnotatedFile
from ...text_formatting import format_count, format_list
from ..components import format_view_title, render_path, render_truncation_note
from ..dispatch import register_renderer
from ..elements import (
    Collapsible,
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
    render_section_title,
)
from ..screen import get_row_limit, is_rendering_report
from .call_sites import format_action, format_policy_name, render_function_name, render_location
from .source import format_cost_change, format_source_call, render_annotated_file

MAX_LOSSES, MAX_GAINS = 10, 3
MAX_FILES, MAX_OPEN_FILES = 500, 3

CAUSES = {
    GROWTH_LIMIT: (
        "LLVM's growth limit",
        "Once the module's IR had doubled, LLVM rejected calls without asking the policy.",
    ),
    RECURSIVE_CALLS: (
        "recursive calls",
        "Plain clang may inline a function into itself, which no policy is asked about.",
    ),
    LINK_INTERACTIONS: (
        "link interactions",
        "Each module is linked with the captured objects of the others. Link interactions, such "
        "as shared functions and alignment, are the remainder when all modules change together.",
    ),
}


@register_renderer(Blame, "Blame", lambda result: [result.log])
def render_blame(blame: Blame) -> list[Element]:
    baseline_phrase: Line = [Span(" against ", "muted"), render_path(blame.baseline)]
    elements: list[Element] = [_render_heading("Blame", blame, baseline_phrase)]
    if blame.left_out:
        departures = format_count(blame.left_out, "other departure")
        text = f"Its modules have {departures}, which are not counted."
        elements.append(Notice("info", "This is a part of the log.", text))
    if not blame:
        return [*elements, Paragraph([["No decision here departs from the baseline."]])]
    losses = [entry for entry in blame if not entry.change <= 0]
    gains = [entry for entry in blame if entry.change < 0]
    metrics: list[tuple[Line, str]] = [
        ([format_cost_change(blame.total_change)], f"{blame.unit} in all")
    ]
    if losses and gains:
        for group, caption in (losses, "added"), (gains, "saved"):
            metrics.append(([format_cost_change(sum(entry.change for entry in group))], caption))
    departure_count = sum(entry.index is not None for entry in blame)
    metrics.append(([f"{departure_count:,}"], "departure" + "s" * (departure_count != 1)))
    visible_entries = (
        list(blame) if is_rendering_report() else _select_extreme_entries(blame, losses, gains)
    )
    notes = [
        "A change is that of replaying up to and including the decision, and letting "
        f"{format_policy_name(blame.baseline)} decide the rest.",
        *(
            CAUSES[cause][1]
            for cause in dict.fromkeys(e.cause for e in visible_entries)
            if cause in CAUSES
        ),
    ]
    if hidden_count := len(blame) - len(visible_entries):
        remainder = format_cost_change(blame.total_change - sum(e.change for e in visible_entries))
        notes.insert(0, f"The {hidden_count:,} not shown add up to {remainder.text}.")
    elements += [
        Metrics(metrics),
        _render_entries(blame, visible_entries),
        render_note(" ".join(notes)),
    ]
    if is_rendering_report():
        return [*elements, *_render_source_files(blame)]
    return [*elements, *_render_hints(blame, '.save("blame.html")')]


@register_renderer(Advantages, "Advantages", lambda result: [result.log])
def render_advantages(advantages: Advantages) -> list[Element]:
    elements: list[Element] = [_render_heading("Advantages", advantages, [])]
    # A NaN is listed with the missed opportunities, so that it is noticed.
    improvements = [entry for entry in advantages if not entry.change >= 0]
    tie_count = sum(entry.change == 0 for entry in advantages)
    counts = {
        "better with the other action": sum(entry.change < 0 for entry in advantages),
        "the same": tie_count,
        "worse": len(advantages) - len(improvements) - tie_count,
    }
    measured_text = f"of {format_count(advantages.decision_count, 'decision')} measured"
    metrics = [([f"{count:,}"], caption) for caption, count in counts.items()]
    elements.append(Metrics([([f"{len(advantages):,}"], measured_text), *metrics]))
    if visible_entries := improvements[: get_row_limit(MAX_LOSSES)]:
        elements += [_render_entries(advantages, visible_entries)]
        elements += render_truncation_note(len(visible_entries), len(improvements))
    if not advantages:
        return elements
    names = format_list(list(map(format_policy_name, advantages.later_policies)))
    notes = [f"A change is that of taking the other action, and letting {names} decide the rest."]
    if not all(advantages.later_policies.values()):
        notes.append("That policy did not make the log, so it decides the rest in both compiles.")
    notes.append("Decisions interact, so the changes do not add up.")
    if len(advantages) < advantages.decision_count:
        notes.append(f"The decisions are a uniform random sample, with seed {advantages.seed}.")
    elements.append(render_note(" ".join(notes)))
    missed_only = replace(advantages, entries=improvements)
    if is_rendering_report():
        return [*elements, *_render_source_files(missed_only)]
    return [*elements, *_render_hints(missed_only, ".to_dataset()")]


def _render_heading(title: str, result: Blame | Advantages, suffix: Line) -> Element:
    view = result.log
    subject = view.modules[0].name if len(view.files) == 1 else format_view_title(view)
    prefix: Line = [] if suffix else [Span("policy ", "muted")]
    policy: Line = [*prefix, render_path(format_policy_names(view)), *suffix]
    return Paragraph([[Span(title, "title")], [render_path(subject)], policy])


def _select_extreme_entries(
    blame: Blame, losses: list[BlameEntry], gains: list[BlameEntry]
) -> list[BlameEntry]:
    """Return both ends of the list, and the entries that are not decisions."""
    if len(blame) <= MAX_LOSSES + MAX_GAINS:
        return list(blame)
    gain_count = MAX_LOSSES + MAX_GAINS - len(losses[:MAX_LOSSES])
    other_causes = [entry for entry in blame if entry.index is None][:MAX_GAINS]
    selected_entries = {*losses[:MAX_LOSSES], *gains[-gain_count:], *other_causes} or {
        *blame[:MAX_LOSSES]
    }
    return [entry for entry in blame if entry in selected_entries]


def _render_entries(result: Blame | Advantages, entries: Sequence[BlameEntry | Advantage]) -> Table:
    view, largest_change = result.log, max(abs(entry.change) for entry in entries) or 1
    is_binary = len(get_roles(view).advisor.action_names) == 2

    def render_cells(entry: BlameEntry | Advantage) -> dict[str, Line]:
        fraction, object_change = -entry.change / largest_change, entry.object_change
        cells: dict[str, Line] = {
            result.unit: [format_cost_change(entry.change)],
            "": [Meter(fraction)] if abs(fraction) <= 1 else [],
            "object": [] if object_change is None else [format_cost_change(object_change)],
            "index": [] if entry.index is None else [Span(str(entry.index), "muted")],
        }
        if isinstance(entry, Advantage):
            cells["was"] = [] if is_binary else [format_action(view, entry.action)]
            cells["if instead"] = [format_action(view, entry.other_action)]
        elif entry.index is None:
            cells |= {"decision": [Span(CAUSES[entry.cause][0], "strong")], "baseline": []}
        else:
            cells["decision"] = [format_action(view, entry.action)]
            cells["baseline"] = [] if is_binary else [format_action(view, entry.baseline)]
        return cells | {
            "callee": render_function_name(entry.callee),
            "caller": render_function_name(entry.caller),
            "function": render_function_name(entry.context and format_context_name(entry.context)),
            "line": render_location(entry.path, entry.line),
            "module": [render_path(entry.module, 32)] if len(view.files) > 1 else [],
        }

    titles, rows = drop_empty_columns(list(map(render_cells, entries)))
    numeric = [i for i, title in enumerate(titles) if title in (result.unit, "object", "index")]
    return Table(titles, rows, numeric)


def _render_source_files(result: DecisionCosts[Any]) -> list[Element]:
    """Render each annotated source file, starting with the largest changes."""
    entries_by_path = defaultdict[str, list[Any]](list)
    for entry in result:
        if entry.path:
            entries_by_path[entry.path].append(entry)
    paths = sorted(entries_by_path, key=lambda p: -sum(abs(e.change) for e in entries_by_path[p]))
    sections: list[Element] = []
    for path in paths[:MAX_FILES]:
        entries = entries_by_path[path]
        if isinstance(file := replace(result, entries=entries).source(path), AnnotatedFile):
            heading: Line = [render_path(path)]
            if isinstance(result, Blame):
                total = format_cost_change(sum(entry.change for entry in entries))
                heading = [*heading, " ", total, f" {result.unit}"]
            is_open = len(sections) < MAX_OPEN_FILES
            sections.append(Collapsible(heading, render_annotated_file(file), is_open))
    if not sections:
        return []
    truncation_note = render_truncation_note(len(sections), len(paths))
    return [render_section_title("On their lines"), *sections, *truncation_note]


def _render_hints(result: Blame | Advantages, last_command: str) -> list[Element]:
    top = next((entry for entry in result if entry.index is not None), None)
    commands = [f".what_if({top.index})"] if top else []
    if top and top.path:
        name = PurePath(top.path).name
        same_named = {e.path for e in result if e.path and PurePath(e.path).name == name}
        commands.insert(0, format_source_call(name if len(same_named) == 1 else top.path))
    return [Hints("Next:", [*commands, last_command])]
