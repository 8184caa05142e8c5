"""CSV export, with one column per element. A spreadsheet reads every name as text."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import Any, BinaryIO

import msgspec
import numpy as np

from ...arrays.spec import Array, TensorSpec
from ...core.columns import Labels
from ...core.view import View
from ...errors import UsageError
from ...storage.content import Content
from ..protocols import HEAD_BYTES, FileWriter
from .conversion import TableChunk, TableColumns

MAX_COLUMNS = 100_000
LOOKUP_TABLE_SIZE = 1000
LINE_END = b"\r\n"

_FORMULA_OR_NUMBER_PATTERN = re.compile(r"\s*[-=+@'\d.＝＋－＠]|[\t\r\n]")  # noqa: RUF001
_HEADER_PATTERN = re.compile(rb"(file_*[,\t])?context_*[,\t](\w+[,\t])*id_*[,\t\r]")
# These are the powers of ten that float64 represents exactly.
_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(23)])


class CsvFormat(FileWriter):
    name = "CSV"
    suffixes = (".csv",)
    delimiter = ","

    def can_replace(self, content: Content) -> bool:
        return bool(_HEADER_PATTERN.match(content.read(0, HEAD_BYTES)))

    def write(self, view: View, file: BinaryIO) -> None:
        table, delimiter = TableColumns(view), self.delimiter
        if (column_count := sum(view.specs[key].size for key in table.names)) > MAX_COLUMNS:
            raise UsageError(
                f"{column_count:,} columns exceed the limit of {MAX_COLUMNS:,} for CSV.",
                "Use .parquet or .npz.",
            )
        column_names = list(table.read_origin_columns(view[:0]))
        for key, name in table.names.items():
            column_names += _make_column_names(name, view.specs[key])
        header = (_quote_cell(_escape_formula(name), delimiter) for name in column_names)
        file.write(delimiter.encode().join(header) + LINE_END)

        def encode_chunk(chunk: View) -> bytes:
            return _encode_rows(table.read_chunk(chunk), delimiter)

        file.writelines(view.read_chunks("Exporting", encode_chunk))


class TsvFormat(CsvFormat):
    name = "TSV"
    suffixes = (".tsv",)
    delimiter = "\t"


def _encode_rows(chunk: TableChunk, delimiter: str) -> bytes:
    row_segments: list[Iterable[bytes]] = []
    columns: list[Any] = [*chunk.origin_columns.values(), *chunk.values.values()]
    for is_numeric, group in groupby(columns, _is_numeric):
        if not is_numeric:
            row_segments += (_encode_text_cells(column, delimiter) for column in group)
        elif padded_cells := [
            _encode_number_cells(column, delimiter) for column in group if column.size
        ]:
            cells = np.concatenate(padded_cells, axis=1)
            cells[:, -1] = ord("\n")
            row_segments.append(cells[cells != 0].tobytes().splitlines())
    return LINE_END.join(map(delimiter.encode().join, zip(*row_segments, strict=True))) + LINE_END


def _is_numeric(column: Labels | Array) -> bool:
    return isinstance(column, np.ndarray) and not column.dtype.hasobject


def _quote_cell(text: str, delimiter: str) -> bytes:
    if any(character in text for character in (delimiter, '"', "\r", "\n")):
        text = '"' + text.replace('"', '""') + '"'
    return text.encode()


def _escape_formula(name: str) -> str:
    return f"'{name}" if _FORMULA_OR_NUMBER_PATTERN.match(name) else name


def _make_column_names(name: str, spec: TensorSpec) -> list[str]:
    if spec.ragged or spec.size == 1:
        return [name]
    return [f"{name}[{','.join(map(str, index))}]" for index in np.ndindex(spec.shape)]


def _encode_text_cells(column: Labels | Array, delimiter: str) -> list[bytes]:
    """Return one cell per row. A missing value is an empty cell."""
    if isinstance(column, Labels):
        names = [*(_quote_cell(_escape_formula(name), delimiter) for name in column.names), b""]
        return list(map(names.__getitem__, column.codes.tolist()))
    return [
        b"" if entry is None else _quote_cell(str(entry.tolist()), delimiter) for entry in column
    ]


def _encode_number_cells(column: Array, delimiter: str) -> Array:
    """Return a byte row per observation: each number, padded with NUL, and the delimiter."""
    # Most values repeat, and formatting a value costs much more than looking it up.
    bits = np.ascontiguousarray(column).view(f"u{column.itemsize}").ravel()
    if bits.max() < LOOKUP_TABLE_SIZE:
        distinct, indices = np.arange(int(bits.max()) + 1).astype(bits.dtype), bits.astype(np.intp)
    else:
        indices, nonzero = np.zeros(len(bits), np.intp), np.flatnonzero(bits)
        distinct, inverse = np.unique(bits[nonzero], return_inverse=True)
        distinct, indices[nonzero] = np.insert(distinct, 0, 0), inverse + 1
    texts = np.append(_format_numbers(distinct.view(column.dtype)), b"")
    width = int(np.strings.str_len(texts).max()) + 1
    table = texts.astype(f"S{width}")
    table.view(np.uint8)[width - 1 :: width] = ord(delimiter)
    if np.ma.is_masked(column):
        indices[np.ma.getmaskarray(column).ravel()] = len(distinct)
    return table.take(indices).view(np.uint8).reshape(len(column), -1)


def _format_numbers(numbers: Array) -> Array:
    """Return the shortest text that parses back to each number."""
    if numbers.dtype == np.float16:
        return numbers.astype("S")
    values = _round_to_shortest(numbers) if numbers.dtype == np.float32 else numbers
    # msgspec formats numbers several times as fast as NumPy, but writes null if not finite.
    texts = np.array(msgspec.json.encode(values.tolist())[1:-1].split(b","))
    if len(indices := np.flatnonzero(~np.isfinite(values))):
        fallback_texts = np.array(numbers[indices].astype("S").tolist())
        texts = texts.astype(np.result_type(texts, fallback_texts))
        texts[indices] = fallback_texts
    return texts


def _round_to_shortest(numbers: Array) -> Array:
    """Return the float64 with the fewest digits that rounds to each float32, or NaN."""
    with np.errstate(all="ignore"):
        values = numbers.astype(np.float64)
        exponents = np.floor(np.log10(np.abs(values)))
    rounded_values = np.where(values == 0, values, np.nan)
    pending = np.flatnonzero(np.abs(exponents) <= 14)
    # Any decimal of up to 6 digits survives float32, and 9 digits identify every float32.
    for digit_count in 6, 7, 8, 9:
        shifts = digit_count - 1 - exponents[pending].astype(np.intp)
        factors, divisors = _POWERS_OF_TEN[shifts.clip(0)], _POWERS_OF_TEN[(-shifts).clip(0)]
        candidates = np.rint(values[pending] * factors / divisors) / factors * divisors
        is_exact = candidates.astype(np.float32) == numbers[pending]
        rounded_values[pending[is_exact]] = candidates[is_exact]
        pending = pending[~is_exact]
    return rounded_values
