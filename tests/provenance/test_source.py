"""Observations on their lines: from clang's remarks, from Python's stacks and from dumps."""

import gzip
import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

import tensorlog_nb as tl
from tensorlog_nb import source_utils
from tensorlog_nb.provenance.alignment import _align_run
from tensorlog_nb.provenance.lines import get_unqualified_name
from tensorlog_nb.provenance.profile import read_profile_records
from tensorlog_nb.render.results.syntax_highlighting import highlight_lines

from ..logs import DATA, DUMPS, load_without_warnings
from ..tools import get_html_text, require_program, run_tensorlog

REMARKS = tl.sample("inline.opt.yaml")
SCRIPT = """
import numpy as np, tensorlog_nb as tl, time
PASSWORD = "hunter2"
def step(writer, x):
    writer.observe({"x": x}, score=1)
with tl.Writer("run.log") as writer:
    step(writer, 1.0)
    time.sleep(0.05)
    step(writer, np.nan)
    writer.observe({"x": 2.0}, score=4)
"""


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")


@pytest.fixture
def log():
    shutil.copy2(tl.sample("kernels.cpp"), ".")
    shutil.copy(REMARKS, ".")
    return load_without_warnings("inline").with_remarks("inline.opt.yaml")


@pytest.fixture
def writer_log():
    Path("train.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "train.py"], check=True)
    return tl.load("run.log")


def get_locations(log):
    return [(step.location and step.location[:2], step.time, step.callee) for step in log]


def test_sample_remarks_supply_locations_and_callees(log):
    assert str(log[0].location) == "kernels.cpp:20" and log[0].inlined
    assert log[0].caller == "demo::Heap<int, 1024>::push(int)"
    assert len(log.where("line == 126")) == len(log.source("kernels.cpp")[126]) == 10
    assert len(log.where("inlined and not ambiguous and path == 'kernels.cpp'")) == 36
    assert [s.row for s in log.where("'exchange' in callee")] == [
        s.row for s in log if "exchange" in s.callee
    ]
    assert log.source().to_records()[0]["observations"] == 65
    line = next(item for item in repr(log.source("kernels")).splitlines() if " 126 │" in item)
    assert line.split()[0] == "10" and "lines" in get_html_text(log.source("kernels.cpp"))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("main.cold", "main.cold"),
        ("-[Shape area]", "-[Shape area]"),
        ("void demo::exchange<demo::Visit>(demo::Visit&, demo::Visit&)", "exchange"),
        ("(anonymous namespace)::Heap<int, 4>::~Heap()", "~Heap"),
        ("a::name[abi:cxx11]() const && (.part.0)", "name"),
        ("std::enable_if<(1 < 2), void (*)(int)>::type f<(3 > 2)>(int)", "f"),
        ("demo::path(int const*)::$_0::operator()(int) const", "lambda"),
        ("void blur<float>(float*)::'lambda0'(int)::operator()(int) const", "lambda"),
        ("std::less<int>::operator()(int const&, int const&) const", "operator()"),
        ("bool operator<<int>(A<int>, A<int>)", "operator<"),
        ("S& std::operator<<<char>(S&, char)", "operator<<"),
        ("P<A>::operator->() const", "operator->"),
        ("P<A>::operator bool() const", "operator bool"),
        ("operator new[](unsigned long)", "operator new[]"),
        ("core::ptr::drop_in_place::h0123456789abcdef", "drop_in_place"),
        ("app::main::{closure#0}", "{closure#0}"),
    ],
)
def test_unqualified_name_drops_scopes_and_types(name, expected):
    assert get_unqualified_name(name) == expected


def test_line_label_lists_callee_once(log):
    assert "← exchange\n" in repr(log.source("kernels.cpp", lines="20-21"))


def test_line_shading_is_independent_of_range(log):
    def get_row_tag(file):
        row = next(row for row in file._repr_html_().split("<tr") if ">20</td>" in row)
        return row.partition(">")[0]

    assert get_row_tag(log.source("kernels.cpp", lines="20")) == get_row_tag(
        log.source("kernels.cpp")
    )


@pytest.mark.parametrize(("length", "expected_folds"), [(6, []), (7, []), (8, ["⋯ 2 lines"])])
def test_fold_hides_at_least_two_lines(length, expected_folds):
    Path("a.c").write_text("f();\n" * length)
    displayed_text = repr(
        load_without_warnings("inline").source("a.c", profile=[("a.c", 4, "f", 1)])
    )
    assert [line.strip() for line in displayed_text.splitlines() if "⋯" in line] == expected_folds


def test_long_file_is_truncated_without_range():
    Path("a.c").write_text("f();\n" * 2100)
    log = load_without_warnings("inline")
    profile = [("a.c", index + 1, "f", 1) for index in range(2100)]
    assert "100 more lines not shown" in get_html_text(log.source("a.c", profile=profile))
    assert repr(log.source("a.c", profile=profile, lines="1-")).count("f();") == 2100


def test_library_file_list_is_truncated():
    files = load_without_warnings("tfdbg").source()
    assert len(files) == 23 and all(item.observations for item in files)
    assert repr(files).count("tensorflow/") == 8 and "14 more files" in get_html_text(files)


def test_locations_are_exported(log):
    for name in "a.csv", "a.parquet", "a.npz":
        log.save(name)
    lines = [step.location.line for step in log]
    for frame in log.to_pandas(), pd.read_csv("a.csv"), pd.read_parquet("a.parquet"):
        assert frame["line"].tolist() == lines and frame["inlined"].sum() == 36
        assert frame["callee"][0] == log[0].callee
    with np.load("a.npz") as arrays:
        assert arrays["caller_names"][arrays["caller"][0]] == log[0].caller


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\xef\xbb\xbf" + text,
        gzip.compress,
        lambda text: text.replace(b"...\n", b"...\n--- !Analysis\nPass: asm-printer\n...\n"),
    ],
)
def test_remarks_accept_crlf_bom_gzip_and_other_passes(log, change):
    Path("remarks").write_bytes(change(REMARKS.read_bytes()))
    assert get_locations(
        load_without_warnings("inline")[5:9].with_remarks("remarks")
    ) == get_locations(log[5:9])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace(b"'-20'", b"'-21'"), "observation 0 differs in cost_estimate"),
        (lambda text: text[: text.rindex(b"--- ")], "from observation 64"),
        (lambda text: text[:-300], "corrupt"),
        (lambda text: text.replace(b"Line: 20", b"Line: %d" % 2**64), "out of range"),
        (lambda text: text.replace(b"InliningSuccess", b"x" * 500), "corrupt: 'x{78}…"),
        (lambda text: text * 2, "continues after"),
        (lambda text: b"", "no remark"),
        (lambda text: b"RMRK", "bitstream"),
        (lambda text: b"--- !x\nPass: inline-ml\na: " + b"[" * 10**5, "corrupt"),
    ],
)
def test_mismatched_or_corrupt_remarks_raise(change, message):
    Path("remarks").write_bytes(change(REMARKS.read_bytes()))
    with pytest.raises(tl.TensorLogError, match=message):
        load_without_warnings("inline").with_remarks("remarks")


def test_truncated_log_matches_prefix_of_remarks(log):
    assert (
        get_locations(load_without_warnings("cut-in-tensor").with_remarks(REMARKS))[:60]
        == get_locations(log)[:60]
    )


def test_remark_is_assigned_only_if_unambiguous():
    for kinds in (k for n in range(6) for k in itertools.product("yna", repeat=n)):
        # Yes, no, or always-inline.
        run = [
            {"ShouldInline": str(k != "n").lower(), "is": k, "at": index}
            for index, k in enumerate("y" + "".join(kinds))
        ]
        decisions = [item for item in run if item["is"] != "a"]
        for actions in [item["is"] == "y" for item in decisions], [None] * len(decisions):
            actual = _align_run(actions, run)
            assert all(a is None or a is b for a, b in zip(actual, decisions, strict=True))
            assert "a" in kinds or actual == decisions


CALLS = """void ext(int);
__attribute__((always_inline)) static inline void forced(int x) { ext(x); }
void call(void (*f)(int), int x) { f(x); }
void big(int x) { ext(x); ext(x + 1); ext(x + 2); ext(x + 3); ext(x + 4); }
void user(int x) {
  big(x);
  call(forced, x);
  big(x);
  big(x);
  big(x);
}
"""


@pytest.mark.parametrize("version", [22, 19])
@pytest.mark.parametrize("growth", [9, 1.6])
def test_capture_records_call_site_of_decision(version, growth):
    """With little growth allowed, ForceStop remarks follow."""
    flags = f"-mllvm -ml-advisor-size-increase-threshold={growth}"
    Path("a.c").write_text(CALLS)
    command = f"{require_program(f'clang-{version}')} -Oz -c {Path('a.c').absolute()} {flags}"
    log = tl.capture(command, policy="always", out="a.log")
    actual = [(step.callee, step.location.line, step.inlined) for step in tl.load("a.log")]
    calls = [("big", 6, True), ("call", 7, True), *(("big", index, True) for index in (8, 9, 10))]
    assert actual == calls[: len(log)] and (len(log) < 5) == (growth < 2)
    assert "call(forced, x);" in repr(log.source("a.c"))
    assert str(Path.cwd()) not in Path("a.log.trail").read_text()


def test_writer_records_stacks_and_times(writer_log):
    assert [step.location for step in writer_log] == [
        ("train.py", 5, "step"),
        ("train.py", 5, "step"),
        ("train.py", 10, "<module>"),
    ]
    assert 0.05 <= writer_log[1].time - writer_log[0].time < 5
    counts = {
        row["line"]: row for row in writer_log.source("train.py", whole_stack=True).to_records()
    }
    assert [counts[line]["observations"] for line in (5, 7, 9, 10)] == [2, 1, 1, 1]
    assert (counts[9]["nan"], counts[7]["nan"], counts[10]["score"]) == (1, 0, 4)
    slow_lines = writer_log.source("train.py", profile=True, whole_stack=True, duration=">40ms")
    assert (
        9 in slow_lines.lines
        and 10 not in slow_lines.lines
        and "wall time since" in get_html_text(slow_lines)
    )
    assert "hunter2" not in Path("run.log.trail").read_text()


def test_trail_quotes_only_recorded_cell_lines(shell):
    shell.run_cell(SCRIPT, store_history=True)
    local_text = repr(tl.load("run.log").source("^In", lines="1-99"))
    subprocess_text = run_tensorlog("source", "run.log", "^In", "--lines", "1-99").stdout
    assert (
        "hunter2" in local_text
        and "hunter2" not in subprocess_text + Path("run.log.trail").read_text()
    )
    assert "step(writer, np.nan)" in subprocess_text


def test_cell_is_found_by_previous_execution_count(shell):
    helper = "def step(writer):\n    writer.observe({'x': 1})"
    cell = "import tensorlog_nb as tl\nwith tl.Writer('run.log') as writer:\n    step(writer)"
    first = shell.execution_count
    for text in helper, cell, cell:
        shell.run_cell(text, store_history=True)
    assert tl.load("run.log").source(f"In[{first + 1}]").path == f"In[{first + 2}]"
    for text in SCRIPT, SCRIPT + "pass":
        shell.run_cell(text, store_history=True)
    assert tl.load("run.log").source(f"In[{first + 3}]").path == f"In[{first + 4}]"


@pytest.mark.slow
def test_system_header_is_shown():
    Path("a.cc").write_text("#include <vector>\nvoid f(std::vector<int> &v) { v.push_back(1); }\n")
    captured_log = tl.capture(f"{require_program('clang-22')} -Oz -c a.cc", out="a.log")
    for log in captured_log, tl.load("a.log"):
        assert "push_back(" in repr(log.source("stl_vector.h"))


@pytest.mark.parametrize(
    ("path", "word"),
    [("a.h", "template"), ("c++/12/vector", "class"), ("a.rs", "fn"), ("In[2]", "def")],
)
def test_highlighting_uses_file_language(path, word):
    assert highlight_lines(path, [f"{word} x"], range(1, 2))[0][0][:2] == (word, "keyword")


@pytest.mark.parametrize("name", ["saved", "saved.gz"])
def test_locations_and_times_survive_saving(log, writer_log, name):
    for item in log, log[[9, 3, 3]], writer_log[1:], tl.load(DUMPS["full_tensor"]):
        item.save(name)
        assert get_locations(tl.load(name)) == get_locations(item)
    load_without_warnings("inline").save(name)
    assert not Path(f"{name}.trail").exists()


def test_version_1_trail_opens():
    log = tl.load(DATA / "trail-1" / "run.log")
    assert [step.location.line for step in log] == [5, 5, 10] and log[2].time > log[0].time


def test_mismatched_or_corrupt_trail_is_ignored(writer_log):
    log, trail = Path("run.log").read_bytes(), Path("run.log.trail").read_bytes()
    Path("run.log").write_bytes(log[:-9])
    assert [bool(step.location) for step in load_without_warnings(Path("run.log"))] == [
        True,
        True,
        False,
    ]
    cases = {
        "another log": (log.replace(np.float64(2).tobytes(), np.float64(3).tobytes()), trail),
        "corrupt": (log, trail.replace(b",10,", b",11,")),
        "later release": (log, trail.replace(b'trail":2', b'trail":3')),
    }
    for message, (log_bytes, trail_bytes) in cases.items():
        Path("run.log").write_bytes(log_bytes)
        Path("run.log.trail").write_bytes(trail_bytes)
        assert tl.load("run.log")[0].location is None and message in get_html_text(
            tl.load("run.log")
        )


def test_truncated_trail_yields_prefix_of_locations(writer_log):
    trail, all_locations = Path("run.log.trail").read_bytes(), get_locations(writer_log)
    for size in range(len(trail)):
        Path("run.log.trail").write_bytes(trail[:size])
        actual = [item for item in get_locations(tl.load("run.log")) if item[0]]
        assert actual == all_locations[: len(actual)]


def test_refresh_reads_appended_trail_events():
    with tl.Writer("a.log") as writer:
        log = tl.load("a.log")
        for count in range(3):
            writer.observe({"x": 1}, score=count or None)
            assert log.refresh()[count].location.function.startswith("test_refresh_reads")


def test_source_reports_missing_and_edited_files(writer_log, tmp_path):
    moved_path = Path("train.py").rename(tmp_path / "train.py")
    assert "is missing" in (displayed_text := get_html_text(writer_log.source("train.py")))
    assert "log.with_source_root" in displayed_text and "root=" not in displayed_text
    assert "def step" in repr(writer_log.source("train.py", root=tmp_path))
    moved_path.write_text("# new\n" + SCRIPT)
    assert "is edited" in get_html_text(writer_log.source("train.py", root=tmp_path))


@pytest.mark.parametrize("path", ["../secret.c", "{outside}", "link.c", "notes.txt", "alias.c"])
def test_source_does_not_read_files_outside_roots(path, tmp_path):
    for item in (outside_path := tmp_path / "secret.c"), Path("notes.txt"):
        item.write_text("hunter2\n" * 200)
    Path("link.c").symlink_to(outside_path)
    Path("alias.c").symlink_to("notes.txt")
    path = path.format(outside=outside_path)
    Path("remarks").write_text(REMARKS.read_text().replace("kernels.cpp", path))
    displayed_text = get_html_text(
        load_without_warnings("inline").with_remarks("remarks").source(path)
    )
    assert "hunter2" not in displayed_text and "126" in displayed_text


@pytest.mark.parametrize("root", ["absent", "\0", "a" * 5000], ids=["absent", "null", "long"])
def test_missing_source_root_raises(log, root):
    with pytest.raises(tl.TensorLogError, match="does not exist"):
        log.source(root=root)


@pytest.mark.parametrize(
    "pattern", ["(", "a{99999999999}", "(" * 5000], ids=["open", "big", "deep"]
)
def test_invalid_pattern_raises(log, pattern):
    with pytest.raises(tl.TensorLogError, match="In the pattern"):
        source_utils.list_source_files_against_dump(log, pattern)


def test_source_text_is_escaped(log):
    Path("kernels.cpp").write_text('"<img src=x>\x1b[31m"\n' * 150)
    os.utime("kernels.cpp", (2**32, 2**32))
    file = log.source("kernels.cpp")
    assert "<img" not in file._repr_html_() and "\x1b" not in repr(file) and "newer" in repr(file)


@pytest.mark.parametrize("name", DUMPS)
def test_ops_per_line_match_tensorflow(name):
    expected = json.loads((DATA / "tfdbg/expected.json").read_text())[name]["ops_per_line"]
    dump = tl.load(DUMPS[name])
    user_file, *libraries = dump.source()
    actual = source_utils.annotate_source(dump, user_file.path, file_stack_top=True)
    assert {str(line): ops for line, ops in actual.items()} == expected
    assert all(item.is_library for item in libraries) and not user_file.is_library
    assert dump.source(user_file.path).counts(34).nan and "tf.math.log" in repr(
        dump.source(user_file.path)
    )
    assert list(source_utils.annotate_source(dump, user_file.path, min_line=34, max_line=36)) == [
        34,
        35,
    ]
    (row,) = source_utils.list_source_files_against_dump(dump, user_file.path, "(?i)log")
    assert (row.path, row.is_library, row.tensors, row.first_line) == (user_file.path, False, 1, 34)


def test_supplied_profile_is_summed_by_line(log):
    records = [
        ("kernels.cpp", 20, "a", 1500, 1000),
        ("kernels.cpp", 20, "a", 500),
        ("b.c", 1, "b", 1),
    ]
    assert source_utils.annotate_source_against_profile(records, "kernels.cpp") == {
        20: (1500, 2000, 1, 2)
    }
    Path("p.csv").write_text(
        "File_Path, line_number,node_name,exec_time\r\nkernels.cpp, 20,a,2000\r\n"
    )
    for profile in records, "p.csv":
        assert "2ms on 1 line" in repr(
            load_without_warnings("inline").source("kernels.cpp", profile=profile)
        )
    with pytest.raises(tl.TensorLogError, match="not a profile record"):
        log.source(profile=[("a.c", 1, "a", "soon")])


def test_shell_and_magic_return_same_records(log, shell):
    options = ["--remarks", str(REMARKS), "--root", str(REMARKS.parent), "-l", "126"]
    process = run_tensorlog("source", tl.sample("inline"), *options, "--json")
    shell.user_ns["log"] = log
    actual = shell.run_line_magic("tensorlog", "source log kernels.cpp -l 126")
    assert json.loads(process.stdout) == actual.to_records() and actual.lines == [126]


@pytest.mark.slow
def test_clicking_line_in_browser_selects_observations(lab):
    cell = "import tensorlog_nb as tl\nremarks = tl.sample('inline.opt.yaml')\n"
    cell += "log = tl.load(tl.sample('inline')).with_remarks(remarks)\n"
    cell += "browser = log.with_source_root(remarks.parent).browse(log.where('line == 126')[0].row)"
    with lab.run_cells(cell + "\nbrowser") as notebook:
        browser = notebook.get_output(0).locator(".tl-application")
        browser.get_by_role("button", name="Source").click()
        expect(browser.locator(".tl-script")).to_contain_text("Click a shaded line")
        browser.locator(".tl-script .tl-line", has_text="126").click()
        expect(browser).to_contain_text("1 of 10 selected")


@pytest.mark.parametrize("delimiter", ",;\t")
def test_profile_csv_accepts_spreadsheet_dialects(delimiter, tmp_path):
    rows = [
        "File_Path,line_number,node_name,exec_time,note",
        "a.c,3,f,5,x",
        ",,,,",
        " ",
        "a.c,3,g,2,",
    ]
    (path := tmp_path / "p.csv").write_text("\r\n".join(rows).replace(",", delimiter))
    assert [item.exec_time for item in read_profile_records(path)] == [5, 2]
    path.write_text(path.read_text().replace("2", "soon"))
    with pytest.raises(tl.TensorLogError, match=r"p.csv, line 5: .*soon"):
        read_profile_records(path)
