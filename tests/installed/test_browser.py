"""The browser in JupyterLab. `run` repeats this on an installed copy of the package."""

import pytest
from playwright.sync_api import expect

from ..widgets.drivers import WidgetDriver

CELLS = [
    "%load_ext tensorlog_nb\nimport tensorlog_nb as tl\nlog = %load_tensorlog {tl.sample()}",
    "browser = log.browse()\nbrowser",
    "%tensorlog width auto",
]


@pytest.mark.slow
def test_browser_steps_filters_and_slices(lab):
    with lab.run_cells(*CELLS) as notebook:
        app = WidgetDriver(notebook, 1).wait_until_ready("Observation 0 of 352")
        snapshot = notebook.get_output(1).locator(".tl-snapshot")
        expect(snapshot).to_be_hidden()
        expect(notebook.get_output(2)).to_contain_text("Text follows the page")
        app.press_key("ArrowRight", 1)
        app.press_key("PageDown", 46)
        app("query input").fill("score > 600")
        app.press_key("Enter", 223)
        app("next").click()
        app.expect_index(303)
        assert notebook.evaluate("print(browser.index, len(browser.selection))") == "303 3"
        app("clear").click()
        app.click_button("Slice")
        app("tensor select").select_option(label="liverange_size")
        app.expect_text('log[303]["liverange_size"]')
        app.click_button("Distribution")
        app.drag_pointer(app("chart"), (0.001, 0.5), (0.01, 0.5))
        app.expect_index(337)
        expect(snapshot).to_contain_text("Observation 337")
        notebook.restart_kernel()
        expect(snapshot).to_be_visible()
        expect(app.root).to_be_hidden()
