"""Time by source line, from a log's timestamps or from the user's records."""

import csv
import io
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any, NamedTuple

from ..core.trail import TraceEvent
from ..errors import UsageError
from ..storage.streams import read_small_file
from ..text_formatting import truncate_text
from .lines import is_line_in_range, make_prefix_matcher

MAX_BYTES = 256 << 20
WALL_TIME_DESCRIPTION = (
    "A record's time is the wall time since the record before it. That includes all that ran "
    "in between, and the logging itself; it is not the time of the op or of the line alone."
)
SUPPLIED_TIME_DESCRIPTION = "Times are the exec_time of the records that were supplied."


class ProfileRecord(NamedTuple):
    """One run of an op or a call, for `log.source(profile=...)`. Times are in microseconds.

    >>> ProfileRecord("kernels.cpp", 126, "blur", 900).exec_time
    900
    """

    file_path: str
    line_number: int
    node_name: str
    exec_time: float
    op_time: float | None = None
    """The kernel's part of `exec_time`. None means all of it."""
    op_type: str = ""
    device_name: str = ""


class LineProfile(NamedTuple):
    total_op_time: float
    total_exec_time: float
    node_count: int
    node_exec_count: int


def annotate_source_against_profile(
    profile_data: Iterable[Any],
    source_file_path: str,
    node_name_filter: str | None = None,
    op_type_filter: str | None = None,
    min_line: int | None = None,
    max_line: int | None = None,
) -> dict[int, LineProfile]:
    """Return the totals of `profile_data` for each line in [`min_line`, `max_line`).

    The two filters are regular expressions that match at the start.

    >>> annotate_source_against_profile([("a.c", 3, "f", 900)], "a.c")[3].total_exec_time
    900.0
    """
    matches_name = make_prefix_matcher(node_name_filter)
    matches_type = make_prefix_matcher(op_type_filter)
    lines = defaultdict(list)
    for record in map(_to_profile_record, profile_data):
        is_in_file = record.file_path == str(source_file_path)
        is_selected = is_in_file and matches_name(record.node_name) and matches_type(record.op_type)
        if is_selected and is_line_in_range(record.line_number, min_line, max_line):
            lines[record.line_number].append(record)
    return {
        line: LineProfile(
            sum(
                record.exec_time if record.op_time is None else record.op_time for record in records
            ),
            sum(record.exec_time for record in records),
            len({(record.device_name, record.node_name) for record in records}),
            len(records),
        )
        for line, records in sorted(lines.items())
    }


def to_profile_records(files: Mapping[str, Mapping[int, list[TraceEvent]]]) -> list[ProfileRecord]:
    return [
        ProfileRecord(path, line, event.name, event.duration, None, getattr(event, "op_type", ""))
        for path, lines in files.items()
        for line, events in lines.items()
        for event in events
        if event.duration is not None
    ]


def read_profile_records(source: Iterable[Any] | str | PathLike[str]) -> list[ProfileRecord]:
    """Return records from tuples or mappings, or from a CSV file with a column per field."""
    if not isinstance(source, str | PathLike):
        return list(map(_to_profile_record, source))
    text = read_small_file(source, MAX_BYTES).decode("utf-8", errors="replace").strip()
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    rows, records = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter), []
    try:
        names = [name.strip().lower() for name in next(rows, [])]
        for row in rows:
            if fields := {n: v.strip() for n, v in zip(names, row, strict=False) if v.strip()}:
                records.append(_to_profile_record(fields))
    except (csv.Error, UsageError) as error:
        raise UsageError(f"{source}, line {rows.line_num}: {error}") from None
    if not records:
        raise UsageError(f"{source} contains no profile record.")
    return records


def _to_profile_record(source: Any) -> ProfileRecord:
    if isinstance(source, Mapping):
        source = {name: source[name] for name in ProfileRecord._fields if name in source}
    try:
        record = ProfileRecord(**source) if isinstance(source, Mapping) else ProfileRecord(*source)
        path, line, name, time, op_time, op_type, device = record
        if not 0 <= float(time) < math.inf:
            raise ValueError
        kernel_time = None if op_time is None else float(op_time)
        return ProfileRecord(
            str(path), int(line), str(name), float(time), kernel_time, str(op_type), device
        )
    except TypeError, ValueError, OverflowError:
        raise UsageError(
            f"{truncate_text(repr(source), 200)} is not a profile record.",
            "A record has a file_path, line_number, node_name and exec_time in microseconds.",
        ) from None
