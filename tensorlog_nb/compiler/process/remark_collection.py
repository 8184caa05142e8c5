"""Collecting the remarks of a captured compile, and converting them to the log's trail."""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import structs

from ...core.trail import (
    LazyTrail,
    Recorder,
    SourceFileInfo,
    TraceEvent,
    Trail,
    compute_text_digest,
)
from ...core.view import View
from ...errors import TensorLogError
from ...formats.trail.writer import anonymize_path
from ...provenance.alignment import attach_remarks
from ...provenance.files import load_source
from ...storage.file_status import FileStamp, get_file_stamp
from .invocation import Invocation


class RemarkCollector:
    """The remarks of one command, which may write a file for each source and linked module."""

    def __init__(self, invocation: Invocation) -> None:
        self._invocation = invocation
        self._stale_stamp = self._get_user_remarks_stamp()
        self._rotated_paths: list[Path] = []

    def build_flags(self, directory: Path, passes: Sequence[str]) -> list[str]:
        """Return the options that write the remarks of `passes` to `directory`."""
        self._compile_path, self._link_path = directory / "compiled.yaml", directory / "linked.yaml"
        return self._invocation.build_remark_flags(self._compile_path, self._link_path, passes)

    def rotate_file(self) -> None:
        """Rename the current file. Call it when a source starts, before it is overwritten."""
        if self._compile_path.exists():
            self._rotated_paths.append(
                self._compile_path.rename(
                    self._compile_path.with_stem(str(len(self._rotated_paths)))
                )
            )

    def merge_files(self) -> Path:
        """Concatenate all remark files in order, and return the path of the result."""
        self.rotate_file()
        user_path, merged_path = (
            self._invocation.user_remarks_path,
            self._compile_path.with_stem("all"),
        )
        # ThinLTO adds a number for each module.
        link_paths = sorted(
            self._link_path.parent.glob(f"{self._link_path.name}*"),
            key=lambda path: list(map(int, re.findall(r"\d+", path.name))),
        )
        has_user_remarks = self._get_user_remarks_stamp() not in (None, self._stale_stamp)
        with merged_path.open("wb") as file:
            for path in (
                [user_path]
                if user_path and has_user_remarks
                else [*self._rotated_paths, *link_paths]
            ):
                with path.open("rb") as part:
                    if part.peek(3).startswith(b"---"):
                        shutil.copyfileobj(part, file)
        return merged_path

    def _get_user_remarks_stamp(self) -> FileStamp | None:
        return get_file_stamp(path) if (path := self._invocation.user_remarks_path) else None


def attach_source_locations(view: View, remarks_path: Path, invocation: Invocation) -> View:
    """Return `view` with a trail. Unusable remarks cause a warning, not an error."""
    try:
        remark_trail = attach_remarks(view, remarks_path).trail
    except TensorLogError as error:
        reason = error.message.replace(str(remarks_path), "The remarks file")
        warnings = {**view.metadata.warnings, "The remarks were ignored": reason}
        return view.with_metadata(warnings=warnings)
    resolved_paths = {
        path: _resolve_source_path(path, invocation.working_directory)
        for path in remark_trail.files
    }
    trail_paths = {path: anonymize_path(str(file)) for path, file in resolved_paths.items()}

    def rename_paths(event: TraceEvent) -> TraceEvent:
        stack = tuple(frame._replace(path=trail_paths.get(frame.path, "")) for frame in event.stack)
        return structs.replace(event, stack=stack)

    file_infos = {
        trail_paths[path]: _make_file_note(trail_paths[path], file)
        for path, file in resolved_paths.items()
    }
    trail = Trail(list(map(rename_paths, remark_trail.events)), [], file_infos)
    return view.with_log_index(lazy_trail=LazyTrail.from_trail(trail, Recorder.REMARKS))


def get_source_roots(sources: Iterable[Path]) -> tuple[str, ...]:
    """Return the directories of `sources`, which compiling them authorizes for reading."""
    return tuple(dict.fromkeys(str(source.resolve().parent) for source in sources))


def to_trail_path(path: str, directory: Path) -> str:
    """Return the trail's name for the file that the compiler calls `path`."""
    return anonymize_path(str(_resolve_source_path(path, directory)))


def _resolve_source_path(path: str, directory: Path) -> Path:
    """Resolve `path`, from which clang drops the prefix that it shares with `directory`."""
    candidates = [ancestor / path for ancestor in (directory, *directory.parents)]
    candidate = next(filter(Path.is_file, candidates), candidates[0])
    # System headers are named through the compiler's directory, which may be a symlink.
    normalized_path = Path(os.path.normpath(candidate))
    return normalized_path if normalized_path.is_file() else candidate.resolve()


def _make_file_note(name: str, file: Path) -> SourceFileInfo:
    with suppress(OSError):
        return SourceFileInfo(name, compute_text_digest(load_source(file)[0]))
    return SourceFileInfo(name)
