"""Create core ipywidgets controls, update them without running their actions, and close them."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import ipywidgets

from ..core.catalog import Field, Key
from ..core.view import View
from ..text_formatting import escape_unprintable, truncate_text

STATE_LOCK = threading.RLock()
"""Guards all widgets. Cells, comms and timers each have a thread, and browsers can be linked."""


class ControlFactory:
    """The controls of one widget. They share a layout and styles, each of which needs a comm."""

    def __init__(self, try_action: Callable[[Callable[[], object]], bool]) -> None:
        self.layout = ipywidgets.Layout()
        self.widgets: list[Any] = [self.layout]
        self._try_action = try_action
        self._styles: dict[type, Any] = {}
        self._muted_widgets: set[Any] = set()
        self._state_texts: dict[Any, str] = {}

    def make_widget(
        self,
        widget_class: Any,
        role: str,
        action: Callable[..., object] | None = None,
        **traits: Any,
    ) -> Any:
        """Create a control with CSS class `tl-ROLE`. `action` runs on a click or a new value."""
        if style := getattr(getattr(widget_class, "style", None), "klass", None):
            if style not in self._styles:
                self._styles[style] = style()
                self.widgets.append(self._styles[style])
            traits["style"] = self._styles[style]
        classes = [f"tl-{name}" for name in role.split()]
        widget = widget_class(layout=self.layout, _dom_classes=classes, **traits)
        self.widgets.append(widget)
        if action and widget_class is ipywidgets.Button:
            widget.on_click(lambda _: self._try_action(action))
        elif action:
            widget.observe(lambda change: self._handle_change(widget, action, change.new), "value")
            # A timer that wrote to the widget during an update from the page would overwrite it.
            widget.set_state = partial(_call_with_lock, widget.set_state)
        return widget

    def make_row(self, *children: Any, role: str = "row") -> Any:
        return self.make_widget(ipywidgets.Box, role, children=children)

    def set_traits(self, widget: Any, **traits: Any) -> None:
        """Set traits in order, without running the widget's action."""
        # One message per trait: a slider that receives `max` and `value` together reports its old
        # value back, as if the user had moved it.
        self._muted_widgets.add(widget)
        try:
            for name, value in traits.items():
                if getattr(widget, name) != value:
                    setattr(widget, name, value)
        finally:
            self._muted_widgets.discard(widget)

    def set_text(self, box: Any, text: str) -> None:
        """Write the state's `text` if it changed. Otherwise invalid input stays for editing."""
        if text != self._state_texts.get(box, ""):
            self._state_texts[box] = text
            self.set_traits(box, value=text)
            box.remove_class("tl-invalid")

    def close_widgets(self, widgets: Iterable[Any]) -> None:
        for widget in list(widgets):
            self.widgets.remove(widget)
            widget.close()

    def _handle_change(self, widget: Any, action: Callable[[Any], object], value: Any) -> None:
        if widget in self._muted_widgets:
            return
        is_accepted = self._try_action(lambda: action(value))
        if isinstance(widget, ipywidgets.Text):
            set_class(widget, "tl-invalid", not is_accepted and widget.value == value)


def _call_with_lock(function: Callable[..., None], *arguments: Any) -> None:
    with STATE_LOCK:
        function(*arguments)


def set_class(widget: Any, name: str, is_enabled: bool) -> None:
    (widget.add_class if is_enabled else widget.remove_class)(name)


def set_visible(widget: Any, is_visible: bool) -> None:
    set_class(widget, "tl-hidden", not is_visible)


def format_column_label(view: View, key: Key) -> str:
    return escape_unprintable(
        truncate_text(view.specs[key].name if key is Field.SCORE else str(key), 60)
    )


def build_column_options(view: View, keys: Iterable[Key]) -> tuple[tuple[str, Key], ...]:
    return tuple((format_column_label(view, key), key) for key in keys if key is not Field.ID)
