"""Indexes a log into blocks, one segment at a time, up to the first error."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from ...runtime.progress import ProgressBar
from ...runtime.threads import map_in_order
from ...storage.content import Content, FileContent
from ...storage.failures import MalformedDataError, get_root_cause
from ...storage.file_status import is_locked
from ...storage.readahead import ReadaheadBuffer
from ..protocols import ReadResult
from .scanner import is_vectorizable
from .segment import HEADER_PREFIX, LogSegment, scan_segment, scan_speculative_segment
from .syntax import LogHeader, resolve_header

FIRST_SEGMENT_BYTES = 256 << 10
SEGMENT_BYTES = 4 << 20


def read_segments(content: Content, indexed_segments: Sequence[LogSegment] = ()) -> ReadResult:
    """Index `content`. `indexed_segments` come from an earlier read of the same file."""
    result, row_count = ReadResult(), 0
    context: str | None = None
    with ProgressBar("Indexing", content.total, unit="B") as progress:
        for segment in _iter_segments(content, indexed_segments):
            progress.update(segment.end)
            result.spans.append(segment)
            if segment.block and context is None and segment.context_starts[:1] != [0]:
                # Observations that precede every context line.
                segment.context_names.insert(0, "")
                segment.context_starts.insert(0, 0)
            result.context_names += segment.context_names
            result.context_starts += [row_count + start for start in segment.context_starts]
            context = segment.context_names[-1] if segment.context_names else context
            if segment.block:
                result.blocks.append(segment.block)
                row_count += len(segment.block)
            if segment.next_header:
                _add_header(result, segment.next_header)
                context = context if segment.next_header.is_continuation else None
    if failure := get_root_cause(segment.failure, content.failure, content.compression):
        problem = failure.to_problem(content.name, segment.end, context, row_count)
        if not result.schemas and not (problem.truncated or content.failure):
            raise problem.to_error()
        if not (problem.truncated and _is_being_written(content, result)):
            result.problems.append(problem)
    return result


def _is_being_written(content: Content, result: ReadResult) -> bool:
    """Return whether a writer has locked the file, or has extended it since it was opened."""
    if not isinstance(content, FileContent) or content.compression:
        return False
    with suppress(OSError):
        path = Path(content.path)
        return is_locked(path) or (bool(result.stored) and path.stat().st_size > content.size)
    return False


def _add_header(result: ReadResult, header: LogHeader) -> None:
    result.schemas.append(header)
    last_context = next(reversed(result.stored), None)
    document: Any = None if last_context is None else result.stored[last_context]
    if not header.is_continuation:
        if header.stored is not None or document is not None:
            result.stored[len(result.context_names)] = header.stored
    elif last_context is not None and header.stored.get("features"):
        with suppress(TypeError, AttributeError):
            features = document.get("features", {}) | header.stored["features"]
            result.stored[last_context] = document | {"features": features}


def _iter_segments(
    content: Content, indexed_segments: Sequence[LogSegment]
) -> Iterator[LogSegment]:
    initial_segments = indexed_segments or [scan_segment(content, None, 0, 1)]
    headers_by_id: dict[int, LogHeader] = {}
    yield from (
        _resolve_next_header(earlier_segment, headers_by_id) for earlier_segment in initial_segments
    )
    segment = initial_segments[-1]
    header = next(
        (
            earlier_segment.next_header
            for earlier_segment in reversed(initial_segments)
            if earlier_segment.next_header
        ),
        None,
    )
    buffer = ReadaheadBuffer(content)
    while header:
        for segment in _iter_header_segments(content, buffer, header, segment.end):  # noqa: B020
            yield _resolve_next_header(segment, headers_by_id)
        header = segment.next_header


def _resolve_next_header(segment: LogSegment, headers_by_id: dict[int, LogHeader]) -> LogSegment:
    try:
        if segment.next_header:
            segment.next_header = resolve_header(segment.next_header, headers_by_id)
    except MalformedDataError as failure:
        segment.next_header, segment.failure = None, failure
    return segment


def _iter_header_segments(
    content: Content, buffer: ReadaheadBuffer, header: LogHeader, position: int
) -> Iterator[LogSegment]:
    """Yield the segments up to the next header, growing to `SEGMENT_BYTES`."""
    size = _estimate_segment_size(buffer, position)
    while True:
        segment_starts = range(
            position, content.total or content.size - SEGMENT_BYTES, SEGMENT_BYTES
        )
        is_parallel = size == SEGMENT_BYTES and is_vectorizable(header, size)
        if is_parallel and len(segment_starts) > 1:
            segments = _scan_speculatively(content, header, segment_starts)
        else:
            segments = iter([scan_segment(content, header, position, position + size, buffer.read)])
        for segment in segments:
            yield segment
            if segment.is_last_for_header:
                return
            position = segment.end
        size = min(4 * size, SEGMENT_BYTES)


def _estimate_segment_size(buffer: ReadaheadBuffer, position: int) -> int:
    """Return the distance to the next apparent header, at most `FIRST_SEGMENT_BYTES`."""
    # If shapes vary, each observation has a header, so the probe starts small.
    for divisor in 32, 8, 1:
        data = buffer.read(position, FIRST_SEGMENT_BYTES // divisor)
        if (offset := data.find(HEADER_PREFIX)) >= 0:
            return offset + 1
    return FIRST_SEGMENT_BYTES


def _scan_speculatively(content: Content, header: LogHeader, starts: range) -> Iterator[LogSegment]:
    """Scan in parallel, and accept a segment only if it starts where the last one ends."""

    def scan_from(start: int) -> LogSegment | None:
        return scan_speculative_segment(content, header, start, start + starts.step)

    position = starts.start
    with closing(map_in_order(scan_from, starts)) as candidates:
        for start, segment in zip(starts, candidates, strict=True):
            if position >= start + starts.step:
                continue
            if segment is None or segment.start != position:
                segment = scan_segment(content, header, position, start + starts.step)
            yield segment
            position = segment.end
