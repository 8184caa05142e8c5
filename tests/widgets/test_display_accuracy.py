"""In a real JupyterLab, what a widget displays agrees with the kernel's state."""

import re
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect

import tensorlog_nb as tl

from ..lab import TIMEOUT_MS, wait_until
from ..logs import encode_log
from ..tools import require_program
from .drivers import WidgetDriver

pytestmark = pytest.mark.slow

IMPORTS = "%load_ext tensorlog_nb\nimport ipywidgets, numpy as np, tensorlog_nb as tl\n"
BROWSE = IMPORTS + "browser = tl.load(tl.sample()).browse()\nbrowser"
# anywidget creates a blob URL for the script while its 2-second timeout is running.
STALL_SCRIPT_LOADING = """() => {
    const createObjectURL = URL.createObjectURL;
    URL.createObjectURL = blob => {
        for (const end = Date.now() + 2500; Date.now() < end; );
        return createObjectURL(blob);
    };
}"""
RECORD_INDICES = """viewport => {
    window.indices = [];
    new MutationObserver(() => {
        const index = Number(viewport.textContent.match(/Observation (\\d+) of/)[1]);
        if (index !== indices.at(-1)) indices.push(index);
    }).observe(viewport, {childList: true, subtree: true, characterData: true});
}"""


def test_widget_works_after_page_stalls_while_it_opens(lab):
    with lab.open_notebook(lab.write_notebook([BROWSE])) as notebook:
        errors = []
        notebook.page.on("pageerror", lambda error: errors.append(error.message))
        notebook.page.evaluate(STALL_SCRIPT_LOADING)
        notebook.run_all()
        app = WidgetDriver(notebook, 0).wait_until_ready("Observation 0 of")
        assert "[anywidget] Failed to initialize model." in errors
        app.press_key("PageDown", 46)
        app("next").click()
        app.expect_index(47)
        expect(app("fallback")).to_have_text("")


def test_playback_continues_from_jump_and_stops_at_end(lab):
    with lab.run_cells(BROWSE) as notebook:
        app = WidgetDriver(notebook, 0).wait_until_ready("Observation 0 of")
        app.viewport.evaluate(RECORD_INDICES)
        app("play").click()
        notebook.page.wait_for_function("indices.length > 2")
        app.viewport.press("PageDown")
        notebook.page.wait_for_function("indices.filter(index => index >= 46).length > 2")
        notebook.evaluate("browser.index = 346")
        app.expect_index(351)
        expect(app("play")).not_to_have_class(re.compile("mod-active"))
        indices = notebook.page.evaluate("indices")
        assert indices == sorted(indices) and indices[-1] == 351
        assert notebook.evaluate("print(browser.index, browser.state.is_playing)") == "351 False"


def test_index_box_rejects_non_integer(lab):
    with lab.run_cells(BROWSE) as notebook:
        app = WidgetDriver(notebook, 0).wait_until_ready("Observation 0 of")
        app("index input").press("Control+a")
        notebook.page.keyboard.type("12.7\n")
        expect(app("message")).to_contain_text("must be an integer, got '12.7'")
        app.expect_index(0)


def test_query_survives_restart_with_slow_first_observation(lab):
    (path := lab.directory / "restarted.log").write_bytes(encode_log({"loss": [57, 59, 60]}))
    with lab.run_cells(IMPORTS + "tl.load('restarted.log').browse(follow=True)") as notebook:
        app = WidgetDriver(notebook, 0).wait_until_ready("Observation 0 of 3")
        app("query input").fill("loss > 58")
        app.press_key("Enter", 1)
        with tl.Writer(path) as writer:
            app.expect_text("The filter ‹loss > 58› is kept")
            for loss in 1, 2, 99, 3:
                writer.observe({"loss": loss})
        app.expect_text("Observation 2 of 4")
        app.expect_text("1 of 1 selected")
        expect(app("query input")).to_have_value("loss > 58")


def test_next_nan_scrolls_checkpoint_value_into_view(lab):
    weights = {f"w{number}": np.zeros((512, 512), np.float32) for number in range(20)}
    weights["w15"][3, 4] = np.nan
    np.savez(lab.directory / "checkpoint.npz", **weights)
    with lab.run_cells(IMPORTS + "tl.load('checkpoint.npz').browse()") as notebook:
        app = WidgetDriver(notebook, 0).wait_until_ready("Observation 0 of")
        app("nan").click()
        expect(app.viewport.get_by_text("1 NaN").first).to_be_in_viewport(ratio=1)


def test_decision_panel_keeps_keyboard_focus(lab):
    shutil.copy(tl.sample("kernels.cpp"), lab.directory)
    command = [require_program("clang-22"), "-Oz", "-c", "kernels.cpp", "-o", "kernels.o"]
    with lab.run_cells(IMPORTS + f"(run := tl.step_through({command}))") as notebook:
        app = WidgetDriver(notebook, 0).wait_until_ready("Decision 0")
        app("choice").last.focus()
        for decision in 1, 2, 3:
            old_button = app("choice").last.element_handle()
            notebook.page.keyboard.press("Space")
            app.expect_text(f"Decision {decision}")
            notebook.page.wait_for_function("button => !button.isConnected", arg=old_button)
            expect(app("choice").last).to_be_focused()


def test_widgets_in_container_have_snapshots(lab):
    cell = "first, second = tl.load(tl.sample()).browse(3), tl.slicer(np.arange(6))\n"
    with lab.run_cells(
        IMPORTS + cell + "ipywidgets.VBox([first, ipywidgets.HBox([second])])"
    ) as notebook:
        WidgetDriver(notebook, 0).wait_until_ready("Observation 3 of").press_key("n", 12)
        snapshots = notebook.page.locator(".tl-snapshot")
        expect(snapshots.first).to_contain_text("Observation 12 of")
        expect(snapshots.locator("visible=true")).to_have_count(0)
        notebook.restart_kernel()
        expect(snapshots.locator("visible=true")).to_have_count(2)


def test_first_run_all_prints_at_claimed_width(lab):
    cells = [IMPORTS + "%tensorlog width auto", "np.arange(300)"]
    (cache := lab.directory / ".jupyter/tensorlog_nb-columns").unlink(missing_ok=True)

    def get_printed_width():
        return max(map(len, notebook.get_output(1).locator("pre").inner_text().splitlines()))

    with lab.run_cells(*cells, width=600) as notebook:
        label = notebook.get_output(0).get_by_text("Text follows the page")
        columns = int(re.search(r"\d+", label.inner_text())[0])
        # On a slow machine, the first measurement ever can miss the timeout.
        assert columns - 6 < get_printed_width() <= columns or "Rerun" in label.inner_text()
        wait_until(lambda: cache.exists() and cache.read_text() == str(columns))
        notebook.restart_kernel()
        notebook.wait_until_idle()
        notebook.run_all()
        assert columns - 6 < get_printed_width() <= columns < 70


def test_path_completion_ranks_directory_above_identifiers(lab):
    (lab.directory / "my logs").mkdir(exist_ok=True)
    (lab.directory / "my lessons").mkdir(exist_ok=True)
    with lab.open_notebook(
        lab.write_notebook([IMPORTS + "logs = 1", "log = %load_tensorlog my l"])
    ) as notebook:
        notebook.run_cell(0)
        editor = notebook.page.locator(".jp-CodeCell .cm-content").nth(1)
        editor.click()
        notebook.page.keyboard.press("End")
        notebook.page.keyboard.press("Tab")
        items = notebook.page.locator(".jp-Completer-item")
        expect(items).to_contain_text(["my lessons/", "my logs/", "log", "load_tensorlog"])
        notebook.page.keyboard.press("Enter")
        expect(editor).to_have_text("log = %load_tensorlog my lessons/")


TRAIN_UNTIL_INTERRUPTED = """
import time, torch
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with tl.watch(model, "train.log") as watcher:
    display(watcher.log.browse(follow=True))
    for step in range(4):
        if step == 3:
            model[1].weight.data[0, 0] = torch.nan
        model(torch.ones(2, 4)).square().sum().backward()
        optimizer.step()
    time.sleep(600)
"""


def test_live_browser_reports_nan_during_training_and_marks_changes(lab):
    with lab.open_notebook(lab.write_notebook([IMPORTS + TRAIN_UNTIL_INTERRUPTED])) as notebook:
        notebook.start_cell(0)
        app = WidgetDriver(notebook, 0)
        expect(app.viewport).to_contain_text("The first NaN", timeout=TIMEOUT_MS)
        app.click_button("Observation")
        expect(app("stalled")).to_be_visible()
        notebook.execute_command("notebook:interrupt-kernel")
        app.wait_until_ready("marks what differs").press_key("Home", 0)
        expect(app("stalled")).to_be_hidden()
        app("pin").click()
        app.viewport.press("ArrowRight")
        app.expect_text("pinned observation 0")
        expect(app.viewport.locator("tbody tr", has_text="→").first).to_be_visible()
