"""Appending observations to a log and its trail. Each append is atomic across both files."""

import os
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from ..arrays.spec import FeatureInfo
from ..core.metadata import Metadata, Module, ModuleDetails
from ..core.trail import Recorder, TraceEvent
from ..core.view import View
from ..errors import UsageError, WriteError
from ..formats.llvm import LLVM
from ..formats.llvm.syntax import LogHeader
from ..formats.llvm.writer import CONTINUATION_METADATA, encode_event, encode_header, encode_outcome
from ..formats.stored_metadata import StoredMetadata
from ..formats.trail import check_replaceable, get_trail_path
from ..formats.trail.writer import TrailCheckpoint, TrailWriter
from ..io.registry import get_format_by_suffix
from ..io.saving import check_log_overwrite
from ..storage.atomic_output import is_file_or_absent
from ..storage.failures import MAX_RECORD_BYTES
from ..storage.streams import expand_user_path, get_compression_by_suffix
from .output_file import RecordingFile
from .stacks import StackCache

# A header with more features is written once, and then repeated by its id.
_MAX_REPEATED_FEATURE_COUNT = 32
_MAX_HEADER_IDS = 16


class AppenderState(NamedTuple):
    """What has been written. It is replaced in one assignment, which no interrupt can split."""

    header: LogHeader | None = None
    feature_infos: Mapping[str, FeatureInfo] = {}
    has_continuation: bool = False
    """Whether the log has more than one header."""
    header_ids: Mapping[LogHeader, int] = {}
    context: str | None = None
    pending_context_lines: bytes = b""
    """The lines of the contexts that began before the first header."""
    next_observation_id: int = 0
    row_count: int = 0
    body_bytes: int = 0
    """The length of the log after its first header."""
    trail_bytes: int = 0
    trail: TrailCheckpoint = TrailCheckpoint()


def check_appendable(path: Path) -> None:
    """Raise if a new log cannot be created at `path`."""
    if get_format_by_suffix(os.fspath(path)) is not LLVM:
        raise UsageError(
            f"The format of {path} cannot be written incrementally.",
            "Write a .log file, and convert it with log.save.",
        )
    check_log_overwrite(path)


class LogAppender:
    """Writes without buffering. A suffix such as .gz compresses the log when it is closed."""

    def __init__(
        self,
        path: str | PathLike[str],
        details: ModuleDetails,
        stacks: StackCache | None,
        resumed_view: View | None = None,
    ) -> None:
        """Create the log, or continue the one that `resumed_view` was opened from.

        `details` are stored in the first header. Without `stacks`, no trail is written.
        """
        check_appendable(expand_user_path(path))
        self._file = RecordingFile(path, is_resumed=bool(resumed_view))
        self._module = Module(details=details)
        self.path, self._is_regular = self._file.path, is_file_or_absent(path)
        self._stacks = stacks if self._is_regular else None
        if self._stacks:
            check_replaceable(trail_path := get_trail_path(self.path))
            self._trail_file = RecordingFile(trail_path, is_resumed=bool(resumed_view))
        self._trail = TrailWriter([Recorder(details.recorder)])
        self._file.write(b"")
        self.state, self._is_closed, self._has_partial_write = AppenderState(), False, False
        self._process_id, self._last_event_time = os.getpid(), time.perf_counter()
        self._next_ids_by_context: dict[str | None, int] = {}
        if resumed_view:
            self._resume(resumed_view)

    def begin_context(self, name: str) -> None:
        self._ensure_writable()
        self._next_ids_by_context[self.state.context] = self.state.next_observation_id
        next_id, line = self._next_ids_by_context.get(name, 0), encode_event(context=name)
        state = self.state._replace(context=name, next_observation_id=next_id)
        if state.header:
            self._commit(state, b"", line, ())
        else:
            self.state = state._replace(pending_context_lines=state.pending_context_lines + line)

    def append(
        self,
        header: LogHeader,
        new_infos: Mapping[str, FeatureInfo],
        buffers: Sequence[Any],
        score: bytes | None,
        events: Sequence[TraceEvent],
    ) -> None:
        """Append one observation, whose `buffers` contain the features of `header`."""
        self._ensure_writable()
        if self.state.context is None:
            self.begin_context("")
        state, first_line, prefix = self.state, b"", b""
        if new_infos or (header is not state.header and header != state.header):
            state, first_line, prefix = self._declare_header(header, new_infos)
        observation_id = state.next_observation_id
        pieces = [prefix, b'{"observation":%d}\n' % observation_id, *buffers, b"\n"]
        if score is not None:
            pieces.append(encode_outcome(observation_id, score))
        state = state._replace(
            next_observation_id=observation_id + 1, row_count=state.row_count + 1
        )
        self._commit(state, first_line, b"".join(pieces), events)

    def close(self, *, is_complete: bool = True) -> None:
        """Close the files. Unless `is_complete`, readers report that the run did not finish."""
        # A forked worker has a copy of its parent's appender.
        if self._is_closed or self._process_id != os.getpid():
            return
        try:
            if is_complete and self._file.is_current:
                self._finish_files()
        finally:
            self._is_closed = True
            self._file.close()
            if self._stacks:
                self._trail_file.close()

    def _resume(self, view: View) -> None:
        """Continue after the last complete observation of `view`, which has one context."""
        self._file.decompress()
        if view.problems:
            self._file.truncate(view.problems[0].byte_offset)
        with self._file.open_for_reading() as file:
            header_bytes = len(file.readline())
            body_bytes, trail_bytes = file.seek(0, os.SEEK_END) - header_bytes, 0
            # The view has no recorders if the trail is missing or belongs to another log.
            if view.recorders:
                trail_data = get_trail_path(self.path).read_bytes()
                self._trail, trail_bytes = TrailWriter.resume(trail_data, body_bytes)
            self._trail_file.truncate(trail_bytes)
            file.seek(header_bytes + self._trail.checkpoint.length)
            for chunk in iter(partial(file.read, 1 << 20), b""):
                self._trail.add_log_bytes(chunk)
        self.state = AppenderState(
            header=LogHeader(()),
            feature_infos=view.metadata.features,
            has_continuation=True,
            context=view.metadata.context_names[-1],
            next_observation_id=len(view),
            row_count=len(view),
            body_bytes=body_bytes,
            trail_bytes=trail_bytes,
            trail=self._trail.checkpoint,
        )

    def _finish_files(self) -> None:
        self._ensure_writable()
        if not self.state.header:
            self._commit(*self._declare_header(LogHeader(()), {}), ())
        if self._stacks and self.state.trail_bytes:
            self._trail.add_end()
            self._trail_file.append(self._trail.seal())
        if self._is_regular and get_compression_by_suffix(self.path.name):
            with self._file.open_for_rewriting(compress=True) as (source, destination):
                shutil.copyfileobj(source, destination)

    def _declare_header(
        self, header: LogHeader, new_infos: Mapping[str, FeatureInfo]
    ) -> tuple[AppenderState, bytes, bytes]:
        """Return the new state, the log's first line if any, and the next observation's prefix."""
        if (size := header.record_bytes + header.score_bytes) > MAX_RECORD_BYTES:
            raise UsageError(
                f"An observation of {size:,} bytes exceeds the limit of "
                f"{MAX_RECORD_BYTES >> 30} GiB."
            )
        state, previous = self.state._replace(header=header), self.state.header
        if new_infos:
            state = state._replace(feature_infos={**state.feature_infos, **new_infos})
        # The first header must keep describing its observations, so it can only gain a score.
        if previous and (
            state.has_continuation
            or not self._is_regular
            or previous.features != header.features
            or previous.score not in (None, header.score)
        ):
            state, line = self._encode_continuation(state, header, new_infos)
            return state._replace(has_continuation=True), b"", line
        line = encode_header(replace(header, stored=self._serialize_metadata(state.feature_infos)))
        if not previous:
            return state, line, state.pending_context_lines
        # LLVM's own reader stops at a second header, so the first is rewritten instead.
        with self._file.open_for_rewriting(compress=False) as (source, destination):
            source.readline()
            destination.write(line)
            shutil.copyfileobj(source, destination)
        self.state = state
        return state, b"", b""

    def _encode_continuation(
        self, state: AppenderState, header: LogHeader, new_infos: Mapping[str, FeatureInfo]
    ) -> tuple[AppenderState, bytes]:
        stored_metadata = dict[str, Any](CONTINUATION_METADATA)
        if new_infos:
            stored_metadata["features"] = self._serialize_metadata(new_infos)["features"]
        elif len(header.features) > _MAX_REPEATED_FEATURE_COUNT:
            if header in state.header_ids:
                return state, encode_event(features=state.header_ids[header])
            # A header redefines its id, so ids are reused when the table is full.
            header_ids = state.header_ids if len(state.header_ids) < _MAX_HEADER_IDS else {}
            stored_metadata["id"] = len(header_ids)
            state = state._replace(header_ids={**header_ids, header: len(header_ids)})
        return state, encode_header(replace(header, stored=stored_metadata))

    def _serialize_metadata(self, infos: Mapping[str, FeatureInfo]) -> dict[str, Any]:
        return StoredMetadata(Metadata([self._module], features=infos)).to_json()

    def _commit(
        self, state: AppenderState, first_line: bytes, body: bytes, events: Sequence[TraceEvent]
    ) -> None:
        """Write the log and then the trail, so that no event precedes its observation."""
        self._has_partial_write = True
        try:
            self._file.write(first_line + body if first_line else body)
            trail_lines = self._encode_trail_lines(body, events) if self._stacks else b""
            if trail_lines:
                self._trail_file.append(trail_lines)
            self.state = state._replace(
                body_bytes=state.body_bytes + len(body),
                trail_bytes=state.trail_bytes + len(trail_lines),
                trail=self._trail.checkpoint,
            )
        except BaseException:
            with suppress(WriteError):
                self._ensure_writable()
            raise
        self._has_partial_write = False

    def _encode_trail_lines(self, body: bytes, events: Sequence[TraceEvent]) -> bytes:
        assert self._stacks
        self._trail.add_log_bytes(body)
        if not events:
            return b""
        now = time.perf_counter()
        for index, event in enumerate(events):
            if not self._trail.has_stack(event.stack):
                for file_info in self._stacks.get_file_infos(event.stack):
                    self._trail.add_file(file_info.path, file_info)
            duration = None if index else round((now - self._last_event_time) * 1e6, 1)
            self._trail.add_event(replace(event, row=self.state.row_count, duration=duration))
        self._last_event_time = now
        return self._trail.seal()

    def _ensure_writable(self) -> None:
        """Raise if this appender is unusable, and roll back any partial write."""
        if self._is_closed:
            raise UsageError(f"The writer for {self.path.name!r} is closed.")
        if self._process_id != os.getpid():
            raise UsageError(
                f"The writer for {self.path.name!r} was created in process {self._process_id} "
                f"and cannot be used in process {os.getpid()}.",
                "Create a writer in each worker, with its own path.",
            )
        if not self._has_partial_write:
            return
        if not self._is_regular:
            raise WriteError(f"Cannot roll back a partial write to the stream {self.path}.")
        with self._file.open_for_reading() as file:
            header_bytes = len(file.readline()) if self.state.header else 0
        self._file.truncate(header_bytes + self.state.body_bytes)
        if self._stacks:
            self._trail_file.truncate(self.state.trail_bytes)
        self._trail.restore_checkpoint(self.state.trail)
        self._has_partial_write = False
