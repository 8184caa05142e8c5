"""Plots along the log: a feature by observation, and the score by context."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from ...analysis.episodes import compute_context_scores
from ...core.advisors import get_roles
from ...core.catalog import Field, Key
from ...core.view import View
from ...stats.histogram import Bins
from ...stats.sketches import compute_extent_and_sample, make_column_mapper
from ...stats.timeline import compute_timeline
from ...text_formatting import format_count
from ..components import render_distinct_names
from ..number_formatting import format_number
from .style import (
    GRAY,
    INF_COLOR,
    NAN_COLOR,
    SERIES_COLORS,
    draw_placeholder,
    escape_plot_text,
    format_column_title,
    format_coverage_notes,
    format_non_finite_counts,
    format_unscored_contexts,
    get_or_create_axes,
    get_text_color,
    hide_ticks,
    set_caption,
)
from .ticks import configure_value_axis

TIMELINE_BUCKETS = 1000
MAX_BOUNDARIES = 100
MAX_BARS = 20


def plot_timeline(view: View, key: Key, ax: Axes | None) -> Axes:
    extent, sample = compute_extent_and_sample(make_column_mapper(view, key))
    bins = Bins.from_sample(extent, 40, sample, None)
    name = view.names_by_key[key]
    ax = get_or_create_axes(ax)
    line = compute_timeline(view, key, TIMELINE_BUCKETS, bins.to_coordinates)
    positions = (line.bounds[:-1] + line.bounds[1:] - 1) / 2
    is_pooled = bool((line.lows < line.highs).any())
    if is_pooled:
        ax.fill_between(
            positions, line.lows, line.highs, step="mid", color=SERIES_COLORS[0], alpha=0.25, lw=0.5
        )
    # A value between two gaps has no line segment, so it needs a marker.
    marker = "o" if np.isnan(line.means).any() or len(positions) < 100 else ""
    ax.plot(
        positions, line.means, color=SERIES_COLORS[0], linewidth=1, marker=marker, markersize=2.5
    )
    transform = ax.get_xaxis_transform()
    for counts, color in (line.infs, INF_COLOR), (line.nans, NAN_COLOR):
        ax.vlines(positions[counts > 0], 0.96, 1, color, transform=transform)
    starts = view.context_starts[1:]
    if len(starts) <= MAX_BOUNDARIES:
        ax.vlines(starts - 0.5, 0, 1, GRAY, transform=transform, linewidth=0.6, alpha=0.5, zorder=0)
    ax.margins(x=0.01, y=0.1)
    configure_value_axis(ax.yaxis, name, bins, extent, tick_count=6)
    ax.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10], integer=True))
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    has_lines = 0 < len(starts) <= MAX_BOUNDARIES
    ax.set_xlabel("observation (gray lines separate contexts)" if has_lines else "observation")
    if not extent.count:
        draw_placeholder(ax, "There is no value.")
    elif not extent.finite:
        hide_ticks(ax.yaxis)
    notes = [format_count(extent.finite, "value"), *format_coverage_notes(view, key)]
    if extent.non_finite:
        notes.append(f"marked above: {format_non_finite_counts(extent)}")
    set_caption(ax, escape_plot_text(name), [*notes, "mean and range" if is_pooled else ""])
    return ax


def plot_context_scores(view: View, ax: Axes | None) -> Axes:
    scores, scoring = compute_context_scores(view), get_roles(view).scoring
    assert scores is not None
    scored_indices = np.flatnonzero(~np.ma.getmaskarray(scores))
    values = np.asarray(scores)[scored_indices].astype(np.float64)
    costs = -values if scoring.better == "higher" else values
    worst_indices = np.argsort(-np.where(np.isfinite(values), costs, np.inf), kind="stable")[
        :MAX_BARS
    ]
    ax = get_or_create_axes(ax, 1.3 + 0.24 * len(worst_indices))
    lengths = np.where(np.isfinite(values[worst_indices]), values[worst_indices], 0)
    bars = ax.barh(range(len(worst_indices)), lengths, color=SERIES_COLORS[0])
    value_labels = list(map(format_number, scores[scored_indices[worst_indices]]))
    ax.bar_label(bars, value_labels, padding=3, fontsize=8, color=get_text_color(ax))
    names = [
        view.format_context_label(view.contexts.numbers[index])
        for index in scored_indices[worst_indices]
    ]
    spans = render_distinct_names(names, 40)
    ax.set_yticks(
        range(len(worst_indices)),
        [escape_plot_text(spans[name].text) for name in names],
        fontsize=8,
    )
    ax.invert_yaxis()
    ax.margins(x=0.1, y=0.02)
    ax.set_xlabel(
        escape_plot_text(scoring.measure if scoring.final else f"summed {scoring.measure}")
    )
    if not len(scored_indices):
        draw_placeholder(ax, "No context has a score.")
    count_note = format_count(len(scored_indices), "context") if len(scored_indices) else ""
    if len(scored_indices) > MAX_BARS:
        count_note = f"the {'worst' if scoring.better else 'highest'} {MAX_BARS} of {count_note}"
    title = f"{format_column_title(view, Field.SCORE)} by context"
    set_caption(
        ax, escape_plot_text(title), [count_note, scoring.direction, format_unscored_contexts(view)]
    )
    return ax
