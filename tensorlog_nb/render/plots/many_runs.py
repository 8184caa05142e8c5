"""A plot of many runs: the change of the total, over bands of the per-module changes."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from ...analysis.comparison.many_runs import SPREAD_QUANTILES, Comparisons
from ...errors import UsageError
from ...text_formatting import format_count
from .style import (
    GRAY,
    SERIES_COLORS,
    add_legend,
    escape_plot_text,
    get_or_create_axes,
    set_caption,
)

MAX_TICKS = 12


def plot_runs(runs: Comparisons, ax: Axes | None) -> Axes:
    base = runs.summaries[0].total
    if not (base and runs.scoring):
        raise UsageError("Cannot plot the runs: they have no comparable scores.")
    ax, records, positions = get_or_create_axes(ax), runs.to_records(), np.arange(len(runs))
    totals = np.array([record["change"] for record in records], np.float64)
    low, lower, _, upper, high = (
        np.array([record[quantile] for record in records], np.float64)
        for quantile in SPREAD_QUANTILES
    )
    unit, count = "module" if runs.is_by_module else "context", len(runs.summaries[0].modules)
    if runs.is_relative and base.a > 0:
        line, label = totals / base.a, "total"
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        # Plot the mean, since a sum would be on a much larger scale than its terms.
        line, label = totals / max(count, 1), f"total per {unit}" if count else "total"
    handles = [
        *ax.plot(positions, line, marker="o", markersize=4, color=SERIES_COLORS[0]),
        ax.fill_between(positions, lower, upper, color=SERIES_COLORS[0], alpha=0.35, linewidth=0),
        # A faint fill alone is almost invisible on a dark background, so it has an outline.
        ax.fill_between(
            positions,
            low,
            high,
            facecolor=(SERIES_COLORS[0], 0.16),
            edgecolor=(SERIES_COLORS[0], 0.8),
            linewidth=0.8,
            linestyle="--",
        ),
    ]
    ax.axhline(0, color=GRAY, linewidth=0.8)
    ticks = positions[:: -(-len(runs) // MAX_TICKS)]
    names = [escape_plot_text(runs.names[position], 20) for position in ticks]
    rotation = {"rotation": 30, "ha": "right"} if sum(map(len, names)) > 50 else {}
    ax.set_xticks(ticks, names, **rotation)  # type: ignore[arg-type]
    add_legend(ax, handles, [label, f"middle half of the {unit}s", f"all {unit}s"])
    undrawn_count = int(np.count_nonzero(~np.isfinite(totals)))
    set_caption(
        ax,
        escape_plot_text(f"Change of {runs.scoring.measure} against {runs.names[0]}"),
        [
            format_count(count, unit),
            runs.scoring.direction,
            f"{format_count(runs.left_out, 'context')} excluded" if runs.left_out else "",
            f"not drawn: {format_count(undrawn_count, 'run')} without a finite total"
            if undrawn_count
            else "",
        ],
    )
    return ax
