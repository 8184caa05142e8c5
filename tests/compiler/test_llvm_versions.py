"""Every advisor on the oldest and the newest supported LLVM, checked against plain clang."""

import subprocess
from pathlib import Path

import pytest

import tensorlog_nb as tl

from ..tools import require_program
from .compilers import get_context_scores, run_llvm_size
from .compilers import scratch_directory as scratch_directory
from .replays import HIGH_PRESSURE_SOURCE, SOURCE

pytestmark = pytest.mark.parametrize("compiler", ["clang-17", "clang-23"])


def compile_without_advisor(compiler, source):
    Path("a.c").write_text(source, "utf-8")
    command = [require_program(compiler), "-Oz", "-DSECRET=1", "-c", "a.c", "-o", "a.o"]
    subprocess.run(command, check=True)
    return command, Path("a.o").read_bytes()


def test_inliner_is_captured_and_blamed(compiler):
    command, plain_object = compile_without_advisor(compiler, SOURCE)
    default = tl.capture(command, score="size")
    assert Path("a.o").read_bytes() == plain_object and not default.check().serious
    assert [(call.callee, call.location.line) for call in default[:2]] == [("tiny", 6), ("big", 7)]
    assert default["callee_basic_block_count"].min() == 1 == default["inlining_default"].max()
    plain_size = run_llvm_size("a.o")
    log = tl.capture(command, policy="always", score="size")
    assert log.blame().total_change == run_llvm_size("a.o") - plain_size > 0


@pytest.mark.parametrize(
    ("advisor", "policy"), [("evict", "last-legal"), ("priority", "all-equal")]
)
def test_register_allocator_is_captured(compiler, advisor, policy):
    command, plain_object = compile_without_advisor(compiler, HIGH_PRESSURE_SOURCE)
    default = tl.capture(command, advisor, score="spills")
    assert Path("a.o").read_bytes() == plain_object
    scores = get_context_scores(default)
    assert list(scores) == ["first", "second"] and min(scores.values()) > 0
    log = tl.capture(command, advisor, policy=policy, score="size")
    assert len(log) and list(get_context_scores(log)) == ["first", "second"]
