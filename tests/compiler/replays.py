"""A small project to recompile, and reference sizes from plain clang and llvm-size."""

import json
import subprocess
import tempfile
from pathlib import Path

import pytest

import tensorlog_nb as tl

from ..tools import require_program

SOURCE = """void ext(int);
static void tiny(int x) { ext(x); }
void big(int x) { ext(x); ext(x + 1); ext(x * 3); ext(x - 7); }
void other(int x) { ext(x ^ 5); ext(x); ext(SECRET); }
void user(int x) {
  tiny(x);
  big(x);
  other(x);
  big(x + 9);
  tiny(4);
}
int ballast(int *p) {
  int s = 0; while (*p) { ext(*p); s += p[1] * p[2] - p[3]; ext(s); p += s; } return s;
}
"""
HIGH_PRESSURE_SOURCE = """void ext(int);
#define BODY int a = p[0], b = p[1], c = p[2], d = p[3], e = p[4], f = p[5], g = p[6], h = p[7]; \\
  while (n--) { ext(a + n); a += b; b ^= c; c += d; d *= e; e += f; f -= g; g += h; } return a;
int first(int *p, int n) { BODY }
int second(int n, int *p) { BODY }
"""
FLAGS = "-Oz -DSECRET=4242 -c a.c -o a.o"


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    (tmp_path / "home" / "project").mkdir(parents=True)
    (tmp_path / "scratch").mkdir()
    monkeypatch.chdir(tmp_path / "home" / "project")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    write_file("a.c", SOURCE)


def write_file(path, text):
    Path(path).write_text(text, encoding="utf-8")


def make_command(flags=FLAGS):
    return f"{require_program('clang-22')} {flags}"


def invert_default(observation):
    return not observation.array("inlining_default")


@pytest.fixture
def log():
    return tl.capture(make_command(), policy=invert_default, score="size", out="a.log")


def measure_size(path="a.o"):
    return int(subprocess.check_output([require_program("llvm-size-22"), path]).split()[6])


def measure_plain_size(flags=FLAGS):
    subprocess.run(make_command(flags).split(), check=True)
    return measure_size()


def measure_size_with(actions, flags=FLAGS):
    """Return the size with `actions`, followed by the default's."""
    remaining_actions = list(actions)
    tl.capture(
        make_command(flags),
        policy=lambda s: remaining_actions.pop(0) if remaining_actions else s["inlining_default"],
    )
    return measure_size()


def get_actions(log, name="inlining_decision"):
    return log[name].array.ravel().tolist()


def list_temporary_files():
    return list(Path(tempfile.tempdir).iterdir())


def get_changes(blame):
    return {entry.index: entry.change for entry in blame}


def capture_project(**options):
    Path("lib").mkdir(exist_ok=True)
    write_file("lib/b.c", SOURCE.replace("big(x + 9)", "other(2)"))
    write_file("empty.c", "int x;")
    entries = [
        {
            "directory": str(Path.cwd()),
            "file": name,
            "command": make_command(FLAGS.replace("a.c", name)),
        }
        for name in ("a.c", "lib/b.c", "empty.c")
    ]
    write_file("compile_commands.json", json.dumps(entries))
    return tl.capture("compile_commands.json", score="size", **options)


def write_counting_compiler():
    """Write ./cc, and return a function that returns its number of compiles since the last call."""
    script = 'case "$*" in *" -M "*|--version) ;; *) echo >> compiles ;; esac'
    write_file("cc", f'#!/bin/sh\n{script}\nexec {require_program("clang-22")} "$@"\n')
    Path("cc").chmod(0o755)

    def count_compiles():
        count = Path("compiles").stat().st_size
        write_file("compiles", "")
        return count

    return count_compiles
