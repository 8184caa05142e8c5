"""The `View`: a selection of observations that can be read, indexed and grouped."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, wraps
from itertools import pairwise
from typing import (
    Any,
    SupportsIndex,
    TypeIs,
    cast,
    overload,
)

import numpy as np

from ..arrays.column_buffers import LazyColumnMapping, freeze_columns
from ..arrays.ragged import Ragged
from ..arrays.result import Displayable
from ..arrays.spec import Array, TensorSpec
from ..arrays.tensor import Tensor, add_observation_axis, make_feature_tensor
from ..errors import OutOfRangeError
from ..runtime.executor import LOCAL_EXECUTOR, Merge
from ..text_formatting import format_count
from .base_view import BaseView, make_position_error
from .catalog import Field, Key
from .contexts import Contexts, Files
from .excerpt import Excerpt, strip_excerpt_fields
from .index import LogIndex, Rows, is_ascending, slice_rows, to_row_array
from .metadata import MIXED_MEASURE, Module, Scoring, get_common_scoring
from .observation import Observation

CHUNK_BYTES = 3 << 20
CACHE_BYTES = 128 << 20


@dataclass(frozen=True, eq=False, repr=False)
class View[L = Any](BaseView[L]):
    """An immutable selection of a log's observations, in some order. Users access it as a `Log`."""

    def with_log_factory[New](self, log_factory: Callable[[View], New]) -> View[New]:
        """Return a view whose results wrap their selections with `log_factory`."""
        is_set = self.access.log_factory is log_factory
        return cast(View[New], self if is_set else self.with_access(log_factory=log_factory))

    def __iter__(self) -> Iterator[Observation]:
        for start, stop in self.compute_chunk_bounds():
            columns = self._read_rows(self.rows[start:stop], self.specs)
            for entry in range(stop - start):
                yield Observation(self, start + entry, columns, entry)

    @overload
    def __getitem__(self, key: str) -> Tensor | Ragged: ...
    @overload
    def __getitem__(self, key: slice | Sequence[int] | Array | Tensor) -> View[L]: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, key: SupportsIndex) -> Observation: ...
    def __getitem__(self, key: Any) -> Tensor | Ragged | Observation | View[L]:
        if isinstance(key, str):
            return self._get_feature(key)
        if isinstance(key, slice):
            rows = slice_rows(self.rows, key)
            is_strided = isinstance(rows, range) and rows.step != 1
            return self.select(to_row_array(rows) if is_strided else rows)
        if np.ndim(key) == 0 and hasattr(key, "__index__") and not isinstance(key, bool):
            return self._get_observation(operator.index(key))
        return self.select(self.get_rows(_to_positions(key, len(self))))

    @cached_property
    def contexts(self) -> Contexts[L, View[L]]:
        return Contexts(self)

    @cached_property
    def files(self) -> Files[L, View[L]]:
        return Files(self, self.contexts)

    @property
    def modules(self) -> list[Module]:
        """The module of each of `files`."""
        return [self.metadata.modules[number] for number in self.files.numbers.tolist()]

    @property
    def scores(self) -> Array | None:
        """The score of each observation, masked where it is missing, or None without a score."""
        if Field.SCORE not in self.specs:
            return None
        scores = self.get_column(Field.SCORE)
        return scores.reshape(len(self)) if self.specs[Field.SCORE].size == 1 else scores.view()

    @cached_property
    def scoring(self) -> Scoring | None:
        """The common scoring of `modules`."""
        scoring = self.metadata.scoring
        if scoring and scoring.measure == MIXED_MEASURE:
            return get_common_scoring(self.modules)
        return scoring

    @cached_property
    def context_starts(self) -> Array:
        """The positions at which the context changes."""
        if is_ascending(self.rows):
            return np.asarray(self.contexts.starts[self.contexts.lengths > 0])
        return np.flatnonzero(
            np.diff(self.log_index.get_context_numbers(to_row_array(self.rows)), prepend=-1)
        )

    def read(self, keys: Iterable[Key]) -> dict[Key, Array]:
        """Read these columns into new arrays, in one pass over the file."""
        return self.log_index.read(self.rows, {key: self.specs[key] for key in keys})

    def group_keys(self, keys: Iterable[Key]) -> list[list[Key]]:
        """Split `keys` into groups of columns that fit in memory together."""
        return self.log_index.group_keys(self.rows, {key: self.specs[key] for key in keys})

    def read_bounded[Value](
        self, keys: Iterable[Key], read: Callable[[list[Key]], Mapping[Key, Value]]
    ) -> Mapping[Key, Value]:
        """Return `read(keys)`, deferred to the lookup of each key if the columns are too large."""
        return _read_bounded(self.log_index, self.rows, keys, read)

    def iter_slabs(self, position: int, key: Key) -> Iterator[Array]:
        """Yield one observation's tensor in flat slabs, or nothing if it lacks the tensor."""
        return self.log_index.iter_slabs(int(self.rows[position]), key)

    def get_column(self, key: Key) -> Array:
        """Return a read-only column, cached so that `log[name][i]` is fast in a loop."""
        cached_columns: dict[Key, Array] = self.cache.setdefault(View.get_column, {})
        if key not in cached_columns:
            if sum(column.nbytes for column in cached_columns.values()) > CACHE_BYTES:
                cached_columns.clear()
            cached_columns |= freeze_columns(self.read([key]))
        return cached_columns[key]

    def map_chunks[Result](
        self,
        label: str,
        function: Callable[[View], Result],
        *,
        long: bool = False,
        merge: Merge[Result] | None = None,
    ) -> Iterator[Result]:
        """Apply `function` to each chunk of about `CHUNK_BYTES`, and yield the results in order.

        `long` uses larger chunks, for a function whose cost is mostly per call. With `merge`, a
        cluster may combine the results of adjacent chunks.
        """
        bounds = self.compute_chunk_bounds(5 * CHUNK_BYTES if long else CHUNK_BYTES)
        executor = self.access.executor
        if executor.client is None:
            return executor.map(
                label, lambda chunk_bounds: function(self.select_chunk(*chunk_bounds)), bounds
            )
        stripped_view = View(
            *strip_excerpt_fields(self.log_index, self.metadata), self.access, name=self.name
        )
        parts = [
            (
                start,
                rows := self.rows[start:stop],
                Excerpt.from_rows(self.log_index, self.metadata, rows),
            )
            for start, stop in bounds
        ]
        return executor.map(
            label, partial(_apply_to_excerpt, function, stripped_view, self.specs), parts, merge
        )

    def read_chunks[Result](
        self, label: str, function: Callable[[View], Result]
    ) -> Iterator[Result]:
        """Apply `map_chunks` on local threads, for results as large as the data."""
        return LOCAL_EXECUTOR.map(
            label,
            lambda chunk_bounds: function(self.select_chunk(*chunk_bounds)),
            self.compute_chunk_bounds(),
        )

    def select_chunk(self, start: int, stop: int) -> View[L]:
        """Select a range of positions, keeping every column of this view."""
        return self.select(self.rows[start:stop], offset=start, chunk_specs=self.specs)

    def compute_chunk_bounds(self, nbytes: int = CHUNK_BYTES) -> list[tuple[int, int]]:
        if not is_ascending(self.rows):
            # Each chunk of a shuffled view reads the whole file, so there are few of them.
            row_bytes = sum(spec.nbytes for spec in self.specs.values())
            step = max(1, max(nbytes, 8 * CHUNK_BYTES) // row_bytes)
            return list(pairwise([*range(0, len(self), step), len(self)]))
        # With many features, longer chunks keep the cost per NumPy call in proportion.
        target = max(nbytes, min(len(self.specs) << 16, 8 * CHUNK_BYTES))
        starts, chunk_nbytes = [], target
        for block, _, positions in self.log_index.split_by_block(self.rows):
            if chunk_nbytes >= target:
                assert isinstance(positions, slice)
                starts.append(positions.start)
                chunk_nbytes = 0
            chunk_nbytes += block.nbytes
        return list(pairwise([*starts, len(self)]))

    def _read_rows(self, rows: Rows, specs: Mapping[Key, TensorSpec]) -> Mapping[Key, Array]:
        read = partial(_read_frozen_columns, self.log_index, rows, specs)
        return _read_bounded(self.log_index, rows, specs, read)

    def _get_feature(self, name: str) -> Tensor | Ragged:
        key = self.get_key(name)
        spec, values = self.specs[key], self.get_column(key)
        info, origin = self.metadata.features.get(name), self.log_index.origin
        if spec.ragged:
            return Ragged(values, name, spec, origin, info)
        return make_feature_tensor(values, name, add_observation_axis(info, values.ndim), origin)

    def _get_observation(self, position: int) -> Observation:
        position = self.normalize_position(position)
        row = int(self.rows[position])
        # Stepping reuses the rows that were read ahead.
        rows, columns = self.cache.get(LogIndex.get_readahead_rows, (range(0), {}))
        if row not in rows:
            rows = self.log_index.get_readahead_rows(row)
            columns = self._read_rows(rows, self.log_index.get_specs(rows))
            # A lazy mapping retains its last tensor, which may be gigabytes.
            if isinstance(columns, dict):
                self.cache[LogIndex.get_readahead_rows] = rows, columns
        return Observation(self, position, columns, row - rows.start)


class LogHandle(Displayable):
    """The base class of the public `Log`, by which lower layers recognize and unwrap one."""

    def __init__(self, view: View) -> None:
        self._view: View = view.with_log_factory(type(self))

    def __len__(self) -> int:
        return len(self._view)


def is_log(value: object) -> TypeIs[LogHandle]:
    return isinstance(value, LogHandle)


def get_view[L: LogHandle](log: L) -> View[L]:
    """Return the current view of `log`."""
    return cast(View[L], log._view)


def cache_per_view[Result](analysis: Callable[[View], Result]) -> Callable[[View], Result]:
    """Cache the result of `analysis` on each view, which is immutable."""

    @wraps(analysis)
    def get_cached_result(view: View) -> Result:
        if analysis not in view.cache:
            view.cache[analysis] = analysis(view)
        result: Result = view.cache[analysis]
        return result

    return get_cached_result


def _read_frozen_columns(
    log_index: LogIndex, rows: Rows, specs: Mapping[Key, TensorSpec], keys: list[Key]
) -> dict[Key, Array]:
    return freeze_columns(log_index.read(rows, {key: specs[key] for key in keys}))


def _read_bounded[Value](
    log_index: LogIndex,
    rows: Rows,
    keys: Iterable[Key],
    read: Callable[[list[Key]], Mapping[Key, Value]],
) -> Mapping[Key, Value]:
    if log_index.is_large(rows):
        return LazyColumnMapping(keys, partial(_read_column, read))
    return read(list(keys))


def _read_column[Value](read: Callable[[list[Key]], Mapping[Key, Value]], key: Key) -> Value:
    return read([key])[key]


def _apply_to_excerpt[Result](
    function: Callable[[View], Result],
    stripped_view: View,
    specs: Mapping[Key, TensorSpec],
    part: tuple[int, Rows, Excerpt],
) -> Result:
    start, rows, excerpt = part
    view = stripped_view.with_log_index(**excerpt.index_fields).with_metadata(
        **excerpt.metadata_fields
    )
    return function(view.select(rows, offset=start, chunk_specs=specs))


def _to_positions(key: Any, count: int) -> Array:
    """Convert a mask or a list of indices to positions. A masked value selects nothing."""
    indices = np.asanyarray(
        None if isinstance(key, tuple) else key.array if isinstance(key, Tensor) else key
    )
    if indices.dtype == bool:
        if indices.ndim and len(indices) == indices.size == count:
            return np.flatnonzero(np.ma.filled(indices, False))
        raise OutOfRangeError(
            f"A mask of shape {indices.shape} does not match {format_count(count, 'observation')}.",
            "It must have one value per observation. Reduce other axes, as in .any(axis=(1, 2)).",
        )
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise OutOfRangeError(
            "A log index must be an integer, a slice, a feature name, a list of integers "
            "or a mask.",
            "To slice a tensor, select it first: log[name][17, 0].",
        )
    indices = np.ma.compressed(indices)
    if (invalid_indices := indices[(indices < -count) | (indices >= count)]).size:
        raise make_position_error(int(invalid_indices[0]), count)
    return indices.astype(np.int64) % max(count, 1)
