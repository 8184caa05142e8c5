"""The widgets in a real JupyterLab."""

import ast
import random
import subprocess
import sys

import numpy as np
import pytest
from playwright.sync_api import expect

from ..lab import TIMEOUT_MS, wait_until
from ..logs import encode_log, load_without_warnings, repeat_log_bytes
from .drivers import WidgetDriver

pytestmark = pytest.mark.slow

LOG = load_without_warnings("evict-scored")
IMPORTS = "%load_ext tensorlog_nb\nimport numpy as np, tensorlog_nb as tl\n"
CELLS = [IMPORTS + "log = tl.load(tl.sample())", "browser = %tensorlog browse\nbrowser"]
# Delays each message from the page, as a busy kernel does.
SLOW_KERNEL = """
import time
handled = []
for widget in browser.controls.widgets:
    def handle_after_delay(message, handle=widget._handle_msg):
        time.sleep({})
        handle(message)
        handled.append(None)
    widget.comm.on_msg(handle_after_delay)
"""


@pytest.fixture
def app(lab):
    with lab.run_cells(*CELLS, height=1000) as notebook:
        yield WidgetDriver(notebook, 1).wait_until_ready("Observation 0 of 352")


def test_keys_search_and_strip_navigate(app):
    height = app.root.bounding_box()["height"]
    steps = [("ArrowRight", 1), ("n", 12), ("PageDown", 46), ("ArrowLeft", 45), ("PageUp", 0)]
    for key, index in [*steps, ("End", 351), ("ArrowRight", 351), ("Home", 0), ("Shift+N", 12)]:
        app.press_key(key, index)
    assert "NaN" in app.get_row_texts("use_def_density")
    assert app.notebook.evaluate("print(browser.index)") == "12"
    app("search input").fill("scramble")
    expect(app("contexts select")).to_contain_text("1 matching")
    app("contexts select").select_option(label="7 · demo::scramble(unsigned int*, int) (34)")
    app.expect_index(304)
    strip = app.viewport.locator(".tl-strip")
    strip.click(position={"x": strip.bounding_box()["width"] * 100.5 / 352, "y": 9})
    app.expect_index(100)
    assert app.root.bounding_box()["height"] == height


def test_key_repeat_does_not_accumulate_requests(app):
    app.viewport.evaluate(
        """viewport => { for (let n = 0; n < 300; n++)
            viewport.dispatchEvent(new KeyboardEvent('keydown', {key: 'ArrowRight'})) }"""
    )
    expect(app.viewport).to_contain_text("Observation 300 of")
    app.expect_index(300)


def test_pin_and_name_filter_apply(app):
    app("pin").click()
    app("names input").fill("progress")
    app.notebook.evaluate("browser.index = 200")
    expect(app.viewport).to_contain_text(f"progress 0.5526 → {float(LOG[200]['progress']):.7g}")
    expect(app.viewport).to_contain_text("pinned observation 0")
    expect(app.viewport).not_to_contain_text("liverange_size")


def test_slice_tab_shows_values_and_errors(app):
    app.click_button("Slice")
    app("tensor select").select_option(label="liverange_size")
    app("slice input").fill("[0, 2:5]")
    app("ranges input").fill("1, 1")
    app("next").click()
    expect(app.viewport).to_contain_text('log[1]["liverange_size"][0, 2:5]')
    expect(app.viewport).to_contain_text("1 of 3 (33.33%)")
    values = LOG[1]["liverange_size"][0]
    app.viewport.locator("td").nth(1).hover()
    expect(app("readout")).to_have_text(f"[3] = {values[3]!s}")
    app("slice input").fill("[0, 2:x]")
    expect(app("message")).to_contain_text("x")
    expect(app.viewport).to_contain_text("liverange_size[0, 2:5]")
    app("slice input").fill("[0, 99]")
    app.expect_text("The options do not fit this tensor")
    expect(app.viewport.locator("td")).to_have_count(0)
    app("slice input").fill("0")
    app.click_button("heat map")
    image = app.viewport.get_by_alt_text("heat map")
    image.hover(position={"x": image.bounding_box()["width"] * 32.5 / 33, "y": 5})
    expect(app("readout")).to_have_text(f"[32] = {values[32]!s}")


def test_range_and_query_filters_combine(app):
    app("query input").fill("score > 0")
    app.press_key("Enter", 45)
    app.click_button("Distribution")
    app.drag_pointer(app("chart"), (0.25, 0.5), (0.99, 0.5))
    app.expect_text("1 of 3 selected")
    expect(app("clear")).to_have_text(["score > 0", "reward 562.5 to 1026"])
    app("search input").fill("scramble")
    app.page.keyboard.press("Enter")
    expect(app("message")).to_contain_text("has no selected observations")
    app("by-range").click()
    app("search input").press("Enter")
    app.expect_index(337)
    app.expect_text("5 of 6 selected")
    expect(app("query input")).to_have_value("score > 0")
    app("by-query").click()
    expect(app("query input")).to_have_value("")
    assert app.notebook.evaluate("print(browser.selection is log)") == "True"


def test_commands_stay_ordered_with_slow_kernel(app):
    app.notebook.evaluate("browser.index = 50" + SLOW_KERNEL.format(0.2))
    app.expect_index(50)
    app.page.keyboard.press("PageDown")
    app.press_key("ArrowRight", 96)
    assert app.notebook.evaluate("print(browser.index)") == "96"
    for key in "Home", "PageDown", "PageDown", "PageDown":
        app.page.keyboard.press(key)
    app.press_key("PageDown", 304)


def run_random_action(app, rng):
    keys = ["ArrowRight"] * 4 + ["ArrowLeft"] * 2 + ["PageDown", "PageUp", "Home", "End", "n"]

    def press_keys():
        app.viewport.focus()
        for key in rng.choices(keys, k=rng.randint(1, 4)):
            app.page.keyboard.press(key)

    def enter_text(role, text):
        app(f"{role} input").fill(str(text))
        app.page.keyboard.press("Enter")

    def click_at_random_offset(role):
        box = app(role).bounding_box()
        if box:
            app.page.mouse.click(box["x"] + rng.random() * box["width"], box["y"] + 12)

    actions = [
        *[press_keys] * 5,
        lambda: app(rng.choice(["next", "previous", "nan"])).click(),
        lambda: app.click_button(rng.choice(["Observation", "Slice", "Distribution"])),
        lambda: enter_text("number", rng.randrange(352)),
        lambda: enter_text("query", rng.choice(["", "progress < 0.5", "index_to_evict != 32"])),
        lambda: enter_text("search", rng.choice(["", "blur", "demo"])),
        lambda: click_at_random_offset(rng.choice(["strip", "slider"])),
        lambda: app.notebook.evaluate(f"browser.index = {rng.randrange(352)}"),
    ]
    rng.choice(actions)()


def wait_until_quiescent(app):
    """Wait until several consecutive round trips carry no widget message to the kernel."""

    def is_quiescent():
        return len({app.notebook.evaluate("print(len(handled))") for _ in range(5)}) == 1

    wait_until(is_quiescent)


PRINT_STATE = """
state = browser.state
print([browser.index, len(browser.selection), state.rank, state.tab,
       state.selection.filters["query"].label if state.selection.filters else ""])
"""


def test_page_and_kernel_agree_after_random_actions(app):
    rng = random.Random(19)
    app.notebook.evaluate(SLOW_KERNEL.format(0.05))
    for _ in range(3):
        for _ in range(8):
            run_random_action(app, rng)
        app.viewport.focus()
        wait_until_quiescent(app)
        index, count, rank, tab, query = ast.literal_eval(app.notebook.evaluate(PRINT_STATE))
        app.expect_index(index)
        assert count == len(LOG.where(query) if query else LOG)
        if query:
            app.expect_text(f"{rank + 1} of {count} selected")
        expect(app("query input")).to_have_value(query)
        expect(app("clear")).to_have_text([query] if query else [])
        expect(app("tabs .mod-active")).to_have_text(tab)
        expect(app("slider [role=slider]")).to_have_attribute("aria-valuenow", f"{rank}.0")


def test_slicer_zooms_to_numbers_and_back(lab):
    cell = IMPORTS + "x = np.arange(600 * 900).reshape(600, 900)\nslicer = tl.slicer(x)\nslicer"
    with lab.run_cells(cell) as notebook:
        app = WidgetDriver(notebook, 0).wait_until_ready("Drag across the heat map")
        for _ in range(2):
            original_expression = app.viewport.locator("code").inner_text()
            app.drag_pointer(app.viewport.get_by_alt_text("heat map"), (0.5, 0.5), (0.6, 0.6))
            expect(app.viewport.locator("code")).not_to_have_text(original_expression)
        value = ast.literal_eval(notebook.evaluate("print(slicer.value.tolist())"))
        expression = app.viewport.locator("code").inner_text()
        assert notebook.evaluate(f"print({expression}.tolist())") == str(value)
        row, column = divmod(value[0][0], 900)
        assert 325 <= row <= 335 and 490 <= column <= 500
        assert app.viewport.locator("td").count() == np.size(value)
        app.viewport.locator("td").first.dblclick()
        expect(app.viewport.locator("code")).to_have_text(original_expression)
        app.click_button("Zoom out")
        expect(app.viewport.locator("code")).to_have_text("x")


def test_index_box_is_editable_while_following(lab):
    cell = """
import threading, time
writer = tl.Writer("job.log")
def run_job():
    for step in range(100_000):
        writer.observe({"loss": float(step)})
        time.sleep(0.02)
writer.observe({"loss": -1.0})
writer.observe({"loss": -0.5})
threading.Thread(target=run_job, daemon=True).start()
browser = tl.load("job.log").browse(follow=True)
browser"""
    with lab.run_cells(IMPORTS + cell) as notebook:
        app = WidgetDriver(notebook, 0).wait_until_ready("End goes to the newest")
        expect(app("follow")).to_have_text("Following")
        app.page.keyboard.press("End")
        expect(app.viewport).not_to_contain_text("End goes to the newest")
        app("index input").press("Control+a")
        for digit in (value := app("index input").input_value()):
            for _ in range(2):
                heading = app.viewport.get_by_text("Observation").first
                expect(heading).not_to_have_text(heading.inner_text())
            app.page.keyboard.type(digit)
        app.press_key("Enter", int(value))
        app.viewport.press("End")
        app("index input").click()
        frozen_text = app("index input").input_value()
        expect(heading).not_to_have_text(f"Observation {frozen_text}")
        expect(heading).not_to_have_text(heading.inner_text())
        notebook.evaluate("browser._navigation._follow.value = False")
        index = int(notebook.evaluate("print(browser.index)"))
        app.expect_text(f"Observation {index:,} of")
        app.viewport.focus()
        expect(app("index input")).to_have_value(str(index))


def test_restarted_job_is_followed_during_busy_cell(lab):
    (path := lab.directory / "again.log").write_bytes(encode_log({"loss": [11, 12, 13]}))
    cells = [IMPORTS + "tl.load('again.log').browse(follow=True)", "import time; time.sleep(600)"]
    with lab.open_notebook(lab.write_notebook(cells)) as notebook:
        notebook.run_cell(0)
        app = WidgetDriver(notebook, 0).wait_until_ready("loss 11")
        notebook.start_cell(1)
        path.unlink()
        app.expect_text("Waiting for the file")
        path.write_bytes(encode_log({"loss": [21, 22, 23]}))
        app.expect_text("The job was restarted")
        app.expect_text("loss 21")
        expect(app.viewport).not_to_contain_text("Waiting for the file")
        app("next").click()
        expect(app("stalled")).to_be_visible()
        notebook.execute_command("notebook:interrupt-kernel")
        expect(app("stalled")).to_be_hidden()
        app.expect_index(1)
        app.expect_text("The job was restarted")


def test_snapshot_survives_reload_and_restart(app):
    notebook = app.notebook
    notebook.reload()
    app.wait_until_ready("Observation 0 of").press_key("n", 12)
    snapshot = notebook.page.locator(".tl-snapshot")
    expect(snapshot).to_contain_text("Observation 12 of")
    expect(snapshot).to_be_hidden()
    notebook.restart_kernel()
    expect(snapshot.get_by_text("Run the cell to use the controls")).to_be_visible()
    expect(app.root).to_be_hidden()


def test_large_log_is_painted_before_scan(lab):
    (lab.directory / "large.log").write_bytes(repeat_log_bytes("inline", 9 << 20))
    cell = IMPORTS + "import ipywidgets\nipywidgets.VBox([tl.load('large.log').browse()])"
    with lab.run_cells(cell) as notebook:
        app = WidgetDriver(notebook, 0).wait_until_ready("Observation 0 of")
        expect(app.viewport.get_by_alt_text("histogram").first).to_be_visible()
        expect(app("strip-column select")).not_to_have_value("")


def test_width_is_tracked_after_clear_outputs(lab):
    with lab.run_cells(IMPORTS + "%tensorlog width auto") as notebook:
        expect(notebook.get_output(0)).to_contain_text("Text follows the page")
        notebook.execute_command("notebook:clear-all-cell-outputs")
        notebook.page.set_viewport_size({"width": 700, "height": 900})
        code = "print(np.get_printoptions()['linewidth'])"
        assert wait_until(lambda: 50 < int(notebook.evaluate(code)) < 75)


def test_controls_work_without_script(lab):
    with lab.run_cells(*CELLS, blocked_url="**/extensions/anywidget/**") as notebook:
        app = WidgetDriver(notebook, 1)
        app("nan").click(timeout=TIMEOUT_MS)
        app.expect_index(12)
        assert app("script .tl-viewport").count() == 0 and "NaN" in app.get_row_texts(
            "use_def_density"
        )
        expect(app.root.get_by_text("javascript error")).to_be_hidden()


def test_saved_notebook_shows_snapshot(lab):
    with lab.run_cells(*CELLS) as notebook:
        WidgetDriver(notebook, 1)("nan").click(timeout=TIMEOUT_MS)
        expect(notebook.page.locator(".tl-snapshot")).to_contain_text("Observation 12 of")
        expect(notebook.page.locator(".tl-snapshot")).to_be_hidden()
        notebook.save()
    for name in notebook.name, lab.make_untrusted_copy(notebook.name):
        with lab.open_notebook(name) as reopened_notebook:
            expect(reopened_notebook.get_output(1).get_by_text("Observation 12")).to_be_visible()
            outputs = reopened_notebook.get_output(1).locator(".jp-OutputArea-child")
            expect(outputs).to_have_count(2)
            expect(reopened_notebook.get_output(1)).not_to_contain_text(
                "widget", use_inner_text=True
            )
    export = [sys.executable, "-m", "nbconvert", "--to=html", "--stdout", lab.directory / name]
    assert "Observation 12" in subprocess.run(export, capture_output=True, text=True).stdout
