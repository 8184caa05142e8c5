"""Captures of whole projects, with a real compiler."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from copy import replace
from functools import partial
from pathlib import Path

import pytest

import tensorlog_nb as tl

from ..logs import DATA, get_log_content
from ..policies import write_policy_directory
from ..runtime.test_cluster import client  # noqa: F401 (a fixture)
from ..tools import require_program, run_tensorlog
from .compilers import (
    run_llvm_size,
    run_tool,
    scratch_directory,  # noqa: F401 (a fixture)
)

pytestmark = pytest.mark.slow

CODE = """
static int twice(int x) { return x > %d ? x * x + 3 : x - 7; }
int one(int x) { return twice(x) + twice(x + 1); }
int other(int x) { return one(x) * twice(x * 5); }
"""
NAMES = ["app/main.c.log", "lib/main.c.log", "lib/util.c.log"]


@pytest.fixture
def project(tmp_path):
    """Return a project whose commands name objects and dependency files in every spelling."""
    root = tmp_path / "project"
    sources = {"app/main.c": CODE % 1, "lib/main.c": CODE % 2, "lib/util.c": CODE % 3}
    for name, text in (
        sources
        | {
            "build/flags": "-Oz -MD -MF 'x y.d'",
            "build/a.o": "old",
            "build/k.cfg": "# it's ours\n-MJ k.json",
        }
    ).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    clang = require_program("clang-22")
    commands = [
        {
            "command": f"{clang} -Oz -MD -MT a.o -MF a.o.d -o a.o -save-temps -c ../app/main.c"
            " --config ./k.cfg -Xclang -stats-file=s -Xpreprocessor -MD -Xpreprocessor c.d"
        },
        {"arguments": [clang, "@flags", "-oa.o", "-gsplit-dwarf", "-g", "-c", "../lib/main.c"]},
        {
            "command": f"ccache {clang} -Oz -Wp,-MMD,u.d --serialize-diagnostics u.dia "
            "-ftime-trace=t.json -c -- ../lib/util.c"
        },
        {"command": "as start.s"},
    ]
    files = [*(f"../{name}" for name in sources), "start.s"]
    entries = [
        entry | {"directory": str(root / "build"), "file": file}
        for entry, file in zip(commands, files, strict=True)
    ]
    (root / "build/compile_commands.json").write_text(json.dumps(entries))
    return root


def read_tree(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def get_reused_count(capsys):
    return int(re.search(r"Reused (\d+) of", capsys.readouterr().err)[1])


def write_project(files, flags="-Oz"):
    """Write `files`, and a compilation database of all C sources in the working directory."""
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    sources = sorted(map(str, Path().rglob("*.c")))
    entries = [
        {"file": n, "command": f"{require_program('clang-22')} {flags} -c {n}"} for n in sources
    ]
    Path("compile_commands.json").write_text(json.dumps(entries))


def resume_capture(out="logs", **options):
    return tl.capture(".", out=out, resume=True, **{"score": "size"} | options)


def test_policies_compare_by_module_and_build_tree_is_unchanged(project):
    original_tree = read_tree(project)
    never_log, always = (
        tl.capture(project / "build/compile_commands.json", policy=name, out=name, score="size")
        for name in ("never", "always")
    )
    assert read_tree(project) == original_tree and never_log.files.names == NAMES
    assert [change.file for change in tl.compare(never_log, always).contexts] == NAMES
    assert (
        tl.compare(never_log, always).total_change
        == always.scores.sum() - never_log.scores.sum()
        != 0
    )
    assert tl.load("always").files[2][0].location.path.endswith("lib/util.c")
    assert "twice(x)" in repr(always.source("util.c"))


def test_failed_module_is_problem_and_resume_compiles_only_changes(project):
    (project / "lib/util.c").write_text("int broken(")
    with pytest.warns(tl.TensorLogWarning, match="util.c was not captured.*error"):
        assert tl.capture(project / "build", out="logs").files.names == NAMES[:2]
    with pytest.raises(tl.TensorLogError, match="already exists"):
        tl.capture(project / "build", out="logs")
    with pytest.raises(tl.TensorLogError, match="was made with"):
        tl.capture(project / "build", out="logs", policy="never", resume=True)
    old_times = [Path("logs", name).stat().st_mtime_ns for name in NAMES[:2]]
    for name in "lib/util.c", "lib/main.c":
        (project / name).write_text(CODE % 4)
    log = tl.capture(project / "build", out="logs", resume=True)
    new_times = [Path("logs", name).stat().st_mtime_ns for name in NAMES[:2]]
    assert (
        log.files.names == NAMES and new_times[0] == old_times[0] and new_times[1] != old_times[1]
    )


def test_failure_text_omits_macro_values():
    Path("flags").write_text("-Xclang -D -Xclang OTHER=hunter3")
    write_project(
        {
            "good.c": CODE % 1,
            "crash.c": "#pragma clang __debug crash\n",
            "typo.c": "int f(void) { return TOKEN; }",
            "typo2.c": "int f(void) { return OTHER; }",
        },
        "-Oz -Werror -fno-crash-diagnostics -DPIN=987 -DTOKEN=hunter2+1 -DNAME=typo @flags",
    )
    with pytest.warns(tl.TensorLogWarning):
        log = tl.capture(".", out="logs")
    crash, *typos = (problem.cause for problem in log.problems)
    assert "error:" in crash and "=987" not in crash
    assert [cause.endswith("undeclared identifier '…'") for cause in typos] == [True, True]
    assert "typo.c:1:22: error:" in " ".join(typos)
    log.save("report.html")
    assert "hunter" not in Path("report.html").read_text()


def test_interrupt_reports_kept_logs_and_leaves_no_partial_log(project, interruptible, capsys):
    is_first_run = True

    def policy(observation):
        if is_first_run and observation.module == "lib/main.c" and observation.id == 1:
            while not Path("logs", NAMES[0]).exists():
                time.sleep(0.02)
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.5)
        return False

    with pytest.raises(
        KeyboardInterrupt, match=r"1 of 3 modules done.*in logs.*resume"
    ) as exception_info:
        tl.capture(project / "build", policy=policy, out="logs", jobs=1)
    assert exception_info.value._render_traceback_() == [str(exception_info.value)]
    file_names = {path.name for path in read_tree(Path("logs"))}
    assert file_names == {".capture", "main.c.log", "main.c.log.trail"}
    with pytest.warns(tl.TensorLogWarning, match="lib/main.c was not captured.*Resume.*1 more"):
        assert tl.load("logs").files.names == NAMES[:1]
    is_first_run = False
    log = tl.capture(project / "build", policy=policy, out="logs", resume=True)
    assert log.files.names == NAMES and get_reused_count(capsys) == 1


def test_compiler_option_replaces_project_compiler(project):
    database = project / "build/compile_commands.json"
    database.write_text(database.read_text().replace("clang-22", "no-such-cc"))
    failed_process = run_tensorlog("capture", database)
    assert "Every compile failed" in failed_process.stderr and failed_process.returncode == 3
    result = run_tensorlog("capture", database, "--compiler", "clang-22", "-j", "2")
    assert "3 files" in result.stdout and tl.load("inline-logs").files.names == NAMES


def test_invalid_resume_leaves_logs_unchanged(project):
    database = project / "build/compile_commands.json"
    entries = json.loads(database.read_text())
    database.write_text(json.dumps(entries[1:]))
    assert tl.capture(database, out="logs").files.names == ["main.c.log", "util.c.log"]
    original_tree = read_tree(Path("logs"))
    with pytest.raises(tl.TensorLogError, match="clang-222 not found"):
        tl.capture(database, out="logs", resume=True, compiler="clang-222")
    with pytest.raises(tl.TensorLogError, match="was made with"):
        tl.capture(database, out="logs", resume=True, policy=partial(bool))
    database.write_text(json.dumps(entries[2:]))
    for resume, reason in (True, "this project lacks"), (False, "already exists"):
        with pytest.raises(tl.TensorLogError, match=reason):
            tl.capture(database, out="logs", resume=resume)
    assert read_tree(Path("logs")) == original_tree and len(original_tree) == 5


def test_changed_input_invalidates_module_log(capsys):
    files = {"a.c": "#include <h.h>\n" + CODE % 1, "b.c": CODE % 2, "late $#/h.h": "int f(int);"}
    write_project(files, "-Oz -Iearly '-Ilate $#'")
    resume_capture(policy="default")
    assert get_reused_count(capsys) == 0
    Path("a.c").touch()
    resume_capture()
    assert get_reused_count(capsys) == 2
    for number, header in enumerate(["late $#/h.h", "early/h.h"]):
        write_project(
            {header: f"int f(int x) {{ return x * {number}; }}"}, "-Oz -Iearly '-Ilate $#'"
        )
        log = resume_capture()
        assert get_reused_count(capsys) == 1 and get_log_content(log) == get_log_content(
            resume_capture(f"fresh{number}")
        )
        capsys.readouterr()
    write_project({}, "-O2 -Iearly")
    resume_capture()
    assert get_reused_count(capsys) == 0
    Path("logs/b.c.log").write_bytes(Path("logs/b.c.log").read_bytes()[:-50])
    assert not resume_capture().problems and get_reused_count(capsys) == 1


def test_log_is_reused_only_if_policy_repeats_actions(capsys):
    write_project({"a.c": CODE % 1, "b.c": CODE % 2})
    state = {"inlined": set(), "confidence": 0.5}

    def policy(observation):
        assert "inlining_decision" not in observation and "confidence" not in observation
        return {
            "inlining_decision": observation.module in state["inlined"],
            "confidence": state["confidence"],
        }

    for change, count in ({}, 0), ({}, 2), ({"inlined": {"b.c"}}, 1), ({"confidence": 0.25}, 0):
        state |= change
        log = resume_capture(policy=policy)
        assert (
            get_reused_count(capsys) == count and (log["confidence"] == state["confidence"]).all()
        )
        assert log.files["b.c.log"]["inlining_decision"].all() == bool(state["inlined"])


def test_score_function_is_called_again_on_resume(capsys):
    write_project({"a.c": CODE % 1})
    resume_capture(score=lambda path: 1)
    assert resume_capture(score=lambda path: 2).scores.sum() == 2
    assert "always called again" in capsys.readouterr().err


def test_new_source_directory_renames_logs(capsys):
    write_project({"lib/a.c": CODE % 1, "lib/lib/a.c": CODE % 2})
    assert (
        resume_capture().files.names == ["a.c.log", "lib/a.c.log"] and get_reused_count(capsys) == 0
    )
    write_project({"app/a.c": CODE % 3})
    log = resume_capture()
    assert get_reused_count(capsys) == 2
    fresh_log = resume_capture("fresh")
    assert log.files.names == fresh_log.files.names and get_log_content(log) == get_log_content(
        fresh_log
    )
    # A renamed log is saved again, which stores the roles that its advisor implies.
    modules = tuple(replace(module, roles={}) for module in log.metadata.modules)
    assert modules == fresh_log.metadata.modules and log[-1].location == fresh_log[-1].location


def test_loaded_directory_reports_missing_modules():
    write_project({"a.c": CODE % 1, "b.c": CODE % 2, "c.c": CODE % 3})
    resume_capture("runs/logs")
    previous_bytes = Path("runs/logs/b.c.log").read_bytes()
    write_project({"b.c": "int broken("})
    with pytest.warns(tl.TensorLogWarning, match="b.c was not captured.*error.*outdated log"):
        assert resume_capture("runs/logs").files.names == ["a.c.log", "c.c.log"]
    assert Path("runs/logs/b.c.log").read_bytes() == previous_bytes
    Path("runs/logs/c.c.log").unlink()
    for directory in "runs", "runs/logs":
        with pytest.warns(tl.TensorLogWarning):
            log = tl.load(directory)
        assert len(log.files) == 1 and [problem.path for problem in log.problems] == ["b.c", "c.c"]
    assert len(tl.load("runs/logs/*.log").files) == 1 and len(tl.load("runs/logs/b.c.log"))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('{"version": 3}\n', "later release"),
        ("[]\n", "corrupt"),
        ('{"version": 2, "settings": {}, "modules": ["../a"]}\n', "corrupt"),
        ('{"version": 2, "settings": {}, "modules": []}\n{"module": "a", "log": 1}\n', "corrupt"),
    ],
)
def test_unreadable_manifest_is_problem_and_is_not_overwritten(text, reason):
    write_project({"a.c": CODE % 1, "logs/.capture": text})
    tl.load(tl.sample()).save("logs/a.c.log")
    with pytest.warns(tl.TensorLogWarning, match=reason):
        assert len(tl.load("logs")) == 352
    with pytest.raises(tl.TensorLogError, match=reason):
        resume_capture()


def test_version_1_directory_loads_and_is_recaptured(capsys):
    subprocess.run(["tar", "xf", DATA / "stored-0.1.0/project.tar.gz"], check=True)
    old_log = tl.load("logs")
    assert old_log.files.names == NAMES and str(old_log[0].location) == "app/main.c:3"
    assert old_log.describe_contexts().scores.tolist() == [68, 69, None]
    log = resume_capture(policy="default")
    assert get_reused_count(capsys) == 0 and get_log_content(log) == get_log_content(
        resume_capture("fresh")
    )


def test_version_2_directory_loads():
    subprocess.run(["tar", "xf", DATA / "stored-1/project.tar.gz"], check=True)
    stored_log = tl.load("logs")
    assert stored_log.files.names == NAMES and str(stored_log[0].location) == "app/main.c:3"
    assert stored_log.describe_contexts().scores.tolist() == [201, 203, 0]
    assert {module.policy for module in stored_log.metadata.modules} == {"always"}


def test_modules_option_selects_and_extends_capture(project, capsys):
    def capture_names(out, modules, **options):
        return tl.capture(project / "build", out=out, modules=modules, **options).files.names

    assert capture_names("glob", "*/main.c") == NAMES[:2]
    assert capture_names("function", lambda name: "util" in name) == NAMES[2:]
    assert capture_names("glob", ["lib"], resume=True) == NAMES and get_reused_count(capsys) == 2
    with pytest.raises(tl.TensorLogError, match=r"Did you mean 'lib/util.c'"):
        capture_names("typo", "lib/utl.c")
    assert run_tensorlog("capture", project / "build", "--module", "app/*").returncode == 0
    assert tl.load("inline-logs").files.names == NAMES[:1]


def test_policy_error_names_module(project):
    with pytest.raises(ZeroDivisionError) as exception_info:
        tl.capture(
            project / "build",
            out="logs",
            policy=lambda observation: 1 // (1 - observation.id),
            jobs=1,
        )
    assert exception_info.value.__notes__ == ["The module was app/main.c."] and not read_tree(
        Path("logs")
    )


def test_dask_capture_equals_local_capture(project, client, capsys):  # noqa: F811
    def policy(observation):
        return {"inlining_decision": observation.id % 2, "process": os.getpid()}

    out = Path("logs").absolute()
    remote_log = tl.capture(project / "build", policy=policy, out=out, score="size", client=client)
    local_log = tl.capture(project / "build", policy=policy, out="here", score="size")
    processes = set(remote_log["process"].array.ravel().tolist())
    assert processes == set(client.run(os.getpid).values())
    assert (
        remote_log.scores.tolist() == local_log.scores.tolist() and remote_log.files.names == NAMES
    )


def test_log_replays_project(project, capsys):
    first = tl.capture(
        project / "build", policy=lambda observation: observation.id % 2, out="a", score="size"
    )
    for count in 0, 3:
        replayed_log = tl.capture(
            project / "build", policy=first, out="b", score="size", resume=True
        )
        assert (
            get_log_content(replayed_log) == get_log_content(first)
            and get_reused_count(capsys) == count
        )


def test_precompiled_header_is_skipped_and_its_users_are_captured(capfd):
    Path("pch.h").write_text("static inline int twice(int x) { return 2 * x; }\n")
    Path("main.c").write_text("int compute(int x) { return twice(x); }\n")
    Path("CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(demo C)\nadd_library(demo main.c)\n"
        "target_precompile_headers(demo PRIVATE pch.h)\n"
    )
    options = ["-DCMAKE_C_COMPILER=clang-22", "-DCMAKE_C_FLAGS=-Oz", "-DCMAKE_C_COMPILER_WORKS=1"]
    run_tool("cmake", "-B", "build", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", *options)
    run_tool("cmake", "--build", "build")
    capfd.readouterr()
    log = tl.capture("build", out="logs", score="size")
    assert log.files.names == ["main.c.log"] and not log.problems and not capfd.readouterr().out
    assert log.scores[-1] == run_llvm_size("build/CMakeFiles/demo.dir/main.c.o")
    assert log.compute_advantages()[0].change == log.what_if(0).total_change > 0


def test_stored_failure_omits_fragments_of_macro_values():
    write_project({"a.c": CODE % 1, "b.c": "int address = HOST;"}, "-Oz -DHOST=10.20.30.41")
    with pytest.warns(tl.TensorLogWarning, match=r"b\.c:1:15: error: invalid suffix '…'"):
        tl.capture(".", out="logs")
    assert "30.41" not in Path("logs/.capture").read_text()


def test_resume_accepts_other_spelling_of_policy_path(capsys):
    write_project({"a.c": CODE % 1})
    write_policy_directory(Path("saved"))
    shutil.copytree("saved", "other")
    resume_capture(policy="saved/")
    assert get_reused_count(capsys) == 0
    for path in "./saved", Path("saved/model.tflite").absolute():
        assert resume_capture(policy=path).metadata.policy == "saved/"
        assert get_reused_count(capsys) == 1
    with pytest.raises(tl.UsageError, match="was made with policy=saved"):
        resume_capture(policy="other")
