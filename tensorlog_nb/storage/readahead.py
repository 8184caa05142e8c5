"""Serves many small, ascending reads from a few large ones, since each read opens the file."""

from .content import Content, compute_digest

READAHEAD_BYTES = 256 << 10


class ReadaheadBuffer:
    """The most recently read range of `content`, for use by one thread."""

    def __init__(self, content: Content) -> None:
        self._content, self._start, self._data = content, 0, b""

    def read(self, offset: int, size: int) -> bytes:
        """Return what `content.read` would."""
        if size > READAHEAD_BYTES // 2:
            return self._content.read(offset, size)
        if not self._start <= offset <= self._start + len(self._data) - size:
            self._start, self._data = offset, self._content.read(offset, READAHEAD_BYTES)
        return self._data[offset - self._start : offset - self._start + size]

    def reread(self, offset: int, size: int, expected_digest: int) -> bytes:
        """Return what `content.reread` would, or raise its error."""
        if compute_digest(data := self.read(offset, size)) == expected_digest:
            return data
        return self._content.reread(offset, size, expected_digest)
