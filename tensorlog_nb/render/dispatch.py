"""The registry that maps each result type to its renderer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from ..arrays.result import Displayable
from ..core.view import View, get_view, is_log
from ..errors import TensorLogError
from .elements import Element, Notice


class Renderer(NamedTuple):
    render: Callable[[Any], Sequence[Element]]
    title: str
    """The title of an HTML report of the result."""
    get_views: Callable[[Any], Sequence[View]]
    """Returns the logs that the result was computed from."""


class _Decorator(Protocol):
    def __call__[Function: Callable[..., list[Element]]](self, render: Function) -> Function: ...


_renderers: dict[type, Renderer] = {}


def register_renderer[Result: Displayable](
    result_type: type[Result],
    title: str,
    get_views: Callable[[Result], Sequence[View]] = lambda _: (),
) -> _Decorator:
    """Return a decorator that registers a function as the renderer of `result_type`."""

    def register[Function: Callable[..., list[Element]]](render: Function) -> Function:
        _renderers[result_type] = Renderer(render, title, get_views)
        return render

    return register


def find_renderer(result_type: type) -> Renderer | None:
    """Return the renderer of `result_type` or of its nearest base class, if one is registered."""
    return next((_renderers[base] for base in result_type.__mro__ if base in _renderers), None)


def unwrap_log(result: Displayable) -> Displayable:
    """Return the view of a `Log`, and any other result unchanged."""
    return get_view(result) if is_log(result) else result


def render_nested(result: Displayable) -> Sequence[Element]:
    """Render a result whose renderer is already imported, such as one inside another result."""
    result = unwrap_log(result)
    renderer = find_renderer(type(result))
    assert renderer, f"no renderer is registered for {type(result).__name__}"
    try:
        return renderer.render(result)
    except TensorLogError as error:
        # Raised from a repr, the error would be shown twice and would not stop the notebook.
        return [Notice("error", "Cannot be shown.", str(error))]
