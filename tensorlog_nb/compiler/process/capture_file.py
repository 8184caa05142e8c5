"""The output file of a capture. An existing log is replaced only once the new one is complete."""

import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import mkdtemp
from typing import IO, Any

from ...core.view import View
from ...errors import TensorLogError, WriteError
from ...formats.trail import check_replaceable, get_trail_path, remove_trail
from ...io.loading import open_view
from ...io.saving import check_log_overwrite
from ...recording.output_file import RecordingFile, make_superseded_error
from ...storage.atomic_output import is_file_or_absent, open_compressed_output
from ...storage.file_status import get_file_stamp, is_locked
from ...storage.streams import (
    expand_user_path,
    get_compression_by_suffix,
    remove_compression_suffix,
)
from ..arguments import OutputPath


class CaptureFile:
    """A log that grows at `out` if that path is free, so that it can be followed.

    Otherwise it grows in a temporary directory. Nothing is created before the first write.
    """

    def __init__(self, out: OutputPath, fallback_name: str) -> None:
        self.out = None if out is None else expand_user_path(out).absolute()
        self._file_name = self.out.name if self.out else fallback_name
        self._recording: RecordingFile | None = None
        if self.out:
            check_log_overwrite(self.out)
            check_replaceable(get_trail_path(self.out))
            if not self.out.parent.is_dir():
                raise WriteError(f"Cannot write {self.out}: {self.out.parent} is not a directory.")
            self._previous_stamp = get_file_stamp(self.out)
            self._is_previous_locked = is_locked(self.out)

    @property
    def is_started(self) -> bool:
        return self._recording is not None

    @property
    def partial_path(self) -> Path | None:
        """The path of the incomplete log, if there is one."""
        return self._recording.path if self._recording and self._recording.is_current else None

    @property
    def recording_file(self) -> RecordingFile:
        return self._recording or self._open_recording_file()

    def write(self, data: bytes) -> None:
        self.recording_file.append(data)

    def read_snapshot(self) -> View:
        """Return a copy of the log that remains valid after the file is removed."""
        with self.recording_file.open_for_reading() as file:
            return open_view(file)

    def finalize_log(
        self, rewrite: Callable[[IO[bytes], IO[bytes]], Any] = shutil.copyfileobj
    ) -> View:
        """Write the final log with `rewrite(source, target)`, and return it."""
        recording, out = self.recording_file, self.out
        recording.check_not_replaced()
        if out and recording.path != out:
            if (
                get_file_stamp(out) not in (self._previous_stamp, None)
                and not self._is_previous_locked
            ):
                raise make_superseded_error(out)
            check_log_overwrite(out)
        path = out if out and is_file_or_absent(out) else recording.path
        with recording.open_for_reading() as source, open_compressed_output(path, ()) as target:
            rewrite(source, target)
        if path == out:
            remove_trail(path)
            view = open_view(path)
        else:
            view = _copy_to_pipe(path, out)
        self.discard()
        return view

    def add_partial_path_note(self, error: BaseException) -> None:
        if self.partial_path:
            note = f"The partial log is in {self.partial_path}."
            if isinstance(error, TensorLogError):
                error.next_steps += (note,)
            else:
                error.add_note(note)

    def close(self) -> None:
        """Close the file, and keep the incomplete log."""
        if self._recording and self.partial_path:
            self._recording.close()
        else:
            self.discard()

    def discard(self) -> None:
        """Close the file, and remove it if it is temporary."""
        recording, self._recording = self._recording, None
        if recording:
            recording.close()
            if recording.path != self.out:
                shutil.rmtree(recording.path.parent, ignore_errors=True)

    def _open_recording_file(self) -> RecordingFile:
        path = self.out
        if not (path and _can_write_in_place(path)):
            path = Path(mkdtemp(prefix="tensorlog-"), remove_compression_suffix(self._file_name))
        self._recording = RecordingFile(path)
        self._recording.append(b"")
        return self._recording


def _can_write_in_place(path: Path) -> bool:
    is_empty = not path.exists() or (path.is_file() and not path.stat().st_size)
    return is_empty and not get_compression_by_suffix(path.name)


def _copy_to_pipe(path: Path, pipe: Path | None) -> View:
    """Return an in-memory copy of the log at `path`, after writing it to any `pipe`."""
    with path.open("rb") as file:
        if pipe:
            with open_compressed_output(pipe, ()) as stream:
                shutil.copyfileobj(file, stream)
            file.seek(0)
        return open_view(file)
