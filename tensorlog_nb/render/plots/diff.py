"""A plot of the SQNR of each tensor of a diff."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ...analysis.diff import Diff
from ...analysis.model_diff import ModelDiff
from ...errors import UsageError
from ...text_formatting import format_count
from ..components import render_distinct_names
from .style import (
    GRAY,
    NAN_COLOR,
    SERIES_COLORS,
    add_legend,
    escape_plot_text,
    get_or_create_axes,
    set_caption,
)

MAX_LABELS = 12


def plot_sqnr(diff: Diff, ax: Axes | None) -> Axes:
    if not diff:
        raise UsageError("Cannot plot a diff in which no tensors are paired.")
    names, ax = list(diff.layers), get_or_create_axes(ax, 3.8)
    sqnrs = np.array([tensor.errors.sqnr for tensor in diff.layers.values()])
    has_non_finite = np.array([tensor.errors.non_finite > 0 for tensor in diff.layers.values()])
    is_plotted = np.isfinite(sqnrs) & ~has_non_finite
    curves = {"cumulative": np.where(is_plotted, sqnrs, np.nan)}
    if isinstance(diff, ModelDiff):
        local_sqnrs = np.array([layer.local_sqnr for layer in diff.entries.values()])
        curves["local"] = np.where(np.isfinite(local_sqnrs), local_sqnrs, np.nan)
    low = np.nanmin([*np.ravel([*curves.values()]), 0])
    high = np.nanmax([*np.ravel([*curves.values()]), 10])
    margin = (high - low) / 10
    styles = "o-" if diff.is_ordered else "o", "s"
    lines = {
        label: ax.plot(values, style, color=color, markersize=4)[0]
        for (label, values), style, color in zip(
            curves.items(), styles, SERIES_COLORS, strict=False
        )
    }
    # Tensors without a finite SQNR are marked along the top or the bottom edge.
    top, bottom = high + margin, low - margin
    edge_markers = {
        "equal": ((sqnrs == np.inf) & ~has_non_finite, top, "^", GRAY),
        "NaN or inf differs": (has_non_finite, bottom, "X", NAN_COLOR),
        "reference is all 0": ((sqnrs == -np.inf) & ~has_non_finite, bottom, "v", SERIES_COLORS[1]),
    }
    handles: dict[str, Any] = {
        label: ax.scatter(np.flatnonzero(flags), np.full(flags.sum(), y), 24, color, marker=marker)
        for label, (flags, y, marker, color) in edge_markers.items()
        if flags.any()
    }
    if len(lines) > 1:
        handles = lines | handles
    if handles:
        add_legend(ax, list(handles.values()), handles)
    _label_tensors(ax, names, diff.suspect)
    ax.set(ylabel="SQNR (dB)", ylim=(bottom - margin, top + margin))
    if not is_plotted.any():
        ax.set_yticks([])
    title = "No tensor stands out"
    if diff.suspect is not None:
        name = escape_plot_text(diff.suspect)
        title = f"The error enters at {name}" if diff.is_ordered else f"{name} stands out"
    set_caption(
        ax, title, [format_count(len(names), "tensor"), "higher is closer to the reference"]
    )
    return ax


def _label_tensors(ax: Axes, names: list[str], suspect: str | None) -> None:
    """Label evenly spaced ticks that include the suspect's, and highlight that one."""
    position = 0 if suspect is None else names.index(suspect)
    step = -(-len(names) // MAX_LABELS)
    ticks = range(position % step, len(names), step)
    spans = render_distinct_names([names[index] for index in ticks], 32).values()
    labels = [escape_plot_text(span.text) for span in spans]
    ax.set_xticks(ticks, labels, rotation=35, ha="right", rotation_mode="anchor")
    if suspect is not None:
        ax.axvspan(position - 0.5, position + 0.5, color=NAN_COLOR, alpha=0.15, linewidth=0)
        ax.get_xticklabels()[ticks.index(position)].set(color=NAN_COLOR, fontweight="bold")
