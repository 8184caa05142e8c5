"""`log.source()`: observations on their source lines, for any recorder."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any, NamedTuple

from ..arrays.result import ListResult
from ..core.trail import TraceEvent, compute_text_digest, is_library_file
from ..core.view import View
from ..demangling import demangle_symbol
from ..errors import UnknownNameError, UsageError
from ..query.filters import find_events_in_interval, make_name_predicate, require_times
from ..query.units import parse_time_interval
from ..runtime.progress import get_running_shell
from .annotation import AnnotatedFile
from .files import read_source_text
from .lines import annotate_source, group_by_line, list_source_files_against_dump
from .profile import (
    SUPPLIED_TIME_DESCRIPTION,
    WALL_TIME_DESCRIPTION,
    ProfileRecord,
    annotate_source_against_profile,
    read_profile_records,
    to_profile_records,
)

__all__ = ["AnnotatedFile", "SourceFile", "SourceFiles", "SourceFilter", "build_source_view"]

_CELL_PATTERN = re.compile(r"In\s*\[(\d{1,9})\]")


class SourceFilter(NamedTuple):
    """The arguments of `Log.source` that select events."""

    name: str = ""
    whole_stack: bool = False
    time: str = ""
    duration: str = ""


class SourceFile(NamedTuple):
    path: str
    is_library: bool
    observations: int
    lines: int
    names: int
    time: float | None
    """In microseconds, in profile mode."""


@dataclass(frozen=True, repr=False, eq=False)
class SourceFiles(ListResult[SourceFile]):
    """The source files of a log: the user's files first, then by number of observations.

    Each entry has a `path`, `is_library`, and counts of `observations`, `lines` and `names`.

    >>> tl.load(tl.sample("tfdbg")).source()[0].path
    '/project/make_tf_dump.py'
    """

    log: View
    entries: list[SourceFile]
    time_description: str


def build_source_view(
    view: View,
    path: str | PathLike[str] | None,
    lines: str | range | None,
    source_filter: SourceFilter,
    profile: bool | Iterable[Any] | str | PathLike[str],
) -> SourceFiles | AnnotatedFile:
    if isinstance(profile, bool) and not view.recorders:
        raise UsageError(
            "This log has no source locations.",
            "For the inliner, add clang's remarks: log.with_remarks(FILE), or --remarks FILE.",
        )
    events = group_by_line(
        _filter_events(view, source_filter), whole_stack=source_filter.whole_stack
    )
    records = _get_profile_records(view, source_filter, profile, events)
    time_description = (
        ""
        if profile is False
        else WALL_TIME_DESCRIPTION
        if profile is True
        else SUPPLIED_TIME_DESCRIPTION
    )
    file_counts = list_source_files_against_dump(view) if isinstance(profile, bool) else []
    known_paths = [file.path for file in file_counts] or list(records)
    paths = known_paths if path is None else _match_paths(view, os.fspath(path), known_paths)
    if len(paths) == 1 and (path is not None or lines is not None):
        (selected_path,) = paths
        matches_name = make_name_predicate(source_filter.name)
        ops = annotate_source(view, selected_path, file_stack_top=not source_filter.whole_stack)
        file_events = events.get(selected_path, {})
        has_time_filter = source_filter.time or source_filter.duration
        names = {
            line: matching_names
            for line, op_names in ops.items()
            if (line in file_events or not has_time_filter)
            and (matching_names := list(filter(matches_name, dict.fromkeys(op_names))))
        }
        totals = annotate_source_against_profile(records.get(selected_path, []), selected_path)
        text = read_source_text(view, selected_path)
        return AnnotatedFile(
            view,
            selected_path,
            text,
            file_events,
            names,
            _parse_line_range(lines),
            totals,
            time_description,
        )
    if lines is not None:
        raise UsageError(
            f"lines={lines!r} requires one source file, got {len(paths)}.", "Pass its path."
        )
    files = [_summarize_file(name, events.get(name, {}), records.get(name)) for name in paths]
    files.sort(key=lambda file: (file.is_library, -(file.time or 0), -file.observations))
    # A file may only define ops that never ran. List it only if it is the user's own code.
    visible_files = [
        file
        for file in files
        if file.lines or (source_filter == SourceFilter() and not file.is_library)
    ]
    return SourceFiles(view, visible_files, time_description)


def _filter_events(view: View, source_filter: SourceFilter) -> list[TraceEvent]:
    events = (
        find_events_in_interval(view, source_filter.time) if source_filter.time else view.events
    )
    if source_filter.duration:
        matches_duration = parse_time_interval(source_filter.duration).contains
        events = [
            event
            for event in events
            if event.duration is not None and matches_duration(event.duration)
        ]
    matches_name = make_name_predicate(source_filter.name)
    return (
        [event for event in events if matches_name(demangle_symbol(event.name))]
        if source_filter.name
        else events
    )


def _get_profile_records(
    view: View,
    source_filter: SourceFilter,
    profile: Any,
    events: Mapping[str, Mapping[int, list[TraceEvent]]],
) -> dict[str, list[ProfileRecord]]:
    records = []
    if profile is True:
        require_times(view)
        records = to_profile_records(events)
    elif profile is not False:
        matches_name = make_name_predicate(source_filter.name)
        interval = parse_time_interval(source_filter.duration or ">=0")
        user_records = read_profile_records(profile)
        records = [
            r for r in user_records if matches_name(r.node_name) and interval.contains(r.exec_time)
        ]
    by_path: dict[str, list[ProfileRecord]] = {}
    for record in records:
        by_path.setdefault(record.file_path, []).append(record)
    return by_path


def _match_paths(view: View, pattern: str, known_paths: list[str]) -> list[str]:
    """Return the paths that equal `pattern`, else those that end with it, else those it matches."""
    matches = (
        [path for path in known_paths if path == pattern]
        or [
            path
            for path in known_paths
            if path.endswith("/" + pattern) or pattern.endswith("/" + path)
        ]
        or _match_cell(view, pattern, known_paths)
        or list(filter(make_name_predicate(pattern), known_paths))
    )
    if not matches:
        raise UnknownNameError.from_known_names("source file", pattern, known_paths)
    return matches


def _match_cell(view: View, pattern: str, known_paths: list[str]) -> list[str]:
    """Return the notebook cell that a name such as `In[2]` denotes.

    A cell gets a new number on each run, so match the text that ran under that number, or else the
    log's only cell.
    """
    if not (cell := _CELL_PATTERN.fullmatch(pattern)):
        return []
    cells, file_infos = list(filter(_CELL_PATTERN.fullmatch, known_paths)), view.trail.files
    shell = get_running_shell()
    history = shell.history_manager.input_hist_parsed if shell else []
    digests = [compute_text_digest(text.split("\n")) for text in history[int(cell[1]) :][:1]]
    identical_cells = [
        name for name in cells if name in file_infos and file_infos[name].digest in digests
    ]
    return identical_cells[-1:] or (cells if len(cells) == 1 else [])


def _summarize_file(
    path: str, events: Mapping[int, list[TraceEvent]], records: list[ProfileRecord] | None
) -> SourceFile:
    file_events = [event for line_events in events.values() for event in line_events]
    lines = {*events, *(record.line_number for record in records or ())}
    names = {event.name for event in file_events} | {record.node_name for record in records or ()}
    time = sum(record.exec_time for record in records) if records else None
    rows = {event.row for event in file_events}
    return SourceFile(path, is_library_file(path), len(rows), len(lines), len(names), time)


def _parse_line_range(lines: str | range | None) -> range | None:
    """Parse a range such as "120-140", which includes both ends."""
    if lines is None or isinstance(lines, range):
        return lines
    match = re.fullmatch(r"\s*(\d{,9})\s*(?:([-:,–]|\.\.)\s*(\d{,9}))?\s*", str(lines))
    first = int(match[1] or 1) if match else 0
    last = (int(match[3] or 10**9) if match[2] else first) if match else -1
    if last < first:
        raise UsageError(f"lines must be a range such as 120-140, got {lines!r}.")
    return range(first, last + 1)
