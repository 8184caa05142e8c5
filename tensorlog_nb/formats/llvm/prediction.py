"""Computes event offsets without a search, for logs that are numbered as compilers do.

A compiler numbers each context's observations from 0, so a context's last id determines its start,
which is the end of the previous context. Every line is then verified at its predicted offset. If
any verification fails, there is no prediction.
"""

import re
import sys
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from ...arrays.column_buffers import make_unaligned_view
from ...arrays.spec import Array
from .scanner import ScanResult
from .syntax import LogHeader

# The last 8 bytes of a line cover an id of this length and everything after the colon.
MAX_DIGITS = 5
# Covers such a line and the newline before it.
WINDOW_BYTES = 24
MAX_CACHED_SIZES = 4096

_FIRST_LINE_PATTERN = re.compile(rb'\{"(?:observation|context)":( ?)(\d{0,%d})' % MAX_DIGITS)
_SPECIAL_BYTES = bytes(range(32)) + b'"\\'
_LAST_ID_PATTERN = re.compile(rb".*[: ](\d+)\}\n")


class _EventLineTable:
    """The observation or outcome line of each id with up to `digits` digits."""

    def __init__(self, event: bytes, space: bytes, digits: int) -> None:
        self._prefix = b'\n{"%b":%b' % (event, space)
        ids = np.arange(10**digits)
        self.lengths = np.full(len(ids), len(self._prefix + b"}"))
        lines = np.zeros((len(ids), WINDOW_BYTES), np.uint8)
        for width in range(1, digits + 1):
            rows = slice(10 ** (width - 1) if width > 1 else 0, 10**width)
            self.lengths[rows] += width
            line = self._prefix + bytes(width) + b"}\n"
            lines[rows, : len(line)] = list(line)
            for position in range(width):
                lines[rows, len(line) - 3 - position] = ord("0") + ids[rows] // 10**position % 10
        masks = np.where(lines, np.uint8(0xFF), np.uint8(0))
        self._words, self._masks = (table.view("<u8").T.copy() for table in (lines, masks))

    def find_payloads(self, data: bytes, starts: Array, ids: Array) -> Array | None:
        """Return the end of each id's line, or None unless each is at its start offset."""
        payloads: Array = starts + self.lengths.take(ids)
        if len(starts) and starts[0] == 0:
            if not data.startswith(b"%b%d}\n" % (self._prefix[1:], ids[0])):
                return None
            starts, ids = starts[1:], ids[1:]
        if len(starts) and starts[-1] + WINDOW_BYTES > len(data):
            data += bytes(WINDOW_BYTES)
        windows = make_unaligned_view(data, f"V{WINDOW_BYTES}")[starts - 1]
        for index, words in enumerate(windows.view("<u8").reshape(-1, WINDOW_BYTES // 8).T):
            if 8 * (index + 1) <= len(self._prefix):
                matches = words == self._words[index, 0]
            else:
                matches = words & self._masks[index].take(ids) == self._words[index].take(ids)
            if not matches.all():
                return None
        return payloads


_get_line_table = cache(_EventLineTable)


class _ContextSizes(dict[bytes, int]):
    """The size of a context's events, keyed by the last 8 bytes of its last event line."""

    def __init__(self, offsets: Array) -> None:
        self._offsets = offsets

    def __missing__(self, line_end: bytes) -> int:
        if not (match := _LAST_ID_PATTERN.fullmatch(line_end)):
            return 0
        # An id beyond the table gets a size that no context has.
        length = int(match[1]) + 1
        size = int(self._offsets[length]) if length < len(self._offsets) else sys.maxsize
        if len(self) < MAX_CACHED_SIZES:
            self[line_end] = size
        return size


class _EventSpacing(NamedTuple):
    observations: _EventLineTable
    outcomes: _EventLineTable | None
    offsets: Array
    """The offset of each id within a context, followed by the end offset."""
    tail_bytes: int
    """The number of bytes after a context's last event line."""
    context_sizes: _ContextSizes


@lru_cache(maxsize=8)
def _compute_spacing(
    record_bytes: int, score_bytes: int | None, space: bytes, digits: int
) -> _EventSpacing:
    """Return the offsets, assuming that with a score each observation has an outcome."""
    observations, outcomes = _get_line_table(b"observation", space, digits), None
    tail = record_bytes + 1
    sizes = observations.lengths + tail
    if score_bytes is not None:
        outcomes, tail = _get_line_table(b"outcome", space, digits), score_bytes + 1
        sizes += outcomes.lengths + tail
    offsets = np.append(0, sizes.cumsum())
    return _EventSpacing(observations, outcomes, offsets, tail, _ContextSizes(offsets))


def predict_events(data: bytes, header: LogHeader, end: int) -> ScanResult | None:
    """Return what `scan_events` would find before `end`, or None."""
    if not (first_line := _FIRST_LINE_PATTERN.match(data)) or not data.endswith(b"\n", 0, end):
        return None
    first_id = int(first_line[2] or 0)
    highest_id = first_id + end // (header.record_bytes + len(b'{"observation":0}\n\n'))
    spacing = _compute_spacing(
        header.record_bytes,
        header.score_bytes if header.score else None,
        first_line[1],
        min(len(str(highest_id)), MAX_DIGITS),
    )
    if not (contexts := _find_contexts(data, end, spacing, first_id)):
        return None
    first_rows = contexts.lengths.cumsum() - contexts.lengths
    ids = np.arange(contexts.lengths.sum()) - first_rows.repeat(contexts.lengths)
    ids[: contexts.lengths[0]] += first_id
    starts = contexts.origins.repeat(contexts.lengths) + spacing.offsets.take(ids)
    payloads, gaps = spacing.observations.find_payloads(data, starts, ids), None
    if payloads is None:
        return None
    if spacing.outcomes:
        scores = spacing.outcomes.find_payloads(data, payloads + (header.record_bytes + 1), ids)
        if scores is None:
            return None
        gaps = scores - payloads
    names, offsets = contexts.names, contexts.offsets
    return ScanResult(
        end, ids, payloads, gaps, names, first_rows[1:].tolist(), offsets, end == len(data)
    )


class _ContextBounds(NamedTuple):
    """The last two have an extra first entry, for observations before any context line."""

    names: list[str]
    offsets: Array
    """The offset of each context line."""
    origins: Array
    """The offset at which id 0 starts, or would start."""
    lengths: Array


def _find_contexts(
    data: bytes, end: int, spacing: _EventSpacing, first_id: int
) -> _ContextBounds | None:
    """Follow the contexts backward, from `end` to the start of `data`."""
    sizes, tail, margin = spacing.context_sizes, spacing.tail_bytes, spacing.tail_bytes + 8
    lines, bounds = list[bytes](), [end]
    # A log can have a context in every few hundred bytes, so this loop does the minimum.
    while (origin := end - sizes[data[end - margin : end - tail]] if end > margin else end) > 0:
        end = data.rfind(b"\n", 0, origin - 1) + 1
        lines.append(data[end:origin])
        bounds += origin, end
    if origin != -spacing.offsets[first_id] or (names := _parse_context_lines(lines[::-1])) is None:
        return None
    ends, origins = np.array([*bounds, origin], np.int64).reshape(-1, 2)[::-1].T
    lengths = spacing.offsets.searchsorted(ends - origins)
    lengths[0] -= first_id
    return _ContextBounds(names, ends[:-1], origins, lengths)


def _parse_context_lines(lines: list[bytes]) -> list[str] | None:
    """Return the names, or None unless all are context lines of one spacing, without escapes."""
    if not lines:
        return []
    text, suffix = b"".join(lines), '"}\n'
    prefix = '{"context": "' if text.startswith(b'{"context": ') else '{"context":"'
    padded_text = suffix + text.decode(errors="replace") + prefix
    if len(fragments := padded_text.split(suffix + prefix)) != len(lines) + 2:
        return None
    first_fragment, *names, last_fragment = fragments
    # Each line has four quotes and a newline, so no name can contain a special character.
    special_count = len(text) - len(text.translate(None, _SPECIAL_BYTES))
    if first_fragment or last_fragment or special_count != 5 * len(lines):
        return None
    # Inline functions have the same name in many modules.
    return list(map(sys.intern, names))
