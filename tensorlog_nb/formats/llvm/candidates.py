"""A vectorized search for events, in the two JSON spacings that real writers use.

A candidate is any offset at which an event appears to start, even inside a tensor. It is valid if
it is well formed and ends exactly where the next candidate starts. From a true event onward, each
valid candidate is therefore what `syntax` would parse. `syntax` parses all other events.
"""

import sys
from typing import NamedTuple

import numpy as np

from ...arrays.column_buffers import make_unaligned_view
from ...arrays.spec import Array
from .syntax import PLAIN_CONTEXT_PATTERN, EventKind, LogHeader

_OBSERVATION_END = np.uint64(int.from_bytes(b'\0ation":', "little"))
_OUTCOME_END = np.uint64(int.from_bytes(b'\0\0\0\0\0e":', "little"))
_ONES = 0x0101010101010101
# The widest read from a candidate's start.
_PREFIX_BYTES = 24
_CACHED_BYTES = 1 << 20


class EventArrays(NamedTuple):
    starts: Array
    kinds: Array
    payloads: Array
    values: Array
    """An id, or for a context, an index into a list of names."""


def find_candidates(
    data: bytes, limit: int, header: LogHeader, names: list[str]
) -> tuple[EventArrays, Array]:
    """Return the candidates before `limit` and a validity mask. Append names to `names`."""
    starts = _find_braces(data, min(limit, len(data) - _PREFIX_BYTES))
    words = (
        make_unaligned_view(data, f"V{_PREFIX_BYTES}")[starts]
        .view("<u8")
        .reshape(-1, _PREFIX_BYTES // 8)
    )
    matches = [
        words[:, 0] == _to_word(prefix) for prefix in (b'{"observ', b'{"outcom', b'{"contex')
    ]
    if not (is_plausible := matches[0] | matches[1] | matches[2]).all():
        indices = np.flatnonzero(is_plausible)
        starts, words = starts[indices], words.take(indices, 0)
        matches = [match[indices] for match in matches]
    ends = np.append(starts, len(data))[1:]
    kinds = matches[EventKind.OUTCOME].view(np.int8) + 2 * matches[EventKind.CONTEXT].view(np.int8)
    sizes = np.array([header.record_bytes, header.score_bytes, 0]) + 1
    payloads = ends - sizes.take(kinds)
    is_valid, ids = _parse_event_ids(
        words, payloads - starts, matches[EventKind.OUTCOME] if header.score else None
    )
    octets = np.frombuffer(data, np.uint8)
    for offsets, expected in (payloads - 2, "}"), (payloads - 1, "\n"), (ends - 1, "\n"):
        is_valid &= octets.take(offsets, mode="clip") == ord(expected)
    events = EventArrays(starts, kinds, payloads, ids)

    context_indices = np.flatnonzero(matches[EventKind.CONTEXT])
    spans = zip(starts[context_indices].tolist(), ends[context_indices].tolist(), strict=True)
    lines = [PLAIN_CONTEXT_PATTERN.fullmatch(data, start, end) for start, end in spans]
    is_valid[context_indices] = [line is not None for line in lines]
    events.values[context_indices] = np.arange(len(context_indices)) + len(names)
    # Inline functions have the same name in many modules.
    names += [sys.intern(line[1].decode(errors="replace")) if line else "" for line in lines]
    return events, is_valid


def _find_braces(data: bytes, limit: int) -> Array:
    """Return the offset of the last `{` in each 8-byte word. Events start over 8 bytes apart."""
    octets = np.frombuffer(data, np.uint8, max(0, limit & ~7))
    has_brace = np.empty(len(octets) // 8, bool)
    for start in range(0, len(octets), _CACHED_BYTES):
        chunk_mask = _make_brace_mask(octets[start : start + _CACHED_BYTES])
        np.not_equal(chunk_mask, 0, out=has_brace[start // 8 :][: len(chunk_mask)])
    words = np.flatnonzero(has_brace)
    brace_mask = _make_brace_mask(octets.view("<i8")[words].view(np.uint8))
    # The float64 exponent of a word is the position of its highest set bit.
    highest_bits = (brace_mask.astype(np.float64).view(np.int64) >> 52) - 1023
    return np.asarray((words << 3) + (highest_bits >> 3))


def _make_brace_mask(octets: Array) -> Array:
    return np.equal(octets, ord("{")).view("<i8")


def _parse_event_ids(words: Array, lengths: Array, is_outcome: Array | None) -> tuple[Array, Array]:
    """Return whether each line has an event name and up to 8 digits, and the ids.

    `words` contains the first 24 bytes of each line, of which the first 8 are already validated.
    """
    second_word, third_word = words[:, 1].copy(), words[:, 2].copy()
    # Shift each line so that its colon is the second to last byte of the second word.
    name: Array | np.uint64
    if is_outcome is None:
        name, is_valid = _OBSERVATION_END, words[:, 0] == _to_word(b'{"observ')
    else:
        shift = is_outcome.astype(np.uint64) << 5
        third_word = third_word << shift | second_word >> 1 >> (63 - shift)
        second_word <<= shift
        lengths = lengths + 4 * is_outcome
        name = np.where(is_outcome, _OUTCOME_END, _OBSERVATION_END)
        is_valid = np.ones(len(words), bool)
    is_valid &= second_word << 8 == name
    first_byte = second_word >> 56
    is_spaced = first_byte == ord(" ")
    digit_bytes = (
        np.where(is_spaced, third_word, third_word << 8 | first_byte)
        if is_spaced.any()
        else third_word << 8 | first_byte
    )
    padding_bits = ((25 - lengths + is_spaced) << 3).view(np.uint64)
    is_valid &= padding_bits < 64
    # SWAR: left-pad to 8 digits, validate, then combine adjacent pairs.
    digits = (digit_bytes ^ (ord("0") * _ONES)) << padding_bits
    is_valid &= ((digits + 0x76 * _ONES) | digits) & (0x80 * _ONES) == 0
    digits = (digits * (10 << 8 | 1) >> 8) & 0x00FF00FF00FF00FF
    digits = (digits * (100 << 16 | 1) >> 16) & 0x0000FFFF0000FFFF
    return is_valid, (digits * (10000 << 32 | 1) >> 32).view(np.int64)


def _to_word(text: bytes) -> int:
    return int.from_bytes(text, "little")
