"""The displays of recompiled code: a what-if, and a diff of assembly."""

from ...compiler.replay.assembly_diff import AssemblyDiff, FunctionDiff
from ...compiler.replay.what_if import ChangedDecision, WhatIf
from ...core.advisors import get_roles
from ...core.view import View
from ...demangling import format_context_name
from ...text_formatting import format_count
from ..components import render_name, render_path, render_truncation_note
from ..dispatch import register_renderer
from ..elements import (
    Collapsible,
    Element,
    Line,
    Listing,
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
from .call_sites import format_action, format_policy_name, render_function_name, render_location
from .source import format_cost_change

MAX_FUNCTIONS = 12
MAX_DIFF_LINES = 120
_DIFF_STYLES = {"-": "red", "+": "green", "@": "muted"}


@register_renderer(WhatIf, "What if", lambda result: result.views)
def render_what_if(result: WhatIf) -> list[Element]:
    elements = _render_changed_decisions(result.views[0], result.changes)
    objects_change = sum(context.change for context in result.scored)
    if (change := result.total_change) is not None:
        original_score = (
            result.linked.a if result.linked else sum(context.a for context in result.scored)
        )
        metrics: list[tuple[Line, str]] = [
            ([format_cost_change(change)], result.unit),
            ([_format_cost(original_score)], "before"),
            ([_format_cost(original_score + change)], "after"),
        ]
        if result.linked:
            metrics.append(([format_cost_change(objects_change)], "bytes in objects"))
        elements.append(Metrics(metrics))
    elements += _render_function_changes(result, objects_change)
    return [*elements, _render_later_policy_note(result)]


def _render_changed_decisions(view: View, changes: list[ChangedDecision]) -> list[Element]:
    prefix = "column " if get_roles(view).mask else ""
    if len(changes) == 1:
        ((decision, recorded_action, action),) = changes
        title = f"What if decision {decision.position} were {prefix}{format_action(view, action)}"
        previous = Span(f"it was {prefix}{format_action(view, recorded_action)}", "muted")
        return [
            Paragraph([[Span(title, "title")], [previous]]),
            Paragraph(_render_site(changes[0])),
        ]
    rows: list[list[Line]] = [
        [
            [Span(str(change.decision.position), "muted")],
            [prefix + format_action(view, change.action)],
            [Span(prefix + format_action(view, change.recorded), "muted")],
            [part for phrase in _render_site(change) for part in (*phrase, "  ")],
        ]
        for change in changes[: get_row_limit(MAX_FUNCTIONS)]
    ]
    return [
        Paragraph([[Span(f"What if {len(changes):,} decisions were changed", "title")]]),
        Table(["index", "now", "was", "decision"], rows, [0]),
        *render_truncation_note(len(rows), len(changes)),
    ]


def _render_site(change: ChangedDecision) -> list[Line]:
    decision = change.decision
    phrases: list[Line] = [[render_path(decision.module)]]
    if decision.callee:
        callee, caller = map(render_function_name, (decision.callee, decision.caller))
        phrases = [[*callee, Span(" in ", "muted"), *caller]]
    elif decision.context:
        phrases.append(render_function_name(format_context_name(decision.context)))
    return [*phrases, render_location(*decision.location[:2])] if decision.location else phrases


def _render_function_changes(result: WhatIf, objects_change: float) -> list[Element]:
    if not (functions := result.functions):
        return [] if objects_change else [Paragraph([["No function changed its size."]])]
    by_magnitude = sorted(functions, key=lambda function: -abs(function.change))
    visible_functions = sorted(by_magnitude[: get_row_limit(MAX_FUNCTIONS)], key=functions.index)
    rows: list[list[Line]] = [
        [
            [format_cost_change(function.change)],
            [Meter(-function.change / abs(by_magnitude[0].change))],
            [_render_size(function.before)],
            [_render_size(function.after)],
            [render_name(function.name, 72)],
        ]
        for function in visible_functions
    ]
    remainder = objects_change - sum(function.change for function in functions)
    if remainder and (result.unit == "bytes" or result.linked):
        label = Span("unwind tables, constants and padding", "muted")
        rows.append([[format_cost_change(remainder)], [], [], [], [label]])
    titles = ["bytes", "", "before", "after", "function"]
    table = Table(titles, rows, [0, 2, 3], can_truncate_last=True)
    return [table, *render_truncation_note(len(visible_functions), len(functions))]


def _render_later_policy_note(result: WhatIf) -> Element:
    if result.by_own_policy:
        text = f"decisions were made by the log's own policy, {result.later}."
    else:
        scope = " in this function" if get_roles(result.views[0]).advisor.per_function else ""
        text = (
            f"decisions{scope} were made by {format_policy_name(result.later)}, since the log's "
            "own policy is not available."
        )
    if result.alone is None or result.alone == result.total_change:
        return render_note(f"Later {text}")
    policy = "the default" if result.by_own_policy else format_policy_name(result.later)
    title = f"By itself, this decision makes {format_cost_change(result.alone).text} {result.unit}."
    reason = f"That is with {policy} deciding the rest in both compiles, as in a blame."
    return Notice("info", title, f"{reason} Above, later {text}")


@register_renderer(AssemblyDiff, "Assembly diff", lambda result: result.views)
def render_assembly_diff(result: AssemblyDiff) -> list[Element]:
    count = f"{len(result):,} of {format_count(result.function_count, 'function')} changed"
    elements: list[Element] = [Paragraph([[Span("Assembly, a → b", "title")], [count]])]
    if not (visible_functions := result[: get_row_limit(MAX_FUNCTIONS)]):
        return elements
    has_several_modules = len({function.module for function in visible_functions}) > 1
    titles, rows = drop_empty_columns(
        [
            {
                "bytes": [format_cost_change(function.change)],
                "size": [_render_size(function.size_a), " → ", _render_size(function.size_b)],
                "spills": _render_counts(function.spills_a, function.spills_b),
                "reloads": _render_counts(function.reloads_a, function.reloads_b),
                "copies": _render_counts(function.copies_a, function.copies_b),
                "module": [render_path(function.module, 32)] if has_several_modules else [],
                "function": [render_name(function.name, 72)],
            }
            for function in visible_functions
        ]
    )
    elements.append(Table(titles, rows, range(5), can_truncate_last=True))
    elements += render_truncation_note(len(visible_functions), len(result))
    return [
        *elements,
        *(
            _render_diff(function, function is visible_functions[0])
            for function in visible_functions
        ),
    ]


def _render_diff(function: FunctionDiff, is_open: bool) -> Element:
    lines = function.diff.splitlines()
    visible_lines = lines[: get_row_limit(MAX_DIFF_LINES)]
    children: list[Element] = [
        Listing([[Span(s, _DIFF_STYLES.get(s[:1], ""))] for s in visible_lines])
    ]
    if len(visible_lines) < len(lines):
        text = (
            f"The first {len(visible_lines):,} of {len(lines):,} lines. The entry's .diff has all."
        )
        children.append(render_note(text))
    return Collapsible([render_name(function.name, 72)], children, is_open)


def _render_counts(old_count: int, new_count: int) -> Line:
    return [Span(f"{old_count:,} → {new_count:,}", "muted" if old_count == new_count else "")]


def _render_size(size: int | None) -> Span:
    return Span("none", "muted") if size is None else Span(f"{size:,}")


def _format_cost(cost: float) -> str:
    return f"{cost:,.0f}" if float(cost).is_integer() else f"{cost:,.6g}"
