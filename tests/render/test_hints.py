"""Every Python hint in a display runs as printed."""

from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import tensorlog_nb as tl
from tensorlog_nb.render import results
from tensorlog_nb.render.display import render_elements
from tensorlog_nb.render.elements import Hints

from ..policies import write_policy_directory
from ..tools import require_program

INLINE = "log = tl.load(tl.sample('inline'))\n"
EVICT = "log = tl.load(tl.sample('evict-scored'))\n"
CAPTURE = "log = tl.capture(command, policy='never', score='size')\n"
DEFAULT = "tl.capture(command, score='size')"
MODELS = "import torch\nmodel, other = (torch.nn.Sequential(torch.nn.Linear(8, 8)) for _ in 'ab')\n"
# For each renderer module, cells whose last expression is a result that it renders.
CELLS = {
    "comparison": [f"{CAPTURE}tl.compare({DEFAULT}, log)"],
    "decision_costs": [f"{CAPTURE}log.blame()", f"{CAPTURE}log.compute_advantages()"],
    "diff": ["(diff := tl.diff(tl.sample('armnn-float'), tl.sample('armnn-nan')))"],
    "findings": [f"{EVICT}log.check()[0]"],
    "many_runs": [f"{EVICT}tl.compare([log, log, log])"],
    "model_diff": [f"{MODELS}(diff := tl.diff_models(model, other, torch.ones(2, 8)))"],
    "overview": [
        "(log := tl.capture(command, 'evict', policy='default', score='size'))",
        f"{EVICT}log",
        f"{INLINE}log",
        "(log := tl.load(tl.sample('tfdbg')))",
    ],
    "policies": [f"{INLINE}policy"],
    "source": ["(log := tl.load(tl.sample('tfdbg'))).source()"],
    "statistics": [f"{INLINE}log.agreement('never')"],
    "vocabulary": [f"{INLINE}log.vocab()"],
}


def test_every_renderer_with_hints_has_a_cell():
    paths = Path(results.__file__).parent.glob("*.py")
    assert {path.stem for path in paths if "Hints(" in path.read_text("utf-8")} == CELLS.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    "cell", [pytest.param(cell, id=name) for name, cells in CELLS.items() for cell in cells]
)
def test_hints_run_as_printed(shell, tmp_path, cell):
    def evaluate_cell(code):
        outcome = shell.run_cell(code)
        outcome.raise_error()
        return outcome.result

    (tmp_path / "a.c").write_text(
        "static int square(int x) { return x * x; }\n"
        "int sum(int x) { return square(x) + square(x + 1); }\n"
    )
    shell.user_ns |= {
        "tl": tl,
        "command": [require_program("clang-22"), "-Oz", "-g", "-c", "a.c"],
        "policy": tl.load_policy(write_policy_directory(tmp_path / "policy")),
    }
    shell.user_ns["result"] = result = evaluate_cell(cell)
    elements = [element for element in render_elements(result) if isinstance(element, Hints)]
    assert elements
    for hint in (hint for element in elements for hint in element.commands):
        # A hint that starts with "." or "[" continues the displayed result.
        evaluate_cell(f"result{hint}" if hint[0] in ".[" else hint)
    plt.close("all")
