"""Read the text of a log's source files.

A log can name any path, so only source files are opened. Unless the log is trusted, they must be
under the working directory, a source root or a system directory.
"""

import math
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ..core.trail import SourceFileInfo, compute_text_digest
from ..core.view import View
from ..errors import LogNotFoundError, UsageError
from ..storage.streams import expand_user_path
from ..text_formatting import truncate_text

MAX_BYTES = 32 << 20
# A checkout or an installation writes its files within about this long.
MTIME_TOLERANCE_SECONDS = 5
SYSTEM_DIRECTORIES = ("/usr/include", "/usr/local/include", "/usr/lib")

_SOURCE_PATH_PATTERN = re.compile(
    r"\.([ch](pp|xx|\+\+)?|cc|hh|cuh?|cl|mm?|ii?|inc|inl|ipp|tcc|def|cppm|ll|rs|swift|zig|f90)$"
    r"|/include/c\+\+/[\d.v]+/\w+$",
    re.IGNORECASE,
)

cell_lines_by_digest: dict[str, Sequence[str]] = {}
"""The notebook cells that writers in this process recorded. They are never saved."""


class SourceText(NamedTuple):
    lines: Sequence[str] = ()
    state: str = ""
    """Empty, or a word for why `lines` may be wrong or incomplete."""
    explanation: str = ""

    @property
    def length(self) -> int:
        """The number of lines, where a final newline does not begin another."""
        return len(self.lines) - (list(self.lines[-1:]) == [""])


def is_extension_uncompiled_python_source(file_path: str) -> bool:
    """Return whether `file_path` ends in .py.

    >>> is_extension_uncompiled_python_source("train.py")
    True
    """
    return Path(file_path).suffix.lower() == ".py"


def is_extension_compiled_python_source(file_path: str) -> bool:
    """Return whether `file_path` ends in .pyc or .pyo.

    >>> is_extension_compiled_python_source("train.py")
    False
    """
    return Path(file_path).suffix.lower() in (".pyc", ".pyo")


def load_source(source_file_path: str | PathLike[str]) -> tuple[list[str], int]:
    """Return the lines of a file, which may be in a .par archive, and their gutter width.

    >>> lines, width = load_source(tl.sample("kernels.cpp"))
    >>> len(lines), width
    (151, 6)
    """
    path = Path(source_file_path)
    archive = next((parent for parent in path.parents if parent.suffix == ".par"), None)
    archive_member = (
        archive and archive.is_file() and zipfile.Path(archive, f"{path.relative_to(archive)}")
    )
    with (archive_member or path).open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise OSError(f"{path} exceeds the limit of {MAX_BYTES >> 20} MiB")
    lines = text.split("\n")
    return lines, math.ceil(math.log10(len(lines))) + 3


def add_source_roots(view: View, directories: Iterable[str | PathLike[str]]) -> View:
    roots = list(map(expand_user_path, directories))
    for root in roots:
        # Unlike `Path.exists`, this does not raise for an invalid file name.
        if not os.path.exists(root):  # noqa: PTH110
            raise LogNotFoundError(f"Source root {truncate_text(str(root), 500)} does not exist.")
        if not root.is_dir():
            raise UsageError(f"Source root {root} must be a directory, got a file.")
    source_roots = (*map(os.path.realpath, roots), *view.access.source_roots)
    return view.with_access(source_roots=source_roots)


def read_source_text(view: View, name: str) -> SourceText:
    info = view.trail.files.get(name) or SourceFileInfo(name)
    if text := info.text or cell_lines_by_digest.get(info.digest):
        return SourceText(text)
    if is_extension_compiled_python_source(info.path):
        info = info._replace(path=info.path[:-1])
    edited_lines = None
    for path, is_likely in _iter_candidate_paths(info, view):
        with suppress(OSError):
            lines = load_source(path)[0]
            if info.digest == compute_text_digest(lines):
                return SourceText(lines)
            if is_likely and not info.digest:
                is_newer = 0 < info.recorded_at < path.stat().st_mtime - MTIME_TOLERANCE_SECONDS
                return SourceText(lines, *_NEWER) if is_newer else SourceText(lines)
            edited_lines = edited_lines or (lines if is_likely else None)
    if edited_lines:
        return SourceText(edited_lines, *_EDITED)
    if info.quoted_lines:
        quoted_lines = [
            info.quoted_lines.get(line, "")
            for line in range(1, min(max(info.quoted_lines), 10**6) + 1)
        ]
        return SourceText(quoted_lines, *_QUOTED)
    return SourceText((), *(_MISSING if _is_source(info.path) else _NO_SOURCE))


_NEWER = "newer", "It was modified after the remarks were written, so line numbers may be wrong."
_EDITED = "edited", "It differs from the file that was recorded, so line numbers may be wrong."
_QUOTED = "quoted", "The log contains only the lines that have observations."
_MISSING = (
    "missing",
    "It is not under the working directory. Pass its directory to log.with_source_root or --root.",
)
_NO_SOURCE = "not source", "Only source files are read."


def _iter_candidate_paths(info: SourceFileInfo, view: View) -> Iterator[tuple[Path, bool]]:
    """Yield (readable path, whether its location alone identifies it as the recorded file)."""
    if "\0" in info.path:
        return
    roots, is_trusted = view.access.source_roots, view.access.is_trusted
    build_directories = map(
        Path,
        dict.fromkeys(module.working_directory for module in view.metadata.modules if is_trusted),
    )
    # Sources are often in a sibling of the build directory.
    build_ancestors = dict.fromkeys(
        str(ancestor) for build in build_directories for ancestor in (build, *build.parents)
    )
    recorded_path = PurePosixPath(expand_user_path(info.path.replace("\\", "/")))
    working_directory = str(Path.cwd())
    parts = recorded_path.parts[recorded_path.is_absolute() :][-32:]
    suffixes = [Path(*parts[start:]) for start in range(len(parts))]
    candidates = [(Path(root, suffix), True) for root in roots for suffix in suffixes[:1]]
    candidates += [
        (Path(base, recorded_path), True)
        for base in (info.base_directory, working_directory)
        if base
    ]
    candidates += [(Path(root, suffix), True) for root in roots for suffix in suffixes[1:]]
    candidates += [
        (Path(base, suffix), False)
        for base in (working_directory, *build_ancestors)
        for suffix in suffixes
        if info.digest
    ]
    for candidate, is_likely in candidates:
        with suppress(OSError, ValueError):
            # A symlink may point outside the root, or to a file that is not source code.
            real_path = Path(os.path.realpath(candidate))
            is_allowed = is_trusted or any(
                map(real_path.is_relative_to, (working_directory, *roots, *SYSTEM_DIRECTORIES))
            )
            if is_allowed and _is_source(str(real_path)) and real_path.is_file():
                yield real_path, is_likely


def _is_source(path: str) -> bool:
    return is_extension_uncompiled_python_source(path) or bool(_SOURCE_PATH_PATTERN.search(path))
