"""Columns that are not stored in blocks: each observation's origin, and user-added features."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..arrays.adapters import to_numpy
from ..arrays.column_buffers import allocate_columns, find_missing_rows, freeze_columns, store_rows
from ..arrays.ragged import Ragged
from ..arrays.spec import Array, TensorSpec, promote_specs
from ..arrays.summary import is_real
from ..demangling import demangle_symbol
from ..errors import UsageError
from ..text_formatting import format_count
from .trail import Recorder, Trail


class Labels(NamedTuple):
    """A text column: the distinct names, and each row's index into them, or -1."""

    names: list[str]
    codes: Array

    @classmethod
    def from_indices(cls, all_names: Sequence[str | None], numbers: Array) -> Labels:
        """Return the labels `all_names[numbers]`. None is an unknown name."""
        distinct_numbers, indices = np.unique(numbers, return_inverse=True)
        names: dict[str, int] = {}
        selected_names = (all_names[number] for number in distinct_numbers.tolist())
        codes = [
            -1 if name is None else names.setdefault(name, len(names)) for name in selected_names
        ]
        return cls(list(names), np.array(codes, np.int32)[indices])


@dataclass(frozen=True)
class VirtualColumn:
    """A value for each row of a log, masked where it is unknown."""

    read: Callable[[Array], Any]
    """Maps rows to `Labels` for text, and otherwise to an array."""
    spec: TensorSpec | None = None
    """Set for a column that counts as a feature."""
    is_in_tables: bool = True
    read_for_query: Callable[[Array], Any] | None = None
    """Replaces `read` in a query."""
    to_search_text: Callable[[str], str] = str
    """Returns another spelling of a label, which a query also searches."""
    get_alias: Callable[[str], str | None] = str
    """Returns another spelling of a label, which a query must match in full."""


def build_trail_columns(
    recorders: frozenset[Recorder], trail: Callable[[], Trail]
) -> dict[str, VirtualColumn]:
    """Return the columns that these `recorders` provide."""
    types: dict[str, type] = {"path": str, "line": int} if recorders else {}
    if Recorder.REMARKS in recorders:
        types |= {"caller": str, "callee": str, "inlined": bool, "ambiguous": bool}
    columns = {
        name: VirtualColumn(partial(_read_trail_column, trail, name, value_type))
        for name, value_type in types.items()
    }
    if recorders - {Recorder.REMARKS}:
        times = partial(_read_trail_column, trail, "time", float)
        columns["time"] = VirtualColumn(times, read_for_query=partial(_read_elapsed_seconds, trail))
    return columns


def build_context_column(
    names: Sequence[str], get_context_numbers: Callable[[Array], Array]
) -> VirtualColumn:
    return VirtualColumn(
        lambda rows: Labels.from_indices(names, get_context_numbers(rows)),
        to_search_text=demangle_symbol,
    )


def build_added_column(name: str, values: Any, rows: Array) -> VirtualColumn:
    """Build a feature from a number, array, string or None for each of `rows`."""
    spec, array = _convert_column(name, values)
    if len(array) != len(rows):
        raise UsageError(
            f"The column {name!r} has {format_count(len(array), 'value')}, "
            f"but the log has {format_count(len(rows), 'observation')}."
        )
    distinct, first_positions, indices = np.unique(rows, return_index=True, return_inverse=True)
    repeats = np.flatnonzero(first_positions[indices] != np.arange(len(rows)))
    for position, first in zip(
        repeats.tolist(), first_positions[indices[repeats]].tolist(), strict=True
    ):
        if np.asarray(array[position]).tobytes() != np.asarray(array[first]).tobytes():
            raise UsageError(
                f"Positions {first} and {position} are the same observation, "
                f"so they require the same value of {name!r}."
            )
    return VirtualColumn(
        partial(_gather_rows, spec, distinct, freeze_columns({name: array[first_positions]})[name]),
        spec,
    )


def _convert_column(name: str, values: Any) -> tuple[TensorSpec, Array]:
    if isinstance(values, Ragged):
        values = values.array
    # A pandas column with missing values or text has no numeric array.
    if hasattr(values, "isna") and (values.isna().any(axis=None) or values.dtype.kind == "O"):
        values = values.to_numpy(object, na_value=None) if values.dtype != float else values
    if hasattr(values, "dtype") and getattr(values.dtype, "kind", "") not in ("O", "U", "T"):
        array = _to_numeric_array(name, values)
        if array.ndim:
            return TensorSpec(name, 0, array.shape[1:], array.dtype), array
    elif isinstance(values, Iterable) and not isinstance(values, str):
        return _stack_entries(name, list(values))
    raise UsageError(f"The column {name!r} requires a value for each observation, got a scalar.")


def _stack_entries(name: str, entries: list[Any]) -> tuple[TensorSpec, Array]:
    present_entries = [entry for entry in entries if entry is not None]
    is_text = bool(present_entries) and all(isinstance(entry, str) for entry in present_entries)
    if is_text:
        present_entries = [
            np.frombuffer(entry.encode(errors="replace"), np.uint8) for entry in present_entries
        ]
    shapes = {
        () if isinstance(entry, int | float) else np.shape(entry) for entry in present_entries
    }
    if len(shapes) > 1:
        arrays = [_to_numeric_array(name, entry) for entry in present_entries]
        dtype = np.result_type(*{array.dtype for array in arrays})
        spec = promote_specs([TensorSpec(name, 0, shape, dtype) for shape in shapes])
        stacked_arrays = np.fromiter((array.astype(dtype) for array in arrays), object, len(arrays))
    else:
        stacked_arrays = _to_numeric_array(name, present_entries)
        spec = TensorSpec(name, 0, stacked_arrays.shape[1:], stacked_arrays.dtype)
        if stacked_arrays.dtype.kind == "f" and any(
            isinstance(entry, int) and entry != float(entry) for entry in present_entries
        ):
            raise UsageError(f"No dtype can represent every value of {name!r} exactly.")
    non_null_indices = np.flatnonzero([entry is not None for entry in entries])
    return replace(spec, is_text=is_text), _gather_rows(
        spec, non_null_indices, stacked_arrays, np.arange(len(entries))
    )


def _to_numeric_array(name: str, values: Any) -> Array:
    array = to_numpy(getattr(values, "array", values) if hasattr(values, "axes") else values)[0]
    if not is_real(array.dtype):
        raise UsageError(
            f"The column {name!r} must contain real numbers of up to 64 bits or text, got "
            f"{array.dtype}."
        )
    # As in every format, a boolean is a byte.
    return array.astype(np.uint8) if array.dtype == bool else array


def _gather_rows(spec: TensorSpec, known_rows: Array, values: Array, rows: Array) -> Array:
    """Return `values` at `rows`, masked outside the ascending `known_rows`."""
    indices = known_rows.searchsorted(rows)
    positions = np.flatnonzero(np.append(known_rows, -1)[indices] == rows)
    part = values[indices[positions]]
    has_missing_rows = len(positions) < len(rows) or find_missing_rows(part).any()
    column = allocate_columns({"": spec}, len(rows), [""] if has_missing_rows else [])[""]
    store_rows(column, positions, part)
    return column


def _read_trail_column(
    trail: Callable[[], Trail], name: str, value_type: type, rows: Array
) -> Array | Labels:
    """Read a field of each row's primary event, or the time of its first event."""
    loaded_trail = trail()
    events = (
        next(iter(loaded_trail.get_events(row)), None)
        if name == "time"
        else loaded_trail.get_primary_event(row)
        for row in rows.tolist()
    )
    values = [event.get_column_value(name) if event else None for event in events]
    if value_type is str:
        return Labels.from_indices(values, np.arange(len(rows)))
    filled_values: Array = np.array([value or 0 for value in values], value_type)
    return np.ma.MaskedArray(filled_values, np.array([value is None for value in values], bool))


def _read_elapsed_seconds(trail: Callable[[], Trail], rows: Array) -> Array:
    seconds = trail().get_elapsed_by_row(rows) / 1e6
    return np.ma.MaskedArray(seconds, np.isnan(seconds))
