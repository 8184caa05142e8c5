"""Plots

From an open log to a drawn figure. The peer has the two arrays in memory already.
"""

import numpy as np
from matplotlib import pyplot
from matplotlib.colors import LogNorm

import tensorlog_nb as tl
from tests.logs import encode_log

from .logs import MB
from .measure import format_ms, format_peer_time, measure_medians, print_table


def run(logs):
    pyplot.switch_backend("agg")
    x, y = np.random.default_rng(0).standard_normal((2, 1, 2500, 5000), np.float32)
    (tensors := logs.temporary_directory / "two-tensors").write_bytes(encode_log({"x": x, "y": y}))
    inputs = {
        "Eviction log": (
            logs.write_by_size("evict-scored", 100 * MB),
            "liverange_size",
            "nr_urgent",
        ),
        "Inliner log": (logs.write_by_size("inline", 100 * MB), "cost_estimate", "callee_users"),
        "Two tensors": (tensors, "x", "y"),
    }
    rows = ([name, *_measure_scatter(*arguments)] for name, arguments in inputs.items())
    print_table("Density plots", ["100 MB", "`plot.scatter`", "Matplotlib's `hist2d`"], rows)


def _measure_scatter(path, x, y):
    log = tl.load(path)
    arrays = [log[name].array.ravel() for name in (x, y)]

    def plot_with_matplotlib():
        figure, ax = pyplot.subplots(layout="constrained")
        figure.colorbar(ax.hist2d(*arrays, bins=(120, 70), norm=LogNorm())[3])
        return ax

    ours, peer = measure_medians(
        lambda: _draw_and_close(log.plot.scatter(x, y)),
        lambda: _draw_and_close(plot_with_matplotlib()),
        rounds=3,
    )
    return format_ms(ours), format_peer_time(peer, ours)


def _draw_and_close(ax):
    ax.figure.canvas.draw()
    pyplot.close(ax.figure)
