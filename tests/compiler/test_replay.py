"""Replay, what-if and blame, against compiles from source and llvm-size."""

import json
import os
import pickle
import shutil
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import tensorlog_nb as tl
from tensorlog_nb.compiler.replay import measurement
from tensorlog_nb.compiler.replay.recompilation import Recompiler
from tensorlog_nb.compiler.replay.stepping import find_pending_call
from tensorlog_nb.compiler.replay.what_if import can_flip
from tensorlog_nb.core.view import get_view

from ..policies import write_policy_directory, write_threshold_model
from ..runtime.test_cluster import client  # noqa: F401 (a fixture)
from ..tools import get_html_text, require_program, run_tensorlog
from .replays import (
    FLAGS,
    HIGH_PRESSURE_SOURCE,
    SOURCE,
    capture_project,
    get_actions,
    get_changes,
    invert_default,
    list_temporary_files,
    make_command,
    measure_plain_size,
    measure_size,
    measure_size_with,
    write_file,
)
from .replays import log as log
from .replays import project_directory as project_directory


def test_replay_reproduces_object(log):
    output = Path("a.o").read_bytes()
    log.save("a.parquet")
    for policy in log, log.sort("cost_estimate"), "a.log", tl.load("a.parquet"):
        Path("a.o").unlink()
        replayed_log = tl.capture(make_command(), policy=policy)
        assert Path("a.o").read_bytes() == output and get_actions(replayed_log) == get_actions(log)
    assert replayed_log.metadata.policy == "replay of invert_default"


def test_replay_raises_at_first_mismatch(log):
    with pytest.raises(tl.CaptureError, match=r"requested decision 2 in a\.c, which is not in"):
        tl.capture(make_command(), policy=log[:2])
    with pytest.raises(tl.UsageError, match="advisor='inline'"):
        tl.capture(make_command(), "evict", policy=log)
    write_file("a.c", SOURCE.replace("ext(x ^ 5);", ""))
    with pytest.raises(tl.CaptureError, match=r"decision 2 in a\.c differs .* observation 2 in"):
        tl.capture(make_command(), policy=log)
    write_file("a.c", "int f(void) { return 1; }")
    with pytest.raises(tl.CaptureError, match="ended after 0 decisions, but the log has 5"):
        tl.capture(make_command(), policy=log)


@pytest.mark.slow
def test_blame_changes_equal_compiles_from_source(log):
    blame, actions = log.blame(), get_actions(log)
    sizes = [measure_size_with(actions[:count]) for count in range(len(actions) + 1)]
    assert get_changes(blame) == dict(enumerate(np.diff(sizes).tolist()))
    assert blame.total_change == sizes[-1] - measure_plain_size() != 0
    worst_entry = blame[0]
    assert worst_entry.change == max(np.diff(sizes)) > 0 and worst_entry.caller == "user"
    assert worst_entry.callee in SOURCE.splitlines()[
        worst_entry.line - 1
    ] and f"a.c:{worst_entry.line}" in get_html_text(blame)
    source_row = next(
        row for row in repr(blame.source("a.c")).splitlines() if f" {worst_entry.line} │" in row
    )
    assert source_row.split()[0] == f"+{worst_entry.change}"
    assert pickle.loads(pickle.dumps(blame)).to_records() == blame.to_records()


@pytest.mark.slow
def test_selection_and_saved_log_have_same_blame(log):
    all_changes = get_changes(log.blame())
    selection_blame = log[[3, 1, 3]].blame()
    assert get_changes(selection_blame) == {
        0: all_changes[3],
        1: all_changes[1],
    } and "3 other departures" in get_html_text(selection_blame)
    log.save("a.parquet", include_defines=True)
    for path in "a.log", "a.parquet":
        assert get_changes(tl.load(path, trust=True).blame()) == all_changes
    log[1:].save("part.log")
    with pytest.raises(tl.UsageError, match="only a part"):
        tl.load("part.log", trust=True).blame()
    assert tl.capture(make_command()).blame().to_records() == []


def test_growth_limit_has_own_blame_entry():
    write_file("a.c", SOURCE.partition("int ballast")[0].replace("  big(x);\n", "  big(x);\n" * 9))
    log = tl.capture(make_command(), policy="always")
    output, blame = measure_size(), log.blame()
    (limit,) = (entry for entry in blame if entry.index is None)
    assert limit.cause == "growth limit" and "growth limit" in get_html_text(blame)
    decisions = blame.to_pandas().query("cause == 'decision'")
    assert len(log[decisions.index.to_numpy()]) == len(blame) - 1
    assert limit.change != 0 and blame.total_change == output - measure_plain_size()
    assert all(entry.index is not None for entry in log[1:].blame())
    assert "rejected by the growth limit" in repr(log.source("a.c"))


def test_recursive_inlining_has_own_blame_entry():
    write_file(
        "a.c", SOURCE + "int down(int n) { if (n < 1) return 1; ext(n); return down(0) * 7 + n; }"
    )
    flags = FLAGS.replace("-Oz", "-O2")
    log = tl.capture(make_command(flags), policy="never", score="size")
    output, blame = measure_size(), log.blame()
    assert blame.total_change == output - measure_plain_size(flags)
    assert "recursive calls" in [entry.cause for entry in blame]


@pytest.mark.parametrize("flags", ["", "-g -gsplit-dwarf -MD -save-temps -Werror", "-x c++"])
@pytest.mark.slow
def test_blame_reuses_bitcode_and_leaves_build_unchanged(flags, monkeypatch):
    def read_mtimes():
        return {path: path.stat().st_mtime_ns for path in Path.cwd().parent.parent.rglob("*.*")}

    def record_call(self, *arguments, **options):
        from_bitcode.append(bool(self.bitcode))
        return measure(self, *arguments, **options)

    log = tl.capture(make_command(f"{flags} {FLAGS}"), policy=invert_default)
    output, original_mtimes, measure, from_bitcode = (
        measure_size(),
        read_mtimes(),
        Recompiler.measure,
        [],
    )
    log.what_if(0)
    monkeypatch.setattr(Recompiler, "measure", record_call)
    blame = log.blame()
    assert read_mtimes() == original_mtimes and not list_temporary_files()
    assert blame.total_change == output - measure_plain_size(f"{flags} {FLAGS}")
    # Split DWARF changes the digest, so one replay is verified from source.
    assert from_bitcode.count(False) == (1 if "dwarf" in flags else 0)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ext(x ^ 5);", "", "decision 2 in a.c differs"),
        ("s += p[1]", "s += p[100000]", "a cost of"),
        ("x ^ 5", "x ^ 6", "different output"),
        ("void user", "oops", "failed with status"),
    ],
)
def test_changed_source_raises_replay_error(log, old, new, message):
    write_file("a.c", SOURCE.replace(old, new))
    for request in log.blame, lambda: log.what_if(0):
        with pytest.raises(tl.CaptureError, match=message):
            request()
    assert not list_temporary_files()


def test_replay_error_names_changed_compiler():
    Path("cc").symlink_to(shutil.which(require_program("clang-22")))
    log = tl.capture(f"./cc {FLAGS}", policy=invert_default)
    Path("cc").unlink()
    Path("cc").symlink_to(shutil.which(require_program("clang-19")))
    with pytest.raises(tl.CaptureError, match=r"was .*version 22.*is now .*version 19"):
        log.blame()


def test_untrusted_log_runs_no_command():
    write_file("cc", f'#!/bin/sh\ntouch ran\nexec {require_program("clang-22")} "$@"\n')
    Path("cc").chmod(0o755)
    tl.capture(f"./cc {FLAGS}", policy=invert_default, out="a.log")
    Path("ran").unlink()
    for request in tl.load("a.log").blame, lambda: tl.load("a.log")[1:].what_if(0):
        with pytest.raises(tl.UsageError, match=r"~/project/cc -Oz -DSECRET=… .*trust=True"):
            request()
    assert "--trust" in run_tensorlog("blame", "a.log").stderr and not Path("ran").exists()
    with pytest.raises(tl.UsageError, match="does not record the command"):
        tl.load(tl.sample("inline"), trust=True).blame()


def test_blame_report_annotates_lines_and_omits_macro_values(log):
    log.blame().save("blame.html")
    page = Path("blame.html").read_text(encoding="utf-8")
    assert all(
        text in page for text in ("invert_default", "clang version 22", "On their lines", "a.c:10")
    )
    assert "4242" not in page and os.environ["HOME"] not in page


def test_metadata_json_omits_macro_values(log):
    text = run_tensorlog("metadata", "a.log", "--json").stdout
    assert "-DSECRET=" in text and "=4242" not in text and os.environ["HOME"] not in text


def test_what_if_continues_with_own_policy(log):
    output, result = measure_size(), log[1:].what_if(0)
    tl.capture(
        make_command(),
        policy=lambda observation: invert_default(observation) != (observation.id == 1),
    )
    assert isinstance(result, tl.Comparison) and result.total_change == measure_size() - output != 0
    assert result.by_own_policy and "own policy, invert_default" in get_html_text(result)
    assert [function.name for function in result.functions] == ["user"]
    assert result.alone == -get_changes(log.blame())[1] and result.divergence.step == 1


def test_what_if_reports_fallback_to_default(log):
    output, (first, second, *_) = measure_size(), get_actions(log)
    result = tl.load("a.log", trust=True).what_if(1)
    assert result.total_change == measure_size_with([first, not second]) - output
    assert result.later == "default" and "not available" in get_html_text(result)
    assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()
    actions = iter([0, 1, 0, 1, 0, *[1] * 99])
    assert not tl.capture(make_command(), policy=lambda _: next(actions)).what_if(0).by_own_policy


def test_what_if_rejects_invalid_arguments(log):
    for arguments, message in (
        ((9,), "no observation 9"),
        ((0, 7), "True or"),
        (("x",), "index must be"),
    ):
        with pytest.raises(tl.TensorLogError, match=message):
            log.what_if(*arguments)
    assert can_flip(get_view(log), 0) and not can_flip(get_view(tl.load(tl.sample("inline"))), 0)


def test_saved_policy_is_reloaded_for_what_if():
    write_threshold_model("policy.onnx", 30)
    log = tl.capture(make_command(), policy="policy.onnx", out="a.log")
    assert get_actions(log) == (log["cost_estimate"].array[:, 0] < 30).tolist()
    assert (
        log["logits"].array.tolist()
        == log.with_policy("policy.onnx")["policy_logits"].array.tolist()
    )
    assert tl.load("a.log", trust=True).what_if(0).later == "policy.onnx"
    write_threshold_model("policy.onnx", -99)
    assert tl.load("a.log", trust=True).what_if(0).later == "default"
    assert (
        tl.capture(make_command(), policy=write_policy_directory(Path("p"))).agreement("p").rate
        == 1
    )


def test_blame_uses_score_function_until_log_is_reloaded():
    log = tl.capture(
        make_command(),
        policy=invert_default,
        score=lambda path: measure_size(path) / 4,
        out="a.log",
    )
    output = measure_size()
    assert log.blame().total_change == (output - measure_plain_size()) / 4
    with pytest.raises(tl.UsageError, match="not saved with it"):
        tl.load("a.log", trust=True).blame()


def test_nan_score_is_displayed():
    log = tl.capture(make_command(), policy=invert_default, score=lambda _: float("nan"))
    assert "NaN" in get_html_text(log[:1].blame()) and "NaN" in get_html_text(log.what_if(0))


@pytest.mark.parametrize(
    "make_outputs", [lambda index: {"n": [1] * index}, lambda index: {"n": 1} if index else {}]
)
def test_what_if_accepts_policy_with_varying_outputs(make_outputs):
    def policy(observation):
        return {"inlining_decision": invert_default(observation), **make_outputs(observation.id)}

    log = tl.capture(make_command(), policy=policy)
    assert log.what_if(0).by_own_policy
    with pytest.raises(tl.UsageError, match="output 'n' cannot become a column"):
        log.with_policy(policy)


def test_function_named_size_is_not_builtin_score():
    def size(path):
        return measure_size(path)

    assert tl.capture(make_command(), score=size, out="a.log").what_if(0).unit == "cost by size"
    with pytest.raises(tl.UsageError, match=r"function size\(\), which is not saved"):
        tl.load("a.log", trust=True).what_if(0)


def test_policy_name_omits_home_directory():
    write_threshold_model(path := Path("policy.onnx").absolute(), 30)
    log = tl.capture(make_command(), policy=path, out="a.log")
    names = log.metadata.policy, log.agreement(path).policy, log.rank_features(path).policy
    assert {*names, tl.load("a.log", trust=True).what_if(0).later} == {"~/project/policy.onnx"}


@pytest.mark.slow
@pytest.mark.parametrize(("score", "steps"), [("size", 4), ("spills", 99)])
def test_eviction_is_blamed_against_baseline(score, steps):
    def evict_first_columns(observation):
        return np.flatnonzero(observation.array("mask"))[0 if observation.id < steps else -1]

    write_file("a.c", HIGH_PRESSURE_SOURCE)
    baseline = tl.capture(make_command(), "evict", policy="last-legal", score=score)
    log = tl.capture(make_command(), "evict", policy=evict_first_columns, score=score, out="a.log")
    blame = log.blame("last-legal")
    assert blame.total_change == pytest.approx(tl.compare(baseline, log).total_change) != 0
    assert {entry.context for entry in blame} == {"first", "second"}
    with pytest.raises(tl.UsageError, match="Pass as baseline"):
        log.blame()
    result = tl.load("a.log", trust=True).what_if(0)
    assert (result.action, result.later) == (32, "last-legal")
    second = (get_actions(run.context("second"), "index_to_evict") for run in (result.b, log))
    assert next(second) == next(second)


@pytest.mark.slow
def test_project_is_replayed_and_blamed(monkeypatch, client):  # noqa: F811
    monkeypatch.setattr(measurement, "MODULES_PER_BATCH", 2)
    baseline, log = (
        capture_project(out="default"),
        capture_project(policy=invert_default, out="run"),
    )
    assert tl.compare(log, capture_project(policy="run", out="again")).divergence is None
    assert len(tl.capture(make_command(FLAGS.replace("a.c", "lib/b.c")), policy=log)) == 5
    blame, worst_pair = log.blame(), tl.compare(baseline, log).worst()
    assert blame.total_change == tl.compare(baseline, log).total_change
    worst_blame = worst_pair.b.blame()
    assert worst_blame.total_change == worst_pair.total_change
    what_if_result = worst_blame.what_if(worst_blame[0].index)
    assert what_if_result.by_own_policy and what_if_result.alone == -worst_blame[0].change
    assert {entry.module for entry in blame} == {"a.c", "lib/b.c"}
    assert tl.load("run", trust=True, client=client).blame().to_records() == blame.to_records()


@pytest.mark.slow
def test_interrupt_leaves_no_process(interruptible):
    clang = require_program("clang-22")
    write_file(
        "cc", f'#!/bin/sh\n[ -e slow ] && echo $$ > pid && exec sleep 600\nexec {clang} "$@"\n'
    )
    Path("cc").chmod(0o755)
    log = tl.capture(f"./cc {FLAGS}", policy=invert_default)
    Path("slow").touch()

    def interrupt():
        while not (Path("pid").exists() and Path("pid").stat().st_size):
            time.sleep(0.02)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        log.blame()
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("pid").read_bytes()), 0)
    assert not list_temporary_files()


def test_function_named_default_is_blamed(log):
    def default(observation):
        return invert_default(observation)

    assert get_changes(tl.capture(make_command(), policy=default)[:1].blame()) == get_changes(
        log[:1].blame()
    )


def test_paused_run_finds_pending_call(log):
    with tl.step_through(make_command()) as run:
        for observation in log:
            call = find_pending_call(run)
            assert (call.caller, call.callee, call.location) == (
                "user",
                observation.callee,
                observation.location,
            )
            run.decide(invert_default(observation))
        assert find_pending_call(run) is None


@pytest.mark.slow
def test_blame_and_what_if_commands_match_api(log, shell, monkeypatch):
    monkeypatch.chdir(log.metadata.modules[0].working_directory)
    write_file("mine.py", "def decide(step):\n    return not step.array('inlining_default')\n")
    run_tensorlog(
        "capture", "--policy", "mine:decide", "-o", "b.log", "--", *make_command().split()
    )
    records = json.loads(run_tensorlog("blame", "b.log", "--trust", "--json").stdout)
    assert records == log.blame().to_records()
    assert "What if decision 1" in run_tensorlog("what-if", "b.log", 1, "--trust").stdout
    assert "100.0%" in run_tensorlog("agreement", "a.log", "--policy", "mine.py:decide").stdout
    assert "cannot be imported" in run_tensorlog("rank", "a.log", "--policy", "mine:absent").stderr
    shell.user_ns.update(log=log, invert_default=invert_default)
    assert len(shell.run_line_magic("tensorlog", "blame log --baseline invert_default")) == 0
    assert (
        len(shell.run_line_magic("tensorlog", "where log policy --with-policy invert_default")) == 3
    )


def test_export_without_macro_values_explains_how_to_replay(log):
    log.save("a.parquet")
    exported_log = tl.load("a.parquet", trust=True)
    for request in (
        exported_log.blame,
        exported_log.compute_advantages,
        lambda: exported_log.what_if(0),
    ):
        with pytest.raises(tl.UsageError, match=r"without the values of its -D.*include_defines"):
            request()
    replayed_log = tl.capture(make_command(), policy=exported_log, score="size")
    assert replayed_log.scores.tolist() == log.scores.tolist()
