"""Timing of one log through Python, the browser, the magic and the executable."""

import contextlib
import io
import subprocess

from IPython.core.interactiveshell import InteractiveShell

import tensorlog_nb as tl
from tests.tools import TENSORLOG

from .measure import format_ms, measure_seconds

INTERFACE_COLUMNS = [
    "`load`",
    "overview",
    "`check`",
    "`browse`",
    "`%tensorlog check`",
    "`tensorlog check`",
]


def measure_interfaces(path):
    """Return the formatted time for each of `INTERFACE_COLUMNS`. Each includes loading `path`."""
    # The files take seconds to read, so a small log warms up the code.
    for call in _make_calls(tl.sample("inline")):
        call()
    return [format_ms(measure_seconds(call)) for call in _make_calls(path)]


def _make_calls(path):
    shell = InteractiveShell.instance()
    shell.extension_manager.load_extension("tensorlog_nb")

    def run_magic():
        with contextlib.redirect_stdout(io.StringIO()):
            repr(shell.run_line_magic("tensorlog", f"check {path}"))

    return [
        lambda: tl.load(path),
        lambda: tl.load(path)._repr_mimebundle_(),
        lambda: tl.load(path).check()._repr_mimebundle_(),
        lambda: tl.load(path).browse().close(),
        run_magic,
        lambda: subprocess.check_output([TENSORLOG, "check", path]),
    ]
