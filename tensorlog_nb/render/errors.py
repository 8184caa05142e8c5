"""Rendering of an error as a short message with next steps."""

import traceback
from pathlib import Path

from ..errors import TensorLogError
from ..text_formatting import escape_unprintable, truncate_text
from .elements import Element, Listing, Span
from .text.writer import apply_ansi_style, to_text

_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])


def render_error(error: TensorLogError) -> list[Element]:
    """Render `error`. A single next step goes on the same line as the message."""
    lines = [str(error)] if len(error.next_steps) < 2 else [error.message, *error.next_steps]
    return [Listing([[Span(type(error).__name__, "red"), ": ", lines[0]], *zip(lines[1:])])]


def format_traceback(error: TensorLogError) -> list[str]:
    lines = to_text(render_error(error), 0, use_color=True).splitlines()
    # Only the last frame of the user's own code is useful.
    frames = traceback.extract_tb(error.__traceback__)
    first_internal = next(
        (
            index
            for index, frame in enumerate(frames)
            if frame.filename.startswith(_PACKAGE_DIRECTORY)
        ),
        0,
    )
    if (
        first_internal
        and (caller := frames[first_internal - 1]).line
        and "IPython" not in caller.filename
    ):
        source = escape_unprintable(truncate_text(caller.line))
        lines.append(apply_ansi_style(f"Raised at line {caller.lineno}: {source}", "muted"))
    return lines
