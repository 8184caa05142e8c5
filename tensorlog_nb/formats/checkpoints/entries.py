"""The tensors that a file lists, and the observation that they form."""

import math
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np

from ...arrays.adapters import to_numpy
from ...arrays.quantization import unpack_bits
from ...arrays.slabs import FLAT_SLAB_ELEMENTS, iter_flat_slabs
from ...arrays.spec import MAX_NDIM, Array, FeatureInfo, Schema, TensorSpec
from ...core.catalog import Field
from ...core.index import OnDemandBlock
from ...core.skipped import SkippedData
from ...errors import DamagedLogError, NotALogError, TensorLogError
from ...storage.content import Content
from ...storage.failures import (
    MalformedDataError,
    TruncatedDataError,
    check_size,
    get_root_cause,
    make_corrupt_file_error,
)
from ...text_formatting import format_count, format_list, truncate_text
from ..blocks import encode_strings
from ..protocols import ReadResult

MAX_TENSORS = 200_000
SKIPPED_ENTRIES_WARNING = "Some entries were skipped"

type StreamOpener = Callable[[], IO[bytes]]
"""Returns a new stream that is positioned at a tensor's first byte."""


class TensorEntry(NamedTuple):
    """A tensor with the dtype and shape that it has in its file."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    read: Callable[[], Iterator[Array]]
    """Yields its values, with the boundaries of `iter_flat_slabs`."""
    original_type: str = ""
    """Set if `read` converts the values."""

    @classmethod
    def from_array(cls, name: str, values: Any) -> TensorEntry:
        """Return an entry for any library's array, a number or text."""
        array, original_type = to_numpy(values)
        if array.dtype.kind in "SU":
            strings = np.char.encode(array, errors="replace") if array.dtype.kind == "U" else array
            text = encode_strings(strings.ravel().tolist())
            array, original_type = text.reshape(*array.shape, text.shape[-1]), "string"
        return cls(name, array.dtype, array.shape, partial(iter_flat_slabs, array), original_type)

    @classmethod
    def from_stream(
        cls,
        name: str,
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        opener: StreamOpener,
        strides: tuple[int, ...] | None = None,
    ) -> TensorEntry:
        """Return an entry that is read on demand. `strides` count elements; None is row-major."""
        if count_elements(name, shape) and strides:
            return cls(
                name, dtype, shape, partial(_read_strided_tensor, opener, dtype, shape, strides)
            )
        return cls(name, dtype, shape, partial(_read_contiguous, opener, dtype, math.prod(shape)))

    @classmethod
    def from_loader(
        cls,
        name: str,
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        load_array: Callable[[], Array],
        original_type: str = "",
    ) -> TensorEntry:
        """Return an entry that can only be decoded as a whole, by `load_array`."""
        count_elements(name, shape)
        return cls(name, dtype, shape, partial(_load_slabs, load_array, shape), original_type)

    @property
    def spec(self) -> TensorSpec | None:
        """Its spec as a feature, or None if a log cannot represent its dtype."""
        if (dtype := _get_feature_dtype(self.dtype)) is None:
            return None
        shape = (*self.shape, 2) if self.dtype.kind == "c" else self.shape
        return TensorSpec(self.name, 0, shape, dtype, self.original_type == "string")

    @property
    def info(self) -> FeatureInfo:
        is_unconverted = self.dtype.newbyteorder("=") == _get_feature_dtype(self.dtype)
        return FeatureInfo(self.original_type or ("" if is_unconverted else self.dtype.name))

    def load_array(self) -> Array:
        """Return all values, in the entry's own dtype and shape."""
        return _join_slabs(self.read(), self.shape, self.dtype)


class TensorBlock(OnDemandBlock):
    """One observation. Entries that a log cannot represent are not among its features."""

    def __init__(self, entries: Sequence[TensorEntry], observation_id: int = 0) -> None:
        specs = [entry.spec for entry in entries]
        self.entries = [entry for entry, spec in zip(entries, specs, strict=True) if spec]
        self.schema = Schema(tuple(filter(None, specs)))
        self.nbytes = sum(spec.nbytes for spec in self.schema.features)
        self._observation_id = observation_id

    def __len__(self) -> int:
        return 1

    def read(self, slots: Sequence[int], rows: slice | Array) -> list[Array]:
        return [self._read_tensor(slot)[np.newaxis][rows] for slot in slots]

    def iter_slabs(self, slot: int) -> Iterator[Array]:
        if slot == Field.ID:
            yield np.array([self._observation_id], np.int64)
            return
        entry, dtype = self.entries[slot], self.schema.features[slot].dtype
        try:
            for slab in entry.read():
                if slab.dtype.kind == "c":
                    stack: Any = np.ma.stack if np.ma.isMaskedArray(slab) else np.stack
                    yield from iter_flat_slabs(stack([slab.real, slab.imag], -1).astype(dtype))
                else:
                    # Widening a signalling NaN sets the invalid flag.
                    with np.errstate(invalid="ignore"):
                        converted_slab = slab.astype(dtype, copy=False)
                    yield converted_slab
        except TensorLogError:
            raise
        except get_parse_error_types() as error:
            reason = truncate_text(str(error).partition("\n")[0].rstrip("."), 200)
            message = f"The tensor {truncate_text(entry.name)!r} is corrupt: {reason}."
            raise DamagedLogError(message) from None

    def _read_tensor(self, slot: int) -> Array:
        if slot == Field.ID:
            return np.array(self._observation_id, np.int64)
        spec = self.schema.features[slot]
        return _join_slabs(self.iter_slabs(slot), spec.shape, spec.dtype)


def make_observation(
    entries: Sequence[TensorEntry], skip_reasons: Mapping[str, str] = {}
) -> ReadResult:
    """Return one observation. `skip_reasons` maps the name of each unread entry to the reason."""
    if len(entries) > MAX_TENSORS:
        raise NotALogError(f"{len(entries):,} tensors exceed the limit of {MAX_TENSORS:,}.")
    block = TensorBlock(entries)
    features = {e.name: info for e in block.entries if (info := e.info).original_type}
    result = ReadResult([block.schema], [block], [""], [0], features=features)
    reasons = {e.name: f"unsupported dtype {e.dtype.name}" for e in entries if not e.spec}
    if reasons := reasons | dict(skip_reasons):
        result.skipped = [SkippedData("tensor", name, reason) for name, reason in reasons.items()]
        causes = "; ".join(list(dict.fromkeys(reasons.values()))[:8])
        result.warnings[SKIPPED_ENTRIES_WARNING] = f"{format_list(list(reasons))}: {causes}."
    return result


def make_read_result(
    content: Content,
    entries: Sequence[TensorEntry],
    skip_reasons: Mapping[str, str] = {},
    failure: MalformedDataError | None = None,
) -> ReadResult:
    """Return the observation of one file, with `failure` or that of its stream as a problem."""
    result = make_observation(entries, skip_reasons)
    if failure := get_root_cause(failure, content.failure, content.compression):
        result.problems.append(failure.to_problem(content.name, content.size, None, 0))
    return result


def make_dequantized_entry(
    stored_entry: TensorEntry, scale: Any, zero_point: Any, axis: int | None, original_type: str
) -> TensorEntry:
    """Return an entry for `(stored - zero_point) * scale`, per tensor or per index of `axis`."""
    shape = (
        []
        if axis is None
        else [stored_entry.shape[axis], *[1] * len(stored_entry.shape[axis:][1:])]
    )
    scale, zero_point = (
        np.reshape(p, shape if np.size(p) != 1 else ()) for p in (scale, zero_point)
    )
    load_array = partial(_dequantize_entry, stored_entry, scale, zero_point.astype(np.float32))
    dtype = np.dtype(np.float32)
    return TensorEntry.from_loader(
        stored_entry.name, dtype, stored_entry.shape, load_array, original_type
    )


def make_truncation_error(missing_count: int, intact_count: int) -> TruncatedDataError | None:
    total = format_count(missing_count + intact_count, "tensor")
    message = f"the file is truncated, so {missing_count:,} of its {total} cannot be read"
    return TruncatedDataError(message) if missing_count else None


def get_parse_error_types() -> tuple[type[Exception], ...]:
    """Return the exceptions that parsing corrupt bytes can raise."""
    from zipfile import BadZipFile

    value_errors = ArithmeticError, AttributeError, LookupError, TypeError, ValueError
    stream_errors = BadZipFile, EOFError, MemoryError, OSError, RuntimeError, zlib.error
    return MalformedDataError, struct.error, *value_errors, *stream_errors


@contextmanager
def report_corruption(name: str, kind: str, content: Content | None = None) -> Iterator[None]:
    """Convert a parse error to a `DamagedLogError` that names the file and its `kind`."""
    try:
        yield
    except TensorLogError:
        raise
    except get_parse_error_types() as error:
        raise make_corrupt_file_error(name, kind, (content and content.failure) or error) from None


def count_elements(name: str, shape: Sequence[int]) -> int:
    """Return the element count of a shape from a file, or raise if the shape is invalid."""
    if len(shape) >= MAX_NDIM or not all(type(n) is int and 0 <= n < 2**48 for n in shape):
        raise MalformedDataError(f"{truncate_text(name)!r} has the invalid shape {shape[:8]}")
    if not (size := math.prod(shape)):
        check_size("an empty tensor", math.prod(length or 1 for length in shape))
    return size


def count_bytes(dtype: np.dtype[Any], count: int) -> int:
    """Return the stored size of `count` values. Types of under 8 bits are packed."""
    return -(-count * get_bit_width(dtype) // 8)


def get_bit_width(dtype: np.dtype[Any]) -> int:
    prefix = dtype.name.partition("_")[0].lstrip("uintfloa") if dtype.isbuiltin == 2 else ""
    return int(prefix) if prefix.isdigit() else 8 * dtype.itemsize


def compute_storage_span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return the number of storage elements from a tensor's first to its last."""
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


def read_values(stream: Any, dtype: np.dtype[Any], count: int) -> Array:
    data = np.empty(count_bytes(dtype, count), np.uint8)
    if stream.readinto(data) != len(data):
        raise TruncatedDataError("its values extend past the end of the file")
    bit_width = get_bit_width(dtype)
    return unpack_bits(data, bit_width, dtype)[:count] if bit_width < 8 else data.view(dtype)


def _get_feature_dtype(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    if dtype.isbuiltin == 2:
        return np.dtype(np.float32)
    codes = {"b": "u1", "c": f"f{dtype.itemsize // 2}", "m": "i8", "M": "i8"}
    native = np.dtype(codes.get(dtype.kind, dtype)).newbyteorder("=")
    return np.dtype(native.name) if native.kind in "iuf" and native.itemsize <= 8 else None


def _dequantize_entry(stored_entry: TensorEntry, scale: Array, zero_point: Array) -> Array:
    # Unlike dequantize_array, this accepts a zero or NaN scale, so that `check` can report it.
    with np.errstate(all="ignore"):
        return np.asarray(
            (stored_entry.load_array().astype(np.float32) - zero_point) * scale, np.float32
        )


def _join_slabs(slabs: Iterator[Array], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    values = np.empty(shape, dtype)
    for target, slab in zip(iter_flat_slabs(values), slabs, strict=True):
        target[:] = slab
    return values


def _load_slabs(load_array: Callable[[], Array], shape: tuple[int, ...]) -> Iterator[Array]:
    return iter_flat_slabs(load_array().reshape(shape))


def _read_contiguous(opener: StreamOpener, dtype: np.dtype[Any], size: int) -> Iterator[Array]:
    with opener() as stream:
        for start in range(0, size, FLAT_SLAB_ELEMENTS):
            yield read_values(stream, dtype, min(FLAT_SLAB_ELEMENTS, size - start))


def _read_strided_tensor(
    opener: StreamOpener, dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...]
) -> Iterator[Array]:
    with opener() as stream:
        values = read_values(stream, dtype, compute_storage_span(shape, strides))
    byte_strides = [stride * dtype.itemsize for stride in strides]
    return iter_flat_slabs(np.ndarray(shape, dtype, values.view(np.uint8), strides=byte_strides))
