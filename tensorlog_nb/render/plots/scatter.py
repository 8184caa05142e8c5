"""Scatter plots of two columns, as individual points or as a density of all of them."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.ticker import NullLocator, StrMethodFormatter

from ...analysis.points import Points, compute_points
from ...arrays.spec import Array
from ...core.catalog import Key
from ...core.view import View
from ...text_formatting import format_count
from .style import (
    SERIES_COLORS,
    add_colorbar,
    add_legend,
    draw_placeholder,
    escape_plot_text,
    format_coverage_notes,
    get_or_create_axes,
    set_caption,
)
from .ticks import configure_value_axis

# Neither end is near white or black, so both are visible in either theme.
DENSITY_COLORMAP = LinearSegmentedColormap.from_list(
    "", ["#7fb8e8", "#4a70e0", "#b03fb8", "#f07818"]
)


def plot_scatter(view: View, x: Key, y: Key, by: str | None, ax: Axes | None) -> Axes:
    points, ax = compute_points(view, x, y, by), get_or_create_axes(ax, 4)
    names, total = (view.names_by_key[x], view.names_by_key[y]), int(points.counts.sum())
    notes = [format_count(total, "point")]
    if not total:
        draw_placeholder(ax, "No pair of values is finite.")
    else:
        if points.dots is not None:
            _draw_points(ax, points.dots, points.labels)
        elif by:
            _draw_points(ax, _get_occupied_bins(points), points.labels)
            notes[0] += ", adjacent ones merged"
        else:
            _draw_density(ax, points)
        configure_value_axis(ax.xaxis, names[0], points.bins[0], points.extents[0])
        configure_value_axis(ax.yaxis, names[1], points.bins[1], points.extents[1], tick_count=6)
    notes += dict.fromkeys([*format_coverage_notes(view, x), *format_coverage_notes(view, y)])
    if points.non_finite:
        notes.append(f"not drawn: {points.non_finite:,} with NaN or inf")
    set_caption(ax, escape_plot_text(f"{names[1]} against {names[0]}", 80), notes)
    return ax


def _draw_density(ax: Axes, points: Points) -> None:
    edges, max_count = [bins.edges for bins in points.bins], max(10, int(points.counts.max()))
    mesh = ax.pcolormesh(
        *edges, points.counts[0], norm=LogNorm(1, max_count), cmap=DENSITY_COLORMAP
    )
    # The default labels are mathtext, which takes longer to render than the rest of the plot.
    scale = add_colorbar(ax, mesh, "points").ax.yaxis
    scale.set(major_formatter=StrMethodFormatter("{x:,.0f}"), minor_locator=NullLocator())


def _get_occupied_bins(points: Points) -> Array:
    group_indices, rows, columns = points.counts.nonzero()
    xs, ys = ((bins.edges[:-1] + bins.edges[1:]) / 2 for bins in points.bins)
    return np.stack([xs[columns], ys[rows], group_indices])


def _draw_points(ax: Axes, dots: Array, labels: list[str]) -> None:
    """Draw smaller groups on top and with smaller markers, so that no group hides another."""
    xs, ys, group_indices = dots
    counts = np.bincount(group_indices.astype(int), minlength=len(labels))
    ranks = np.argsort(np.argsort(-counts, kind="stable"))
    size, opacity = (24, 0.7) if len(xs) < 1000 else (12, 0.5)
    handles = [
        ax.scatter(
            xs[group_indices == group],
            ys[group_indices == group],
            s=size * (1 - 0.8 * rank / len(labels)),
            c=SERIES_COLORS[group],
            alpha=0.9 if rank else opacity,
            linewidths=0,
            zorder=1 + rank / 10,
        )
        for group, rank in enumerate(ranks.tolist())
    ]
    if any(labels):
        add_legend(ax, handles, labels)
