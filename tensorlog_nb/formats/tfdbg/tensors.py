"""Decode the tensors of TensorFlow's DebugEvent messages."""

import math
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from ...arrays.spec import MAX_NDIM, Array
from ...storage.failures import MalformedDataError, check_size
from ..blocks import encode_strings
from ..protos import build_message_classes, parse_protobuf

MESSAGES = build_message_classes(
    {
        "DebugEvent": "1 time double, 3 metadata Metadata, 4 source_file SourceFile, "
        "6 frame Frame, 7 op Op, 8 graph Graph, 9 execution Execution, 10 trace Trace",
        "Metadata": "3 run string",
        "SourceFile": "1 path string, 3 lines string*",
        "Frame": "1 id string, 2 location Location",
        "Location": "1 file int32, 2 line int32, 4 function string",
        "Graph": "1 id string, 2 name string",
        "Op": "1 type string, 2 name string, 4 graph_id string, 8 stack Stack",
        "Stack": "2 frame_ids string*",
        "Execution": "1 type string, 6 mode int32, 7 tensors Tensor*, 8 stack Stack",
        "Trace": "1 graph_id string, 2 op_name string, 3 slot int32, 4 mode int32, 5 tensor Tensor",
        "Tensor": "1 dtype int32, 2 shape Shape, 4 content bytes, 5 floats float*, "
        "6 doubles double*, 7 ints int32*, 8 strings bytes*, 9 complex64s float*, "
        "10 int64s int64*, 11 bools bool*, 12 complex128s double*, 13 halves int32*, "
        "16 uint32s uint32*, 17 uint64s uint64*",
        "Shape": "2 axes Axis*",
        "Axis": "1 length int64",
        "Varints": "1 values uint64*",
        "Raw": "1 content bytes",
    }
)


STRING, COMPLEX, BFLOAT16, FLOAT16 = 7, (8, 18), 14, 19
FULL_TENSOR, SHAPE, CURT_HEALTH = 7, 5, 2
SHAPE_AXES, MAX_TF_NDIM, UNKNOWN_LENGTH = 6, 254, -1
ORIGINAL_TYPES = {7: "string", 8: "complex64", 10: "bool", 14: "bfloat16", 18: "complex128"}
# Invalid, resource and variant: these have no values to check.
OPAQUE_DTYPES = 0, 20, 21
# The debugger lists every value. Implicit repeats cost no bytes, so they are limited.
MAX_REPEATS = 1024

# The storage dtype of each type, and its repeated field. Booleans become uint8.
_TYPE_SPECS = {
    1: "f4 floats",
    2: "f8 doubles",
    3: "i4 ints",
    4: "u1 ints",
    5: "i2 ints",
    6: "i1 ints",
}
_TYPE_SPECS |= {8: "f4 complex64s", 9: "i8 int64s", 10: "u1 bools", 14: "u2 halves", 17: "u2 ints"}
_TYPE_SPECS |= {18: "f8 complex128s", 19: "u2 halves", 22: "u4 uint32s", 23: "u8 uint64s"}
_STORAGE = {kind: (np.dtype(f"<{text[:2]}"), text[3:]) for kind, text in _TYPE_SPECS.items()}
# The name of each element of a health tensor, by mode.
_HEALTH_LABELS = ["size", "negative_infs", "positive_infs", "nans"]
_LABELS_BY_MODE = {
    CURT_HEALTH: ["", "any_non_finite"],
    3: ["", *_HEALTH_LABELS],
    4: ["", "", "", "", *_HEALTH_LABELS, "negatives", "zeros", "positives"],
}


class OpOutput(NamedTuple):
    tensors: dict[str, Array]
    nan_count: int = 0
    inf_count: int = 0


def decode_output(name: str, mode: int, tensor: Any) -> OpOutput:
    if (values := _decode_array(tensor)) is None:
        return OpOutput({})
    if mode == FULL_TENSOR:
        if values.dtype.kind != "f" or np.count_nonzero(np.isfinite(values)) == values.size:
            return OpOutput({name: values})
        return OpOutput({name: values}, int(np.isnan(values).sum()), int(np.isinf(values).sum()))
    labels = _LABELS_BY_MODE.get(mode, [""] * 10)
    if values.shape != (len(labels),) or not (np.abs(values) < 2**63).all():
        return OpOutput({})
    numbers = values.astype(np.int64)
    if mode == SHAPE:
        return OpOutput(
            {f"{name}.shape": _decode_shape_summary(numbers), f"{name}.size": numbers[3, ...]}
        )
    counts = {label: numbers[index, ...] for index, label in enumerate(labels) if label}
    inf_count = sum(
        int(count) for label, count in counts.items() if "inf" in label or "any" in label
    )
    return OpOutput(
        {f"{name}.{k}": v for k, v in counts.items()}, int(counts.get("nans", 0)), inf_count
    )


def _decode_shape_summary(numbers: Array) -> Array:
    """Return a shape. TensorFlow records the rank, but the lengths of only the last six axes."""
    rank, lengths = int(numbers[2]), numbers[4:]
    if not 0 <= rank <= MAX_TF_NDIM:
        raise MalformedDataError(f"a tensor has the invalid rank {rank}")
    return np.append(np.full(max(0, rank - SHAPE_AXES), UNKNOWN_LENGTH, np.int64), lengths[:rank])


def _decode_array(tensor: Any) -> Array | None:
    """Return the values, or None if there are none or the dtype is unsupported."""
    if (type_code := tensor.dtype) not in _TYPE_SPECS and type_code != STRING:
        return None
    shape = _decode_shape(tensor.shape.SerializeToString())
    if type_code == STRING:
        text = encode_strings(_decode_strings(tensor, math.prod(shape)))
        return text.reshape(*shape, text.shape[-1])
    (dtype, field), width = _STORAGE[type_code], 1
    if type_code in COMPLEX:
        shape, width = (*shape, 2), 2
    if content := tensor.content:
        if len(content) != math.prod(shape) * dtype.itemsize:
            raise MalformedDataError(
                f"a tensor's byte count does not match its shape {list(shape)}"
            )
        flat = np.frombuffer(content, dtype)
    else:
        # Without a dtype, NumPy converts large 64-bit integers to floats.
        explicit_values = np.array(getattr(tensor, field), dtype if dtype.itemsize == 8 else None)
        flat = _pad_values(explicit_values.astype(dtype), shape, width)
    if type_code == BFLOAT16:
        flat = (flat.astype(np.uint32) << 16).view(np.float32)
    return (flat.view(np.float16) if type_code == FLOAT16 else flat).reshape(shape)


@lru_cache(maxsize=1024)
def _decode_shape(message: bytes) -> tuple[int, ...]:
    shape = tuple(axis.length for axis in MESSAGES.Shape.FromString(message).axes)
    if len(shape) >= MAX_NDIM or min(shape, default=0) < 0:
        raise MalformedDataError(f"a tensor has the invalid shape {shape[:8]}")
    check_size("a tensor", math.prod(length or 1 for length in shape) * 4)
    return shape


def _pad_values(explicit_values: Array, shape: tuple[int, ...], width: int) -> Array:
    """Repeat the last value to fill `shape`. An empty list means zeros."""
    size = math.prod(shape)
    if not 0 <= size - len(explicit_values) <= MAX_REPEATS or len(explicit_values) % width:
        raise MalformedDataError(f"a tensor's value count does not match its shape {list(shape)}")
    if len(explicit_values) == size:
        return explicit_values
    last = (
        explicit_values[-width:] if len(explicit_values) else np.zeros(width, explicit_values.dtype)
    )
    return np.concatenate([explicit_values, np.tile(last, (size - len(explicit_values)) // width)])


def _decode_strings(tensor: Any, count: int) -> list[bytes]:
    if not (content := tensor.content):
        explicit_values = list(tensor.strings)[:count]
        last, repeat_count = b"".join(explicit_values[-1:]), count - len(explicit_values)
        if repeat_count * max(1, len(last)) > MAX_REPEATS:
            raise MalformedDataError(
                f"a tensor lists {len(explicit_values):,} of its {count:,} strings"
            )
        return explicit_values + [last] * repeat_count
    # The lengths come first, as varints, each of which ends in a byte below 128.
    ends = np.flatnonzero(np.frombuffer(content, np.uint8) < 128)[:count] + 1
    start = int(ends[-1]) if len(ends) else 0
    packed_bytes = MESSAGES.Raw(content=content[:start]).SerializeToString()
    lengths = parse_protobuf(MESSAGES.Varints, packed_bytes).values
    if len(lengths) != count or start + sum(lengths) != len(content):
        raise MalformedDataError("a tensor's strings do not match their lengths")
    return [content[a:b] for a, b in pairwise(accumulate(lengths, initial=start))]
