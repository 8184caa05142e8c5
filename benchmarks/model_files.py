"""Comparing models

Each `diff_models` job runs at one size and at ten times that, from opening the files to the
finished display. A block has two 256 × 256 layers, and the input has 64 rows. The ONNX files have
no module names, so against PyTorch their layers pair by value.
"""

import contextlib
import io

import numpy as np
import torch
from IPython.core.interactiveshell import InteractiveShell
from onnx import TensorProto, helper, numpy_helper, save
from torch import nn

import tensorlog_nb as tl
from tests.tools import run_tensorlog

from .measure import format_ms, measure_medians, print_table

WIDTH, ROW_COUNT, BLOCK_COUNTS = 256, 64, (12, 120)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH, False), nn.Linear(WIDTH, WIDTH, False)

    def forward(self, values):
        return values + self.down(torch.tanh(self.up(values)))


def run(logs):
    InteractiveShell.instance().run_line_magic("load_ext", "tensorlog_nb")
    small, large = (_make_jobs(logs.temporary_directory, count) for count in BLOCK_COUNTS)
    times = ((name, *measure_medians(small[name], large[name], rounds=1)) for name in small)
    print_table(
        "Growth with the number of layers",
        ["job", *(f"{count} blocks" for count in BLOCK_COUNTS), "growth"],
        ([name, format_ms(a), format_ms(b), f"{b / a:.1f}×"] for name, a, b in times),
    )


def _make_jobs(directory, block_count):
    models, paths = [], [directory / f"{side}{block_count}.onnx" for side in "ab"]
    for path, factor in zip(paths, (1, 2), strict=True):
        torch.manual_seed(0)
        models.append(nn.Sequential(*(Block() for _ in range(block_count))))
        models[-1][block_count // 2].up.weight.data *= factor
        _write_onnx(models[-1], path)
    np.save(inputs := directory / "inputs.npy", batch := torch.randn(ROW_COUNT, WIDTH).numpy())
    argv = ["diff-models", *map(str, paths), str(inputs)]

    def run_magic():
        with contextlib.redirect_stdout(io.StringIO()):
            InteractiveShell.instance().run_line_magic("tensorlog", " ".join(argv))

    def run_executable():
        assert run_tensorlog(*argv).returncode == 1

    return {
        "two modules": lambda: tl.diff_models(*models, batch)._repr_mimebundle_(),
        "module and file": lambda: tl.diff_models(models[0], paths[1], batch)._repr_mimebundle_(),
        "two files": lambda: tl.diff_models(*paths, batch)._repr_mimebundle_(),
        "two files, magic": run_magic,
        "two files, executable": run_executable,
    }


def _write_onnx(model, path):
    nodes, weights = [], []
    for index, block in enumerate(model):
        source, up, hidden, down = (f"{name}{index}" for name in ("x", "up", "hidden", "down"))
        for name, layer in (f"w_{up}", block.up), (f"w_{down}", block.down):
            weights.append(numpy_helper.from_array(layer.weight.detach().numpy().T, name))
        nodes += [
            helper.make_node("MatMul", [source, f"w_{up}"], [up]),
            helper.make_node("Tanh", [up], [hidden]),
            helper.make_node("MatMul", [hidden, f"w_{down}"], [down]),
            helper.make_node("Add", [source, down], [f"x{index + 1}"]),
        ]
    ports = (
        [helper.make_tensor_value_info(f"x{index}", TensorProto.FLOAT, [ROW_COUNT, WIDTH])]
        for index in (0, len(model))
    )
    graph = helper.make_graph(nodes, "blocks", *ports, weights)
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10), path)
