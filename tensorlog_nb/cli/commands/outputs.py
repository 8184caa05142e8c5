"""Commands whose output is not text: `browse`, `plot` and `save`."""

from argparse import ArgumentParser
from pathlib import PurePath
from typing import Any

import numpy as np

from ...errors import UsageError
from ...io.registry import get_format_by_suffix
from ...render.display import RenderedOutput
from ...render.elements import render_note
from ...runtime.progress import is_in_kernel
from ...storage.atomic_output import open_atomic_output
from ...text_formatting import format_count
from ..command import Command, CommandRequest, CommandResult

PLOT_NAME_COUNTS = {"scores": None, "hist": 1, "ecdf": 1, "timeline": 1, "scatter": 2, "grid": None}


def _add_browse_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("-n", "--number", type=int, default=0, metavar="N", help="initial index")
    parser.add_argument("-f", "--follow", action="store_true", help="update as the file grows")


def _run_browse(request: CommandRequest) -> CommandResult:
    return CommandResult(
        None,
        return_value=request.log.browse(request.arguments.number, follow=request.arguments.follow),
    )


def _add_plot_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("kind", choices=list(PLOT_NAME_COUNTS), type=str.lower)
    add("names", nargs="*", metavar="NAME", help="features; after scores: hist, ecdf or contexts")
    add("--by", metavar="QUERY", help="split hist or scatter by action, context or a feature")
    add("--bins", type=int, metavar="N", help="for hist and scores")
    add("-o", "--output", metavar="FILE", help="a .png, .svg or .pdf file")


def _run_plot(request: CommandRequest) -> CommandResult:
    from matplotlib import pyplot

    arguments = request.arguments
    if not (arguments.output or request.session):
        raise UsageError("plot requires -o FILE in the shell, such as -o plot.png.")
    figure = np.ravel(_draw_plot(request))[0].figure
    if not arguments.output:
        is_shown = is_in_kernel() or pyplot.isinteractive()
        return CommandResult(
            None
            if is_shown
            else RenderedOutput([render_note("To see it, add -o FILE or use %matplotlib.")])
        )
    pyplot.close(figure)
    file_format = PurePath(arguments.output).suffix[1:].lower() or "png"
    if file_format not in ("png", "svg", "pdf"):
        raise UsageError(f"Unsupported plot format .{file_format}.", "Use .png, .svg or .pdf.")
    with open_atomic_output(arguments.output, request.protected_paths) as file:
        figure.savefig(file, format=file_format, dpi=150)
    return CommandResult(RenderedOutput([render_note(f"Saved the plot to {arguments.output}.")]))


def _draw_plot(request: CommandRequest) -> Any:
    arguments, plots = request.arguments, request.log.plot
    expected_count = PLOT_NAME_COUNTS[arguments.kind] or (
        min(len(arguments.names), 1) if arguments.kind == "scores" else None
    )
    if expected_count not in (None, len(arguments.names)):
        raise UsageError(
            f"plot {arguments.kind} takes {format_count(expected_count or 1, 'name')}, "
            f"got {len(arguments.names)}."
        )
    options = {
        name: value for name in ("by", "bins") if (value := vars(arguments)[name]) is not None
    }
    accepted_options = {"hist": {"by", "bins"}, "scatter": {"by"}, "scores": {"bins"}}.get(
        arguments.kind, set()
    )
    for name in options.keys() - accepted_options:
        raise UsageError(f"plot {arguments.kind} does not take --{name}.")
    names = [arguments.names or None] if arguments.kind == "grid" else arguments.names
    return getattr(plots, arguments.kind)(*names, **options)


def _add_save_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "path", metavar="OUT", help=".parquet, .csv, .npz, .tfrecord, .html, or else a log"
    )
    parser.add_argument(
        "--partition",
        choices=["size", "file"],
        type=str.lower,
        help="write a directory of Parquet files",
    )
    parser.add_argument(
        "--baseline", metavar="LOG", help="score each step with its reward against this run"
    )
    parser.add_argument(
        "--include-defines", action="store_true", help="export -D values, which a replay needs"
    )


def _run_save(request: CommandRequest) -> CommandResult:
    log, path = request.log, request.arguments.path
    if path == "-":
        raise UsageError("OUT must be a path, whose suffix selects the format, got '-'.")
    baseline = request.resolve_log(name) if (name := request.arguments.baseline) else None
    partition, include_defines = request.arguments.partition, request.arguments.include_defines
    log.save(path, partition=partition, baseline=baseline, include_defines=include_defines)
    format_name = "Parquet parts" if partition else _get_format_name(path)
    message = f"Saved {format_count(len(log), 'observation')} to {path} ({format_name})."
    return CommandResult(
        RenderedOutput([render_note(message)]),
        lambda: {"path": path, "observations": len(log), "format": format_name},
    )


def _get_format_name(path: str) -> str:
    from ...render.report import is_report_path

    return "HTML report" if is_report_path(path) else get_format_by_suffix(path).name


BROWSE = Command(
    "browse",
    "open the observation browser",
    _run_browse,
    _add_browse_arguments,
    is_available_in_shell=False,
)
PLOT = Command(
    "plot", "plot scores, histograms, timelines or scatter plots", _run_plot, _add_plot_arguments
)
SAVE = Command(
    "save", "export as Parquet, CSV, npz, HTML, a trace or a log", _run_save, _add_save_arguments
)
