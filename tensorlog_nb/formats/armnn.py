"""Arm NN's text output: the layer dumps of its debug option, and its printed tensors."""

import io
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arrays.spec import MAX_NDIM, Array, FeatureInfo
from ..core.index import LogIndex
from ..errors import Problem
from ..storage.checked_file import CheckedFile
from ..storage.content import Content
from ..storage.failures import MalformedDataError, TruncatedDataError, check_size, get_root_cause
from ..text_formatting import truncate_text
from .checkpoints.entries import TensorBlock, TensorEntry
from .protocols import BlockMerger, FileReader, ReadResult, make_group_file

FLAT_AXES = ("flat",)
"""The axis names of a tensor whose file does not record its shape."""
MAX_LINE_BYTES = 1 << 30
PARSE_CHUNK_BYTES = 1 << 20

# Arm NN does not escape a layer's name, and writes nan and inf, so a line is not always JSON.
_LAYER_PATTERN = re.compile(
    rb'"layerGuid"\s*:\s*(\d{1,20})\s*,\s*"layerName"\s*:\s*"(.{0,4096}?)"\s*,\s*'
    rb'"outputSlot"\s*:\s*(\d{1,9})\s*,\s*"shape"\s*:\s*\[([\d,\s]{0,512})\]'
    rb'[^\[]{0,200}?"data"\s*:([^}]*)(\}?)'
)
_LAYER_KEY_PATTERN = re.compile(rb'"(layerGuid|layerName|outputSlot)"')
_NUMBER = rb"[-+]?(?>\d+\.?\d*(?:e[-+]?\d+)?|nan(?:\(ind\))?|inf)"
_PRINTED_TENSOR_PATTERN = re.compile(
    rb"\S: %b(?: ++%b)*+ *+(?:[-+.\w]*+\Z|[\r\n])" % (_NUMBER, _NUMBER)
)
_LEADING_NUMBERS_PATTERN = re.compile(rb"%b(?: +%b|\s*\Z)" % (_NUMBER, _NUMBER))
_INTEGER_TYPES = [np.uint8, np.int8, np.int16, np.int32, np.int64, np.uint64]


class ArmNnLayer(NamedTuple):
    name: str
    values: Array
    guid: int | None = None
    """The layer's creation index in Arm NN, or None for a printed tensor."""


class InferenceBlock(TensorBlock):
    def __init__(self, layers: Sequence[ArmNnLayer], inference_index: int) -> None:
        super().__init__(
            [TensorEntry.from_array(layer.name, layer.values) for layer in layers], inference_index
        )
        self.layers = layers


class ArmNnFormat(FileReader, BlockMerger):
    name = "Arm NN text"
    is_log = False
    # Other program output may precede the first tensor.
    probe_bytes = 1 << 20

    def can_read(self, head: bytes) -> bool:
        if b'"layerGuid"' in head and _LAYER_PATTERN.search(head):
            return True
        # A single number requires a trailing space, or any configuration file would match.
        return b"\0" not in head and any(
            match[0].count(b" ") > 1 for match in _PRINTED_TENSOR_PATTERN.finditer(head)
        )

    def read(self, content: Content) -> ReadResult:
        """Parse the layer dumps or, if there are none, the printed tensors. Ignore other output."""
        file = CheckedFile(content)
        layers, failures = _parse_lines(_iter_lines(file), _parse_dumped_layers)
        if not (layers or failures):
            has_trailing_spaces = any(
                map(_has_trailing_space, (line for _, line in _iter_lines(file)))
            )
            parse = _parse_exact_output if has_trailing_spaces else _parse_printed_output
            layers, failures = _parse_lines(_iter_lines(file), parse)
        inferences = _split_inferences(layers)
        if not failures and (cause := _detect_truncated_inference(inferences)):
            failures.append((content.size, len(layers), cause))
        if failure := get_root_cause(None, content.failure, content.compression):
            failures.append((content.size, len(layers), failure))
        ends = np.cumsum([len(inference) for inference in inferences])
        problems = [
            failure.to_problem(
                content.name, offset, None, int(ends.searchsorted(layer_count, "left"))
            )
            for offset, layer_count, failure in failures
        ]
        return _build_read_result(inferences, problems)

    def merge_blocks(self, log_index: LogIndex) -> ReadResult | None:
        """Combine files of one layer each into inferences."""
        layers = [
            block.layers[0]
            for block in log_index.blocks
            if isinstance(block, InferenceBlock) and len(block.layers) == 1
        ]
        if len(layers) < max(2, len(log_index.blocks)) or any(
            layer.guid is None for layer in layers
        ):
            return None
        inferences = [
            sorted(inference, key=lambda layer: layer.guid or 0)
            for inference in _split_inferences(layers)
        ]
        result = _build_read_result(inferences, log_index.problems)
        paths = [path for file in log_index.files for path in file.real_paths]
        result.files = [make_group_file(self, os.path.commonpath(paths), paths)]
        return result


def _iter_lines(file: CheckedFile) -> Iterator[tuple[int, bytes]]:
    """Yield each line's offset and bytes. Latin-1 is used only for universal newlines."""
    stream = file.open_stream()
    with io.TextIOWrapper(stream, encoding="latin-1", newline="") as text:
        offset = 0
        while line := text.readline(MAX_LINE_BYTES + 1):
            yield offset, line.encode("latin-1")
            offset += len(line)


def _parse_lines(
    lines: Iterable[tuple[int, bytes]], parse: Any
) -> tuple[list[ArmNnLayer], list[tuple[int, int, MalformedDataError]]]:
    """Return the layers, and (offset, preceding layer count, error) for each corrupt line."""
    layers, failures = list[ArmNnLayer](), []
    for offset, line in lines:
        try:
            check_size("a line", len(line))
            layers += parse(line)
        except MalformedDataError as failure:
            failures.append((offset, len(layers), failure))
    return layers, failures


def _parse_dumped_layers(line: bytes) -> list[ArmNnLayer]:
    is_last_line = not line.endswith((b"\n", b"\r"))
    layers = []
    for guid, raw_name, slot, lengths, data, closing_brace in _LAYER_PATTERN.findall(line):
        name = raw_name.decode(errors="replace") or f"layer {int(guid)}"
        name += f":{int(slot)}" if int(slot) else ""
        if not closing_brace:
            raise (TruncatedDataError if is_last_line else MalformedDataError)(
                f"{truncate_text(name)!r} is truncated"
            )
        shape = tuple(map(int, lengths.replace(b",", b" ").split()))
        values = _parse_numbers(name, data.translate(bytes.maketrans(b"[],", b"   ")), np.float32)
        if len(shape) >= MAX_NDIM or not 0 < values.size == math.prod(shape):
            raise MalformedDataError(
                f"the {values.size:,} values of {truncate_text(name)!r} do not match its shape"
            )
        layers.append(ArmNnLayer(name, values.reshape(shape), int(guid)))
    if not layers and is_last_line and b'{ "layerGuid"'.startswith(line[:13]):
        raise TruncatedDataError("the file ends in a layer's line")
    if not layers and _LAYER_KEY_PATTERN.search(line):
        raise MalformedDataError("a layer's line cannot be read")
    return layers


def _parse_printed_output(line: bytes) -> list[ArmNnLayer]:
    binding, _, data = line.rpartition(b": ")
    if not (binding and _LEADING_NUMBERS_PATTERN.match(data)):
        return []
    name = binding.decode("utf-8-sig", errors="replace")
    return [ArmNnLayer(name, _parse_numbers(name, data, np.float64))]


def _has_trailing_space(line: bytes) -> bool:
    return line.rstrip(b"\r\n").endswith(b" ") and bool(_PRINTED_TENSOR_PATTERN.search(line))


def _parse_exact_output(line: bytes) -> list[ArmNnLayer]:
    """Parse a line only if it ends with the space that Arm NN prints after each value."""
    if line.rstrip(b"\r\n").endswith(b" "):
        return _parse_printed_output(line)
    if not line.endswith((b"\n", b"\r")) and _PRINTED_TENSOR_PATTERN.search(line):
        raise TruncatedDataError("the file ends in a tensor's line")
    return []


def _parse_numbers(name: str, text: bytes, float_dtype: type[np.floating[Any]]) -> Array:
    """Parse space-separated numbers, as integers unless one is written as a float."""
    text, chunks, start = text.replace(b"(ind)", b""), [], 0
    is_integer = not text.translate(None, b"0123456789- \t\r\n")
    integer_dtype = np.int64 if b"-" in text else np.uint64
    try:
        while start < len(text):
            # Parse in chunks, because each number is temporarily a Python object.
            end = text.find(b" ", start + PARSE_CHUNK_BYTES) + 1 or len(text)
            chunks.append(
                np.array(text[start:end].split(), integer_dtype if is_integer else np.float64)
            )
            start = end
    except ValueError, OverflowError:
        raise MalformedDataError(
            f"{truncate_text(name)!r} has non-numeric text in its values"
        ) from None
    values = np.concatenate(chunks or [np.empty(0)])
    if is_integer:
        return values.astype(_find_narrowest_dtype([values], _INTEGER_TYPES))
    with np.errstate(over="ignore"):
        return values.astype(float_dtype)


def _find_narrowest_dtype(arrays: Sequence[Array], dtypes: Sequence[Any]) -> Any:
    low = min(int(array.min(initial=0)) for array in arrays)
    high = max(int(array.max(initial=0)) for array in arrays)
    candidates = (
        dtype for dtype in dtypes if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max
    )
    return next(candidates, None)


def _split_inferences(layers: Iterable[ArmNnLayer]) -> list[list[ArmNnLayer]]:
    """Start a new inference wherever a layer repeats, since inferences have no index."""
    inferences: list[dict[tuple[str, int | None], ArmNnLayer]] = []
    for layer in layers:
        if not inferences or (layer.name, layer.guid) in inferences[-1]:
            inferences.append({})
        inferences[-1][layer.name, layer.guid] = layer
    return [list(inference.values()) for inference in inferences]


def _detect_truncated_inference(inferences: list[list[ArmNnLayer]]) -> TruncatedDataError | None:
    if len(inferences) < 2:
        return None
    previous_names, last_names = (
        [layer.name for layer in inference] for inference in inferences[-2:]
    )
    if len(last_names) < len(previous_names) and last_names == previous_names[: len(last_names)]:
        return TruncatedDataError(
            f"the last inference has only {len(last_names)} of {len(previous_names)} tensors"
        )
    return None


def _build_read_result(
    inferences: list[list[ArmNnLayer]], problems: Sequence[Problem]
) -> ReadResult:
    dtypes = _infer_dtypes([layer for inference in inferences for layer in inference])
    result = ReadResult(context_names=[""], context_starts=[0], problems=list(problems))
    for inference_index, inference in enumerate(inferences):
        layers = [
            layer._replace(values=layer.values.astype(dtypes[layer.name] or layer.values.dtype))
            for layer in inference
        ]
        result.blocks.append(block := InferenceBlock(layers, inference_index))
        result.schemas.append(block.schema)
        printed_names = (layer.name for layer in layers if layer.guid is None)
        result.features |= dict.fromkeys(printed_names, FeatureInfo(axes=FLAT_AXES))
    return result


def _infer_dtypes(layers: Sequence[ArmNnLayer]) -> dict[str, Any]:
    """Return the narrowest dtype that represents all values of each name."""
    arrays_by_name = defaultdict(list)
    for layer in layers:
        arrays_by_name[layer.name].append(layer.values)
    # Values from 0 to 127 get the signedness of the network's other 8-bit tensors.
    is_signed = any(layer.values.dtype == np.int8 and layer.values.min() < 0 for layer in layers)
    candidates = [np.int8, *_INTEGER_TYPES] if is_signed else _INTEGER_TYPES
    return {
        name: np.result_type(*{array.dtype for array in arrays})
        if any(array.dtype.kind == "f" for array in arrays)
        else _find_narrowest_dtype(arrays, candidates)
        for name, arrays in arrays_by_name.items()
    }
