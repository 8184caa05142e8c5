"""The `.capture` manifest of a log directory: the capture settings and each module's status.

The file is JSON Lines. The first line contains the version, the settings and the module names.
Each further line is a module's entry, and replaces any earlier entry of that module. In version 1,
the first line contains only the settings, and each further line is `[name, stamp]`.
"""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from dataclasses import field as dataclass_field
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from ..errors import NotALogError, Problem, TensorLogError
from ..storage.discovery import DiscoveredFile
from ..storage.streams import read_small_file
from .protocols import FileSelector

FILE_NAME = ".capture"
LOG_SUFFIX = ".log"
VERSION = 2
MAX_BYTES = 1 << 30
# Version 1 records an empty name for each advisor's default policy.
_DEFAULT_POLICIES = {"inline": "default", "evict": "last-legal", "priority": "longest-first"}


class ManifestEntry(Struct, frozen=True):
    module: str = field(name="module")
    inputs_digest: str = field(name="inputs", default="")
    """The digest of everything that the compile read, or "" if that is unknown."""
    log_digest: str = field(name="log", default="")
    feature_count: int = field(name="features", default=0)
    """The number of the log's features that came from the compiler."""
    failure: str = field(name="failure", default="")
    is_current: bool = field(name="is_current", default=True)
    """False if the log is from an earlier run, and the latest run has not verified it."""

    def to_line(self) -> bytes:
        return _encode_line(self)


class _ManifestHeader(Struct):
    version: int = field(name="version")
    settings: dict[str, str] = field(name="settings")
    modules: list[str] = field(name="modules")


@dataclass
class Manifest:
    settings: dict[str, str] = dataclass_field(default_factory=dict)
    modules: list[str] = dataclass_field(default_factory=list)
    entries: dict[str, ManifestEntry] = dataclass_field(default_factory=dict)

    def to_lines(self) -> list[bytes]:
        header = _ManifestHeader(VERSION, self.settings, self.modules)
        return [_encode_line(record) for record in (header, *self.entries.values())]


def get_log_path(directory: Path, module: str) -> Path:
    return directory / f"{module}{LOG_SUFFIX}"


def read_manifest(directory: Path) -> Manifest:
    """Return the manifest of `directory`, or an empty one. A truncated last line is ignored."""
    if not (path := directory / FILE_NAME).is_file():
        return Manifest()
    lines = read_small_file(path, MAX_BYTES).split(b"\n")[:-1]
    try:
        header, *entries = map(json.loads, lines)
        version = msgspec.convert(header, dict).get("version", 1)
        if msgspec.convert(version, int) <= VERSION:
            return (_parse_version_1 if version == 1 else _parse_version_2)(header, entries)
    except msgspec.ValidationError, ValueError, KeyError, RecursionError:
        raise NotALogError(f"{path} is corrupt, so modules may be missing.") from None
    raise NotALogError(f"A later release of tensorlog_nb wrote {path}.", "Upgrade to read it.")


class ManifestSelector(FileSelector):
    def select_files(
        self, files: list[DiscoveredFile], directories: Sequence[Path]
    ) -> tuple[list[DiscoveredFile], list[Problem]]:
        return _filter_outdated_logs(files, directories)


def _filter_outdated_logs(
    files: Sequence[DiscoveredFile], directories: Iterable[Path]
) -> tuple[list[DiscoveredFile], list[Problem]]:
    """Return `files` without outdated logs, and a problem for each module without a current log.

    Problems are reported only for captures inside `directories`, which are loaded completely.
    """
    roots = [directory.absolute() for directory in directories]
    outdated_paths, problems = set[str](), []
    log_paths = (
        file.absolute_path
        for file in files
        if LOG_SUFFIX in file.absolute_path and not file.is_explicit
    )
    for directory in _find_capture_directories([*log_paths, *(f"{root}/" for root in roots)]):
        is_fully_loaded = any(map(directory.is_relative_to, roots))
        try:
            for name, reason in _iter_missing_modules(directory):
                outdated_paths.add(str(get_log_path(directory, name)))
                if is_fully_loaded:
                    problems.append(_make_problem(name, f"{name} {reason}"))
        except TensorLogError as error:
            problems.append(_make_problem(str(directory / FILE_NAME), error.message.rstrip(".")))
    current_files = [
        file for file in files if file.is_explicit or file.absolute_path not in outdated_paths
    ]
    return current_files, problems


def _find_capture_directories(paths: Iterable[str]) -> list[Path]:
    """Return the ancestors of `paths` that contain a manifest."""
    # pathlib is too slow for thousands of files.
    ancestors: set[str] = set()
    for path in paths:
        while (path := path.rpartition(os.sep)[0]) and path not in ancestors:
            ancestors.add(path)
    return sorted(Path(path) for path in ancestors if os.access(f"{path}/{FILE_NAME}", os.F_OK))


def _iter_missing_modules(directory: Path) -> Iterator[tuple[str, str]]:
    """Yield the name of each module without a current log, and the reason."""
    manifest = read_manifest(directory)
    for name in manifest.modules:
        entry = manifest.entries.get(name, ManifestEntry(name, is_current=False))
        has_log = get_log_path(directory, name).exists()
        if entry.failure or not entry.is_current:
            cause = entry.failure or "the capture has not reached it. Resume the capture"
            note = ". Its outdated log is skipped" if has_log else ""
            yield name, f"was not captured: {cause}{note}"
        elif not has_log:
            yield name, "was captured, but its log is missing"


def _make_problem(path: str, cause: str) -> Problem:
    return Problem(path, 0, None, cause, 0, False)


def _parse_version_2(first_line: Any, entry_lines: list[Any]) -> Manifest:
    header = msgspec.convert(first_line, _ManifestHeader)
    entries = msgspec.convert(entry_lines, list[ManifestEntry])
    return _build_manifest(header.settings, header.modules, entries)


def _parse_version_1(first_line: Any, entry_lines: list[Any]) -> Manifest:
    settings = msgspec.convert(first_line, dict[str, str])
    settings["policy"] = settings["policy"] or _DEFAULT_POLICIES[settings["advisor"]]
    # The stamps do not cover included headers, so they are discarded.
    names_and_stamps = msgspec.convert(entry_lines, list[tuple[str, Any]])
    return _build_manifest(settings, [], [ManifestEntry(name) for name, _ in names_and_stamps])


def _build_manifest(
    settings: dict[str, str], modules: list[str], entries: list[ManifestEntry]
) -> Manifest:
    for name in [*modules, *(entry.module for entry in entries)]:
        if "\0" in name or any(part[:1] in ("", ".") for part in name.split("/")):
            raise ValueError(f"module name {name!r} is not a path inside the directory")
    return Manifest(settings, modules, {entry.module: entry for entry in entries})


def _encode_line(record: Struct) -> bytes:
    return json.dumps(msgspec.to_builtins(record)).encode() + b"\n"
