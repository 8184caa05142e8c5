"""Renders what reports and comparisons state about a run: its origin and its decisions."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from ...analysis.comparison.many_runs import make_run_names
from ...analysis.comparison.score_changes import ScoreChange
from ...analysis.comparison.two_runs import format_policy_names
from ...core.advisors import get_roles
from ...core.advisors.growth_limit import format_stop_warnings
from ...core.columns import Labels
from ...core.index import to_row_array
from ...core.metadata import Scoring
from ...core.view import View
from ...provenance import SourceFilter, build_source_view
from ...redaction import redact_command
from ...text_formatting import format_count, format_list, truncate_text
from ..components import render_context_location, render_name, render_truncation_note
from ..dispatch import render_nested
from ..elements import (
    Collapsible,
    Element,
    Line,
    Notice,
    Paragraph,
    Span,
    Table,
    render_section_title,
)
from ..number_formatting import format_number
from ..screen import get_row_limit

# With its styles, a row takes most of a kilobyte of the page.
MAX_DECISIONS = 10_000
MAX_OPEN_FILES = 3
MAX_SEPARATE_LIMIT_NOTICES = 2
MAX_NOTICES = 8

UNKNOWN = "not recorded"
UNKNOWN_DIRECTION_NOTICE = Notice(
    "warning",
    "No verdict.",
    "The logs do not record whether a lower or a higher score is better. "
    'Set it with log.with_roles(better="lower") or better="higher".',
)


def format_policy(view: View) -> str:
    """Return the names of the run's policies, or "" if it contains no decisions."""
    roles = get_roles(view)
    return format_policy_names(view) or (UNKNOWN if roles.advisors or roles.action else "")


def render_run_notices(runs: Mapping[str, View]) -> list[Element]:
    """Render a warning for each irregularity of the named `runs`."""
    notices: list[Element] = []
    limit_warnings = {name: format_stop_warnings(view) for name, view in runs.items()}
    limited_names = [name for name in runs if limit_warnings[name]]
    if len(limited_names) > MAX_SEPARATE_LIMIT_NOTICES:
        title = f"LLVM's growth limit stopped the inliner in {len(limited_names):,} runs."
        text = f"They are {format_list(limited_names)}. Each run's comparison lists its modules."
        notices, limit_warnings = [Notice("warning", title, text)], {}
    for name, view in runs.items():
        warnings = {**view.metadata.warnings, **limit_warnings.get(name, {})}
        if stopped_count := sum(module.whole is False for module in view.modules):
            warnings["Incomplete"] = f"{format_count(stopped_count, 'run')} stopped before the end."
        prefix = f"Run {truncate_text(name, 40)}"
        notices += [
            Notice("warning", f"{prefix}: {title}.", text) for title, text in warnings.items()
        ]
    visible_notices = notices[: get_row_limit(MAX_NOTICES)]
    return [*visible_notices, *render_truncation_note(len(visible_notices), len(notices))]


def format_signed_number(value: Any, digits: int = 9) -> str:
    text = format_number(value, digits if float(value).is_integer() else min(digits, 6))
    return f"+{text}" if value > 0 else text


def render_change(change: ScoreChange) -> Span:
    """Render `b - a` and its fraction of `a`, colored if the direction is known."""
    text, style = format_signed_number(change.change), ""
    if change.change and change.a and np.isfinite(fraction := change.change / abs(change.a)):
        text += f" ({fraction:+.2%})"
    if change.change != 0 and change.scoring and change.scoring.better:
        style = "green" if change.loss < 0 else "red"
    return Span(text, style)


def format_total_caption(total: ScoreChange, relation: str) -> str:
    scoring = total.scoring or Scoring()
    caption = f"{format_total_measure(scoring)}, {relation}"
    return "; ".join(filter(None, [caption, scoring.direction]))


def format_total_measure(scoring: Scoring) -> str:
    # A linked file is measured once, not summed over its modules.
    return scoring.measure if scoring.measure.startswith("linked ") else f"summed {scoring.measure}"


def render_origins(views: Sequence[View]) -> list[Element]:
    """Render the policy, compiler and commands of each log."""
    rows: list[list[Line]] = []
    commands: list[Element] = []
    for name, view in zip(make_run_names(views), views, strict=True):
        modules = view.modules
        compilers = ", ".join(dict.fromkeys(m.compiler for m in modules if m.compiler))
        if compilers or format_policy(view):
            rows.append(
                [
                    [render_name(name)],
                    [format_policy_names(view) or UNKNOWN],
                    [compilers or UNKNOWN],
                ]
            )
        command_lines = dict.fromkeys(
            redact_command(module.command) for module in modules if module.command
        )
        if command_lines:
            heading: Line = [
                f"{format_count(len(command_lines), 'command')} of ",
                render_name(name),
            ]
            commands.append(
                Collapsible(heading, [Paragraph([[Span(text, "name")]]) for text in command_lines])
            )
    table = [render_section_title("Made by"), Table(["log", "policy", "compiler"], rows)]
    return [*table, *commands] if rows else commands


def render_decisions(view: View, title: str = "Decisions") -> list[Element]:
    """Render a row for each observation, and the source files annotated with them."""
    listing = _render_decision_table(view) if get_roles(view).action or not view.is_whole else []
    elements = [*listing, *render_source_files(view)] if len(view) else []
    return (
        [render_section_title(title if get_roles(view).action else "Observations"), *elements]
        if elements
        else []
    )


def render_source_files(view: View) -> list[Element]:
    """Render each source file that contains an observation, annotated."""
    if not view.recorders:
        return []
    listing = build_source_view(view, None, None, SourceFilter(), profile=False)
    files = [file for file in listing.to_records() if file["observations"]]
    return [
        Collapsible(
            [render_name(PurePath(file["path"]).name), f" {format_count(file['lines'], 'line')}"],
            render_nested(
                build_source_view(view, file["path"], None, SourceFilter(), profile=False)
            ),
            is_open=rank < MAX_OPEN_FILES and not file["is_library"],
        )
        for rank, file in enumerate(files)
    ]


def _render_decision_table(view: View) -> list[Element]:
    visible_view, roles = view[:MAX_DECISIONS], get_roles(view)
    rows = to_row_array(visible_view.rows)
    columns: dict[str, list[Line]] = {"index": [[str(row)] for row in rows.tolist()]}
    for title, name in ("action", roles.action), ("default", roles.default):
        if name and view.specs[name].size == 1:
            actions = visible_view.get_column(name).reshape(-1).tolist()
            columns[title] = [
                [] if action is None else [roles.format_action(action)] for action in actions
            ]
    if "path" in view.columns:
        locations = zip(
            _format_column(visible_view, "path"), _format_column(visible_view, "line"), strict=True
        )
        columns["line"] = [
            [f"{PurePath(path).name}:{line}"] if line else [] for path, line in locations
        ]
    for name in "caller", "callee":
        if name in view.columns:
            columns[name] = [[render_name(text)] for text in _format_column(visible_view, name)]
    contexts = [
        view.metadata.context_names[index] for index in view.get_context_numbers(rows).tolist()
    ]
    if any(contexts) or len(view.all_files) > 1:
        files = map(view.get_corpus_file_name, rows.tolist())
        columns["context"] = list(map(render_context_location, files, contexts, strict=False))
    table = Table(list(columns), list(zip(*columns.values(), strict=True)), [0])
    return [table, *render_truncation_note(len(visible_view), len(view))]


def _format_column(view: View, name: str) -> list[str]:
    """Return a column as text, with "" for unknown values."""
    values = view.columns[name].read(to_row_array(view.rows))
    if isinstance(values, Labels):
        names = [*values.names, ""]
        return [names[code] for code in values.codes.tolist()]
    return ["" if value is None else str(value) for value in np.ma.asarray(values).tolist()]
