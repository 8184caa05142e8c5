"""Bytes mode, in which a message is a header line, its tensors and a newline."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable
from functools import lru_cache
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from ...arrays.column_buffers import make_unaligned_view
from ...arrays.spec import Array, TensorSpec
from ...storage.failures import MalformedDataError
from ...storage.framing import iter_message_bounds
from ..batches import DecodedBatch
from ..blocks import ArrayBlock, DecodedColumn, check_columns
from ..llvm.syntax import LogHeader, parse_header

SHORT_TENSOR_SIZE = 32

_VECTOR_SHAPE_PATTERN = re.compile(rb'"shape":\[(0|[1-9]\d{0,8})\]')


class MessageLayout(NamedTuple):
    """A message's header. Headers that differ only in vector lengths share a template."""

    template: LogHeader
    sizes: tuple[int, ...]
    nbytes: int


def has_header_prefix(head: bytes) -> bool:
    return bool(re.match(rb'\{\s*"features":\s*\[\s*(\{|\]\s*\}\n|$)', head))


def decode_messages(data: bytes, first_row: int) -> DecodedBatch:
    layouts: dict[bytes, MessageLayout] = {}
    message_layouts: list[MessageLayout] = []
    payloads: list[int] = []
    end_offset, failure, line, layout = 0, None, b"\n" * 2, None
    try:
        for start, end in iter_message_bounds(data):
            if not (layout and data.startswith(line, start)):
                line = data[start : data.find(b"\n", start, end) + 1]
                layout = layouts.get(line) or layouts.setdefault(line, _parse_layout(line))
            payload = start + len(line)
            if payload + layout.nbytes + 1 != end or data[end - 1] != 10:
                raise MalformedDataError(
                    "a message does not end after the tensors that its header lists"
                )
            message_layouts.append(layout)
            payloads.append(payload)
            end_offset = end
    except MalformedDataError as error:
        failure = error.copy_without_traceback()
    block = ArrayBlock(
        _decode_columns(data, message_layouts, payloads),
        first_row + np.arange(len(message_layouts)),
    )
    return DecodedBatch(block, end_offset, failure)


def _parse_layout(line: bytes) -> MessageLayout:
    """Return the layout, without parsing JSON if its template is cached."""
    header_parts = _VECTOR_SHAPE_PATTERN.split(line)
    template, itemsizes = _parse_template(b'"shape":[1]'.join(header_parts[::2]))
    if len(header_parts) // 2 == len(itemsizes) and len(header_parts) > 1:
        sizes = tuple(map(int, header_parts[1::2]))
        return MessageLayout(template, sizes, sum(map(mul, sizes, itemsizes, strict=False)))
    header = parse_header(line)
    return MessageLayout(header, tuple(spec.size for spec in header.features), header.record_bytes)


@lru_cache(maxsize=256)
def _parse_template(line: bytes) -> tuple[LogHeader, list[int]]:
    header = parse_header(line)
    return header, [spec.dtype.itemsize for spec in header.features]


class _ColumnSegment(NamedTuple):
    spec: TensorSpec
    rows: Array
    starts: Array
    sizes: Array


def _decode_columns(
    data: bytes, layouts: list[MessageLayout], payloads: list[int]
) -> list[DecodedColumn]:
    distinct_layouts = {id(layout): layout for layout in layouts}
    layout_indices = {key: index for index, key in enumerate(distinct_layouts)}
    layout_by_row = np.array([layout_indices[id(layout)] for layout in layouts], np.int64)
    by_template: defaultdict[int, dict[int, MessageLayout]] = defaultdict(dict)
    for layout_index, layout in enumerate(distinct_layouts.values()):
        by_template[id(layout.template)][layout_index] = layout
    templates = {key: index for index, key in enumerate(by_template)}
    template_indices = np.array(
        [templates[id(layout.template)] for layout in distinct_layouts.values()], np.int64
    )
    template_indices = template_indices[layout_by_row]
    rows_by_template = np.split(
        np.argsort(template_indices, kind="stable"), np.bincount(template_indices).cumsum()[:-1]
    )
    segments_by_key: defaultdict[Hashable, list[_ColumnSegment]] = defaultdict(list)
    for members, rows in zip(by_template.values(), rows_by_template, strict=False):
        template = next(iter(members.values())).template
        all_sizes = np.array([layout.sizes for layout in members.values()], np.int64)
        indices = np.searchsorted(list(members), layout_by_row[rows])
        starts, name_counts = np.array([payloads[row] for row in rows.tolist()]), Counter[str]()
        for spec, sizes in zip(template.features, all_sizes.T, strict=True):
            name_counts[spec.name] += 1
            segments_by_key[spec.name, name_counts[spec.name], spec.dtype].append(
                _ColumnSegment(spec, rows, starts, sizes[indices])
            )
            starts = starts + sizes[indices] * spec.dtype.itemsize
    check_columns([_measure_gaps(column, len(layouts)) for column in segments_by_key.values()])
    return [_decode_column(data, column, len(layouts)) for column in segments_by_key.values()]


def _measure_gaps(segments: list[_ColumnSegment], row_count: int) -> tuple[int, int]:
    missing_count = row_count - sum(len(segment.rows) for segment in segments)
    return missing_count, min(int(segment.sizes.min()) for segment in segments) * segments[
        0
    ].spec.dtype.itemsize


def _decode_column(data: bytes, segments: list[_ColumnSegment], row_count: int) -> DecodedColumn:
    spec = segments[0].spec
    rows, starts, sizes = map(
        np.concatenate, zip(*(segment[1:] for segment in segments), strict=True)
    )
    if (
        (sizes == sizes[0]).all()
        and len({segment.spec.shape for segment in segments}) == 1
        and sizes[0]
    ):
        order = np.argsort(rows)
        records = make_unaligned_view(data, f"V{sizes[0] * spec.dtype.itemsize}")[starts[order]]
        shape = (int(sizes[0]),) if len(spec.shape) == 1 else spec.shape
        return DecodedColumn.from_flat_values(
            spec, records.view(spec.dtype), [shape], rows[order], row_count
        )
    shapes: list[tuple[int, ...]] = []
    for segment in segments:
        is_vector = len(segment.spec.shape) == 1
        shapes += (
            zip(segment.sizes.tolist()) if is_vector else [segment.spec.shape] * len(segment.sizes)
        )
    return DecodedColumn.from_flat_values(
        spec, _gather_values(data, starts, sizes, spec.dtype), shapes, rows, row_count
    )


def _gather_values(data: bytes, starts: Array, sizes: Array, dtype: np.dtype[Any]) -> Array:
    """Concatenate the tensors. For short ones, indexing elements is faster than slicing."""
    if sizes.mean() < SHORT_TENSOR_SIZE:
        base_offsets = starts - (sizes.cumsum() - sizes) * dtype.itemsize
        indices = base_offsets.repeat(sizes) + np.arange(sizes.sum()) * dtype.itemsize
        return np.asarray(make_unaligned_view(data, dtype.str)[indices])
    spans = zip(starts.tolist(), (starts + sizes * dtype.itemsize).tolist(), strict=True)
    return np.frombuffer(b"".join([data[start:end] for start, end in spans]), dtype)
