"""The values that statistics include: all but masked cells, placeholder scores and markers.

A NaN or an infinity is always included, even in a masked cell.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from ..arrays.column_buffers import LazyColumnMapping
from ..arrays.ragged import flatten_column
from ..arrays.slabs import TASK_ELEMENTS, iter_slabs
from ..arrays.spec import Array
from ..core.advisors import Roles, get_roles
from ..core.catalog import Field, Key
from ..core.index import to_row_array
from ..core.metadata import Scoring
from ..core.view import View
from ..runtime.executor import Merge
from ..runtime.threads import map_in_order


class Cells(NamedTuple):
    values: Array
    """Flat, in column order."""
    column: Array
    flat_indices: Array | None = None
    """The indices of `values` in the flattened column, or None if they are all of it."""

    @property
    def observation_indices(self) -> Array:
        """The index in the chunk of each value's observation."""
        if self.column.dtype == object:
            sizes = [0 if part is None else part.size for part in self.column]
            return np.arange(len(sizes)).repeat(sizes)
        width = max(1, self.column[:1].size)
        if self.flat_indices is None:
            return np.arange(len(self.column)).repeat(self.column[:1].size)
        return self.flat_indices if width == 1 else self.flat_indices // width

    @property
    def element_indices(self) -> Array:
        """The flat index of each value within its observation's tensor."""
        if self.column.dtype == object:
            observation_indices = self.observation_indices
            return np.asarray(
                np.arange(len(observation_indices))
                - observation_indices.searchsorted(observation_indices)
            )
        flat_indices = (
            np.arange(len(self.values)) if self.flat_indices is None else self.flat_indices
        )
        return flat_indices % max(1, self.column[:1].size)

    def locate_value(self, value_index: int) -> tuple[int, tuple[int, ...]]:
        """Return the observation of one value, and the value's index in that tensor."""
        if self.column.dtype == object:
            observation = int(self.observation_indices[value_index])
            flat_index = self.element_indices[value_index]
        else:
            flat_index = (
                value_index if self.flat_indices is None else self.flat_indices[value_index]
            )
            observation, flat_index = divmod(int(flat_index), self.column[:1].size)
        index = np.unravel_index(flat_index, np.shape(self.column[observation]))
        return observation, tuple(map(int, index))

    def flag_observations(self, flags: Array) -> Array:
        """Return whether each observation has a flagged value."""
        if self.flat_indices is None and self.column.dtype != object:
            return np.asarray(flags.reshape(len(self.column), self.column[:1].size).any(1))
        is_flagged = np.zeros(len(self.column), bool)
        if flags.any():
            is_flagged[self.observation_indices[flags]] = True
        return is_flagged


def map_cells[Result](
    view: View,
    keys: Iterable[Key],
    function: Callable[[View, Mapping[Key, Cells]], Result],
    *,
    long: bool = False,
    merge: Merge[Result] | None = None,
) -> Iterator[Result]:
    """Apply `function` to each chunk and its cells, and yield the results in view order."""
    roles, key_list = get_roles(view), list(keys)

    def map_chunk(chunk: View) -> Result:
        cells = chunk.read_bounded(key_list, lambda keys: read_cells(chunk, keys, roles))
        return function(chunk, cells)

    return view.map_chunks("Reading", map_chunk, long=long, merge=merge)


def iter_value_parts(chunk: View, cells: Mapping[Key, Cells], key: Key) -> Iterator[Array]:
    """Yield `cells[key].values` in parts, so that a large tensor is never fully in memory."""
    dtype = chunk.specs[key].dtype
    if not isinstance(cells, LazyColumnMapping) or key in get_roles(chunk).masked:
        yield cells[key].values
        return
    yield np.empty(0, dtype)
    for position in range(len(chunk)):
        yield from (slab.astype(dtype, copy=False) for slab in chunk.iter_slabs(position, key))


def fold_columns[Result](
    view: View,
    initial: dict[Key, Result],
    summarize: Callable[[Key, Array], Result],
    merge: Merge[Result],
) -> dict[Key, Result]:
    """Summarize each key of `initial` in every chunk, and merge the summaries by key."""

    def summarize_part(key: Key, values: Array) -> Result:
        slabs = list(iter_slabs(values, TASK_ELEMENTS))
        return reduce(merge, map_in_order(partial(summarize, key), slabs))

    def summarize_chunk(chunk: View, cells: Mapping[Key, Cells]) -> dict[Key, Result]:
        return {
            key: reduce(
                merge, map(partial(summarize_part, key), iter_value_parts(chunk, cells, key))
            )
            for key in cells
        }

    def merge_all(first: dict[Key, Result], second: dict[Key, Result]) -> dict[Key, Result]:
        return {key: merge(part, second[key]) for key, part in first.items()}

    parts = map_cells(view.sort_by_row(), initial, summarize_chunk, long=True, merge=merge_all)
    return reduce(merge_all, parts, initial)


def find_positions_where(
    view: View, keys: Iterable[Key], predicate: Callable[[Array], Array]
) -> Array:
    """Return the positions of the observations in which a value satisfies `predicate`."""

    def flag_chunk(chunk: View, cells: Mapping[Key, Cells]) -> Array:
        flags = [
            column_cells.flag_observations(predicate(column_cells.values))
            for column_cells in cells.values()
        ]
        return np.asarray(np.any([np.zeros(len(chunk), bool), *flags], axis=0))

    return np.flatnonzero(np.concatenate([np.zeros(0, bool), *map_cells(view, keys, flag_chunk)]))


def find_first_where(
    view: View, keys: list[Key], predicate: Callable[[Array], Array]
) -> dict[Key, tuple[int, tuple[int, ...]]]:
    """Return, by key, the position and index of the first value that satisfies `predicate`."""

    def search_chunk(chunk: View, cells: Mapping[Key, Cells]) -> dict[Key, Any]:
        chunk_locations = {
            key: cells[key].locate_value(int(flags.argmax()))
            for key in cells
            if (flags := predicate(cells[key].values)).any()
        }
        return {
            key: (chunk.offset + observation, index)
            for key, (observation, index) in chunk_locations.items()
        }

    locations: dict[Key, tuple[int, tuple[int, ...]]] = {}
    for chunk_locations in map_cells(view, keys, search_chunk) if keys else ():
        if len(locations := chunk_locations | locations) == len(keys):
            break
    return locations


def read_cells(chunk: View, keys: list[Key], roles: Roles) -> dict[Key, Cells]:
    mask = roles.get_mask_keys(keys)
    columns = chunk.read([*keys, *mask])
    is_legal = np.ma.filled(columns[mask[0]], 1) != 0 if mask else None
    legal_indices = np.flatnonzero([] if is_legal is None else is_legal)

    def to_cells(key: Key) -> Cells:
        column = columns[key]
        if column.dtype == object:
            return Cells(flatten_column(column, chunk.specs[key]), column)
        values = np.asarray(column)
        is_counted = is_legal if key in roles.masked else None
        if key is Field.SCORE:
            is_counted = _flag_valid_scores(chunk, values, roles.scoring)
        if is_counted is not None and values.dtype.kind == "f":
            is_finite = np.isfinite(values)
            is_counted = is_counted if is_finite.all() else is_counted | ~is_finite
        if np.ma.is_masked(column):
            is_counted = ~np.ma.getmaskarray(column) & (True if is_counted is None else is_counted)
        if is_counted is None:
            return Cells(values.ravel(), column)
        flat_indices = legal_indices if is_counted is is_legal else np.flatnonzero(is_counted)
        return Cells(values.take(flat_indices), column, flat_indices)

    return {key: to_cells(key) for key in keys}


def _flag_valid_scores(chunk: View, scores: Array, scoring: Scoring) -> Array | None:
    is_valid = None if scoring.marker is None else np.asarray(scores != np.int64(scoring.marker))
    if not scoring.final:
        return is_valid
    rows = to_row_array(chunk.rows)
    contexts = chunk.get_context_numbers(rows)
    ends = np.flatnonzero(rows + 1 == chunk.get_context_ends(contexts))
    ends = ends[~np.isin(contexts[ends], chunk.unfinished_contexts)]
    # A final cost counts once, however often the view repeats its step.
    is_final = np.zeros(scores.shape, bool)
    is_final[ends[np.unique(rows[ends], return_index=True)[1]]] = True
    return is_final if is_valid is None else is_final & is_valid
