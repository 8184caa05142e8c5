"""The tensors of two aligned views, read in pairs with their dtype semantics restored."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from ...arrays.column_buffers import find_missing_rows
from ...arrays.quantization import dequantize_array
from ...arrays.ragged import iter_uniform_groups
from ...arrays.slabs import iter_flat_slabs
from ...arrays.spec import Array, FeatureInfo
from ...core.catalog import Key
from ...core.view import View
from ...formats.armnn import FLAT_AXES
from .inputs import is_in_memory

MIN_STREAMED_BYTES = 4 << 20
# A chunk is split while it has this many times the columns of its first observation.
MAX_COLUMN_RATIO = 32


class Operand(NamedTuple):
    """One side's tensor, in one observation or in several."""

    shape: tuple[int, ...]
    """The shape in each observation."""
    dtype: np.dtype[Any]
    info: FeatureInfo
    iter_slabs: Callable[[], Iterator[Array]]
    """Yields the stored values in order, in flat slabs."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_inexact(self) -> bool:
        return self.dtype.kind in "fc" or self.info.scale is not None

    @property
    def time_dtype(self) -> np.dtype[Any] | None:
        """The datetime64 or timedelta64 dtype that the stored integers represent, if any."""
        type_name = self.info.original_type
        is_time = type_name.startswith(("datetime64", "timedelta64")) and self.dtype == np.int64
        return np.dtype(type_name) if is_time else None

    def dequantize(self, stored: Array) -> Array:
        """Return the real numbers that `stored` values represent."""
        if self.info.scale is None:
            return stored
        # Another file's dtype may have promoted this file's integers to floats.
        if stored.dtype.kind == "f":
            return (stored - self.info.offset).astype(np.float32) * np.float32(self.info.scale)
        return dequantize_array(stored, self.info.scale, self.info.offset, None)

    def take(self, flat_indices: Array) -> Array:
        """Return the dequantized values at `flat_indices`, reading one slab at a time."""
        values, start = np.ma.masked_all(flat_indices.shape, self.dtype), 0
        for slab in self.iter_slabs():
            is_inside = (flat_indices >= start) & (flat_indices < start + slab.size)
            values[is_inside] = slab[flat_indices[is_inside] - start]
            if (start := start + slab.size) > flat_indices.max(initial=0):
                break
        return self.dequantize(values if np.ma.is_masked(values) else np.asarray(values))

    def read_array(self) -> Array:
        slabs = [np.empty(0, self.dtype), *self.iter_slabs()]
        join: Any = np.ma.concatenate if any(map(np.ma.is_masked, slabs)) else np.concatenate
        return self.dequantize(join(slabs).reshape(self.shape))


class OperandPair(NamedTuple):
    """A side is None if these observations lack the tensor."""

    name: str
    positions: Array
    """The positions of the observations in the reference."""
    reference: Operand | None
    other: Operand | None


@dataclass(frozen=True)
class AlignedViews:
    """Two views, and the positions in each of the observations that are paired."""

    reference: View
    other: View
    positions: Array
    other_positions: Array
    names: dict[str, str]
    """The other's name for each of the reference's tensors that it has."""

    def get_operands(self, name: str, position: int) -> tuple[Operand, Operand]:
        """Return both sides of tensor `name` in the reference's observation `position`."""
        other_position = int(self.other_positions[self.positions.searchsorted(position)])
        return align_operands(
            _get_operand(self.reference, position, name),
            _get_operand(self.other, other_position, self.names[name]),
        )

    def iter_pairs(self) -> Iterator[OperandPair]:
        """Yield every tensor of every paired observation that has it on either side."""
        if self.names:
            for start, stop in self._selections[0].compute_chunk_bounds():
                yield from self._iter_chunk_pairs(start, stop)

    @cached_property
    def _selections(self) -> list[View]:
        return [
            _select_positions(self.reference, self.positions),
            _select_positions(self.other, self.other_positions),
        ]

    @cached_property
    def _keys(self) -> dict[str, tuple[Key, Key]]:
        return {
            name: (self.reference.get_key(name), self.other.get_key(other_name))
            for name, other_name in self.names.items()
        }

    @cached_property
    def _names_by_key(self) -> list[dict[Key, list[str]]]:
        """For each side. A tied weight of the other has several names in the reference."""
        tables: list[dict[Key, list[str]]] = [{}, {}]
        for name, keys in self._keys.items():
            for table, key in zip(tables, keys, strict=True):
                table.setdefault(key, []).append(name)
        return tables

    def _iter_chunk_pairs(self, start: int, stop: int) -> Iterator[OperandPair]:
        chunks = [view.select(view.rows[start:stop]) for view in self._selections]
        if any(map(_is_heterogeneous, chunks)):
            yield from self._iter_chunk_pairs(start, midpoint := (start + stop) // 2)
            yield from self._iter_chunk_pairs(midpoint, stop)
            return
        names = {
            name: None
            for chunk, table in zip(chunks, self._names_by_key, strict=True)
            for key in chunk.specs
            for name in table.get(key, ())
        }
        streamed_names = {name: None for name in names if self._can_stream(chunks, name)}
        for name in streamed_names:
            for index in range(start, stop):
                position = int(self.positions[index])
                reference = _find_operand(self.reference, position, name)
                other = _find_operand(
                    self.other, int(self.other_positions[index]), self.names[name]
                )
                yield OperandPair(name, self.positions[index : index + 1], reference, other)
        for group in self._group_names(
            chunks, [name for name in names if name not in streamed_names]
        ):
            yield from self._iter_column_pairs(chunks, group, self.positions[start:stop])

    def _can_stream(self, chunks: Sequence[View], name: str) -> bool:
        """Return whether tensor `name` is better read in slabs than as a column."""
        return any(
            is_in_memory(chunk)
            or (key in chunk.specs and chunk.specs[key].nbytes >= MIN_STREAMED_BYTES)
            for chunk, key in zip(chunks, self._keys[name], strict=True)
        )

    def _group_names(self, chunks: Sequence[View], names: list[str]) -> list[list[str]]:
        """Split `names` into groups whose columns fit in memory together."""
        groups: dict[tuple[int | None, ...], list[str]] = {}
        group_numbers = [
            {
                key: number
                for number, keys in enumerate(chunk.group_keys(chunk.specs))
                for key in keys
            }
            for chunk in chunks
        ]
        for name in names:
            numbers = map(dict.get, group_numbers, self._keys[name], strict=True)
            groups.setdefault(tuple(numbers), []).append(name)
        return list(groups.values())

    def _iter_column_pairs(
        self, chunks: Sequence[View], names: Sequence[str], positions: Array
    ) -> Iterator[OperandPair]:
        columns: dict[Any, Array] = {}
        for side, chunk in enumerate(chunks):
            keys = {name: key for name in names if (key := self._keys[name][side]) in chunk.specs}
            by_key = chunk.read(keys.values())
            columns |= {(side, name): by_key[key] for name, key in keys.items()}
        uniform_groups: Any = iter_uniform_groups(columns, len(positions))
        for indices, uniform_columns in uniform_groups:
            for name in names:
                sides = [uniform_columns.get((side, name)) for side in (0, 1)]
                infos = [
                    _get_feature_info(chunk, own_name)
                    for chunk, own_name in zip(chunks, (name, self.names[name]), strict=True)
                ]
                yield from _split_by_presence(name, positions[indices], sides, infos)


def align_operands(reference: Operand, other: Operand) -> tuple[Operand, Operand]:
    """Return the operands with a common time unit, and a common shape if one side has none."""
    units = reference.time_dtype, other.time_dtype
    if units[0] is not None and units[1] is not None and units[0].kind == units[1].kind:
        # Durations in months or years have no common unit with shorter ones.
        with suppress(TypeError):
            common_unit = np.promote_types(units[0], units[1])
            reference, other = (
                _convert_time_unit(side, common_unit) for side in (reference, other)
            )
    if reference.size == other.size and (other.size == 1 or other.info.axes == FLAT_AXES):
        return reference, other._replace(shape=reference.shape)
    if reference.size == other.size and reference.info.axes == FLAT_AXES:
        return reference._replace(shape=other.shape), other
    return reference, other


def zip_slabs(first: Iterable[Array], second: Iterable[Array]) -> Iterator[tuple[Array, Array]]:
    """Yield slabs of equal length from two streams that have the same total length."""
    slabs, pending = iter(second), np.empty(0)
    for slab in first:
        while len(slab):
            pending = pending if len(pending) else next(slabs)
            length = min(len(slab), len(pending))
            yield slab[:length], pending[:length]
            slab, pending = slab[length:], pending[length:]


def _select_positions(view: View, positions: Array) -> View:
    is_prefix = np.array_equal(positions, np.arange(len(positions)))
    return view.select(view.rows[: len(positions)] if is_prefix else view.get_rows(positions))


def _is_heterogeneous(chunk: View) -> bool:
    """Return whether the rows of `chunk` have different scales, or mostly different tensors.

    In the second case, reading every column of every row would take quadratic time.
    """
    if len(chunk) > 1 and chunk.metadata.divergent_features and len(chunk.files) > 1:
        return True
    if len(chunk) == 1 or len(chunk.specs) <= MAX_COLUMN_RATIO:
        return False
    return len(chunk.specs) > MAX_COLUMN_RATIO * len(chunk[:1].specs)


def _split_by_presence(
    name: str, positions: Array, columns: Sequence[Array | None], infos: Sequence[FeatureInfo]
) -> Iterator[OperandPair]:
    """Yield a pair for the observations that have both sides, and one for each side alone."""
    has_reference, has_other = (
        np.zeros(len(positions), bool) if column is None else ~find_missing_rows(column)
        for column in columns
    )
    for presence in (True, True), (True, False), (False, True):
        if (rows := (has_reference == presence[0]) & (has_other == presence[1])).any():
            operands = (
                _make_column_operand(column if rows.all() else column[rows], info)
                if is_present and column is not None
                else None
                for column, info, is_present in zip(columns, infos, presence, strict=True)
            )
            yield OperandPair(name, positions[rows], *operands)


def _get_operand(view: View, position: int, name: str) -> Operand:
    operand = _find_operand(view, position, name)
    assert operand, f"observation {position} has no tensor {name!r}"
    return operand


def _find_operand(view: View, position: int, name: str) -> Operand | None:
    """Return tensor `name` of one observation, or None if the observation lacks it."""
    row = view if len(view) == 1 else view[position : position + 1]
    key, info = view.get_key(name), _get_feature_info(row, name)
    if (spec := row.specs.get(key)) is None:
        return None
    if not spec.ragged and (is_in_memory(view) or spec.nbytes >= MIN_STREAMED_BYTES):
        return _make_operand(spec.shape, spec.dtype, info, partial(row.iter_slabs, 0, key))
    column = row.read([key])[key]
    if find_missing_rows(column)[0]:
        return None
    return _make_column_operand(column[0][np.newaxis] if spec.ragged else column, info)


def _make_column_operand(column: Array, info: FeatureInfo) -> Operand:
    return _make_operand(column.shape[1:], column.dtype, info, partial(iter_flat_slabs, column))


def _make_operand(
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    info: FeatureInfo,
    iter_slabs: Callable[[], Iterator[Array]],
) -> Operand:
    """Return an operand, restoring complex numbers from the pairs of floats that a log stores."""
    if info.original_type.startswith("complex") and shape[-1:] == (2,) and dtype.kind == "f":
        dtype = np.result_type(dtype, np.complex64)
        return Operand(shape[:-1], dtype, info, partial(_iter_complex_slabs, iter_slabs, dtype))
    return Operand(shape, dtype, info, iter_slabs)


def _iter_complex_slabs(
    iter_slabs: Callable[[], Iterator[Array]], dtype: np.dtype[Any]
) -> Iterator[Array]:
    for slab in iter_slabs():
        values = np.ascontiguousarray(slab, np.finfo(dtype).dtype).view(dtype)
        yield np.ma.MaskedArray(values, slab.mask[::2]) if np.ma.is_masked(slab) else values  # type: ignore[attr-defined]


def _convert_time_unit(operand: Operand, dtype: np.dtype[Any]) -> Operand:
    def iter_slabs() -> Iterator[Array]:
        for slab in operand.iter_slabs():
            # A value that would overflow is masked, so that it cannot match.
            integers = np.asarray(slab)
            overflows = np.abs(integers) > limit
            converted_values = np.where(overflows, 0, integers).view(own_dtype).astype(dtype)
            yield np.ma.MaskedArray(
                converted_values.view(np.int64), np.ma.getmask(slab) | overflows
            )

    if (own_dtype := np.dtype(operand.info.original_type)) == dtype:
        return operand
    limit = np.array(np.iinfo(np.int64).max).view(dtype).astype(own_dtype).view(np.int64)
    return operand._replace(info=FeatureInfo(dtype.name), iter_slabs=iter_slabs)


def _get_feature_info(view: View, name: str) -> FeatureInfo:
    """Return the attributes of feature `name` in the file of the first row of `view`."""
    return view.get_feature_info(name, int(view.rows[0])) or FeatureInfo()
