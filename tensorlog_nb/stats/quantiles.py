"""Exact summaries and quantiles of columns of any length, in bounded memory."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from functools import partial, reduce
from operator import ior
from typing import Any, NamedTuple

import numpy as np

from ..arrays.slabs import iter_slabs
from ..arrays.spec import Array
from ..arrays.summary import Summary
from ..core.catalog import Key
from ..core.view import View
from .cells import fold_columns
from .histogram import Bins
from .value_counts import ValueCounts, count_distinct_values, from_sort_keys, to_sort_keys

MAX_QUANTILES = 20_000
SPLIT_FACTOR = 256
MAX_RANGES = 8
MAX_CAPACITY = 8 * MAX_QUANTILES


class Distribution(NamedTuple):
    summary: Summary
    value_counts: ValueCounts
    """The counts of the finite values."""

    @classmethod
    def from_values(cls, values: Array) -> Distribution:
        return _PartialDistribution.from_values(values).to_distribution()

    def get_values(self) -> Array:
        """Return a value for each count: exact, or rounded if bits were dropped."""
        (keys, _, dropped_bits), low, high = self.value_counts, self.summary.min, self.summary.max
        if low is None:
            return np.zeros(0)
        return from_sort_keys(
            np.clip(keys << np.uint64(dropped_bits), *to_sort_keys(np.array([low, high]))),
            low.dtype,
        )

    def get_sample(self) -> Array:
        ranks = np.linspace(
            0, self.value_counts.total - 1, min(1000, self.value_counts.total)
        ).astype(np.int64)
        return self.get_values()[self.value_counts.locate_ranks(ranks)[0]].astype(np.float64)

    def count_in_bins(self, bins: Bins) -> Array:
        counts = np.bincount(
            bins.get_bin_indices(self.get_values()), self.value_counts.counts, len(bins)
        )
        return counts.astype(np.int64)


class _PartialDistribution(NamedTuple):
    """A distribution during merging. Exactly counted values are summarized only at the end."""

    dtype: np.dtype[Any]
    value_counts: ValueCounts = ValueCounts()
    uncounted: Summary = Summary()
    """The summary of the non-finite values, or of all values once bits were dropped."""

    @classmethod
    def from_values(cls, values: Array) -> _PartialDistribution:
        is_float = values.dtype.kind == "f"
        value_counts = (
            ValueCounts.from_floats(values)
            if is_float
            else ValueCounts.from_distinct(*count_distinct_values(values))
        )
        if value_counts.dropped_bits:
            return cls(values.dtype, value_counts, Summary.from_values(values))
        if is_float and value_counts.total < len(values):
            return cls(
                values.dtype, value_counts, Summary.from_values(values[~np.isfinite(values)])
            )
        return cls(values.dtype, value_counts)

    def merge(self, other: _PartialDistribution) -> _PartialDistribution:
        if (value_counts := self.value_counts.merge(other.value_counts)).dropped_bits:
            uncounted_summary = self.to_distribution().summary + other.to_distribution().summary
        else:
            uncounted_summary = (
                self.uncounted + other.uncounted if other.uncounted.total else self.uncounted
            )
        return _PartialDistribution(self.dtype, value_counts, uncounted_summary)

    def to_distribution(self) -> Distribution:
        keys, counts, dropped_bits = self.value_counts
        if dropped_bits:
            return Distribution(self.uncounted, self.value_counts)
        exact_summary = Summary.from_counts(from_sort_keys(keys, self.dtype), counts)
        return Distribution(
            self.uncounted + exact_summary if self.uncounted.total else exact_summary,
            self.value_counts,
        )


def compute_distributions(view: View, keys: Iterable[Key]) -> dict[Key, Distribution]:
    initial = {key: _PartialDistribution(view.specs[key].dtype) for key in keys}
    partials = fold_columns(
        view,
        initial,
        lambda _, values: _PartialDistribution.from_values(values),
        _PartialDistribution.merge,
    )
    return {key: partial_result.to_distribution() for key, partial_result in partials.items()}


def compute_quantiles(
    view: View, counts_by_key: Mapping[Key, ValueCounts], quantile_levels: Sequence[float]
) -> dict[Key, list[float]]:
    """Return `np.quantile` of each column's finite values. Integer results stay integers."""
    neighbors = find_quantile_neighbors(view, counts_by_key, np.array(quantile_levels, np.float64))
    return {
        key: list(map(_interpolate, *(a.tolist() for a in part), strict=False))
        for key, part in neighbors.items()
    }


def find_quantile_neighbors(
    view: View, counts_by_key: Mapping[Key, ValueCounts], quantile_levels: Array
) -> dict[Key, tuple[Array, Array, Array]]:
    """Return the values below and above each quantile, and the interpolation fractions."""
    rank_pairs = {
        key: get_neighbor_ranks(quantile_levels, counts.total)
        for key, counts in counts_by_key.items()
        if counts.total
    }
    values = _find_values_at_ranks(
        view, {key: (counts_by_key[key], ranks) for key, (ranks, _) in rank_pairs.items()}
    )
    return {key: (*np.split(values[key], 2), rank_pairs[key][1]) for key in rank_pairs}  # type: ignore[misc]


def get_neighbor_ranks(quantile_levels: Array, count: int) -> tuple[Array, Array]:
    """Return the lower ranks followed by the upper ranks, and the interpolation fractions."""
    real_ranks = quantile_levels * (count - 1)
    return np.append(np.floor(real_ranks), np.ceil(real_ranks)).astype(np.int64), real_ranks % 1


def _find_values_at_ranks(
    view: View, requests: dict[Key, tuple[ValueCounts, Array]]
) -> dict[Key, Array]:
    values, narrowed_counts, narrowed_ranks = {}, {}, {}
    for key, (value_counts, ranks) in requests.items():
        key_indices, inner_ranks = value_counts.locate_ranks(ranks)
        if not value_counts.dropped_bits:
            values[key] = from_sort_keys(value_counts.keys[key_indices], view.specs[key].dtype)
            continue
        selected_indices, inverse = np.unique(key_indices, return_inverse=True)
        narrowed_counts[key] = ValueCounts(
            value_counts.keys[selected_indices],
            value_counts.counts[selected_indices],
            value_counts.dropped_bits,
        )
        narrowed_ranks[key] = (
            value_counts.counts[selected_indices].cumsum() - value_counts.counts[selected_indices]
        )[inverse] + inner_ranks
    if narrowed_counts:
        refined_counts = _refine_counts(view, narrowed_counts)
        values |= _find_values_at_ranks(
            view, {key: (refined_counts[key], narrowed_ranks[key]) for key in refined_counts}
        )
    return values


def _refine_counts(view: View, coarse_counts: Mapping[Key, ValueCounts]) -> dict[Key, ValueCounts]:
    # Each pass must split the selected keys, for any number of quantiles.
    capacity = min(
        SPLIT_FACTOR * max(len(part.keys) for part in coarse_counts.values()), MAX_CAPACITY
    )

    def count_selected_keys(key: Key, values: Array) -> ValueCounts:
        value_counts, shift = coarse_counts[key], np.uint64(coarse_counts[key].dropped_bits)
        prefilter = _make_prefilter(value_counts, values.dtype)
        candidates = (part[prefilter(part)] for part in iter_slabs(values))
        distinct, counts = count_distinct_values(np.concatenate(list(candidates)))
        keys = to_sort_keys(distinct) >> shift
        nearest_keys = value_counts.keys[value_counts.keys[:-1].searchsorted(keys)]
        is_selected = (keys == nearest_keys) & np.isfinite(distinct)
        return ValueCounts.from_distinct(distinct[is_selected], counts[is_selected], capacity)

    return fold_columns(
        view,
        dict.fromkeys(coarse_counts, ValueCounts()),
        count_selected_keys,
        partial(ValueCounts.merge, capacity=capacity),
    )


def _make_prefilter(value_counts: ValueCounts, dtype: np.dtype[Any]) -> Callable[[Array], Array]:
    """Return a fast test that accepts every value whose key is counted, and few others."""
    shift = np.uint64(value_counts.dropped_bits)
    if dtype.kind == "f" and len(value_counts.keys) <= MAX_RANGES:
        ends = np.array(
            [
                value_counts.keys << shift,
                ((value_counts.keys + np.uint64(1)) << shift) - np.uint64(1),
            ]
        )
        max_value = np.finfo(dtype).max
        lows, highs = from_sort_keys(
            np.clip(ends, *to_sort_keys(np.array([-max_value, max_value]))), dtype
        )
        ranges = list(zip(lows, highs, strict=True))
        return lambda part: reduce(ior, ((part >= low) & (part <= high) for low, high in ranges))
    is_candidate = np.zeros(1 << 16, bool)
    is_candidate[value_counts.keys.astype(np.uint16)] = True
    return lambda part: is_candidate[(to_sort_keys(part) >> shift).astype(np.uint16)]


def _interpolate(low: float, high: float, fraction: float) -> float:
    if low == high:
        return low
    if isinstance(low, float) and math.isfinite(gap := high - low):
        # NumPy's formula, so that the result is bitwise equal.
        return low + gap * fraction if fraction < 0.5 else high - gap * (1 - fraction)
    exact_value = Fraction(low) + (Fraction(high) - Fraction(low)) * Fraction(fraction)
    is_integer = isinstance(low, int) and (exact_value.denominator == 1 or abs(exact_value) > 2**53)
    return round(exact_value) if is_integer else float(exact_value)
