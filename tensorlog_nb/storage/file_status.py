"""Detects that a file was modified, or is still being written, without reading it."""

import os
from contextlib import suppress
from stat import S_ISREG
from typing import IO, NamedTuple


class FileStamp(NamedTuple):
    inode: int
    size: int
    modified_ns: int
    changed_ns: int
    """The ctime. Unlike `modified_ns`, a program cannot set it back."""


def get_file_stamp(path: str | os.PathLike[str]) -> FileStamp | None:
    """Return the stamp of `path`, or None unless it is an accessible regular file."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError, ValueError:
        return None
    if not S_ISREG(status.st_mode):
        return None
    return FileStamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def lock_file(file: IO[bytes]) -> None:
    """Tell readers that more data may follow, where the file system supports `flock`."""
    with suppress(ImportError, OSError):
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def is_locked(path: str | os.PathLike[str]) -> bool:
    if not os.path.isfile(path):  # noqa: PTH113 (pathlib raises for an odd name)
        return False
    try:
        import fcntl

        with open(path, "rb") as file:  # noqa: PTH123
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (ImportError, OSError) as error:
        return isinstance(error, BlockingIOError)
    return False
