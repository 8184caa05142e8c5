"""Changing several decisions at once, and the diff of the resulting assembly."""

import json
import re
import subprocess

import pytest

import tensorlog_nb as tl

from ..tools import get_html_text, run_tensorlog
from .compilers import get_context_scores
from .replays import (
    HIGH_PRESSURE_SOURCE,
    capture_project,
    get_actions,
    make_command,
    measure_size,
    measure_size_with,
    write_file,
)
from .replays import project_directory as project_directory

# Inlining `outer` adds a decision about its call of `inner`, and so shifts the later indexes.
NESTED_SOURCE = """void ext(int);
void inner(int x) { ext(x); ext(x + 1); ext(x * 3); ext(x - 7); }
void outer(int x) { inner(x); ext(x); ext(x ^ 9); }
void last(int x) { ext(x ^ 5); ext(x); ext(4); ext(x * x); }
void first_user(int x) { outer(x); ext(1); }
void second_user(int x) { first_user(x); last(x); ext(2); }
"""


def list_inlined_calls(log):
    return {(call.caller, call.callee) for call in log if call.inlined}


def test_several_changes_equal_one_compile_with_all():
    log = tl.capture(make_command(), policy="never", score="size")
    size, result = measure_size(), log.what_if({3: True, 1: None})
    assert get_actions(result.b) == [0, 1, 0, 1, 0]
    assert result.total_change == measure_size_with([0, 1, 0, 1, 0]) - size
    assert "2 decisions" in get_html_text(result)
    assert result.to_dict()["changes"][1] == {"index": 3, "recorded": 0, "action": 1}


def test_second_what_if_keeps_first_change():
    log = tl.capture(make_command(), policy="never", score="size")
    first = log.what_if(3).b
    first.save("first.log")
    for changed_log in first, tl.load("first.log", trust=True):
        result = changed_log.what_if(1)
        assert get_actions(result.b) == [0, 1, 0, 1, 0] and result.by_own_policy
    assert result.b.metadata.policy == "never with decisions 1, 3 changed"
    assert get_actions(result.b.what_if(4).b) == [0, 1, 0, 1, 1]


def test_later_change_follows_its_call_when_indexes_shift():
    write_file("a.c", NESTED_SOURCE)
    log = tl.capture(make_command(), policy="never", score="size")
    indexes = {call.callee: call.position for call in log}
    result = log.what_if({indexes["outer"]: 1, indexes["last"]: 1})
    assert len(result.b) > len(log)
    assert list_inlined_calls(result.b) == {("first_user", "outer"), ("second_user", "last")}
    positions_by_call = {(call.caller, call.callee): call.position for call in result.b}
    with pytest.raises(tl.UsageError, match=r"\(inner in first_user\) no longer occurs"):
        result.b.what_if({indexes["outer"]: 0, positions_by_call["first_user", "inner"]: 1})


def test_changes_in_several_modules_are_combined():
    log = capture_project(policy="never", out="logs")
    result = log.what_if({1: None, 7: None})
    assert [module.name for module in result.b.metadata.modules] == ["a.c", "lib/b.c"]
    assert result.total_change == log.what_if(1).total_change + log.what_if(7).total_change
    assert [call.callee for call in result.b if call.inlined] == ["big", "other"]


def test_invalid_mapping_raises():
    log = tl.capture(make_command(), policy="never")
    for arguments in ({},), ({0: 1}, 1), ({4: 1, -1: 0},), ({"0": 1},), ({0: 2},):
        with pytest.raises(tl.UsageError, match=r"non-empty|already changed|must be"):
            log.what_if(*arguments)


def test_what_if_command_accepts_list_of_changes():
    tl.capture(make_command(), policy="never", out="a.log")
    result = json.loads(run_tensorlog("what-if", "a.log", "1,3=1", "--trust", "--json").stdout)
    assert [(change["index"], change["action"]) for change in result["changes"]] == [(1, 1), (3, 1)]


def test_assembly_diff_of_eviction_matches_clang():
    write_file("a.c", HIGH_PRESSURE_SOURCE)
    flags = "--target=x86_64-linux-gnu -O2 -c a.c -o a.o"
    default = tl.capture(make_command(flags), "evict", score="size", out="default.log")
    log = tl.capture(make_command(flags), "evict", policy="first-legal", score="size", out="b.log")
    pair = tl.compare(default, log).worst()
    (function,) = diff = pair.diff_assembly()
    assert function.change == pair.total_change != 0
    assert function.size_a == get_context_scores(default)[function.name]

    command = make_command(flags.replace("-c", "-S -Rpass-missed=regalloc").replace("a.o", "-"))
    plain_process = subprocess.run(command.split(), capture_output=True, text=True, check=True)
    remarks = [
        line for line in plain_process.stderr.splitlines() if "generated in function" in line
    ]
    remark = remarks[["first", "second"].index(function.name)]
    for kind, count in ("spills", function.spills_a), ("reloads", function.reloads_a):
        assert count == sum(map(int, re.findall(rf"(\d+) (?:folded )?{kind} ", remark))) > 0
    plain_instructions = {
        " ".join(line.split("#")[0].split()) for line in plain_process.stdout.split("\n")
    }
    removed_lines = [
        line[1:].split("#")[0].strip() for line in function.diff.split("\n") if line[0] == "-"
    ]
    assert (
        removed_lines
        and {line for line in removed_lines if ".LBB" not in line} <= plain_instructions
    )
    assert f"{function.spills_a} → {function.spills_b}" in get_html_text(diff)

    arguments = "diff-assembly", "default.log", "b.log", "--worst"
    assert "--trust" in run_tensorlog(*arguments).stderr
    assert json.loads(run_tensorlog(*arguments, "--trust", "--json").stdout) == diff.to_records()


@pytest.mark.parametrize("target", ["aarch64-linux-gnu", "arm64-apple-macos"])
def test_assembly_diff_of_what_if_lists_only_changed_function(target):
    flags = f"--target={target} -Os -DSECRET=1 -c a.c -o a.o"
    result = tl.capture(make_command(flags), policy="never", score="size").what_if(2)
    (function,) = result.diff_assembly()
    assert (function.name, function.change) == ("user", result.functions[0].change)
    assert re.search(r"(?m)^- +bl _?other$", function.diff)


def test_assembly_diff_ignores_renumbered_blocks():
    write_file(
        "a.c",
        """void ext(int);
void guard(int x) { if (x > 9) ext(x * 3); ext(x); }
void user(int x, int *p) { guard(x); while (*p) { if (p[1]) ext(p[2]); p += p[3]; } ext(7); }
""",
    )
    (function,) = (
        tl.capture(make_command(), policy="never", score="size").what_if(0).diff_assembly()
    )
    lines = function.diff.splitlines()
    assert [line for line in lines if line[0] == "-" and "LBB" in line] == []
    assert sum(line.startswith("+.LBB") for line in lines) == 1
