"""The browser's tabs. Each renders part of the frame and has a row of controls."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ipywidgets
import numpy as np

from ..arrays.spec import Array
from ..arrays.tensor import NO_ORIGIN, Tensor
from ..core.advisors import get_roles
from ..core.catalog import Key
from ..core.view import View
from ..query.filters import make_name_predicate
from ..render.components import format_value_coverage, render_name
from ..render.elements import Line, Paragraph, Span, render_note
from ..render.results.observation import ObservationRenderer
from ..stats.cells import find_positions_where, read_cells
from ..stats.sketches import compute_sketches, make_column_mapper
from .binning import BinnedValues, BinningControls, BinRange
from .controls import ControlFactory, build_column_options, format_column_label, set_visible
from .selection import ObservationFilter
from .slicing import SliceControls, SliceOptions
from .state import BrowserState, get_or_compute, has_large_observations
from .viewport import Frame, find_heat_map


class BrowserTab:
    def __init__(self, controls: ControlFactory, update_state: Callable[..., None]) -> None:
        self._controls, self._update_state = controls, update_state
        self.row = controls.make_row(*self._make_widgets())

    def _make_widgets(self) -> list[Any]:
        return []

    def sync_controls(self, state: BrowserState) -> None:
        """Update the controls to match `state`."""

    @staticmethod
    def render_frame(state: BrowserState) -> Frame:
        raise NotImplementedError

    def _make_field_control(self, widget_class: Any, role: str, name: str, **traits: Any) -> Any:
        """Create a control that sets the state field `name`."""

        def set_field(value: Any) -> None:
            self._update_state(lambda state: replace(state, **{name: value}))

        return self._controls.make_widget(widget_class, role, set_field, **traits)


class LayersTab(BrowserTab):
    @staticmethod
    def render_frame(state: BrowserState) -> Frame:
        from ..render.results.layers import render_layers

        return render_layers(state.view, state.index)


class ObservationTab(BrowserTab):
    """All values, with differences from the previous or pinned observation marked."""

    def _make_widgets(self) -> list[Any]:
        make_widget, update_state = self._controls.make_widget, self._update_state
        self._names = make_widget(
            ipywidgets.Text,
            "wide names",
            partial(update_state, _set_name_filter),
            placeholder="Filter features",
        )
        self._pages = self._make_field_control(ipywidgets.Dropdown, "wide pages", "page")
        self._pin = make_widget(
            ipywidgets.ToggleButton,
            "pin",
            partial(update_state, _set_pinned),
            icon="thumb-tack",
            tooltip="Compare other observations with this one",
        )
        return [self._names, self._pages, self._pin]

    def sync_controls(self, state: BrowserState) -> None:
        controls, pinned_observation = self._controls, state.pinned
        controls.set_text(self._names, state.name_filter)
        label = "Pin" if pinned_observation is None else f"Pinned {pinned_observation.position:,}"
        controls.set_traits(self._pin, value=pinned_observation is not None, description=label)
        set_visible(self._pages, has_large_observations(state.view))
        if has_large_observations(state.view):
            pages = state.pages
            first_names = build_column_options(state.view, (names[0] for names in pages))
            options = tuple((f"from {label}", page) for page, (label, _) in enumerate(first_names))
            controls.set_traits(self._pages, options=options, value=state.page if pages else None)

    @staticmethod
    def render_frame(state: BrowserState) -> Frame:
        view, other = state.view, state.reference
        observation = view[state.index]
        names = list(dict.fromkeys([*observation, *(other or ())]))
        names = matching_names = list(filter(make_name_predicate(state.name_filter.strip()), names))
        if has_large_observations(view) and matching_names:
            names = [name for name in state.pages[state.page] if name in matching_names]
        if not names:
            return [render_note("No feature matches.")]
        elements = ObservationRenderer(
            observation, other, compute_sketches(view) if state.has_statistics else {}
        ).render_features(names)
        if len(names) < len(matching_names):
            count = f"{len(names):,} of {len(matching_names):,} tensors"
            elements.insert(
                0, render_note(f"Only these {count} were read. Select another page above.")
            )
        if other is not None:
            reference = "observation" if state.pinned is None else "pinned observation"
            legend = f" marks what differs from {reference} {other.position:,}."
            elements.append(Paragraph([[Span("Orange", "strong picked"), legend]], "note"))
        return elements


def _set_name_filter(state: BrowserState, text: str) -> BrowserState:
    make_name_predicate(text.strip())
    return replace(state, name_filter=text, page=0)


def _set_pinned(state: BrowserState, is_pinned: bool) -> BrowserState:
    return replace(state, pinned=state.view[state.index] if is_pinned else None)


class SliceTab(BrowserTab):
    def _make_widgets(self) -> list[Any]:
        self._name = self._controls.make_widget(
            ipywidgets.Dropdown, "wide tensor", partial(self._update_state, select_tensor)
        )
        self._one_scale = self._make_field_control(
            ipywidgets.Checkbox,
            "fixed",
            "has_fixed_scale",
            description="one scale over the log",
            indent=False,
        )
        self._slicing = SliceControls(self._controls, self._update_state, _make_placeholder_tensor)
        return [self._name, *self._slicing.widgets, self._one_scale, self._slicing.sliders]

    def sync_controls(self, state: BrowserState) -> None:
        options = build_column_options(state.view, state.view.features)
        self._controls.set_traits(self._name, options=options, value=state.tensor)
        self._controls.set_traits(self._one_scale, value=state.has_fixed_scale)
        self._slicing.sync_controls(state.slice, _make_placeholder_tensor(state))

    @staticmethod
    def render_frame(state: BrowserState) -> Frame:
        observation, name = state.view[state.index], str(state.tensor)
        if name not in observation:
            return [render_note("This observation does not have that feature.")]
        tensor = observation[name]
        # The frame already lists the log's problems.
        tensor.origin = NO_ORIGIN
        expression, is_whole = state.log_expression
        index = observation.row if is_whole else state.index
        path = f"[{index}][{json.dumps(name, ensure_ascii=False)}]"
        extent = _get_distribution(state.view, name).extent if state.has_fixed_scale else None
        return state.slice.render_frame(tensor, expression, path, state.columns, extent)


def _make_placeholder_tensor(state: BrowserState) -> Tensor:
    """Return zeros with the selected tensor's dtype and shape, without reading its data."""
    name = str(state.tensor)
    spec = state.view[state.index].specs.get(name) or state.view.features[name]
    return Tensor(np.broadcast_to(np.zeros((), spec.dtype), np.abs(spec.shape).astype(int)), name)


def select_tensor(state: BrowserState, name: str) -> BrowserState:
    """Select the tensor `name`, keeping the slice if it is valid for that tensor."""
    state = replace(state, tensor=name)
    text = state.slice.text if state.slice.is_valid_for(_make_placeholder_tensor(state)) else ""
    return replace(state, slice=replace(state.slice, text=text, zoom_history=()))


def zoom_to_region(
    state: BrowserState, displayed_state: BrowserState, map_index: int, *corners: list[float]
) -> BrowserState:
    """Zoom into a dragged region. From the Observation tab, this opens the Slice tab."""
    tab = {"Observation": ObservationTab, "Slice": SliceTab}.get(displayed_state.tab)
    heat_map = find_heat_map(tab.render_frame(displayed_state), map_index) if tab else None
    if heat_map and tab is ObservationTab:
        displayed_state = replace(displayed_state, tensor=heat_map.name, slice=SliceOptions())
    if displayed_state.tensor not in state.view.features or not heat_map:
        return state
    zoomed_options = displayed_state.slice.zoom_in(
        _make_placeholder_tensor(displayed_state), heat_map, *corners
    )
    return replace(state, tab="Slice", tensor=displayed_state.tensor, slice=zoomed_options)


class DistributionTab(BrowserTab):
    def _make_widgets(self) -> list[Any]:
        self._column = self._make_field_control(ipywidgets.Dropdown, "wide column", "column")
        self._scope = self._make_field_control(
            ipywidgets.ToggleButtons, "scope", "scope", options=["log", "context"]
        )
        self._binning = BinningControls(self._controls, self._update_state, _select_bins)
        return [self._column, self._scope, *self._binning.widgets]

    def sync_controls(self, state: BrowserState) -> None:
        options = build_column_options(state.view, state.view.specs)
        self._controls.set_traits(self._column, options=options, value=state.column)
        self._controls.set_traits(self._scope, value=state.scope)
        self._binning.sync_controls(
            _get_distribution(state.view, state.column), state.binning, _get_selected_range(state)
        )

    @staticmethod
    def render_frame(state: BrowserState) -> Frame:
        view, key, subset, current = state.view, state.column, None, None
        assert key is not None
        if len(state.selection):
            single_view = view[state.index : state.index + 1]
            if key in single_view.specs:
                current = read_cells(single_view, [key], get_roles(single_view))[key].values
            if state.scope == "context":
                context = view.contexts.numbers.searchsorted(single_view.contexts.numbers[0])
                subset = _get_distribution(view, key, int(context))
        coverage = Span(format_value_coverage(view, key), "muted")
        title: Line = [render_name(format_column_label(view, key)), " ", coverage]
        return _get_distribution(view, key).render_frame(
            title, state.binning, _get_selected_range(state), current, subset
        )


def _get_distribution(view: View, key: Any, context: int | None = None) -> BinnedValues:
    """Return the distribution of a column, caching the latest for the log and for a context."""

    def build_distribution() -> BinnedValues:
        subset = view if context is None else view.contexts.select_by_position(context)
        return BinnedValues(make_column_mapper(subset, key))

    return get_or_compute(view, (BinnedValues, context is None), (key, context), build_distribution)


@dataclass(frozen=True)
class _RangePredicate:
    key: Key
    range: BinRange

    def __call__(self, view: View) -> Array:
        return find_positions_where(
            view, [self.key] if self.key in view.specs else [], self.range.contains_values
        )


def _get_selected_range(state: BrowserState) -> BinRange | None:
    """Return the range filter, if it applies to the displayed column."""
    match state.selection.filters.get("range"):
        case ObservationFilter(find_indices=_RangePredicate(key, selected)) if key == state.column:
            return selected
    return None


def _set_range_filter(
    state: BrowserState, displayed_state: BrowserState, selected_range: BinRange | None
) -> BrowserState:
    if selected_range is None or displayed_state.column is None:
        return state.replace_filter("range", None)
    column_label = format_column_label(displayed_state.view, displayed_state.column)
    label = f"{column_label} {selected_range.label}"
    return state.replace_filter(
        "range", ObservationFilter(label, _RangePredicate(displayed_state.column, selected_range))
    )


def _select_bins(state: BrowserState, first: int, stop: int) -> BrowserState:
    selected_range = _get_distribution(state.view, state.column).make_range(
        state.binning, first, stop
    )
    return _set_range_filter(state, state, selected_range)


def select_dragged_range(
    state: BrowserState, displayed_state: BrowserState, *fractions: float
) -> BrowserState:
    return _set_range_filter(
        state,
        displayed_state,
        _get_distribution(displayed_state.view, displayed_state.column).make_range_from_drag(
            displayed_state.binning, *fractions
        ),
    )
