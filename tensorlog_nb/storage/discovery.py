"""Expands directories, globs and lists of paths into files."""

import glob
import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from operator import attrgetter
from os import PathLike
from pathlib import Path
from stat import S_ISDIR, S_ISREG
from typing import Any, NamedTuple

from .streams import expand_user_path

_NUMBER_PATTERN = re.compile(r"([0-9]{1,30})")
_get_name = attrgetter("name")


class DiscoveredFile(NamedTuple):
    path: str
    absolute_path: str
    size: int | None
    """None unless it is a regular file."""
    is_explicit: bool = False
    """Whether the user named this file, in which case failing to load it is an error."""
    may_have_trail: bool = True


def is_glob(path: Path) -> bool:
    return glob.has_magic(str(path)) and not os.path.lexists(path)


def find_files(
    paths: Sequence[str | PathLike[str]], sidecar_suffix: str
) -> tuple[list[DiscoveredFile], str]:
    """Return the files that `paths` name, in natural order, and their common directory.

    A file whose name is that of another file plus `sidecar_suffix` is omitted.
    """
    files, base_directories = list[DiscoveredFile](), list[Path]()
    for path in map(expand_user_path, paths):
        if is_glob(path):
            base = Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))
            matches = list(_expand_glob(base, path.parts[len(base.parts) :]))
            files += _DirectoryWalker(base, sidecar_suffix).find_files(matches)
        elif os.path.isdir(base := path):
            files += _DirectoryWalker(base, sidecar_suffix).find_files([str(path)])
        else:
            size = os.path.getsize(path) if os.path.isfile(path) else None
            files.append(DiscoveredFile(str(path), str(path.absolute()), size, is_explicit=True))
            base = path.parent
        base_directories.append(base.absolute())
    sidecar_paths = {file.path + sidecar_suffix for file in files if file.may_have_trail}
    root = os.path.commonpath(base_directories or [Path()])
    return [file for file in files if file.path not in sidecar_paths], root


def _expand_glob(directory: Path, parts: Sequence[str]) -> Iterator[str]:
    """Yield the matches of the pattern `parts` in `directory`.

    The `**` of the standard library either ignores symbolic links or follows their loops.
    """
    if not parts:
        yield str(directory)
    elif "**" not in parts:
        yield from glob.iglob(os.path.join(glob.escape(str(directory)), *parts))
    else:
        index = parts.index("**")
        remaining_parts = parts[index + 1 :]
        for start in filter(os.path.isdir, _expand_glob(directory, parts[:index])):
            # A directory that matches is walked anyway, so a trailing ** adds nothing.
            for subdirectory in _iter_directories(start) if remaining_parts else [start]:
                yield from _expand_glob(Path(subdirectory), remaining_parts)


def _iter_directories(root: str) -> Iterator[str]:
    """Yield `root` and each visible directory below it once, following symbolic links last."""
    real_root = os.path.realpath(root)
    pending, visited = deque([(root, real_root)]), set[str]()
    while pending:
        path, real_path = pending.popleft()
        if real_path in visited:
            continue
        visited.add(real_path)
        yield path
        with suppress(OSError):
            for entry in sorted(os.scandir(path), key=_get_name):
                if entry.name.startswith(".") or not os.path.isdir(entry):
                    continue
                if not entry.is_symlink():
                    pending.appendleft((entry.path, os.path.join(real_path, entry.name)))
                elif not _is_ancestor(target := os.path.realpath(entry), real_root):
                    pending.append((entry.path, target))


def _is_ancestor(directory: str, path: str) -> bool:
    return f"{path}{os.sep}".startswith(directory.rstrip(os.sep) + os.sep)


class _DirectoryWalker:
    """Skips hidden files. Follows symbolic links last, and only to paths not yet visited."""

    def __init__(self, root: Path, sidecar_suffix: str) -> None:
        self._sidecar_suffix = sidecar_suffix
        self._root, self._real_root = root, os.path.realpath(root)
        self._files: list[DiscoveredFile] = []
        self._visited_real_paths: set[str] = set()
        self._links: list[tuple[str, str]] = []

    def find_files(self, matches: Sequence[str]) -> list[DiscoveredFile]:
        for path in map(Path, sorted(matches, key=_make_path_sort_key)):
            spellings = str(path), str(path.absolute())
            direct_path = os.path.join(self._real_root, *path.parts[len(self._root.parts) :])
            if os.path.realpath(path) == direct_path:
                self._visit_path(*spellings, direct_path)
            else:
                self._links.append(spellings)
        if len(matches) == 1 and not self._links:
            return self._files
        for link, absolute_path in self._links:
            if not _is_ancestor(real_path := os.path.realpath(link), self._real_root):
                is_new = real_path not in self._visited_real_paths
                self._visit_path(link, absolute_path, real_path)
                if is_new and not os.path.isdir(real_path):
                    # git-annex and similar tools link all files with equal content to one object.
                    self._visited_real_paths.remove(real_path)
        unique_files = {file.path: file for file in self._files}.values()
        return sorted(unique_files, key=lambda file: _make_path_sort_key(file.path))

    def _visit_path(
        self,
        path: str,
        absolute_path: str,
        real_path: str,
        may_have_trail: bool = True,
        is_directory: bool = False,
    ) -> None:
        """Add the file at `path`, or the files below it in natural order."""
        if real_path in self._visited_real_paths:
            return
        self._visited_real_paths.add(real_path)
        try:
            if not is_directory and not S_ISDIR((status := os.stat(path)).st_mode):
                if S_ISREG(status.st_mode):
                    self._files.append(
                        DiscoveredFile(path, absolute_path, status.st_size, False, may_have_trail)
                    )
                return
            entries = sorted(os.scandir(path), key=_make_entry_sort_key)
        except FileNotFoundError:
            # A dangling link is treated as an empty file.
            self._files.append(DiscoveredFile(path, absolute_path, 0))
            return
        except OSError:
            # Opening it will report the error.
            self._files.append(DiscoveredFile(path, absolute_path, None, is_explicit=True))
            return
        has_trails = f"{self._sidecar_suffix}/" in "/".join(map(_get_name, entries)) + "/"
        absolute_prefix, real_prefix = absolute_path + os.sep, real_path + os.sep
        for entry in entries:
            if (name := entry.name)[0] == ".":
                continue
            spellings = entry.path, absolute_prefix + name
            if entry.is_symlink():
                self._links.append(spellings)
            else:
                self._visit_path(*spellings, real_prefix + name, has_trails, entry.is_dir())


def _make_entry_sort_key(entry: os.DirEntry[str]) -> tuple[list[Any], str]:
    is_directory = entry.is_dir(follow_symlinks=False)
    return _make_name_sort_key(entry.name + os.sep if is_directory else entry.name)


def _make_path_sort_key(path: str) -> list[tuple[list[Any], str]]:
    *directories, name = path.split(os.sep)
    return [
        *(_make_name_sort_key(part + os.sep) for part in directories),
        _make_name_sort_key(name),
    ]


@lru_cache(maxsize=256)
def _make_name_sort_key(name: str) -> tuple[list[Any], str]:
    # The name itself breaks the tie between 1 and 01.
    return make_natural_sort_key(name), name


def make_natural_sort_key(path: str) -> list[Any]:
    """Return a key that sorts shard 10 after shard 9, and keeps a directory's files adjacent."""
    parts: list[Any] = _NUMBER_PATTERN.split(path.replace(os.sep, "\0"))
    parts[1::2] = map(int, parts[1::2])
    return parts
