"""A histogram with adjustable bins and a selectable range."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import ipywidgets
import numpy as np

from ..arrays.extent import Extent
from ..arrays.spec import Array
from ..render.components import render_extent
from ..render.elements import Line, Paragraph, Span, render_note
from ..render.html.markup import Markup, build_tag
from ..render.number_formatting import format_exact_number, format_number
from ..stats.histogram import Bins
from ..stats.sketches import ValueMapper, compute_extent_and_sample, count_in_bins
from .controls import ControlFactory
from .viewport import Frame

TICK_COUNT = 6


class BinningOptions(NamedTuple):
    bins: int = 40
    log_values: bool = False
    log_counts: bool = False


@dataclass(frozen=True, eq=False)
class BinRange:
    """Consecutive bins. It keeps its value range when the histogram is rebinned."""

    bins: Bins
    extent: Extent
    first: int
    stop: int

    def contains_values(self, values: Array) -> Array:
        """Return a mask. The outer bins are unbounded, so they cover new extremes of a log."""
        bin_indices = self.bins.get_bin_indices(values)
        return np.asarray(
            np.isfinite(values) & (bin_indices >= self.first) & (bin_indices < self.stop)
        )

    def get_bin_indices(self, bins: Bins) -> range:
        """Return the indices of the `bins` whose center is in this range."""
        if bins is self.bins:
            return range(self.first, self.stop)
        centers = (bins.edges[:-1] / 2 + bins.edges[1:] / 2) * bins.unit
        centers = (centers + (bins.origin - self.bins.origin)) / self.bins.unit
        bin_indices = self.bins.edges[1:-1].searchsorted(centers, "right")
        return range(*bin_indices.searchsorted([self.first, self.stop]).tolist())

    @property
    def label(self) -> str:
        ends = (
            _format_edge(self.bins, self.extent, self.first),
            _format_edge(self.bins, self.extent, self.stop, 1),
        )
        return " to ".join(dict.fromkeys(ends))


@dataclass(eq=False)
class BinnedValues:
    """The histogram of a set of values, with the latest bins and counts cached."""

    values: ValueMapper
    _bins: dict[tuple[int, bool], Bins] = field(default_factory=dict)
    _counts: dict[Bins, Array] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.extent, self._sample = compute_extent_and_sample(self.values)

    def get_bins(self, binning: BinningOptions) -> Bins:
        if (key := (binning.bins, binning.log_values)) not in self._bins:
            self._bins = {key: Bins.from_sample(self.extent, key[0], self._sample, key[1])}
        return self._bins[key]

    def get_counts(self, bins: Bins) -> Array:
        if bins not in self._counts:
            self._counts = {bins: count_in_bins(bins, self.values)}
        return self._counts[bins]

    def make_range(self, binning: BinningOptions, first: int, stop: int) -> BinRange | None:
        """Return the bins from `first` to `stop`, or None if that is all of them."""
        bins = self.get_bins(binning)
        return BinRange(bins, self.extent, first, stop) if stop - first < len(bins) else None

    def make_range_from_drag(self, binning: BinningOptions, *fractions: float) -> BinRange | None:
        first, last = sorted(int(fraction * len(self.get_bins(binning))) for fraction in fractions)
        return self.make_range(binning, first, last + 1)

    def render_frame(
        self,
        title: Line,
        binning: BinningOptions,
        selected_range: BinRange | None,
        current: Array | None = None,
        subset: BinnedValues | None = None,
    ) -> Frame:
        """Render the chart, marking the bins of `current`. With `subset`, count only that."""
        bins, source = self.get_bins(binning), subset or self
        count = [Span(f"{source.extent.count:,} values", "muted")]
        heading = Paragraph([title, count, render_extent(source.extent)])
        if not source.extent.finite:
            return [heading]
        marked_bins = set() if current is None else set(bins.count(current).nonzero()[0].tolist())
        selected_bins = selected_range.get_bin_indices(bins) if selected_range else range(len(bins))
        chart = self._render_chart(
            bins, source.get_counts(bins), binning.log_counts, marked_bins, selected_bins
        )
        hint = "Drag across the bars to select a range."
        if marked_bins:
            hint += " Orange marks the current values."
        return [heading, chart, self._render_axis(bins), render_note(hint)]

    def _render_chart(
        self,
        bins: Bins,
        counts: Array,
        log_counts: bool,
        marked_bins: set[int],
        selected_bins: range,
    ) -> Markup:
        def render_bin(bin_index: int, height: float) -> Markup:
            style = "bar current-bar" if bin_index in marked_bins else "bar"
            style = style if bin_index in selected_bins else f"{style} unchosen"
            bar = build_tag("div", style, css=f"height:{height:.1f}%")
            label = BinRange(bins, self.extent, bin_index, bin_index + 1).label
            title = f"{label}: {counts[bin_index]:,}"
            return build_tag(
                "div", "bin current-bin" if bin_index in marked_bins else "bin", bar, title=title
            )

        sizes = np.log1p(counts) if log_counts else counts
        heights = np.maximum(sizes / sizes.max() * 100, counts > 0).tolist()
        columns = map(render_bin, range(len(bins)), heights, strict=False)
        top = build_tag("div", "caption", f"{counts.max():,}")
        return build_tag("div", "", top, build_tag("div", "chart", *columns, class_="tl-chart"))

    def _render_axis(self, bins: Bins) -> Markup:
        starts = range(0, len(bins), -(-len(bins) // TICK_COUNT))
        widths = np.diff([*starts, len(bins)]) * 100 / len(bins)
        labels = (
            build_tag(
                "span",
                "column-tick",
                _format_edge(bins, self.extent, bin_index),
                css=f"width:{width:.4g}%",
            )
            for bin_index, width in zip(starts, widths, strict=True)
        )
        return build_tag("div", "column-ruler small", *labels)


def _format_edge(bins: Bins, extent: Extent, bin_index: int, decrement: int = 0) -> str:
    """Format the lower edge of a bin. `decrement` is subtracted from an integer edge."""
    edge = bins.edges[bin_index] * bins.unit
    if extent.finite and extent.min.dtype.kind != "f":
        return str(bins.origin + int(np.ceil(edge)) - decrement)
    return format_exact_number(bins.origin + edge) if bins.origin else format_number(edge)


class BinningControls:
    def __init__(
        self,
        controls: ControlFactory,
        update_state: Callable[..., None],
        select_bins: Callable[..., Any],
    ) -> None:
        """Create controls for `state.binning`. `select_bins` takes the state, first and stop."""
        self._controls = controls

        def make_control(widget_class: Any, role: str, option: str, **traits: Any) -> Any:
            def set_option(state: Any, value: Any) -> Any:
                return replace(state, binning=state.binning._replace(**{option: value}))

            label = option.replace("_", " ")
            return controls.make_widget(
                widget_class,
                role,
                lambda value: update_state(set_option, value),
                description=label,
                **traits,
            )

        self._settings = [
            make_control(ipywidgets.IntSlider, "axis bins", "bins", min=2),
            make_control(ipywidgets.Checkbox, "log-values", "log_values", indent=False),
            make_control(ipywidgets.Checkbox, "log-counts", "log_counts", indent=False),
        ]
        self._range = controls.make_widget(
            ipywidgets.IntRangeSlider,
            "extra-wide range",
            lambda ends: update_state(select_bins, *ends),
            description="range",
            readout=False,
            continuous_update=False,
        )
        self.widgets = [*self._settings, self._range]

    def sync_controls(
        self, distribution: BinnedValues, binning: BinningOptions, selected_range: BinRange | None
    ) -> None:
        for widget, value in zip(self._settings, binning, strict=True):
            self._controls.set_traits(widget, value=value)
        bins = distribution.get_bins(binning)
        selected_bins = selected_range.get_bin_indices(bins) if selected_range else range(len(bins))
        self._controls.set_traits(
            self._range, max=len(bins), value=(selected_bins.start, selected_bins.stop)
        )
