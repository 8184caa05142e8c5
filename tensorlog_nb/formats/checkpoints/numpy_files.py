"""NumPy's `.npy` and `.npz` files. Nothing in them is unpickled."""

import io
import math
import re
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from operator import mul
from pathlib import PurePath
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from ...arrays.object_arrays import iter_fields
from ...errors import NotALogError
from ...storage.checked_file import CheckedFile
from ...storage.content import MEMORY_BYTES, Content
from ...storage.failures import MalformedDataError, TruncatedDataError, check_size
from ...storage.streams import remove_compression_suffix
from ...text_formatting import format_count, truncate_text
from ..protocols import FileReader, ReadResult
from .entries import TensorEntry, get_parse_error_types, make_read_result, report_corruption
from .zip_archive import ZipArchive

MAX_HEADER_BYTES = 1 << 18

_STEP_NUMBER = re.compile(r"([-_. ]|^|(?<=step)|(?<=epoch)|(?<=iter))\d+$")
# The width of the header's length field, and its encoding, by format version.
_HEADER_LAYOUTS = {(1, 0): (2, "latin1"), (2, 0): (4, "latin1"), (3, 0): (4, "utf-8")}


class NpyFormat(FileReader):
    name = "NumPy array"
    is_log = False

    def can_read(self, head: bytes) -> bool:
        return head.startswith(b"\x93NUMPY")

    def read(self, content: Content) -> ReadResult:
        """Name the tensor after the file, without a step number, so that all steps share it."""
        file, skip_reasons = CheckedFile(content), dict[str, str]()
        stem = PurePath(remove_compression_suffix(content.name)).stem
        name = "" if stem.startswith("<") else _STEP_NUMBER.sub("", stem)
        with report_corruption(content.name, self.name, content):
            entries = _read_entries(name or "array", file.open_stream, content.size, skip_reasons)
        if not any(entry.spec for entry in entries):
            raise _make_dtype_error(content.name, entries[0].dtype)
        return make_read_result(content, entries, skip_reasons)


class NpzArchiveFormat(FileReader):
    name = "NumPy archive"
    is_log = False

    def can_read(self, head: bytes) -> bool:
        name_length = int.from_bytes(head[26:28], "little")
        return head.startswith(b"PK\x03\x04") and head[: 30 + name_length].endswith(b".npy")

    def read(self, content: Content) -> ReadResult:
        """Report a corrupt member as a problem, and read the others."""
        archive = ZipArchive(CheckedFile(content).open_stream)
        entries, skip_reasons, problems = list[TensorEntry](), dict[str, str](), []
        with report_corruption(content.name, "archive", content):
            members = archive.zip_file.infolist()
            # zipfile does not compare the directory with its stated member count.
            end_record = content.read(content.size - 22, 22)
            stated_count = int.from_bytes(end_record[10:12], "little")
            if end_record.startswith(b"PK\x05\x06") and len(members) < stated_count:
                raise MalformedDataError(f"it lists {len(members)} of its {stated_count} members")
        for member in members:
            name = member.filename.removesuffix(".npy")
            open_member = partial(archive.open_member, member)
            try:
                # A large archive's checksums are verified when its tensors are read.
                if content.size <= MEMORY_BYTES:
                    with open_member() as stream:
                        while stream.read(1 << 20):
                            pass
                if member.filename.endswith(".npy"):
                    entries += _read_entries(name, open_member, member.file_size, skip_reasons)
                elif not member.is_dir():
                    skip_reasons[name] = "not an .npy member"
            except get_parse_error_types() as error:
                cause = f"{truncate_text(name)!r} is corrupt: {truncate_text(str(error), 200)}"
                offset = max(1, member.header_offset)
                problems.append(MalformedDataError(cause).to_problem(content.name, offset, None, 0))
        result = make_read_result(content, entries, skip_reasons)
        result.problems += problems
        return result


def _read_entries(
    name: str, open_at: Callable[[int], IO[bytes]], file_size: int, skip_reasons: dict[str, str]
) -> list[TensorEntry]:
    """Return one entry for a plain array, or one per field of a structured array."""
    with open_at(0) as stream:
        shape, is_fortran, dtype = _read_header(stream)
        start = stream.tell()
    strides = (1, *accumulate(shape[:-1], mul)) if is_fortran and shape else None
    entry = TensorEntry.from_stream(name, dtype, shape, partial(open_at, start), strides)
    if dtype.hasobject:
        return [entry]
    nbytes, remaining_bytes = math.prod(shape) * dtype.itemsize, file_size - start
    if nbytes > remaining_bytes:
        raise TruncatedDataError(
            f"its values need {nbytes:,} bytes, but {remaining_bytes:,} remain"
        )
    if nbytes < remaining_bytes:
        # Repeated calls of np.save on one open file write this, and np.load accepts it.
        trailing_size = format_count(remaining_bytes - nbytes, "byte")
        skip_reasons[f"the data after {name}"] = f"{trailing_size} after the first array"
    if not (dtype.itemsize and (dtype.names or dtype.kind in "SU")):
        return [entry]
    check_size("a structured or text array", nbytes)
    return [TensorEntry.from_array(*field) for field in iter_fields(entry.load_array(), name)]


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    try:
        if (version := np.lib.format.read_magic(stream)) not in _HEADER_LAYOUTS:
            raise MalformedDataError(f"its format version {version[0]}.{version[1]} is unknown")
        length_bytes, encoding = _HEADER_LAYOUTS[version]
        length = int.from_bytes(stream.read(length_bytes), "little")
        if len(header := stream.read(min(length, MAX_HEADER_BYTES))) < length:
            raise MalformedDataError(f"its header is truncated or over {MAX_HEADER_BYTES:,} bytes")
        # NumPy has no public reader for version 3, but the header is a Python literal.
        header = header.decode(encoding).encode("ascii", "backslashreplace")
        header_stream = io.BytesIO(len(header).to_bytes(4, "little") + header)
        return np.lib.format.read_array_header_2_0(header_stream, max_header_size=len(header))
    except ValueError, TypeError, SyntaxError, TokenError, RecursionError, MemoryError, Warning:
        raise MalformedDataError("its header is invalid") from None


def _make_dtype_error(path: str, dtype: np.dtype[Any]) -> NotALogError:
    if dtype.hasobject:
        return NotALogError(f"{path} contains pickled objects, which are never loaded.")
    if dtype.kind != "V":
        return NotALogError(f"{path} has dtype {dtype.name}, which is wider than 64 bits.")
    return NotALogError(
        f"{path} does not record its dtype, as happens when NumPy saves bfloat16.",
        f"Specify it with: tl.tensor(np.load({path!r}).view(ml_dtypes.bfloat16))",
    )
