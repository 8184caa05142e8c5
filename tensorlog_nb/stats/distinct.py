"""The distinct values of a column by rank, sorted externally in temporary files."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ..arrays.spec import Array
from ..core.catalog import Key
from ..core.view import View
from ..storage.atomic_output import translate_write_errors
from .cells import Cells, map_cells
from .quantiles import get_neighbor_ranks
from .value_counts import ValueCounts, count_distinct_values, from_sort_keys, to_sort_keys

MAX_SORT_LENGTH = 1 << 22


def find_distinct_neighbors(
    view: View, counts_by_key: Mapping[Key, ValueCounts], quantile_levels: Array
) -> dict[Key, tuple[Array, Array, Array]]:
    """Return what `find_quantile_neighbors` does, with each distinct value counted once."""
    inexact_counts = {
        key: value_counts
        for key, value_counts in counts_by_key.items()
        if value_counts.dropped_bits
    }
    neighbors = {}
    with (
        translate_write_errors("a temporary file"),
        TemporaryDirectory(prefix="tensorlog-") as directory,
    ):
        partitions = {
            key: _KeyPartitions(Path(directory, str(number)), value_counts)
            for number, (key, value_counts) in enumerate(inexact_counts.items())
        }
        for keys in (
            map_cells(view.sort_by_row(), partitions, _get_distinct_keys, long=True)
            if partitions
            else ()
        ):
            for key, part in keys.items():
                partitions[key].add(part)
        for key, value_counts in counts_by_key.items():
            if (
                count := partitions[key].sort_partitions()
                if key in partitions
                else len(value_counts.keys)
            ):
                ranks, fractions = get_neighbor_ranks(quantile_levels, count)
                keys_at_ranks = (
                    partitions[key].get_keys_at_ranks(ranks)
                    if key in partitions
                    else value_counts.keys[ranks]
                )
                low, high = from_sort_keys(keys_at_ranks, view.specs[key].dtype).reshape(2, -1)
                neighbors[key] = low, high, fractions
    return neighbors


def _get_distinct_keys(_: View, cells: Mapping[Key, Cells]) -> dict[Key, Array]:
    distinct = {key: count_distinct_values(part.values)[0] for key, part in cells.items()}
    return {key: to_sort_keys(part[np.isfinite(part)]) for key, part in distinct.items()}


class _KeyPartitions:
    """A file for each range of keys. The value counts keep each range small enough to sort."""

    def __init__(self, stem: Path, value_counts: ValueCounts) -> None:
        key_indices = value_counts.locate_ranks(
            np.arange(MAX_SORT_LENGTH, value_counts.total, MAX_SORT_LENGTH)
        )[0]
        self._bounds = np.unique(value_counts.keys[key_indices]) << np.uint64(
            value_counts.dropped_bits
        )
        self._paths = [stem.with_suffix(f".{number}") for number in range(len(self._bounds) + 1)]
        self._sizes: list[int] = []

    def add(self, keys: Array) -> None:
        parts = np.split(keys, keys.searchsorted(self._bounds))
        for path, part in zip(self._paths, parts, strict=True):
            with path.open("ab") as file:
                file.write(part.data)

    def sort_partitions(self) -> int:
        """Sort and deduplicate each partition, and return the total number of distinct keys."""
        for path in self._paths:
            keys = count_distinct_values(np.fromfile(path, np.uint64))[0]
            path.write_bytes(keys.data)
            self._sizes.append(len(keys))
        return sum(self._sizes)

    def get_keys_at_ranks(self, ranks: Array) -> Array:
        keys = np.empty(len(ranks), np.uint64)
        for path, size in zip(self._paths, self._sizes, strict=True):
            is_in_partition = (ranks >= 0) & (ranks < size)
            keys[is_in_partition], ranks = (
                np.fromfile(path, np.uint64)[ranks[is_in_partition]],
                ranks - size,
            )
        return keys
