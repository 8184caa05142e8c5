"""Reads many files into one view. An unreadable file becomes a problem, and the others load."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from ..core.skipped import SkippedData
from ..core.view import View
from ..errors import NotALogError, Problem, TensorLogError, WriteError
from ..formats.protocols import HEAD_BYTES, BundleReader, FileReader, make_log_file
from ..formats.unsupported_formats import UnrelatedFileError
from ..runtime.executor import Executor
from ..storage.bundle import BundleMember
from ..storage.content import (
    CacheBudget,
    FileContent,
    cache_during_indexing,
    open_content,
    open_file_content,
    read_head,
)
from ..storage.discovery import DiscoveredFile
from .assembly import build_view, read_content
from .registry import BLOCK_MERGERS, BUNDLE_READERS, FileGroup, detect_format, detect_group
from .view_builder import concatenate_views

TASK_BYTES = 4 << 20
MAX_MEMBER_BYTES = 1 << 20
# Most other files in a build directory are object files or bitcode, which need no detection.
BUILD_OUTPUT_MAGICS = b"\x7fELF", b"BC\xc0\xde", b"\xcf\xfa\xed\xfe"


class _Source(NamedTuple):
    """A file, or the first file of a group."""

    file: DiscoveredFile
    group: FileGroup | None


@dataclass
class _UnreadSources:
    """The sources that produced no view."""

    errors: list[tuple[DiscoveredFile, TensorLogError]] = field(default_factory=list)
    tensor_files: list[_Source] = field(default_factory=list)
    """Plain tensor files, which are read only if the corpus contains no log."""
    unsupported_files: list[SkippedData] = field(default_factory=list)
    """Files that appear to contain tensors, in a form that no reader accepts."""
    ignored_count: int = 0

    def extend(self, other: _UnreadSources) -> None:
        self.errors += other.errors
        self.tensor_files += other.tensor_files
        self.unsupported_files += other.unsupported_files
        self.ignored_count += other.ignored_count


def read_corpus(files: Sequence[DiscoveredFile], root: str, executor: Executor) -> View:
    """Return a view of `files`, named relative to `root`. It has no files if none is a log."""
    budget = CacheBudget.from_total_size(sum(file.size or 0 for file in files))
    unread_sources = _UnreadSources()

    def iter_views(sources: Iterable[_Source], *, logs_only: bool) -> Iterator[View]:
        run_task = partial(_run_task, root, budget, logs_only)
        for views, task_unread in executor.map("Opening", run_task, list(_split_tasks(sources))):
            unread_sources.extend(task_unread)
            yield from views

    view = concatenate_views(iter_views(_iter_sources(files), logs_only=True))
    if not view.all_files:
        tensor_files, unread_sources.tensor_files = unread_sources.tensor_files, []
        view = concatenate_views(iter_views(tensor_files, logs_only=False))
    if not view.all_files and len(unread_sources.errors) == 1:
        raise unread_sources.errors[0][1]
    for merger in BLOCK_MERGERS:
        if result := merger.merge_blocks(view.log_index):
            view = build_view(result)
    skipped_files = [
        SkippedData("file", _get_relative_name(file, root), "a tensor file in a directory of logs")
        for file, _ in unread_sources.tensor_files
    ]
    skipped_files += unread_sources.unsupported_files
    return view.with_log_index(
        skipped=[*view.log_index.skipped, *skipped_files],
        problems=[*view.problems, *(_to_problem(*failure) for failure in unread_sources.errors)],
        ignored_file_count=unread_sources.ignored_count + len(skipped_files),
        unread_paths=[file.absolute_path for file, _ in unread_sources.errors],
    )


def _iter_sources(files: Iterable[DiscoveredFile]) -> Iterator[_Source]:
    seen_groups = set[FileGroup]()
    for file in files:
        if (group := detect_group(file.absolute_path)) not in seen_groups:
            yield _Source(file, group)
        if group:
            seen_groups.add(group)


def _split_tasks(sources: Iterable[_Source]) -> Iterator[list[_Source]]:
    """Yield consecutive lists of about `TASK_BYTES` on disk."""
    task, task_bytes = list[_Source](), 0
    for source in sources:
        task.append(source)
        if (task_bytes := task_bytes + (source.file.size or 0)) >= TASK_BYTES:
            yield task
            task, task_bytes = [], 0
    if task:
        yield task


def _run_task(
    root: str, budget: CacheBudget, logs_only: bool, sources: list[_Source]
) -> tuple[list[View], _UnreadSources]:
    task = _ReadTask(root, budget, logs_only=logs_only)
    task.read_sources(sources)
    return task.views, task.unread


def _get_relative_name(file: DiscoveredFile, root: str) -> str:
    return file.absolute_path.removeprefix(root.rstrip(os.sep) + os.sep)


def _to_problem(file: DiscoveredFile, error: TensorLogError) -> Problem:
    problem: Problem | None = getattr(error, "problem", None)
    return problem or Problem(file.path, 0, None, error.message.rstrip("."), 0, False)


def _try_read_head(file: DiscoveredFile) -> bytes:
    """Return the first bytes of `file`, or b"" on an error, which opening the file reports."""
    try:
        magics = () if file.is_explicit else BUILD_OUTPUT_MAGICS
        return read_head(file.absolute_path, file.size, magics) if file.size else b""
    except OSError:
        return b""


class _ReadTask:
    """Reads consecutive sources, and bundles adjacent small files of one format."""

    def __init__(self, root: str, budget: CacheBudget, *, logs_only: bool) -> None:
        self.views, self.unread = list[View](), _UnreadSources()
        self._root, self._budget = root, budget
        self._logs_only = logs_only
        self._pending_members: list[tuple[DiscoveredFile, BundleMember]] = []
        self._pending_bytes = 0
        self._pending_reader: BundleReader | None = None

    def read_sources(self, sources: Sequence[_Source]) -> None:
        heads = [b"" if group else _try_read_head(file) for file, group in sources]
        for source, head in zip(sources, heads, strict=True):
            file, group = source
            if not (file.is_explicit or group) and (
                file.size == 0 or head.startswith(BUILD_OUTPUT_MAGICS)
            ):
                self.unread.ignored_count += 1
            elif not self._extend_bundle(file, head):
                with self._record_errors(source):
                    self._read_source(source, head)
        self._flush_bundle()

    @contextmanager
    def _record_errors(self, source: _Source) -> Iterator[None]:
        try:
            yield
        except WriteError:
            raise
        except TensorLogError as error:
            file = source.file
            if file.is_explicit or source.group or not isinstance(error, NotALogError):
                self.unread.errors.append((file, error.with_traceback(None)))
            elif isinstance(error, UnrelatedFileError):
                self.unread.ignored_count += 1
            else:
                reason = error.message.replace(file.path, "it").rstrip(".")
                skipped_file = SkippedData("file", self._get_name(file), reason)
                self.unread.unsupported_files.append(skipped_file)

    def _read_source(self, source: _Source, head: bytes) -> None:
        file, group = source
        if group:
            if not self._defer_tensor_file(source, is_log=group.reader.is_log):
                self._read_group(file, group)
        elif file.size is None:
            with open_content(file.absolute_path, self._budget) as stream:
                self._add_view(read_content(stream, self._get_name(file), in_corpus=True))
        else:
            content = self._open_file(file, head)
            head = content.read(0, HEAD_BYTES)
            is_ignored = head.startswith(BUILD_OUTPUT_MAGICS) or not head.strip()
            if is_ignored and not (file.is_explicit or content.failure):
                self.unread.ignored_count += 1
                return
            reader = detect_format(content)
            if not self._defer_tensor_file(source, is_log=reader.is_log):
                self._read_file(file, content, reader)

    def _defer_tensor_file(self, source: _Source, *, is_log: bool) -> bool:
        if is_deferred := self._logs_only and not (source.file.is_explicit or is_log):
            self.unread.tensor_files.append(source)
        return is_deferred

    def _read_group(self, file: DiscoveredFile, group: FileGroup) -> None:
        result, directory = group.reader.read_group(group.key), self._get_name(file)
        if directory := directory.rpartition(os.sep)[0]:
            result.files = [log_file._replace(name=directory) for log_file in result.files]
        self._add_view(build_view(result, in_corpus=True))

    def _read_file(self, file: DiscoveredFile, content: FileContent, reader: FileReader) -> None:
        bundle_reader = BUNDLE_READERS.get(reader.name)
        if bundle_reader and (content.total or 0) <= MAX_MEMBER_BYTES:
            data = content.read(0, MAX_MEMBER_BYTES + 1)
            is_eligible = len(data) <= MAX_MEMBER_BYTES and not content.failure
            if is_eligible and (member := bundle_reader.make_bundle_member(content, data)):
                content.finish_indexing(0)
                self._add_member(file, bundle_reader, member)
                return
        self._read_separately(file, content, reader)

    def _read_separately(
        self, file: DiscoveredFile, content: FileContent, reader: FileReader
    ) -> None:
        with cache_during_indexing(content):
            view = read_content(content, self._get_name(file), reader, in_corpus=True)
        self._add_view(view)

    def _add_view(self, view: View) -> None:
        self._flush_bundle()
        self.views.append(view)

    def _extend_bundle(self, file: DiscoveredFile, data: bytes) -> bool:
        """Add a file without detection if it has the previous member's header, and a body."""
        if not (self._pending_members and self._pending_reader and len(data) == file.size):
            return False
        _, bundle_key, header, _ = self._pending_members[-1][1]
        if not (0 < len(header) < len(data) and data.startswith(header)):
            return False
        content = FileContent(file.path, file.absolute_path, len(data), self._budget)
        member = BundleMember(content, bundle_key, header, memoryview(data)[len(header) :])
        self._add_member(file, self._pending_reader, member)
        return True

    def _add_member(self, file: DiscoveredFile, reader: BundleReader, member: BundleMember) -> None:
        if (
            # Decompressed, a task's files may be much larger than on disk.
            self._pending_bytes > TASK_BYTES
            or reader is not self._pending_reader
            or (
                self._pending_members
                and self._pending_members[0][1].bundle_key != member.bundle_key
            )
        ):
            self._flush_bundle()
        self._pending_reader = reader
        self._pending_bytes += len(member.body)
        self._pending_members.append((file, member))

    def _flush_bundle(self) -> None:
        pending, self._pending_members, self._pending_bytes = self._pending_members, [], 0
        if pending and self._pending_reader:
            self._read_bundle(self._pending_reader, pending)

    def _read_bundle(
        self, reader: BundleReader, pending: list[tuple[DiscoveredFile, BundleMember]]
    ) -> None:
        """Read `pending` as one bundle. If it is rejected, bisect to isolate the cause."""
        trail_indices = [index for index, (file, _) in enumerate(pending) if file.may_have_trail]
        if result := reader.read_bundle([member for _, member in pending], trail_indices):
            result.files = [
                make_log_file(reader, member.content, self._get_name(file), file.absolute_path)
                for file, member in pending
            ]
            self.views.append(build_view(result, in_corpus=True))
        elif midpoint := len(pending) // 2:
            self._read_bundle(reader, pending[:midpoint])
            self._read_bundle(reader, pending[midpoint:])
        else:
            with self._record_errors(_Source(file := pending[0][0], None)):
                self._read_separately(file, self._open_file(file), reader)

    def _open_file(self, file: DiscoveredFile, head: bytes = b"") -> FileContent:
        return open_file_content(file.path, file.absolute_path, file.size or 0, self._budget, head)

    def _get_name(self, file: DiscoveredFile) -> str:
        return _get_relative_name(file, self._root)
