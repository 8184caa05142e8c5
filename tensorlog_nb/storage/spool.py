"""Random access to a pipe or a compressed file, whose stream can be read only once."""

import io
import os
import threading
import weakref
from contextlib import ExitStack, suppress
from typing import IO, Any

from ..runtime.threads import raise_if_cancelled
from .atomic_output import translate_write_errors
from .compression import DecompressingReader
from .failures import CorruptStreamError
from .streams import STREAM_ERRORS, get_file_name

MEMORY_BYTES = 16 << 20
MIN_READ_BYTES, MAX_READ_BYTES = 64 << 10, 1 << 20
MAX_SPOOL_BYTES = 64 << 30


class Spool[Budget]:
    """A lazily filled copy of a stream, in memory up to `MEMORY_BYTES` and then on disk."""

    def __init__(self, file: IO[bytes], budget: Budget, exit_stack: ExitStack) -> None:
        """Close `exit_stack` when the stream ends or the spool is garbage-collected."""
        self.release = weakref.finalize(self, exit_stack.close)
        self._stream: DecompressingReader | None = DecompressingReader(file)
        self.name, self.compression = get_file_name(file), self._stream.compression
        self.size, self.budget = 0, budget
        self.total: int | None = None
        self.failure: Exception | None = None
        self._buffer: bytes | bytearray = bytearray()
        self._temporary_file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the bytes, since the stream cannot be reopened."""
        return _restore_spool, (self.read(0, self.size), self.name, self.budget)

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            while self._stream is not None and self.size < offset + size:
                self._append_data(self._read_stream(self._stream, offset + size - self.size))
            size = max(0, min(size, self.size - offset))
            if self._temporary_file is None:
                return bytes(memoryview(self._buffer)[offset : offset + size])
            if not hasattr(os, "pread") or size >> 30:
                self._temporary_file.seek(offset)
                return self._temporary_file.read(size)
        # Forked processes share the file position, which pread does not use.
        return os.pread(self._temporary_file.fileno(), size, offset)

    def reread(self, offset: int, size: int, expected_digest: int) -> bytes:
        return self.read(offset, size)

    def drop_unverified_bytes(self) -> bool:
        """Discard the bytes of a corrupt member, and return whether there were any."""
        size = self.size
        while self._stream is not None and self._stream.verified < size:
            self._read_stream(self._stream, MAX_READ_BYTES)
        if self._stream is not None and self._stream.position > size:
            self._close_stream(None)
        if isinstance(self.failure, CorruptStreamError):
            self.size = min(size, self._verified_size)
        return self.size < size

    def _read_stream(self, stream: DecompressingReader, requested_bytes: int) -> bytes:
        raise_if_cancelled()
        try:
            data = stream.read_available_bytes(
                max(MIN_READ_BYTES, min(requested_bytes, MAX_READ_BYTES))
            )
            if stream.position > MAX_SPOOL_BYTES:
                raise OSError(
                    f"it decompresses to more than the limit of {MAX_SPOOL_BYTES >> 30} GiB"
                )
        except STREAM_ERRORS as error:
            self._verified_size: int = stream.verified
            # A copy has no traceback, which would keep this spool alive.
            self._close_stream(type(error)(*error.args))
            return b""
        if not data:
            self._close_stream(None)
        return data

    def _append_data(self, data: bytes) -> None:
        if self._temporary_file is None and self.size + len(data) <= MEMORY_BYTES:
            self._buffer += data
        else:
            self._write_to_disk(data)
        self.size += len(data)

    def _write_to_disk(self, data: bytes) -> None:
        from tempfile import TemporaryFile, gettempdir

        destination = f"the decompressed {self.name} in the temporary directory {gettempdir()}"
        with translate_write_errors(destination, "Free some space there, or set TMPDIR."):
            try:
                if self._temporary_file is None:
                    self._temporary_file = TemporaryFile()  # noqa: SIM115
                    data, self._buffer = bytes(self._buffer) + data, b""
                    weakref.finalize(self, _close_ignoring_errors, self._temporary_file)
                self._temporary_file.seek(0, os.SEEK_END)
                self._temporary_file.write(data)
                self._temporary_file.flush()
            except OSError:
                self._close_stream(None)
                self.size = 0
                raise

    def _close_stream(self, failure: Exception | None) -> None:
        self._stream, self.failure = None, failure
        self.release()


def _close_ignoring_errors(file: IO[bytes]) -> None:
    """Close `file`. On a full disk, closing fails to flush its buffer again."""
    with suppress(OSError):
        file.close()


def _restore_spool[Budget](data: bytes, name: str, budget: Budget) -> Spool[Budget]:
    spool = Spool(io.BytesIO(data), budget, ExitStack())
    spool.name = name
    # Readers that seek need `size`, which counts only the bytes read so far.
    spool.read(0, len(data))
    return spool
