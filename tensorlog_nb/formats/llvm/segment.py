"""A segment is a byte range that starts at an event. Segments can be scanned in parallel."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from ...arrays.spec import Array
from ...storage.bundle import Bundle
from ...storage.content import Content, Rereadable
from ...storage.failures import MalformedDataError, TruncatedDataError
from ..protocols import ByteSpan
from .block import RecordBlock
from .prediction import predict_events
from .scanner import ScanResult, is_vectorizable, scan_events
from .syntax import LogHeader, parse_event

LINE_MARGIN_BYTES = 4096
HEADER_PREFIX = b'{"features"'

_SEGMENT_START_PATTERN = re.compile(rb'\n\{"(?:observation|context)"')


@dataclass
class LogSegment:
    content: Rereadable
    start: int
    end: int
    digest: int
    block: RecordBlock | None = None
    context_names: list[str] = field(default_factory=list)
    context_starts: list[int] = field(default_factory=list)
    next_header: LogHeader | None = None
    failure: MalformedDataError | None = None
    """The error at `end`."""
    is_end_of_file: bool = False

    @property
    def is_last_for_header(self) -> bool:
        return bool(self.next_header or self.failure or self.is_end_of_file)

    def read(self) -> bytes:
        return self.content.reread(self.start, self.end - self.start, self.digest)


def scan_segment(
    content: Content,
    header: LogHeader | None,
    start: int,
    stop: int,
    read: Callable[[int, int], bytes] | None = None,
) -> LogSegment:
    """Scan from `start` to the first event at or after `stop` that is not an outcome.

    `read` replaces `content.read` during the scan.
    """
    margin = _get_margin_bytes(header)
    while True:
        read_size = stop - start + margin
        data = (read or content.read)(start, read_size)
        scan = _scan_events(data, header, stop - start)
        needs_more_data = isinstance(scan.failure, TruncatedDataError) or scan.is_exhausted
        if not needs_more_data or len(data) < read_size:
            return _make_segment(
                ByteSpan.from_data(content, start, data, scan.end), header, scan, data
            )
        margin = 2 * read_size


def scan_bundle(bundle: Bundle, header: LogHeader) -> tuple[LogSegment, Array]:
    """Return the segment of all events in `bundle`, and the offsets of its context lines."""
    scan = _scan_events(data := bundle.read(0, bundle.size), header, bundle.size)
    return _make_segment(ByteSpan(bundle, 0, scan.end, 0), header, scan, data), scan.context_offsets


def scan_speculative_segment(
    content: Content, header: LogHeader, start: int, stop: int
) -> LogSegment | None:
    """Scan from the first apparent event after `start`, which may be tensor data."""
    match = _SEGMENT_START_PATTERN.search(content.read(start - 1, _get_margin_bytes(header)))
    if match is None or start + match.start() >= stop:
        return None
    return scan_segment(content, header, start + match.start(), stop)


def _get_margin_bytes(header: LogHeader | None) -> int:
    return LINE_MARGIN_BYTES + (header.record_bytes + header.score_bytes if header else 0)


def _scan_events(data: bytes, header: LogHeader | None, stop: int) -> ScanResult:
    scan = None
    if header and is_vectorizable(header, stop):
        if data.startswith(HEADER_PREFIX, stop - 1):
            scan = _predict_through_header(data, header, stop - 1)
        else:
            next_event = _SEGMENT_START_PATTERN.search(data, stop - 1)
            scan = predict_events(data, header, next_event.start() + 1 if next_event else len(data))
    return scan or scan_events(data, header, stop)


def _predict_through_header(data: bytes, header: LogHeader, offset: int) -> ScanResult | None:
    """Predict the events before `offset`, and parse the header line that starts there."""
    if (end := data.find(b"\n", offset) + 1) and (scan := predict_events(data, header, offset)):
        with suppress(MalformedDataError):
            return scan._replace(end=end, next_header=parse_event(data[offset:end], header).value)
    return None


def _make_segment(
    span: ByteSpan, header: LogHeader | None, scan: ScanResult, data: bytes
) -> LogSegment:
    return LogSegment(
        *span,
        RecordBlock(span, header, scan, data) if header and len(scan.ids) else None,
        scan.context_names,
        scan.context_starts,
        scan.next_header,
        scan.failure,
        scan.is_exhausted,
    )
