"""The guard that keeps every writer from replacing a file of another kind."""

from collections.abc import Callable
from pathlib import Path

from ..errors import DamagedLogError, NotALogError, WriteError
from .content import CacheBudget, Content, open_file_content
from .failures import MalformedDataError


def check_overwrite(path: Path, description: str, can_replace: Callable[[Content], bool]) -> None:
    """Raise `WriteError` if `path` is a directory, or a nonempty file that `can_replace` rejects.

    `description` names the kind of file that may be replaced, such as "a trail file".
    """
    if path.is_dir():
        raise WriteError(f"Cannot write {path}: it is a directory.", "Specify a file path.")
    if not (path.is_file() and (size := path.stat().st_size)):
        return
    try:
        if can_replace(open_file_content(str(path), str(path), size, CacheBudget(0))):
            return
    except MalformedDataError, NotALogError, DamagedLogError:
        pass
    raise WriteError(
        f"Cannot overwrite {path}: it is not {description}.", "Choose another path, or remove it."
    )
