"""The weights of an ONNX model. `onnx.load` reads them all, so the outer messages are scanned."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from ...errors import import_optional_dependency
from ...storage.checked_file import CheckedFile
from ...storage.content import Content
from ...storage.failures import MalformedDataError, TruncatedDataError
from ...text_formatting import format_count, truncate_text
from ..protocols import FileReader, ReadResult
from .entries import TensorEntry, count_bytes, count_elements, make_read_result, report_corruption
from .shards import open_data_file

# The field ir_version, and then the tag of another field of ModelProto.
_MODEL_START = re.compile(rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]")
# Field numbers of onnx.proto.
_MODEL_GRAPH = 7
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_SPARSE_INITIALIZER = 1, 5, 15
_NODE_OUTPUT, _NODE_ATTRIBUTE = 2, 5
_ATTRIBUTE_TENSOR, _ATTRIBUTE_GRAPH = 5, 6
_TENSOR_RAW_DATA = 9


class _Field(NamedTuple):
    """A protobuf field: its tag is at `tag_start`, and its payload from `start` to `stop`."""

    number: int
    tag_start: int
    start: int
    stop: int


class OnnxFormat(FileReader):
    name = "ONNX model"
    is_log = False

    def can_read(self, head: bytes) -> bool:
        # The other formats that can start alike have a 64-bit length there.
        return bool(_MODEL_START.match(head)) and head[4:8] != bytes(4)

    def read(self, content: Content) -> ReadResult:
        reader = _WeightReader(CheckedFile(content))
        with report_corruption(content.name, self.name, content):
            reader.read_model()
        result = make_read_result(content, reader.entries, reader.skipped)
        for cause, count in reader.missing_counts.items():
            failure = TruncatedDataError(
                f"{cause}, so {format_count(count, 'tensor')} cannot be read"
            )
            result.problems.append(failure.to_problem(content.name, 0, None, 0))
        return result


class _WeightReader:
    """Collects the initializers and the constants of a graph and of its subgraphs."""

    def __init__(self, file: CheckedFile) -> None:
        self.entries: list[TensorEntry] = []
        self.skipped: dict[str, str] = {}
        self.missing_counts = defaultdict[str, int](int)
        self._file, self._stream = file, file.open_stream()
        self._onnx = import_optional_dependency("onnx")
        self._open_external_file = cache(partial(open_data_file, Path(file.content.name).parent))

    def read_model(self) -> None:
        model = _Field(0, 0, 0, self._file.content.size)
        if not (graphs := [f for f in self._iter_fields(model) if f.number == _MODEL_GRAPH]):
            raise MalformedDataError("it has no graph")
        for graph in graphs:
            self._read_graph(graph)

    def _read_graph(self, graph: _Field) -> None:
        for field in self._iter_fields(graph):
            if field.number == _GRAPH_INITIALIZER:
                self._read_tensor(field)
            elif field.number == _GRAPH_NODE:
                self._read_node(field)
            elif field.number == _GRAPH_SPARSE_INITIALIZER:
                sparse = self._parse_message(self._onnx.SparseTensorProto, self._iter_fields(field))
                self.skipped[sparse.values.name] = "sparse initializers are not supported"

    def _read_node(self, node: _Field) -> None:
        fields = list(self._iter_fields(node))
        for attribute in (field for field in fields if field.number == _NODE_ATTRIBUTE):
            for field in self._iter_fields(attribute):
                if field.number == _ATTRIBUTE_GRAPH:
                    self._read_graph(field)
                elif field.number == _ATTRIBUTE_TENSOR:
                    outputs = (f for f in fields if f.number == _NODE_OUTPUT)
                    self._read_tensor(
                        field, self._parse_message(self._onnx.NodeProto, outputs).output[0]
                    )

    def _read_tensor(self, message: _Field, name: str = "") -> None:
        onnx, fields = self._onnx, list(self._iter_fields(message))
        raw_data = [field for field in fields if field.number == _TENSOR_RAW_DATA]
        tensor = self._parse_message(onnx.TensorProto, (f for f in fields if f not in raw_data))
        name, shape = str(name or tensor.name), tuple(tensor.dims)
        if tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
            self.skipped[name] = f"the installed onnx does not know data_type {tensor.data_type}"
            return
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        nbytes = count_bytes(dtype, count_elements(name, shape))
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            info = {item.key: item.value for item in tensor.external_data}
            file, start = self._open_external_file(info["location"]), int(info.get("offset", 0))
            if file is None or not 0 <= start <= file.content.size - nbytes:
                state = "truncated" if file else "missing"
                self.missing_counts[f"{truncate_text(info['location'])} is {state}"] += 1
                return
        elif raw_data:
            file, start = self._file, raw_data[-1].start
            if raw_data[-1].stop - start != nbytes:
                raise MalformedDataError(f"{truncate_text(name)!r} should have {nbytes:,} bytes")
        else:
            self.entries.append(TensorEntry.from_array(name, onnx.numpy_helper.to_array(tensor)))
            return
        opener = partial(file.open_stream, start)
        self.entries.append(TensorEntry.from_stream(name, dtype, shape, opener))

    def _parse_message(self, message_class: Any, fields: Iterator[_Field]) -> Any:
        from google.protobuf.message import DecodeError

        data = bytearray()
        for field in fields:
            self._stream.seek(field.tag_start)
            data += self._stream.read(field.stop - field.tag_start)
        try:
            return message_class.FromString(bytes(data))
        except DecodeError as error:
            raise MalformedDataError(str(error)) from None

    def _iter_fields(self, message: _Field) -> Iterator[_Field]:
        stream, position = self._stream, message.start
        while position < message.stop:
            stream.seek(position)
            number, wire_type = divmod(_read_varint(stream), 8)
            if wire_type not in (0, 1, 2, 5):
                raise MalformedDataError(f"byte {position:,} is not a protobuf tag")
            value = _read_varint(stream) if wire_type in (0, 2) else 0
            size, start = {0: 0, 1: 8, 2: value, 5: 4}[wire_type], stream.tell()
            if start + size > message.stop:
                raise TruncatedDataError(f"the field at byte {position:,} extends past its end")
            yield _Field(number, position, start, start + size)
            position = start + size


def _read_varint(stream: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := stream.read(1)):
            raise TruncatedDataError("it ends inside a field")
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise MalformedDataError("it has a varint of over 10 bytes")
