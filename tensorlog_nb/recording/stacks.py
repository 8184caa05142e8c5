"""Converting Python frames to trail locations, with a record of each source file."""

import linecache
import os
import sys
from collections.abc import Callable, Sequence
from itertools import dropwhile, takewhile
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

from ..core.trail import Location, SourceFileInfo, Stack, compute_text_digest, is_library_file
from ..formats.trail.writer import anonymize_path
from ..provenance.files import cell_lines_by_digest
from ..runtime.progress import get_running_shell

MAX_FRAMES = 64
# IPython compiles the body of %%time under these filenames, and caches no source for them.
_TIMED_FILENAMES = "<timed exec>", "<timed eval>"


class _SourceText(NamedTuple):
    """The file or notebook cell that a code object was compiled from."""

    name: str
    lines: Sequence[str]
    is_cell: bool = False
    line_offset: int = 0
    """The number of lines before the one that Python numbers 1."""


class StackCache:
    """Converts each distinct stack once, and omits the files for which `is_hidden` is true."""

    def __init__(self, is_hidden: Callable[[str], bool] = lambda _: False) -> None:
        self._is_hidden = is_hidden
        self._file_infos: dict[Location, SourceFileInfo] = {}
        self._stacks: dict[tuple[int, ...], Stack] = {}
        self._code_objects: list[CodeType] = []

    def get_stack(self, frame: FrameType | None, outer_frame: FrameType | None = None) -> Stack:
        """Return the stack of `frame`, or only the part that `outer_frame` has called."""
        code_positions: list[int] = []
        current = frame
        while current and current is not outer_frame:
            code_positions += id(current.f_code), current.f_lasti
            current = current.f_back
        if (stack := self._stacks.get(key := tuple(code_positions))) is None:
            stack = self._stacks[key] = self._build_stack(frame, outer_frame)
        return stack

    def get_file_infos(self, stack: Stack) -> list[SourceFileInfo]:
        return [self._file_infos[location] for location in stack if location in self._file_infos]

    def _build_stack(self, frame: FrameType | None, outer_frame: FrameType | None) -> Stack:
        calls: list[tuple[CodeType, int]] = []
        while frame and frame is not outer_frame:
            # The cache keys contain the id of each code object, so it must stay alive.
            self._code_objects.append(code := frame.f_code)
            if not self._is_hidden(code.co_filename):
                calls.insert(0, (code, frame.f_lineno or 0))
            # The frames that run a timed cell all point at its first line.
            is_timed_cell = code.co_name == "<module>" and _find_timed_cell(code)
            frame = None if is_timed_cell else frame.f_back
        if not outer_frame:
            # Omit the kernel or launcher that called the user's code.
            calls = list(dropwhile(lambda call: _is_launcher(call[0]), calls)) or calls[-1:]
        locations = []
        for code, line in calls[-MAX_FRAMES:]:
            if text := _get_source_text(code):
                locations.append(Location(text.name, line + text.line_offset, code.co_name))
                if text.lines:
                    self._file_infos[locations[-1]] = _make_file_info(text, locations[-1].line)
        return tuple(locations)


def _is_launcher(code: CodeType) -> bool:
    is_console_script = Path(code.co_filename).parent == Path(sys.executable).parent
    return is_console_script or is_library_file(code.co_filename)


def _make_file_info(text: _SourceText, line: int) -> SourceFileInfo:
    info = SourceFileInfo(text.name, compute_text_digest(text.lines))
    if not text.is_cell:
        return info
    cell_lines_by_digest[info.digest] = text.lines
    return info._replace(quoted_lines={line: "".join(text.lines[line - 1 : line])})


def _get_source_text(code: CodeType) -> _SourceText | None:
    """Return the source of `code`. A %time statement has none, since its caller has the line."""
    if code.co_filename in _TIMED_FILENAMES:
        return _find_timed_cell(code)
    name = anonymize_path(code.co_filename)
    raw_lines = [] if is_library_file(name) else linecache.getlines(code.co_filename)
    lines = [line.rstrip("\n") for line in raw_lines]
    if lines and (shell := get_running_shell()):
        # A cell's filename depends on the frontend, so the cell is identified by its text.
        cells, source = shell.history_manager.input_hist_parsed, "\n".join(lines).rstrip()
        numbers = [number for number, cell in enumerate(cells) if cell.rstrip() == source]
        if numbers or not os.path.exists(code.co_filename):  # noqa: PTH110 (it may be no path)
            number = max(numbers, default=shell.execution_count)
            return _SourceText(f"In[{number}]", lines, is_cell=True)
    return _SourceText(name, lines)


def _find_timed_cell(code: CodeType) -> _SourceText | None:
    """Return the running %%time cell, or the last one that defines the function `code`."""
    if code.co_filename not in _TIMED_FILENAMES or not (shell := get_running_shell()):
        return None
    cells = list(enumerate(shell.history_manager.input_hist_raw))
    is_definition = not code.co_name.startswith("<")
    for number, cell in cells[-1:] if code.co_name == "<module>" else cells[::-1]:
        if cell.split(None, 1)[:1] != ["%%time"]:
            continue
        lines = cell.split("\n")
        offset = len(list(takewhile(lambda line: line.strip() in ("", "%%time"), lines))) or 1
        first_line = "".join(lines[offset + code.co_firstlineno - 1 :][:1]).strip()
        if not is_definition or first_line.startswith("@") or f" {code.co_name}" in first_line:
            return _SourceText(f"In[{number}]", lines, True, offset)
    return None
