"""The constant tensors of a LiteRT (`.tflite`) model.

The generated FlatBuffers classes need the whole file in memory, so its tables are read here.
"""

import struct
from functools import partial
from typing import IO, Any

import numpy as np

from ...arrays.spec import Array, get_numeric_dtype
from ...storage.checked_file import CheckedFile
from ...storage.content import Content
from ...storage.failures import MalformedDataError, TruncatedDataError, check_size
from ...text_formatting import truncate_text
from ..protocols import FileReader, ReadResult
from .entries import (
    MAX_TENSORS,
    TensorEntry,
    count_bytes,
    count_elements,
    make_dequantized_entry,
    make_read_result,
    make_truncation_error,
    read_values,
    report_corruption,
)

# Field indices of schema.fbs.
_MODEL_SUBGRAPHS, _MODEL_BUFFERS = 2, 4
_SUBGRAPH_TENSORS = 0
_TENSOR_SHAPE, _TENSOR_TYPE, _TENSOR_BUFFER, _TENSOR_NAME, _TENSOR_QUANTIZATION = range(5)
_TENSOR_SPARSITY, _TENSOR_EXTERNAL_BUFFER = 6, 10
_BUFFER_DATA, _BUFFER_OFFSET, _BUFFER_SIZE = range(3)
_SCALE, _ZERO_POINT, _QUANTIZATION_DETAILS, _QUANTIZED_DIMENSION = 2, 3, 4, 6
_DTYPE_NAMES = {
    **dict(enumerate(["float32", "float16", "int32", "uint8", "int64"])),
    **dict(enumerate(["bool", "int16", "complex64", "int8", "float64", "complex128", "uint64"], 6)),
    **dict(enumerate(["uint32", "uint16", "int4", "bfloat16", "int2", "uint4"], 15)),
    21: "float8_e4m3fn",
    22: "float8_e5m2",
}


class _FlatBufferTable:
    def __init__(self, stream: IO[bytes], reference: int) -> None:
        """Open the table whose offset is stored at position `reference`."""
        self._stream = stream
        self._start = reference + self._unpack("I", reference)
        self._vtable = self._start - self._unpack("i", self._start)

    def find_field(self, index: int) -> int:
        """Return the position of a field, or 0 if it is absent."""
        if 4 + 2 * index >= self._unpack("H", self._vtable):
            return 0
        offset = self._unpack("H", self._vtable + 4 + 2 * index)
        return offset and self._start + offset

    def read_scalar(self, index: int, struct_format: str) -> int:
        position = self.find_field(index)
        return position and self._unpack(struct_format, position)

    def read_table(self, index: int) -> _FlatBufferTable | None:
        position = self.find_field(index)
        return _FlatBufferTable(self._stream, position) if position else None

    def read_tables(self, index: int) -> list[_FlatBufferTable]:
        start, length = self.find_vector(index)
        if length > MAX_TENSORS:
            raise MalformedDataError(f"it has a list of over {MAX_TENSORS:,} tables")
        return [_FlatBufferTable(self._stream, start + 4 * number) for number in range(length)]

    def read_array(self, index: int, dtype: str) -> Array:
        start, length = self.find_vector(index)
        check_size("a list", 8 * length)
        self._stream.seek(start)
        return read_values(self._stream, np.dtype(dtype), length)

    def find_vector(self, index: int) -> tuple[int, int]:
        """Return the position of a vector's first item, and its length."""
        if not (position := self.find_field(index)):
            return 0, 0
        position += self._unpack("I", position)
        return position + 4, self._unpack("I", position)

    def _unpack(self, struct_format: str, position: int) -> int:
        self._stream.seek(position)
        size = struct.calcsize(struct_format)
        if position < 0 or len(data := self._stream.read(size)) < size:
            raise TruncatedDataError(f"it refers to byte {position:,}, outside the file")
        return int(struct.unpack(f"<{struct_format}", data)[0])


class LiteRtFormat(FileReader):
    name = "LiteRT model"
    is_log = False

    def can_read(self, head: bytes) -> bool:
        return head[4:8] == b"TFL3"

    def read(self, content: Content) -> ReadResult:
        file = CheckedFile(content)
        entries, skip_reasons, missing_count = list[TensorEntry](), dict[str, str](), 0
        with report_corruption(content.name, self.name, content):
            model = _FlatBufferTable(file.open_stream(), 0)
            buffers = list(map(_locate_buffer, model.read_tables(_MODEL_BUFFERS)))
            for subgraph in model.read_tables(_MODEL_SUBGRAPHS):
                for tensor in subgraph.read_tables(_SUBGRAPH_TENSORS):
                    index = tensor.read_scalar(_TENSOR_BUFFER, "I")
                    start, size = buffers[index] if index else (0, 0)
                    # An activation has no buffer.
                    if not (size or tensor.read_scalar(_TENSOR_EXTERNAL_BUFFER, "I")):
                        continue
                    name = tensor.read_array(_TENSOR_NAME, "u1").tobytes().decode(errors="replace")
                    name = name or f"buffer_{index}"
                    if reason := _find_unsupported_encoding(tensor):
                        skip_reasons[name] = reason
                    elif start + size > content.size:
                        missing_count += 1
                    else:
                        opener = partial(file.open_stream, start)
                        entries.append(_make_entry(name, tensor, opener, size))
        failure = make_truncation_error(missing_count, len(entries))
        return make_read_result(content, entries, skip_reasons, failure)


def _locate_buffer(buffer: _FlatBufferTable) -> tuple[int, int]:
    """Return the position and size of a buffer. In a large model it follows the FlatBuffer."""
    if (offset := buffer.read_scalar(_BUFFER_OFFSET, "Q")) > 1:
        return offset, buffer.read_scalar(_BUFFER_SIZE, "Q")
    return buffer.find_vector(_BUFFER_DATA)


def _find_unsupported_encoding(tensor: _FlatBufferTable) -> str:
    quantization = tensor.read_table(_TENSOR_QUANTIZATION)
    if (type_code := tensor.read_scalar(_TENSOR_TYPE, "b")) not in _DTYPE_NAMES:
        return f"unsupported tensor type {type_code}"
    if tensor.find_field(_TENSOR_SPARSITY):
        return "sparse tensors are not supported"
    if tensor.read_scalar(_TENSOR_EXTERNAL_BUFFER, "I"):
        return "external buffers are not supported"
    if quantization and quantization.read_scalar(_QUANTIZATION_DETAILS, "B"):
        return "blockwise and custom quantization are not supported"
    return ""


def _make_entry(name: str, tensor: _FlatBufferTable, opener: Any, size: int) -> TensorEntry:
    dtype = get_numeric_dtype(_DTYPE_NAMES[tensor.read_scalar(_TENSOR_TYPE, "b")])
    shape = tuple(tensor.read_array(_TENSOR_SHAPE, "<i4").tolist())
    if size < (nbytes := count_bytes(dtype, count_elements(name, shape))):
        raise MalformedDataError(f"{truncate_text(name)!r} has {size:,} bytes, expected {nbytes:,}")
    stored_entry = TensorEntry.from_stream(name, dtype, shape, opener)
    quantization = tensor.read_table(_TENSOR_QUANTIZATION)
    if not (quantization and "int" in dtype.name and quantization.find_vector(_SCALE)[1]):
        return stored_entry
    scale = quantization.read_array(_SCALE, "<f4")
    zero_point = quantization.read_array(_ZERO_POINT, "<i8")
    axis = quantization.read_scalar(_QUANTIZED_DIMENSION, "i") if len(scale) > 1 else None
    # Older converters give a bias the quantized dimension of its filter.
    axis = axis and min(axis, len(shape) - 1)
    return make_dequantized_entry(
        stored_entry, scale, zero_point if len(zero_point) else 0, axis, f"q{dtype.name}"
    )
