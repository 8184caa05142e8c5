"""The browser

From a key press to the painted page, in JupyterLab and Chromium on one computer. The peer is
`interact` with pandas and matplotlib, showing the same observation. The first paint is timed from
running the cell to three milestones: the observation is visible, the keys work, and the strip and
histograms are complete.
"""

import statistics

from tests.lab import start_lab

from .logs import MB
from .measure import format_ms, format_peer_time, print_table

LOAD_CELL = "import tensorlog_nb as tl\nlog = tl.load({!r})"
PEER_CELL = """
import ipywidgets, matplotlib.pyplot as plt, numpy as np, pandas as pd
columns = log[:1000].to_numpy()
widest = max(column[0].size for column in columns.values())

@ipywidgets.interact(i=ipywidgets.IntSlider(max=999))
def show(i):
    rows = {name: column[i].ravel() for name, column in columns.items()}
    frame = pd.DataFrame({n: row for n, row in rows.items() if row.size == widest}).T
    with pd.option_context("display.max_columns", None):
        display(frame)
    plt.imshow(frame.to_numpy(float), aspect="auto")
    plt.show()
    print(f"Observation {i} of")
"""
# From the key's own time stamp until the frame that shows the text has been painted.
TIME_NEXT_STEP = """([output, text]) => { window.stepMilliseconds = new Promise(resolve => {
    let start;
    addEventListener('keydown', event => start = event.timeStamp, {capture: true, once: true});
    const observer = new MutationObserver(() => {
        if (!output.textContent.includes(text)) return;
        observer.disconnect();
        requestAnimationFrame(() => {
            const channel = new MessageChannel();
            channel.port1.onmessage = () => resolve(performance.now() - start);
            channel.port2.postMessage(0);
        });
    });
    observer.observe(output, {childList: true, subtree: true, characterData: true});
})}"""
# The time of the first frame in which each of these is in the cell's output.
TIME_MILESTONES = """async cell => {
    const notebook = jupyterapp.shell.currentWidget.content, output = notebook.widgets[cell].node;
    notebook.activeCellIndex = cell;
    const start = performance.now(), times = [];
    jupyterapp.commands.execute('notebook:run-cell');
    for (const selector of ['.tl-strip', '.tl-script .tl-strip', '.tl-script [alt=histogram]']) {
        while (!output.querySelector(selector)) await new Promise(requestAnimationFrame);
        times.push((performance.now() - start) / 1000);
    }
    return times;
}"""
KERNEL_COUNT = 2
STEPPING_CASES = ("inline", 1_000_000), ("evict-scored", 100_000)


def run(logs):
    with start_lab(logs.temporary_directory) as lab:
        rows = (row for case in STEPPING_CASES for row in _measure_steps(lab, logs, *case))
        print_table("Stepping", ["log", "observations", "key to paint", "`interact`"], rows)
        rows = (
            row
            for name in ("inline", "evict-scored")
            for row in _measure_first_paint(lab, logs, name)
        )
        print_table(
            "First paint", ["100 MB of", "`browse()`", "observation", "keys", "complete"], rows
        )


def _measure_steps(lab, logs, name, max_count):
    with lab.run_cells(
        LOAD_CELL.format(str(logs.write_by_length(name, 1000))), PEER_CELL
    ) as notebook:
        output = notebook.get_output(1)
        output.get_by_text("Observation 0 of").wait_for()
        output.locator(".noUi-handle").focus()
        peer_seconds = _measure_median_step(notebook, output, 15)
    for count in 1000, max_count:
        with lab.run_cells(
            LOAD_CELL.format(str(logs.write_by_length(name, count))), "log.browse()"
        ) as notebook:
            viewport = notebook.get_output(1).locator(".tl-script .tl-viewport")
            viewport.get_by_text("Observation 0").wait_for()
            viewport.focus()
            own_seconds = _measure_median_step(notebook, viewport, 20)
        yield (
            name,
            f"{count:,}",
            format_ms(own_seconds),
            format_peer_time(peer_seconds, own_seconds),
        )


def _measure_median_step(notebook, output, count):
    page, times = notebook.page, []
    for step in range(1, count + 1):
        page.wait_for_timeout(120)
        page.evaluate(TIME_NEXT_STEP, [output.element_handle(), f"Observation {step} of"])
        page.keyboard.press("ArrowRight")
        times.append(page.evaluate("window.stepMilliseconds") / 1000)
    return statistics.median(times)


def _measure_first_paint(lab, logs, name):
    cells = [LOAD_CELL.format(str(logs.write_by_size(name, 100 * MB))), *["log[:].browse()"] * 2]
    times = {1: [], 2: []}
    for _ in range(KERNEL_COUNT):
        with lab.open_notebook(lab.write_notebook(cells)) as notebook:
            notebook.run_cell(0)
            for cell, measured in times.items():
                notebook.page.wait_for_timeout(1500)
                measured.append(notebook.page.evaluate(TIME_MILESTONES, cell))
    for label, measured in zip(["first in a kernel", "a later one"], times.values(), strict=True):
        yield (
            name,
            label,
            *(format_ms(statistics.median(column)) for column in zip(*measured, strict=True)),
        )
