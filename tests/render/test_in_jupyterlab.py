"""Static displays in a real JupyterLab."""

import pytest
from playwright.sync_api import expect

from ..logs import EDGE_CASES, SAMPLES, encode_log, get_log_path, load_without_warnings

pytestmark = pytest.mark.slow

SETUP_CELL = "%load_ext tensorlog_nb\nimport numpy as np, tensorlog_nb as tl"
# Returns every element's size and colors, which are equal if the sanitizer removed nothing visible.
GET_APPEARANCE = """() => [...document.querySelectorAll('.tensorlog *')].map(each => {
    const {width, height} = each.getBoundingClientRect(), style = getComputedStyle(each);
    const names = ['color', 'background', 'opacity', 'border', 'border-radius', 'box-shadow'];
    return [each.textContent.slice(0, 40), width, height, ...names.map(name => style[name])].join();
})"""


def test_every_sample_log_is_displayed(lab):
    names = SAMPLES + EDGE_CASES
    with lab.run_cells(
        SETUP_CELL, *(f"%load_tensorlog {get_log_path(name)}" for name in names)
    ) as notebook:
        for cell, name in enumerate(names, 1):
            display = notebook.get_output(cell).locator(".tensorlog")
            expect(display).to_contain_text(f"{len(load_without_warnings(name))}observations")
            for problem in load_without_warnings(name).problems:
                expect(display).to_contain_text(problem.cause)
        assert notebook.page.evaluate("window.injected") is None
        images = notebook.page.locator(".tensorlog img")
        assert images.evaluate_all("all => all.length && all.every(each => each.naturalWidth)")


def test_untrusted_notebook_has_same_appearance(lab):
    cells = ["log = tl.load(tl.sample()); log", "log[12]", "log['use_def_density']"]
    cells += [f"%load_tensorlog {get_log_path('cut-in-tensor')}", "tl.tensor(np.ones((3, 50, 9)))"]
    cells += ["tl.tensor(np.eye(50), labels={0: ['one', 'two'] * 25, 1: ['one', 'two'] * 25})"]
    cells += ["tl.tensor({'a': [{'w': np.arange(999.0)}] * 30})", "tl.tensor(np.arange(999.0))"]
    with lab.run_cells(SETUP_CELL, *cells, theme="dark") as notebook:
        expect(notebook.page.locator(".tensorlog")).to_have_count(len(cells))
        trusted_appearance = notebook.page.evaluate(GET_APPEARANCE)
        notebook.save()
    with lab.open_notebook(lab.make_untrusted_copy(notebook.name), theme="dark") as notebook:
        expect(notebook.page.locator(".tensorlog")).to_have_count(len(cells))
        assert not notebook.page.evaluate(
            "jupyterapp.shell.currentWidget.model.cells.get(1).trusted"
        )
        assert notebook.page.evaluate(GET_APPEARANCE) == trusted_appearance
        expect(notebook.page.get_by_text("model not found")).to_have_count(0)


def test_narrow_window_has_no_overflow_and_shows_chosen_column(lab):
    wide_log_code = "log[:1].with_column('row', [np.linspace(-1e5, 1e5, 48)])"
    cells = [
        "log = tl.load(tl.sample()); log[12]",
        f"{wide_log_code}[0]",
        f"{wide_log_code}.browse()",
    ]
    with lab.run_cells(SETUP_CELL, *cells, width=800) as notebook:
        expect(notebook.get_output(3).get_by_text("-100000").last).to_be_attached()
        count_overflows = (
            "all => all.filter(cell => cell.scrollWidth > cell.clientWidth + 1).length"
        )
        assert notebook.page.locator(".tensorlog td").evaluate_all(count_overflows) == 0
        chosen_box = notebook.get_output(1).locator("th", has_text="32").last.bounding_box()
        assert chosen_box["x"] + chosen_box["width"] < 750


def test_dollar_signs_are_not_typeset_and_error_stops_run_all(lab):
    (lab.directory / "dollars.log").write_bytes(encode_log({"$a_b$": [1, 2]}))
    cells = ["%load_tensorlog dollars.log", "%load_tensorlog nothing.log", "print('went on')"]
    with lab.run_cells(SETUP_CELL, *cells) as notebook:
        expect(notebook.get_output(2)).to_contain_text("There is no file nothing.log")
        expect(notebook.get_output(2)).not_to_contain_text("Traceback")
        expect(notebook.get_output(1)).to_contain_text("$a_b$")
        expect(notebook.get_output(3)).to_have_text("")


def test_slow_load_shows_and_removes_progress_bar(lab):
    slow_cell = f"""
import io, time
class Slow(io.FileIO):
    def read(self, size):
        time.sleep(0.01)
        return super().read(min(size, 4096))
len(tl.load(Slow({str(get_log_path("evict"))!r})))"""
    with lab.open_notebook(lab.write_notebook([SETUP_CELL, slow_cell])) as notebook:
        notebook.page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
        expect(notebook.get_output(1)).to_contain_text("Indexing", timeout=20_000)
        expect(notebook.get_output(1)).to_contain_text("352", timeout=20_000)
        expect(notebook.get_output(1)).not_to_contain_text("Indexing")


# Returns, for each text block, the fraction of its width that it fills and whether a line wraps.
GET_LINE_FILL = """all => all.map(pre => {
    const range = document.createRange();
    range.selectNodeContents(pre);
    const lines = pre.textContent.trimEnd().split('\\n').length;
    const rows = new Set([...range.getClientRects()].map(box => Math.round(box.top))).size;
    return [range.getBoundingClientRect().width / pre.clientWidth, rows > lines];
})"""


def test_text_width_follows_page_width(lab):
    cells = ["%tensorlog width auto", "x = np.arange(900) % 10; x", "%tensorlog print x"]
    with lab.run_cells(SETUP_CELL, *cells) as notebook:
        status = notebook.get_output(1).get_by_text("columns")
        for width in 800, 1800:
            previous_status = status.inner_text()
            notebook.page.set_viewport_size({"width": width, "height": 900})
            expect(status).not_to_have_text(previous_status)
            notebook.page.wait_for_timeout(300)
            notebook.run_cell(2), notebook.run_cell(3)
            fills = notebook.page.locator(".jp-OutputArea-output pre").evaluate_all(GET_LINE_FILL)
            assert [0.92 < fraction <= 1 and not wraps for fraction, wraps in fills] == [True, True]
        notebook.evaluate("%tensorlog width off")
        assert notebook.evaluate("print(np.get_printoptions()['linewidth'])") == "75"
