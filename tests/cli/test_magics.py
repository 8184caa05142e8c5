"""The `%load_tensorlog` magic, completion and the lifecycle of the extension."""

import shutil

import pytest

import tensorlog_nb as tl

from ..logs import get_log_path
from ..tools import get_completions


@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("a b.log", "a b.log"),
        ("a  b.log", "a  b.log"),
        ("a b.log", '"a b.log"'),
        ("a b.log", "'a b.log'  # a comment"),
        ("a b.log", r"a\ b.log"),
        ("a b.log", "~/a b.log"),
        ("a b.log", '"$HOME/a b.log"'),
        ("a b.log", "--strict $name"),
        ("it's.log", "{name}"),
        ("it's.log", "it's.log"),
        ("#1.log", "#1.log --strict"),
        ("a b.log", "“a b.log”"),
        ("a b.log", '"a b.log";'),
        ("a.log;", "a.log;"),
        ("caf\u00e9.log", "cafe\u0301.log"),
        ("cafe\u0301.log", "'caf\u00e9.log'"),
    ],
)
@pytest.mark.slow
def test_load_accepts_quoted_and_expanded_paths(shell, tmp_path, monkeypatch, name, argument):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copy(get_log_path("inline"), name)
    shell.user_ns["name"] = name
    shell.run_cell(f"loaded = %load_tensorlog {argument}").raise_error()
    assert len(shell.user_ns["loaded"]) == 65
    assert "log" not in shell.user_ns


@pytest.mark.parametrize("prefix", ["%load_tensorlog my d", 'log = %load_tensorlog "my d'])
def test_load_completes_paths_with_spaces(shell, tmp_path, prefix):
    (tmp_path / "my dir").mkdir()
    (tmp_path / "my dir/run-1.log").touch()
    assert get_completions(shell, prefix) == [prefix + "ir/"]
    closing_quote = '"' if '"' in prefix else ""
    assert get_completions(shell, prefix + "ir/ru") == [prefix + "ir/run-1.log" + closing_quote]


@pytest.mark.parametrize("command", ["compare", "info", "check --log", "compare a.log"])
def test_completed_path_with_spaces_is_valid_argument(shell, tmp_path, command):
    (tmp_path / "my logs").mkdir()
    for name in "a.log", "my logs/b.log":
        shutil.copy(get_log_path("inline"), name)
    tl.load("a.log")
    [directory_line] = get_completions(shell, f"%tensorlog {command} my")
    [file_line] = get_completions(shell, directory_line)
    assert file_line == f'%tensorlog {command} "my logs/b.log"'
    for line in directory_line, file_line, '%load_tensorlog "my logs/':
        shell.run_cell(line).raise_error()


def test_command_accepts_final_semicolon(shell):
    expected = len(tl.load(tl.sample()).where("progress > 0.8"))
    assert len(shell.run_line_magic("tensorlog", "where progress > 0.8;")) == expected


def test_completion_suppresses_jedi(shell):
    shell.user_ns["prior"], shell.Completer.use_jedi = 1, True
    try:
        assert get_completions(shell, "%tensorlog pri") == ["%tensorlog print"]
    finally:
        shell.Completer.use_jedi = False


def test_completion_lists_feature_names(shell):
    shell.user_ns["log"] = tl.load(tl.sample())
    assert get_completions(shell, "%tensorlog print liver") == ["%tensorlog print liverange_size"]
    assert get_completions(shell, 'log["liver') == ['log["liverange_size']


def test_magic_error_is_one_line_and_fails_cell(shell, capsys):
    result = shell.run_cell(f"%load_tensorlog --strict {get_log_path('cut-in-tensor')}")
    assert isinstance(result.error_in_exec, tl.TruncatedLogError)
    assert len(capsys.readouterr().out.strip().splitlines()) == 1


def test_api_error_reports_cell_line(shell, capsys):
    shell.run_cell("import tensorlog_nb as tl\ntl.load(tl.sample())['maks']")
    assert "line 2: tl.load" in capsys.readouterr().out


def test_unload_restores_shell_state(shell):
    def get_shell_state():
        manager = shell.magics_manager
        parts = manager.magics["line"], manager.registry, shell.Completer.magic_arg_matchers
        return [list(part) for part in (*parts, shell.configurables, shell.user_ns)]

    shell.run_line_magic("unload_ext", "tensorlog_nb")
    original_state = get_shell_state()
    shell.run_line_magic("load_ext", "tensorlog_nb")
    tl.load_ipython_extension(shell)
    shell.run_line_magic("reload_ext", "tensorlog_nb")
    assert len(shell.Completer.magic_arg_matchers) == len(original_state[2]) + 1
    shell.run_line_magic("unload_ext", "tensorlog_nb")
    assert get_shell_state() == original_state


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("--stirct a.log", "Did you mean '--strict'?"),
        ("a.log --turst", "Did you mean '--trust'?"),
        ("a.log --keys", "--keys requires a FILE"),
        ("$pth", "name 'pth' is not defined"),
        ("{tl.sampel()}", "AttributeError"),
        ('{tl.sample("evcit")}', "Did you mean 'evict'?"),
        ("$HOME/absent.log", "/absent.log"),
    ],
)
def test_load_reports_cause_of_typo(shell, argument, expected):
    shell.user_ns["tl"] = tl
    with pytest.raises(tl.TensorLogError) as error:
        shell.run_line_magic("load_tensorlog", argument)
    assert expected in str(error.value)
    assert isinstance(error.value, tl.LogNotFoundError) == ("absent" in argument)


@pytest.mark.parametrize("name", ["$pth.log", "{a}.log", "--stirct a.log"])
def test_load_prefers_existing_file_to_typo(shell, name):
    shutil.copy(get_log_path("inline"), name)
    assert len(shell.run_line_magic("load_tensorlog", name)) == 65


def test_load_expands_local_variable_and_prints_help(shell):
    shell.user_ns["tl"] = tl
    shell.run_cell("def load(path):\n    log = %load_tensorlog $path\n    return log")
    assert len(shell.run_cell("load(tl.sample('inline'))").result) == 65
    assert "Usage: log = %load_tensorlog" in str(shell.run_line_magic("load_tensorlog", "--help"))
