"""Read thousands of scalar features as one matrix, with no Python call per feature and block."""

from collections.abc import Sequence
from functools import cache
from typing import Protocol, runtime_checkable

import numpy as np

from ..arrays.spec import Array, Schema
from .index import to_row_array
from .view import View


@runtime_checkable
class ScalarBlock(Protocol):
    """A block that decodes many scalar slots at once."""

    def read_scalars(self, slots: Array, rows: slice | Array) -> Array:
        """Return a matrix with a row for each of `slots` and a column for each of `rows`."""


def find_positions_with(view: View, names: Sequence[str]) -> Array:
    """Return the positions whose schema has any of the features `names`, without reading values."""
    index = view.log_index
    has_any = cache(lambda schema: not index.get_slots(schema).keys().isdisjoint(names))
    flags = np.full(len(view), not index.added_columns.keys().isdisjoint(names))
    for block, _, positions in index.split_by_block(view.rows) if names else ():
        if has_any(block.schema):
            flags[positions] = True
    return np.flatnonzero(flags)


def read_scalar_table(view: View, names: Sequence[str]) -> Array:
    """Return a float64 matrix of shape (len(names), len(view)), masked where values are missing."""
    index = view.log_index

    @cache
    def find_slots(schema: Schema) -> tuple[Array, Array]:
        slots = index.get_slots(schema)
        pairs = [(number, slots[name]) for number, name in enumerate(names) if name in slots]
        name_numbers, slot_numbers = np.array(pairs, np.int64).reshape(-1, 2).T
        return name_numbers, slot_numbers

    # Observations are the major axis here, so that each block fills contiguous memory.
    values = np.zeros((len(view), len(names)))
    is_missing, all_positions = np.ones(values.shape, bool), np.arange(len(view))
    for block, rows, positions in index.split_by_block(view.rows):
        name_numbers, slots = find_slots(block.schema)
        if not len(slots):
            continue
        if isinstance(block, ScalarBlock):
            part = block.read_scalars(slots, rows)
        else:
            part = np.ma.stack([column.ravel() for column in block.read(slots.tolist(), rows)])
        cells = all_positions[positions, np.newaxis], name_numbers
        values[cells], is_missing[cells] = part.T, np.ma.getmaskarray(part).T
    table: Array = np.ma.MaskedArray(values.T, is_missing.T)
    for number, name in enumerate(names):
        if column := index.added_columns.get(name):
            table[number] = column.read(to_row_array(view.rows)).ravel()
    return table
