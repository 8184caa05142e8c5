"""The displays, the browser and the width in Firefox. Playwright cannot drive a stock build."""

from shutil import which

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys

from ..lab import LAB_IS_IDLE, start_server, wait_until, write_notebook
from ..tools import require_program

CELLS = [
    "%load_ext tensorlog_nb\nimport numpy as np, tensorlog_nb as tl\n(log := tl.load(tl.sample()))",
    "%tensorlog width auto",
    "browser = log.browse()\nbrowser",
    "tl.slicer(np.arange(90_000).reshape(300, 300))",
]
IMAGES_ARE_LOADED = """
const images = [...document.querySelectorAll('.tensorlog img')];
return images.length > 20 && images.every(image => image.naturalWidth)"""
LINE_WIDTH = """
const kernel = jupyterapp.shell.currentWidget.sessionContext.session.kernel;
const user_expressions = {width: 'np.get_printoptions()["linewidth"]'};
return kernel.requestExecute({code: 'pass', user_expressions}).done
    .then(reply => Number(reply.content.user_expressions.width.data['text/plain']))"""


@pytest.fixture
def firefox(tmp_path):
    options = webdriver.FirefoxOptions()
    options.add_argument("--headless")
    # Naming both programs keeps Selenium from downloading its own.
    options.binary_location = which(require_program("firefox-esr"))
    service = webdriver.FirefoxService(which(require_program("geckodriver")))
    with start_server(tmp_path) as (url, token), webdriver.Firefox(options, service) as page:
        page.set_window_size(1400, 1000)
        page.get(f"{url}/doc/tree/{write_notebook(tmp_path, CELLS)}?token={token}")
        yield page


@pytest.mark.slow
def test_displays_widgets_and_width_work_in_firefox(firefox):
    def find_viewports(index):
        return firefox.find_elements("css selector", ".tl-script .tl-viewport")[index : index + 1]

    def wait_for_text(index, text):
        wait_until(
            lambda: any(
                text in element.get_property("textContent") for element in find_viewports(index)
            )
        )

    wait_until(lambda: firefox.execute_script(f"return {LAB_IS_IDLE}"))
    firefox.execute_script("jupyterapp.commands.execute('notebook:run-all-cells')")
    wait_for_text(0, "Observation 0 of 352")
    wait_until(lambda: firefox.execute_script(IMAGES_ARE_LOADED))
    assert not firefox.find_element("css selector", ".tl-snapshot").is_displayed()
    find_viewports(0)[0].send_keys(Keys.PAGE_DOWN, Keys.ARROW_RIGHT)
    wait_for_text(0, "Observation 47 of 352")

    wait_for_text(1, "Drag across the heat map")
    heat_map = find_viewports(1)[0].find_element("css selector", "img[alt='heat map']")
    firefox.execute_script("arguments[0].scrollIntoView({block: 'center'})", heat_map)
    ActionChains(firefox).drag_and_drop_by_offset(heat_map, 60, 30).perform()
    wait_for_text(1, "Double-click to zoom out")

    initial_width = wait_until(lambda: (width := firefox.execute_script(LINE_WIDTH)) > 90 and width)
    firefox.set_window_size(900, 1000)
    wait_until(lambda: firefox.execute_script(LINE_WIDTH) < initial_width - 40)
