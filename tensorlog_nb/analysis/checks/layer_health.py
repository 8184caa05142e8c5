"""Warnings about a watched model's layers whose values are still finite."""

from collections.abc import Iterator

import numpy as np

from ...arrays.spec import Array
from ...core.index_columns import read_index_columns
from ...core.view import View, cache_per_view
from ...stats.layers import (
    GRADIENT_SUFFIX,
    find_sampled_positions,
    get_feature_names,
    get_summarized_tensors,
    group_tensors,
    read_rms_table,
    read_statistic_table,
)
from ...text_formatting import format_count, format_list, truncate_text
from .causes import format_module_name
from .findings import Finding, Severity

# Zero-initialized layers, as in LoRA, have zero outputs and gradients for a step or two.
PERSISTENT_STEP_COUNT = 5
MAX_DEPTH_RATIO = 1e5
MIN_WEIGHT_COUNT = 4
MAX_GROWTH_RATIO = 100
GROWTH_LAG_STEP_COUNT = 10
FLOAT16_MAX = 65504
FLOAT16_THRESHOLD = 2**15
# An attention mask adds the float16 minimum to finite scores.
FLOAT16_MASK_LEVEL = -60_000


def check_layers(view: View) -> Iterator[Finding]:
    """Yield at most one warning of each kind."""
    findings_by_kind: dict[str, Finding] = {}
    for columns in find_training_columns(view):
        # A dead layer also explains the zero gradients before it.
        findings = (
            _check_dead_layers(view, columns) or _check_gradient_depth(view, columns),
            _check_gradient_growth(view, columns),
        )
        for finding in filter(None, findings):
            findings_by_kind.setdefault(finding.kind, finding)
    yield from findings_by_kind.values()
    yield from _check_float16_range(view)


@cache_per_view
def find_training_columns(view: View) -> list[Array]:
    """Return, per file, the table column of each sampled step with finite gradients."""
    if not len(positions := find_sampled_positions(view)):
        return []
    groups, index = group_tensors(view), read_index_columns(view)
    gradients = read_rms_table(view)[groups.output_gradients + groups.parameter_gradients]
    is_finite = np.isfinite(np.ma.filled(gradients, 0)).all(0)
    columns = np.flatnonzero(is_finite & ~np.ma.getmaskarray(gradients).all(0))
    # In descending order of rows, `np.unique` selects the last micro-batch of each step.
    columns = columns[index.rows[positions[columns]].argsort()[::-1]]
    file_numbers = view.get_file_numbers(index.rows[positions[columns]])
    parts = filter(len, np.split(columns, np.flatnonzero(np.diff(file_numbers)) + 1)[::-1])
    return [p[np.unique(index.step_ordinals[positions[p]], return_index=True)[1]] for p in parts]


def get_layer_outputs(view: View) -> list[int]:
    """Return the indices of the output tensors, without those that are named as a loss."""
    names = get_summarized_tensors(view)
    return [n for n in group_tensors(view).outputs if "loss" not in names[n].lower()]


def format_column_step(view: View, column: int) -> str:
    return read_index_columns(view).format_step(int(find_sampled_positions(view)[column]))


def _check_dead_layers(view: View, columns: Array) -> Finding | None:
    names = get_summarized_tensors(view)
    gradient_names = {names[number] for number in group_tensors(view).output_gradients}
    # A tensor outside the autograd graph, such as a mask, may be zero by design.
    tensors = [n for n in get_layer_outputs(view) if names[n] + GRADIENT_SUFFIX in gradient_names]
    is_zero = _read_rms(view, tensors, columns) == 0
    zero_counts = np.logical_and.accumulate(is_zero[:, ::-1], axis=1).sum(1)
    if not len(dead_indices := np.flatnonzero(zero_counts >= PERSISTENT_STEP_COUNT)):
        return None
    dead_tensors = [tensors[index] for index in dead_indices]
    dead_columns = columns[-zero_counts[dead_indices[0]] :]
    explanation = f"Its output is all zeros from {format_column_step(view, dead_columns[0])} on."
    if dead_tensors[1:]:
        explanation += f" Also zero: {format_list([names[n] for n in dead_tensors[1:]], limit=3)}."
    title = f"Dead layer: {format_module_name(names[dead_tensors[0]])}"
    return _make_warning(view, "dead-layer", title, explanation, dead_tensors, dead_columns)


def _check_gradient_depth(view: View, columns: Array) -> Finding | None:
    """Compare the weight gradients of the first layers with those of the last layers."""
    names, columns = get_summarized_tensors(view), columns[-PERSISTENT_STEP_COUNT:]
    weights = [n for n in group_tensors(view).parameter_gradients if "weight" in names[n]]
    rms = _read_rms(view, weights, columns)
    is_complete = ~np.isnan(rms).any(1)
    tensors, rms = np.array(weights, np.int64)[is_complete].tolist(), rms[is_complete]
    if len(tensors) < MIN_WEIGHT_COUNT:
        return None
    first, last = rms[: max(2, len(rms) // 10)], np.median(rms[-(len(rms) // 4) :], axis=0)
    may_be_initial_zeros = len(columns) < PERSISTENT_STEP_COUNT and not (first.all() and last.all())
    if may_be_initial_zeros:
        return None
    if (first * MAX_DEPTH_RATIO < last).all():
        kind, verb = "vanishing-gradients", "vanish"
    elif (first > np.maximum(last * MAX_DEPTH_RATIO, 1)).all():
        kind, verb = "exploding-gradients", "explode"
    else:
        return None
    explanation = (
        f"In {format_column_step(view, columns[-1])}, the RMS of "
        f"{truncate_text(names[tensors[0]])} "
        f"is {first[0, -1]:.2g}, against {last[-1]:.2g} in the last layers."
    )
    title = f"Gradients {verb} toward the first layers"
    return _make_warning(view, kind, title, explanation, tensors[: len(first)], columns)


def _check_gradient_growth(view: View, columns: Array) -> Finding | None:
    """Compare the largest parameter gradient with its maximum over earlier steps."""
    tensors = group_tensors(view).parameter_gradients
    rms = np.nan_to_num(_read_rms(view, tensors, columns))
    max_rms, steps = rms.max(0, initial=0), np.arange(len(columns))
    # The lag keeps gradual growth from raising its own baseline.
    baseline_ends = np.maximum(steps - GROWTH_LAG_STEP_COUNT, np.minimum(steps // 2, 4))
    baselines = np.maximum.accumulate(max_rms)[baseline_ends]
    is_large = (max_rms > np.maximum(baselines * MAX_GROWTH_RATIO, 1)) & (baselines > 0)
    # One hard batch is not an explosion: it must last for two steps, or be the last finite step.
    if not len(onsets := np.flatnonzero(is_large & np.append(is_large[1:], True))):
        return None
    onset = onsets[0]
    tensor = tensors[rms[:, onset].argmax()]
    explanation = (
        f"The RMS of {truncate_text(get_summarized_tensors(view)[tensor])} is "
        f"{max_rms[onset]:.2g}. "
        f"Up to {format_column_step(view, columns[baseline_ends[onset]])}, no parameter's "
        f"gradient exceeded {baselines[onset]:.2g}."
    )
    title = f"Gradients explode in {format_column_step(view, columns[onset])}"
    return _make_warning(
        view, "exploding-gradients", title, explanation, [tensor], columns[is_large]
    )


def _check_float16_range(view: View) -> Iterator[Finding]:
    infos = view.metadata.features
    tensors = [
        number
        for number, feature in enumerate(get_feature_names(view, "max"))
        if feature in infos and infos[feature].original_type == "float16"
    ]
    if not tensors:
        return
    minima, maxima = (
        np.ma.filled(read_statistic_table(view, s, tensors), 0) for s in ("min", "max")
    )
    magnitudes = np.maximum(maxima, np.where(minima > FLOAT16_MASK_LEVEL, -minima, 0))
    is_near = (magnitudes > FLOAT16_THRESHOLD) & np.isfinite(magnitudes)
    if not len(columns := np.flatnonzero(is_near.any(0))):
        return
    times = read_index_columns(view).times[find_sampled_positions(view)[columns]]
    column = int(columns[times.argmin()])
    first = is_near[:, column].argmax()
    affected_tensors = np.array(tensors)[is_near.any(1)].tolist()
    name = format_module_name(get_summarized_tensors(view)[tensors[first]])
    explanation = (
        f"It reaches {magnitudes[first, column]:,.0f} in {format_column_step(view, column)}, and "
        f"the float16 maximum is {FLOAT16_MAX:,}."
    )
    if affected_tensors[1:]:
        explanation += f" {format_count(len(affected_tensors), 'tensor')} exceed half of that."
    title = f"Values near float16 overflow in {name}"
    yield _make_warning(view, "float16-range", title, explanation, affected_tensors, columns, "max")


def _read_rms(view: View, tensors: list[int], columns: Array) -> Array:
    """Return the RMS of `tensors` in `columns`, with NaN where it was not recorded."""
    return np.asarray(np.ma.filled(read_rms_table(view)[tensors][:, columns], np.nan))


def _make_warning(
    view: View,
    kind: str,
    title: str,
    explanation: str,
    tensors: list[int],
    columns: Array,
    statistic: str = "rms",
) -> Finding:
    names, observations = get_feature_names(view, statistic), find_sampled_positions(view)[columns]
    features = [names[number] for number in tensors]
    return Finding(Severity.WARNING, kind, title, explanation, view[observations], features)
