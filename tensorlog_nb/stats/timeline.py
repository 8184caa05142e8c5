"""A column reduced to a fixed number of buckets, which preserve every extreme and NaN."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ..arrays.spec import Array
from ..core.catalog import Key
from ..core.view import View
from .cells import Cells, map_cells


class Timeline(NamedTuple):
    bounds: Array
    """The position at which each bucket begins, followed by the length of the view."""
    lows: Array
    highs: Array
    means: Array
    """`lows`, `highs` and `means` are NaN for a bucket without finite values."""
    nans: Array
    infs: Array


def compute_timeline(
    view: View, key: Key, max_bucket_count: int, transform: Callable[[Array], Array] = np.asarray
) -> Timeline:
    """Return the timeline of column `key`, with `transform` applied to its values."""
    bucket_count = min(max_bucket_count, len(view))
    bounds = np.arange(bucket_count + 1) * len(view) // max(bucket_count, 1)

    def reduce_chunk(chunk: View, cells_by_key: Mapping[Key, Cells]) -> tuple[Array, Array, Array]:
        cells = cells_by_key[key]
        starts = cells.observation_indices.searchsorted(bounds - chunk.offset)
        buckets = np.flatnonzero(np.diff(starts))
        values, starts = transform(cells.values).astype(np.float64), starts[buckets]
        is_nan, is_inf = np.isnan(values), np.isinf(values)
        values[is_inf] = np.nan
        is_finite = ~(is_nan | is_inf)
        # Scale down, so that the sum of the largest floats does not overflow.
        parts = np.where(is_finite, values, 0) * 2.0**-64, is_finite, is_nan, is_inf
        extremes = np.array([np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)])
        return (
            buckets,
            extremes,
            np.array([np.add.reduceat(p, starts, dtype=np.float64) for p in parts]),
        )

    lows, highs = np.full((2, bucket_count), np.nan)
    sums, counts, nans, infs = totals = np.zeros((4, bucket_count))
    for buckets, extremes, parts in map_cells(view, [key], reduce_chunk):
        lows[buckets] = np.fmin(lows[buckets], extremes[0])
        highs[buckets] = np.fmax(highs[buckets], extremes[1])
        totals[:, buckets] += parts
    means = sums / np.where(counts, counts, np.nan) * 2.0**64
    return Timeline(bounds, lows, highs, means, nans, infs)
