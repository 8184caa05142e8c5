"""Detect spikes of the training loss, and find the layer whose values changed first."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...arrays.spec import Array
from ...core.index_columns import LOSS, read_index_columns
from ...core.view import View
from ...stats.layers import (
    find_sampled_positions,
    get_summarized_tensors,
    group_tensors,
    read_losses,
    read_rms_table,
)
from ...text_formatting import format_count
from .causes import format_module_name
from .findings import Finding, Severity
from .layer_health import find_training_columns, format_column_step, get_layer_outputs

WINDOW_STEP_COUNT = 50
WINDOW_STRIDE = 10
# In units of the range between the 10% and 90% quantiles: about 8 standard deviations.
MIN_SPREAD_MULTIPLE = 3
MIN_RELATIVE_RISE = 0.25
MIN_PROGRESS_LOST = 0.1
SUSTAINED_STEP_COUNT = 3
ISOLATED_PEAK_RATIO = 3

BASELINE_SAMPLE_COUNT, MIN_BASELINE_SAMPLE_COUNT = 20, 3
LEAD_IN_SAMPLE_COUNT = 5
MIN_LAYER_RATIO = 1.5


def check_loss_spikes(view: View) -> Iterator[Finding]:
    """Yield a warning for the first run that has a spike. The ranks of a run are averaged."""
    if (losses := read_losses(view)) is None:
        return
    index, values = read_index_columns(view), np.ma.filled(losses, np.nan)
    positions = np.flatnonzero(np.isfinite(values))
    positions = positions[index.step_ordinals[positions].argsort(kind="stable")]
    run_numbers = view.get_file_numbers(index.rows[positions]) * (not index.is_distributed)
    for run in filter(len, np.split(positions, np.flatnonzero(np.diff(run_numbers)) + 1)):
        starts = np.flatnonzero(np.diff(index.step_ordinals[run], prepend=-1))
        counts = np.diff(starts, append=len(run))
        step_losses = np.add.reduceat(values[run] / counts.repeat(counts), starts)
        is_spike, medians = flag_spikes(step_losses)
        if not len(spike_steps := np.flatnonzero(is_spike)):
            continue
        first = spike_steps[0]
        step_positions = run[starts[first] :][: counts[first]]
        position = int(step_positions[values[step_positions].argmax()])
        # Steps within one window belong to one spike.
        spikes = np.split(spike_steps, np.flatnonzero(np.diff(spike_steps) > WINDOW_STEP_COUNT) + 1)
        sentences = [
            f"It rose from about {medians[first]:.3g} to {step_losses[spikes[0]].max():.3g}.",
            _describe_first_change(view, int(index.step_ordinals[position])),
            f"{format_count(len(spikes), 'spike')} occur in all." if spikes[1:] else "",
        ]
        title = f"The loss spikes in {index.format_step(position)}"
        explanation, observations = " ".join(filter(None, sentences)), run[is_spike.repeat(counts)]
        yield Finding(
            Severity.WARNING, "loss-spike", title, explanation, view[observations], [LOSS]
        )
        return


def flag_spikes(losses: Array) -> tuple[Array, Array]:
    """Return whether each step is part of a spike, and the median loss of the preceding window."""
    padded_losses = np.append(np.full(WINDOW_STEP_COUNT, np.nan), losses[:-1])
    windows = np.sort(sliding_window_view(padded_losses, WINDOW_STEP_COUNT)[::WINDOW_STRIDE])
    last_indices = np.maximum(np.count_nonzero(~np.isnan(windows), axis=1) - 1, 0)
    indices = np.round(np.outer(last_indices, [0.1, 0.5, 0.9])).astype(np.int64)
    window_numbers = np.arange(len(losses)) // WINDOW_STRIDE
    low, median, high = np.take_along_axis(windows, indices, 1)[window_numbers].T
    peak = np.maximum.accumulate(losses)[np.maximum(window_numbers * WINDOW_STRIDE - 1, 0)]
    with np.errstate(all="ignore"):
        margins = [
            MIN_SPREAD_MULTIPLE * (high - low),
            MIN_RELATIVE_RISE * np.abs(median),
            # Near convergence, a tiny loss fluctuates by large factors without harm.
            MIN_PROGRESS_LOST * (np.median(losses[:SUSTAINED_STEP_COUNT]) - median),
        ]
        is_high = losses > median + np.max(margins, axis=0)
        # A hard batch raises the loss for one step, but rarely far above every earlier loss.
        is_extreme = losses > peak + (ISOLATED_PEAK_RATIO - 1) * np.abs(peak)
    padded_flags = np.append(is_high, np.zeros(SUSTAINED_STEP_COUNT - 1, bool))
    is_sustained = sliding_window_view(padded_flags, SUSTAINED_STEP_COUNT).all(1)
    return is_sustained | (is_high & is_extreme), median


def _describe_first_change(view: View, spike_ordinal: int) -> str:
    """Name the first tensor whose RMS left its earlier range and stayed out until the spike."""
    ordinals = read_index_columns(view).step_ordinals[find_sampled_positions(view)]
    tensors = sorted(get_layer_outputs(view) + group_tensors(view).state)
    changes, is_compared = list[tuple[int, int, int, float]](), False
    for columns in find_training_columns(view):
        end = int(ordinals[columns].searchsorted(spike_ordinal))
        if end == len(columns) or end < MIN_BASELINE_SAMPLE_COUNT:
            continue
        start = max(end - LEAD_IN_SAMPLE_COUNT, MIN_BASELINE_SAMPLE_COUNT)
        recent_columns, is_compared = columns[start : end + 1], True
        table = read_rms_table(view)[tensors]
        with np.errstate(all="ignore"):
            baseline = np.log(
                np.ma.filled(table[:, columns[:start][-BASELINE_SAMPLE_COUNT:]], np.nan)
            )
            shifts = (
                np.log(np.ma.filled(table[:, recent_columns], np.nan))
                - np.median(baseline, 1)[:, None]
            )
            limits = np.maximum(2 * np.ptp(baseline, axis=1), np.log(MIN_LAYER_RATIO))
        durations = np.logical_and.accumulate(np.abs(shifts)[:, ::-1] > limits[:, None], 1).sum(1)
        if durations.any():
            row, duration = durations.argmax(), durations.max()
            column, ratio = recent_columns[-duration], np.exp(shifts[row, -duration])
            changes.append((ordinals[column], tensors[row], column, ratio))
    if not changes:
        return "No layer's RMS changed with it in the sampled steps." if is_compared else ""
    ordinal, tensor, column, ratio = min(changes)
    name, step = get_summarized_tensors(view)[tensor], format_column_step(view, column)
    change = f"{format_module_name(name)}, to {ratio:.2g} times its usual RMS"
    if ordinal > spike_ordinal:
        return f"In the next sample, {step}, the first layer to have changed is {change}."
    return f"The first to change was {change}, in {step}."
