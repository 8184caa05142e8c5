"""`.safetensors` files. Their library memory-maps them, so the short header is parsed here."""

import json
import re
from collections.abc import Mapping
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np

from ...arrays.spec import get_numeric_dtype
from ...storage.checked_file import CheckedFile
from ...storage.content import Content
from ...storage.discovery import make_natural_sort_key
from ...storage.failures import MalformedDataError, TruncatedDataError
from ...text_formatting import format_count, truncate_text
from ..protocols import FileReader, ReadResult
from .entries import (
    TensorEntry,
    count_bytes,
    count_elements,
    make_read_result,
    make_truncation_error,
    report_corruption,
)

# The limit of the specification.
MAX_HEADER_BYTES = 100_000_000

# An ML-Compiler-Bridge message also starts with a length and JSON, but never nests an object.
_HEADER_START = re.compile(
    rb'\s*\{\s*("__metadata__"\s*:|"([^"\\]|\\.)*"\s*:\s*\{|"[^"]{400}|\}\s*\Z)'
)
_DTYPE_NAMES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F4": "float4_e2m1fn",
}
# Neither safetensors nor the OCP MX specification defines the bit order of these values.
_UNORDERED_DTYPE_NAMES = {"F6_E2M3", "F6_E3M2"}


class _TensorHeader(NamedTuple):
    start: int
    end: int
    dtype_name: str
    shape: tuple[int, ...]


class SafetensorsFormat(FileReader):
    name = "safetensors"
    is_log = False

    def can_read(self, head: bytes) -> bool:
        return head[4:8] == bytes(4) and bool(_HEADER_START.match(head, 8))

    def read(self, content: Content) -> ReadResult:
        """Sort the tensors in natural order, since the file does not keep the model's order."""
        file = CheckedFile(content)
        entries, skip_reasons, missing_count = list[TensorEntry](), dict[str, str](), 0
        with report_corruption(content.name, "safetensors file", content):
            data_start, headers = _read_header(file.open_stream(), content.size)
            for name in sorted(headers, key=make_natural_sort_key):
                start, end, dtype_name, shape = headers[name]
                if dtype_name not in _DTYPE_NAMES:
                    skip_reasons[name] = f"unsupported dtype {truncate_text(dtype_name)}"
                    continue
                dtype = get_numeric_dtype(_DTYPE_NAMES[dtype_name])
                if end - start != (nbytes := count_bytes(dtype, count_elements(name, shape))):
                    raise MalformedDataError(
                        f"{truncate_text(name)!r} has {end - start:,} bytes, expected {nbytes:,}"
                    )
                if data_start + end > content.size:
                    missing_count += 1
                    continue
                opener = partial(file.open_stream, data_start + start)
                if dtype_name in _UNORDERED_DTYPE_NAMES:
                    entry = TensorEntry.from_stream(name, np.dtype(np.uint8), (nbytes,), opener)
                    entries.append(entry._replace(original_type=f"packed bytes of {dtype.name}"))
                else:
                    entries.append(TensorEntry.from_stream(name, dtype, shape, opener))
        failure = make_truncation_error(missing_count, len(entries))
        layout_error = _find_layout_error(headers, content.size - data_start)
        return make_read_result(content, entries, skip_reasons, failure or layout_error)


def _read_header(stream: IO[bytes], file_size: int) -> tuple[int, dict[str, _TensorHeader]]:
    """Return the offset of the data section, and the header of each tensor."""
    length = int.from_bytes(stream.read(8), "little")
    if length > MAX_HEADER_BYTES:
        raise MalformedDataError(f"its header exceeds the limit of {MAX_HEADER_BYTES // 10**6} MB")
    if 8 + length > file_size:
        raise TruncatedDataError("it ends inside its header")
    try:
        header = json.loads(stream.read(length))
    except ValueError, RecursionError:
        raise MalformedDataError("its header is not valid JSON") from None
    header.pop("__metadata__", None)
    return 8 + length, {name: _parse_description(name, item) for name, item in header.items()}


def _parse_description(name: str, description: Any) -> _TensorHeader:
    match description:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(start), int(end)]}:
            if 0 <= start <= end:
                return _TensorHeader(start, end, dtype, tuple(shape))
    raise MalformedDataError(f"{truncate_text(name)!r} has no valid dtype, shape and data_offsets")


def _find_layout_error(
    headers: Mapping[str, _TensorHeader], data_size: int
) -> MalformedDataError | None:
    """Return an error unless the tensors cover the data section exactly, as the format requires."""
    position, previous = 0, ""
    for name, (start, end, _, _) in sorted(headers.items(), key=lambda item: item[1][:2]):
        label = repr(truncate_text(name))
        if start < position:
            return MalformedDataError(f"the data_offsets of {previous} and {label} overlap")
        if start > position:
            gap = format_count(start - position, "unused byte")
            return MalformedDataError(f"the file has {gap} before {label}")
        position, previous = end, label
    if position > data_size:
        return TruncatedDataError(f"the file is truncated inside {previous}")
    trailing_size = format_count(data_size - position, "trailing byte")
    return MalformedDataError(f"the file has {trailing_size}") if position < data_size else None
