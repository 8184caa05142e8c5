"""Commands other than a plain `clang -c`: -cc1, opt and llc, several sources, and links."""

import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tensorlog_nb as tl
from tensorlog_nb.compiler.process.channel import parse_command
from tensorlog_nb.compiler.process.compilation import CaptureSettings
from tensorlog_nb.compiler.process.invocation import Invocation
from tensorlog_nb.compiler.process.policies import resolve_policy
from tensorlog_nb.compiler.process.run import capture_module

from ..tools import require_program
from .compilers import SMALL_SOURCE, get_context_scores, run_llvm_size, write_source_and_command
from .compilers import scratch_directory as scratch_directory

MAIN = """
int first(int), second(int);
__attribute__((noinline)) int outside(int x) { static volatile int n; return n += x; }
int main(int count, char **words) { return first(count) + second(count); }
"""


def get_last_job(command):
    driver_output = subprocess.run([*command, "-###"], capture_output=True, encoding="utf-8").stderr
    return shlex.split(driver_output.splitlines()[-1])


def list_calls(log):
    return [(observation.caller, observation.callee) for observation in log]


def test_cc1_capture_equals_driver_capture():
    command = write_source_and_command(SMALL_SOURCE, "-Oz")
    driver_log, cc1_log = (
        tl.capture(argv, score="size") for argv in (command, get_last_job(command))
    )
    assert list_calls(cc1_log) == list_calls(driver_log) and ("first", "square") in list_calls(
        cc1_log
    )
    assert (
        get_context_scores(cc1_log) == get_context_scores(driver_log)
        and cc1_log[0].module == "small.c"
    )
    assert len(tl.capture(get_last_job(command), "priority", policy="all-equal", score="spills"))


def test_opt_and_llc_are_captured_with_score_function():
    subprocess.run(
        write_source_and_command(
            SMALL_SOURCE, "-Oz", "-emit-llvm", "-Xclang", "-disable-llvm-passes"
        )
    )
    log = tl.capture([require_program("opt-22"), "-passes=default<Os>", "small.bc", "-o=o.bc"])
    assert ("second", "square") in list_calls(log) and "LLVM version 22" in log.metadata.compiler
    log = tl.capture(
        "llc-22 o.bc -o o.s",
        "priority",
        policy="longest-first",
        score=lambda path: path.stat().st_size + 0.1,
    )
    assert (
        log.scores[-1] == sum(get_context_scores(log).values()) == Path("o.s").stat().st_size + 0.1
    )
    assert np.array_equal(log["priority"], log["li_size"])


@pytest.mark.parametrize("compiler", ["clang-22", "clang-19"])
def test_several_sources_keep_their_locations(compiler):
    Path("other.c").write_text(SMALL_SOURCE, "utf-8")
    command = [
        require_program(compiler),
        *write_source_and_command(SMALL_SOURCE, "-Oz", "-Werror")[1:],
        "other.c",
    ]
    log = tl.capture(command, policy="never", out="a.log")
    assert [observation.location.path for observation in log] == ["small.c"] * 3 + ["other.c"] * 3
    assert Path("a.log").read_bytes().count(b'{"features"') == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["full", "thin"])
def test_lto_link_is_captured_through_lld(kind):
    require_program("ld.lld-22")
    for source, name in (SMALL_SOURCE, "small.c"), (MAIN, "main.c"):
        subprocess.run(
            write_source_and_command(source, "-O2", f"-flto={kind}", name=name), check=True
        )
    link = ["clang-22", "-O2", f"-flto={kind}", "small.o", "main.o", "-o", "program"]
    with pytest.raises(tl.CaptureError, match="only through lld"):
        tl.capture(link)
    link += ["-fuse-ld=lld", "-Wl,--thinlto-cache-dir=cache"]
    subprocess.run(link, check=True)
    plain_bytes = Path("program").read_bytes()
    assert get_context_scores(tl.capture(link, "evict", score="size"))["main"] > 0
    assert Path("program").read_bytes() == plain_bytes
    assert "main" in tl.capture(link, "priority", policy="all-equal").contexts.names
    if kind == "full":
        with pytest.raises(tl.CaptureError, match="only ThinLTO"):
            tl.capture(link)
        return
    for argv in link, get_last_job(link):
        log = tl.capture(argv, policy="never", score="size")
        assert ("main", "first") in list_calls(log) and Path("program").read_bytes() != plain_bytes
        assert sum(get_context_scores(log).values()) == run_llvm_size("program")
    assert len(tl.capture(link)) and Path("program").read_bytes() == plain_bytes


def test_unused_advisor_error_names_cause():
    with pytest.raises(tl.CaptureError, match="allocated at link time"):
        tl.capture(
            write_source_and_command(SMALL_SOURCE, "-O2", "-flto"), "evict", policy="last-legal"
        )
    with pytest.raises(tl.CaptureError, match="-O0"):
        tl.capture(
            write_source_and_command(SMALL_SOURCE), "evict", policy="last-legal", score="size"
        )
    subprocess.run(write_source_and_command(SMALL_SOURCE, "-O2", "-fPIC"), check=True)
    with pytest.raises(tl.CaptureError, match="no bitcode"):
        tl.capture("clang-22 -shared -fuse-ld=lld small.o", "evict")


@pytest.mark.parametrize("as_cc1", [False, True])
def test_redirected_compile_writes_only_to_scratch_directory(as_cc1, tmp_path_factory):
    flags = ["-g", "-gsplit-dwarf", "-MD", "-ftime-trace", "-fsave-optimization-record", "-oout.o"]
    command = write_source_and_command(SMALL_SOURCE, "-Oz", *flags)
    argv, original_tree = (
        parse_command(get_last_job(command) if as_cc1 else command),
        set(Path().iterdir()),
    )
    scratch_invocation = Invocation(argv).redirect_outputs(
        scratch := tmp_path_factory.mktemp("scratch")
    )
    log = tl.Log(
        capture_module(
            scratch_invocation, resolve_policy("inline", None), CaptureSettings(score="size")
        )
    )
    assert set(Path().iterdir()) == original_tree and log.metadata.command == tuple(argv)
    assert get_context_scores(log) == {"": run_llvm_size(scratch / "out.o")}
