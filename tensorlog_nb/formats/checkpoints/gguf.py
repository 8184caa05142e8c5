"""llama.cpp's GGUF files. The `gguf` package dequantizes them, but its reader memory-maps."""

import io
import struct
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

import numpy as np

from ...arrays.slabs import FLAT_SLAB_ELEMENTS, realign_slabs
from ...arrays.spec import MAX_NDIM, Array, get_numeric_dtype
from ...errors import NotALogError, import_optional_dependency
from ...storage.checked_file import CheckedFile
from ...storage.content import Content
from ...storage.failures import MalformedDataError, TruncatedDataError
from ...text_formatting import truncate_text
from ..protocols import FileReader, ReadResult
from .entries import (
    MAX_TENSORS,
    StreamOpener,
    TensorEntry,
    count_elements,
    make_read_result,
    make_truncation_error,
    read_values,
    report_corruption,
)

DEFAULT_ALIGNMENT = 32

_STRING, _ARRAY = 8, 9
# The struct format of each metadata value type, by its code.
_VALUE_FORMATS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_UNQUANTIZED_DTYPE_NAMES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
}


class GgufFormat(FileReader):
    name = "GGUF"
    is_log = False

    def can_read(self, head: bytes) -> bool:
        return head.startswith(b"GGUF")

    def read(self, content: Content) -> ReadResult:
        gguf, file = import_optional_dependency("gguf"), CheckedFile(content)
        block_sizes = {
            int(code): (code.name, *size) for code, size in gguf.GGML_QUANT_SIZES.items()
        }
        entries, skip_reasons, missing_count = list[TensorEntry](), dict[str, str](), 0
        with report_corruption(content.name, "GGUF file", content):
            data_start, headers = _HeaderReader(file.open_stream(), content).read_header()
            for name, shape, type_code, offset in headers:
                if type_code not in block_sizes:
                    skip_reasons[name] = f"the installed gguf does not know type {type_code}"
                    continue
                type_name, block_size, block_bytes = block_sizes[type_code]
                block_count, remainder = divmod(count_elements(name, shape), block_size)
                opener = partial(file.open_stream, data_start + offset)
                if remainder:
                    raise MalformedDataError(f"{truncate_text(name)!r} ends inside a block")
                if data_start + offset + block_count * block_bytes > content.size:
                    missing_count += 1
                elif type_name in _UNQUANTIZED_DTYPE_NAMES:
                    dtype = get_numeric_dtype(_UNQUANTIZED_DTYPE_NAMES[type_name])
                    entries.append(TensorEntry.from_stream(name, dtype, shape, opener))
                elif _can_dequantize(type_code, block_bytes):
                    read = partial(_read_quantized_slabs, opener, type_code, block_count)
                    entries.append(TensorEntry(name, np.dtype(np.float32), shape, read, type_name))
                else:
                    skip_reasons[name] = f"the installed gguf cannot dequantize {type_name}"
        failure = make_truncation_error(missing_count, len(entries))
        return make_read_result(content, entries, skip_reasons, failure)


class _HeaderReader:
    def __init__(self, stream: IO[bytes], content: Content) -> None:
        self._stream, self._content = stream, content

    def read_header(self) -> tuple[int, list[tuple[str, tuple[int, ...], int, int]]]:
        """Return the offset of the data, and each tensor's name, shape, type code and offset."""
        _, version, tensor_count, value_count = self._unpack("4sIQQ")
        if version not in (2, 3):
            kind = "big-endian" if version in (2 << 24, 3 << 24) else f"version {version}"
            raise NotALogError(f"{self._content.name} is {kind} GGUF, which is not supported.")
        if tensor_count > MAX_TENSORS:
            raise MalformedDataError(f"it lists over {MAX_TENSORS:,} tensors")
        values = {
            self._read_string(): self._read_value(*self._unpack("I")) for _ in range(value_count)
        }
        headers = [self._read_tensor_header() for _ in range(tensor_count)]
        position = self._stream.tell()
        return position + -position % values.get("general.alignment", DEFAULT_ALIGNMENT), headers

    def _read_tensor_header(self) -> tuple[str, tuple[int, ...], int, int]:
        name, (rank,) = self._read_string(), self._unpack("I")
        if rank >= MAX_NDIM:
            raise MalformedDataError(f"{truncate_text(name)!r} has the invalid rank {rank}")
        # GGUF lists the innermost axis first.
        *lengths, type_code, offset = self._unpack(f"{rank}QIQ")
        return name, tuple(reversed(lengths)), type_code, offset

    def _read_value(self, value_type: int) -> Any:
        """Return a scalar metadata value. Arrays, such as the vocabulary, are skipped."""
        if value_type == _STRING:
            return self._read_string()
        if value_type in _VALUE_FORMATS:
            return self._unpack(_VALUE_FORMATS[value_type])[0]
        if value_type != _ARRAY:
            raise MalformedDataError(f"its metadata has the unknown value type {value_type}")
        item_type, count = self._unpack("IQ")
        if item_type in _VALUE_FORMATS:
            self._stream.seek(count * struct.calcsize(_VALUE_FORMATS[item_type]), io.SEEK_CUR)
        else:
            for _ in range(count):
                self._read_value(item_type)
        return None

    def _read_string(self) -> str:
        return self._read_bytes(*self._unpack("Q")).decode(errors="replace")

    def _unpack(self, struct_format: str) -> tuple[Any, ...]:
        struct_format = f"<{struct_format}"
        return struct.unpack(struct_format, self._read_bytes(struct.calcsize(struct_format)))

    def _read_bytes(self, size: int) -> bytes:
        if size > self._content.size or len(data := self._stream.read(size)) < size:
            raise TruncatedDataError("it ends inside its header")
        return data


def _can_dequantize(type_code: int, block_bytes: int) -> bool:
    try:
        _dequantize_blocks(np.zeros(block_bytes, np.uint8), type_code)
    except NotImplementedError:
        return False
    return True


def _dequantize_blocks(data: Array, type_code: int) -> Array:
    gguf = import_optional_dependency("gguf")
    quantization_type = gguf.GGMLQuantizationType(type_code)
    # A corrupt scale must become a NaN that `check` reports, and not a warning.
    with np.errstate(all="ignore"):
        return np.ravel(gguf.dequantize(data, quantization_type))


def _read_quantized_slabs(
    opener: StreamOpener, type_code: int, block_count: int
) -> Iterator[Array]:
    block_size, block_bytes = import_optional_dependency("gguf").GGML_QUANT_SIZES[type_code]
    step = max(1, FLAT_SLAB_ELEMENTS // block_size)
    with opener() as stream:
        sizes = (min(step, block_count - n) * block_bytes for n in range(0, block_count, step))
        parts = (read_values(stream, np.dtype(np.uint8), size) for size in sizes)
        yield from realign_slabs(_dequantize_blocks(part, type_code) for part in parts)
