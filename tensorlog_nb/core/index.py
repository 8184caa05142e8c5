"""The index of a log: which block contains each observation. Values are read on demand."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..arrays.column_buffers import allocate_columns, find_missing_rows, store_rows
from ..arrays.slabs import iter_flat_slabs
from ..arrays.spec import Array, Schema, TensorSpec, promote_specs
from ..arrays.tensor import TensorOrigin
from ..errors import OutOfRangeError, Problem
from ..runtime.executor import LOCAL_EXECUTOR
from .catalog import Catalog, Field, Key, find_mixed_kinds
from .columns import VirtualColumn
from .skipped import SkippedData
from .trail import LazyTrail, Recorder, Trail

READAHEAD_BYTES = 64 << 10
READAHEAD_BLOCKS = 8
THREADED_BYTES = 4 << 20
LARGE_BYTES = 32 << 20
GROUP_BYTES = 128 << 20

type Rows = range | Array
"""Row indices in a log. A range always has step 1."""


class Block(Protocol):
    """Consecutive observations of one schema, few enough to be decoded together."""

    schema: Schema
    nbytes: int

    def __len__(self) -> int: ...

    def read(self, slots: Sequence[int], rows: slice | Array) -> list[Array]:
        """Return an array per slot with an entry per row, masked where a row has no value."""


class OnDemandBlock:
    """A block of one observation of any size, such as a checkpoint, read slot by slot."""

    def iter_slabs(self, slot: int) -> Iterator[Array]:
        """Yield the values of `slot` in the same slabs as `iter_flat_slabs`."""
        raise NotImplementedError


class LogFile(NamedTuple):
    path: str
    name: str
    """Its path relative to the root of the corpus."""
    format: str
    nbytes: int
    compression: str | None
    real_paths: Sequence[str]
    is_module: bool = True
    """False for a shard of a trace, which contains parts of many modules."""

    def concatenate(self, next_part: LogFile) -> LogFile:
        """Merge with `next_part`, for a module that was saved in parts."""
        paths = (*self.real_paths, *next_part.real_paths)
        return self._replace(nbytes=self.nbytes + next_part.nbytes, real_paths=paths)


class BlockSelection(NamedTuple):
    """The part of a selection that is in one block."""

    block: Block
    rows_in_block: slice | Array
    positions: slice | Array


class IndexedSpan(Protocol):
    """A byte range of a file that was indexed."""

    @property
    def start(self) -> int: ...
    @property
    def end(self) -> int: ...
    @property
    def digest(self) -> int: ...

    def read(self) -> bytes:
        """Return the bytes that were indexed, or raise if they have changed."""


@dataclass(frozen=True, eq=False, repr=False)
class LogIndex:
    files: Sequence[LogFile]
    file_starts: Sequence[int]
    """The first context of each file."""
    context_starts: Sequence[int]
    """The first row of each context."""
    schemas: Sequence[Schema]
    blocks: Sequence[Block]
    problems: Sequence[Problem] = ()
    ignored_file_count: int = 0
    """The number of files in its directories that are not logs."""
    lazy_trail: LazyTrail = field(default_factory=LazyTrail)
    added_columns: Mapping[Key, VirtualColumn] = field(default_factory=dict)
    """Features that are not in any block, or a replacement for the score."""
    unread_paths: Sequence[str] = ()
    """The files of a corpus that could not be read at all."""
    spans: Sequence[IndexedSpan] = ()
    """For a single file, every range that was indexed, in order."""
    stamp: tuple[int, ...] = ()
    """For a single file, its size and modification time when it was read."""
    skipped: Sequence[SkippedData] = ()
    """The files and entries that may contain tensors but were not loaded."""

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the fields, and the one cached value that takes a pass over the blocks."""
        return {
            name: getattr(self, name)
            for name in (*(index_field.name for index_field in fields(self)), "_split_keys")
        }

    def with_changes(self, **changes: Any) -> LogIndex:
        """Return a copy with `changes`, whose columns keep their keys."""
        log_index = replace(self, **changes)
        vars(log_index)["_split_keys"] = self._split_keys
        return log_index

    def __len__(self) -> int:
        return int(self._block_bounds[-1])

    @property
    def recorders(self) -> frozenset[Recorder]:
        """The recorders of the trail, or none without one."""
        return self.lazy_trail.recorders

    @property
    def trail(self) -> Trail:
        return self.lazy_trail()

    @cached_property
    def origin(self) -> TensorOrigin:
        paths = [path for file in self.files for path in file.real_paths]
        return TensorOrigin([*paths, *self.unread_paths], self.problems)

    @cached_property
    def context_bounds(self) -> Array:
        return np.append(np.array(self.context_starts, np.int64), len(self))

    def get_context_numbers(self, rows: int | Array) -> Array:
        return np.asarray(self.context_bounds.searchsorted(rows, "right") - 1)

    @cached_property
    def file_bounds(self) -> Array:
        return self.context_bounds[[*self.file_starts, -1]]

    @cached_property
    def file_names(self) -> list[str]:
        return [file.name for file in self.files]

    @cached_property
    def paths_by_name(self) -> dict[str, str]:
        return {file.name: file.path for file in self.files}

    def get_file_numbers(self, rows: int | Array) -> Array:
        return np.asarray(self.file_bounds.searchsorted(rows, "right") - 1)

    def get_file(self, row: int) -> LogFile:
        return self.files[int(self.get_file_numbers(row))]

    @cached_property
    def context_files(self) -> Array:
        return np.arange(len(self.files)).repeat(
            np.diff([*self.file_starts, len(self.context_starts)])
        )

    @property
    def split_feature_names(self) -> list[str]:
        """The features that are two columns, since no dtype represents all values."""
        names = (key for key, is_due_to_values in self._split_keys.items() if is_due_to_values)
        return [name if isinstance(name, str) else "the score" for name in names]

    def get_slots(self, schema: Schema) -> Mapping[Key, int]:
        """Return the slot of each column that the blocks with `schema` contain."""
        return self._catalog.slots[schema]

    def get_specs(self, rows: Rows | None) -> dict[Key, TensorSpec]:
        """Return the specs of the columns that `rows` have, or with None, of the whole log."""
        schemas: Collection[Schema] = self._catalog.slots
        if len(schemas) > 1 and rows is not None and len(rows):
            schemas = dict.fromkeys(
                selection.block.schema for selection in self.split_by_block(rows)
            )
        specs = self._catalog.get_specs(tuple(schemas))
        if not self.added_columns:
            return specs
        added_specs: dict[Key, TensorSpec] = {
            name: column.spec for name, column in self.added_columns.items() if column.spec
        }
        # The score stays last.
        return dict(
            sorted({**specs, **added_specs}.items(), key=lambda item: item[0] is Field.SCORE)
        )

    def split_by_block(self, rows: Rows) -> list[BlockSelection]:
        """Group `rows` by block, in file order."""
        if not len(rows):
            return []
        if isinstance(rows, range):
            return self._split_range_by_block(rows)
        order = None if is_ascending(rows) else np.argsort(rows, kind="stable")
        sorted_rows = rows if order is None else rows[order]
        boundaries = sorted_rows.searchsorted(self._block_bounds)
        selections = []
        for number in np.flatnonzero(np.diff(boundaries)).tolist():
            span = slice(int(boundaries[number]), int(boundaries[number + 1]))
            in_block = sorted_rows[span] - self._block_bounds[number]
            positions = span if order is None else order[span]
            selections.append(BlockSelection(self.blocks[number], in_block, positions))
        return selections

    def find_blocks(self, rows: Rows) -> list[tuple[Block, int]]:
        """Return the blocks that contain any of `rows`, each with its first row."""
        numbers: Iterable[int]
        if isinstance(rows, range) and rows:
            first, last = self._block_bounds.searchsorted([rows[0], rows[-1]], "right").tolist()
            numbers = range(first - 1, last)
        else:
            numbers = np.unique(self._block_bounds.searchsorted(rows, "right") - 1).tolist()
        return [(self.blocks[number], int(self._block_bounds[number])) for number in numbers]

    def read(self, rows: Rows, specs: Mapping[Key, TensorSpec]) -> dict[Key, Array]:
        """Read the columns of `specs` into new arrays, with an entry for each of `rows`.

        A column that some row may lack is masked. A ragged column contains arrays, or None.
        """
        stored_specs = {key: spec for key, spec in specs.items() if key not in self.added_columns}
        selections = self.split_by_block(rows) if stored_specs else []
        columns = allocate_columns(
            stored_specs, len(rows), self.find_nullable_keys(selections, stored_specs)
        )

        def read_selection(selection: BlockSelection) -> None:
            slots = self._catalog.slots[selection.block.schema]
            keys = [key for key in columns if key in slots]
            parts = selection.block.read([slots[key] for key in keys], selection.rows_in_block)
            for key, part in zip(keys, parts, strict=True):
                if self.is_on_demand and _has_same_form(columns[key], part):
                    # The array is new, so a copy would only double the memory.
                    columns[key] = part
                else:
                    store_rows(columns[key], selection.positions, part)

        is_small = sum(selection.block.nbytes for selection in selections) < THREADED_BYTES
        for _ in (
            map(read_selection, selections)
            if is_small
            else LOCAL_EXECUTOR.map("Reading", read_selection, selections)
        ):
            pass
        if len(columns) == len(specs):
            return columns
        return {
            key: columns[key]
            if key in columns
            else self.added_columns[key].read(to_row_array(rows))
            for key in specs
        }

    def is_large(self, rows: Rows) -> bool:
        """Return whether `rows` should, and can, be read one column at a time."""
        if not self.is_on_demand:
            return False
        return sum(selection.block.nbytes for selection in self.split_by_block(rows)) > LARGE_BYTES

    @cached_property
    def is_on_demand(self) -> bool:
        return all(isinstance(block, OnDemandBlock) for block in self.blocks)

    def group_keys(self, rows: Rows, specs: Mapping[Key, TensorSpec]) -> list[list[Key]]:
        """Split the keys of `specs` into groups of columns that fit in memory together."""
        if not self.is_large(rows):
            return [list(specs)]
        groups: list[list[Key]] = []
        group_nbytes = GROUP_BYTES
        for key, spec in specs.items():
            group_nbytes += spec.nbytes * len(rows)
            if group_nbytes > GROUP_BYTES:
                groups.append([])
                group_nbytes = spec.nbytes * len(rows)
            groups[-1].append(key)
        return groups

    def iter_slabs(self, row: int, key: Key) -> Iterator[Array]:
        """Yield one row's tensor in flat slabs, or nothing if the row lacks the tensor."""
        block = self.blocks[int(self._block_bounds.searchsorted(row, "right")) - 1]
        slot = self._catalog.slots[block.schema].get(key)
        if isinstance(block, OnDemandBlock) and slot is not None and key not in self.added_columns:
            yield from block.iter_slabs(slot)
        elif spec := self.get_specs(rows := range(row, row + 1)).get(key):
            column = self.read(rows, {key: spec})[key]
            if not find_missing_rows(column)[0]:
                yield from iter_flat_slabs(np.asarray(column[0]))

    def find_nullable_keys(
        self, selections: Iterable[BlockSelection], keys: Collection[Key]
    ) -> set[Key]:
        """Return the keys of the columns in which some row may have no value."""
        nullable_keys: set[Key] = {Field.SCORE}
        for schema in {selection.block.schema for selection in selections}:
            slots = self._catalog.slots[schema]
            nullable_keys |= {key for key in keys if key not in slots or slots[key] in schema.gaps}
        return nullable_keys

    def get_readahead_rows(self, row: int) -> range:
        """Return the rows around `row` that are cheap to read together with it."""
        row_bytes = sum(spec.nbytes for spec in self.get_specs(None).values())
        count = max(1, READAHEAD_BYTES // row_bytes)
        rows = range(len(self))[row - row % count :][:count]
        block = int(self._block_bounds.searchsorted(row, "right"))
        nearby_bounds = self._block_bounds[
            max(0, block - READAHEAD_BLOCKS) : block + READAHEAD_BLOCKS
        ]
        return range(max(rows.start, nearby_bounds[0]), min(rows.stop, nearby_bounds[-1]))

    @cached_property
    def _catalog(self) -> Catalog:
        return Catalog(list(dict.fromkeys(self.schemas)), self._split_keys)

    @cached_property
    def _split_keys(self) -> dict[Key, bool]:
        """The keys whose dtype kinds cannot share a column, and whether values are the cause."""
        split_keys: dict[Key, bool] = {}
        for key, uses in find_mixed_kinds(tuple(dict.fromkeys(self.schemas))).items():
            specs = [spec for _, _, spec in uses]
            wide_slots = {schema: slot for schema, slot, spec in uses if _is_64_bit_integer(spec)}
            limit = 2**53 if promote_specs(specs).dtype.kind == "f" else 2**63 - 1
            if len({schema for schema, _, _ in uses}) < len(uses):
                split_keys[key] = False
            elif len({spec.is_text for spec in specs}) > 1 or any(
                _find_max_magnitude(block, wide_slots[block.schema]) > limit
                for block in self.blocks
                if block.schema in wide_slots
            ):
                split_keys[key] = True
        return split_keys

    @cached_property
    def _block_bounds(self) -> Array:
        return np.array([0, *accumulate(map(len, self.blocks))], np.int64)

    def _split_range_by_block(self, rows: range) -> list[BlockSelection]:
        first, last = self._block_bounds.searchsorted([rows[0], rows[-1]], "right").tolist()
        selections = []
        for number in range(first - 1, last):
            block, base = self.blocks[number], int(self._block_bounds[number])
            start, stop = max(rows.start, base), min(rows.stop, base + len(block))
            positions = slice(start - rows.start, stop - rows.start)
            selections.append(BlockSelection(block, slice(start - base, stop - base), positions))
        return selections


def _has_same_form(column: Array, part: Array) -> bool:
    return type(column) is type(part) and (column.dtype, column.shape) == (part.dtype, part.shape)


def _is_64_bit_integer(spec: TensorSpec) -> bool:
    return spec.dtype.kind != "f" and spec.dtype.itemsize == 8


def _find_max_magnitude(block: Block, slot: int) -> int:
    """Return the largest magnitude of the integers in `slot`."""
    (column,) = block.read([slot], slice(None))
    parts = [entry for entry in column if entry is not None] if column.dtype == object else [column]
    unmasked_parts = (np.ma.compressed(part) for part in parts)
    return max(
        (max(int(e.max(initial=0)), -int(e.min(initial=0))) for e in unmasked_parts), default=0
    )


def is_ascending(rows: Rows) -> bool:
    return isinstance(rows, range) or bool((rows[:-1] <= rows[1:]).all())


def slice_rows(rows: Rows, key: slice) -> Rows:
    """Apply a user's slice `key` to `rows`, with a clear error if it is invalid."""
    try:
        return rows[key]
    except ValueError:
        raise OutOfRangeError("The step of a slice cannot be 0.") from None
    except TypeError:
        slice_text = ":".join(
            "" if end is None else repr(end) for end in (key.start, key.stop, key.step)
        )
        raise OutOfRangeError(
            f"Slice indices must be integers or None, got [{slice_text.removesuffix(':')}].",
            "To divide a length, use //.",
        ) from None


def to_row_array(rows: Rows) -> Array:
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows
