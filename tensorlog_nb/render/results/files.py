"""Rendering of the list of files in a corpus."""

from typing import Any

import numpy as np

from ...core.contexts import Files
from ...text_formatting import format_count, truncate_text
from ..components import render_path, render_problems
from ..dispatch import register_renderer
from ..elements import Element, Line, Meter, Paragraph, Span, Table, render_note
from ..number_formatting import bytes_to_readable_str
from ..screen import get_row_limit

MAX_ROWS = 30


@register_renderer(Files, "Files", lambda result: [result.view])
def render_files(files: Files) -> list[Element]:
    heading = Paragraph([[Span(format_count(len(files), "file"), "title")]])
    return [
        heading,
        *render_problems(files.view.problems),
        *render_files_table(files, get_row_limit(MAX_ROWS)),
    ]


def render_files_table(files: Files, limit: int) -> list[Element]:
    """Render at most `limit` files, preferring those with problems and then the longest."""
    records, max_length = files.to_records(), max(1, int(files.lengths.max(initial=0)))
    order = np.lexsort((-files.lengths, np.array([not file["problem"] for file in records])))
    visible_records = (
        records if len(records) <= limit else [records[index] for index in order[:limit]]
    )
    has_mixed_formats = len({file["format"] for file in records}) > 1
    rows: list[list[Line]] = [
        [
            [render_path(file["file"])],
            [f"{file['observations']:,} ", Meter(file["observations"] / max_length)],
            [f"{file['contexts']:,}"],
            [bytes_to_readable_str(file["bytes"], include_b=True)],
            _render_file_status(file, with_format=has_mixed_formats),
        ]
        for file in visible_records
    ]
    table = Table(["file", "observations", "contexts", "log size", ""], rows, [1, 2, 3], True)
    selection = (
        "corrupt and the longest" if any(file["problem"] for file in visible_records) else "longest"
    )
    notes = []
    if len(records) > limit:
        notes.append(f"These are the {selection} of {len(records):,} files.")
    if ignored_count := files.view.ignored_file_count:
        notes.append(f"Ignored {format_count(ignored_count, 'file')} in no known log format.")
    return [table, render_note(" ".join(notes))] if notes else [table]


def _render_file_status(file: dict[str, Any], *, with_format: bool) -> Line:
    if file["problem"]:
        return [Span(truncate_text(file["problem"], 200), "red")]
    return [Span(file["format"], "muted")] if with_format else []
