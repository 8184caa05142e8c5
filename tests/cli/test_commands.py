"""The command table, through `%tensorlog`."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import tensorlog_nb as tl
from tensorlog_nb.render.screen import screen
from tensorlog_nb.storage.atomic_output import open_atomic_output

from ..logs import encode_log, get_log_path
from ..tools import get_completions


@pytest.fixture
def run_magic(shell):
    shutil.copy(get_log_path("evict-scored"), "evict.log")
    shell.user_ns["log"] = shell.run_line_magic("load_tensorlog", "evict.log")
    return lambda line: str(shell.run_line_magic("tensorlog", line))


def get_first_column(text):
    return [line.split()[0] for line in text.splitlines()[1:]]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("list STAGE", ["max_stage", "min_stage"]),
        ("list is_* --sort name -r", ["is_local", "is_hint", "is_free"]),
        ("list '^m.*e$'", ["max_stage", "min_stage"]),
        ("list --size <100", ["progress", "index_to_evict"]),
        ("list --size [8, 100) --type int", ["index_to_evict"]),
        ("list --size >132 -n m?s*  # a comment", ["mask"]),
    ],
)
def test_list_filters_and_sorts_features(run_magic, line, expected):
    assert get_first_column(run_magic(line)) == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("print use_def_density[0, 13:15] -n 12", "[  0, NaN]"),
        ("print mask [..., ::-16] -n-1", "[[1, 0, 0]]"),
        ("print mask[0][0][-1]", "int64 [] · 1"),
        ("print -n -1 reward", "[788]"),
        ("print mask -n 0 -r -inf,0", "17 of 33 (51.52%)"),
        ("print score -c _ZN4demo4blurIhEEvPKT_PS1_ii -s", "zero 45 · positive 1 · total 46"),
        ("print mask[0, :2] -n 0 --dequantize 0.5,-2", "[1→1.5, 1→1.5]"),
        ("PRINT index_to_evict[:2] --dequantize [2],0 --axis 1", "→"),
    ],
)
def test_print_formats_selected_values(run_magic, line, expected):
    assert expected in run_magic(line)


@pytest.mark.parametrize("name", ["dense/kernel:0", "a b", "x[0]", "a>b"])
def test_print_accepts_names_with_special_characters(run_magic, name):
    Path("odd.log").write_bytes(encode_log({name: [[7, 8]]}))
    assert run_magic(f'print odd.log "{name}"[0, 1]').endswith("\n8")
    assert run_magic(f'print "{name}[0, 1]" --log odd.log').endswith("\n8")
    assert "evict.log" in run_magic("info")


def test_commands_accept_variables(run_magic, shell):
    shell.user_ns |= {"other": tl.load(get_log_path("inline")), "weights": np.eye(2, dtype=int)}
    tl.load("evict.log")
    assert "65 observations" in run_magic("info other") and "352 observations" in run_magic("info")
    assert run_magic("print weights[1]").endswith("[0, 1]")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("prnt mask", "Did you mean 'print'?"),
        ("print maks", "Did you mean 'mask'?"),
        ("print mask[0, 2:x]", "[0, 2:‹x›]"),
        ("print mask[0", "never closed"),
        ("print mask[__import__('os')]", "is not an integer index"),
        ("print mask[0, 1]", "Its shape is (352, 1, 33)"),
        ("print mask -n 352", "has 352 observations"),
        ("print mask -r [2, 1]", "upper bound first"),
        ("print mask --sumary", "Did you mean '--summary'?"),
        ("wher progress > 1", "Did you mean 'where'?"),
        ("where progress > 0,8", "‹progress > 0,8› has a comma"),
        ("info -c blur", "demo::blur"),
        ("width wide", "auto, off"),
        ("compare lgo", "Did you mean the variable 'log'?"),
        ("info lgo", "Did you mean 'log'?"),
        ("list lgo", "No feature matches the pattern 'lgo'. Did you mean 'log'?"),
        ("plot hist progress --by actoin", "Did you mean 'action'"),
        ("compare $pth", "name 'pth' is not defined"),
    ],
)
@pytest.mark.slow
def test_invalid_command_raises_short_error(run_magic, line, expected):
    with pytest.raises(tl.TensorLogError) as error:
        run_magic(line)
    assert expected in "".join(lines := error.value._render_traceback_()) and len(lines) <= 2


def test_print_writes_npy_and_redirects_text(run_magic):
    run_magic("print mask[0, :2] -n 0 -w 'a b' > out.txt")
    run_magic("print progress -n 0 --format armnn >> out.txt")
    assert np.load("a b").tolist() == [1, 1]
    assert Path("out.txt").read_text().splitlines()[1::2] == ["[1, 1]", "progress: 0.552632 "]


@pytest.mark.parametrize("line", ["print mask -w {}", "dump > {}", "info >> {}"])
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_output_cannot_overwrite_input_log(run_magic, line, link):
    link("evict.log", "alias")
    with pytest.raises(tl.TensorLogError, match="is the log being read"):
        run_magic(line.format("alias"))
    assert Path("evict.log").read_bytes() == get_log_path("evict-scored").read_bytes()


@pytest.mark.parametrize("append", [False, True])
def test_failed_write_preserves_existing_file(tmp_path, append):
    (path := tmp_path / "out").write_text("old")
    with pytest.raises(KeyboardInterrupt), open_atomic_output(path, append=append) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_long_dump_is_truncated_with_notice(run_magic, capsys, monkeypatch):
    monkeypatch.setattr("tensorlog_nb.cli.magics.MAX_PRINTED_CHARACTERS", 1000)
    run_magic("dump")
    assert capsys.readouterr().out.endswith("add > FILE.\n")


@pytest.mark.parametrize(
    ("prefix", "suffix"),
    [
        ("pr", "int"),
        ("print liver", "ange_size"),
        ("print mask --deq", "uantize"),
        ("list --sort sh", "ape"),
        ("width a", "uto"),
        ("info -c _ZN4demo4blurIh", "EEvPKT_PS1_ii"),
        (
            'info -c "void demo::blur<uns',
            'igned char>(unsigned char const*, unsigned char*, int, int)"',
        ),
    ],
)
def test_completion_returns_single_match(run_magic, shell, prefix, suffix):
    assert get_completions(shell, f"%tensorlog {prefix}") == [f"%tensorlog {prefix}{suffix}"]


def test_width_sets_text_and_numpy_columns(run_magic, shell):
    def get_max_line_length():
        return max(map(len, run_magic("print liverange_size[:9, 0, 0:20] -a").splitlines()))

    original_options = np.get_printoptions()
    run_magic("width 150")
    assert 135 < get_max_line_length() <= 150 and np.get_printoptions() == original_options
    run_magic("width auto")
    assert 85 < get_max_line_length() <= np.get_printoptions()["linewidth"] == 100
    shell.run_line_magic("reload_ext", "tensorlog_nb")
    shell.run_cell("pass")
    assert np.get_printoptions() == original_options


def test_arrays_toggles_html_formatter(run_magic, shell):
    def has_html():
        return "text/html" in shell.display_formatter.format(np.eye(3))[0]

    states = []
    for line in "arrays on", "arrays on", "arrays off", "arrays on":
        run_magic(line)
        states.append(has_html())
    shell.run_line_magic("reload_ext", "tensorlog_nb")
    assert [*states, has_html()] == [True, True, False, True, False]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("where score > 600", "In the whole log: 223, 303, 351"),
        ('where "score > 0" --sort score --top 2', "In the whole log: 223, 351"),
        ("where 'blur' in context and -score < -547", "In the whole log: 94"),
        ("where score < np.inf and score > 1e3", "In the whole log: 223"),
        ("where -score<-1e3", "In the whole log: 223"),
        ("contexts --where score > 600", "3 contexts"),
        ("check", "1 serious finding"),
        ("metadata", "lower is better"),
        ("compare evict.log evict.log evict.log", "3 runs against evict.log"),
        ("describe --where id<1", "mask 198"),
        ("contexts", "129 1026 13%"),
        ("rank", "liverange_size -0.90"),
        ("agreement --default index_to_evict", "100.0% agreement"),
        ("compare evict.log", "No divergence"),
        (
            "save evict.log out.npz --where score>0 -c _ZN4demo4blurIhEEvPKT_PS1_ii",
            "Saved 1 observation",
        ),
    ],
)
@pytest.mark.slow
def test_analysis_commands_print_text_and_json(run_magic, line, expected, capsys):
    assert expected in " ".join(run_magic(line).split())
    run_magic(f"{line} --json")
    assert json.loads(capsys.readouterr().out) and not Path("600").exists()


@pytest.mark.parametrize(
    "line",
    [
        "where progress >> 0.5",
        "where progress >> id",
        "where progress > layer.weight",
        'where "progress" > 0.5',
        'where "progress" > limit',
        "describe --where progress >> 0.5",
        'where "progress" >= 0.5',
        'where "progress > 0" > 0.5',
        "plot hist progress --by progress > limit",
        "where --sort progress > limit",
    ],
)
@pytest.mark.slow
def test_comparison_operator_is_not_parsed_as_redirect(run_magic, line):
    with pytest.raises(tl.TensorLogError):
        run_magic(line)
    assert [path.name for path in Path().glob("[!.]*")] == ["evict.log"]


def test_result_is_saved_as_html_report(run_magic):
    run_magic("check > check.html")
    run_magic("describe --report describe.html")
    assert "<title>Findings: evict.log" in Path("check.html").read_text(encoding="utf-8")
    assert "liverange_size" in Path("describe.html").read_text(encoding="utf-8")


def test_measured_width_persists_when_cell_is_rerun(run_magic):
    run_magic("width auto")
    screen.measured_columns = 133
    run_magic("width auto")
    assert screen.columns == np.get_printoptions()["linewidth"] == 133


def test_query_is_redirected_and_compare_preserves_last_log(run_magic, capsys):
    run_magic('where "score > 600" > out')
    run_magic("where score > 600 >> ./out")
    assert Path("out").read_text().count("223, 303, 351") == 2
    assert re.fullmatch(
        r"Wrote (\d+) lines to out.\nAdded \1 lines to ./out.\n", capsys.readouterr().out
    )
    tl.compare(get_log_path("inline"), get_log_path("inline"))
    assert "evict.log" in run_magic("info")
