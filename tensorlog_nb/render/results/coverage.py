"""The data that a verdict skipped."""

from collections import Counter
from collections.abc import Sequence

from ...core.skipped import SkippedData
from ...text_formatting import format_count
from ..components import render_distinct_names, render_path
from ..elements import Element, Line, Notice, Span, Table, render_note
from ..screen import get_row_limit

MAX_ROWS = 12


def render_skipped_data(skipped_data: Sequence[SkippedData]) -> list[Element]:
    """Render a warning and a table of `skipped_data`, or nothing if there is none."""
    if not skipped_data:
        return []
    counts = [
        "some observations" if kind == "observations" else format_count(count, kind)
        for kind, count in Counter(entry.kind for entry in skipped_data).items()
    ]
    subject = " and ".join(filter(None, [", ".join(counts[:-1]), counts[-1]]))
    visible_entries = skipped_data[: get_row_limit(MAX_ROWS)]
    names = render_distinct_names([entry.name for entry in visible_entries], 44)
    rows: list[list[Line]] = [
        [[render_path(name, 44) if kind == "file" else names[name]], [Span(reason, "wrapped")]]
        for kind, name, reason in visible_entries
    ]
    elements: list[Element] = [
        Notice("warning", "Incomplete.", f"This result does not cover {subject}."),
        Table(["skipped", "reason"], rows),
    ]
    if omitted_count := len(skipped_data) - len(visible_entries):
        elements.append(render_note(f"{omitted_count:,} more are in .skipped."))
    return elements
