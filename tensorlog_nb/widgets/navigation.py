"""Navigation through the selected observations, and its row of controls."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import ipywidgets
import numpy as np

from ..errors import UsageError
from ..render.elements import Notice
from ..render.html.markup import build_tag
from ..stats.non_finite import find_non_finite_positions, find_non_finite_tensors
from ..text_formatting import truncate_text
from .controls import ControlFactory, set_visible
from .following import can_follow
from .state import BrowserState, has_large_observations
from .tabs import select_tensor

_reveal_ids = count()


def step_by(state: BrowserState, step_count: int) -> BrowserState:
    return state.go_to_rank(state.rank + step_count)


def seek_to_fraction(state: BrowserState, fraction: float) -> BrowserState:
    return state.go_to_rank(state.selection.get_rank(int(fraction * len(state.view))))


def go_to_typed_index(state: BrowserState, text: str) -> BrowserState:
    try:
        # The heading separates thousands with commas.
        index = int(re.sub(r",(?=\d{3}\b)", "", text))
    except ValueError:
        raise UsageError(f"The index must be an integer, got {truncate_text(text)!r}.") from None
    return state.go_to_index(state.view.normalize_position(index))


def go_to_next_context(state: BrowserState) -> BrowserState:
    starts = state.view.context_starts
    for start in starts[starts.searchsorted(state.index, "right") :][:1]:
        if (new_state := state.go_to_rank(state.selection.get_rank(start))).index >= start:
            return new_state
    return state


def go_to_previous_context(state: BrowserState) -> BrowserState:
    """Go to the first selected observation in the context of the previous observation."""
    starts, previous_index = state.view.context_starts, step_by(state, -1).index
    for start in starts[: starts.searchsorted(previous_index, "right")][-1:]:
        return state.go_to_rank(state.selection.get_rank(start))
    return state


def go_to_next_non_finite(state: BrowserState) -> BrowserState:
    """Go to the next observation with a NaN or an infinity, wrapping around at the end."""
    indices = find_non_finite_positions(state.view)
    if state.selection.filters:
        indices = np.intersect1d(indices, state.selection.indices, assume_unique=True)
    if not len(indices):
        raise UsageError("There is no NaN or inf in these observations.")
    index = int(indices[indices.searchsorted(state.index, "right") % len(indices)])
    return _reveal_non_finite(replace(state.go_to_index(index), has_non_finite_marks=True))


def _reveal_non_finite(state: BrowserState) -> BrowserState:
    """Bring the observation's first NaN, or else its first infinity, into view."""
    view = state.view[state.index : state.index + 1]
    tensors = find_non_finite_tensors(view, "nan") or find_non_finite_tensors(view, "inf")
    names = [tensor.name for tensor in tensors if tensor.name in view.features]
    if names and state.tab == "Slice" and state.tensor not in names:
        state = select_tensor(state, names[0])
    elif names and state.tab == "Observation":
        pages = {name: page for page, page_names in enumerate(state.pages) for name in page_names}
        if (page := next((pages[name] for name in names if name in pages), None)) is None:
            title = f"{names[0]} has non-finite values,"
            return state.annotate_index(Notice("info", title, "but the feature filter hides it."))
        if has_large_observations(state.view):
            state = replace(state, page=page)
    # The script scrolls to the value once for each id.
    return state.annotate_index(build_tag("div", "", class_="tl-reveal", title=next(_reveal_ids)))


def set_playing(state: BrowserState, is_playing: bool) -> BrowserState:
    """Start or stop playback. Starting at the last observation rewinds to the first."""
    if is_playing and state.is_at_end:
        state = state.go_to_rank(0)
    return replace(state, is_playing=is_playing)


def advance_playback(state: BrowserState) -> BrowserState:
    state = step_by(state, 1)
    return replace(state, is_playing=False) if state.is_at_end else state


def _set_following(state: BrowserState, is_following: bool) -> BrowserState:
    return replace(state, is_following=is_following, restart_notice=None, read_error_notice=None)


NAVIGATION_COMMANDS: dict[str, Callable[..., BrowserState]] = {
    "first": lambda state: state.go_to_rank(0),
    "last": lambda state: state.go_to_rank(len(state.selection)),
    "step": step_by,
    "seek": seek_to_fraction,
    "next_context": go_to_next_context,
    "previous_context": go_to_previous_context,
    "next_non_finite": go_to_next_non_finite,
}


class NavigationControls:
    """Buttons, a slider and an index box. None has a position of its own: the state owns it."""

    def __init__(self, controls: ControlFactory, update_state: Callable[..., None]) -> None:
        self._controls = controls

        def make_control(widget_class: Any, role: str, *transition: Any, **traits: Any) -> Any:
            action = partial(update_state, *transition)
            return controls.make_widget(widget_class, role, action, **traits)

        make_button = partial(make_control, ipywidgets.Button)
        make_toggle = partial(make_control, ipywidgets.ToggleButton)
        self._slider = make_control(
            ipywidgets.IntSlider, "extra-wide slider", BrowserState.go_to_rank, readout=False
        )
        self._play = make_toggle("play", set_playing, tooltip="Play or pause")
        self.index_box = make_control(
            ipywidgets.Text, "number index", go_to_typed_index, continuous_update=False
        )
        self._follow = make_toggle("follow", _set_following, tooltip="Reload as the file grows")
        self.row = controls.make_row(
            make_button("previous", step_by, -1, tooltip="Previous (←)", icon="chevron-left"),
            self._play,
            make_button("next", step_by, 1, tooltip="Next (→)", icon="chevron-right"),
            self._slider,
            self.index_box,
            make_button(
                "nan", go_to_next_non_finite, tooltip="Next NaN or inf (N)", description="Next NaN"
            ),
            self._follow,
        )

    def sync_controls(self, state: BrowserState) -> None:
        set_traits = self._controls.set_traits
        set_traits(self._slider, max=max(0, len(state.selection) - 1), value=state.rank)
        set_traits(self._play, value=state.is_playing, icon="pause" if state.is_playing else "play")
        set_traits(self.index_box, value=str(state.index))
        label = "Following" if state.is_following else "Follow"
        set_traits(self._follow, value=state.is_following, description=label)
        set_visible(self._follow, state.is_following or can_follow(state.view))
