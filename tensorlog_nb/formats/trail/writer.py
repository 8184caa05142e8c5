"""Encode events as trail lines, with paths reduced to what the source view needs."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

from google_crc32c import extend
from msgspec import to_builtins
from msgspec.structs import replace

from ...core.index import to_row_array
from ...core.trail import Recorder, SkipEvent, SourceFileInfo, Stack, TraceEvent, is_library_file
from ...core.view import View
from ...storage.atomic_output import open_atomic_output
from . import END_LINE, SEAL_PREFIX, VERSION, check_replaceable, get_trail_path
from .records import find_last_seal, parse_header, parse_records

_encode = json.JSONEncoder(separators=(",", ":")).encode


class TrailCheckpoint(NamedTuple):
    """The state of a `TrailWriter` after a seal."""

    stack_count: int = 0
    length: int = 0
    """The number of log bytes that `log_checksum` covers."""
    log_checksum: int = 0
    trail_checksum: int | None = None
    """None before the first seal."""


class TrailWriter:
    """Encodes events as lines. `seal` returns the lines added since the previous seal."""

    def __init__(self, recorders: Iterable[Recorder]) -> None:
        self._header_line = _encode({"tensorlog_trail": VERSION, "recorders": sorted(recorders)})
        self._stack_indices: dict[Stack, int] = {}
        self.restore_checkpoint(TrailCheckpoint())

    @classmethod
    def resume(cls, data: bytes, body_length: int) -> tuple[Self, int]:
        """Return a writer that continues the trail `data`, and the length of `data` to keep.

        `body_length` is the log's length after its header line. Pass the body from offset
        `checkpoint.length` to `add_log_bytes`. Raise `NotALogError` if `data` is corrupt.
        """
        writer = cls(parse_header(data)[1])
        if not (seal := find_last_seal(data, body_length)):
            return writer, 0
        stacks = parse_records(data := data[: seal.end], "")[1]
        writer._stack_indices = {stack: index for index, stack in enumerate(stacks)}
        writer.restore_checkpoint(
            TrailCheckpoint(len(stacks), seal.log_length, seal.log_checksum, extend(0, data))
        )
        return writer, seal.end

    @property
    def checkpoint(self) -> TrailCheckpoint:
        return TrailCheckpoint(
            self._stack_count, self._length, self._log_checksum, self._trail_checksum
        )

    def restore_checkpoint(self, checkpoint: TrailCheckpoint) -> None:
        """Discard everything that was added after `checkpoint`."""
        self._stack_count, self._length, self._log_checksum, self._trail_checksum = checkpoint
        self._lines = [self._header_line] if self._trail_checksum is None else []
        self._stack_indices = {
            stack: index for stack, index in self._stack_indices.items() if index < checkpoint[0]
        }

    def has_stack(self, stack: Stack) -> bool:
        return stack in self._stack_indices

    def add_log_bytes(self, data: bytes) -> None:
        """Extend the log checksum with the next bytes after the log's header line."""
        self._length += len(data)
        self._log_checksum = extend(self._log_checksum, data)

    def add_file(self, name: str, info: SourceFileInfo) -> None:
        fields = [name, info.path, info.digest, info.recorded_at, list(info.quoted_lines.items())]
        self._lines.append(_encode({"file": fields}))

    def add_event(self, event: TraceEvent) -> None:
        if (stack_index := self._stack_indices.get(event.stack)) is None:
            stack_index = self._stack_indices[event.stack] = self._stack_count
            self._stack_count += 1
            self._lines.append(_encode({"stack": event.stack}))
        record = to_builtins(replace(event, stack=()))
        record["stack"] = stack_index
        self._lines.append(_encode(record))

    def add_end(self) -> None:
        """Record that the log was closed. A seal must follow."""
        self._lines.append(END_LINE.decode().rstrip())

    def seal(self) -> bytes:
        data, self._lines = "\n".join([*self._lines, ""]).encode(), []
        checksum = extend(self._trail_checksum or 0, data)
        seal = b"%b[%d,%d,%d]}\n" % (SEAL_PREFIX, self._length, self._log_checksum, checksum)
        self._trail_checksum = extend(checksum, seal)
        return data + seal


def anonymize_path(path: str) -> str:
    """Return `path` without the working directory, home directory or environment prefix."""
    path = re.sub(r"^.+(?=/(site-packages|dist-packages)/)", "…", path)
    path = re.sub(r"^.+(?=/lib(64)?/python\d)", "…", path)
    for directory, prefix in (Path.cwd(), ""), (Path.home(), "~/"):
        if len(directory.parts) > 1 and Path(path).is_relative_to(directory):
            return prefix + Path(path).relative_to(directory).as_posix()
    return path


def encode_embedded_trail(view: View) -> str:
    """Return the trail for a format that stores it inside the file."""
    return encode_trail(view, ()).decode() if view.recorders else ""


def save_trail(view: View, log_path: Path) -> None:
    """Write the trail of `view`, if it has one, beside the LLVM log that `view` was read from."""
    if view.recorders:
        check_replaceable(path := get_trail_path(log_path))
        with open_atomic_output(path) as file:
            file.write(encode_trail(view, (span.read() for span in view.log_index.spans[1:])))


def encode_trail(view: View, body: Iterable[bytes]) -> bytes:
    """Return the trail file of `view`. `body` is the saved log without its header line."""
    view = view.sort_by_row()
    trail, writer, positions_by_row = view.trail, TrailWriter(view.recorders), defaultdict(list)
    for position, row in enumerate(to_row_array(view.rows).tolist()):
        positions_by_row[row].append(position)
    definitions = trail.definitions if view.is_whole else trail.get_definitions(view.events)
    events = [(op.row, op) for op in definitions]
    # A skipped tensor has one event for the whole run, so every selection must keep it.
    skips = [event for event in trail.events if isinstance(event, SkipEvent)] if len(view) else []
    events += [(0, event) for event in skips if event.row not in positions_by_row]
    events += [(row, event) for event in view.events for row in positions_by_row[event.row]]
    lines_by_path, anonymized_paths = defaultdict(set), {}
    for stack in dict.fromkeys(event.stack for _, event in events):
        anonymized_paths[stack] = tuple(f._replace(path=anonymize_path(f.path)) for f in stack)
        for frame in stack:
            lines_by_path[frame.path].add(frame.line)
    for path in sorted(lines_by_path.keys() & trail.files.keys()):
        info = _minimize_file_info(trail.files[path], lines_by_path[path])
        writer.add_file(anonymize_path(path), info)
    for row, event in events:
        writer.add_event(replace(event, row=row, stack=anonymized_paths[event.stack]))
    for piece in body:
        writer.add_log_bytes(piece)
    writer.add_end()
    return writer.seal()


def _minimize_file_info(info: SourceFileInfo, line_numbers: set[int]) -> SourceFileInfo:
    """Return `info` with an anonymized path, quoting only `line_numbers` of user code."""
    text_by_line = {**info.quoted_lines, **dict(enumerate(info.text, 1))}
    quoted_numbers = [] if is_library_file(info.path) else sorted(line_numbers & set(text_by_line))
    resolved_path = os.path.join(info.base_directory, info.path)  # noqa: PTH118
    path = resolved_path if os.path.isfile(resolved_path) else info.path  # noqa: PTH113
    quoted_lines = {number: text_by_line[number] for number in quoted_numbers}
    return SourceFileInfo(anonymize_path(path), info.digest, info.recorded_at, quoted_lines)
