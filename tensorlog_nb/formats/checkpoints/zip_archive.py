"""Random access to the members of a zip file, as in `.npz` and PyTorch files."""

import struct
from collections.abc import Callable
from functools import cached_property
from typing import IO, TYPE_CHECKING, Any

from ...storage.failures import MalformedDataError

if TYPE_CHECKING:
    from zipfile import ZipFile, ZipInfo

_LOCAL_HEADER = struct.Struct("<4s22xHH")


class ZipArchive:
    """A zip file whose central directory is read once per process."""

    def __init__(self, open_file: Callable[[], IO[bytes]]) -> None:
        self._open_file = open_file

    def __reduce__(self) -> tuple[Any, ...]:
        return ZipArchive, (self._open_file,)

    @cached_property
    def zip_file(self) -> ZipFile:
        from zipfile import ZipFile

        return ZipFile(self._open_file())

    def open_member(self, member: ZipInfo, offset: int = 0) -> IO[bytes]:
        """Return a stream at `offset` in `member`. Reading to its end verifies the CRC."""
        stream = self.zip_file.open(member)
        stream.read(offset)
        return stream

    def open_unverified_member(self, member: ZipInfo, offset: int = 0) -> IO[bytes]:
        """Return a stream as `open_member` does, without the CRC of an uncompressed member."""
        if member.compress_type:
            return self.open_member(member, offset)
        stream = self._open_file()
        stream.seek(member.header_offset)
        magic, *lengths = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
        start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
        if magic != b"PK\x03\x04" or start + member.file_size > self.zip_file.start_dir:
            raise MalformedDataError(f"the zip header of {member.filename!r} is invalid")
        stream.seek(start + offset)
        return stream
