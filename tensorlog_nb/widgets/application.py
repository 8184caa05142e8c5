"""The base class of all widgets: one state, a viewport, a message line and a snapshot."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import ipywidgets
from IPython import get_ipython
from IPython.display import display
from traitlets import TraitType

from ..errors import TensorLogError
from ..render.display import RenderedOutput
from ..render.html.markup import Markup, build_tag
from ..render.html.writer import to_html
from ..runtime.progress import is_in_kernel
from ..runtime.threads import run_as_worker
from .controls import STATE_LOCK, ControlFactory
from .snapshot import Snapshot
from .viewport import Frame, Viewport, WidgetState

SNAPSHOT_DEBOUNCE_SECONDS = 0.4

_STYLES = Path(__file__).with_name("application.css").read_text(encoding="utf-8")


class DerivedTrait(TraitType):  # type: ignore[type-arg]
    """A trait that is computed from the widget's state, and can be observed and linked.

    `get_key(state)` changes whenever the value does. `get_value(widget, state)` returns the value,
    and `set_value(state, value)` returns the next state.
    """

    def __init__(
        self,
        get_key: Callable[[Any], object],
        get_value: Callable[[Any, Any], object],
        set_value: Callable[[Any, Any], object] | None = None,
    ) -> None:
        super().__init__(read_only=set_value is None)
        self.get_key, self.get_value, self._set_value = get_key, get_value, set_value

    def get(self, obj: Any, cls: Any = None) -> Any:
        return self.get_value(obj, obj.state)

    def set(self, obj: Any, value: Any) -> None:
        obj.update_state(self._set_value, value)


class Application[S: WidgetState](ipywidgets.VBox):  # type: ignore[misc]
    """A widget whose `state` changes only through `update_state`.

    In a notebook, the controls are created after the first frame is sent. The page handles
    messages in order, so it would otherwise build every control before its first paint.
    """

    def __init__(self, state: S) -> None:
        self.state = self._resolve_variable_names(state)
        self._timers: dict[str, threading.Timer] = {}
        self._shell = get_ipython()
        self._phase: Literal["new", "open", "closed"] = "new"
        self._snapshot = Snapshot()
        self.viewport = Viewport(self._render_frame, self._run_commands, self.state)
        super().__init__(_dom_classes=["tl-application", self._snapshot.id])
        self._derived_traits = {
            name: trait for name, trait in self.traits().items() if isinstance(trait, DerivedTrait)
        }
        if not is_in_kernel():
            self._open_comm()

    @property
    def model_id(self) -> str:
        """The id of the widget's model, which a container reads when it adds the widget.

        >>> len(tl.slicer(np.arange(6)).model_id)
        32
        """
        self._open_comm()
        return str(self.comm.comm_id)

    def open(self) -> None:
        """Do nothing. ipywidgets calls this in the constructor, but the comm opens on first use."""

    def update_state(self, transition: Callable[..., S], *arguments: Any) -> None:
        """Set the state to `transition(state, *arguments)`. If that raises, nothing changes."""
        with STATE_LOCK:
            old_state = self.state
            self.state = new_state = self._resolve_variable_names(transition(old_state, *arguments))
            self.viewport.publish_state(new_state)
            if self._phase == "open":
                # The frame already reports a file that can no longer be read.
                with suppress(TensorLogError):
                    self._sync_controls(new_state)
                self.schedule_task("snapshot", SNAPSHOT_DEBOUNCE_SECONDS, self._update_snapshot)
            for name, trait in self._derived_traits.items():
                if trait.get_key(old_state) != trait.get_key(new_state):
                    self._notify_trait(
                        name, trait.get_value(self, old_state), trait.get_value(self, new_state)
                    )

    def try_action(self, action: Callable[[], object]) -> bool:
        """Run `action` and return whether it succeeded. On error, show it and reset controls."""
        self._show_message("")
        try:
            action()
        except TensorLogError as error:
            self._show_message(str(error))
            self.update_state(lambda state: state)
            return False
        return True

    def schedule_task(self, name: str, delay_seconds: float, task: Callable[[], None]) -> None:
        """Run `task` on a timer thread, even during a cell. It replaces a pending task `name`."""

        def run_if_open() -> None:
            if self._phase != "closed":
                with run_as_worker():
                    task()

        with STATE_LOCK:
            if name in self._timers:
                self._timers[name].cancel()
            if is_in_kernel():
                self._timers[name] = timer = threading.Timer(delay_seconds, run_if_open)
                timer.daemon = True
                timer.start()

    def close(self) -> None:
        """Release the widget and its data. The snapshot replaces it on the page.

        >>> tl.slicer(np.arange(6)).close()
        """
        with STATE_LOCK:
            self._update_snapshot()
            was_open, self._phase = self._phase == "open", "closed"
            if not was_open:
                return
            if self._shell:
                self._shell.events.unregister("post_run_cell", self._refresh_variable_names)
            self.viewport.detach_widgets()
            super().close()
            self.controls.close_widgets(reversed(self.controls.widgets))

    def __del__(self) -> None:
        """Do nothing: an open widget is never collected, and a finalizer must not take the lock."""

    def _render_frame(self, state: S) -> Frame:
        raise NotImplementedError

    def _make_rows(self) -> list[Any]:
        """Create the rows of controls above the viewport."""
        raise NotImplementedError

    def _sync_controls(self, state: S) -> None:
        raise NotImplementedError

    def _resolve_variable_names(self, state: S) -> S:
        """Return `state` with the current Python expression for the displayed data."""
        return state

    def _open_comm(self) -> None:
        with STATE_LOCK:
            if self._phase != "new":
                return
            self._phase = "open"
            self.controls = controls = ControlFactory(self.try_action)
            self.layout = controls.layout
            self._message = controls.make_widget(ipywidgets.HTML, "message")
            styles = f"<style>{_STYLES}{self._snapshot.css}</style>"
            self.children = [
                controls.make_widget(ipywidgets.HTML, "hidden", value=styles),
                *self._make_rows(),
                *self.viewport.make_widgets(controls),
                self._message,
            ]
            self.update_state(lambda state: state)
            super().open()
            if self._shell:
                self._shell.events.register("post_run_cell", self._refresh_variable_names)
            if is_in_kernel():
                formatter = self._shell.display_formatter.mimebundle_formatter
                formatter.for_type(ipywidgets.Box, _format_container)

    def _refresh_variable_names(self, _: object) -> None:
        if self._resolve_variable_names(self.state) is not self.state:
            self.update_state(lambda state: state)

    def _run_commands(self, transitions: list[Callable[[S], S]]) -> None:
        def apply_transitions(state: S) -> S:
            message = ""
            for transition in transitions:
                try:
                    state, message = transition(state), ""
                except TensorLogError as error:
                    message = str(error)
            # A resize is not a user action, so it does not clear the message.
            if state.columns == self.state.columns or message:
                self._show_message(message)
            return state

        self.update_state(apply_transitions)

    def _show_message(self, text: str) -> None:
        classes = "mathjax_ignore tex2jax_ignore"
        self._message.value = text and str(build_tag("span", "", text, title=text, class_=classes))

    def _display_snapshot(self) -> None:
        with STATE_LOCK:
            self._snapshot.display_frame(self.viewport.frame, repr(self))
            self.viewport.show_fallback()

    def _update_snapshot(self) -> None:
        with STATE_LOCK:
            if self._phase == "open" and self._snapshot.is_displayed:
                bundle = self._snapshot.update_frame(self.viewport.frame, repr(self))
                self.viewport.send_snapshot(self._snapshot.id, bundle)

    def _ipython_display_(self) -> None:
        with STATE_LOCK:
            if self._phase == "closed" or not is_in_kernel():
                hint = "" if is_in_kernel() else "\nImages and controls require a notebook."
                html = to_html(self.viewport.frame)
                display({"text/html": html, "text/plain": repr(self) + hint}, raw=True)
                return
            self._display_snapshot()
            view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
            display({"application/vnd.jupyter.widget-view+json": view, "text/plain": ""}, raw=True)

    def __repr__(self) -> str:
        with STATE_LOCK:
            frame = self.viewport.frame
            return repr(RenderedOutput([item for item in frame if not isinstance(item, Markup)]))


def _format_container(container: ipywidgets.Box) -> Any:
    """Display the snapshots of the applications in `container`, and return its own MIME bundle."""
    for application in _iter_applications(container):
        application._display_snapshot()
    return container._repr_mimebundle_()


def _iter_applications(widget: object) -> Iterator[Application[Any]]:
    if isinstance(widget, Application):
        yield widget
    elif isinstance(widget, ipywidgets.Box):
        for child in widget.children:
            yield from _iter_applications(child)
