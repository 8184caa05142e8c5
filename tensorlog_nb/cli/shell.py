"""The `tensorlog` executable."""

import gc
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import TextIO

from .. import __version__
from ..arrays.result import Displayable
from ..cli_shared import error
from ..errors import (
    DamagedLogError,
    OutOfRangeError,
    TensorLogError,
    TensorLogWarning,
    UnknownNameError,
    UsageError,
)
from ..render.display import render_text
from .command import ExitStatus
from .completion import get_candidates
from .dispatch import iter_output_text, run_command


def main(arguments: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if arguments is None else list(arguments)
    # Scanning imported modules for garbage, now and at exit, takes 10% of a short run.
    gc.freeze()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        with warnings.catch_warnings(action="ignore", category=TensorLogWarning):
            status = (
                _print_completions(argv) if "COMP_LINE" in os.environ else _run_command_line(argv)
            )
        sys.stdout.flush()
    except TensorLogError as exception:
        return _report_error(str(exception), _get_exit_status(exception))
    except KeyboardInterrupt as interrupt:
        if interrupt.args:
            print(interrupt, file=sys.stderr)
        return ExitStatus.INTERRUPTED
    except OSError as exception:
        # Otherwise the flush of stdout at exit raises again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        is_pipe_closed = isinstance(exception, BrokenPipeError)
        return (
            ExitStatus.SUCCESS
            if is_pipe_closed
            else _report_error(str(exception), ExitStatus.FAILURE)
        )
    return status


def _run_command_line(argv: list[str]) -> ExitStatus:
    if argv == ["--version"]:
        print(f"tensorlog {__version__}")
        return ExitStatus.SUCCESS
    result, request = run_command(argv, None)
    sys.stdout.writelines(iter_output_text(result, use_color=_can_use_color(sys.stdout)))
    problems = [problem for log in request.opened_logs for problem in log.problems]
    if not (sys.stdout.isatty() and isinstance(result.output, Displayable)):
        for problem in problems:
            print(f"WARNING: {problem}", file=sys.stderr)
    return result.status or (ExitStatus.CORRUPT_LOG if problems else ExitStatus.SUCCESS)


def _print_completions(argv: list[str]) -> ExitStatus:
    """Print completions for bash's `complete -C`, which passes the current token as `argv[1]`."""
    line = os.environ["COMP_LINE"][: int(os.environ["COMP_POINT"])]
    prefix, candidates = get_candidates(line.partition(" ")[2], None)
    token = argv[1].replace("\\", "")
    is_quoted = line.removesuffix(argv[1]).endswith(("'", '"'))
    for text in (token + candidate[len(prefix) :] for candidate in candidates):
        print(text if is_quoted else re.sub(r"([^\w./:=,+@%-])", r"\\\1", text))
    return ExitStatus.SUCCESS


def _get_exit_status(exception: TensorLogError) -> ExitStatus:
    if isinstance(exception, UsageError | UnknownNameError | OutOfRangeError):
        return ExitStatus.USAGE_ERROR
    return ExitStatus.CORRUPT_LOG if isinstance(exception, DamagedLogError) else ExitStatus.FAILURE


def _report_error(message: str, status: ExitStatus) -> ExitStatus:
    print(render_text(error(message), use_color=_can_use_color(sys.stderr)), file=sys.stderr)
    return status


def _can_use_color(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
