"""Real compilers, and what their own tools report about their output."""

import subprocess
import tempfile
import time
from pathlib import Path

import pytest

import tensorlog_nb as tl

from ..tools import require_program

SOURCE = str(tl.sample("kernels.cpp"))
SMALL_SOURCE = """
int outside(int);
static int square(int x) { return outside(x) * outside(x + 1); }
int first(int x) { return square(x) + square(2 * x); }
int second(int x) { return square(x) - 1; }
const char *text = "read-only data counts";
"""


def make_clang_command(*flags, version=22):
    return [require_program(f"clang-{version}"), *flags, "-c", SOURCE]


def write_source_and_command(source, *flags, name="small.c"):
    Path(name).write_text(source, "utf-8")
    return [require_program("clang-22"), *flags, "-c", name]


def run_tool(*argv):
    return subprocess.check_output([require_program(argv[0]), *argv[1:]], encoding="utf-8")


def run_llvm_size(path):
    return int(run_tool("llvm-size-22", path).splitlines()[1].split()[0])


def get_context_scores(log):
    return {record["context"]: record["score"] for record in log.describe_contexts().to_records()}


def find_processes_using(directory):
    command_files = Path("/proc").glob("[0-9]*/cmdline")
    return subprocess.run(
        ["grep", "-lsF", "-f", "-", *command_files],
        input=str(directory),
        capture_output=True,
        encoding="utf-8",
    ).stdout.split()


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    """Yield the temporary directory, and check that no process, pipe or partial file remains."""
    (directory := tmp_path / "scratch_directory").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(directory))
    monkeypatch.setattr(tempfile, "tempdir", None)
    yield directory
    for _ in range(200):
        if not find_processes_using(directory):
            break
        time.sleep(0.05)
    assert not find_processes_using(directory) and not list(directory.glob("**/channel*"))
    assert not list(tmp_path.glob("*.tmp")) and not list(tmp_path.glob(".*.part"))
