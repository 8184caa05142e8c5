"""Differences between the features of two runs: in schema, by step, and in distribution."""

from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from ...arrays.column_buffers import find_missing_rows
from ...arrays.spec import Array, TensorSpec
from ...arrays.summary import Summary
from ...core.catalog import Key
from ...core.index import Rows
from ...core.index_columns import RANK, has_scalar_feature, read_index_columns
from ...core.observation import Observation
from ...core.view import CHUNK_BYTES, View
from ...query.values import make_comparable
from ...runtime.executor import LOCAL_EXECUTOR
from ...runtime.threads import map_in_order
from ...stats.histogram import Bins
from ...stats.quantiles import Distribution, compute_distributions
from ...stats.value_counts import ValueCounts

DRIFT_BINS = 24

SchemaDifferences = dict[str, tuple[TensorSpec | None, TensorSpec | None]]


class Divergence(NamedTuple):
    """The first step of a context at which the runs differ. A run that has ended has None."""

    context: str
    step: int
    features: list[str]
    a: Observation | None
    b: Observation | None


class Drift(NamedTuple):
    name: str
    distance: float
    """The Kolmogorov-Smirnov statistic, or the change in the NaN or inf fraction if larger."""
    a: Distribution
    b: Distribution

    @property
    def bins(self) -> Bins:
        extent = self.a.summary.extent + self.b.summary.extent
        return Bins.from_sample(
            extent, DRIFT_BINS, np.append(self.a.get_sample(), self.b.get_sample()), None
        )

    @property
    def counts(self) -> tuple[Array, Array]:
        bins = self.bins
        return self.a.count_in_bins(bins), self.b.count_in_bins(bins)


def find_schema_differences(a: View, b: View) -> SchemaDifferences:
    first, second = (
        {n: view.specs[key] for key, n in view.names_by_key.items()} for view in (a, b)
    )
    pairs = {name: (first.get(name), second.get(name)) for name in first | second}
    return {
        name: (x, y)
        for name, (x, y) in pairs.items()
        if x is None or y is None or (x.shape, x.dtype) != (y.shape, y.dtype)
    }


def find_comparable_features(a: View, b: View) -> list[str]:
    """Return the features whose values can be compared elementwise, in any dtype."""

    def is_compatible(x: TensorSpec, y: TensorSpec) -> bool:
        return (
            x.ragged or y.ragged or x.is_text or _squeeze_shape(x.shape) == _squeeze_shape(y.shape)
        )

    return [
        name
        for name, spec in a.features.items()
        if name in b and is_compatible(spec, b.features[name])
    ]


def find_first_divergence(a: View, b: View, pairs: Array) -> Divergence | None:
    """Return the first divergence: by step across ranks, and otherwise in `a`'s context order."""
    if not (has_scalar_feature(a, RANK) and read_index_columns(a).is_distributed):
        return _find_divergence(a, b, pairs)

    def get_time(divergence: Divergence) -> int:
        index = read_index_columns(b if divergence.a is None else a)
        rows = [step.row for step in (divergence.a, divergence.b) if step is not None]
        return int(index.step_ordinals[index.get_positions(rows[:1])[0]])

    file_numbers = a.contexts.file_numbers[pairs[:, 0]]
    divergences = (
        _find_divergence(a, b, pairs[file_numbers == n]) for n in np.unique(file_numbers)
    )
    return min(filter(None, divergences), key=get_time, default=None)


def _find_divergence(a: View, b: View, pairs: Array) -> Divergence | None:
    """Return the first divergence in the order of `pairs`. Steps pair by index, never by id."""
    names = find_comparable_features(a, b)
    lengths = a.contexts.lengths[pairs[:, 0]], b.contexts.lengths[pairs[:, 1]]
    starts = a.contexts.starts[pairs[:, 0]], b.contexts.starts[pairs[:, 1]]
    uneven_pairs = np.flatnonzero(lengths[0] != lengths[1])[:1]
    common_lengths = np.minimum(*lengths)[: uneven_pairs[0] + 1 if len(uneven_pairs) else None]
    ends, count = common_lengths.cumsum(), int(common_lengths.sum())
    batch_length = max(1, CHUNK_BYTES // (8 + sum(a.specs[name].nbytes for name in names)))

    def compare_batch(span: tuple[int, int]) -> tuple[int, int, list[str]] | None:
        numbers = np.arange(*span)
        pair_indices = ends.searchsorted(numbers, "right")
        steps = numbers - (ends - common_lengths)[pair_indices]
        rows = (
            _get_rows(a, starts[0][pair_indices] + steps),
            _get_rows(b, starts[1][pair_indices] + steps),
        )
        batch_views = a.select(rows[0], chunk_specs=a.specs), b.select(rows[1], chunk_specs=b.specs)
        first_rows_by_key: dict[Key, int | None] = {}
        # A checkpoint is one observation, and too large to load twice.
        for group in batch_views[0].group_keys(names):
            left, right = map_in_order(partial(View.read, keys=group), batch_views)
            first_rows_by_key |= {
                name: _find_first_unequal_row(left[name], right[name]) for name in group
            }
        row = min((row for row in first_rows_by_key.values() if row is not None), default=None)
        if row is None:
            return None
        return (
            int(pair_indices[row]),
            int(steps[row]),
            [name for name in names if first_rows_by_key[name] == row],
        )

    # Most runs that diverge do so early, and then reading ahead would be wasted.
    first_rows = min(count, max(1, batch_length // 32))
    spans = list(pairwise([*range(first_rows, count, batch_length), count]))
    batches = chain(
        [compare_batch((0, first_rows))] if count else [],
        LOCAL_EXECUTOR.map("Comparing", compare_batch, spans),
    )
    early_end = (
        (int(uneven_pairs[0]), int(common_lengths[-1]), list[str]()) if len(uneven_pairs) else None
    )
    if not (location := next(filter(None, batches), early_end)):
        return None
    pair, step, features = location

    def get_observation(run: int) -> Observation | None:
        return (a, b)[run][int(starts[run][pair] + step)] if step < lengths[run][pair] else None

    observation_a, observation_b = map_in_order(get_observation, (0, 1))
    return Divergence(
        a.contexts.names[pairs[pair, 0]], step, features, observation_a, observation_b
    )


def compute_drifts(a: View, b: View) -> list[Drift]:
    """Return the drift of each shared numeric feature, the largest first."""
    names = [n for n in a.features if n in b and not (a.specs[n].is_text or b.specs[n].is_text)]
    first, second, drifts = compute_distributions(a, names), compute_distributions(b, names), []
    for name in names:
        distribution_a, distribution_b = first[name], second[name]
        if not (distribution_a.summary.total and distribution_b.summary.total):
            continue
        if a.specs[name].dtype.kind != b.specs[name].dtype.kind:
            distribution_a = _to_float_distribution(distribution_a)
            distribution_b = _to_float_distribution(distribution_b)
        drifts.append(
            Drift(
                name,
                _compute_distance(distribution_a, distribution_b),
                distribution_a,
                distribution_b,
            )
        )
    return sorted(drifts, key=lambda drift: -drift.distance)


def _squeeze_shape(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def _get_rows(view: View, positions: Array) -> Rows:
    """Return the rows at `positions`, as a range if possible, which reads faster."""
    rows = view.get_rows(positions)
    return range(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else rows


def _find_first_unequal_row(left: Array, right: Array) -> int | None:
    """Return the first row that differs. Two NaNs or two missing values are equal."""
    if object in (left.dtype, right.dtype) or left[:1].size != right[:1].size:
        entries = zip(left, right, find_missing_rows(left), find_missing_rows(right), strict=True)
        is_equal = (
            is_left_missing == is_right_missing and (is_left_missing or _is_same_tensor(x, y))
            for x, y, is_left_missing, is_right_missing in entries
        )
        return next((row for row, is_same in enumerate(is_equal) if not is_same), None)
    left, right = left.reshape(len(left), -1), right.reshape(len(right), -1)
    x, y = make_comparable(np.asarray(left), np.asarray(right))
    is_different = np.asarray(x != y, bool)
    if is_different.any():
        is_different &= np.asarray((x == x) | (y == y), bool)
    left_mask, right_mask = np.ma.getmask(left), np.ma.getmask(right)
    if left_mask is not np.ma.nomask or right_mask is not np.ma.nomask:
        is_different = (is_different & ~left_mask) | (left_mask != right_mask)
    return int(is_different.argmax()) // is_different.shape[1] if is_different.any() else None


def _is_same_tensor(x: Array, y: Array) -> bool:
    if _squeeze_shape(x.shape) != _squeeze_shape(y.shape):
        return False
    x, y = np.asarray(x), np.asarray(y)
    same_bits = x.dtype == y.dtype and x.tobytes() == y.tobytes()
    return same_bits or _find_first_unequal_row(x.reshape(1, -1), y.reshape(1, -1)) is None


def _to_float_distribution(distribution: Distribution) -> Distribution:
    """Convert to float64, since the count keys of different dtypes do not compare."""
    values, counts = distribution.get_values(), distribution.value_counts.counts
    if values.dtype.kind == "f":
        return distribution
    values = values.astype(np.float64)
    return Distribution(
        Summary.from_counts(values, counts), ValueCounts.from_distinct(values, counts)
    )


def _compute_distance(first: Distribution, second: Distribution) -> float:
    first_extent, second_extent = first.summary.extent, second.summary.extent
    kinds = ("nan", "negative_inf", "positive_inf")
    differences = [
        getattr(first_extent, kind) / first_extent.count
        - getattr(second_extent, kind) / second_extent.count
        for kind in kinds
    ]
    if first_extent.finite and second_extent.finite:
        differences.append(_compute_ks_statistic(first.value_counts, second.value_counts))
    return float(np.abs(differences).max())


def _compute_ks_statistic(first: ValueCounts, second: ValueCounts) -> float:
    """Return the largest gap between the CDFs, which is at or just below a first key."""
    bits = max(first.dropped_bits, second.dropped_bits)
    first_counts, second_counts = first.coarsen(bits), second.coarsen(bits)
    first_cdf, second_cdf = (
        np.append(0, counts.counts.cumsum()) / counts.total
        for counts in (first_counts, second_counts)
    )
    insertion_indices = second_counts.keys.searchsorted(first_counts.keys)
    up_to = insertion_indices + (
        second_counts.keys.take(insertion_indices, mode="clip") == first_counts.keys
    )
    return float(
        max(
            (first_cdf[1:] - second_cdf[up_to]).max(),
            (second_cdf[insertion_indices] - first_cdf[:-1]).max(),
        )
    )
