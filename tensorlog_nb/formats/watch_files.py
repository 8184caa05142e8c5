"""The files of a `tl.watch` run: rank 1 of `train.log` writes `train.rank1.log`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..errors import Problem
from ..storage.discovery import DiscoveredFile, find_files
from ..storage.streams import remove_compression_suffix
from .protocols import FileSelector
from .trail import SUFFIX

BACKUP_SUFFIX = ".bak"
_RANK_PATTERN = re.compile(r"\.(rank[0-9]+)(?=\.[^/]*$|$)")


class WatchFileSelector(FileSelector):
    def select_files(
        self, files: list[DiscoveredFile], directories: Sequence[Path]
    ) -> tuple[list[DiscoveredFile], list[Problem]]:
        """Replace an absent path with its rank files, and drop the backup of a discovered log."""
        paths, selected_files = {file.path for file in files}, list[DiscoveredFile]()
        for file in files:
            if file.is_explicit and file.size is None and (ranks := _find_rank_files(file.path)):
                selected_files += ranks
            elif file.is_explicit or not _is_backup(file.path, paths):
                selected_files.append(file)
        return selected_files, []


def get_rank_path(path: Path, rank: int) -> Path:
    """Return the path of the file that `rank` writes when every rank is given `path`."""
    stem, suffixes = _split_name(path)
    return path.with_name(f"{stem}.rank{rank}{suffixes}")


def find_rank_paths(path: Path) -> dict[int, Path]:
    """Return the existing rank files of `path`, in ascending order of rank."""
    stem, suffixes = _split_name(path)
    pattern = re.compile(rf"{re.escape(stem)}\.rank(0|[1-9][0-9]*){re.escape(suffixes)}")
    with suppress(OSError, ValueError):
        matches = filter(None, (pattern.fullmatch(other.name) for other in path.parent.iterdir()))
        return dict(sorted((int(match[1]), path.with_name(match[0])) for match in matches))
    return {}


def find_run_path(paths: Sequence[str]) -> str | None:
    """Return the path that every rank was given, if `paths` are several files of one run."""
    run_paths = {_RANK_PATTERN.sub("", path) for path in paths}
    return run_paths.pop() if len(run_paths) == 1 < len(set(paths)) else None


def label_by_rank(names: Sequence[str]) -> list[str]:
    """Replace the file names of one distributed run with "rank0", "rank1" and so on."""
    matches = [_RANK_PATTERN.search(name) for name in names]
    labels = [match[1] for match in matches if match]
    return labels if len(set(labels)) == len(names) else list(names)


def _split_name(path: Path) -> tuple[str, str]:
    stem = Path(remove_compression_suffix(path.name)).stem
    return stem, path.name.removeprefix(stem)


def _find_rank_files(path: str) -> list[DiscoveredFile]:
    # A pipe also has no size.
    rank_paths = {} if Path(path).exists() else find_rank_paths(Path(path))
    return find_files(list(rank_paths.values()), SUFFIX)[0]


def _is_backup(path: str, all_paths: set[str]) -> bool:
    return path.endswith(BACKUP_SUFFIX) and path.removesuffix(BACKUP_SUFFIX) in all_paths
