"""`LOG.trail`: a JSON Lines file with the source locations and times of a log's observations.

A seal line has checksums of the preceding lines and of a prefix of the log. The log's header line
is excluded, because a writer may add the score to it later.
"""

import os
from pathlib import Path

from ...storage.overwrite import check_overwrite

SUFFIX = ".trail"
VERSION = 2
MAX_BYTES = 4 << 30
# Many events share a stack, and the source view iterates over it for each of them.
MAX_FRAMES = 128

UNFINISHED_WARNING = "The run did not finish"

_MAGIC = b'{"tensorlog_trail":'
SEAL_PREFIX = b'{"seal":'
END_LINE = b'{"end":true}\n'
_MAX_SEAL_BYTES = 64


def get_trail_path(log_path: str | os.PathLike[str]) -> Path:
    return Path(os.fspath(log_path) + SUFFIX)


def is_trail(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _MAGIC.startswith(file.read(len(_MAGIC)))


def is_trail_closed(path: Path) -> bool:
    """Return whether the trail file at `path` ends with an end line and its seal."""
    if not is_trail(path):
        return False
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - len(END_LINE) - _MAX_SEAL_BYTES))
        return file.read().rpartition(SEAL_PREFIX)[0].endswith(END_LINE)


def check_replaceable(path: Path) -> None:
    check_overwrite(path, "a trail file", lambda _: is_trail(path))


def remove_trail(log_path: Path) -> None:
    if is_trail(path := get_trail_path(log_path)):
        path.unlink()
