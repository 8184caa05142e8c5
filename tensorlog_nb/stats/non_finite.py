"""Locate a log's NaNs and infinities, in chronological order.

A log records them in its values, in the statistics of tensors, or in the events of its trail.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

import numpy as np

from ..arrays.spec import Array
from ..core.advisors import get_roles
from ..core.catalog import Key
from ..core.index import to_row_array
from ..core.index_columns import LOSS, read_index_columns, sort_chronologically
from ..core.trail import OriginEvent, Phase, Recorder, TensorEvent
from ..core.view import View, cache_per_view
from ..errors import UnknownNameError
from .cells import find_first_where, find_positions_where
from .layers import (
    find_sampled_positions,
    get_feature_names,
    get_statistic_features,
    get_summarized_tensors,
    read_statistic_table,
)
from .sketches import compute_sketches

type NonFiniteName = Literal["nan", "inf"]

_PREDICATES: dict[NonFiniteName, Callable[[Array], Array]] = {"nan": np.isnan, "inf": np.isinf}
_PHASE_ORDER = {phase: order for order, phase in enumerate(Phase)}
_PHASE_ORDER[Phase.BETWEEN] = _PHASE_ORDER[Phase.FORWARD]


class NonFiniteTensor(NamedTuple):
    """A tensor that contains NaNs, or one that contains infinities."""

    name: str
    total: int
    row: int
    """The first observation in which it contains one."""
    time: int
    """That observation's entry in `IndexColumns.times`."""
    order: int
    """The tensor's index among the tensors of an observation."""
    element: tuple[int, ...] = ()
    """The index of the first such element, if the values were stored."""

    @property
    def sort_key(self) -> tuple[int, int]:
        return self.time, self.order


def find_non_finite_tensors(view: View, kind: NonFiniteName) -> list[NonFiniteTensor]:
    """Return the tensors that contain `kind`, by time and then in the order of writing."""
    return _find_nan_tensors(view) if kind == "nan" else _find_inf_tensors(view)


@cache_per_view
def get_non_finite_events(view: View) -> list[TensorEvent]:
    """Return the events that count a NaN or an infinity, in chronological order."""
    if not view.recorders & {Recorder.DUMP, Recorder.WATCH}:
        return []
    events = [e for e in view.events if isinstance(e, TensorEvent) and (e.nan_count or e.inf_count)]
    if not events or (index := read_index_columns(view)).ranks is None:
        return events
    order_by_tensor = {name: order for order, name in enumerate(get_summarized_tensors(view))}
    positions, entries_by_rank = index.get_positions([e.row for e in events]), defaultdict(list)
    for event, position in zip(events, positions.tolist(), strict=True):
        # Within a step, a collective spreads a NaN only to later phases and layers of other ranks.
        phase = _PHASE_ORDER[event.phase] if isinstance(event, OriginEvent) else 0
        key = index.times[position], phase, order_by_tensor.get(event.tensor, 0)
        entries_by_rank[index.ranks[position]].append((key, event))
    return [event for _, event in heapq.merge(*entries_by_rank.values(), key=lambda e: e[0])]


def get_event_count(event: TensorEvent, kind: NonFiniteName) -> int:
    return event.nan_count if kind == "nan" else event.inf_count


def get_event_subject(event: TensorEvent) -> str:
    """Return the event's tensor, or its module if the call raised before it had an output."""
    return event.tensor or event.name


@cache_per_view
def find_non_finite_positions(view: View) -> Array:
    """Return the ascending positions of the observations that contain a NaN or an infinity."""
    return np.union1d(*(find_positions_containing(view, kind) for kind in _PREDICATES))


def find_positions_containing(
    view: View, kind: NonFiniteName, names: Container[str] | None = None
) -> Array:
    """Return the positions at which any tensor, or one of `names`, contains `kind`."""
    tensors = find_non_finite_tensors(view, kind)
    selected_names = {tensor.name for tensor in tensors if names is None or tensor.name in names}
    events = (e for e in get_non_finite_events(view) if get_event_subject(e) in selected_names)
    flags = np.isin(to_row_array(view.rows), [e.row for e in events if get_event_count(e, kind)])
    if numbers := [
        n for n, name in enumerate(get_summarized_tensors(view)) if name in selected_names
    ]:
        flags[find_sampled_positions(view)] |= _read_counts(view, kind, numbers).any(0)
    if keys := [key for key, name in view.names_by_key.items() if name in selected_names]:
        flags[find_positions_where(view, keys, _PREDICATES[kind])] = True
    return np.flatnonzero(flags)


def is_infinity_expected(view: View, name: str) -> bool:
    """Return whether the advisor or the role `infinite` allows infinities in the tensor `name`."""
    if any(name in advisor.infinite_features for advisor in get_roles(view).advisors):
        return True
    return any(_is_match(name, pattern) for pattern in view.metadata.roles.get("infinite", ()))


def validate_infinite_patterns(view: View, patterns: str | Iterable[str]) -> tuple[str, ...]:
    """Return the names or globs of the role `infinite`. Raise if one matches no tensor."""
    pattern_tuple = (patterns,) if isinstance(patterns, str) else tuple(map(str, patterns))
    event_names = (name for e in get_non_finite_events(view) for name in (e.tensor, e.name) if name)
    plain_names = (name for name in view.keys_by_name if name not in get_statistic_features(view))
    names = list(dict.fromkeys([*get_summarized_tensors(view), *plain_names, *event_names]))
    for pattern in pattern_tuple:
        if not any(_is_match(name, pattern) for name in names):
            raise UnknownNameError.from_known_names("tensor", pattern, names)
    return pattern_tuple


def _is_match(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


@cache_per_view
def _find_nan_tensors(view: View) -> list[NonFiniteTensor]:
    return _find_tensors(view, "nan")


@cache_per_view
def _find_inf_tensors(view: View) -> list[NonFiniteTensor]:
    return _find_tensors(view, "inf")


def _find_tensors(view: View, kind: NonFiniteName) -> list[NonFiniteTensor]:
    order_by_name = {name: order for order, name in enumerate(view.names_by_key.values())}
    if any(module.details.recorder == Recorder.WATCH for module in view.metadata.modules):
        # The loss is stored before the layers, but is computed after their outputs.
        gradient_orders = (order for name, order in order_by_name.items() if ".grad." in name)
        order_by_name[LOSS] = next(gradient_orders, len(order_by_name)) - 1
    tensors_by_name: dict[str, NonFiniteTensor] = {}
    for tensor in (
        *_find_in_statistics(view, kind, order_by_name),
        *_find_in_values(view, kind, order_by_name),
        *_find_in_events(view, kind),
    ):
        # Each source may cover different steps.
        previous = tensors_by_name.get(tensor.name, tensor)
        earliest_tensor = tensor if tensor.time < previous.time else previous
        tensors_by_name[tensor.name] = earliest_tensor._replace(
            total=max(tensor.total, previous.total)
        )
    return sorted(tensors_by_name.values(), key=lambda tensor: tensor.sort_key)


def _find_in_values(
    view: View, kind: NonFiniteName, order_by_name: dict[str, int]
) -> Iterator[NonFiniteTensor]:
    totals: dict[Key, int] = {
        key: total
        for key, sketch in compute_sketches(view).items()
        if key not in get_statistic_features(view) and (total := getattr(sketch.extent, kind))
    }
    if not totals:
        return
    sorted_view, index = sort_chronologically(view), read_index_columns(view)
    first_locations = find_first_where(sorted_view, list(totals), _PREDICATES[kind])
    rows = [int(sorted_view.rows[position]) for position, _ in first_locations.values()]
    times = index.times[index.get_positions(rows)].tolist()
    for (key, (_, element)), row, time in zip(first_locations.items(), rows, times, strict=True):
        name = view.names_by_key[key]
        yield NonFiniteTensor(name, totals[key], row, time, order_by_name[name], element)


def _find_in_statistics(
    view: View, kind: NonFiniteName, order_by_name: dict[str, int]
) -> Iterator[NonFiniteTensor]:
    if not (names := get_summarized_tensors(view)):
        return
    index, table = read_index_columns(view), _read_counts(view, kind)
    rms_features = get_feature_names(view, "rms")
    for number in np.flatnonzero(table.any(1)).tolist():
        positions = find_sampled_positions(view)[table[number] != 0]
        first = index.find_first(positions)
        row, time = int(index.rows[first]), int(index.times[first])
        order = order_by_name[rms_features[number]]
        yield NonFiniteTensor(names[number], int(table[number].sum()), row, time, order)


def _find_in_events(view: View, kind: NonFiniteName) -> Iterable[NonFiniteTensor]:
    if not (events := [e for e in get_non_finite_events(view) if get_event_count(e, kind)]):
        return ()
    index, tensors_by_name = read_index_columns(view), dict[str, NonFiniteTensor]()
    times = index.times[index.get_positions([event.row for event in events])].tolist()
    for order, (event, time) in enumerate(zip(events, times, strict=True)):
        name = get_event_subject(event)
        first = tensors_by_name.get(name) or NonFiniteTensor(name, 0, event.row, time, order)
        tensors_by_name[name] = first._replace(total=first.total + get_event_count(event, kind))
    return tensors_by_name.values()


def _read_counts(view: View, kind: NonFiniteName, tensors: list[int] | None = None) -> Array:
    counts = np.ma.filled(read_statistic_table(view, f"{kind}s", tensors), 0)
    return np.where(np.isfinite(counts), counts, 0)
