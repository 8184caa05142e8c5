"""The hover readout of heat maps, in a real JupyterLab."""

import numpy as np
import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

SETUP_CELL = """import numpy as np, tensorlog_nb as tl
values = np.random.default_rng(0).standard_normal((1000, 1000), np.float32)
values[652, 123], values[12, 37] = np.nan, 123.456
tokens = ["<b>&'\\"猫", *(f"t{index}" for index in range(1, 49))]
kernel = np.zeros((512, 512, 3, 3), np.float16)
kernel[300, 400, 1, 1], kernel[301, 402, 0, 2] = -np.inf, 0.1"""
ATTENTION = "tl.tensor(values[:588, :49].reshape(12, 49, 49), labels={1: tokens, 2: tokens})"
VALUES = np.random.default_rng(0).standard_normal((1000, 1000), np.float32)


def hover_over_cell(output, shape, row, column, panel=0):
    image = output.locator("img[alt='heat map']").nth(panel)
    box = image.bounding_box()
    x, y = (column + 0.5) / shape[1] * box["width"], (row + 0.5) / shape[0] * box["height"]
    image.hover(position={"x": x, "y": y})
    return output.locator(".tl-hover")


def test_hover_shows_index_labels_and_value(lab):
    cases = [
        (ATTENTION, (49, 49), 7, 0, 5, f"[5, 7, 0] (t7, <b>&'\"猫) = {VALUES[252, 0]!s}"),
        ("tl.tensor(values)", (200, 200), 2, 7, 0, "[10…14, 35…39] contains ≈123"),
        # The NaN's marker is wider than its cell, which is column 24.
        ("tl.tensor(values)", (200, 200), 130, 25, 0, "[650…654, 120…124] contains NaN"),
        (
            "tl.tensor(values)[100:400:3, :50].T",
            (50, 100),
            4,
            9,
            0,
            f"[4, 127] = {VALUES[127, 4]!s}",
        ),
        (
            "tl.tensor(2**62 + np.arange(2500).reshape(50, 50))",
            (50, 50),
            0,
            1,
            0,
            f"[0, 1] = {2**62 + 1}",
        ),
        ("tl.tensor(np.ma.masked_equal(np.eye(50), 1))", (50, 50), 3, 3, 0, "[3, 3] = masked"),
        ("tl.tensor(np.eye(50, dtype=bool))", (50, 50), 3, 3, 0, "[3, 3] = True"),
        (
            "tl.tensor(np.full((30, 30, 3), [1, 2, 3], 'u1'))",
            (30, 30),
            4,
            5,
            0,
            "[4, 5, :] = 1, 2, 3",
        ),
        ("tl.tensor(kernel)", (256, 376), 212, 338, 0, "[301, 402, 0, 2] ≈ 0.1"),
        ("tl.tensor(kernel)", (256, 376), 209, 329, 0, "[300, 400, 1, 1] = -inf"),
    ]
    with lab.run_cells(SETUP_CELL, *(case[0] for case in cases)) as notebook:
        for cell, (_, shape, row, column, panel, expected) in enumerate(cases, 1):
            tooltip = hover_over_cell(notebook.get_output(cell), shape, row, column, panel)
            expect(tooltip).to_have_text(expected)
            expect(tooltip).to_be_visible()
        notebook.page.mouse.move(0, 0)
        expect(notebook.page.locator(".tl-hover:visible")).to_have_count(0)
        assert notebook.get_output(1).bounding_box()["height"] < 1300


def test_hover_over_layers_of_watch_log_shows_rms(lab):
    cell = """import torch, tensorlog_nb as tl
model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False))
torch.nn.init.constant_(model[0].weight, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0)
with tl.watch(model, "hover.log"):
    for step in range(4):
        model(torch.full((1, 1), step + 1.0)).sum().backward()
        optimizer.step()
tl.load("hover.log")"""
    with lab.run_cells(cell) as notebook:
        expect(hover_over_cell(notebook.get_output(0), (1, 4), 0, 2)).to_have_text(
            "loss, step 2: value = 6"
        )
        # The first row is the input of the model.
        tooltip = hover_over_cell(notebook.get_output(0), (8, 4), 0, 3, panel=1)
        expect(tooltip).to_contain_text("step 3: RMS = 4")
        boxes = [
            image.bounding_box()
            for image in notebook.get_output(0).get_by_alt_text("heat map").all()
        ]
        assert len(boxes) == 4 and len({(box["x"], box["width"]) for box in boxes}) == 1
