"""Events grouped by source file and line."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

from ..core.trail import Recorder, Stack, TraceEvent, get_tensor_name, is_library_file
from ..core.view import LogHandle, View
from ..demangling import demangle_symbol
from ..io.loading import as_view
from ..query.filters import compile_pattern

_GRAPH_CALL_PATTERN = re.compile(r"__(inference|forward|backward)_")
# In `operator<<int>`, the second bracket opens the template arguments.
_OPERATOR = r"operator(?:\(\)|\[\]| [\w :*&]+(?:\[\])?|<=>|<<(?=[=<(])=?|<=?|[-+*/%^&|~!=>,]+)"
_TOKEN_PATTERN = re.compile(rf"{_OPERATOR}|[\w$~.'{{}}#]+|[][()<>]")
_CLOSERS = {"(": ")", "<": ">", "[": "]"}
_IGNORED_TOKEN_PATTERN = re.compile(r"const|volatile|restrict|h[0-9a-f]{16}|[])>]")
_CLOSURE_PATTERN = re.compile(r"'lambda\d*'|\$_\d+")


class FileCounts(NamedTuple):
    path: str
    is_library: bool
    ops: int
    tensors: int
    records: int
    first_line: int


def get_stack_lines(stack: Stack, *, whole_stack: bool) -> set[tuple[str, int]]:
    """Return every (path, line) of `stack`, or only the innermost of each file."""
    lines = [(frame.path, frame.line) for frame in stack if frame.line]
    return set(lines if whole_stack else dict(lines).items())


def group_by_line(
    events: Iterable[TraceEvent], *, whole_stack: bool
) -> dict[str, dict[int, list[TraceEvent]]]:
    files: defaultdict[str, dict[int, list[TraceEvent]]] = defaultdict(lambda: defaultdict(list))
    buckets_by_stack: dict[Stack, list[list[TraceEvent]]] = {}
    for event in events:
        if (buckets := buckets_by_stack.get(event.stack)) is None:
            lines = get_stack_lines(event.stack, whole_stack=whole_stack)
            buckets = buckets_by_stack[event.stack] = [files[path][line] for path, line in lines]
        for bucket in buckets:
            bucket.append(event)
    return {path: dict(sorted(lines.items())) for path, lines in sorted(files.items())}


def get_op_events(view: View) -> list[TraceEvent]:
    """Return each graph op once, and every eager op, call site or write."""
    definitions = view.trail.definitions
    graph_op_keys = {(op.name, op.stack) for op in definitions}
    return (definitions if view.is_whole else view.trail.get_definitions(view.events)) + [
        event
        for event in view.events
        if (event.name, event.stack) not in graph_op_keys
        and not _GRAPH_CALL_PATTERN.match(getattr(event, "op_type", ""))
        and get_tensor_name(event) in ("", f"{event.name}:0")
    ]


def annotate_source(
    dump: LogHandle | View,
    source_file_path: str,
    do_dumped_tensors: bool = False,
    file_stack_top: bool = False,
    min_line: int | None = None,
    max_line: int | None = None,
) -> dict[int, list[str]]:
    """Return the op or callee names on each line of a file, in [`min_line`, `max_line`).

    `dump` is a log. `do_dumped_tensors` names the tensors instead, and `file_stack_top` counts
    only the innermost frame that a stack has in this file.

    >>> dump = tl.load(tl.sample("tfdbg"))
    >>> list(annotate_source(dump, "/project/make_tf_dump.py", min_line=34, max_line=36))
    [34, 35]
    """
    dump = as_view(dump)
    events = dump.events if do_dumped_tensors else get_op_events(dump)
    lines = group_by_line(events, whole_stack=not file_stack_top).get(str(source_file_path), {})
    return {
        line: list(dict.fromkeys(get_tensor_name(event) or event.name for event in line_events))
        if do_dumped_tensors
        else [demangle_symbol(event.name) for event in line_events]
        for line, line_events in lines.items()
        if is_line_in_range(line, min_line, max_line)
    }


def list_source_files_against_dump(
    dump: LogHandle | View,
    path_regex_allowlist: str | None = None,
    node_name_regex_allowlist: str | None = None,
) -> list[FileCounts]:
    """Return the counts of each file on any stack of the log `dump`, sorted by path.

    The two regular expressions filter paths and op names. They match at the start.

    >>> list_source_files_against_dump(tl.load(tl.sample("tfdbg")), "/project")[0].path
    '/project/make_tf_dump.py'
    """
    dump = as_view(dump)
    matches_path, matches_name = map(
        make_prefix_matcher, (path_regex_allowlist, node_name_regex_allowlist)
    )
    ops, records = (
        group_by_line(
            (event for event in events if matches_name(demangle_symbol(event.name))),
            whole_stack=False,
        )
        for events in (get_op_events(dump), dump.events)
    )
    rows = []
    for path in filter(matches_path, sorted(ops | records)):
        file_events = [
            event for line_events in records.get(path, {}).values() for event in line_events
        ]
        tensors = {get_tensor_name(event) for event in file_events} - {""}
        op_count = sum(map(len, ops.get(path, {}).values()))
        first_line = min(ops.get(path) or records[path])
        rows.append(
            FileCounts(
                path, is_library_file(path), op_count, len(tensors), len(file_events), first_line
            )
        )
    return rows


def get_event_noun(view: View) -> str:
    """Return the noun for the names on a line: "op", "callee" or ""."""
    recorders = view.recorders
    if Recorder.DUMP in recorders:
        return "op"
    return "callee" if Recorder.REMARKS in recorders else ""


@lru_cache(maxsize=4096)
def get_unqualified_name(name: str) -> str:
    """Return a demangled name without types, scopes, arguments or Rust's hash."""
    identifiers, closers = ["", name], list[str]()
    for token in _TOKEN_PATTERN.findall(name):
        # Between parentheses, < and > may be comparisons.
        if token in _CLOSERS and (token != "<" or closers[-1:] != [")"]):
            closers.append(_CLOSERS[token])
        elif closers[-1:] == [token]:
            closers.pop()
        elif not closers and not _IGNORED_TOKEN_PATTERN.fullmatch(token):
            identifiers.append(token)
    return (
        "lambda"
        if identifiers[-1] == "operator()" and _CLOSURE_PATTERN.fullmatch(identifiers[-2])
        else identifiers[-1]
    )


def is_line_in_range(line: int, first: int | None, end: int | None) -> bool:
    return (first is None or first <= line) and (end is None or line < end)


def make_prefix_matcher(pattern: str | None) -> Callable[[str], object]:
    return compile_pattern(pattern or "", pattern or "").match
