"""Content as a seekable file that returns the bytes it had when it was opened, or raises."""

import io
import os
from itertools import count, takewhile
from typing import Any

from ..errors import LogChangedError
from .content import MEMORY_BYTES, Content, FileContent, compute_digest
from .file_status import get_file_stamp

PAGE_BYTES = 128 << 10


class CheckedFile:
    """The pages of some content, each verified by its digest on every read after the first.

    A large file is not read when it is opened. Its size and mtime vouch for a page's first read.
    """

    def __init__(self, content: Content) -> None:
        self.content = content
        self._digests: dict[int, int] = {}
        self._stamp: tuple[int, int] | None = None
        if isinstance(content, FileContent) and (content.total or 0) > MEMORY_BYTES:
            self._stamp = _get_stamp(content.path)
        else:
            # A small file is in memory already, and a stream has no size until it has been read.
            pages = (content.read(offset, PAGE_BYTES) for offset in count(0, PAGE_BYTES))
            self._digests = dict(enumerate(map(compute_digest, takewhile(bool, pages))))

    def open_stream(self, start: int = 0, size: int | None = None) -> io.BufferedReader[Any]:
        """Return a new stream of `size` bytes from `start`, or of all bytes from there."""
        stop = self.content.size if size is None else min(start + size, self.content.size)
        return io.BufferedReader(_PageStream(self, start, max(0, stop - start)), 4096)

    def read_page(self, index: int) -> bytes:
        content, offset = self.content, index * PAGE_BYTES
        if index in self._digests:
            return content.reread(offset, PAGE_BYTES, self._digests[index])
        data = content.read(offset, PAGE_BYTES)
        # Checking after the read also detects a change during it.
        if not self._stamp or _get_stamp(getattr(content, "path", "")) != self._stamp:
            raise LogChangedError(f"{content.name}: the file changed; load it again.")
        self._digests[index] = compute_digest(data)
        return data


class _PageStream(io.RawIOBase):
    def __init__(self, file: CheckedFile, start: int, size: int) -> None:
        self._file, self._start, self._size, self._position = file, start, size, 0
        self._page_index, self._page = -1, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        byte_count = 0
        while byte_count < len(target):
            index, offset = divmod(self._start + self._position, PAGE_BYTES)
            if index != self._page_index:
                self._page, self._page_index = self._file.read_page(index), index
            if not (part := memoryview(self._page)[offset : offset + len(target) - byte_count]):
                break
            target[byte_count : byte_count + len(part)] = part
            byte_count, self._position = byte_count + len(part), self._position + len(part)
        return byte_count


def _get_stamp(path: str) -> tuple[int, int] | None:
    # The ctime is left out, since a new hard link or mode changes it.
    stamp = get_file_stamp(path)
    return (stamp.size, stamp.modified_ns) if stamp else None
