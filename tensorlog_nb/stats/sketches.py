"""The extent and histogram of each column of a log, in bounded memory."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ..arrays.column_buffers import find_missing_rows
from ..arrays.extent import Extent
from ..arrays.slabs import iter_slabs
from ..arrays.spec import Array
from ..core.advisors import get_roles
from ..core.catalog import Field, Key
from ..core.index import to_row_array
from ..core.view import View, cache_per_view
from .cells import Cells, iter_value_parts, map_cells
from .histogram import Bins, ValueHistogram, compute_sample_stride
from .layers import CLASH_SUFFIX, get_feature_names, get_statistic_features, read_statistic_table

SKETCH_BINS = 24
SAMPLE_PER_COLUMN = 1 << 16
SAMPLE_TOTAL = 1 << 22

type ValueMapper = Callable[[Callable[[Array], Any]], Iterable[Any]]
"""Applies a function to each flat part of a tensor or a column."""


class _Sketches(dict[Key, ValueHistogram]):
    """A watched model has thousands of statistic features, so those are computed on lookup."""

    def __init__(self, view: View, histograms: Mapping[Key, ValueHistogram]) -> None:
        super().__init__(histograms)
        self._view, self._statistic_histograms = view, dict[Key, ValueHistogram]()

    def __missing__(self, key: Key) -> ValueHistogram:
        if key not in self._statistic_histograms and key in get_statistic_features(self._view):
            statistic = str(key).removesuffix(CLASH_SUFFIX).rpartition(".")[2]
            table = read_statistic_table(self._view, statistic)
            for name, row in zip(get_feature_names(self._view, statistic), table, strict=True):
                values = np.ma.compressed(row).astype(self._view.specs[name].dtype)
                histogram = ValueHistogram.from_sample(
                    Extent.from_values(values), values, 1, SKETCH_BINS
                )
                self._statistic_histograms[name] = histogram
        return self._statistic_histograms[key]


def make_array_mapper(array: Array) -> ValueMapper:
    return lambda function: (function(np.ma.compressed(slab)) for slab in iter_slabs(array))


def make_column_mapper(view: View, key: Key) -> ValueMapper:
    sorted_view = view.sort_by_row()
    return lambda function: map_cells(
        sorted_view, [key], lambda _, cells: function(cells[key].values)
    )


def compute_extent_and_sample(map_values: ValueMapper) -> tuple[Extent, Array]:
    """Return the exact extent, and a coarse sample that is suitable only for choosing bins."""

    def summarize_part(part: Array) -> tuple[Extent, Array]:
        return Extent.from_values(part), part[:: part.size // 1000 | 1].astype(np.float64)

    extents, samples = zip((Extent(), np.empty(0)), *map_values(summarize_part), strict=True)
    return sum(extents, Extent()), np.concatenate(samples)


def count_in_bins(bins: Bins, map_values: ValueMapper) -> Array:
    return sum(map_values(bins.count), np.zeros(len(bins), np.int64))


def compute_sketches(view: View) -> dict[Key, ValueHistogram]:
    """Return each column's exact extent and a histogram, which is sampled in a large log.

    The statistic features of summarized tensors can be looked up, but iteration omits them.
    """
    return _scan_columns(view)[0]


def find_missing_scores(view: View) -> Array:
    """Return the positions of the observations without an outcome."""
    rows = _scan_columns(view)[1]
    return np.flatnonzero(np.isin(to_row_array(view.rows), rows)) if len(rows) else rows


@cache_per_view
def _scan_columns(view: View) -> tuple[dict[Key, ValueHistogram], Array]:
    excluded_keys = {Field.ID, *get_statistic_features(view)}
    specs = {key: spec for key, spec in view.specs.items() if key not in excluded_keys}
    sample_size = max(256, min(SAMPLE_PER_COLUMN, SAMPLE_TOTAL // max(len(specs), 1)))
    lengths = dict.fromkeys(specs, len(view))
    if get_roles(view).scoring.final:
        lengths[Field.SCORE] = len(view.contexts)
    strides = {
        key: compute_sample_stride(lengths[key] * spec.size, sample_size, spec.size)
        for key, spec in specs.items()
    }

    def scan_chunk(chunk: View, cells: Mapping[Key, Cells]) -> tuple[list[Any], Array]:
        scores = cells.get(Field.SCORE)
        is_unscored = find_missing_rows(scores.column) if scores else np.zeros(0, bool)
        parts = [
            (key, Extent.from_values(values), values[:: strides[key]].copy())
            for key in cells
            for values in iter_value_parts(chunk, cells, key)
        ]
        return parts, chunk.get_rows(np.flatnonzero(is_unscored))

    extents, unscored_rows = dict.fromkeys(specs, Extent()), [np.zeros(0, np.int64)]
    samples = {key: [np.empty(0, spec.dtype)] for key, spec in specs.items()}
    for parts, rows in map_cells(view.sort_by_row(), specs, scan_chunk):
        unscored_rows.append(rows)
        for key, extent, sample in parts:
            extents[key] += extent
            samples[key].append(sample)
    histograms = {
        key: ValueHistogram.from_sample(
            extent, np.concatenate(samples[key]), strides[key], SKETCH_BINS
        )
        for key, extent in extents.items()
    }
    return _Sketches(view, histograms), np.concatenate(unscored_rows)
