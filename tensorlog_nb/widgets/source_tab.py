"""The Source tab: the observation's source line with its context, and a line filter."""

from functools import partial
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, cast

import ipywidgets
import numpy as np

from ..arrays.spec import Array
from ..core.advisors import get_roles
from ..core.index import to_row_array
from ..core.observation import Observation
from ..core.view import View
from ..render.elements import Paragraph, Span, render_note
from ..render.results.decision import render_decision
from ..text_formatting import escape_unprintable
from .selection import ObservationFilter
from .state import BrowserState, get_or_compute
from .tabs import BrowserTab
from .viewport import Frame

if TYPE_CHECKING:
    from ..provenance import AnnotatedFile

CONTEXT_LINE_COUNT = 9
MAX_OPTIONS = 200


def render_source_excerpt(
    observation: Observation, context_line_count: int, *, is_verbose: bool = False
) -> Frame:
    """Render the lines around the location. A missing file gets a notice only if `is_verbose`."""
    from ..render.results.source import render_code, render_text_notices

    if (location := observation.location) is None:
        return []
    file = _get_annotated_file(observation.view, location.path)
    last = max(location.line, min(location.line + context_line_count, file.text.length))
    numbers = (
        range(max(1, location.line - context_line_count), last + 1)
        if file.text.lines
        else [location.line]
    )
    frame: Frame = [*render_text_notices(file), render_code(file, numbers, location.line)]
    return frame if is_verbose or file.text.lines else []


def toggle_line_filter(
    state: BrowserState, displayed_state: BrowserState, line: int
) -> BrowserState:
    """Filter by `line`, or remove the filter if that line is already selected."""
    if not (line and (location := displayed_state.view[displayed_state.index].location)):
        return state

    def find_indices(view: View) -> Array:
        rows = [
            event.row for event in _get_annotated_file(view, location.path).events.get(line, ())
        ]
        return np.flatnonzero(np.isin(to_row_array(view.rows), rows))

    label = f"{PurePath(location.path).name}:{line}"
    old_filter = displayed_state.selection.filters.get("line")
    return state.replace_filter(
        "line",
        None
        if old_filter and old_filter.label == label
        else ObservationFilter(label, find_indices),
    )


def _get_annotated_file(view: View, path: str) -> AnnotatedFile:
    from ..provenance import SourceFilter, build_source_view

    build_file = partial(build_source_view, view, path, None, SourceFilter(), profile=False)
    return cast(
        "AnnotatedFile", get_or_compute(view, (_get_annotated_file, path), None, build_file)
    )


class SourceTab(BrowserTab):
    def _make_widgets(self) -> list[Any]:
        select_line = partial(
            self._update_state, lambda state, line: toggle_line_filter(state, state, line)
        )
        self._lines = self._controls.make_widget(
            ipywidgets.Dropdown, "extra-wide lines", select_line
        )
        return [self._lines]

    def sync_controls(self, state: BrowserState) -> None:
        """List the lines, which replaces clicking on a page that lacks the script."""
        options = [("Select a line", 0)]
        if location := state.view[state.index].location:
            file = _get_annotated_file(state.view, location.path)
            nearest_lines = sorted(file.events, key=lambda line: abs(line - location.line))[
                :MAX_OPTIONS
            ]
            for line in sorted(nearest_lines):
                text = "".join(file.text.lines[line - 1 : line]).strip()
                options.append((f"{line}: {escape_unprintable(text[:80])}", line))
        self._controls.set_traits(self._lines, options=tuple(options), value=0)

    @staticmethod
    def render_frame(state: BrowserState) -> Frame:
        observation = state.view[state.index]
        decision = render_decision(observation, get_roles(state.view))
        if (location := observation.location) is None:
            return [*decision, render_note("This observation has no source location.")]
        hint = "Click a shaded line to select it, and again to deselect it."
        footer = Paragraph([[Span(location.path, "name")], [hint]], "note")
        return [
            *decision,
            *render_source_excerpt(observation, CONTEXT_LINE_COUNT, is_verbose=True),
            footer,
        ]
