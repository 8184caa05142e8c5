"""Redaction of the home directory and of macro values."""

import subprocess

import pytest

from tensorlog_nb.redaction import (
    has_redacted_values,
    redact_command,
    redact_diagnostic,
    redact_home,
    redact_macro_values,
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/root", "~"),
        ("-I/root/include --sysroot=/root/sdk", "-I~/include --sysroot=~/sdk"),
        ("cannot open '/root/a.c' in /root.", "cannot open '~/a.c' in ~."),
        ("encoder/root/conv", "encoder/root/conv"),
        ("res-net/root/conv", "res-net/root/conv"),
        ("/srv/root/a /rootfs /root.bak", "/srv/root/a /rootfs /root.bak"),
    ],
)
def test_redact_home_matches_only_at_start_of_path(text, expected, monkeypatch):
    monkeypatch.setenv("HOME", "/root")
    assert redact_home(text) == expected


def test_redact_command_handles_home_with_quote_and_space(monkeypatch):
    monkeypatch.setenv("HOME", "/home/pat o'brien")
    assert redact_command(["cc", "/home/pat o'brien/a.c"]) == "cc ~/a.c"


@pytest.mark.parametrize(
    "options",
    [
        "-DKEY=secret",
        "-D KEY=secret",
        "-DKEY(x)=a=secret",
        "--define-macro=KEY=secret",
        "--define-macro KEY=secret",
        "-Wp,-DKEY=secret",
        "-Xclang -D -Xclang KEY=secret",
        "-Xclang=-DKEY=secret",
    ],
)
def test_redact_macro_values_handles_every_spelling(options):
    argv = ["clang", "-DNDEBUG", "-std=c11", *options.split(), "a.c"]
    redacted_argv = redact_macro_values(argv)
    assert redacted_argv[:3] + redacted_argv[-1:] == ["clang", "-DNDEBUG", "-std=c11", "a.c"]
    assert "KEY" in redacted_argv[-2] and "secret" not in redacted_argv[-2]
    assert has_redacted_values(redacted_argv) and not has_redacted_values(argv)


@pytest.mark.parametrize(
    ("source", "value", "fragment"),
    [
        ("#include KEY", '"10.20.30.41"', "30"),
        ("double x = KEY;", "10.20.30.41", "41"),
        ("int x = KEY;", "qz-xw", "qz"),
        ("int x = KEY;", "98zq", "zq"),
        ("_Static_assert(0, KEY);", '"to be or 77"', "77"),
        ('_Static_assert(KEY == 4, "");', "987", "987"),
        ("#define P(a) a##_id\n#define Q(a) P(a)\nint x = Q(KEY);", "hunter2", "hunter"),
    ],
)
def test_redact_diagnostic_removes_value_from_real_error(source, value, fragment, tmp_path):
    (tmp_path / "a.c").write_text(source)
    argv = ["clang-22", "-fsyntax-only", f"-DKEY={value}", "a.c"]
    error = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True).stderr
    redacted_text = redact_diagnostic(error, argv)
    assert fragment in error and fragment not in redacted_text
    assert redacted_text.startswith(error.partition(" ")[0]) and "error:" in redacted_text


def test_redact_diagnostic_keeps_unrelated_error():
    error = "src/main.c:1:10: error: use of undeclared identifier 'x'\n1 error generated."
    assert redact_diagnostic(error, ["cc", "-DA=1", "-DB=10", "-DNAME=example"]) == error
