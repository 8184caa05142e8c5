"""Conversion of any result to elements, HTML or text."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..arrays.result import Displayable
from .dispatch import Renderer, find_renderer, render_nested, unwrap_log
from .elements import Element
from .html.writer import to_html
from .screen import screen
from .text.writer import to_text


@dataclass(frozen=True, repr=False)
class RenderedOutput(Displayable):
    """A result that consists of elements that are already rendered."""

    elements: Sequence[Element]
    columns: int | None = None
    """The text width, or None for the screen's."""

    @property
    def lines(self) -> list[str]:
        return repr(self).splitlines()


def render_html(result: Displayable) -> str:
    return to_html(render_elements(result), has_hover=True)


def render_text(result: Displayable, *, use_color: bool = False) -> str:
    return to_text(render_elements(result), _get_text_width(result), use_color=use_color)


def render_mime_bundle(result: Displayable) -> dict[str, str]:
    """Return the HTML and the plain text of `result`, from one pass over the data."""
    elements = render_elements(result)
    return {
        "text/html": to_html(elements, has_hover=True),
        "text/plain": to_text(elements, _get_text_width(result)),
    }


def render_elements(result: Displayable) -> Sequence[Element]:
    if isinstance(result, RenderedOutput):
        return result.elements
    import_renderer(result)
    return render_nested(result)


def import_renderer(result: Displayable) -> Renderer | None:
    """Import the module that renders `result`, and return its renderer."""
    result_type = type(unwrap_log(result))
    # Importing every renderer would import every analysis, so a log's overview is tried first.
    if not find_renderer(result_type):
        from .results import overview  # noqa: F401
    if not find_renderer(result_type):
        from . import renderers  # noqa: F401
    return find_renderer(result_type)


def _get_text_width(result: Displayable) -> int:
    return (isinstance(result, RenderedOutput) and result.columns) or screen.columns
