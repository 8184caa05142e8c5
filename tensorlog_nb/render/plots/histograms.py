"""Distribution plots: histograms, grids of histograms, and ECDFs."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from ...analysis.comparison.many_runs import make_run_names
from ...analysis.episodes import compute_context_scores
from ...analysis.grouping import count_by_group
from ...arrays.extent import Extent
from ...arrays.spec import Array
from ...core.advisors import get_roles
from ...core.catalog import Field, Key
from ...core.view import View
from ...errors import UsageError, validate_integer
from ...stats.histogram import Bins
from ...stats.quantiles import Distribution, compute_distributions
from ...stats.sketches import (
    compute_extent_and_sample,
    count_in_bins,
    make_array_mapper,
    make_column_mapper,
)
from ...text_formatting import format_count
from ..components import format_mask_note, render_distinct_names
from ..number_formatting import format_number
from .style import (
    GRAY,
    NAN_COLOR,
    SERIES_COLORS,
    add_legend,
    create_panels,
    draw_placeholder,
    escape_plot_text,
    format_column_title,
    format_coverage_notes,
    format_legend_labels,
    format_non_finite_counts,
    format_undrawn_note,
    get_or_create_axes,
    get_text_color,
    hide_ticks,
    set_caption,
)
from .ticks import configure_value_axis

if TYPE_CHECKING:
    from ...analysis.comparison.two_runs import Comparison

MAX_BINS = 10_000
MAX_PANELS = 100
PANELS_PER_ROW = 5
PANEL_BINS = 24
# Counts are logarithmic if the tallest bar exceeds the median bar by this factor.
LOG_SCALE_RATIO = 50
LOG_SCALE_COLOR = SERIES_COLORS[3]


class PlotData(NamedTuple):
    """The values of a distribution: column `key` of `view`, unless `array` is given."""

    name: str
    notes: list[str]
    view: View
    key: Key
    array: Array | None = None

    @classmethod
    def from_column(cls, view: View, key: Key) -> PlotData:
        """Return the data of column `key`. Final scores are per context, including empty ones."""
        array = None
        if key is Field.SCORE and get_roles(view).scoring.final:
            scores = compute_context_scores(view)
            array = np.zeros(0) if scores is None else np.ma.compressed(scores)
            array = array.astype(np.float64) if array.dtype == object else array
        return cls(
            format_column_title(view, key), format_coverage_notes(view, key), view, key, array
        )

    def compute_distribution(self) -> Distribution:
        if self.array is None:
            return compute_distributions(self.view, [self.key])[self.key]
        return Distribution.from_values(self.array)


def plot_histogram(
    data: PlotData, by: str | None, bin_count: int, is_logarithmic: bool | None, ax: Axes | None
) -> Axes:
    validate_integer("bins", bin_count, 1, MAX_BINS)
    name, _, view, key, array = data
    values = make_column_mapper(view, key) if array is None or by else make_array_mapper(array)
    extent, sample = compute_extent_and_sample(values)
    bins = Bins.from_sample(extent, bin_count, sample, is_logarithmic)
    series = count_by_group(view, key, by, bins) if by else {"": count_in_bins(bins, values)}
    ax = get_or_create_axes(ax)
    if extent.finite:
        handles = _draw_series(
            ax, bins, series, log_counts=False if is_logarithmic is False else None
        )
        if by:
            add_legend(ax, handles, series)
        configure_value_axis(ax.xaxis, name, bins, extent)
        ax.set_ylabel("count (logarithmic)" if ax.get_yscale() == "log" else "count")
    _add_caption(ax, f"{name} by {by}" if by else name, data, extent)
    return ax


def plot_ecdf(data: PlotData, is_logarithmic: bool | None, ax: Axes | None) -> Axes:
    distribution, ax = data.compute_distribution(), get_or_create_axes(ax)
    if (extent := distribution.summary.extent).finite:
        bins = Bins.from_sample(extent, 40, distribution.get_sample(), is_logarithmic)
        positions = bins.to_coordinates(distribution.get_values())
        fractions = distribution.value_counts.counts.cumsum() / extent.finite
        ax.step(
            [positions[0], *positions],
            [0, *fractions],
            where="post",
            color=SERIES_COLORS[0],
            linewidth=1.8,
        )
        configure_value_axis(ax.xaxis, data.name, bins, extent)
        ax.set(ylim=(0, 1.02), ylabel="fraction at or below")
        ax.yaxis.set_major_formatter(PercentFormatter(1))
        ax.grid(axis="y", color=GRAY, alpha=0.2)
    _add_caption(ax, data.name, data, extent)
    return ax


def plot_grid(view: View, keys: Sequence[Key], axes: Any) -> Any:
    panels = _get_or_create_panels(len(keys), axes)
    distributions_by_key = compute_distributions(view, keys)
    titles = _format_panel_titles([format_column_title(view, key) for key in keys])
    for ax, key, title in zip(panels, keys, titles, strict=False):
        extent = distributions_by_key[key].summary.extent
        bins = Bins.from_sample(extent, PANEL_BINS, distributions_by_key[key].get_sample(), None)
        _draw_panel(
            ax, title, extent, bins, {"": distributions_by_key[key].count_in_bins(bins)}, None
        )
    notes = [format_mask_note(view)]
    if any(ax.get_yscale() == "log" for ax in panels[: len(keys)]):
        notes.append("The heights of purple bars are logarithmic.")
    if axes is None and (text := " ".join(notes).strip()):
        position = {"x": 0.01, "y": 0.005, "ha": "left"}
        panels[0].figure.supxlabel(escape_plot_text(text, 200), fontsize=8, color=GRAY, **position)
    return np.array(panels[: len(keys)])


def plot_drift(comparison: Comparison, count: int, axes: Any) -> Any:
    if not comparison.drift:
        raise UsageError("Cannot plot drift: the runs have no common feature with values.")
    drifts = comparison.drift[:count]
    # The two run names fit side by side only above two or more panels.
    rows, columns = (1, 2) if len(drifts) > 1 else (2, 1)
    panels = _get_or_create_panels(len(drifts), axes, legend_rows=rows)
    titles = _format_panel_titles([drift.name for drift in drifts])
    for ax, drift, title in zip(panels, drifts, titles, strict=False):
        frequencies = {
            run: counts / max(counts.sum(), 1)
            for run, counts in zip("ab", drift.counts, strict=True)
        }
        extents = drift.a.summary.extent, drift.b.summary.extent
        sides = [
            f"{run}: {format_non_finite_counts(extent)}"
            for run, extent in zip("ab", extents, strict=True)
            if extent.non_finite
        ]
        _draw_panel(
            ax, title, extents[0] + extents[1], drift.bins, frequencies, False, "; ".join(sides)
        )
    names = make_run_names(comparison.views)
    labels = [
        run if run == name else f"{run}: {name}" for run, name in zip("ab", names, strict=True)
    ]
    handles = [Patch(color=color) for color in SERIES_COLORS[:2]]
    if axes is None:
        options = {"frameon": False, "fontsize": 8.5, "labelcolor": get_text_color(panels[0])}
        panels[0].figure.legend(
            handles, format_legend_labels(labels), loc="upper left", ncols=columns, **options
        )
    else:
        add_legend(panels[len(drifts) - 1], handles, labels)
    return np.array(panels[: len(drifts)])


def _add_caption(ax: Axes, title: str, data: PlotData, extent: Extent) -> None:
    if not extent.finite:
        draw_placeholder(ax, "No value is finite." if extent.count else "There is no value.")
    set_caption(
        ax,
        escape_plot_text(title),
        [format_count(extent.finite, "value"), *data.notes, format_undrawn_note(extent)],
    )


def _format_panel_titles(names: list[str]) -> list[str]:
    spans = render_distinct_names(names, 32)
    return [escape_plot_text(spans[name].text) for name in names]


def _get_or_create_panels(count: int, axes: Any, legend_rows: int = 0) -> list[Axes]:
    if not 1 <= count <= MAX_PANELS:
        raise UsageError(f"A grid must have 1 to {MAX_PANELS} features, got {count:,}.")
    if axes is not None:
        if np.size(axes) < count:
            raise UsageError(f"ax must contain {count} axes, one per feature, got {np.size(axes)}.")
        return list(np.ravel(axes))
    return create_panels(count, min(count, PANELS_PER_ROW), 0.05 + 0.25 * legend_rows)


def _draw_panel(
    ax: Axes,
    title: str,
    extent: Extent,
    bins: Bins,
    series: Mapping[str, Array],
    log_counts: bool | None,
    non_finite_note: str = "",
) -> None:
    ax.set_title(title, loc="left", y=1, fontsize=8.5 if len(title) < 28 else 7.5)
    ax.spines["left"].set_visible(False)
    ax.tick_params(labelsize=7.5)
    if not extent.finite:
        draw_placeholder(ax, "no finite value")
    elif extent.min == extent.max:
        prefix = (
            "one value:" if extent.finite == 1 else "always" if extent.is_constant else "otherwise"
        )
        draw_placeholder(ax, f"{prefix} {format_number(extent.min)}")
    else:
        handles = _draw_series(ax, bins, series, log_counts)
        configure_value_axis(ax.xaxis, "", bins, extent, tick_count=4)
        ax.xaxis.label.set_fontsize(7)
        ax.xaxis.labelpad = 1
        if ax.get_yscale() == "log":
            handles[0].set_color(LOG_SCALE_COLOR)
        if extent.non_finite:
            bottom, top = ax.get_ylim()
            ax.set_ylim(top=top * ((top / bottom) ** 0.25 if bottom else 1.25))
        hide_ticks(ax.yaxis)
    if text := non_finite_note or format_non_finite_counts(extent):
        ax.text(
            1, 1, text, color=NAN_COLOR, fontsize=7.5, ha="right", va="top", transform=ax.transAxes
        )


def _draw_series(
    ax: Axes, bins: Bins, series: Mapping[str, Array], log_counts: bool | None
) -> list[Any]:
    """Draw one series as bars, or several as outlines that do not hide one another."""
    handles: list[Any] = []
    edges, all_counts = bins.edges, np.concatenate([np.zeros(1), *series.values()])
    for counts, color in zip(series.values(), SERIES_COLORS, strict=False):
        if len(series) == 1:
            inset = np.diff(edges) * (0.04 if len(bins) <= 100 else 0)
            step_edges = np.column_stack([edges[:-1] + inset, edges[1:] - inset]).ravel()
            heights = np.column_stack([counts, 0 * counts]).ravel()[:-1]
            handles.append(ax.stairs(heights, step_edges, fill=True, color=color))
        else:
            ax.stairs(counts, edges, fill=True, color=color, alpha=0.5 / len(series))
            handles.append(ax.stairs(counts, edges, color=color, linewidth=1.4))
    if len(bins) < 4 and not bins.knee:
        ax.margins(x=2 / len(bins) ** 2)
    nonzero_counts = all_counts[all_counts > 0]
    if (
        log_counts is None
        and nonzero_counts.size
        and nonzero_counts.max() > LOG_SCALE_RATIO * np.median(nonzero_counts)
    ):
        ax.set_yscale("log")
        ax.set_ylim(bottom=0.6)
        ax.yaxis.set_minor_formatter(NullFormatter())
    else:
        ax.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
        ax.set_ylim(0, None if nonzero_counts.size else 1)
    ax.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    return handles
