"""Distinguish the steps that a GradScaler skips from gradients that are non-finite at any scale."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np

from ...arrays.spec import Array
from ...core.index_columns import LOSS_SCALE, has_scalar_feature, read_index_columns
from ...core.trail import OriginEvent
from ...core.view import View
from ...stats.non_finite import get_event_subject, get_non_finite_events
from ...text_formatting import format_count
from .findings import Finding, Severity

# A GradScaler halves its scale at each skipped step, so this many steps span any useful scale.
MAX_CONSECUTIVE_SKIPS = 40
MIN_UNRECOVERED_SKIPS = 3


class ScaleOverflows(NamedTuple):
    is_skipped: Array
    """For each position, whether it belongs to a harmless skipped step."""
    unrecovered_count: int = 0
    """The number of consecutive skipped steps at the end of the log."""


def find_scale_overflows(view: View, suspect_tensors: Container[str]) -> ScaleOverflows:
    """Find the harmless overflows. `suspect_tensors` have infinities that are not a mask's."""
    events = get_non_finite_events(view)
    is_overflow = np.array([isinstance(e, OriginEvent) and e.is_scale_overflow for e in events])
    if not is_overflow.any():
        return ScaleOverflows(np.zeros(len(view), bool))
    index = read_index_columns(view)
    ordinals = index.step_ordinals
    event_steps = ordinals[index.get_positions([event.row for event in events])]
    is_suspect = [bool(e.nan_count) or get_event_subject(e) in suspect_tensors for e in events]
    faulty_steps = set(event_steps[~is_overflow & is_suspect].tolist())
    overflow_steps = np.setdiff1d(event_steps[is_overflow], list(faulty_steps))
    has_scale, all_steps = has_scalar_feature(view, LOSS_SCALE), set(ordinals.tolist())
    if has_scale:
        # An unrelated fault may follow an overflow, so require that the scale was exhausted.
        scales = np.ma.filled(view.get_column(LOSS_SCALE), 1).ravel()
        faulty_steps &= set(ordinals[scales < 1].tolist())
    skipped_steps, unrecovered_count = list[int](), 0
    for run in filter(
        len, np.split(overflow_steps, np.flatnonzero(np.diff(overflow_steps) > 1) + 1)
    ):
        is_last = run[-1] + 1 not in all_steps
        # Without a recorded scale, only recovery shows that a GradScaler was in use.
        is_persistent = run[-1] + 1 in faulty_steps or (is_last and not has_scale)
        if not is_persistent and len(run) <= MAX_CONSECUTIVE_SKIPS:
            skipped_steps += run.tolist()
            unrecovered_count = len(run) if is_last else 0
    return ScaleOverflows(np.isin(ordinals, skipped_steps), unrecovered_count)


def report_scale_overflows(view: View, overflows: ScaleOverflows) -> Finding:
    index, positions = read_index_columns(view), np.flatnonzero(overflows.is_skipped)
    step_count = len(np.unique(index.step_ordinals[positions]))
    first = index.format_step(index.find_first(positions))
    severity, remark = Severity.INFO, "A GradScaler skips such steps to find its loss scale."
    if overflows.unrecovered_count >= MIN_UNRECOVERED_SKIPS:
        severity = Severity.WARNING
        remark = f"The last {overflows.unrecovered_count} steps were all skipped."
    title = f"Scaled gradients overflowed in {format_count(step_count, 'step')}"
    return Finding(
        severity, "loss-scale", title, f"The first is {first}. {remark}", view[positions]
    )
