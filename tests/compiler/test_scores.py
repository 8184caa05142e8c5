"""The scores of a capture, checked against the compiler's own tools."""

import json
import re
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
from tensorlog_nb.core.advisors.growth_limit import format_stop_warnings, list_stops
from tensorlog_nb.core.view import get_view

from ..tools import get_html_text, run_tensorlog
from .compilers import (
    SMALL_SOURCE,
    get_context_scores,
    make_clang_command,
    run_llvm_size,
    run_tool,
    write_source_and_command,
)
from .compilers import scratch_directory as scratch_directory

RECURSIVE = """
int g(int);
int f(int n, int k) { if (n == 0) return g(k); g(n); return f(0, k + 1) * 3 + g(k); }
"""
# Each call adds a copy of `work`, so that the module soon doubles.
GROWING = "int g(int);\nint work(int x) { return g(g(g(g(g(x))))); }\n" + "".join(
    f"int user{n}(int x) {{ return work(x); }}\n" for n in range(12)
)


def compile_plain_object(command):
    subprocess.run([*command, "-o", "plain.o"], check=True)
    return Path("plain.o").read_bytes()


@pytest.mark.parametrize("level", ["-O1", "-O2", "-O3", "-Os", "-Oz"])
@pytest.mark.parametrize("source", [GROWING, RECURSIVE])
def test_default_output_equals_plain_clang(level, source):
    command = write_source_and_command(source, level)
    log = tl.capture(command, score="size", out="a.log")
    assert Path("small.o").read_bytes() == compile_plain_object(command)
    assert (
        get_context_scores(log)
        == get_context_scores(tl.load("a.log"))
        == {"": run_llvm_size("plain.o")}
    )
    assert len(log) == (12 if source is GROWING else 0) and not list_stops(get_view(log))


@pytest.mark.slow
@pytest.mark.parametrize(("version", "level"), [(22, "-O2"), (19, "-Oz")])
def test_default_actions_reproduce_plain_object(version, level):
    log = tl.capture(make_clang_command(level, version=version))
    assert Path("kernels.o").read_bytes() == compile_plain_object(
        make_clang_command(level, version=version)
    )
    assert log.metadata.modules[0].details.advised_output is None
    assert list(log.features)[-1] == "inlining_decision" and log.agreement().rate == 1
    assert log["callee_basic_block_count"].min() > 0 and not log.check().serious


def test_recursive_inlining_emits_warning():
    command = write_source_and_command(RECURSIVE, "-O2")
    never_log = tl.capture(command, policy="never", score="size")
    default = tl.capture(command, score="size")
    assert (
        default.metadata.modules[0].details.advised_output.cost == get_context_scores(never_log)[""]
    )
    assert "function to itself" in str(default.metadata.warnings)


def test_growth_limit_is_recorded_and_saved():
    command = write_source_and_command(GROWING, "-O2")
    log = tl.capture(command, policy="always", out="a.log")
    log[1:].save("part.parquet")
    assert 0 < len(log) < 12 and log.metadata.whole
    for copy in log, tl.load("a.log"), tl.load("part.parquet"):
        (stop,) = list_stops(get_view(copy))
        assert (stop.after, stop.rejected_count) == (len(log), 12 - len(log))
        lines = [site.line for site in stop.sites] + [
            observation.location.line for observation in log
        ]
        assert sorted(lines) == list(range(3, 15))
    assert f"rejected {stop.rejected_count} calls" in str(format_stop_warnings(get_view(log)))


def test_growth_limit_is_read_from_user_remarks():
    command = write_source_and_command(GROWING, "-O2", "-fsave-optimization-record")
    assert list_stops(get_view(tl.capture(command, policy="always")))
    assert "ForceStop" in Path("small.opt.yaml").read_text("utf-8")
    filtered_log = tl.capture([*command, "-foptimization-record-passes=licm"], policy="always")
    assert "is not known" in str(filtered_log.metadata.warnings)


@pytest.mark.parametrize(
    "target", ["x86_64-linux-gnu", "arm64-apple-macos", "x86_64-apple-macos", "x86_64-windows-msvc"]
)
def test_size_equals_first_column_of_llvm_size(target):
    log = tl.capture(
        write_source_and_command(SMALL_SOURCE, "-Oz", f"--target={target}"),
        policy="never",
        score="size",
    )
    assert log.scores[-1] == get_context_scores(log)[""] == run_llvm_size("small.o")
    assert log.metadata.scoring.measure == "size"


@pytest.mark.parametrize(
    "target", ["arm64-apple-macos", "x86_64-apple-macos", "x86_64-windows-msvc", "i686-windows-gnu"]
)
def test_function_sizes_are_measured_in_macho_and_coff(target):
    command = write_source_and_command(SMALL_SOURCE, "-Os", f"--target={target}")
    padded_command = [*command, "-mllvm", "-align-all-functions=7"]
    sizes = get_context_scores(tl.capture(padded_command, "evict", score="size"))
    # Without alignment there is no padding, and the functions fill their section.
    subprocess.run([*command, "-o", "tight.o"], check=True)
    (source,) = re.findall(r"(?m)^[._]+text +(\d+)", run_tool("llvm-size-22", "-A", "tight.o"))
    assert "second" in sizes and sum(sizes.values()) == int(source)


@pytest.mark.parametrize(
    "output_options",
    [["-onew.o"], ["--output=new.o"], ["--output", "new.o"], ["-oold.o", "@words"]],
)
def test_only_output_of_this_compile_is_measured(output_options):
    Path("words").write_text("-o new.o", "utf-8")
    subprocess.run(write_source_and_command(GROWING, "-O0"), check=True)
    log = tl.capture(
        [*write_source_and_command(SMALL_SOURCE, "-Oz"), *output_options], score="size"
    )
    assert get_context_scores(log)[""] == run_llvm_size("new.o") != run_llvm_size("small.o")


def test_stale_or_invalid_output_raises():
    subprocess.run(write_source_and_command(SMALL_SOURCE, "-Oz"), check=True)
    cases = {
        "wrote no file": ["-o", "/dev/null"],
        "bitcode": ["-flto"],
        "not an object file": ["-S"],
    }
    for message, flags in cases.items():
        with pytest.raises(tl.CaptureError, match=message):
            tl.capture(write_source_and_command(SMALL_SOURCE, "-Oz", "-w", *flags), score="size")
    with pytest.raises(tl.CaptureError, match="wrote no file"):
        tl.capture(
            write_source_and_command(
                SMALL_SOURCE, "-Oz", "-w", "-fsyntax-only", "-Xclang", "-emit-codegen-only"
            ),
            score="size",
        )


@pytest.mark.slow
@pytest.mark.parametrize("advisor", ["evict", "priority"])
def test_allocator_default_equals_plain_clang(advisor):
    default = tl.capture(make_clang_command("-O2"), advisor, score="size", out="default.log")
    assert Path("kernels.o").read_bytes() == compile_plain_object(make_clang_command("-O2"))
    symbols = map(str.split, run_tool("llvm-nm-22", "-S", "--defined-only", "plain.o").splitlines())
    sizes = {name: int(size, 16) for _, size, kind, name in symbols if kind in "TtW"}
    assert get_context_scores(default) == get_context_scores(tl.load("default.log")) == sizes
    assert not len(default) and default.metadata.policy == "default"
    builtin_name = {"evict": "last-legal", "priority": "all-equal"}[advisor]
    other = tl.capture(make_clang_command("-O2"), advisor, policy=builtin_name, score="size")
    assert (
        get_context_scores(other).keys() == sizes.keys()
        and len(tl.compare(default, other).scored) == 12
    )


@pytest.mark.slow
def test_overview_sums_all_functions():
    default = tl.capture(make_clang_command("-O2"), "evict", score="size", out="default.log")
    other = tl.capture(make_clang_command("-O2"), "evict", policy="last-legal", score="size")
    for log in default, tl.load("default.log"), other:
        assert "eviction advisor" in get_html_text(log)
        assert (
            f"{sum(get_context_scores(log).values()):.0f} summed code size; lower is better"
            in get_html_text(log)
        )
    assert "summed code size of 1 of the contexts" in get_html_text(other[:50])
    assert "log.describe_contexts()" in get_html_text(default)
    assert "the advisor was asked nothing" in get_html_text(default.check())
    assert "were column" in get_html_text(other.what_if(0))
    stdout = run_tensorlog("info", "default.log").stdout
    assert "tensorlog contexts default.log" in stdout and "log.describe" not in stdout


def test_overview_explains_empty_default_log():
    stdout = run_tensorlog(
        "capture", "--advisor", "evict", "--", *write_source_and_command(SMALL_SOURCE, "-O2")
    ).stdout
    assert "its own heuristic" in stdout and "Saved as" in stdout


def test_context_table_keeps_largest_functions():
    source = "".join(f"int small{n}(void) {{ return {n}; }}\n" for n in range(40)) + SMALL_SOURCE
    html_text = get_html_text(
        tl.capture(
            write_source_and_command(source, "-O2"), "evict", score="size"
        ).describe_contexts()
    )
    assert "first" in html_text and "second" in html_text and "with the highest scores" in html_text


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "-frecord-command-line",
        "-fembed-bitcode",
        "-Xclang -fembed-bitcode=all",
        "-g -gsplit-dwarf",
        "--coverage",
        "--coverage -fprofile-dir=counts",
    ],
)
def test_object_that_embeds_command_or_path_is_blamed(flags):
    command = write_source_and_command(SMALL_SOURCE, "-Oz", *flags.split())
    subprocess.run(command, check=True)
    plain_size = run_llvm_size("small.o")
    log = tl.capture(command, policy="always", score="size")
    change = run_llvm_size("small.o") - plain_size
    assert change and log.blame().total_change == change
    assert log.what_if(0).action == 0
    assert get_context_scores(tl.capture(command, policy=log, score="size")) == get_context_scores(
        log
    )


def test_aliased_destructor_is_counted_once():
    source = "void g(int); static void end() { g(1); g(2); g(3); } void other() { end(); }\n"
    command = write_source_and_command(
        source + "struct S { ~S(); }; S::~S() { end(); }", "-Oz", name="small.cpp"
    )
    for index in 0, 1:
        result = tl.capture(command, policy="never", score="size").what_if(index)
        names = [function.name for function in result.functions]
        assert len(names) == len(set(names)) == 1
    total = sum(get_context_scores(tl.capture(command, "evict", score="size")).values())
    symbols = run_tool("llvm-nm-22", "-S", "--defined-only", "small.o").splitlines()
    extents = {tuple(line.split()[:2]) for line in symbols if line.split()[2] in "TtW"}
    assert total == sum(int(size, 16) for _, size in extents)


def test_embed_bitcode_with_allocator_advisor_raises():
    with pytest.raises(tl.CaptureError, match="Use -Xclang -fembed-bitcode=all"):
        tl.capture(
            write_source_and_command(SMALL_SOURCE, "-O2", "-fembed-bitcode"),
            "evict",
            policy="last-legal",
        )


@pytest.mark.parametrize("debug", ["-g0", "-g"])
def test_sanitized_build_size_equals_plain_clang(debug):
    code = "void g(int *);\nstatic void f() { int local[9]; g(local); }\nvoid h() { f(); }\n"
    command = write_source_and_command(code, "-O2", "-fsanitize=address", debug, "-o", "plain.o")
    subprocess.run(command, check=True)
    plain_size = run_llvm_size("plain.o")
    log = tl.capture(
        command, policy=lambda observation: observation["inlining_default"], score="size"
    )
    assert log.scores[-1] == plain_size and bool(log[0].location) == (debug == "-g")
    assert ("Add -g" in str(log.metadata.warnings)) == (debug == "-g0")


def test_default_with_recorded_command_line_equals_plain_clang():
    command = write_source_and_command(
        SMALL_SOURCE, "-O2", "-frecord-command-line", "-o", "plain.o"
    )
    subprocess.run(command, check=True)
    plain_bytes = Path("plain.o").read_bytes()
    tl.capture(command, "evict")
    assert Path("plain.o").read_bytes() == plain_bytes


@pytest.mark.slow
def test_spill_cost_equals_allocator_remarks():
    diagnostics = subprocess.run(
        make_clang_command("-O2", "-Rpass-missed=regalloc"), capture_output=True, encoding="utf-8"
    ).stderr
    lines = "\n".join(line for line in diagnostics.splitlines() if "generated in function" in line)
    total = sum(map(float, re.findall(r"(\S+) total (?:folded )?(?:spills|reloads) cost", lines)))
    by_function = get_context_scores(tl.capture(make_clang_command("-O2"), "evict", score="spills"))
    assert total and sum(by_function.values()) == pytest.approx(total)
    assert len(by_function) == 12 and min(by_function.values()) == 0
    assert get_context_scores(tl.capture(make_clang_command("-O2"), score="spills"))[
        ""
    ] == pytest.approx(total)
    other = tl.capture(make_clang_command("-O2"), "evict", policy="first-legal", score="spills")
    assert (
        get_context_scores(other) != by_function and other.metadata.scoring.measure == "spill cost"
    )


@pytest.mark.parametrize("advisor", ["inline", "evict"])
def test_module_without_decisions_has_score(advisor):
    invocation = Invocation(
        parse_command(write_source_and_command("const int table[9] = {1};", "-Oz"))
    )
    settings = CaptureSettings(advisor, lambda path: 36, allow_unused_advisor=True)
    log = tl.Log(
        capture_module(invocation, resolve_policy(advisor, lambda _: 0), settings, "a.log")
    )
    assert get_context_scores(log) == get_context_scores(tl.load("a.log")) == {"": 36} and not len(
        log
    )


def test_score_function_returns_total_or_mapping():
    command, paths = write_source_and_command(SMALL_SOURCE, "-O2"), []
    total_score_log = tl.capture(command, score=lambda path: paths.append(path) or 0.1)
    assert total_score_log.scores[-1] == 0.1 and paths == [Path("small.o").absolute()]
    log = tl.capture(command, "priority", policy="all-equal", score=lambda _: {"first": np.int8(3)})
    assert get_context_scores(log) == {"first": 3, "second": None}
    with pytest.raises(tl.TensorLogError, match="must return a number"):
        tl.capture(command, score=lambda path: None)


def test_trusted_capture_finds_sources_from_other_directory(tmp_path, monkeypatch):
    for name in "src", "build", "notebooks":
        Path(name).mkdir()
    entry = {"directory": str(tmp_path / "build"), "file": "../src/small.c"}
    entry["arguments"] = [
        *write_source_and_command(SMALL_SOURCE, "-Oz", name="src/small.c")[:-1],
        entry["file"],
    ]
    Path("compile_commands.json").write_text(json.dumps([entry]), "utf-8")
    tl.capture("compile_commands.json", out="run")
    monkeypatch.chdir("notebooks")
    assert tl.load("../run").source("small.c").text.state == "missing"
    assert tl.load("../run", trust=True).source("small.c").text.lines == SMALL_SOURCE.split("\n")


@pytest.mark.parametrize("target", ["aarch64-linux-gnu", "arm64-apple-macos"])
def test_function_sizes_include_outlined_code(target):
    loads = "".join(f"long v{i} = load({i});" for i in range(12))
    stores = "".join(f"store(v{i}, v{(i * 5 + 1) % 12}, v{(i + 3) % 12});" for i in range(12))
    body = f"{loads} while (load(-1)) {{ {stores} }}"
    source = "long load(int); void store(long, long, long);\n"
    source += "".join(f"void function{n}(void) {{ {body} load({n}); }}\n" for n in range(2))
    command, logs, sizes = write_source_and_command(source, "-Oz", f"--target={target}"), [], []
    for policy, flags in (None, []), ("last-legal", []), ("last-legal", ["-mno-outline"]):
        logs.append(tl.capture([*command, *flags], "evict", policy=policy, score="size"))
        sections = run_tool("llvm-size-22", "-A", "small.o")
        sizes.append(int(re.search(r"(?m)^[._]+text +(\d+)", sections)[1]))
    outlined_sizes = [get_context_scores(log)["(outlined functions)"] for log in logs]
    assert outlined_sizes[0] > 0 == outlined_sizes[2]
    assert [sum(get_context_scores(log).values()) for log in logs] == sizes
    assert tl.compare(logs[0], logs[2]).total_change == sizes[2] - sizes[0]


def test_contexts_share_total_returned_by_score_function():
    command = write_source_and_command(SMALL_SOURCE, "-O2")
    default = tl.capture(command, "priority", policy="longest-first", score=lambda _: 100)
    log = tl.capture(command, "priority", policy="all-equal", score=lambda _: 150)
    comparison = tl.compare(default, log)
    assert (comparison.total_change, comparison.losses, comparison.ties) == (50, 1, 0)
    assert comparison.worst().b.contexts.names == ["first", "second"]
    log.save("trace.tfrecord", baseline=default)
    assert tl.load("trace.tfrecord").scores.tolist() == pytest.approx([-0.5] * len(log), abs=1e-3)
