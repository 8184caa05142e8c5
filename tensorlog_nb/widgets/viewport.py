"""The area that displays a widget's frames, and the kernel's side of the protocol with the page.

The page sends commands in order, such as "step by 1", and the kernel applies them to the state.
Meanwhile the page paints the predicted result from prefetched frames. It has one request in flight,
so no backlog builds. A core HTML widget displays the frames until the script reports a paint.

Messages use the comm of that HTML widget, because anywidget permanently drops every message to a
model that takes more than 2 seconds to initialize.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import ipywidgets
from anywidget import AnyWidget
from traitlets import Unicode

from ..errors import TensorLogError
from ..render.elements import Element, HeatMap, Notice
from ..render.html.markup import Markup
from ..render.html.writer import to_html
from .controls import STATE_LOCK, ControlFactory

MAX_STATE_VERSIONS = 8

type Frame = Sequence[Element | Markup]


class StepRange(NamedTuple):
    rank: int = 0
    length: int = 0
    can_prefetch: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class WidgetState:
    """The state of a widget. A subclass that steps has an `index`, and one frame per rank."""

    columns: int
    """The width of the viewport, in characters."""

    @property
    def step_range(self) -> StepRange:
        return StepRange()

    def go_to_rank(self, rank: int) -> Self:
        return self

    def has_same_frames(self, other: Self) -> bool:
        return all(
            value is vars(other)[name] for name, value in vars(self).items() if name != "index"
        )


class ViewportScript(AnyWidget):
    # anywidget loads a single module, so the files are concatenated instead of imported.
    _esm = "\n".join(
        Path(__file__).with_name(name).read_text(encoding="utf-8")
        for name in ("kernel_client.js", "focus.js", "viewport.js")
    )
    channel_id = Unicode().tag(sync=True)
    index_box_id = Unicode().tag(sync=True)


class Viewport[S: WidgetState]:
    def __init__(
        self,
        render_frame: Callable[[S], Frame],
        run_commands: Callable[[list[Callable[[S], S]]], None],
        state: S,
    ) -> None:
        self.command_handlers: dict[str, Callable[..., S]] = {
            "resize": lambda state, columns: replace(state, columns=columns)
        }
        """Each handler takes the state and the command's arguments, and returns the next state."""
        self.gesture_handlers: dict[str, Callable[..., S]] = {}
        """Handlers for pointer gestures, which also take the state that was displayed."""
        self.index_box_id = ""
        """The model id of a text box that the script must not overwrite while it has focus."""
        self._render_frame, self._run_commands = render_frame, run_commands
        self._states = {0: state}
        """Recent states by version. States of one version differ only in `index`."""
        self._version = 0
        self._cached_frame: tuple[tuple[int, int], Frame] = (-1, 0), []
        self._has_client = self._has_client_painted = self._is_handling_request = False
        self._fallback: Any = None

    def make_widgets(self, controls: ControlFactory) -> list[Any]:
        self._fallback = controls.make_widget(ipywidgets.HTML, "viewport fallback")
        self._fallback.on_msg(self._handle_request)
        ids = {"channel_id": self._fallback.model_id, "index_box_id": self.index_box_id}
        return [controls.make_widget(ViewportScript, "script", **ids), self._fallback]

    def detach_widgets(self) -> None:
        self._fallback = None

    def publish_state(self, state: S) -> None:
        if not state.has_same_frames(self._states[self._version]):
            self._version += 1
            self._states.pop(self._version - MAX_STATE_VERSIONS, None)
        self._states[self._version] = state
        if self._fallback is not None and not self._is_handling_request:
            self._update_fallback()
            if self._has_client:
                self._send_frames({self._step_range.rank})

    def show_fallback(self) -> None:
        """Fill the fallback for a new view, whose script cannot reach a busy kernel."""
        self._has_client_painted = False
        if self._fallback is not None:
            self._update_fallback()

    @property
    def frame(self) -> Frame:
        return self._get_frame(self._version, self._step_range.rank)

    def send_snapshot(self, snapshot_id: str, bundle: dict[str, str]) -> None:
        self._fallback.send({"snapshot": bundle, "snapshot_id": snapshot_id})

    @property
    def _step_range(self) -> StepRange:
        return self._states[self._version].step_range

    def _update_fallback(self) -> None:
        self._fallback.value = "" if self._has_client_painted else to_html(self.frame)

    def _get_frame(self, version: int, rank: int) -> Frame:
        if self._cached_frame[0] != (version, rank):
            try:
                frame = self._render_frame(self._states[version].go_to_rank(rank))
            except TensorLogError as error:
                return [Notice("error", "Cannot be displayed.", str(error))]
            self._cached_frame = (version, rank), frame
        return self._cached_frame[1]

    def _send_frames(self, ranks: set[int], **fields: object) -> None:
        fields |= {"version": self._version, **self._step_range._asdict()}
        frames = {}
        try:
            frames = {rank: to_html(self._get_frame(self._version, rank)) for rank in ranks}
        finally:
            self._fallback.send({"frames": frames, **fields})

    def _handle_request(self, _: object, request: dict[str, Any], buffers: object) -> None:
        with STATE_LOCK:
            self._has_client = self._is_handling_request = True
            self._has_client_painted, readout = request["has_painted"], None
            try:
                if commands := request["commands"]:
                    self._run_commands([partial(self._dispatch_command, **c) for c in commands])
                if "point" in request:
                    readout = self._describe_point(*request["point"])
            finally:
                self._is_handling_request = False
                ranks = {self._step_range.rank}
                if request["version"] == self._version:
                    ranks = ranks.union(request["prefetch"]).difference(request["cached"])
                self._send_frames(ranks, request_id=request["id"], readout=readout)
                self._update_fallback()

    def _dispatch_command(
        self, state: S, name: str, arguments: list[Any], frame_key: list[int]
    ) -> S:
        if name in self.command_handlers:
            return self.command_handlers[name](state, *arguments)
        version, rank = frame_key
        if name in self.gesture_handlers and version in self._states:
            displayed_state = self._states[version].go_to_rank(rank)
            return self.gesture_handlers[name](state, displayed_state, *arguments)
        return state

    def _describe_point(self, frame_key: list[int], map_index: int, y: float, x: float) -> str:
        """Return the index and value at the fractions `y` and `x` of a heat map."""
        if frame_key[0] not in self._states:
            return ""
        if (heat_map := find_heat_map(self._get_frame(*frame_key), map_index)) is None:
            return ""
        row_count, column_count = heat_map.shades.shape[:2]
        return heat_map.probe(int(y * row_count), int(x * column_count))


def find_heat_map(frame: Frame, map_index: int) -> HeatMap | None:
    """Return the heat map at `map_index`, in document order."""
    return dict(enumerate(_iter_heat_maps(frame))).get(map_index)


def _iter_heat_maps(elements: Sequence[object]) -> Iterator[HeatMap]:
    for element in elements:
        if isinstance(element, HeatMap):
            yield element
        elif isinstance(element, tuple | list):
            yield from _iter_heat_maps(element)
