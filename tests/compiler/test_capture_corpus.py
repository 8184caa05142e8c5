"""Captures of ml-compiler-opt's corpora, which are laid out here as its `extract_ir` does it."""

import json
import shutil
from pathlib import Path

import pytest

import tensorlog_nb as tl

from ..tools import run_tensorlog
from .compilers import run_llvm_size, run_tool, scratch_directory  # noqa: F401 (a fixture)
from .test_capture_project import CODE, read_tree

pytestmark = pytest.mark.slow

SOURCES = {
    "one": CODE % 1,
    "main": "int other(int); int main(int n, char **_) { return other(n) + other(n + 3); }",
    "data": "int data = 1;",
}


def write_description(**description):
    text = json.dumps({"modules": list(SOURCES), "has_thinlto": False} | description)
    Path("corpus/corpus_description.json").write_text(text)


def get_module_sizes(log):
    names = [module.name for module in log.metadata.modules]
    return dict(zip(names, log.describe_contexts().scores.tolist(), strict=True))


@pytest.fixture(autouse=True)
def _write_sources(scratch_directory):  # noqa: F811
    Path("corpus").mkdir()
    for name, text in SOURCES.items():
        Path(f"{name}.c").write_text(text)


def test_corpus_module_sizes_equal_original_build():
    flags = ["-Oz", "-g", "-gsplit-dwarf", "-MD", "-Xclang", "-fembed-bitcode=all", "-c"]
    for name in SOURCES:
        run_tool("clang-22", *flags, f"{name}.c")
        sections = [f"--dump-section=.llvm{kind}=corpus/{name}.{kind}" for kind in ("bc", "cmd")]
        run_tool("llvm-objcopy-22", *sections, f"{name}.o", "/dev/null")
    write_description()
    original_tree = read_tree(Path("corpus"))
    log = tl.capture("corpus", out="logs", score="size")
    assert get_module_sizes(log) == {name: run_llvm_size(f"{name}.o") for name in SOURCES}
    assert read_tree(Path("corpus")) == original_tree
    assert log.files["one.log"][0].callee == "twice" and log.files["one.log"][0].location.line == 3
    arguments = ["corpus/corpus_description.json", "-o", "logs", "--score", "size", "--resume"]
    assert "Reused 3 of 3" in run_tensorlog("capture", *arguments).stderr
    shutil.copy("corpus/one.bc", "corpus/main.bc")
    assert "Reused 2 of 3" in run_tensorlog("capture", *arguments).stderr


def test_thinlto_corpus_uses_global_command_override():
    run_tool("clang-22", "-O2", "-flto=thin", "-c", *(f"{name}.c" for name in SOURCES))
    save_temps_option = "-Wl,--save-temps=import,--thinlto-emit-index-files"
    run_tool(
        "clang-22",
        "-O2",
        "-flto=thin",
        "-fuse-ld=lld",
        save_temps_option,
        *(f"{name}.o" for name in SOURCES),
    )
    for name in SOURCES:
        shutil.copy(f"{name}.o.3.import.bc", f"corpus/{name}.bc")
        shutil.copy(f"{name}.o.thinlto.bc", f"corpus/{name}.thinlto.bc")
        index = [f"-fthinlto-index=corpus/{name}.thinlto.bc", "-mllvm", "-thinlto-assume-merged"]
        run_tool("clang-22", "-O2", "-c", "-x", "ir", f"corpus/{name}.bc", *index)
    write_description(has_thinlto=True, global_command_override=["<UNSPECIFIED>"])
    with pytest.raises(tl.TensorLogError, match="Set its global_command_override"):
        tl.capture("corpus", out="logs")
    write_description(has_thinlto=True, global_command_override=["-O2", "-c"])
    log = tl.capture("corpus", out="logs", score="size", compiler="clang-22")
    assert get_module_sizes(log) == {name: run_llvm_size(f"{name}.o") for name in SOURCES}
    # It was imported from another module.
    assert "other" in {call.callee for call in log.files["main.log"]}


def test_module_name_cannot_escape_log_directory():
    run_tool("clang-22", "-Oz", "-c", "-emit-llvm", "one.c")
    write_description(modules=["../one"], global_command_override=["-Oz", "-c"])
    assert tl.capture("corpus", out="logs", compiler="clang-22").files.names == ["_../one.log"]


@pytest.mark.parametrize(
    ("description", "reason"),
    [
        ({"modules": []}, "lists no module"),
        ({"modules": "one"}, "nor a corpus description"),
        ({"global_command_override": "-c -O2"}, "nor a corpus description"),
        ({}, r"one\.cmd"),
    ],
)
def test_invalid_description_raises_with_reason(description, reason):
    write_description(**description)
    with pytest.raises(tl.TensorLogError, match=reason):
        tl.capture("corpus", out="logs")
