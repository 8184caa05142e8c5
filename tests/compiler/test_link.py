"""Scores of linked files, checked against llvm-size of a plain build."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from distributed import get_task_stream

import tensorlog_nb as tl
from tensorlog_nb.compiler.cache import CompileCache
from tensorlog_nb.compiler.process import linker
from tensorlog_nb.compiler.process.archives import list_members

from ..logs import DATA
from ..runtime.test_cluster import client  # noqa: F401 (a fixture)
from ..tools import get_html_text, require_program, run_tensorlog
from .compilers import run_llvm_size, run_tool
from .replays import project_directory as project_directory
from .replays import write_file
from .test_capture_project import read_tree

# `NAME_unused` is discarded by --gc-sections, so its decision changes only the object.
MODULE = """void emit(int);
void NAME_work(int x) { emit(x); emit(x * 3); emit(x ^ 5); emit(x + 7); }
void NAME(int x) { NAME_work(x); NAME_work(x + 1); emit(0); }
void NAME_unused(int x) { NAME_work(x); emit(1); }
void NAME_filler(int *p) { while (*p) { emit(p[1] * p[2] - p[3]); emit(p[4] / p[5]); p += *p; } }
"""
MAIN = """volatile int sink; void first(int), second(int);
__attribute__((noinline)) void emit(int x) { sink = x; }
int main(int count, char **_) { first(count); second(count); }
"""
FLAGS = "-Oz -ffunction-sections"
LINK = "clang-22 -Wl,--gc-sections,-Map=app.map main.o first.o -L. -lsecond -o app"


@pytest.fixture(autouse=True)
def _build_project(project_directory):
    Path("build").mkdir()
    entries = []
    for name in "first", "second", "main":
        write_file(f"{name}.c", MAIN if name == "main" else MODULE.replace("NAME", name))
        command = f"{require_program('clang-22')} {FLAGS} -c ../{name}.c -o {name}.o"
        entries.append({"directory": ".", "file": f"../{name}.c", "command": command})
        subprocess.run(command.split(), cwd="build", check=True)
    write_file("build/compile_commands.json", json.dumps(entries))
    run_tool("llvm-ar-22", "qc", "build/libsecond.a", "build/second.o")


def measure_link(*objects):
    run_tool("clang-22", "-Wl,--gc-sections", *objects, "-o", "reference")
    return run_llvm_size("reference")


def capture_linked(out, **options):
    return tl.capture("build", out=out, **{"link": LINK} | options)


def test_compare_and_blame_measure_linked_size():
    build_tree = read_tree(Path("build"))
    default = capture_linked("default")
    log = capture_linked("always", policy="always", object_directory="objects")
    default_size = measure_link("build/main.o", "build/first.o", "build/second.o")
    size = measure_link(*(f"objects/{name}.c.o" for name in ("main", "first", "second")))
    for comparison in tl.compare(default, log), tl.compare("default", "always"):
        assert (comparison.linked.a, comparison.linked.b) == (default_size, size)
        assert comparison.total_change == size - default_size != comparison.totals["size"].change
    assert ") linked size, b" in repr(comparison) and "summed size" in repr(comparison)
    assert not log.metadata.warnings and tl.compare(default, log[:3]).linked is None
    assert tl.compare(default, log, default).to_records()[1]["total"] == size

    blame = log.blame()
    assert blame.total_change == size - default_size and "linked bytes" in get_html_text(blame)
    unused_entries = [entry for entry in blame if entry.caller == "second_unused"]
    assert [(entry.change, entry.object_change > 0) for entry in unused_entries] == [(0, True)]
    log.save("trace.tfrecord", baseline=default)
    rewards = tl.load("trace.tfrecord").scores.tolist()
    assert rewards == pytest.approx([1 - size / default_size] * len(log), abs=1e-5)
    assert read_tree(Path("build")) == build_tree


def test_what_if_and_advantages_relink_library_member():
    capture_linked("default")
    # The objects are rebuilt from the logs if the cache no longer has them.
    shutil.rmtree(CompileCache().directory)
    log = tl.load("default", trust=True).where("caller == 'second'")
    result = log.what_if(0)
    command = f"clang-22 {FLAGS} -c second.c -o changed.o"
    tl.capture(command, policy=result.b)
    assert result.linked.b == measure_link("build/main.o", "build/first.o", "changed.o")
    assert log[:1].compute_advantages()[0].change == result.total_change != 0
    assert result.b.what_if(0).linked.b == result.linked.a
    with pytest.raises(tl.UsageError, match="1 of the 3 modules of its link"):
        tl.load("default/second.c.log", trust=True).what_if(0)


def test_assembly_diff_and_overview_of_linked_capture():
    default, log = capture_linked("default"), capture_linked("always", policy="always")
    size = measure_link("build/main.o", "build/first.o", "build/second.o")
    assert f"{size} linked size" in repr(default) and "linked size" not in repr(default[:1])
    diff = tl.compare(default, log).diff_assembly()
    assert {function.name for function in diff} >= {"first", "second", "second_unused"}
    result = default.where("caller == 'second'").what_if(0)
    changes = {function.name: function.change for function in result.diff_assembly()}
    assert changes == {function.name: function.change for function in result.functions} != {}


def test_unchanged_library_is_reused_until_uncaptured_member_changes(monkeypatch):
    run_tool("llvm-ar-22", "q", "build/libsecond.a", "build/main.o")
    options = {"link": LINK.replace("main.o", ""), "modules": ["first.c", "second.c"]}
    log, commands, run_compiler = capture_linked("logs", **options), [], linker.run_compiler
    monkeypatch.setattr(
        linker, "run_compiler", lambda *a: run_compiler(*a) or commands.append(a[0])
    )
    assert log.where("caller == 'first'")[:1].compute_advantages()[0].change
    assert [Path(command[0]).name for command in commands] == ["clang-22"] * 2

    write_file("main.c", MAIN.replace("sink = x;", "sink = x; sink = x * x / 3;"))
    run_tool("clang-22", *FLAGS.split(), "-c", "main.c", "-o", "build/main.o")
    run_tool("llvm-ar-22", "r", "build/libsecond.a", "build/main.o")
    log = capture_linked("logs", resume=True, **options)
    size = measure_link("build/first.o", "build/libsecond.a")
    assert tl.compare(log, log).linked.a == size


def test_link_and_advantages_on_dask_equal_local_results(client):  # noqa: F811
    def decide(observation):
        return observation.id % 2

    remote = capture_linked("remote", policy=decide, client=client)
    with get_task_stream(client) as stream:
        records = remote.compute_advantages().to_records(), remote.blame().to_records()
    assert len({task["worker"] for task in stream.data}) == 2
    shutil.rmtree(CompileCache().directory)
    local = capture_linked("local", policy=decide)
    assert tl.compare(local, remote).linked.change == 0
    assert records == (local.compute_advantages().to_records(), local.blame().to_records())
    assert any(record["change"] for record in records[0])


def test_link_of_several_modules_stored_by_0_2_1_is_compared_and_replayed():
    require_program("ld.lld-22")
    shutil.unpack_archive(DATA / "stored-1" / "link.tar.gz", filter="data")
    comparison = tl.compare("default.log", "flipped.log")
    assert (comparison.total_change, comparison.losses, comparison.ties) == (8, 1, 0)
    stored = tl.load("flipped.log")
    assert [call.caller for call in stored] == ["first", "first", "second", "second"]
    run_tool("clang-22", "-Oz", "-g", "-flto=thin", "-c", "first.c", "second.c")
    command = "clang-22 -Oz -flto=thin -fuse-ld=lld first.o second.o build/main.o -o app"
    default = tl.capture(command, score="size")
    assert tl.compare(default, tl.capture(command, policy=stored, score="size")).total_change == 8


def test_uncaptured_inputs_and_unlinked_modules_are_reported():
    log = capture_linked("partial", modules="first.c")
    assert "main.o, libsecond.a (1 of 1 member)" in str(tl.load("partial").metadata.warnings)
    assert "not captured" in get_html_text(tl.compare(log, log))
    log = capture_linked("library", link="clang-22 -shared first.o -o libfirst.so")
    assert "cannot change the linked file: main.c, second.c" in str(log.metadata.warnings)


def test_resume_replaces_or_removes_link(capsys):
    size = capture_linked("logs").metadata.modules[0].details.link.cost
    link = ": && clang-22 -Xlinker --dependency-file=link.d main.o first.o libsecond.a -o app && :"
    result = run_tensorlog("capture", "build", "-o", "logs", "--resume", "--link", link)
    assert "Reused 3 of 3" in result.stderr and not Path("build/link.d").exists()
    assert tl.compare("logs", "logs").linked.a > size
    log = tl.capture("build", out="logs", score="size", resume=True)
    assert tl.compare(log, log).linked is None and log[0].location.line == 3


def test_link_is_accepted_as_build_systems_print_it():
    size = measure_link("build/main.o", "build/first.o", "build/second.o")
    write_file("build/link.txt", f"{LINK} \r\n")
    continued = LINK.replace(" main.o", " \\\n  main.o")
    for link in "build/link.txt", Path("build/link.txt"), f"cd build && {continued}":
        log = capture_linked("logs", link=link, resume=True)
        assert tl.compare(log, log).linked.a == size


def test_score_function_receives_linked_executable():
    log = capture_linked("logs", score=lambda path: subprocess.run([path]).returncode + 7)
    assert tl.compare(log, log).linked.a == 7 and log[:1].compute_advantages()[0].change == 0


def test_invalid_link_raises_with_cause():
    write_file("link.txt", "ar qc libsecond.a second.o\nranlib libsecond.a\n")
    for options, message in [
        ({"link": "clang-22 *.o -o app"}, "globs are not expanded"),
        ({"link": f": && {LINK} && strip app"}, "one command, but it contains &&"),
        ({"link": f"{LINK} 2>&1"}, "one command, but it contains 2>&1"),
        ({"link": "link.txt"}, "one command, got 2 lines"),
        ({"link": "build/link.txt"}, "build/link.txt"),
        ({"score": "spills"}, 'must be "size" or a function'),
        ({"link": "clang-22 main.o first.o -o app"}, "undefined reference to .second"),
    ]:
        with pytest.raises(tl.TensorLogError, match=message):
            capture_linked("logs", **options)
    with pytest.raises(tl.UsageError, match="Only a project accepts link"):
        tl.capture("clang-22 -Oz -c first.c", link=LINK)
    write_file("second.c", "int broken(")
    with pytest.raises(tl.CaptureError, match=r"Cannot link, because second\.c was not captured"):
        capture_linked("broken")


@pytest.mark.parametrize("options", [["--format=gnu"], ["--format=bsd"], ["--thin"]])
def test_archive_members_are_read_in_every_format(options):
    paths = [Path("build/first.o"), shutil.copy("build/main.o", Path("a very long member name.o"))]
    run_tool("llvm-ar-22", *options, "qc", "test.a", *paths)
    members = [(member.name, member.read_bytes()) for member in list_members(Path("test.a"))]
    assert members == [(path.name, path.read_bytes()) for path in paths]


@pytest.mark.slow
def test_thinlto_modules_share_score_of_link():
    require_program("ld.lld-22")
    run_tool("clang-22", "-Oz", "-g", "-flto=thin", "-c", "first.c", "second.c")
    command = "clang-22 -Oz -flto=thin -fuse-ld=lld first.o second.o build/main.o -o app"
    default = tl.capture(command, score="size")
    default_size = run_llvm_size("app")
    log = tl.capture(command, policy=lambda o: o["inlining_default"] != (o.id == 0), score="size")
    change = run_llvm_size("app") - default_size
    assert {call.caller for call in log} == {"first", "second"}
    assert log.describe_contexts().scores.tolist() == [default_size + change] and change
    assert [(entry.index, entry.change) for entry in log.blame()] == [(0, change)]
    assert log.what_if(0).total_change == -change
    with pytest.raises(tl.UsageError, match="app is a link"):
        tl.compare(default, log).diff_assembly()
