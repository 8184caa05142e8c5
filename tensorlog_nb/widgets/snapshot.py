"""A static copy of a widget's frame, which is visible whenever the widget has no kernel."""

import secrets

from IPython.display import display, update_display

from ..render.elements import render_note
from ..render.html.markup import Markup, build_tag
from ..render.html.writer import to_html
from .viewport import Frame

# Without its kernel, the widget's own output contains only "model not found".
_HIDE_MISSING_WIDGET = (
    "<style>.jp-OutputArea-child:has(.tl-snapshot)+div"
    ":not(:has(.widget-container,.tl-snapshot)){display:none}</style>"
)


class Snapshot:
    def __init__(self) -> None:
        self.id = f"tl-id-{secrets.token_hex(8)}"
        """The display id, and a CSS class of both the snapshot and its widget."""
        self.is_displayed = False

    @property
    def css(self) -> str:
        """The rule that hides the snapshot while its widget is connected."""
        return (
            f".jp-OutputArea-child:has(.tl-snapshot.{self.id})"
            f":has(~ * .tl-application.{self.id}:not(.jupyter-widgets-disconnected))"
            "{display:none !important}"
        )

    def display_frame(self, frame: Frame, text: str) -> None:
        """Add the snapshot to the current cell. The widget's output must be added next."""
        self.is_displayed = True
        display(self._build_bundle(frame, text), raw=True, display_id=self.id)

    def update_frame(self, frame: Frame, text: str) -> dict[str, str]:
        """Update every output of the snapshot, and return its MIME bundle."""
        bundle = self._build_bundle(frame, text)
        update_display(bundle, raw=True, display_id=self.id)
        return bundle

    def _build_bundle(self, frame: Frame, text: str) -> dict[str, str]:
        elements = [*frame, render_note("A snapshot. Run the cell to use the controls.")]
        html = build_tag("div", "", Markup(to_html(elements)), class_=f"tl-snapshot {self.id}")
        return {"text/html": str(html) + _HIDE_MISSING_WIDGET, "text/plain": text}
