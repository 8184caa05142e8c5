"""Value counts in bounded memory, which merge in any order.

Values are counted by order-preserving integer keys. If there are too many distinct keys, their low
bits are dropped, and `quantiles` recovers them where needed in further passes.
"""

from typing import Any, NamedTuple

import numpy as np

from ..arrays.spec import Array

MAX_KEYS = 1 << 15
# For a smaller range of integers, one comparison pass per value is faster than `np.bincount`.
MIN_BINCOUNT_RANGE = 6

_SIGN_BIT = np.uint64(1 << 63)
_NO_KEYS = np.zeros(0, np.uint64)


class ValueCounts(NamedTuple):
    keys: Array = _NO_KEYS
    counts: Array = np.zeros(0, np.int64)
    dropped_bits: int = 0

    @classmethod
    def from_distinct(cls, distinct: Array, counts: Array, capacity: int = 0) -> ValueCounts:
        """Return the counts of `distinct`, which must be ascending and contain no NaN."""
        return cls(to_sort_keys(distinct), counts).coarsen(0, capacity)

    @classmethod
    def from_floats(cls, floats: Array) -> ValueCounts:
        """Count the finite values. Bits that even a sample must drop are dropped first."""
        stride, float_info = len(floats) // (4 * MAX_KEYS), np.finfo(floats.dtype)
        bits = cls.from_floats(floats[::stride]).dropped_bits if stride > 1 else 0
        # A key has a float64 mantissa, whose low bits are zero for a narrower dtype.
        unused_bits = min(
            max(0, bits - (np.finfo(np.float64).nmant - float_info.nmant)), float_info.nmant
        )
        raw_bits = floats.view(f"i{floats.itemsize}")
        high_bits = raw_bits >> unused_bits if unused_bits else raw_bits
        # The remaining bits of a float64 usually fit in 32 bits, which sort twice as fast.
        high_bits, counts = count_distinct_values(
            high_bits.astype(np.int32) if unused_bits >= 32 else high_bits
        )
        values = (high_bits.astype(raw_bits.dtype) << unused_bits).view(floats.dtype)
        if unused_bits and (is_tiny := np.abs(values) < float_info.tiny).any():
            # The bits of a subnormal are not aligned with those of its key.
            subnormal = floats[(np.abs(floats) < float_info.tiny) & (floats != 0)]
            zero_count = counts[is_tiny].sum() - len(subnormal)
            values = np.concatenate([values[~is_tiny], subnormal, np.zeros(1, floats.dtype)])
            counts = np.concatenate(
                [counts[~is_tiny], np.ones(len(subnormal), np.int64), [zero_count]]
            )
        is_counted = np.isfinite(values) & (counts > 0)
        return cls._from_keys(
            to_sort_keys(values[is_counted]) >> np.uint64(bits), counts[is_counted], bits
        )

    @classmethod
    def _from_keys(cls, keys: Array, counts: Array, bits: int, capacity: int = 0) -> ValueCounts:
        """Sum the counts of repeated keys. This is fastest if `keys` is a few sorted runs."""
        order = keys.argsort(kind="stable")
        return cls(*_sum_runs(keys[order], counts[order]), bits).coarsen(bits, capacity)

    @property
    def total(self) -> int:
        return int(self.counts.sum())

    def merge(self, other: ValueCounts, capacity: int = 0) -> ValueCounts:
        bits = max(self.dropped_bits, other.dropped_bits)
        keys = np.concatenate(
            [part.keys >> np.uint64(bits - part.dropped_bits) for part in (self, other)]
        )
        return ValueCounts._from_keys(
            keys, np.concatenate([self.counts, other.counts]), bits, capacity
        )

    def coarsen(self, min_dropped_bits: int, capacity: int = 0) -> ValueCounts:
        """Drop low bits until at most `max(capacity, MAX_KEYS)` keys remain."""
        keys, counts, bits = self
        extra_bits, capacity = max(0, min_dropped_bits - bits), max(capacity, MAX_KEYS)
        if len(keys) > capacity:
            # Adjacent keys stay distinct while their highest differing bit is kept.
            differences = np.partition(keys[1:] ^ keys[:-1], -capacity)
            extra_bits = max(extra_bits, int(differences[-capacity]).bit_length())
        return (
            ValueCounts(*_sum_runs(keys >> np.uint64(extra_bits), counts), bits + extra_bits)
            if extra_bits
            else self
        )

    def locate_ranks(self, ranks: Array) -> tuple[Array, Array]:
        """Return each zero-based rank's key index, and its rank among that key's values."""
        ends = self.counts.cumsum()
        key_indices = ends.searchsorted(ranks, "right")
        return key_indices, ranks - (ends - self.counts)[key_indices]


def count_distinct_values(values: Array) -> tuple[Array, Array]:
    """Return `np.unique` with counts, faster for small integers. Each NaN is distinct."""
    if values.size and values.dtype.kind == "i":
        low, high = int(values.min()), int(values.max())
        if high - low < values.size:
            if high - low < MIN_BINCOUNT_RANGE:
                lower_counts = [np.count_nonzero(values == value) for value in range(low, high)]
                counts = np.array([*lower_counts, values.size - sum(lower_counts)])
            else:
                counts = np.bincount(np.subtract(values, low, dtype=np.int64) if low else values)
            nonzero_indices = (counts > 0).nonzero()[0]
            return (nonzero_indices + low).astype(values.dtype), counts[nonzero_indices]
    # With AVX-512, NumPy sorts float16 infinities incorrectly.
    wide_values = values.astype(np.float32) if values.dtype == np.float16 else values
    starts = _find_run_starts(sorted_values := np.sort(wide_values, axis=None))
    return sorted_values[starts].astype(values.dtype), np.append(
        starts[1:], sorted_values.size
    ) - starts


def to_sort_keys(values: Array) -> Array:
    if values.dtype.kind == "f":
        # Adding zero converts -0 to 0.
        with np.errstate(invalid="ignore"):
            bits = np.add(values, 0.0, dtype=np.float64).view(np.int64)
        bits ^= (bits >> 63) | np.int64(-(2**63))
        return bits.view(np.uint64)
    return values.astype(np.uint64) ^ (_SIGN_BIT if values.dtype.kind == "i" else np.uint64(0))


def from_sort_keys(keys: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "f":
        return np.where(keys >= _SIGN_BIT, keys ^ _SIGN_BIT, ~keys).view(np.float64).astype(dtype)
    return (keys ^ _SIGN_BIT if dtype.kind == "i" else keys).astype(dtype)


def compute_cdfs(first: ValueCounts, second: ValueCounts) -> tuple[Array, Array]:
    """Return both cumulative distributions, evaluated at the union of their keys."""
    bits = max(first.dropped_bits, second.dropped_bits)
    pair = first.coarsen(bits), second.coarsen(bits)
    keys = np.union1d(pair[0].keys, pair[1].keys)
    first_cdf, second_cdf = (
        np.append(0, part.counts.cumsum())[part.keys.searchsorted(keys, "right")] / part.total
        for part in pair
    )
    return first_cdf, second_cdf


def _sum_runs(keys: Array, counts: Array) -> tuple[Array, Array]:
    if len(starts := _find_run_starts(keys)) == len(keys):
        return keys, counts
    return keys[starts], np.add.reduceat(counts, starts)


def _find_run_starts(sorted_values: Array) -> Array:
    is_new = np.ones(len(sorted_values), bool)
    np.not_equal(sorted_values[1:], sorted_values[:-1], out=is_new[1:])
    return is_new.nonzero()[0]
