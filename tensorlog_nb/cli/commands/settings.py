"""Notebook settings: `width` and `arrays`."""

from argparse import ArgumentParser

from ...errors import UsageError
from ...render.display import RenderedOutput
from ...render.elements import render_note
from ...render.screen import screen
from ..command import Command, CommandRequest, CommandResult

WIDTH_RANGE = range(20, 10_001)


def _add_width_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("width", nargs="?", type=str.lower, metavar="N|auto|off")


def _run_width(request: CommandRequest) -> CommandResult:
    width = request.arguments.width
    if width is None:
        return CommandResult(
            RenderedOutput([render_note(f"Text is {screen.columns} columns wide.")])
        )
    if width not in ("auto", "off") and not (width.isdecimal() and int(width[:9]) in WIDTH_RANGE):
        raise UsageError(
            f"width must be auto, off, or {WIDTH_RANGE[0]} to {WIDTH_RANGE[-1]:,}, got {width!r}."
        )
    request.notebook_session.set_width(width)
    return CommandResult(None)


def _add_arrays_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("state", choices=["on", "off"], type=str.lower)


def _run_arrays(request: CommandRequest) -> CommandResult:
    request.notebook_session.set_array_rendering(request.arguments.state == "on")
    return CommandResult(None)


WIDTH = Command(
    "width",
    "set the text width: a column count, or auto to match the page",
    _run_width,
    _add_width_arguments,
    takes_log=False,
    is_available_in_shell=False,
)
ARRAYS = Command(
    "arrays",
    "render every array as a tensor",
    _run_arrays,
    _add_arrays_arguments,
    takes_log=False,
    is_available_in_shell=False,
)
