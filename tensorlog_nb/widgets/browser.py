"""The observation browser: its Python API, its frame and its background tasks."""

import operator
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import ipywidgets

from ..compiler.replay.what_if import can_flip, compute_what_if
from ..core.observation import Observation
from ..core.view import LogHandle, View, get_view, is_log
from ..errors import TensorLogError, UsageError
from ..io.refresh import refresh_view
from ..render.components import render_problems
from ..render.display import render_elements
from ..render.elements import Element, Notice, Paragraph, Span
from ..render.html.markup import Markup
from ..render.results.observation import render_observation_heading
from ..render.screen import screen
from ..runtime.progress import is_in_kernel
from ..stats.sketches import compute_sketches
from ..text_formatting import format_count
from .application import Application, DerivedTrait
from .controls import STATE_LOCK, set_class, set_visible
from .following import (
    apply_refresh,
    render_filter_errors,
    render_follow_status,
    render_non_finite_findings,
    set_read_error,
)
from .navigation import NAVIGATION_COMMANDS, NavigationControls, advance_playback
from .search import SearchControls, apply_query, go_to_next_match
from .selection import ObservationFilter, Selection, find_subview_indices
from .slicing import zoom_out
from .source_tab import SourceTab, render_source_excerpt, toggle_line_filter
from .state import BrowserState, LogExpression, get_tab_names, has_large_observations
from .strip import get_column_svg, get_non_finite_svg, render_strip
from .tabs import (
    BrowserTab,
    DistributionTab,
    LayersTab,
    ObservationTab,
    SliceTab,
    select_dragged_range,
    zoom_to_region,
)
from .variables import find_variable, format_attribute_expression
from .viewport import Frame

POLL_INTERVAL_SECONDS = 0.5
PLAY_INTERVAL_SECONDS = 0.2
FIRST_PAINT_SECONDS = 0.15
MAX_SYNCHRONOUS_SCAN_BYTES = 4 << 20

TABS: dict[str, type[BrowserTab]] = {
    "Layers": LayersTab,
    "Observation": ObservationTab,
    "Source": SourceTab,
    "Slice": SliceTab,
    "Distribution": DistributionTab,
}


def _set_index(state: BrowserState, value: Any) -> BrowserState:
    index = state.view.normalize_position(number) if (number := operator.index(value)) else 0
    if index in state.selection or not len(state.view):
        return replace(state, index=index)
    labels = ", ".join(f"‹{label}›" for label, _ in state.selection.filters.values())
    reason = f"Python set index = {index:,}, which was excluded by {labels}."
    state = replace(state.replace_selection(Selection(state.view)), index=index)
    return state.annotate_index(Notice("info", "The filters were removed.", reason))


def _go_to_linked_index(state: BrowserState, index: int) -> BrowserState:
    """Go to `index`, or to the nearest observation that the log and the filters allow."""
    state = state.go_to_rank(state.selection.get_rank(index))
    if state.index == index:
        return replace(state, annotation=None) if state.annotation else state
    reason = "which a filter excludes here." if index < len(state.view) else "beyond this log."
    return state.annotate_index(Notice("info", f"The linked browser is at {index:,},", reason))


def _set_selection(state: BrowserState, value: Any) -> BrowserState:
    view = state.view
    unfiltered_state = replace(state, annotation=None).replace_selection(Selection(view))
    if value is None or isinstance(value, str):
        return apply_query(unfiltered_state, value or "")
    subview = get_view(value) if is_log(value) else view[value]
    if not isinstance(subview, View):
        raise UsageError(
            "selection must be a log, a query, a mask, a list of positions or None, "
            f"got {type(value).__name__}."
        )
    if subview is view:
        return unfiltered_state
    if not any(subview.has_same_data(own_view) for own_view in (view, state.origin)):
        raise UsageError(
            "selection comes from another log, or from another load of the same file.",
            "Select from browser.log.",
        )
    find_indices = partial(find_subview_indices, subview)
    return unfiltered_state.replace_filter(
        "python", ObservationFilter("set in Python", find_indices)
    )


class Browser[L: LogHandle = Any](Application[BrowserState]):
    """A widget that steps through the observations of a log. `log.browse()` creates one.

    `index` is the position of the displayed observation in the log. `selection` is the subset
    that navigation visits; it can be set to a query, a mask, a list of positions, a log,
    or None for all. Both can be read, set and observed.

    >>> browser = tl.load(tl.sample()).browse()
    >>> browser.selection = "score > 600"
    >>> browser.index, len(browser.selection)
    (223, 3)
    """

    index = DerivedTrait(lambda state: state.index, lambda _, state: state.index, _set_index)
    selection = DerivedTrait(
        lambda state: state.selection,
        lambda browser, state: browser._to_log(state.selection.selected_view),
        _set_selection,
    )

    def __init__(self, log: L, index: int, *, follow: bool) -> None:
        self._initial_log, origin = log, get_view(log)
        self._was_following, self._was_playing = follow, False
        view, is_new_run = refresh_view(origin) if follow else (origin, False)
        can_scan = not has_large_observations(view)
        is_scan_deferred = is_in_kernel() and view.estimated_nbytes > MAX_SYNCHRONOUS_SCAN_BYTES
        state = BrowserState(
            columns=screen.columns,
            selection=Selection(view),
            index=view[index].position if len(view) else 0,
            origin=view if is_new_run else origin,
            has_statistics=can_scan and not is_scan_deferred,
            has_non_finite_marks=can_scan and not is_scan_deferred,
            is_following=follow,
        )
        super().__init__(state.fill_defaults())
        if follow:
            self.schedule_task("poll", POLL_INTERVAL_SECONDS, self._poll_file)
        if can_scan and is_scan_deferred:
            self.schedule_task("scan", FIRST_PAINT_SECONDS, self._scan_log)

    @property
    def log(self) -> L:
        """The displayed log. While following, it is the file as last read.

        >>> len(tl.load(tl.sample()).browse().log)
        352
        """
        return self._to_log(self.state.view)

    @property
    def observation(self) -> Observation:
        """The displayed observation.

        >>> tl.load(tl.sample()).browse(46).observation.id
        0
        """
        state = self.state
        return state.view[state.index]

    def link(self, other: Browser) -> Callable[[], None]:
        """Keep both browsers at the same index, and return a function that unlinks them.

        A browser whose log is shorter, or whose filters exclude the index, keeps its filters and
        goes to the next selected observation, or else the last.

        >>> first, second = tl.load(tl.sample()).browse(), tl.load(tl.sample("evict")).browse()
        >>> unlink = first.link(second)
        >>> first.index = 7
        >>> second.index
        7
        """
        is_propagating = False

        def propagate_index(source: Browser) -> None:
            nonlocal is_propagating
            if not is_propagating:
                is_propagating, target = True, other if source is self else self
                try:
                    target.update_state(_go_to_linked_index, source.index)
                finally:
                    is_propagating = False

        def handle_change(change: Any) -> None:
            propagate_index(change.owner)

        def unlink() -> None:
            self.unobserve(handle_change, "index")
            other.unobserve(handle_change, "index")

        propagate_index(self)
        self.observe(handle_change, "index")
        other.observe(handle_change, "index")
        return unlink

    def _to_log(self, view: View[L]) -> L:
        return self._initial_log if view is get_view(self._initial_log) else view.to_log()

    def _make_rows(self) -> list[Any]:
        controls, update_state = self.controls, self.update_state
        self._navigation = NavigationControls(controls, update_state)
        self._search = SearchControls(controls, update_state, self.state.view)
        self._tabs: dict[str, BrowserTab] = {}
        self._tab_buttons = controls.make_widget(
            ipywidgets.ToggleButtons,
            "tabs",
            lambda name: update_state(
                lambda state: replace(state, tab=name, what_if=None).fill_defaults()
            ),
        )
        self._what_if_button = controls.make_widget(
            ipywidgets.Button,
            "what-if",
            self._toggle_what_if,
            tooltip="Recompile with the opposite action",
        )
        self._tab_row = controls.make_row()
        self.viewport.index_box_id = self._navigation.index_box.model_id
        self.viewport.command_handlers |= {
            **NAVIGATION_COMMANDS,
            "find": go_to_next_match,
            "zoom_out": zoom_out,
        }
        self.viewport.gesture_handlers |= {
            "line": toggle_line_filter,
            "range": select_dragged_range,
            "zoom": zoom_to_region,
        }
        return [self._navigation.row, self._search.row, self._tab_row]

    def _sync_controls(self, state: BrowserState) -> None:
        view, controls = state.view, self.controls
        if state.is_following and not self._was_following:
            self.schedule_task("poll", POLL_INTERVAL_SECONDS, self._poll_file)
        if state.is_playing and not self._was_playing:
            self.schedule_task("play", PLAY_INTERVAL_SECONDS, self._advance_playback)
        self._was_following, self._was_playing = state.is_following, state.is_playing
        self._navigation.sync_controls(state)
        for row in self._search.row, self._tab_row:
            set_visible(row, bool(len(view)))
        if len(view):
            self._search.sync_controls(state)
            # Creating a tab's controls on first use keeps the first paint fast.
            if state.tab not in self._tabs:
                self._tabs[state.tab] = TABS[state.tab](controls, self.update_state)
            controls.set_traits(self._tab_buttons, options=get_tab_names(view), value=state.tab)
            controls.set_traits(
                self._tab_row,
                children=(self._tab_buttons, self._tabs[state.tab].row, self._what_if_button),
            )
            self._tabs[state.tab].sync_controls(state)
            module = view.metadata.modules[int(view.get_file_numbers(view.rows[state.index]))]
            is_flippable = module.command and len(state.selection) and can_flip(view, state.index)
            set_visible(self._what_if_button, bool(is_flippable))
            is_result_shown = state.what_if and state.what_if[0] == state.index
            controls.set_traits(
                self._what_if_button, description="Back" if is_result_shown else "What if"
            )
        has_only_scalars = all(spec.size == 1 for spec in view.features.values())
        is_short = has_only_scalars and not view.recorders and "Layers" not in get_tab_names(view)
        set_class(self, "tl-short", is_short)

    def _resolve_variable_names(self, state: BrowserState) -> BrowserState:
        view = state.view

        def is_whole_log(value: object) -> bool:
            if not is_log(value):
                return False
            other = get_view(value)
            return (
                other.is_whole and other.has_same_columns(view) and other.metadata is view.metadata
            )

        if name := find_variable(lambda value: is_log(value) and get_view(value) is view):
            expression = LogExpression(name)
        elif name := find_variable(is_whole_log):
            expression = LogExpression(name, is_whole=True)
        else:
            expression = LogExpression(format_attribute_expression(self, "log"))
        if expression == state.log_expression:
            return state
        return replace(state, log_expression=expression)

    def _render_frame(self, state: BrowserState) -> Frame:
        view, selection = state.view, state.selection
        notices: list[Element | Markup] = [
            *filter(None, (state.read_error_notice, state.restart_notice))
        ]
        notices += render_filter_errors(selection)
        if state.annotation and state.annotation[0] == state.index:
            notices += state.annotation[1]
        if not len(view):
            return [*notices, *render_elements(view), Paragraph(render_follow_status(state))]
        if view.problems and len(view.all_files) > 1:
            # A corpus can have too many problems to list.
            title = f"{format_count(len(view.problems), 'problem')}."
            notices.append(Notice("error", title, "See log.problems."))
        else:
            notices += render_problems(view.problems)
        notices += state.finding_notices
        if not len(selection):
            empty = Notice("info", "No observation is selected.", "Remove a filter to continue.")
            chart = DistributionTab.render_frame(state) if state.tab == "Distribution" else []
            return [*notices, empty, *chart]
        observation = view[state.index]
        reference = state.reference if state.tab == "Observation" else None
        heading = [*render_observation_heading(observation, reference).phrases]
        heading += render_follow_status(state)
        if selection.filters:
            heading.append(
                [Span(f"{state.rank + 1:,} of {len(selection):,} selected", "strong picked")]
            )
        frame: Frame = [*notices, render_strip(state), Paragraph(heading)]
        if state.what_if and state.what_if[0] == state.index:
            return [*frame, *state.what_if[1]]
        if state.tab == "Observation" and view.recorders:
            frame = [*frame, *render_source_excerpt(observation, 1)]
        return [*frame, *TABS[state.tab].render_frame(state)]

    def _toggle_what_if(self) -> None:
        """Replace the tab with the result of a recompilation, or restore the tab."""
        state = self.state
        index, result = state.index, None

        def show_frame(frame: Frame | None) -> None:
            self.update_state(
                lambda state: replace(state, what_if=(index, frame) if frame else None)
            )

        try:
            if not (state.what_if and state.what_if[0] == index):
                show_frame([Notice("info", "Recompiling", "with the opposite action.")])
                result = render_elements(compute_what_if(state.view, index, None))
        except TensorLogError as error:
            result = [Notice("error", "Cannot recompile.", str(error))]
        finally:
            show_frame(result)

    def _advance_playback(self) -> None:
        with STATE_LOCK:
            if self.state.is_playing:
                self.schedule_task("play", PLAY_INTERVAL_SECONDS, self._advance_playback)
                self.update_state(advance_playback)

    def _scan_log(self) -> None:
        """Fill the view's caches outside the lock, so that navigation works meanwhile."""
        try:
            scanned_state = replace(self.state, has_statistics=True).fill_defaults()
            compute_sketches(scanned_state.view)
            get_column_svg(scanned_state.view, scanned_state.strip_column)
            self.update_state(lambda state: replace(state, has_statistics=True).fill_defaults())
            get_non_finite_svg(scanned_state.view)
            self.update_state(lambda state: replace(state, has_non_finite_marks=True))
        except TensorLogError as error:
            notice = Notice("warning", "The log cannot be scanned.", str(error))
            self.update_state(lambda state: replace(state, read_error_notice=notice))

    def _poll_file(self) -> None:
        start_time, old_state = time.thread_time(), self.state
        try:
            refresh, read_error = refresh_view(old_state.view), None
            if old_state.has_statistics and not has_large_observations(refresh.view):
                # These are cached per view, and computing them here keeps the lock free.
                compute_sketches(refresh.view)
                get_non_finite_svg(refresh.view)
            findings = render_non_finite_findings(refresh.view)
        except (TensorLogError, OSError) as error:
            refresh, read_error, findings = None, error, []
        with STATE_LOCK:
            if not (self.state.is_following and self.state.view is old_state.view):
                return
            try:
                state = set_read_error(self.state, read_error)
                if refresh and refresh.view is not old_state.view:
                    state = apply_refresh(state, refresh)
                if findings != list(state.finding_notices):
                    state = replace(state, finding_notices=findings)
                if state is not self.state:
                    self.update_state(lambda _: state)
            finally:
                # Use at most a sixth of a core. Time spent waiting for the GIL does not count.
                delay = max(POLL_INTERVAL_SECONDS, 5 * (time.thread_time() - start_time))
                self.schedule_task("poll", delay, self._poll_file)
