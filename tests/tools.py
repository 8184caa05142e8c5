"""Helpers that call the executable, the completer and HTML reprs as a user does."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from html import unescape
from pathlib import Path

import pytest
from IPython.core.completer import provisionalcompleter

TENSORLOG = Path(sysconfig.get_path("scripts"), "tensorlog")


def report_missing_dependency(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def run_tensorlog(*argv, **options):
    return subprocess.run([TENSORLOG, *map(str, argv)], capture_output=True, text=True, **options)


def run_two_ranks(module_name, directory):
    """Run a module in two processes, with the rank and `directory` as its arguments."""
    command, root = [sys.executable, "-m", module_name], Path(__file__).parents[1]
    processes = [subprocess.Popen([*command, str(rank), directory], cwd=root) for rank in (0, 1)]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def get_completions(shell, text):
    with provisionalcompleter():
        completions = shell.Completer.completions(text, len(text))
        return [text[: completion.start] + completion.text for completion in completions]


def get_html_text(result):
    """Return the visible text of the HTML repr of `result`."""
    return " ".join(unescape(re.sub("<[^>]*>", " ", result._repr_html_())).split())


def require_program(name):
    if not shutil.which(name):
        report_missing_dependency(
            f"{name} is not on PATH; Debian's package of that name, or llvm-22, has it"
        )
    return name
