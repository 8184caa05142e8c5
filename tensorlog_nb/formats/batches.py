"""Indexing, in batches of a few megabytes, for formats whose records must be decoded to count."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..arrays.column_buffers import Arena
from ..arrays.spec import Array
from ..runtime.progress import ProgressBar
from ..storage.content import Content
from ..storage.failures import MalformedDataError, TruncatedDataError, get_root_cause
from .blocks import ArrayBlock
from .protocols import ByteSpan, ReadResult

BATCH_BYTES = 4 << 20


class DecodedBatch(NamedTuple):
    """The complete records at the start of a buffer."""

    block: ArrayBlock
    end_offset: int
    failure: MalformedDataError | None
    """The error at `end_offset`. After a `TruncatedDataError`, the next batch starts there."""
    context_starts: Sequence[int] = ()
    context_names: Sequence[str] = ()
    stored: Mapping[int, Any] = {}
    """Stored metadata, by index into `context_starts`."""


type BatchDecoder = Callable[[bytes, int], DecodedBatch]
"""Takes a buffer, and the row index of its first observation."""


class _LazyBatchBlock:
    """A block that is decoded again for each read, unless it fits in the cache budget."""

    def __init__(self, block: ArrayBlock, decode: Callable[[], ArrayBlock], *, cache: bool) -> None:
        self.schema, self._row_count = block.schema, len(block)
        row_bytes = sum(spec.nbytes for spec in block.schema.features)
        self.nbytes = max(block.nbytes, len(block) * row_bytes)
        self._decode, self._cached_block = decode, block if cache else None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_cached_block": None}

    def __len__(self) -> int:
        return self._row_count

    def read(self, slots: Sequence[int], rows: slice | Array) -> list[Array]:
        return (self._cached_block or self._decode()).read(slots, rows)


def read_batches(content: Content, decode: BatchDecoder) -> ReadResult:
    result, offset, row_count, read_size = ReadResult(), 0, 0, BATCH_BYTES
    arena = Arena(content.total or 0)
    with ProgressBar("Indexing", content.total, unit="B") as progress:
        while True:
            data = content.read(offset, read_size)
            batch = _decode_batch(decode, data, row_count)
            span = ByteSpan.from_data(content, offset, data, batch.end_offset)
            result.spans.append(span)
            if len(block := batch.block):
                if is_cached := content.budget.try_reserve(block.nbytes):
                    block.move_to(arena)
                decode_again = partial(_decode_span, decode, span, row_count)
                result.blocks.append(_LazyBatchBlock(block, decode_again, cache=is_cached))
                result.schemas.append(block.schema)
            for index, stored_metadata in batch.stored.items():
                result.stored[len(result.context_starts) + index] = stored_metadata
            result.context_starts += [row_count + start for start in batch.context_starts]
            result.context_names += batch.context_names or [""] * len(batch.context_starts)
            offset, row_count = span.end, row_count + len(block)
            progress.update(offset)
            if len(data) < read_size or not isinstance(batch.failure, TruncatedDataError | None):
                break
            read_size = BATCH_BYTES if batch.end_offset else 4 * read_size
    if row_count and not result.context_starts:
        result.context_names, result.context_starts = [""], [0]
    if failure := get_root_cause(batch.failure, content.failure, content.compression):
        result.problems.append(failure.to_problem(content.name, offset, None, row_count))
    return result


def _decode_span(decode: BatchDecoder, span: ByteSpan, first_row: int) -> ArrayBlock:
    return decode(span.read(), first_row).block


def _decode_batch(decode: BatchDecoder, data: bytes, first_row: int) -> DecodedBatch:
    try:
        return decode(data, first_row)
    except MalformedDataError as failure:
        # The batch as a whole exceeds a limit.
        return decode(b"", first_row)._replace(failure=failure)
