"""Filtering features by name, dtype, size or time, and trace events by time."""

import fnmatch
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays.spec import TensorSpec
from ..core.catalog import Features
from ..core.index import to_row_array
from ..core.trail import TraceEvent, get_tensor_name
from ..core.view import View
from ..errors import UnknownNameError, UsageError
from ..formats.llvm.syntax import DTYPES
from .units import parse_memory_interval, parse_seconds_interval


def find_events_in_interval(view: View, interval: str) -> list[TraceEvent]:
    """Return the events in `interval`, timed from the first event of the whole log."""
    require_times(view)
    contains = parse_seconds_interval(interval).contains
    get_elapsed = view.trail.get_elapsed_microseconds
    return [event for event in view.events if contains(get_elapsed(event) / 1e6)]


def require_times(view: View) -> None:
    if view.trail.start_time is None:
        raise UsageError("This log has no times.", "TensorFlow dumps and tl.Writer record them.")


SORT_KEYS: dict[str, Callable[[str, TensorSpec], Any]] = {
    "file": lambda name, spec: 0,
    "name": lambda name, spec: name.casefold(),
    "type": lambda name, spec: (spec.dtype.kind, spec.dtype.itemsize),
    "shape": lambda name, spec: spec.shape,
    "size": lambda name, spec: spec.nbytes,
}


def filter_features(
    features: Features, pattern: str, dtype: str, size: str, sort: str, reverse: bool
) -> Features:
    if sort.lower() not in SORT_KEYS:
        raise UnknownNameError.from_known_names("order", sort, SORT_KEYS)
    matches_name, matches_dtype = make_name_predicate(pattern), _make_dtype_predicate(dtype)
    interval = parse_memory_interval(size or ">=0")
    selected_items = [
        (name, spec)
        for name, spec in features.items()
        if matches_name(name) and matches_dtype(spec) and interval.contains(spec.nbytes)
    ]
    selected_items.sort(key=lambda item: SORT_KEYS[sort.lower()](*item))
    return Features(dict(reversed(selected_items) if reverse else selected_items), features.info)


def find_features_in_interval(view: View, interval: str) -> Features:
    events = find_events_in_interval(view, interval)
    full_observations = view[
        np.isin(
            to_row_array(view.rows), [event.row for event in events if not get_tensor_name(event)]
        )
    ]
    names = {get_tensor_name(event) for event in events} | set(
        full_observations.features if len(full_observations) else ()
    )
    # The counts of a health mode are named TENSOR.COUNT.
    selected_names = (
        name
        for name, spec in view.features.items()
        if {name, spec.name, name.rpartition(".")[0] or name} & names
    )
    return Features({name: view.features[name] for name in selected_names}, view.features.info)


def make_name_predicate(pattern: str) -> Callable[[str], object]:
    """Return a case-insensitive test for a substring, a glob or a regular expression."""
    if re.search(r"[\\^$+|({]|\.\*", pattern):
        expression = pattern
    elif re.search(r"[*?[]", pattern):
        expression = rf"\A{fnmatch.translate(pattern)}"
    else:
        expression = re.escape(pattern)
    search = compile_pattern(expression, pattern, re.IGNORECASE).search
    return lambda name: pattern in name or search(name)


def compile_pattern(expression: str, user_pattern: str, flags: int = 0) -> re.Pattern[str]:
    try:
        return re.compile(expression, flags)
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(f"In the pattern {user_pattern}: {error}.") from None


def _make_dtype_predicate(dtype_filter: str) -> Callable[[TensorSpec], bool]:
    dtypes_by_alias = {name: {dtype.name} for name, dtype in DTYPES.items()}
    dtypes_by_alias |= {dtype.name: {dtype.name} for dtype in DTYPES.values()}
    dtypes_by_alias["float16"] = {"float16"}
    for family in ("", "float", "int", "uint"):
        dtypes_by_alias[family] = {
            name for dtypes in dtypes_by_alias.values() for name in dtypes if family in name
        }
    aliases = [alias.strip().lower() for alias in dtype_filter.split(",")]
    for alias in aliases:
        if alias not in dtypes_by_alias:
            raise UnknownNameError.from_known_names(
                "type", alias, filter(None, reversed(dtypes_by_alias))
            )
    return lambda spec: (
        not dtype_filter or any(spec.dtype.name in dtypes_by_alias[alias] for alias in aliases)
    )
