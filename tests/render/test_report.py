"""Results saved as HTML reports."""

import json
import re
from html import unescape
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest

import tensorlog_nb as tl
from tensorlog_nb.core.view import get_view

from ..logs import encode_log, load_without_warnings, make_log


@pytest.fixture
def save_report(tmp_path):
    def save(result):
        result.save(tmp_path / "report.html")
        return (tmp_path / "report.html").read_text(encoding="utf-8")

    return save


def extract_text(report):
    return " ".join(unescape(re.sub("<[^>]*>", " ", report)).split())


def make_decided_log(policy, flipped=(), **module):
    log = load_without_warnings("inline").with_remarks(tl.sample("inline.opt.yaml"))
    actions = np.ravel(log["inlining_default"]) ^ np.isin(np.arange(len(log)), flipped)
    log = log.with_column("inlining_decision", actions).with_source_root(tl.sample().parent)
    modules = [tl.Module(policy=policy, compiler="clang 22.1", **module)]
    return get_view(log).with_metadata(modules=modules).to_log()


def test_report_of_any_result_has_no_script_or_external_resource(save_report):
    log = load_without_warnings("all-types")
    results = [log, log[0], log["floats"], log.check(), log.describe(), log.contexts, log.files]
    results += [log.metadata, log.features, tl.compare(log, log[1:]), tl.compare(log, log, log)]
    for result in results:
        report = save_report(result)
        assert report.startswith("<!doctype html>") and "Cannot be shown" not in report
        assert not re.search(r'<script|<link| on\w+="|src="(?!data:)', report)
        assert "Next:" not in report


def test_report_contains_complete_lists_collapsed(save_report):
    names = [(f"function_{number}", 1) for number in range(200)]
    a, b = (
        make_log({"x": range(200)}, scores=np.arange(1, 201) * n, contexts=names) for n in (1, 2)
    )
    comparison = tl.compare(a, b)
    report = save_report(comparison)
    assert (
        len(set(re.findall(r"function_\d+", report))) == 200 and "These are the first" not in report
    )
    assert report.index("function_199") < report.index("<details") < report.index("function_0<")
    assert "These are the first 8 of 200" in repr(comparison)


def test_report_lists_disagreements_with_source_lines_and_policy(save_report):
    default, log = make_decided_log("default"), make_decided_log("my_model", [3, 30, 60])
    source = tl.sample("kernels.cpp").read_text(encoding="utf-8").splitlines()
    for result in log.agreement(), log.agreement().disagreements, tl.compare(default, log):
        text = extract_text(save_report(result))
        assert "my_model clang 22.1" in text
        for observation in log[[3, 30, 60]]:
            assert f"kernels.cpp:{observation.location.line}" in text
            assert source[observation.location.line - 1].replace(" ", "") in text.replace(" ", "")


def test_report_redacts_home_directory_and_macro_values(save_report, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    command = "clang", "-DTOKEN=secret", "/home/someone/a.c"
    report = save_report(make_decided_log("/home/someone/model.tflite", command=command).describe())
    assert "secret" not in report and "someone" not in report
    assert "~/model.tflite" in report and "-DTOKEN=… ~/a.c" in report


def test_save_rejects_other_suffix_and_path_of_source_log(tmp_path):
    (path := tmp_path / "log.html").write_bytes(tl.sample().read_bytes())
    findings = tl.load(path).check()
    with pytest.raises(tl.UsageError, match="to_pandas"):
        findings.save(tmp_path / "findings.csv")
    with pytest.raises(tl.WriteError):
        findings.save(path)


@pytest.mark.parametrize("name", ["encoder/root/conv", "/root/conv"])
def test_report_keeps_feature_name_that_resembles_home(name, save_report, monkeypatch):
    monkeypatch.setenv("HOME", "/root")
    report = save_report(make_log({name: [1.0, 2.0]}))
    assert name in report and "~" not in extract_text(report)


@pytest.fixture
def home(monkeypatch):
    """A home directory of realistic length, with a character that HTML escapes."""
    with TemporaryDirectory(suffix="o'brien") as directory:
        monkeypatch.setenv("HOME", directory)
        yield Path(directory)


def test_no_report_of_a_project_contains_home_or_macro_value(save_report, home):
    # At this length, truncating a path from the left would split the home directory's name.
    (project := home / ("p" * 41)).mkdir()
    sources = {
        project / "valid.c": "static int f(int x) { return x * 3; } int g(int y) { return f(y); }",
        project / "invalid.c": "#include HOST\n",
    }
    entries = []
    for path, text in sources.items():
        path.write_text(text)
        argv = ["clang-22", "-Oz", "-g", f"-I{project}", '-DHOST="10.20.30.41"', "-c", str(path)]
        entries.append({"directory": str(project), "file": str(path), "arguments": argv})
    (project / "compile_commands.json").write_text(json.dumps(entries))
    for name in "ab":
        data = encode_log({"x": [1.0, np.nan]}, contexts=[(str(project / "valid.c"), 2)])
        (project / f"{name}.log").write_bytes(data[:-3])

    with pytest.warns(tl.TensorLogWarning, match="invalid.c"):
        log = tl.capture(project / "compile_commands.json", out=project / "logs", score="size")
    truncated_log = load_without_warnings(project / "a.log")
    results = [log, log[0], log.files, log.metadata, log.check(), log.source(), log.blame()]
    results += [log.source("valid.c"), tl.compare(log, log), tl.compare(log, log, log)]
    results += [truncated_log, truncated_log["x"], tl.diff(truncated_log, truncated_log)]
    assert "invalid.c" in save_report(log)
    for result in results:
        assert not re.search(r"brien|20\.30\.41", save_report(result))


@pytest.mark.parametrize("name", ["index.html", "index.html.gz"])
def test_report_replaces_only_another_report(name, tmp_path):
    findings, path = tl.load(tl.sample()).check(), tmp_path / name
    findings.save(path)
    findings.save(path)
    path.write_text("<!doctype html><p>My page")
    with pytest.raises(tl.WriteError, match="not a saved report"):
        findings.save(path)
    assert path.read_text() == "<!doctype html><p>My page"
