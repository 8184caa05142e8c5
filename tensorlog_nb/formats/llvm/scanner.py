"""Scans any sequence of events: vectorized while candidates are valid, and otherwise singly."""

import io
from typing import NamedTuple

import numpy as np

from ...arrays.spec import Array
from ...storage.failures import MalformedDataError
from .candidates import EventArrays, find_candidates
from .syntax import EventKind, LogHeader, make_unmatched_outcome_error, read_event, skip_payload

# For larger records, or fewer of them, parsing each line is faster.
BULK_RECORD_BYTES = 64 << 10
BULK_RECORDS = 16


class ScanResult(NamedTuple):
    """The events in a buffer, up to the offset `end`."""

    end: int
    ids: Array
    payloads: Array
    score_gaps: Array | None
    """The distance from each observation's payload to its score, or 0 without a score."""
    context_names: list[str]
    context_starts: list[int]
    context_offsets: Array
    is_exhausted: bool
    """Whether the buffer ended at an event boundary."""
    next_header: LogHeader | None = None
    failure: MalformedDataError | None = None


def is_vectorizable(header: LogHeader, size: int) -> bool:
    return header.record_bytes <= BULK_RECORD_BYTES and size >= BULK_RECORDS * header.record_bytes


def scan_events(data: bytes, header: LogHeader | None, stop: int) -> ScanResult:
    """Scan up to the first event at or after `stop` that is not an outcome."""
    return _EventScanner(data, header, stop).scan()


class _EventScanner:
    def __init__(self, data: bytes, header: LogHeader | None, stop: int) -> None:
        self._failure: MalformedDataError | None = None
        self._is_exhausted = False
        self._data, self._header, self._stop = data, header, stop
        self._file = io.BytesIO(data)
        self._end = 0
        self._next_header: LogHeader | None = None
        self._names: list[str] = []
        self._single_events: list[tuple[int, int, int, int]] = []

    def scan(self) -> ScanResult:
        events = self._truncate_at_unmatched_outcome(self._collect_events())
        observations = np.flatnonzero(events.kinds == EventKind.OBSERVATION)
        contexts = np.flatnonzero(events.kinds == EventKind.CONTEXT)
        return ScanResult(
            self._end,
            events.values[observations],
            events.payloads[observations],
            _compute_score_gaps(events, observations)
            if self._header and self._header.score
            else None,
            [self._names[index] for index in events.values[contexts].tolist()],
            observations.searchsorted(contexts).tolist(),
            events.starts[contexts],
            self._is_exhausted,
            self._next_header,
            self._failure,
        )

    def _collect_events(self) -> EventArrays:
        header = self._header
        if header is None or not is_vectorizable(header, self._stop):
            while self._read_single_event():
                pass
            return self._merge_single_events(None)
        candidates, is_valid = find_candidates(self._data, self._stop, header, self._names)
        # The last candidate's end is unknown, and it is the one that may cross `stop`.
        is_valid[-1:] = False
        invalid_indices = np.flatnonzero(~is_valid)
        is_accepted = np.zeros(len(is_valid), bool)
        while True:
            first = candidates.starts.searchsorted(self._end)
            if first < len(is_valid) and is_valid[first] and candidates.starts[first] == self._end:
                last = invalid_indices[invalid_indices.searchsorted(first)]
                is_accepted[first:last] = True
                self._end = int(candidates.starts[last])
            if not self._read_single_event():
                break
        accepted_count = int(np.count_nonzero(is_accepted))
        selection = slice(accepted_count) if is_accepted[:accepted_count].all() else is_accepted
        return self._merge_single_events(EventArrays(*(column[selection] for column in candidates)))

    def _read_single_event(self) -> bool:
        """Parse the event at the current offset, and return whether to continue."""
        self._file.seek(self._end)
        try:
            event = read_event(self._file, self._header)
            if event is None:
                self._is_exhausted, self._end = True, len(self._data)
                return False
            if self._end >= self._stop and event.kind is not EventKind.OUTCOME:
                return False
            if event.kind is EventKind.HEADER:
                self._next_header, self._end = event.value, self._file.tell()
                return False
            payload, value = self._file.tell(), event.value
            if event.kind is EventKind.CONTEXT:
                value = len(self._names)
                self._names.append(event.value)
            elif self._header:
                skip_payload(self._file, event, self._header)
        except MalformedDataError as failure:
            self._failure = failure.copy_without_traceback()
            return False
        self._single_events.append((self._end, event.kind, payload, value))
        self._end = self._file.tell()
        return True

    def _merge_single_events(self, vectorized_events: EventArrays | None) -> EventArrays:
        single_events = EventArrays(*np.array(self._single_events, np.int64).reshape(-1, 4).T)
        if vectorized_events is None or not len(vectorized_events.starts):
            return single_events
        single_events = single_events._replace(kinds=single_events.kinds.astype(np.int8))
        events = EventArrays(
            *map(np.concatenate, zip(vectorized_events, single_events, strict=True))
        )
        if (single_events.starts[:1] < vectorized_events.starts[-1]).any():
            order = np.argsort(events.starts, kind="stable")
            return EventArrays(*(column[order] for column in events))
        return events

    def _truncate_at_unmatched_outcome(self, events: EventArrays) -> EventArrays:
        """Drop the events from the first outcome that lacks its observation.

        An outcome may also follow a context line, where LLVM repeats the previous outcome.
        """
        if not (self._header and self._header.score):
            return events
        is_unmatched = events.kinds == EventKind.OUTCOME
        previous_kinds = events.kinds[:-1]
        is_matched = (previous_kinds == EventKind.OBSERVATION) & (
            events.values[:-1] == events.values[1:]
        )
        is_unmatched[1:] &= ~(is_matched | (previous_kinds == EventKind.CONTEXT))
        if not is_unmatched.any():
            return events
        first = int(is_unmatched.argmax())
        self._failure, self._next_header = (
            make_unmatched_outcome_error(int(events.values[first])),
            None,
        )
        self._end = int(events.starts[first])
        return EventArrays(*(column[:first] for column in events))


def _compute_score_gaps(events: EventArrays, observations: Array) -> Array:
    next_indices = np.minimum(observations + 1, len(events.kinds) - 1)
    gaps = events.payloads[next_indices] - events.payloads[observations]
    return np.asarray(gaps * (events.kinds[next_indices] == EventKind.OUTCOME))
