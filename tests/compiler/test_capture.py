"""Captures of real compilers."""

import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

import tensorlog_nb as tl
from tensorlog_nb.core.view import get_view

from ..logs import load_without_warnings
from ..tools import require_program, run_tensorlog
from .compilers import (
    SMALL_SOURCE,
    SOURCE,
    find_processes_using,
    make_clang_command,
    run_llvm_size,
    write_source_and_command,
)
from .compilers import scratch_directory as scratch_directory


def test_clang_19_block_count_is_correct_with_and_without_default():
    log = tl.capture(make_clang_command("-Oz", version=19), policy="never", with_default=False)
    assert log["callee_basic_block_count"].max() > 1 and "inlining_default" not in log
    log_with_default = tl.capture(make_clang_command("-Oz", version=19), policy="never")
    assert all((log_with_default[name] == log[name]).all() for name in log.features)
    assert (
        0 < log_with_default["inlining_default"].mean() < 1
        and log_with_default[3].callee == log[3].callee is not None
    )


def test_two_policies_compare_by_size():
    default = tl.capture(" ".join(make_clang_command("-Oz")), score="size")
    always_inlined = tl.capture(
        make_clang_command("-Oz"),
        policy=lambda observation: observation["cost_estimate"] < 10**6,
        score="size",
    )
    comparison = tl.compare(default, always_inlined)
    assert comparison.scored[0].b == run_llvm_size("kernels.o") and comparison.losses == 1
    assert comparison.divergence.features == ["inlining_decision"]


def test_eviction_capture_equals_bundled_sample():
    command = make_clang_command("-O2", "--target=x86_64-linux-gnu")
    log = tl.capture(command, "evict", policy="last-legal", score="size")
    sample = load_without_warnings("evict-scored")
    assert log.scores.tolist() == sample.scores.tolist()
    assert np.array_equal(log["liverange_size"], sample["liverange_size"])


def test_metadata_records_command_compiler_and_policy():
    def skip_small_module(observation):
        return observation.module != "small.c"

    command = write_source_and_command(SMALL_SOURCE, "-Oz")
    log = tl.capture(command, policy=skip_small_module, score="size", out="a.log")
    (module,) = log.metadata.modules
    assert module.command[1:] == tuple(command[1:]) and module.working_directory == str(Path.cwd())
    assert (module.name, module.policy, module.whole) == ("small.c", "skip_small_module", True)
    assert "clang version 22" in module.compiler and not log["inlining_decision"].any()
    assert tl.load("a.log").metadata.modules == (module,)
    assert get_view(log).access.is_trusted and not get_view(tl.load("a.log")).access.is_trusted
    assert len(pickle.loads(pickle.dumps(log))) == 3
    first_bytes = Path("a.log").read_bytes()
    tl.capture(command, policy=skip_small_module, score="size", out="a.log")
    assert Path("a.log").read_bytes() == first_bytes
    other = tl.capture(command, policy="always").metadata.modules[0]
    assert other.details.output_digest != module.details.output_digest


def test_additional_policy_outputs_become_features():
    def policy(observation):
        return {"inlining_decision": False, "logits": np.float16([observation.id, 1]), "sure": True}

    with tl.step_through(write_source_and_command(SMALL_SOURCE, "-Oz"), score="size") as run:
        run.decide(False)
        mixed_log = run.finish(policy)
    log = tl.capture(write_source_and_command(SMALL_SOURCE, "-Oz"), policy=policy, score="size")
    assert list(log.features)[-3:] == ["logits", "sure", "inlining_decision"]
    vocabulary = tl.capture(write_source_and_command(SMALL_SOURCE, "-Oz")).vocab()
    assert not log.check_vocab(vocabulary).missing
    assert log["logits"].tolist() == [[0, 1], [1, 1], [2, 1]]
    assert "logits" not in mixed_log[0] and mixed_log[2]["logits"].tolist() == [2, 1]
    assert mixed_log.scores.tolist() == log.scores.tolist() and len(mixed_log.contexts) == 1
    with pytest.raises(tl.TensorLogError, match="'threshold' has the name of a feature"):
        tl.capture(
            write_source_and_command(SMALL_SOURCE, "-Oz"),
            policy=lambda observation: policy(observation) | {"threshold": 1},
        )


@pytest.mark.parametrize(
    ("advisor", "illegal_action"),
    [
        ("evict", 20),
        ("evict", 33),
        ("evict", -1),
        ("priority", -1),
        ("priority", np.nan),
        ("inline", None),
    ],
)
def test_illegal_action_is_not_sent(advisor, illegal_action):
    with tl.step_through(make_clang_command("-O2"), advisor, out="a.log") as run:
        with pytest.raises(tl.TensorLogError, match="must be"):
            run.decide(illegal_action)
        run.decide((run.choices or [5])[-1])
        assert len(run.log) == 1 and len(run.finish()) > 50 and run.observation is None


@pytest.mark.parametrize("failure", [ZeroDivisionError, KeyboardInterrupt])
def test_policy_error_keeps_partial_log(failure):
    def policy(observation):
        if observation.id == 5:
            raise failure
        return True

    with pytest.raises(failure) as error:
        tl.capture(make_clang_command("-Oz"), policy=policy)
    partial_path = error.value.__notes__[0].split()[-1].removesuffix(".")
    assert len(tl.load(partial_path, strict=True)) == 5


def test_compiler_exits_when_host_is_killed():
    policy = "lambda step: step.id < 5 or os.kill(os.getpid(), 9)"
    code = (
        f"import os, tensorlog_nb as tl; tl.capture({make_clang_command('-Oz')}, "
        f"policy={policy}, out='a.log')"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == -9
    assert len(tl.load("a.log", strict=True)) == 5


def test_capture_error_quotes_compiler_message():
    Path("bad.c").write_text("int f( {", "utf-8")
    Path("old").write_text("#!/bin/sh\necho clang version 14.0.6\n", "utf-8")
    Path("old").chmod(0o700)
    cases = {
        "-O0": make_clang_command(),
        "bad.c:1:8: error": "clang-22 -Oz -c bad.c",
        "not found": "clang-0",
    }
    cases |= {
        "prints clang version 14": "./old",
        "no such file or directory: ';'": [*make_clang_command("-Oz"), ";"],
    }
    for expected, command in cases.items():
        with pytest.raises(tl.CaptureError, match=expected):
            tl.capture(command, out="a.log")
        assert expected.startswith("no such") or not Path("a.log").exists()
    with pytest.raises(tl.CaptureError, match=r"timed out after 0\.5 s"):
        tl.capture(
            make_clang_command("-Oz"), policy=lambda observation: time.sleep(0.1) or 1, timeout=0.5
        )
    with pytest.raises(tl.TensorLogError, match="models/my_Policy"):
        tl.capture(make_clang_command("-O2"), policy="models/my_Policy")


def test_stopped_run_reports_incomplete_log(scratch_directory):
    outcomes = []
    with tl.step_through(make_clang_command("-O2"), "evict", out="a.log") as run:
        run.listeners.append(lambda: outcomes.append(run.outcome))
        run.decide(run.choices[0])
        with pytest.raises(tl.TensorLogError, match="cannot take over"):
            run.finish("default")
    assert outcomes == ["paused", "stopped"] and "before the compile finished" in repr(run)
    assert len(run.log) == 1 and run.log.metadata.whole is tl.load("a.log").metadata.whole is False
    with pytest.raises(tl.TensorLogError, match="Stopped after 1 decision"):
        run.finish()
    assert not list(scratch_directory.iterdir()) and not list(Path().glob("*.o*"))


def test_rerunning_cell_leaves_one_compiler_process(shell, scratch_directory):
    line = f"capture --policy by-hand -- {' '.join(write_source_and_command(SMALL_SOURCE, '-Oz'))}"
    runs = [shell.run_line_magic("tensorlog", line)]
    processes = len(find_processes_using(scratch_directory))
    runs += [shell.run_line_magic("tensorlog", line) for _ in range(2)]
    assert [run.outcome for run in runs] == ["stopped", "stopped", "paused"]
    assert len(find_processes_using(scratch_directory)) == processes > 0
    shell.run_cell("run.finish('never')").raise_error()
    assert len(shell.run_line_magic("tensorlog", "where inlining_decision == 0")) == 3


@pytest.mark.parametrize("flags", [[], ["-fno-integrated-cc1"]])
def test_stopped_compiler_removes_partial_output(flags):
    with tl.step_through(write_source_and_command(SMALL_SOURCE, "-Oz", *flags)):
        assert list(Path().glob("*.o.tmp"))
    assert not list(Path().glob("*.o*"))


def test_undisplayed_runs_continue_concurrently():
    command = write_source_and_command(SMALL_SOURCE, "-Oz")
    with tl.step_through(command) as first_run, tl.step_through(command) as other:
        assert first_run.outcome == other.outcome == "paused"


def test_capture_command_works_in_shell_and_magic(shell):
    result = run_tensorlog("capture", "--score", "size", "--", *make_clang_command("-Oz"))
    assert "65 observations" in result.stdout and len(tl.load("inline.log")) == 65
    shell.user_ns["mine"] = lambda observation: False
    log = shell.run_line_magic(
        "tensorlog", f"capture --policy mine -- {' '.join(make_clang_command('-Oz'))}"
    )
    assert len(log) and not log["inlining_decision"].any()


@pytest.mark.slow
def test_step_through_buttons_work_in_jupyterlab(lab):
    shutil.copy(SOURCE, lab.directory)
    command = f"{require_program('clang-22')} -Oz -c kernels.cpp"
    cell = f"import tensorlog_nb as tl\nrun = tl.step_through('{command}')\nrun"
    with lab.run_cells(cell) as notebook:
        panel = notebook.get_output(0).locator(".tl-application")
        for number, choice in enumerate(["Inline", "Keep the call"]):
            expect(panel).to_contain_text(f"Decision {number}", timeout=20_000)
            panel.get_by_role("button", name=choice).click()
        panel.get_by_role("button", name="Finish with").click()
        expect(panel).to_contain_text("The compile has ended")
        assert notebook.evaluate("print(run.log['inlining_decision'][:2, 0].tolist())") == "[1, 0]"


@pytest.mark.slow
def test_rerunning_cell_stops_its_previous_run(lab):
    shutil.copy(SOURCE, lab.directory)
    first_bytes = "import tensorlog_nb as tl\nruns = []"
    command = f"f'{require_program('clang-22')} -Oz -c kernels.cpp -o {{len(runs)}}.o'"
    with lab.run_cells(
        first_bytes, f"runs.append(tl.step_through({command}))\nruns[-1]"
    ) as notebook:
        expect(notebook.get_output(1)).to_contain_text("Decision 0", timeout=60_000)
        notebook.run_cell(1)
        assert notebook.evaluate("print(*(run.outcome for run in runs))") == "stopped paused"
