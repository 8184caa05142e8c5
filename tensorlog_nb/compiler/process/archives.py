"""The members of a static library, in the GNU, BSD or thin archive format."""

import os
from pathlib import Path
from typing import NamedTuple

from ...errors import CaptureError

_MAGIC, _THIN_MAGIC = b"!<arch>\n", b"!<thin>\n"
_HEADER_BYTES = 60
_INDEX_NAMES = (b"/", b"//", b"/SYM64/")


class ArchiveMember(NamedTuple):
    name: str
    path: Path
    """The file that contains its bytes: the archive, or for a thin archive the object itself."""
    offset: int
    size: int

    def read_bytes(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


def is_archive(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) in (_MAGIC, _THIN_MAGIC)


def list_members(path: Path) -> list[ArchiveMember]:
    """Return the objects in the archive at `path`, in order."""
    try:
        return _parse_archive(path)
    except ValueError:
        raise CaptureError(f"Static library {path} is corrupt.", "Build it again.") from None


def _parse_archive(path: Path) -> list[ArchiveMember]:
    members, long_names = [], b""
    with path.open("rb") as file:
        is_thin = file.read(len(_MAGIC)) == _THIN_MAGIC
        while header := file.read(_HEADER_BYTES):
            name, size = header[:16].rstrip(), int(header[48:58])
            if size < 0:
                raise ValueError
            is_external = is_thin and name not in _INDEX_NAMES
            next_header = file.tell() + (0 if is_external else size + size % 2)
            if name == b"//":
                long_names = file.read(size)
            elif name.startswith(b"#1/"):
                size -= (length := int(name[3:]))
                name = file.read(length).rstrip(b"\0")
            elif name[:1] == b"/" and name[1:].isdigit():
                start = int(name[1:])
                name = long_names[start : long_names.index(b"\n", start)]
            if name not in _INDEX_NAMES and not name.startswith(b"__.SYMDEF"):
                relative_path = Path(os.fsdecode(name))
                location = (path.parent / relative_path, 0) if is_external else (path, file.tell())
                members.append(ArchiveMember(relative_path.name, *location, size))
            file.seek(next_header)
    return members
