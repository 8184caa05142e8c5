"""The output file of a running recorder. It replaces an older log, but never a newer one."""

import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, BinaryIO

from ..errors import WriteError
from ..formats.trail import is_trail, remove_trail
from ..io.saving import check_log_overwrite
from ..storage.atomic_output import (
    is_file_or_absent,
    open_atomic_output,
    open_compressed_output,
    translate_write_errors,
)
from ..storage.file_status import lock_file
from ..storage.streams import expand_user_path, open_decompressed


class RecordingFile:
    """An unbuffered, append-only log or trail, so that a killed process loses no finished write.

    Unless `is_resumed`, the first write creates a new inode, which an older writer of the same
    path cannot modify. The file is locked while it is open, so readers know that it may grow.
    """

    def __init__(self, path: str | os.PathLike[str], *, is_resumed: bool = False) -> None:
        self.path = expand_user_path(path).absolute()
        if not is_trail(self.path):
            check_log_overwrite(self.path)
        self._file: io.FileIO | None = None
        self._is_created = is_resumed

    def write(self, data: bytes) -> None:
        self.check_not_replaced()
        self.append(data)

    def append(self, data: bytes) -> None:
        """Write `data` without `check_not_replaced`, for a caller that checks once at the end."""
        try:
            file = self._file or self._open()
            while (written_bytes := file.write(data)) < len(data):
                data = data[written_bytes:]
        except OSError:
            # Entering the context manager on every call would cost as much as the write.
            with translate_write_errors(self.path):
                raise

    @property
    def is_current(self) -> bool:
        return self._file is None or os.fstat(self._file.fileno()).st_nlink > 0

    def check_not_replaced(self) -> None:
        if not self.is_current:
            raise make_superseded_error(self.path)

    @contextmanager
    def open_for_reading(self) -> Iterator[IO[bytes]]:
        """Yield a reader of this file, even if its path now refers to another file."""
        assert self._file
        raw = io.FileIO(self._file.fileno(), closefd=False)
        raw.name = str(self.path)
        with io.BufferedReader(raw) as file:
            file.seek(0)
            yield file

    @contextmanager
    def open_for_rewriting(self, *, compress: bool) -> Iterator[tuple[IO[bytes], BinaryIO]]:
        """Yield a reader of this file, and an output that atomically replaces it on success."""
        self.check_not_replaced()
        replacement = (
            open_compressed_output(self.path, ()) if compress else open_atomic_output(self.path)
        )
        with self.open_for_reading() as source, replacement as destination:
            yield source, destination
        self.close()
        self.append(b"")

    def decompress(self) -> None:
        """Replace a compressed file with its contents, so that it can be appended to."""
        with self.open_for_reading() as file, open_decompressed(file) as (_, compression):
            if not compression:
                return
        with (
            self.open_for_rewriting(compress=False) as (source, destination),
            open_decompressed(source) as (stream, _),
        ):
            shutil.copyfileobj(stream, destination)

    def truncate(self, size: int) -> None:
        with translate_write_errors(self.path):
            (self._file or self._open()).truncate(size)

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def _open(self) -> io.FileIO:
        is_regular = is_file_or_absent(self.path)
        if is_regular and not self._is_created:
            with open_atomic_output(self.path):
                remove_trail(self.path)
        self._file, self._is_created = io.FileIO(self.path, "a+" if is_regular else "w"), True
        lock_file(self._file)
        return self._file


def make_superseded_error(path: Path) -> WriteError:
    return WriteError(f"Cannot write {path}: it was replaced or removed after this run began.")
