"""The layers of a watched model: heat maps over all steps, and the statistics of one step."""

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from ...arrays.spec import Array
from ...core.view import View, cache_per_view
from ...stats.layers import (
    GRADIENT_SUFFIX,
    STATISTIC_SUFFIXES,
    TensorStatistics,
    find_sampled_positions,
    get_features_by_tensor,
    get_summarized_tensors,
    group_tensors,
    read_losses,
    read_rms_table,
)
from ..colormap import BLANK, LEVELS, NAN, POSITIVE_INF
from ..components import format_omitted_count, render_distinct_names, render_number
from ..elements import (
    ColorRamp,
    Curve,
    Element,
    HeatMap,
    HoverData,
    Inline,
    Line,
    Paragraph,
    Span,
    Table,
    render_note,
)
from ..number_formatting import format_number
from ..pooling import reduce_blocks
from ..screen import get_row_limit
from .changes import ChangeTracker
from .layer_groups import group_repeated_blocks
from .step_axis import StepAxis, StepSeries

MAX_LABELED_ROWS = 40
MAX_TABLE_ROWS = 80
MAX_ROWS = 300
# The colors span this many powers of ten on each side of the median, so that a healthy model
# stays pale and one outlier does not wash out the rest.
MIN_DECADES, MAX_DECADES = 3, 5
# The loss axis is logarithmic if the maximum exceeds the median by this factor.
LOG_AXIS_RATIO = 20


class _LayerPanel(NamedTuple):
    heading: Paragraph
    heat_map: HeatMap


def render_layers(view: View, current: int | None = None) -> list[Element]:
    """Render the loss and the layers by step, and mark the observation at position `current`."""
    if not (panels := _build_panels(view)):
        return []
    axis, positions = _build_step_axis(view), find_sampled_positions(view)
    column = None if current is None else int(axis.find_columns(current))
    elements: list[Element] = []
    for heading, heat_map in panels:
        elements += [heading, heat_map._replace(marked_column=column)]
    if not len(positions):
        return elements
    if current is not None:
        has_nan = np.isnan(np.ma.filled(read_rms_table(view)[:, positions == current], 0))
        if has_nan.any() and not has_nan[group_tensors(view).outputs].any():
            elements.insert(
                0,
                render_note("This observation's NaNs are in the gradients or state, further down."),
            )
    text = f"Rows are in the order of the forward pass, and columns are {axis.noun}s."
    if any(str(label).endswith(".*") for panel in panels for label in panel.heat_map.rows):
        text += " The row of a block shows its largest tensor."
    series = StepSeries.from_positions(axis, positions)
    if len(series.starts) < len(positions):
        text += " A column of several observations shows the most extreme."
    if series.is_repeated.any():
        text += f" Finite statistics are repeated up to the next sampled {axis.noun}."
    return [*elements, render_note(text)]


def render_layer_statistics(changes: ChangeTracker, features: Container[str]) -> list[Element]:
    """Render a table row for each summarized tensor that has any of `features`."""
    observation = changes.observation
    features_by_tensor = get_features_by_tensor(observation.view)
    statistics = {
        tensor: TensorStatistics(*(observation.array(name).flat[0] for name in names))
        for tensor, names in features_by_tensor.items()
        if names[0] in observation and any(name in features for name in names)
    }
    # The tensors before the first NaN are more informative than those after it.
    tensors, limit = list(statistics), get_row_limit(MAX_TABLE_ROWS)
    first_nan = next((index for index, name in enumerate(tensors) if statistics[name].nans), 0)
    start = max(0, min(first_nan - limit // 2, len(tensors) - limit))
    spans_by_name = render_distinct_names(tensors[start : start + limit], 64)
    rows = [
        [[span], *_render_cells(statistics[name], features_by_tensor[name], changes)]
        for name, span in spans_by_name.items()
    ]
    elements: list[Element] = [Table(["tensor", *STATISTIC_SUFFIXES[:4], ""], rows, range(1, 5))]
    if omitted_statistics := [statistics[name] for name in tensors if name not in spans_by_name]:
        non_finite_count = sum(bool(entry.nans or entry.infs) for entry in omitted_statistics)
        elements.append(
            render_note(format_omitted_count(len(omitted_statistics), non_finite_count))
        )
    return elements if rows else []


def _render_cells(
    statistics: TensorStatistics, features: Sequence[str], changes: ChangeTracker
) -> list[Line]:
    *number_changes, nan_change, inf_change = map(changes.render_scalar_change, features)
    numbers: list[Line] = [
        change or ([] if statistics.nans else [render_number(value)])
        for value, change in zip(statistics, number_changes, strict=False)
    ]
    counts: list[Inline] = []
    for count, change, text in (
        (statistics.nans, nan_change, "NaN"),
        (statistics.infs, inf_change, "inf"),
    ):
        if count:
            previous = [span._replace(style="small picked") for span in change[:1]]
            counts += [*previous, Span(f"{count:,} {text}", f"badge {text.lower()}"), " "]
        elif change:
            counts += [*change, f" {text} "]
    return [*numbers, counts]


def _find_loss_positions(view: View) -> Array:
    losses = read_losses(view)
    return np.flatnonzero([] if losses is None else ~np.ma.getmaskarray(losses))


@cache_per_view
def _build_step_axis(view: View) -> StepAxis:
    positions = np.union1d(_find_loss_positions(view), find_sampled_positions(view))
    return StepAxis.from_positions(view, positions)


@cache_per_view
def _build_panels(view: View) -> list[_LayerPanel]:
    panels = [_build_loss_panel(view)] if len(_find_loss_positions(view)) > 1 else []
    panels += _build_tensor_panels(view)
    maps = [panel.heat_map for panel in panels]
    labels = [str(label) for heat_map in maps for label in heat_map.rows]
    labels += [label for m in maps if m.curve for label in (m.curve.top, m.curve.bottom)]
    length = max(map(len, labels), default=0)
    return [
        _LayerPanel(heading, heat_map._replace(shared_ruler_length=length))
        for heading, heat_map in panels
    ]


def _build_tensor_panels(view: View) -> list[_LayerPanel]:
    if not len(positions := find_sampled_positions(view)):
        return []
    groups = group_tensors(view)
    series = StepSeries.from_positions(_build_step_axis(view), positions)
    is_finite = np.isfinite(np.ma.filled(read_rms_table(view), 0))
    # Parameters get a panel only if their gradients do not already explain a non-finite value.
    is_state_hidden = is_finite[groups.state][:, is_finite[groups.parameter_gradients].all(0)].all()
    tensors_by_title = {
        "Outputs": groups.outputs,
        "Gradients of outputs": groups.output_gradients,
        "Gradients of parameters": groups.parameter_gradients,
        "Parameters and buffers": [] if is_state_hidden else groups.state,
    }
    titles = filter(tensors_by_title.get, tensors_by_title)
    return [_build_panel(view, title, tensors_by_title[title], series) for title in titles]


def _build_loss_panel(view: View) -> _LayerPanel:
    series = StepSeries.from_positions(_build_step_axis(view), _find_loss_positions(view))
    all_losses = read_losses(view)
    assert all_losses is not None
    losses = np.ma.compressed(all_losses)
    is_finite = np.isfinite(losses)
    finite = losses[is_finite] if is_finite.any() else np.zeros(1)
    low, high = finite.min(), finite.max()
    is_logarithmic = low > 0 and high > LOG_AXIS_RATIO * np.median(finite)
    transform = np.log if is_logarithmic else np.asarray
    with np.errstate(all="ignore"):
        heights = (transform(losses) - transform(low)) / (transform(high) - transform(low))
        heights = np.where(is_finite, heights if low < high else 0.5, np.nan)
        sums = series.reduce_columns(np.nan_to_num(heights), np.add)
        means = sums / series.reduce_columns(is_finite.astype(np.int64), np.add)
    lows, highs = (series.reduce_columns(heights, reduction) for reduction in (np.fmin, np.fmax))
    shades = series.reduce_columns(_encode_shades(losses, np.zeros(len(losses))), np.maximum)
    shades[series.find_blank_cells(shades)] = BLANK
    for column_heights in lows, highs, means:
        column_heights[series.is_before_first] = np.nan

    def probe(_: int, column: int) -> str:
        values = losses[series.get_indices(column)]
        return f"{series.format_column(column)}: {_format_range(values)}"

    def get_hover_data() -> HoverData:
        statistic = "value" if len(losses) == len(series.starts) else "maximum"
        return series.build_hover_data(
            ["loss"], statistic, series.reduce_columns(losses, np.maximum)[None]
        )

    curve = Curve(lows, highs, means, format_number(low), format_number(high), None)
    legend = [Span("logarithmic ", "muted")] * bool(is_logarithmic) + _render_badges(shades)
    heading = Paragraph([[Span("Loss", "strong")], *filter(None, [legend])], "section")
    heat_map = HeatMap(shades[None], [""], series.axis.labels, probe, get_hover_data, curve=curve)
    return _LayerPanel(heading, heat_map)


def _build_panel(view: View, title: str, tensors: list[int], series: StepSeries) -> _LayerPanel:
    """Build a heat map whose color is the distance from the median RMS, in powers of ten."""
    all_names, table = get_summarized_tensors(view), read_rms_table(view)[tensors]
    names, label_limit = [all_names[number] for number in tensors], get_row_limit(MAX_LABELED_ROWS)
    groups = group_repeated_blocks([n.removesuffix(GRADIENT_SUFFIX) for n in names], label_limit)
    members, filled_table = list(groups.values()), np.ma.filled(table, -1)
    rms = np.array([filled_table[rows].max(0) for rows in members])
    is_missing = rms < 0
    with np.errstate(divide="ignore", invalid="ignore"):
        powers = np.log10(np.abs(rms))
    finite_powers = powers[np.isfinite(powers) & ~is_missing]
    center = round(float(np.median(finite_powers))) if finite_powers.size else 0
    max_distance = np.ceil(np.abs(finite_powers - center).max(initial=0))
    decades = int(np.clip(max_distance, MIN_DECADES, MAX_DECADES))
    shades = _encode_shades(rms, np.where(is_missing, 0, (powers - center) / decades))
    row_stride = -(-len(members) // MAX_ROWS)

    def pool(values: Array, reduction: np.ufunc) -> Array:
        return reduce_blocks(series.reduce_columns(values, reduction), [row_stride, 1], reduction)

    def probe(row: int, column: int) -> str:
        rows = [index for group in members[row * row_stride :][:row_stride] for index in group]
        cell = np.ix_(rows, series.get_indices(column))
        max_row = rows[int(filled_table[cell].max(1).argmax())]
        values = np.ma.compressed(table[max_row, series.get_indices(column)])
        return f"{names[max_row]}, {series.format_column(column)}: {_format_range(values)}"

    def get_hover_data() -> HoverData:
        maximums = pool(rms, np.maximum)
        suffix = f" and up to {row_stride - 1} more" if row_stride > 1 else ""
        row_names = [name + suffix for name in list(groups)[::row_stride]]
        statistic = "RMS" if len(maximums) * len(series.starts) == table.size else "maximum RMS"
        return series.build_hover_data(row_names, statistic, np.ma.masked_less(maximums, 0))

    min_shades, max_shades = pool(shades, np.minimum), pool(shades, np.maximum)
    pooled_shades = np.where(max_shades >= -min_shades, max_shades, min_shades)
    pooled_shades[series.find_blank_cells(pooled_shades) | pool(is_missing, np.logical_and)] = BLANK
    ramp: Line = [
        f"≤ 1e{center - decades} ",
        ColorRamp(-LEVELS, LEVELS),
        f" ≥ 1e{center + decades}",
    ]
    legend = [Span("root mean square ", "muted"), *ramp, *_render_badges(shades)]
    labels = [span.text for span in render_distinct_names(list(groups)[::row_stride], 40).values()]
    row_labels = labels if len(labels) <= label_limit else ()
    columns = series.axis.labels
    heat_map = HeatMap(pooled_shades, labels, columns, probe, get_hover_data, row_labels=row_labels)
    return _LayerPanel(Paragraph([[Span(title, "strong")], legend], "section"), heat_map)


def _encode_shades(values: Array, intensities: Array) -> Array:
    """Return shades for `intensities` from -1 to 1, or the special shade of a non-finite value."""
    shades = np.round(np.clip(np.nan_to_num(intensities), -1, 1) * LEVELS).astype(np.int8)
    shades[np.isinf(values)], shades[np.isnan(values)] = POSITIVE_INF, NAN
    return np.asarray(shades)


def _render_badges(shades: Array) -> list[Span]:
    badges = {POSITIVE_INF: Span("inf", "badge inf"), NAN: Span("NaN", "badge nan")}
    return [span for shade in badges if shade in shades for span in (Span(" "), badges[shade])]


def _format_range(values: Array) -> str:
    if not values.size:
        return "not recorded"
    return " … ".join(dict.fromkeys(map(format_number, (values.min(), values.max()))))
