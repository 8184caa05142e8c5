"""The protocols that formats implement. A format subclasses only those that apply to it.

Import heavy libraries inside the methods, because every load imports every format.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol, runtime_checkable

from ..arrays.spec import FeatureInfo, Schema
from ..core.index import Block, IndexedSpan, LogFile, LogIndex
from ..core.metadata import Scoring
from ..core.skipped import SkippedData
from ..core.trail import LazyTrail
from ..core.view import View
from ..errors import Problem
from ..storage.bundle import BundleMember
from ..storage.content import Content, FileContent, Rereadable, compute_digest
from ..storage.discovery import DiscoveredFile

HEAD_BYTES = 512


@dataclass
class ReadResult:
    """The output of a reader, from which `io` builds a view."""

    schemas: list[Schema] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    context_names: list[str] = field(default_factory=list)
    context_starts: list[int] = field(default_factory=list)
    """The first row of each context."""
    problems: list[Problem] = field(default_factory=list)
    skipped: list[SkippedData] = field(default_factory=list)
    """Intact data that the reader could not load."""
    warnings: dict[str, str] = field(default_factory=dict)
    features: dict[str, FeatureInfo] = field(default_factory=dict)
    roles: dict[str, Any] = field(default_factory=dict)
    scoring: Scoring | None = None
    """The meaning of the score, if the format defines it."""
    stored: dict[int, Any] = field(default_factory=dict)
    """Stored metadata by the index of the first context that it covers. None ends its range."""
    lazy_trail: LazyTrail = field(default_factory=LazyTrail)
    spans: list[IndexedSpan] = field(default_factory=list)
    files: list[LogFile] = field(default_factory=list)
    """Set by a `GroupReader` or a `BlockMerger`. For other readers, the loader sets it."""
    file_starts: list[int] = field(default_factory=lambda: [0])
    """The first context of each file."""


class ByteSpan(NamedTuple):
    """A byte range that can be read again, verified by its digest."""

    content: Rereadable
    start: int
    end: int
    digest: int

    @classmethod
    def from_data(cls, content: Rereadable, start: int, data: bytes, size: int) -> ByteSpan:
        """Return the span of `data[:size]`, where `data` was read at offset `start`."""
        return cls(content, start, start + size, compute_digest(memoryview(data)[:size]))

    def read(self) -> bytes:
        return self.content.reread(self.start, self.end - self.start, self.digest)


class Format(Protocol):
    name: str
    is_log: bool = True
    """False for plain tensor files, which are skipped in a directory that contains logs."""
    is_module: bool = True
    """False if a file is a shard that contains an arbitrary subset of many modules."""


@runtime_checkable
class FileReader(Format, Protocol):
    """Reads a format in which one file is one log."""

    probe_bytes: int = HEAD_BYTES
    """The size of `head`. A larger probe is tried last, and only on text."""

    def can_read(self, head: bytes) -> bool:
        """Return whether a file that starts with `head` has this format."""

    def read(self, content: Content) -> ReadResult:
        """Index `content`, which is already decompressed."""


@runtime_checkable
class IncrementalReader(FileReader, Protocol):
    """Refreshes a growing file without indexing all of it again."""

    def read_appended(
        self, content: Content, spans: Sequence[IndexedSpan], trail: LazyTrail
    ) -> ReadResult:
        """Index `content`, reusing `spans`. Raise `LogChangedError` if their bytes changed."""


@runtime_checkable
class BundleReader(FileReader, Protocol):
    """Indexes many small files in one call."""

    def make_bundle_member(self, content: FileContent, data: bytes) -> BundleMember | None:
        """Return a member for the file whose bytes are `data`, or None to read it separately."""

    def read_bundle(
        self, members: list[BundleMember], trail_indices: list[int]
    ) -> ReadResult | None:
        """Index `members`, or return None if the result would differ from separate reads.

        Only the members at `trail_indices` can have a trail file.
        """


@runtime_checkable
class GroupReader(Format, Protocol):
    """Reads a format in which several files, or a directory, are one log."""

    def get_group_key(self, path: str) -> str | None:
        """Return the key of the group of `path`, such as its directory, or None.

        This is called for every discovered file, so test the name before opening the file.
        """

    def read_group(self, key: str) -> ReadResult:
        """Index the group, and set `files` (see `make_group_file`)."""


@runtime_checkable
class FileSelector(Protocol):
    """Adds files to, or removes files from, the result of discovery."""

    def select_files(
        self, files: list[DiscoveredFile], directories: Sequence[Path]
    ) -> tuple[list[DiscoveredFile], list[Problem]]:
        """Return the files to load, and problems. `directories` are those that the user named."""


@runtime_checkable
class BlockMerger(Format, Protocol):
    """Combines files that can be recognized as one log only after they are read."""

    def merge_blocks(self, log_index: LogIndex) -> ReadResult | None:
        """Return a replacement for the files and blocks of `log_index`, or None."""


@runtime_checkable
class FileWriter(Format, Protocol):
    suffixes: tuple[str, ...]

    def can_replace(self, content: Content) -> bool:
        """Return whether an existing file is a log in this format, and so may be overwritten."""

    def write(self, view: View, file: BinaryIO) -> None:
        """Write `view` exactly, or raise `UsageError`. `file` may not be seekable."""


def read_verified(reader: FileReader, content: Content) -> ReadResult:
    """Index `content`, excluding compressed members that fail their checksum."""
    result = reader.read(content)
    if not (result.blocks and content.drop_unverified_bytes()):
        return result
    verified_result = reader.read(content)
    verified_result.schemas = verified_result.schemas or result.schemas[:1]
    return verified_result


def make_log_file(reader: Format, content: Content, name: str, real_path: str) -> LogFile:
    """Return the `LogFile` of `content`, whose path relative to the corpus root is `name`."""
    size, compression, paths = content.size, content.compression, (real_path,)
    return LogFile(content.name, name, reader.name, size, compression, paths, reader.is_module)


def make_group_file(file_format: Format, path: str, member_paths: Sequence[str]) -> LogFile:
    """Return the `LogFile` of a group that is displayed as `path`."""
    nbytes = sum(map(os.path.getsize, member_paths))
    real_paths = list(map(os.path.realpath, member_paths))
    return LogFile(path, Path(path).name, file_format.name, nbytes, None, real_paths)


def verify_spans(content: Content, spans: Sequence[IndexedSpan], shift: int = 0) -> None:
    """Raise `LogChangedError` unless `content` contains `spans`, moved by `shift` bytes.

    If the file has grown, only the first and the last span are verified.
    """
    has_grown = bool(spans) and content.size > spans[-1].end + shift
    for span in [spans[0], spans[-1]] if has_grown else spans:
        content.reread(span.start + shift, span.end - span.start, span.digest)
