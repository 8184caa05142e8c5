"""The widgets' state, driven from Python."""

import gc
import os
import re
import subprocess
import sys
import weakref
from urllib.parse import unquote

import numpy as np
import pytest
from ipywidgets.widgets.widget import _instances

import tensorlog_nb as tl
from tensorlog_nb.compiler.replay.stepping import find_pending_call
from tensorlog_nb.core.index import LogIndex
from tensorlog_nb.render.elements import Hints
from tensorlog_nb.render.results.observation import ObservationRenderer
from tensorlog_nb.widgets.decision_panel import DecisionPanel
from tensorlog_nb.widgets.strip import get_column_svg, render_strip

from ..logs import (
    DUMPS,
    EDGE_CASES,
    SAMPLES,
    encode_log,
    load_without_warnings,
    make_log,
    repeat_log_bytes,
)
from ..tools import require_program
from .drivers import get_control, get_message, get_text, send_command

EVICT = load_without_warnings("evict-scored")


def test_index_and_selection_are_settable_and_observable():
    browser, observed_indices = EVICT.browse(-1), []
    browser.observe(lambda change: observed_indices.append(change.new), "index")
    browser.index = 50
    browser.selection = "score > 600"
    assert (observed_indices, len(browser.selection)) == ([50, 223], 3) and "reward 1026" in repr(
        browser
    )
    assert "1 of 3 selected" in get_text(browser)
    send_command(browser, "step", 1)
    assert browser.observation == EVICT[303]
    browser.index = 5
    assert browser.selection is EVICT
    for name, value in (
        ("index", 352),
        ("selection", load_without_warnings("inline")),
        ("selection", "x"),
    ):
        with pytest.raises(tl.TensorLogError):
            setattr(browser, name, value)
    browser.selection = []
    assert "No observation is selected" in repr(browser) and browser.index == 5


def test_logs_of_different_lengths_are_linked():
    long_browser, short_browser = EVICT.browse(), load_without_warnings("inline").browse()
    unlink = long_browser.link(short_browser)
    long_browser.index = 300
    assert (long_browser.index, short_browser.index) == (300, 64)
    short_browser.index = 3
    unlink()
    short_browser.index = 4
    assert long_browser.index == 3


@pytest.mark.parametrize("name", SAMPLES + EDGE_CASES)
@pytest.mark.slow
def test_every_tab_opens_without_leaking_widgets(name):
    original_widgets, log = set(_instances), load_without_warnings(name)[::-1]
    browser = log.browse()
    for tab in get_control(browser, "tabs").options if len(log) else []:
        get_control(browser, "tabs").value = tab
        for role in "next", "nan", "previous":
            get_control(browser, role).click()
        assert f"Observation {browser.index} of" in repr(browser)
    browser.close()
    log_reference = weakref.ref(log)
    del browser, log
    gc.collect()
    assert set(_instances) == original_widgets and log_reference() is None


def test_context_list_is_limited_for_large_log():
    log = make_log({"x": range(100_000)}, contexts=[(f"_Z6f{n:05}v", 1) for n in range(100_000)])
    browser = log.browse(50_000)
    assert len(get_control(browser, "contexts").options) < 300
    get_control(browser, "search").value = "F99998()"
    get_control(browser, "contexts").index = 1
    assert browser.index == 99_998


def test_changed_file_shows_error_notice(tmp_path):
    (path := tmp_path / "a.log").write_bytes(repeat_log_bytes("inline", 9 << 20))
    browser = tl.load(path).browse()
    get_control(browser, "tabs").value = "Slice"
    path.write_bytes(b"")
    browser.index = 20_000
    assert "the file changed; load it again" in " ".join(repr(browser).split())


def test_slicer_and_histogram_work_standalone(shell):
    shell.user_ns["legal"] = EVICT["mask"]
    slicer = tl.slicer(shell.user_ns["legal"])
    get_control(slicer, "axis").value = 7
    get_control(slicer, "quantization").value = "0.5, 1"
    assert slicer.value.tolist() == ((EVICT["mask"][7] - 1) / 2).tolist()
    assert "legal.dequantize(0.5, 1)[7, :, :]" in repr(slicer)
    histogram = tl.histogram([0, 1, 2, 3, 3])
    get_control(histogram, "range").value = 1, 3
    assert histogram.selection.tolist() == [False, True, True, False, False]


def get_displayed_expression(widget):
    return next(part.commands[0] for part in widget.viewport.frame if isinstance(part, Hints))


def test_displayed_expression_evaluates_to_displayed_slice(shell):
    shell.run_cell("import numpy as np, tensorlog_nb as tl\nrun = tl.load(tl.sample())")
    shell.run_cell("b = run.where('any(isnan(use_def_density))').browse()")
    browser = shell.user_ns["b"]
    get_control(browser, "tabs").value = "Slice"
    get_control(browser, "slice").value = "0, 13:16"
    for cell, start in [
        ("", "run[12]"),
        ("part = b.log", "part[0]"),
        ("part = run = tl.load(tl.sample('inline'))", "b.log[0]"),
    ]:
        shell.run_cell(cell)
        assert get_displayed_expression(browser) == f'{start}["use_def_density"][0, 13:16]'
        evaluated_slice = shell.run_cell(get_displayed_expression(browser)).result
        np.testing.assert_array_equal(evaluated_slice, EVICT[12]["use_def_density"][0, 13:16])
    shell.run_cell("del b")
    assert "Assign this widget to a variable" in get_text(browser)
    slicer = shell.run_cell("tl.slicer([[1, 2], [3, 4]])", store_history=True).result
    get_control(slicer, "slice").value = "1"
    assert shell.run_cell(get_displayed_expression(slicer)).result.tolist() == [3, 4]


def test_array_name_is_used_only_while_values_match(shell):
    shell.run_cell("import numpy as np, tensorlog_nb as tl\nx = np.ones(3)\ns = tl.slicer(x)")
    assert get_displayed_expression(shell.user_ns["s"]) == "x"
    shell.run_cell("x[0] = 2")
    assert get_displayed_expression(shell.user_ns["s"]) == "s.tensor"


def test_slice_controls_adapt_to_observation_shape():
    log = tl.load(tl.sample("bridge"))
    lengths = [len(observation["edges"]) for observation in log]
    browser = log.browse(int(np.argmax(lengths)))
    get_control(browser, "tabs").value = "Slice"
    get_control(browser, "tensor").value = "edges"
    get_control(browser, "axis").value = max(lengths) - 1
    browser.index = lengths.index(short_length := sorted(set(lengths))[2])
    assert get_control(browser, "axis").max == short_length - 1
    assert f"Observation {browser.index} of" in get_text(browser)
    assert "The options do not fit" in get_text(browser)


def test_next_nan_in_dump_goes_to_originating_line():
    log = tl.load(DUMPS["full_health"])
    browser, first = log.browse(), log.check().serious[0]
    send_command(browser, "next_non_finite")
    assert not get_message(browser) and browser.observation in list(first.observations)
    assert browser.observation.location.line == 34


def test_selecting_empty_file_resets_dropdown(tmp_path):
    (tmp_path / "a.log").write_bytes(encode_log({"x": [1, 2]}))
    (tmp_path / "b.log").write_bytes(encode_log({"x": [1]}, contexts=[("f", 0)]))
    browser = tl.load(tmp_path).browse()
    get_control(browser, "files").value = 1
    assert get_control(browser, "files").value == 0
    assert "b.log has no observations" in get_message(browser)


def test_selecting_context_keeps_query():
    browser = EVICT.browse()
    get_control(browser, "query").value = "progress < 0.5"
    get_control(browser, "contexts").value = 7
    assert get_control(browser, "query").value == "progress < 0.5"
    assert browser.observation == EVICT.contexts[7].where("progress < 0.5")[0]


def test_log_refresh_does_not_change_browser(tmp_path):
    (path := tmp_path / "a.log").write_bytes(encode_log({"x": [1, 2]}))
    browser = (log := tl.load(path)).browse()
    path.write_bytes(encode_log({"x": [1, 2, 3]}))
    assert len(log.refresh()) == 3
    send_command(browser, "last")
    assert "Observation 1 of 2" in get_text(browser) and len(browser.selection) == 2


def test_following_applies_filters_to_new_observations(tmp_path):
    with tl.Writer(tmp_path / "a.log") as writer:

        def write_values(*values):
            for value in values:
                writer.observe({"x": value})

        write_values(1, 5, 9)
        browser = tl.load(tmp_path / "a.log").browse(follow=True)
        browser.selection = "x > 2"
        get_control(browser, "tabs").value = "Distribution"
        send_command(browser, "range", 0, 0.6)
        send_command(browser, "line", browser.observation.location.line)
        write_values(9, 4, 1, 3, 8)
        browser._poll_file()
    assert browser.selection["x"].ravel().tolist() == [5, 4, 3] and browser.index == 6
    for kind in "line", "range":
        get_control(browser, f"by-{kind}").click()
    assert len(browser.selection) == 6


def test_restart_with_same_length_shows_notice(tmp_path):
    (path := tmp_path / "a.log").write_bytes(encode_log({"x": [1, 2]}))
    browser = tl.load(path).browse(follow=True)
    get_control(browser, "tabs").value = "Slice"
    path.write_bytes(encode_log({"y": [7, 8]}))
    browser._poll_file()
    get_control(browser, "next").click()
    assert "The job was restarted" in get_text(browser) and "y · int64 [1] · 8" in get_text(browser)


@pytest.mark.parametrize("slice_text", ["", "2, ::-1, 5::3", "..., 1:"])
def test_zoom_selects_dragged_region(slice_text):
    values = np.arange(5 * 100 * 300).reshape(5, 100, 300)
    slicer = tl.slicer(values)
    get_control(slicer, "slice").value = slice_text
    original_value = np.array(slicer.value)
    send_command(slicer, "zoom", 0, [0.999, 0.999], [0.5, 0.5])
    panel = original_value[0] if original_value.ndim == 3 else original_value
    zoomed_value = np.squeeze(slicer.value)
    assert np.allclose(zoomed_value.shape, np.divide(panel.shape, 2), atol=5)
    assert (zoomed_value == panel[-zoomed_value.shape[0] :, -zoomed_value.shape[1] :]).all()
    send_command(slicer, "zoom_out")
    assert (
        np.array_equal(slicer.value, original_value)
        and get_control(slicer, "slice").value == slice_text
    )


def test_drag_in_observation_tab_opens_slice_tab():
    browser = make_log({"a": np.ones((2, 80, 80)), "b": np.ones((2, 90, 90))}).browse()
    send_command(browser, "zoom", 1, [0, 0], [0.05, 0.1])
    assert (get_control(browser, "tabs").value, get_control(browser, "tensor").value) == (
        "Slice",
        "b",
    )
    assert get_control(browser, "slice").value == "[0:5, 0:10]"


def test_only_displayed_checkpoint_page_is_read(tmp_path, monkeypatch):
    for step in range(2):
        weights = {f"w{n}": np.full((512, 512), step, np.float32) for n in range(40)}
        np.savez(tmp_path / f"step{step}.npz", **weights)
    log, names = tl.load(tmp_path), set()
    read = LogIndex.read
    monkeypatch.setattr(
        LogIndex, "read", lambda self, rows, specs: names.update(specs) or read(self, rows, specs)
    )
    browser = log.browse(1)
    get_control(browser, "pages").value = 4
    assert "w39" in get_text(browser) and "8 of 40 tensors" in get_text(browser)
    assert names & set(weights) == {f"w{n}" for n in (*range(8), *range(32, 40))}


def test_next_nan_selects_checkpoint_page(tmp_path):
    weights = {f"w{n}": np.zeros((512, 512), np.float32) for n in range(20)}
    np.savez(tmp_path / "step0.npz", **weights)
    weights["w17"][3, 4] = np.nan
    np.savez(tmp_path / "step1.npz", **weights)
    browser = tl.load(tmp_path).browse()
    get_control(browser, "nan").click()
    assert (browser.index, get_control(browser, "pages").value) == (1, 2)
    assert "1 NaN first at [3, 4]" in get_text(browser)


def test_browser_works_with_ascii_locale():
    code = (
        "import tensorlog_nb as tl, tensorlog_nb.widgets.width_probe; tl.load(tl.sample()).browse()"
    )
    ascii_locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    subprocess.run([sys.executable, "-c", code], env=os.environ | ascii_locale, check=True)


@pytest.fixture
def compile_command(tmp_path):
    return [
        require_program("clang-22"),
        "-Oz",
        "-c",
        tl.sample("kernels.cpp"),
        "-o",
        tmp_path / "a.o",
    ]


def test_panel_ignores_click_for_earlier_decision(compile_command):
    with tl.step_through(compile_command) as run:
        panel = DecisionPanel(run, find_pending_call)
        stale_button = get_control(panel, "choice")
        run.decide(True)
        stale_button.click()
        assert run.count == 1 and "Decision 1" in get_text(panel)
        second = tl.capture(compile_command, policy="always")[1]
        assert f"kernels.cpp:{second.location.line}" in get_text(panel)
        assert second.callee[:20] in get_text(panel) and second.caller[:20] in get_text(panel)
        get_control(panel, "choice").click()
        assert run.count == 2
    assert "The compile was stopped. Its .log has only the 2 decisions" in get_text(panel)


def test_what_if_recompiles_displayed_observation(compile_command):
    log = tl.capture(compile_command, score="size")
    browser = log.browse(3)
    get_control(browser, "what-if").click()
    assert " ".join(repr(log.what_if(3)).split()) in get_text(browser)
    browser.index = 4
    assert "cost_estimate" in get_text(browser)
    assert "tl-hidden" in get_control(EVICT.browse(), "what-if")._dom_classes


@pytest.mark.slow
def test_scored_capture_is_followed_to_completion(compile_command, tmp_path):
    output_path, browsers = tmp_path / "a.log", []

    def policy(observation):
        if observation.id == 20:
            browsers.append(tl.load(output_path).browse(-1, follow=True))
        if observation.id == 40:
            browsers[0]._poll_file()
            assert not browsers[0].log.problems
        return observation["inlining_default"]

    log = tl.capture(compile_command, policy=policy, score="size", out=output_path)
    (browser,) = browsers
    browser._poll_file()
    assert browser.observation.score == log[-1].score > 0
    assert get_text(browser).startswith(f"Observation {len(log) - 1} of {len(log)}")


@pytest.mark.slow
def test_watch_log_opens_on_layers_tab(tmp_path):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    with tl.watch(model, tmp_path / "a.log") as watcher:
        browser = watcher.log.browse(follow=True)
        for _ in range(3):
            model(torch.ones(2, 4)).sum().backward()
    browser._poll_file()
    assert "Observation 2 of 3" in get_text(browser) and "Gradients of outputs" in get_text(browser)


def test_linked_browsers_keep_their_filters():
    first, second = EVICT.browse(), EVICT.browse()
    first.selection, second.selection = "progress < 0.5", "score > 600"
    first.link(second)
    send_command(first, "step", 1)
    assert (second.index, len(second.selection)) == (223, 3)
    assert f"The linked browser is at {first.index}," in get_text(second)
    second.index = 351
    assert len(first.selection) == len(EVICT.where("progress < 0.5"))


def test_setting_excluded_index_reports_removed_filter():
    browser = EVICT.browse()
    browser.selection = "score > 600"
    browser.index = 5
    assert "The filters were removed" in get_text(browser) and "score > 600" in get_text(browser)


@pytest.mark.parametrize(("selection", "cause"), [("x > 1", "'x'"), ([1], "the previous run")])
def test_filter_that_fails_on_new_run_is_kept_with_notice(tmp_path, selection, cause):
    (path := tmp_path / "a.log").write_bytes(encode_log({"x": [1, 2]}))
    browser = tl.load(path).browse(follow=True)
    browser.selection = selection
    path.write_bytes(encode_log({"y": [7, 8, 9]}))
    browser._poll_file()
    assert "is not applied" in get_text(browser) and cause in get_text(browser)
    get_control(browser, "clear").click()
    assert "is not applied" not in get_text(browser) and len(browser.selection) == 3


def test_strip_marks_nan_of_any_column():
    values = np.ones(1000)
    values[777] = np.nan
    browser = make_log({"a": np.arange(1000), "b": values}).browse()
    get_control(browser, "strip-column").value = "b"
    mark = re.search(r"M\d+\.5 0v4", get_column_svg(browser.state.view, "b")[0])[0]
    get_control(browser, "strip-column").value = "a"
    assert mark == "M311.5 0v4" and mark in unquote(render_strip(browser.state))


def test_next_nan_reports_hidden_feature_and_selects_tensor():
    browser = EVICT.browse()
    get_control(browser, "names").value = "mask"
    get_control(browser, "nan").click()
    assert "the feature filter hides it" in get_text(browser)
    get_control(browser, "tabs").value = "Slice"
    get_control(browser, "tensor").value = "mask"
    get_control(browser, "nan").click()
    assert not np.isfinite(browser.observation[get_control(browser, "tensor").value]).all()


def test_scale_box_accepts_axis(shell):
    shell.user_ns["weights"] = weights = tl.tensor(np.int8([[1, 2, 3], [4, 5, 6]]))
    slicer = tl.slicer(weights)
    get_control(slicer, "quantization").value = "[1, 10, 100], 1"
    assert "requires an axis" in get_message(slicer)
    get_control(slicer, "quantization").value = "[1, 10, 100], 1, axis=1"
    get_control(slicer, "slice").value = "1, 1:"
    assert slicer.value.tolist() == [40, 500]
    assert shell.run_cell(get_displayed_expression(slicer)).result.tolist() == [40, 500]
    get_control(slicer, "slice").value = "7"
    assert slicer.value is None and "do not fit" in get_text(slicer)


def test_score_and_every_changed_feature_are_marked(monkeypatch):
    browser = make_log({"a": [1, 2], "b": [[1, 2], [1, 3]], "c": [5, 5]}, scores=[7, 8]).browse(1)
    assert "reward 7 → 8" in get_text(browser) and "a 1 → 2" in get_text(browser)
    assert "Also changed" not in get_text(browser)
    monkeypatch.setattr(ObservationRenderer, "_render_grids", lambda self, names: [])
    assert "Also changed: b Orange" in get_text(browser.log.browse(1))


@pytest.mark.slow
def test_watch_statistics_are_marked_and_nan_finding_is_shown(tmp_path):
    import torch

    model = torch.nn.Linear(1, 1, bias=False)
    with tl.watch(model, tmp_path / "a.log") as watcher:
        browser = watcher.log.browse(follow=True)
        for weight in 2, 3, np.nan:
            model.weight.data.fill_(weight)
            model(torch.ones(2, 1)).sum().backward()
    browser._poll_file()
    assert browser.log.check().serious[0].title in get_text(browser)
    get_control(browser, "tabs").value = "Observation"
    assert "0 → 2 NaN" in get_text(browser)
    browser.index = 1
    assert "2 → 3 2 → 3" in get_text(browser) and "Also changed" not in get_text(browser)
