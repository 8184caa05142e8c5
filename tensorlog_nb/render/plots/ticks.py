"""Configuration of a value axis, with at least two ticks and a label that states its scale."""

import math

import numpy as np
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from ...arrays.extent import Extent
from ...stats.histogram import Bins
from ..number_formatting import format_exact_number
from .style import escape_plot_text


def configure_value_axis(
    axis: Axis, name: str, bins: Bins, extent: Extent, *, tick_count: int = 8
) -> None:
    """Label `axis` for values drawn in the coordinates of `bins`, with about `tick_count` ticks."""
    label = escape_plot_text(name)
    if extent.min is None:
        axis.set_label_text(label)
    elif extent.min == extent.max:
        axis.set_ticks(
            bins.to_coordinates(np.array([extent.min])), [format_exact_number(extent.min)]
        )
        axis.set_label_text(label)
    else:
        if bins.origin:
            label = (
                f"{label or 'value'} {'−' if bins.origin > 0 else '+'} "
                f"{format_exact_number(abs(bins.origin))}"
            )
        if bins.unit != 1:
            label = f"{label or 'value'}, in units of {bins.unit:g}"
        if bins.knee:
            label = f"{label} (logarithmic)" if label else "logarithmic"
            _set_symlog_ticks(axis, bins, tick_count)
        else:
            _set_linear_ticks(axis, bins, extent, tick_count)
        axis.set_label_text(label)


def _set_linear_ticks(axis: Axis, bins: Bins, extent: Extent, tick_count: int) -> None:
    is_integer = extent.min.dtype.kind != "f"
    low, high = bins.to_coordinates(np.array([extent.min, extent.max])).tolist()
    if is_integer and high - low <= tick_count + 1:
        axis.set_ticks(np.arange(low, high + 1))
    else:
        steps = [1, 2, 5, 10]
        axis.set_major_locator(
            MaxNLocator(tick_count, steps=steps, integer=is_integer, min_n_ticks=2)
        )
    axis.set_major_formatter(FuncFormatter(lambda value, _: _format_tick(value, high - low)))


def _set_symlog_ticks(axis: Axis, bins: Bins, tick_count: int) -> None:
    ax, is_horizontal = axis.axes, axis is axis.axes.xaxis
    (ax.set_xscale if is_horizontal else ax.set_yscale)("symlog", linthresh=bins.knee, linscale=0.6)
    # Margins computed on the linear scale would be entire decades here.
    scale = axis.get_transform()
    low, high = scale.transform(bins.edges[[0, -1]])
    margin = (high - low) * 0.04
    limits = scale.inverted().transform([low - margin, high + margin])
    (ax.set_xlim if is_horizontal else ax.set_ylim)(*limits)
    positions_by_tick: dict[float, float] = {}
    for multiples in [1], [5, 2], [3, 4, 6, 7, 8, 9]:
        values = _list_tick_candidates(bins, multiples, *limits)
        for value, position in zip(values, scale.transform(values).tolist(), strict=True):
            if all(
                abs(position - other) > (high - low) / (tick_count + 2)
                for other in positions_by_tick.values()
            ):
                positions_by_tick[value] = position
        if len(positions_by_tick) > 2:
            break
    axis.set_ticks(sorted(positions_by_tick) if len(positions_by_tick) > 1 else bins.edges[[0, -1]])
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: _format_tick(value, 10 * abs(value))))


def _list_tick_candidates(bins: Bins, multiples: list[int], low: float, high: float) -> list[float]:
    """Return 0 and then round numbers by decreasing magnitude, so both ends get a tick."""
    max_exponent = math.floor(math.log10(max(-low, high)))
    min_exponent = round(math.log10(bins.knee or 1))
    magnitudes = [
        multiple * 10.0**power
        for power in range(max_exponent, min_exponent - 1, -1)
        for multiple in multiples
    ]
    numbers = [0, *(number for magnitude in magnitudes for number in (-magnitude, magnitude))]
    return [number for number in numbers if low <= number <= high]


def _format_tick(value: float, span: float) -> str:
    """Format `value` with enough digits to distinguish the ticks of an axis of length `span`."""
    if abs(value) <= span * 1e-9:
        return "0"
    digits = 4 + max(0, math.ceil(math.log10(abs(value) / span)))
    suffix = ""
    if max(span, abs(value) / 100) >= 1e4 and 1e3 <= abs(value) < 1e12:
        power = int(math.log10(abs(value))) // 3
        value, suffix = value / 1000**power, "kMG"[power - 1]
    text = f"{value:.{digits}g}{suffix}"
    return text.replace("e+0", "e").replace("e+", "e").replace("e-0", "e-").replace("-", "−")
