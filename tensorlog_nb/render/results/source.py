"""Render a list of source files, and one file with a gutter of counts for each line."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby, zip_longest

from ...core.advisors.growth_limit import format_stop_warnings
from ...core.trail import InliningEvent, Recorder
from ...core.view import View
from ...provenance import AnnotatedFile, SourceFile, SourceFiles
from ...provenance.lines import get_event_noun, get_unqualified_name
from ...text_formatting import format_count, format_list, truncate_text
from ..components import render_number, render_problems, select_by_priority
from ..dispatch import register_renderer
from ..elements import (
    CodeBlock,
    CodeLine,
    Element,
    Hints,
    Line,
    Meter,
    Notice,
    Paragraph,
    Span,
    Table,
    drop_empty_columns,
    render_note,
    render_section_title,
)
from ..number_formatting import time_to_readable_str
from ..screen import get_row_limit
from .runs import format_signed_number
from .syntax_highlighting import highlight_lines, normalize_source_line

MAX_FILES = 40
MAX_LIBRARY_FILES = 8
# A line is about 1 kB of HTML, so the larger limit requires an explicit range.
MAX_LINES, MAX_SELECTED_LINES = 2000, 10_000
MAX_HIGHLIGHTED_LINES = 1500
CONTEXT_LINE_COUNT = 2
# Syntax colors are hard to read on a stronger background.
MAX_HEAT = 0.6

_PACKAGES_PREFIX_PATTERN = re.compile(r".*/(site|dist)-packages/")


@register_renderer(SourceFiles, "Source files", lambda result: [result.log])
def render_source_files(listing: SourceFiles) -> list[Element]:
    heading = Paragraph([[Span(format_count(len(listing), "source file"), "title")]])
    elements: list[Element] = [
        heading,
        *_render_log_notices(listing.log),
        *_render_unlocated_notice(listing.log),
    ]
    for is_library, group in groupby(listing, lambda file: file.is_library):
        files, limit = list(group), get_row_limit(MAX_LIBRARY_FILES if is_library else MAX_FILES)
        if is_library:
            elements.append(render_section_title("Libraries and system headers"))
        elements.append(_render_file_table(listing, files[:limit]))
        if omitted_files := files[limit:]:
            count_text = format_count(len(omitted_files), "more file")
            elements.append(render_note(f"And {count_text}; a pattern narrows the list."))
    if listing.time_description:
        elements.append(render_note(listing.time_description))
    if listing:
        elements.append(Hints("One file:", ["log" + format_source_call(listing[0].path)]))
    return elements


def format_source_call(path: str) -> str:
    return f".source({json.dumps(path, ensure_ascii=False)})"


def _render_file_table(listing: SourceFiles, files: Sequence[SourceFile]) -> Table:
    max_count, noun = max(file.observations for file in listing) or 1, get_event_noun(listing.log)
    columns: dict[str, list[Line]] = {
        "time": [[time_to_readable_str(f.time)] for f in files if listing.time_description],
        "observations": [
            [f"{f.observations:,} ", Meter(f.observations / max_count)] for f in files
        ],
        "lines": [[f"{file.lines:,}"] for file in files],
        f"{noun}s": [[f"{file.names:,}"] for file in files if noun],
        "file": [[_format_path(file.path, "name")] for file in files],
    }
    nonempty_columns = {title: lines for title, lines in columns.items() if lines}
    return Table(
        list(nonempty_columns),
        list(zip(*nonempty_columns.values(), strict=True)),
        range(len(nonempty_columns) - 1),
    )


def _render_log_notices(view: View) -> list[Notice]:
    stops = (
        Notice("warning", f"{title}.", text) for title, text in format_stop_warnings(view).items()
    )
    return [*render_problems(view.problems), *stops]


def _render_unlocated_notice(view: View) -> list[Element]:
    events = view.events
    ambiguous_count = sum(isinstance(event, InliningEvent) and event.ambiguous for event in events)
    located_rows = {event.row for event in events if any(frame.line for frame in event.stack)}
    # tl.watch records no stack at the steps between its samples.
    if (
        not events
        or Recorder.WATCH in view.recorders
        or not (count := len(set(view.rows)) - len(located_rows))
    ):
        return []
    reason = (
        f"For {ambiguous_count:,}, several remarks match."
        if ambiguous_count
        else "None was recorded."
    )
    if 0 < ambiguous_count < count:
        reason += " None was recorded for the rest."
    return [Notice("info", f"{format_count(count, 'observation')} without a line.", reason)]


@register_renderer(AnnotatedFile, "Annotated file", lambda result: [result.log])
def render_annotated_file(file: AnnotatedFile) -> list[Element]:
    annotated_lines, text = file.lines, file.text
    rows = {event.row for line in annotated_lines for event in file.events.get(line, ())}
    measured_noun = "measured decision" if file.has_advantages else "departure"
    count_text = format_count(len(rows), measured_noun if file.changes else "observation")
    if file.time_description:
        count_text = time_to_readable_str(
            sum(file.profile[line].total_exec_time for line in annotated_lines)
        )
    summary = Span(f"{count_text} on {format_count(len(annotated_lines), 'line')}", "muted")
    heading = Paragraph([[_format_path(file.path, "title")], [summary]])
    elements: list[Element] = [heading, *_render_log_notices(file.log), *render_text_notices(file)]
    line_limit = MAX_LINES if file.selected_lines is None else MAX_SELECTED_LINES
    visible_lines, omitted_lines = select_by_priority(
        _select_line_numbers(file, [*annotated_lines, *file.rejected_counts]),
        line_limit,
        set(annotated_lines).__contains__,
    )
    code = render_code(file, visible_lines)
    if visible_lines:
        elements.append(code._replace(file_line_count=0 if file.selected_lines else text.length))
    notes = [file.time_description]
    if file.has_advantages:
        notes.append("Each line shows the best change of taking the other action in one decision.")
    if file.log.recorders & {Recorder.DUMP, Recorder.WATCH} and "NaN" in code.titles:
        notes.append("NaN counts the observations in which an op of that line produced one.")
    if len(visible_lines) > MAX_HIGHLIGHTED_LINES:
        notes.append(
            f"Highlighting ends after {MAX_HIGHLIGHTED_LINES:,} lines; select a range for more."
        )
    if omitted_lines:
        notes.append(f"{format_count(len(omitted_lines), 'more line')} not shown; select a range.")
    return [*elements, render_note(" ".join(filter(None, notes)))] if any(notes) else elements


def render_text_notices(file: AnnotatedFile) -> list[Element]:
    lines, state, explanation = file.text
    if lines and not state and max(file.lines, default=0) > len(lines):
        state, explanation = "edited", "It is shorter than the file that was recorded."
    return [Notice("warning", f"This file is {state}.", explanation)] if state else []


def render_code(file: AnnotatedFile, numbers: Sequence[int], current: int = 0) -> CodeBlock:
    annotated_lines = list(set(file.lines).intersection(numbers))
    format_cells = (
        _format_time_cells
        if file.time_description
        else _format_change_cells
        if file.changes
        else _format_count_cells
    )
    titles, rows = drop_empty_columns([format_cells(file, line) for line in annotated_lines])
    gutters = dict(zip(annotated_lines, rows, strict=True))
    blank_cells, noun = [()] * len(titles), get_event_noun(file.log)

    def render_line(number: int, code: Line) -> CodeLine:
        rejection_note = []
        if number in file.rejected_counts:
            rejection_note = [
                Span(f"   {file.rejected_counts[number]:,} rejected by the growth limit", "remark")
            ]
        if number not in gutters:
            return CodeLine(number, blank_cells, code, rejection_note, is_current=number == current)
        suffix_spans = [*_format_names(file.names.get(number, []), noun), *rejection_note]
        heat = max(MAX_HEAT * file.relative_weights.get(number, 0), 0.01)
        return CodeLine(number, gutters[number], code, suffix_spans, heat, number == current)

    return CodeBlock(
        titles, list(map(render_line, numbers, _highlight_lines(file, numbers), strict=False))
    )


def _format_names(names: Sequence[str], noun: str) -> Line:
    if not (names and noun):
        return ()
    short_names = (
        list(dict.fromkeys(map(get_unqualified_name, names))) if noun == "callee" else names
    )
    hint = truncate_text(", ".join(names[:20]), 500)
    return [Span(f"   ← {format_list(short_names, limit=3)}", "remark", hint)]


def _select_line_numbers(file: AnnotatedFile, annotated_lines: list[int]) -> list[int]:
    length = file.text.length
    if file.selected_lines is not None:
        return sorted(
            {
                *range(
                    max(1, file.selected_lines.start), min(file.selected_lines.stop, length + 1)
                ),
                *annotated_lines,
            }
        )
    context_count = 0 if file.text.state == "quoted" else CONTEXT_LINE_COUNT
    nearby_lines = {
        number
        for line in annotated_lines
        for number in range(max(1, line - context_count), min(line + context_count, length) + 1)
    }
    # A fold of one line saves nothing.
    edges = {0, *nearby_lines, length + 1}
    gaps = {number + 1 for number in edges if context_count and number + 2 in edges}
    return sorted({*nearby_lines, *gaps, *annotated_lines})


def _highlight_lines(file: AnnotatedFile, numbers: Sequence[int]) -> Iterator[Line]:
    text, highlighted_numbers = file.text.lines, numbers[:MAX_HIGHLIGHTED_LINES]
    for _, group in groupby(enumerate(highlighted_numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in group]
        highlighted_lines = highlight_lines(file.path, text, range(run[0], run[-1] + 1))[: len(run)]
        yield from (line or () for _, line in zip_longest(run, highlighted_lines))
    yield from (
        list(map(normalize_source_line, text[line_number - 1 : line_number]))
        for line_number in numbers[MAX_HIGHLIGHTED_LINES:]
    )


def format_cost_change(change: float) -> Span:
    """Render a signed cost change, red for an increase and green for a decrease."""
    return Span(
        format_signed_number(change), "red" if change > 0 else "green" if change else "muted"
    )


def _format_count_cells(file: AnnotatedFile, line: int) -> dict[str, Line]:
    count, inlined_count, nan, score = file.counts(line)
    return {
        "obs": [Span(f"{count:,}", "strong" if count else "muted")],
        "inlined": []
        if inlined_count is None
        else [Span(f"{inlined_count:,}", "" if inlined_count else "muted")],
        "mean score": [] if score is None else [render_number(score)],
        "NaN": [Span(f"{nan:,}", "badge nan")] if nan else [],
    }


def _format_change_cells(file: AnnotatedFile, line: int) -> dict[str, Line]:
    count, inlined_count, _, _ = file.counts(line)
    return {
        file.unit: [format_cost_change(file.changes[line])],
        "inlined": [f"{inlined_count:,}"] if inlined_count else [],
        "kept": [f"{kept_count:,}"] if (kept_count := count - (inlined_count or 0)) else [],
    }


def _format_time_cells(file: AnnotatedFile, line: int) -> dict[str, Line]:
    op_time, total, names, count = file.profile[line]
    return {
        "total": [Span(time_to_readable_str(total), "strong")],
        "op time": [] if op_time == total else [time_to_readable_str(op_time)],
        "count": [f"{count:,}"],
        "names": [f"{names:,}"],
    }


def _format_path(path: str, style: str) -> Span:
    """Render `path`, truncated at its start."""
    suffix = path[match.end() :] if (match := _PACKAGES_PREFIX_PATTERN.match(path)) else path
    return (
        Span(path, style) if suffix[-80:] == path else Span(f"…{suffix[-79:]}", style, path[:500])
    )
