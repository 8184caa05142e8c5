"""Atomic writes, which never replace a file that is being read."""

import os
import shutil
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from os import PathLike
from pathlib import Path
from typing import BinaryIO

from ..errors import WriteError
from .streams import expand_user_path, get_compression_by_suffix

_TERMINATION_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]
_pid_by_temporary_path: dict[Path, int] = {}


@contextmanager
def translate_write_errors(destination: object, *next_steps: str) -> Iterator[None]:
    """Convert an `OSError` to a `WriteError` that names `destination`."""
    try:
        yield
    except BrokenPipeError:
        # The reader of a pipe has finished, as `head` does.
        raise
    except OSError as error:
        reason = error.strerror or error
        raise WriteError(f"Cannot write {destination}: {reason}.", *next_steps) from None


@contextmanager
def open_atomic_output(
    destination: str | PathLike[str], protected_paths: Sequence[str] = (), *, append: bool = False
) -> Iterator[BinaryIO]:
    """Open `destination` for writing. If the block raises, the file is unchanged.

    Raise `WriteError` if `destination` is one of `protected_paths`.
    """
    path = expand_user_path(destination)
    with translate_write_errors(path):
        if path.exists() and any(_is_same_file(path, other) for other in protected_paths):
            raise WriteError(f"Cannot overwrite {path}: it is the log being read.")
        if not is_file_or_absent(path):
            # A pipe or a device cannot be replaced.
            with path.open("wb") as pipe:
                yield pipe
        else:
            with (_open_for_append if append else _open_for_replace)(path.resolve()) as file:
                yield file


@contextmanager
def open_compressed_output(
    destination: str | PathLike[str], protected_paths: Sequence[str]
) -> Iterator[BinaryIO]:
    """Open an atomic output that compresses as the suffix of `destination` specifies."""
    compression = get_compression_by_suffix(os.fspath(destination))
    with (
        open_atomic_output(destination, protected_paths) as file,
        compression.open_writer(file) if compression else nullcontext(file) as stream,
    ):
        yield stream


@contextmanager
def reserve_temporary_path(path: Path) -> Iterator[Path]:
    """Yield a hidden sibling of `path`, and remove it on exit or on a termination signal."""
    temporary_path = path.parent / f".{os.urandom(8).hex()}.part"
    is_main_thread = threading.current_thread() is threading.main_thread()
    unhandled_signals = [
        number
        for number in _TERMINATION_SIGNALS
        if is_main_thread and signal.getsignal(number) == signal.SIG_DFL
    ]
    _pid_by_temporary_path[temporary_path] = os.getpid()
    try:
        for number in unhandled_signals:
            signal.signal(number, _handle_termination_signal)
        yield temporary_path
    finally:
        _remove_path(temporary_path)
        del _pid_by_temporary_path[temporary_path]
        for number in unhandled_signals:
            signal.signal(number, signal.SIG_DFL)


def is_file_or_absent(path: str | PathLike[str]) -> bool:
    path = expand_user_path(path)
    return path.is_file() or not path.exists()


def _handle_termination_signal(signal_number: int, _frame: object) -> None:
    for path, pid in list(_pid_by_temporary_path.items()):
        if pid == os.getpid():
            _remove_path(path)
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)


def _is_same_file(path: Path, other: str) -> bool:
    return Path(other).exists() and path.samefile(other)


def _remove_path(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


@contextmanager
def _open_for_replace(path: Path) -> Iterator[BinaryIO]:
    with reserve_temporary_path(path) as temporary_path:
        with temporary_path.open("xb") as file:
            if path.exists():
                shutil.copymode(path, temporary_path)
            yield file
        temporary_path.replace(path)


@contextmanager
def _open_for_append(path: Path) -> Iterator[BinaryIO]:
    if not path.exists():
        with _open_for_replace(path) as new_file:
            yield new_file
        return
    original_size = path.stat().st_size
    try:
        with path.open("ab") as file:
            yield file
    except BaseException:
        os.truncate(path, original_size)
        raise
