"""The `tensorlog` executable."""

import json
import os
import pty
import subprocess
import sys

import pytest

import tensorlog_nb as tl

from ..logs import encode_log, get_log_path
from ..tools import TENSORLOG, run_tensorlog

EVICT = get_log_path("evict-scored")


def parse_strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("argv", "status"),
    [
        (["info", EVICT], 0),
        (["print", "--help"], 0),
        (["print", EVICT, "nothing"], 2),
        (["info"], 2),
        (["width", "80"], 2),
        (["info", "nothing.log"], 3),
        (["list", __file__], 3),
        (["print", EVICT, "mask", "-w", "/dev/full"], 3),
        (["list", get_log_path("cut-in-tensor")], 4),
        (["dump", get_log_path("cut-in-tensor")], 4),
    ],
)
def test_exit_code_matches_outcome(argv, status):
    process = run_tensorlog(*argv)
    assert (process.returncode, len(process.stderr.splitlines())) == (status, int(status > 0))
    assert bool(process.stdout) == (status in (0, 4))


def test_json_is_strict_and_exact():
    path = get_log_path("all-types")
    features = parse_strict_json(run_tensorlog("info", path, "--json").stdout)["features"]
    assert {feature["name"]: feature["max"] for feature in features}["uint64s"] == 2**64 - 1
    floats = parse_strict_json(run_tensorlog("print", path, "floats[:, 0]", "--json").stdout)
    assert floats["values"].count("nan") == floats["summary"]["nan"] == 4
    assert (
        len(list(map(parse_strict_json, run_tensorlog("dump", path, "--json").stdout.splitlines())))
        == 17
    )


def test_escape_codes_require_terminal_and_are_escaped_in_names(tmp_path):
    (path := tmp_path / "a.log").write_bytes(
        encode_log({"\x1b[2J": [1]}, contexts=[("\x1b]0;", 1)])
    )
    for command in "info", "list", "dump":
        assert "\\x1b[2J" in (text := run_tensorlog(command, path).stdout) and "\x1b" not in text
    primary_fd, terminal_fd = pty.openpty()
    subprocess.run([TENSORLOG, "info", path], stdout=terminal_fd, env={"TERM": "xterm"}, check=True)
    output = os.read(primary_fd, 10_000)
    os.close(primary_fd), os.close(terminal_fd)
    assert b"\x1b[1m" in output and b"\x1b[2J" not in output


@pytest.mark.parametrize(
    "program", [[TENSORLOG, "dump"], [sys.executable, "-m", "tensorlog_nb.log_reader"]]
)
def test_dump_exits_silently_on_broken_pipe(program):
    with subprocess.Popen([*program, EVICT], stdout=-1, stderr=-1) as dump:
        assert dump.stdout.readline().startswith(b"context: ")
        dump.stdout.close()
        assert (dump.stderr.read(), dump.wait()) == (b"", 0)


def test_context_dump_matches_streamed_dump():
    name = tl.load(EVICT)[-1].context
    with EVICT.open("rb") as file:
        full_dump = run_tensorlog("dump", "-", stdin=file).stdout
    assert (
        full_dump[full_dump.index(f"context: {name}") :]
        == run_tensorlog("dump", EVICT, "-c", name).stdout
    )


@pytest.mark.parametrize(
    ("line", "token", "expected"),
    [
        ("li", "li", "list"),
        (f"print {EVICT} liver", "liver", "liverange_size"),
        (f"info {EVICT.parent}/pri", f"{EVICT.parent}/pri", str(get_log_path("priority"))),
    ],
)
def test_bash_completion_prints_candidates(line, token, expected):
    environment = {"COMP_LINE": f"tensorlog {line}", "COMP_POINT": str(10 + len(line))}
    assert run_tensorlog("tensorlog", token, "", env=environment).stdout.split() == [expected]


def test_standard_input_is_not_overwritten(tmp_path):
    (path := tmp_path / "a.log").write_bytes(data := encode_log({"x": [1, 2]}))
    with path.open("rb") as file:
        assert run_tensorlog("save", "-", path, "--where", "x > 1", stdin=file).returncode == 3
    assert path.read_bytes() == data


def test_dump_includes_policy_column():
    text = run_tensorlog("dump", tl.sample("inline"), "--with-policy", "never").stdout
    assert text.count("\npolicy: 0") == 65
