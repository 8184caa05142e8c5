"""The bytes of a file. Reading a range again returns the same bytes or raises.

Nothing is memory-mapped, because a mapping raises SIGBUS when a compiler truncates its file.
"""

import io
import os
import weakref
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

from xxhash import xxh3_64_intdigest

from ..errors import LogChangedError, WriteError
from ..runtime.threads import WORKER_COUNT
from .compression import detect_compression
from .spool import Spool
from .streams import expand_user_path, get_file_name, make_open_error, open_binary_input

compute_digest = xxh3_64_intdigest

MAGIC_BYTES = 4
PARTIAL_HEAD_BYTES = 64 << 10
SMALL_FILE_BYTES = 512 << 10
MEMORY_BYTES = 8 << 20
# Files of a typical size are cached, so that they are read and decoded only once.
CACHE_BYTES = 200 << 20

_READ_BINARY = os.O_RDONLY | getattr(os, "O_BINARY", 0)


class Rereadable(Protocol):
    def reread(self, offset: int, size: int, expected_digest: int) -> bytes: ...


class Content(Rereadable, Protocol):
    name: str
    size: int
    """The number of bytes available so far. A stream's size grows as it is read."""
    total: int | None
    compression: str | None
    failure: Exception | None
    """The error that ended a stream early."""
    budget: CacheBudget

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes at `offset`, or fewer at the end. It is thread-safe."""

    def drop_unverified_bytes(self) -> bool:
        """Discard the bytes whose checksum failed, and return whether there were any."""


class CacheBudget:
    """Bounds the memory and the file descriptors that the files of one load retain."""

    def __init__(self, remaining_bytes: int | None = None, token: bytes = b"") -> None:
        self._remaining_bytes, self._token = (
            CACHE_BYTES if remaining_bytes is None else remaining_bytes,
            token or os.urandom(16),
        )
        self.open_spool = lru_cache(WORKER_COUNT + 2)(_open_spool)
        _BUDGETS_BY_TOKEN[self._token] = self

    @classmethod
    def from_total_size(cls, nbytes: int) -> CacheBudget:
        """Return the budget for files of `nbytes` in total.

        It is zero if under a quarter of them would fit, which saves little reading and fragments
        the heap.
        """
        return cls(None if nbytes <= 4 * CACHE_BYTES else 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_budget, (self._token,)

    def try_reserve(self, nbytes: int) -> bool:
        if is_available := nbytes <= self._remaining_bytes:
            self._remaining_bytes -= nbytes
        return is_available


_BUDGETS_BY_TOKEN: weakref.WeakValueDictionary[bytes, CacheBudget] = weakref.WeakValueDictionary()


def _get_budget(token: bytes) -> CacheBudget:
    """Return this process's budget for a load. On a worker, it is zero."""
    return _BUDGETS_BY_TOKEN.get(token) or CacheBudget(0, token)


class FileContent:
    """A file that is opened for each read, so that no descriptor stays open."""

    compression: str | None = None
    failure: Exception | None = None

    def __init__(
        self, name: str, path: str, size: int, budget: CacheBudget, head: bytes = b""
    ) -> None:
        self.name, self.path, self.size, self.budget = name, path, size, budget
        self.total: int | None = size
        self._cached_prefix = head

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cached_prefix": b""}

    def cache_prefix(self, size: int) -> None:
        """Keep exactly the first `size` bytes in memory."""
        self._cached_prefix = self.read(0, size)

    def finish_indexing(self, cached_size: int) -> None:
        """Release the cached bytes after the first `cached_size`."""
        self.cache_prefix(cached_size)

    def read(self, offset: int, size: int) -> bytes:
        if (end := min(offset + size, self.size)) <= max(offset, len(self._cached_prefix)):
            return self._cached_prefix[offset:end]
        try:
            return self._read_uncached(offset, end - offset)
        except OSError as error:
            raise self._make_changed_error(f" ({error.strerror})") from None

    def reread(self, offset: int, size: int, expected_digest: int) -> bytes:
        # Size and mtime cannot distinguish an append from a longer rewrite.
        data = self.read(offset, size)
        if compute_digest(data) != expected_digest:
            raise self._make_changed_error()
        return data

    def drop_unverified_bytes(self) -> bool:
        return False

    def _read_uncached(self, offset: int, size: int) -> bytes:
        return _read_file(self.path, offset, size)

    def _make_changed_error(self, detail: str = "") -> LogChangedError:
        return LogChangedError(f"{self.name}: the file changed{detail}; load it again.")


class CompressedFileContent(FileContent):
    """A compressed file. Only the most recently read files stay decompressed."""

    def __init__(self, name: str, path: str, budget: CacheBudget) -> None:
        super().__init__(name, path, 0, budget)
        self.total = None
        self._indexing_spool: Spool[CacheBudget] | None = self.budget.open_spool(
            self.path, os.getpid()
        )
        """A reference that keeps the spool alive during indexing, even if the cache evicts it."""
        self.compression = self._indexing_spool.compression

    def read(self, offset: int, size: int) -> bytes:
        if not self._indexing_spool:
            return super().read(offset, size)
        data = self._indexing_spool.read(offset, size)
        self.size, self.failure = self._indexing_spool.size, self._indexing_spool.failure
        return data

    def finish_indexing(self, cached_size: int) -> None:
        self.cache_prefix(cached_size)
        self._indexing_spool = None

    def drop_unverified_bytes(self) -> bool:
        if not self._indexing_spool:
            return False
        self._indexing_spool.drop_unverified_bytes()
        previous_size, self.size, self.failure = (
            self.size,
            self._indexing_spool.size,
            self._indexing_spool.failure,
        )
        return self.size < previous_size

    def _read_uncached(self, offset: int, size: int) -> bytes:
        try:
            return self.budget.open_spool(self.path, os.getpid()).read(offset, size)
        except WriteError:
            self.budget.open_spool.cache_clear()
            raise


def _read_file(path: str, offset: int, size: int, ignored_magics: Collection[bytes] = ()) -> bytes:
    """Read with `os.read`, since creating a file object costs more than reading a small file."""
    descriptor = os.open(path, _READ_BINARY)
    try:
        if ignored_magics and (magic := os.read(descriptor, MAGIC_BYTES)) in ignored_magics:
            return magic
        if offset or ignored_magics:
            os.lseek(descriptor, offset, os.SEEK_SET)
        data = os.read(descriptor, size)
        # One read returns at most 2 GiB.
        while len(data) < size and (chunk := os.read(descriptor, size - len(data))):
            data += chunk
        return data
    finally:
        os.close(descriptor)


def _open_spool(path: str, pid: int) -> Spool[CacheBudget]:
    """Open a spool. `pid` is a cache key, since a forked process shares file positions."""
    exit_stack = ExitStack()
    return Spool(exit_stack.enter_context(io.FileIO(path)), CacheBudget(0), exit_stack)


def read_head(path: str, size: int, ignored_magics: Collection[bytes] = ()) -> bytes:
    """Return the start of a file, or all of a small file.

    If the file starts with one of `ignored_magics`, return only that magic number.
    """
    return _read_file(
        path, 0, size if size <= SMALL_FILE_BYTES else PARTIAL_HEAD_BYTES, ignored_magics
    )


def open_file_content(
    name: str, path: str, size: int, budget: CacheBudget, head: bytes = b""
) -> FileContent:
    """Open a regular file of `size` bytes. `head` is its start, if already read."""
    try:
        head = head or read_head(path, size)
        if detect_compression(head):
            return CompressedFileContent(name, path, budget)
        return FileContent(name, path, size, budget, head)
    except OSError as error:
        raise make_open_error(Path(name), error) from None


@contextmanager
def cache_during_indexing(content: FileContent) -> Iterator[FileContent]:
    """Read a small file only once, and keep it in memory if the budget allows."""
    if content.total is not None and content.total <= MEMORY_BYTES:
        content.cache_prefix(content.total)
    yield content
    is_cached = content.size <= MEMORY_BYTES and content.budget.try_reserve(content.size)
    content.finish_indexing(content.size if is_cached else 0)


@contextmanager
def open_content(source: Any, budget: CacheBudget) -> Iterator[Content]:
    """Yield the decompressed content of a path or a binary file object."""
    with open_binary_input(source) as file:
        # A path such as /dev/fd/3 may refer to a pipe or to an unlinked file.
        if file is not source and os.path.isfile(os.path.realpath(get_file_name(file))):  # noqa: PTH113
            path, size = str(expand_user_path(source).absolute()), os.fstat(file.fileno()).st_size
            with cache_during_indexing(
                open_file_content(get_file_name(file), path, size, budget)
            ) as content:
                yield content
        else:
            with ExitStack() as exit_stack:
                yield Spool(file, budget, exit_stack)
