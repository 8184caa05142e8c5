"""The value pairs of two columns: as points if they are few, and otherwise as a 2D histogram."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..arrays.extent import Extent
from ..arrays.spec import Array
from ..core.catalog import Key
from ..core.view import View
from ..errors import UsageError
from ..runtime.threads import map_in_order
from ..stats.cells import Cells, map_cells
from ..stats.histogram import Bins
from .grouping import Groups, group_cells

MAX_DOTS = 20_000
GRID_SHAPE = (120, 70)
# Pairs up to this size are retained from the pass that chooses the bins, to avoid a second pass.
MAX_RETAINED_BYTES = 128 << 20
# This many pairs fit in the CPU cache.
SLAB_PAIR_COUNT = 1 << 16


class Points(NamedTuple):
    extents: list[Extent]
    bins: list[Bins]
    """`extents` and `bins` have an entry for x and one for y."""
    labels: list[str]
    counts: Array
    """Indexed by group, row and column."""
    dots: Array | None
    """Rows of x, y and group, in the coordinates of the bins."""
    non_finite: int


class _ValuePairs(NamedTuple):
    xs: Array
    ys: Array
    members: Array


class _ChunkSummary(NamedTuple):
    extents: list[Extent]
    samples: list[Array]
    non_finite: int
    pairs: list[_ValuePairs]


def compute_points(view: View, x: Key, y: Key, by: str | None) -> Points:
    """Return the pairs of `x` and `y`. A scalar pairs with every cell of a tensor."""
    view, specs = view.sort_by_row(), (view.specs[x], view.specs[y])
    sizes, shapes = [spec.size for spec in specs], [spec.shape for spec in specs]
    if any(spec.ragged for spec in specs) or (1 not in sizes and shapes[0] != shapes[1]):
        raise UsageError(f"x and y have incompatible shapes {shapes[0]} and {shapes[1]}.")
    groups = group_cells(view, x if sizes[0] >= sizes[1] else y, by)
    max_pair_count = len(view) * max(sizes)
    nbytes = max_pair_count * (1 + sum(spec.dtype.itemsize for spec in specs))
    # A single observation is fully in memory anyway.
    can_fit_in_memory = nbytes <= MAX_RETAINED_BYTES or len(view) == 1
    retains_pairs = max_pair_count <= MAX_DOTS or (
        can_fit_in_memory and view.access.executor.client is None
    )
    keys = list(dict.fromkeys([x, y, *groups.keys]))

    def summarize_chunk(chunk: View, cells: Mapping[Key, Cells]) -> _ChunkSummary:
        pairs, non_finite = _extract_pairs(chunk, cells, x, y, groups)
        samples = [part[:: part.size // 1000 | 1].astype(np.float64) for part in pairs[:2]]
        return _ChunkSummary(
            list(map(Extent.from_values, pairs[:2])),
            samples,
            non_finite,
            [pairs] if retains_pairs else [],
        )

    summaries = list(map_cells(view, keys, summarize_chunk))
    extents = [sum((part.extents[axis] for part in summaries), Extent()) for axis in (0, 1)]
    samples = [np.concatenate([[], *(part.samples[axis] for part in summaries)]) for axis in (0, 1)]
    bins = list(map(Bins.from_sample, extents, GRID_SHAPE, samples, (None, None), strict=False))
    retained_pairs = [pairs for part in summaries for pairs in part.pairs]
    shape = len(groups.labels), len(bins[1]), len(bins[0])

    def recount_chunk(chunk: View, cells: Mapping[Key, Cells]) -> Array:
        return _count_pairs([_extract_pairs(chunk, cells, x, y, groups)[0]], bins, shape)

    counts, dots = _count_pairs(retained_pairs, bins, shape), None
    if not retains_pairs:
        counts = sum(map_cells(view, keys, recount_chunk), counts)
    elif extents[0].count <= MAX_DOTS:
        coordinates = (
            [*map(Bins.to_coordinates, bins, pairs[:2], strict=False), pairs.members]
            for pairs in retained_pairs
        )
        dots = np.hstack([np.empty((3, 0)), *map(np.stack, coordinates)])
    non_finite = sum(part.non_finite for part in summaries)
    return Points(extents, bins, groups.labels, counts, dots, non_finite)


def _count_pairs(parts: list[_ValuePairs], bins: list[Bins], shape: tuple[int, int, int]) -> Array:
    def count_slab(pairs: _ValuePairs) -> Array:
        cells = _compute_bin_indices(bins[1], pairs.ys) * shape[2] + _compute_bin_indices(
            bins[0], pairs.xs
        )
        if shape[0] > 1:
            cells += pairs.members.astype(np.intp) * (shape[1] * shape[2])
        return np.bincount(cells, minlength=math.prod(shape)).reshape(shape)

    slabs = [
        _ValuePairs(*(part[start : start + SLAB_PAIR_COUNT] for part in pairs))
        for pairs in parts
        for start in range(0, len(pairs.xs), SLAB_PAIR_COUNT)
    ]
    return sum(map_in_order(count_slab, slabs), np.zeros(shape, np.int64))


def _extract_pairs(
    chunk: View, cells: Mapping[Key, Cells], x: Key, y: Key, groups: Groups
) -> tuple[_ValuePairs, int]:
    """Return the unmasked finite pairs, and the number of non-finite pairs."""
    x_cells, y_cells = cells[x], cells[y]
    larger_cells = x_cells if x_cells.column.size >= y_cells.column.size else y_cells
    if x_cells.flat_indices is y_cells.flat_indices and x_cells.column.size == y_cells.column.size:
        xs, ys = x_cells.values, y_cells.values
    else:
        counts = _get_counted_mask(x_cells) & _get_counted_mask(y_cells)
        xs, ys = (
            np.broadcast_to(np.asarray(part.column).reshape(len(chunk), -1), counts.shape)[counts]
            for part in (x_cells, y_cells)
        )
        larger_cells = larger_cells._replace(flat_indices=np.flatnonzero(counts))
    pairs = _ValuePairs(xs, ys, groups.assign(chunk, cells, larger_cells, len(xs)))
    if (finite := np.isfinite(xs) & np.isfinite(ys)).all():
        return pairs, 0
    return _ValuePairs(*(part[finite] for part in pairs)), int(np.count_nonzero(~finite))


def _get_counted_mask(cells: Cells) -> Array:
    flags = np.zeros(cells.column.size, bool)
    flags[slice(None) if cells.flat_indices is None else cells.flat_indices] = True
    return flags.reshape(len(cells.column), -1)


def _compute_bin_indices(bins: Bins, values: Array) -> Array:
    """Return each value's bin, by arithmetic where possible, since a search is slower."""
    first, last = bins.edges[[0, -1]]
    if values.dtype.kind != "f" and not bins.origin and last - first < min(len(values), 1 << 20):
        start = int(np.ceil(first))
        table = bins.get_bin_indices(np.arange(start, int(last) + 1))
        return np.asarray(table[values.astype(np.intp) - start])
    coordinates = bins.to_coordinates(values)
    if bins.knee and values.dtype.kind != "f":
        return bins.get_bin_indices(values)
    if bins.knee:
        coordinates, first, last = (
            np.arcsinh(part / bins.knee) for part in (coordinates, first, last)
        )
    bin_indices = ((coordinates - first) * (len(bins) / (last - first))).astype(np.intp)
    return np.asarray(bin_indices.clip(0, len(bins) - 1, out=bin_indices))
