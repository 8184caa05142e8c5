"""Decompresses streams member by member, so that no corruption or later member is missed."""

import importlib
import io
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from . import framing
from .failures import CorruptStreamError

INPUT_BYTES = 256 << 10


class Compression(NamedTuple):
    name: str
    magic: bytes
    suffix: str
    writer_module: str
    reader_module: str
    """This and `writer_module` are imported only when a file needs them."""
    make_decompressor: Callable[[Any], Any]
    error_class_name: str

    def open_writer(self, file: IO[bytes]) -> Any:
        return importlib.import_module(self.writer_module).open(file, "wb")


COMPRESSIONS = [
    # ISA-L inflates about three times as fast as zlib.
    Compression(
        "gzip",
        b"\x1f\x8b",
        ".gz",
        "gzip",
        "isal.igzip_lib",
        lambda isal: isal.IgzipDecompressor(isal.DECOMP_GZIP),
        "IsalError",
    ),
    Compression(
        "xz",
        b"\xfd7zXZ\x00",
        ".xz",
        "lzma",
        "lzma",
        lambda lzma: lzma.LZMADecompressor(),
        "LZMAError",
    ),
    Compression("bzip2", b"BZh", ".bz2", "bz2", "bz2", lambda bz2: bz2.BZ2Decompressor(), ""),
    Compression(
        "zstd",
        b"\x28\xb5\x2f\xfd",
        ".zst",
        "compression.zstd",
        "compression.zstd",
        lambda zstd: zstd.ZstdDecompressor(
            options={zstd.DecompressionParameter.window_log_max: 31}
        ),
        "ZstdError",
    ),
]
# pzstd writes a skippable frame first.
_SKIPPABLE_FRAME = b"\x50\x2a\x4d\x18"
_MAGICS = (*(known.magic for known in COMPRESSIONS), _SKIPPABLE_FRAME)


def detect_compression(head: bytes) -> Compression | None:
    # A record's length prefix can equal a magic number.
    if (
        not head.startswith(_MAGICS)
        or framing.has_message_prefix(head)
        or framing.has_record_prefix(head)
    ):
        return None
    return next((codec for codec in COMPRESSIONS if head.startswith(codec.magic)), COMPRESSIONS[-1])


class DecompressingReader(io.RawIOBase):
    """Reads a plain or compressed file without seeking, so it may be a pipe."""

    def __init__(self, file: IO[bytes]) -> None:
        head = b""
        while len(head) < framing.PREFIX_BYTES and (
            chunk := file.read(framing.PREFIX_BYTES - len(head))
        ):
            head += chunk
        self._read, self._pending_input = getattr(file, "read1", file.read), head
        self._codec = detect_compression(head)
        self._decompressor: Any = None
        self.compression = self._codec.name if self._codec else None
        self.position = self.verified = 0
        """The byte count returned so far, and the count in members with a valid checksum."""

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.position

    def readinto(self, buffer: Any) -> int:
        data = self.read_available_bytes(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def read_available_bytes(self, size: int) -> bytes:
        """Return 1 to `size` bytes, or b"" at the end. A truncated stream raises `EOFError`."""
        if self._codec:
            return self._decompress(self._codec, size)
        data, self._pending_input = (
            self._pending_input[:size] or self._read(size),
            self._pending_input[size:],
        )
        self.verified = self.position = self.position + len(data)
        return data

    def _decompress(self, codec: Compression, size: int) -> bytes:
        library = importlib.import_module(codec.reader_module)
        while self._decompressor or self._begin_member(codec, library):
            compressed_bytes, self._pending_input = self._pending_input, b""
            if self._decompressor.needs_input and not (
                compressed_bytes := compressed_bytes or self._read(INPUT_BYTES)
            ):
                raise EOFError
            try:
                data: bytes = self._decompressor.decompress(compressed_bytes, size)
            except (getattr(library, codec.error_class_name, OSError), EOFError) as error:
                raise CorruptStreamError(str(error)) from None
            self.position += len(data)
            if self._decompressor.eof:
                self._pending_input, self._decompressor = self._decompressor.unused_data, None
                self.verified = self.position
            if data:
                return data
        return b""

    def _begin_member(self, codec: Compression, library: Any) -> bool:
        """Start the next member, skipping NUL padding. Return False at the end."""
        while not (pending := self._pending_input.lstrip(b"\0")):
            self._pending_input = self._read(INPUT_BYTES)
            if not self._pending_input:
                return False
        self._pending_input, self._decompressor = pending, codec.make_decompressor(library)
        return True
