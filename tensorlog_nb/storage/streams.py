"""Opens paths and file objects, with errors that name the cause."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ..errors import (
    DamagedLogError,
    LogNotFoundError,
    NotALogError,
    TensorLogError,
    UnreadableError,
    UsageError,
)
from ..text_formatting import find_close_matches
from .compression import COMPRESSIONS, Compression, DecompressingReader

STREAM_ERRORS = (OSError, EOFError)


@contextmanager
def open_binary_input(source: Any) -> Iterator[IO[bytes]]:
    """Open a path for reading, or yield a binary file object unchanged."""
    if isinstance(source, io.TextIOBase):
        raise UsageError(
            "The file is open in text mode, but logs are binary.", 'Open it with "rb".'
        )
    if hasattr(source, "read"):
        yield source
        return
    if not isinstance(source, str | os.PathLike):
        raise UsageError(
            f"source must be a path or a binary file, got {type(source).__name__}.",
            "Wrap bytes in io.BytesIO.",
        )
    try:
        file = (path := expand_user_path(source)).open("rb")
    except (OSError, ValueError) as error:
        raise make_open_error(path, error) from None
    with file:
        yield file


@contextmanager
def open_decompressed(file: IO[bytes]) -> Iterator[tuple[io.BufferedReader[Any], str | None]]:
    """Yield a buffered stream of the decompressed content, and the compression's name."""
    with io.BufferedReader(reader := DecompressingReader(file)) as stream:
        yield stream, reader.compression


def read_small_file(path: str | os.PathLike[str], max_bytes: int) -> bytes:
    """Return the decompressed content of `path`, without a UTF-8 byte order mark."""
    chunks, size = [], 0
    with open_binary_input(path) as file, open_decompressed(file) as (stream, _):
        try:
            while size <= max_bytes and (chunk := stream.read(1 << 20)):
                chunks.append(chunk)
                size += len(chunk)
        except STREAM_ERRORS as error:
            reason = str(error) or "it ends early"
            raise DamagedLogError(f"{path} cannot be read: {reason}.") from None
    if size > max_bytes:
        raise NotALogError(f"{path} exceeds the limit of {max_bytes >> 20:,} MiB.")
    return b"".join(chunks).removeprefix(b"\xef\xbb\xbf")


def expand_user_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises on an unknown user)


def get_compression_by_suffix(path: str) -> Compression | None:
    return next((codec for codec in COMPRESSIONS if path.lower().endswith(codec.suffix)), None)


def remove_compression_suffix(path: str) -> str:
    return path.rpartition(".")[0] if get_compression_by_suffix(path) else path


def get_file_name(file: Any) -> str:
    name = getattr(file, "name", None)
    return os.fspath(name) if name and isinstance(name, str | Path) else "<stream>"


def make_open_error(path: Path, error: OSError | ValueError) -> TensorLogError:
    if isinstance(error, IsADirectoryError):
        return NotALogError(f"{path} is a directory.", "Specify a log inside it.")
    if not isinstance(error, FileNotFoundError):
        return UnreadableError(
            f"{path} cannot be read: {getattr(error, 'strerror', None) or error}."
        )
    if not path.parent.is_dir():
        advice = [f"The directory {path.parent.absolute()} does not exist."]
    else:
        siblings = sorted(sibling.name for sibling in path.parent.glob("*"))
        matches = find_close_matches(path.name, siblings)
        advice = [f"Did you mean {path.parent / matches[0]}?"] if matches else []
        advice += [] if path.is_absolute() else [f"Relative paths start from {Path.cwd()}."]
    return LogNotFoundError(f"There is no file {path}.", *advice)
