"""The manual's examples run, and its links resolve.

A page's `python` blocks, and the `tensorlog` lines of its `sh` blocks, run in order.
A command that should not exit with 0 says so in a comment: `# exits 1`. An `output` block
shows what the block before it prints, with `...` for anything.
"""

import doctest
import json
import lzma
import re
import shlex
import shutil
import sys
from itertools import pairwise
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import tensorlog_nb as tl

from .tools import require_program, run_tensorlog

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

# The reader's own files, as the examples name them, and the samples that stand in for them.
FILES = {
    "build/regalloc.log": "evict-scored",
    "build/inline.log": "inline",
    "build/inline.opt.yaml": "inline.opt.yaml",
    "kernels.cpp": "kernels.cpp",
    "float.txt": "armnn-float",
    "uint8.txt": "armnn-uint8",
    "uint8.csv": "armnn-uint8.csv",
    "corpus/tmp1/tmp1/log": "evict-scored",
    "corpus/tmp1/tmp2/log": "evict-scored",
}
BRIDGE_COMPILER = f"""#!{sys.executable}
import sys
base = sys.argv[1].removeprefix("--pipe=")
replies, out = open(base + ".in", "rb"), open(base + ".out", "wb", 0)
recorded = open({str(tl.sample("bridge"))!r}, "rb")
while length := recorded.read(8):
    out.write(length + recorded.read(int.from_bytes(length, "little")))
    replies.read(int.from_bytes(replies.read(8), "little"))
"""


def iter_examples(page):
    """Yield each block to run, with its documented output or None."""
    blocks = BLOCK.findall(page.read_text("utf-8"))
    for (language, text), (next_language, output) in pairwise([*blocks, ("", "")]):
        if language == "python" or (language == "sh" and get_commands(text)):
            yield language, text, output if next_language == "output" else None


def get_commands(text):
    return [
        line for line in text.replace("\\\n", " ").splitlines() if line.startswith("tensorlog ")
    ]


def get_prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", get_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def example_shell(shell, monkeypatch):
    """A shell in a directory with the examples' files. It displays every expression."""
    for name, sample in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(tl.sample(sample), name)
    Path("build/regalloc.log.xz").write_bytes(lzma.compress(tl.sample().read_bytes(), preset=0))
    compile = {"directory": "..", "file": "kernels.cpp", "command": "g++ -Oz -c kernels.cpp"}
    Path("build/compile_commands.json").write_text(json.dumps([compile]))
    Path("my-compiler").write_text(BRIDGE_COMPILER)
    Path("my-compiler").chmod(0o755)
    monkeypatch.setattr(shell, "ast_node_interactivity", "all")
    yield shell
    plt.close("all")


def run_python(code, shell, capsys):
    shell.run_cell(code).raise_error()
    # IPython prints an error in a repr, and goes on.
    actual_output = capsys.readouterr().out
    assert "Traceback (most recent call last)" not in actual_output, f"{code}\n{actual_output}"
    return re.sub(r"(?m)^Out\[\d+\]: \n?", "", actual_output)


def run_command(line):
    process = run_tensorlog(*shlex.split(line, comments=True)[1:])
    exit_code_match = re.search(r"#.*\bexits (\d+)", line)
    assert process.returncode == (int(exit_code_match[1]) if exit_code_match else 0), (
        f"{line}\n{process.stderr}"
    )
    assert "Traceback" not in process.stderr, f"{line}\n{process.stderr}"
    return process.stdout + process.stderr


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if any(iter_examples(p))], ids=lambda p: p.name)
def test_examples_run_and_print_documented_output(page, example_shell, capsys):
    for language, code, expected_output in iter_examples(page):
        for name in re.findall(r"\bclang-\d+", code):
            require_program(name)
        if language == "python":
            actual_output = run_python(code, example_shell, capsys)
        else:
            actual_output = "".join(map(run_command, get_commands(code)))
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        fits = expected_output is None or doctest.OutputChecker().check_output(
            expected_output, actual_output, flags
        )
        assert fits, f"{code}\nprints\n{actual_output}"


def test_links_resolve():
    broken_links = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^:)#]*)(?:#([^)]*))?\)", get_prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in get_anchors(target)):
                broken_links.append(f"{page.name}: {path}#{anchor}")
    assert broken_links == []
