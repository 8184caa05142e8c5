"""Controls that find observations: file and context lists, the query box and filter buttons."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import get_args

import ipywidgets
import numpy as np

from ..arrays.spec import Array
from ..core.contexts import ViewGroups
from ..core.index import to_row_array
from ..core.view import View
from ..demangling import format_context_name
from ..errors import UsageError
from ..query import filter_view
from ..text_formatting import escape_unprintable, truncate_text
from .controls import ControlFactory, build_column_options, set_visible
from .selection import FilterKind, ObservationFilter, find_subview_indices
from .state import BrowserState, get_or_compute

MAX_OPTIONS = 200


def apply_query(state: BrowserState, text: str) -> BrowserState:
    observation_filter = ObservationFilter(
        text, lambda view: find_subview_indices(filter_view(view, text), view)
    )
    return state.replace_filter("query", observation_filter if text.strip() else None)


def set_search_text(state: BrowserState, group_kind: str, text: str) -> BrowserState:
    return replace(state, search_texts={**state.search_texts, group_kind: text})


def go_to_group(state: BrowserState, group_kind: str, group_index: int) -> BrowserState:
    """Go to the first selected observation of a file or context."""
    if group_index < 0:
        return state
    if not (
        ranks := np.flatnonzero(_get_selected_group_indices(state, group_kind) == group_index)
    ).size:
        grouping = _get_grouping(state.view, group_kind)
        qualifier = "selected " if grouping.lengths[group_index] else ""
        name = _format_group_name(grouping, group_index) or f"That {group_kind}"
        raise UsageError(f"{name} has no {qualifier}observations.")
    return state.go_to_rank(int(ranks[0]))


def go_to_next_match(state: BrowserState, group_kind: str, text: str) -> BrowserState:
    """Go to the next file or context whose name contains `text`, wrapping around at the end."""
    matches = _find_matching_groups(state.view, group_kind, text)
    if not matches:
        raise UsageError(f"No {group_kind} matches {text!r}.")
    reachable_indices = np.intersect1d(matches, _get_selected_group_indices(state, group_kind))
    if not reachable_indices.size:
        return go_to_group(state, group_kind, matches[0])
    next_index = reachable_indices.searchsorted(
        _get_current_group_index(state, group_kind), "right"
    )
    return go_to_group(
        state, group_kind, int(reachable_indices[next_index % len(reachable_indices)])
    )


def _get_grouping(view: View, group_kind: str) -> ViewGroups:
    return view.files if group_kind == "file" else view.contexts


def _get_group_indices(view: View, group_kind: str, indices: Array) -> Array:
    """Return the list index of each observation's file or context."""
    get_numbers = view.get_file_numbers if group_kind == "file" else view.get_context_numbers
    return np.asarray(
        _get_grouping(view, group_kind).numbers.searchsorted(get_numbers(view.get_rows(indices)))
    )


def _get_selected_group_indices(state: BrowserState, group_kind: str) -> Array:
    return _get_group_indices(state.view, group_kind, to_row_array(state.selection.indices))


def _get_current_group_index(state: BrowserState, group_kind: str) -> int:
    return (
        int(_get_group_indices(state.view, group_kind, np.array(state.index)))
        if len(state.selection)
        else -1
    )


def _format_group_name(grouping: ViewGroups, group_index: int) -> str:
    return escape_unprintable(truncate_text(format_context_name(grouping.names[group_index]), 90))


def _find_matching_groups(view: View, group_kind: str, text: str) -> list[int]:
    def build_searchable_names() -> list[str]:
        names = _get_grouping(view, group_kind).names
        texts = {name: f"{format_context_name(name)}\n{name}".casefold() for name in set(names)}
        return [texts[name] for name in names]

    search_text = text.strip().casefold()
    names = get_or_compute(view, (_find_matching_groups, group_kind), None, build_searchable_names)
    return [group_index for group_index, name in enumerate(names) if search_text in name]


class GroupPicker:
    """A list of at most `MAX_OPTIONS` groups: those near the current one, or the first matches."""

    def __init__(
        self, controls: ControlFactory, update_state: Callable[..., None], group_kind: str
    ) -> None:
        self._controls, self._group_kind = controls, group_kind
        self._options_key: tuple[View, str] | None = None
        self._listed_indices: list[int] = []
        self._search = controls.make_widget(
            ipywidgets.Text,
            f"wide search {group_kind}",
            partial(update_state, set_search_text, group_kind),
            placeholder=f"Find a {group_kind}",
        )
        self._dropdown = controls.make_widget(
            ipywidgets.Dropdown,
            f"extra-wide {group_kind}s",
            partial(update_state, go_to_group, group_kind),
        )
        self.widgets = [self._search, self._dropdown]

    def sync_controls(self, state: BrowserState) -> None:
        view, text = state.view, state.search_texts.get(self._group_kind, "")
        current_index = _get_current_group_index(state, self._group_kind)
        is_out_of_range = (
            current_index >= 0 and current_index not in self._listed_indices and not text.strip()
        )
        if is_out_of_range or self._options_key != (view, text):
            self._options_key = view, text
            self._update_options(view, text, current_index)
        self._controls.set_text(self._search, text)
        self._controls.set_traits(
            self._dropdown, value=current_index if current_index in self._listed_indices else -1
        )

    def _update_options(self, view: View, text: str, current_index: int) -> None:
        grouping = _get_grouping(view, self._group_kind)
        if text.strip():
            matches = _find_matching_groups(view, self._group_kind, text)
            self._listed_indices, total, title = matches[:MAX_OPTIONS], len(matches), "matching"
        else:
            total, title = len(grouping), f"{self._group_kind}s"
            self._listed_indices = list(
                range(total)[max(0, current_index - MAX_OPTIONS // 2) :][:MAX_OPTIONS]
            )
        prefix = f"{len(self._listed_indices)} of " if total > len(self._listed_indices) else ""
        options = [(f"{prefix}{total:,} {title}", -1)] + [
            (
                f"{index} · {_format_group_name(grouping, index)} ({grouping.lengths[index]:,})",
                index,
            )
            for index in self._listed_indices
        ]
        self._controls.set_traits(self._dropdown, options=tuple(options))
        is_useful = len(grouping) > len(view.files) or (len(view.files) > 1 and any(grouping.names))
        for widget in self.widgets:
            set_visible(widget, is_useful)


class SearchControls:
    """The row of search controls. Each active filter has a button that removes it."""

    def __init__(
        self, controls: ControlFactory, update_state: Callable[..., None], view: View
    ) -> None:
        self._controls, self._update_state = controls, update_state
        group_kinds = ["file", "context"] if len(view.files) > 1 else ["context"]
        self._pickers = [
            GroupPicker(controls, update_state, group_kind) for group_kind in group_kinds
        ]
        self._query = controls.make_widget(
            ipywidgets.Text,
            "extra-wide code query",
            partial(update_state, apply_query),
            placeholder="where: a > 1 and b == 0",
            continuous_update=False,
        )
        self._strip = controls.make_widget(
            ipywidgets.Dropdown,
            "wide strip-column",
            lambda key: update_state(lambda state: replace(state, strip_column=key)),
            description="strip",
        )
        self._filters = controls.make_row(role="row filters")
        self._buttons: dict[FilterKind, ipywidgets.Button] = {}
        pickers = (widget for picker in self._pickers for widget in picker.widgets)
        self.row = controls.make_row(*pickers, self._query, self._strip, self._filters)
        self._view: View | None = None

    def sync_controls(self, state: BrowserState) -> None:
        controls, filters = self._controls, state.selection.filters
        for picker in self._pickers:
            picker.sync_controls(state)
        controls.set_text(self._query, filters["query"].label if "query" in filters else "")
        if self._view is not state.view:
            self._view = state.view
            controls.set_traits(
                self._strip, options=build_column_options(state.view, state.view.specs)
            )
        controls.set_traits(self._strip, value=state.strip_column)
        buttons = (
            self._get_filter_button(kind, filters[kind])
            for kind in get_args(FilterKind.__value__)
            if kind in filters
        )
        controls.set_traits(self._filters, children=tuple(buttons))

    def _get_filter_button(
        self, kind: FilterKind, observation_filter: ObservationFilter
    ) -> ipywidgets.Button:
        if kind not in self._buttons:
            remove = partial(self._update_state, BrowserState.replace_filter, kind, None)
            self._buttons[kind] = self._controls.make_widget(
                ipywidgets.Button, f"clear by-{kind}", remove, icon="times", tooltip="Remove"
            )
        self._controls.set_traits(
            self._buttons[kind],
            description=escape_unprintable(truncate_text(observation_filter.label, 60)),
        )
        return self._buttons[kind]
