"""A log as a NumPy archive, with one array per column and no pickles."""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from typing import IO, Any, BinaryIO

import numpy as np

from ...arrays.column_buffers import find_missing_rows
from ...arrays.spec import Array, TensorSpec
from ...core.catalog import Field
from ...core.columns import Labels
from ...core.index import Block
from ...core.view import View
from ...errors import UsageError
from ...storage.checked_file import CheckedFile
from ...storage.content import Content
from ...storage.failures import MalformedDataError, make_corrupt_file_error
from ...text_formatting import escape_unprintable
from ..blocks import ArrayBlock, DecodedColumn
from ..checkpoints.entries import get_parse_error_types
from ..checkpoints.numpy_files import NpzArchiveFormat
from ..metadata_document import METADATA_KEY
from ..protocols import HEAD_BYTES, FileReader, FileWriter, ReadResult
from ..stored_metadata import StoredMetadata
from .conversion import (
    OriginColumns,
    TableColumns,
    build_table_result,
    build_table_schema,
    escape_surrogates,
)

COPY_BYTES = 8 << 20
BLOCK_BYTES = 4 << 20


class NpzFormat(FileReader, FileWriter):
    name = "NumPy archive"
    suffixes = (".npz",)

    def can_read(self, head: bytes) -> bool:
        """Return whether the first member is the id column, as `log.save` writes it."""
        return bool(re.match(rb"PK\x03\x04.{26}id_*\.npy", head, re.DOTALL))

    def read(self, content: Content) -> ReadResult:
        """Load all arrays into memory, as `np.load` does."""
        try:
            with np.load(CheckedFile(content).open_stream(), allow_pickle=False) as archive:
                if _is_saved_log(archive):
                    # The suffix distinguishes an array named x.npy from one named x.
                    members = archive.zip.namelist()
                    return _read_archive(
                        {member.removesuffix(".npy"): archive[member] for member in members}
                    )
        except get_parse_error_types() as error:
            raise make_corrupt_file_error(
                content.name, "archive", content.failure or error
            ) from None
        # Another program's archive, whose first array is also named id.
        return NpzArchiveFormat().read(content)

    def can_replace(self, content: Content) -> bool:
        if not self.can_read(content.read(0, HEAD_BYTES)):
            return False
        with (
            suppress(*get_parse_error_types()),
            np.load(CheckedFile(content).open_stream()) as archive,
        ):
            return _is_saved_log(archive)
        return False

    def write(self, view: View, file: BinaryIO) -> None:
        _write_archive(view, file)


def _is_saved_log(archive: Any) -> bool:
    return any(re.fullmatch("context_names_*", name) for name in archive.files)


def _read_archive(arrays: dict[str, Array]) -> ReadResult:
    """Parse the arrays, in the order: ids, tensors, origin columns, missing-value masks."""
    names = [
        name for name in arrays if not (name.rstrip("_") == METADATA_KEY and not arrays[name].ndim)
    ]
    stored_metadata = next(
        (StoredMetadata.from_json(arrays[key].item()) for key in arrays.keys() - set(names)), None
    )
    tensors_end = [arrays[name].dtype.kind for name in names].index("U") - 1
    ids = arrays[names[0]]
    trailing_arrays = {name.rstrip("_"): arrays[name] for name in names[tensors_end:]}

    def read_masked_column(name: str) -> Array:
        values, is_missing = arrays[name], trailing_arrays.get(f"{name}_missing")
        if len(values) != len(ids) or values.dtype.kind not in "biuf":
            raise MalformedDataError(f"{name!r} does not contain numbers for each observation")
        if is_missing is None:
            return values
        mask = np.broadcast_to(is_missing.reshape(-1, *[1] * (values.ndim - 1)), values.shape)
        return np.ma.MaskedArray(values, mask.copy())

    origin_columns: OriginColumns = {}
    for name in names[tensors_end:]:
        if (labels := trailing_arrays.get(f"{name.rstrip('_')}_names")) is not None:
            origin_columns[name] = Labels(labels.tolist(), read_masked_column(name))
        elif not re.search(r"_(names|missing)_*$", name):
            origin_columns[name] = read_masked_column(name)
    columns = list(map(read_masked_column, names[1:tensors_end]))
    specs = [
        TensorSpec(key, 0, arrays[key].shape[1:], arrays[key].dtype) for key in names[1:tensors_end]
    ]
    schema = build_table_schema(specs, stored_metadata, _sanitize_member_name)
    block_rows = max(1, BLOCK_BYTES // (8 + sum(spec.nbytes for spec in specs)))
    blocks: list[Block] = []
    for start in range(0, len(ids), block_rows):
        block_columns = [column[start : start + block_rows] for column in columns]
        score = DecodedColumn(schema.score, block_columns[-1]) if schema.score else None
        features = list(map(DecodedColumn, schema.features, block_columns, strict=False))
        blocks.append(ArrayBlock(features, ids[start : start + block_rows], score))
    return build_table_result(schema, blocks, origin_columns, ids, stored_metadata)


def _write_archive(view: View, file: BinaryIO) -> None:
    """Write the archive. A temporary file transposes chunks of rows into columns."""
    from tempfile import TemporaryFile
    from zipfile import ZipFile

    table = TableColumns(view)
    specs = {key: view.specs[key] for key in table.names}
    if ragged_key := next((key for key, spec in specs.items() if spec.ragged), None):
        raise UsageError(
            f"An .npz file cannot represent {ragged_key!r}, whose shape varies or which only some "
            "observations have.",
            "Use .log or .parquet.",
        )
    if len(set(map(_sanitize_member_name, table.names.values()))) < len(table.names):
        raise UsageError("Two features would have the same name in .npz.", "Use .parquet.")
    ends = accumulate((spec.nbytes * len(view) for spec in specs.values()), initial=0)
    starts = dict(zip(specs, ends, strict=False))
    masks_by_key: dict[Any, Any] = {}
    with TemporaryFile() as temporary_file, ZipFile(_UnseekableWriter(file), "w") as archive:
        row_count = 0
        for _, columns in table.iter_chunks():
            for key, column in columns.items():
                temporary_file.seek(starts[key] + row_count * specs[key].nbytes)
                temporary_file.write(np.asarray(column).tobytes())
                if np.ma.is_masked(column):
                    mask = masks_by_key.setdefault(key, np.zeros(len(view), bool))
                    mask[row_count : row_count + len(column)] = find_missing_rows(column)
            row_count += len(columns[Field.ID])
        for key, spec in specs.items():
            temporary_file.seek(starts[key])
            with _open_member(archive, table.names[key]) as member:
                _copy_array(
                    temporary_file,
                    member,
                    spec.dtype,
                    (len(view), *spec.shape),
                    len(view) * spec.nbytes,
                )
        extra_arrays = dict(_iter_origin_arrays(table))
        extra_arrays |= {
            table.make_column_name(f"{table.names[key]}_missing"): is_missing
            for key, is_missing in masks_by_key.items()
        }
        extra_arrays[table.make_column_name(METADATA_KEY)] = np.array(
            table.encode_metadata().encode()
        )
        for name, array in extra_arrays.items():
            with _open_member(archive, name) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


class _UnseekableWriter(io.RawIOBase):
    """Hides `seek`, which a compressed writer offers but does not support."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def write(self, data: Any) -> int:
        return self._file.write(data)


def _iter_origin_arrays(table: TableColumns) -> Iterator[tuple[str, Array]]:
    for name, column in table.read_origin_columns(table.view).items():
        if isinstance(column, Labels):
            yield name, column.codes
            yield table.make_column_name(f"{name.rstrip('_')}_names"), np.array(column.names, str)
        else:
            yield name, np.asarray(column)
            if np.ma.is_masked(column):
                yield table.make_column_name(f"{name}_missing"), np.ma.getmaskarray(column)


def _sanitize_member_name(name: str) -> str:
    """Return a member name that cannot escape the extraction directory."""
    return re.sub(r"^[/\\]|\.\.(?=[/\\])", "_", escape_unprintable(escape_surrogates(name)))


def _open_member(archive: Any, name: str) -> IO[bytes]:
    member: IO[bytes] = archive.open(f"{_sanitize_member_name(name)}.npy", "w", force_zip64=True)
    return member


def _copy_array(
    source: IO[bytes], member: IO[bytes], dtype: Any, shape: tuple[int, ...], size: int
) -> None:
    header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(member, header)
    for start in range(0, size, COPY_BYTES):
        member.write(source.read(min(COPY_BYTES, size - start)))
