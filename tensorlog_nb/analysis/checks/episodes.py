"""Checks of outcomes, and of the lengths that contexts have in the whole log."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ...arrays.spec import Array
from ...core.advisors import get_advisors, get_roles
from ...core.catalog import Field
from ...core.index_columns import read_index_columns
from ...core.view import View
from ...stats.sketches import find_missing_scores
from ...text_formatting import format_count, format_list
from .findings import Finding, Severity
from .origins import get_python_recorders

MIN_TRAINABLE_STEP_COUNT = 3


def check_missing_outcomes(view: View) -> Iterator[Finding]:
    if Field.SCORE not in view.specs or not len(positions := find_missing_scores(view)):
        return
    last_context = np.flatnonzero(view.contexts.lengths)[-1]
    is_only_last = view.get_rows(positions).tolist() == [view.sort_by_row().rows[-1]]
    explanation = f"The first is observation {read_index_columns(view).find_first(positions):,}."
    if _is_from_python(view):
        severity = Severity.INFO
    elif is_only_last and view.contexts.is_finished[last_context]:
        severity = Severity.WARNING
        explanation = "Only the last one lacks it, as in a log that is still being written."
    else:
        severity = Severity.ERROR
        explanation += " ml-compiler-opt rejects such a log." if get_roles(view).advisors else ""
    title = f"{format_count(len(positions), 'observation')} without an outcome"
    yield Finding(severity, "missing-outcome", title, explanation, view[positions])


def check_runaway_contexts(view: View) -> Iterator[Finding]:
    lengths, median_length = view.contexts.full_lengths, view.contexts.median_length
    if not lengths.any() or _is_from_python(view):
        return
    is_long = lengths >= get_roles(view).advisor.compute_runaway_threshold(median_length)
    explanation = (
        f"The longest has {lengths.max():,} steps and the median {median_length:,}. "
        "Such a context dominates every statistic; its policy may be in a loop."
    )
    yield from _report_contexts(view, is_long, Severity.WARNING, "runaway", explanation)


def check_short_contexts(view: View) -> Iterator[Finding]:
    if not get_roles(view).advisors:
        return
    is_short = (view.contexts.full_lengths > 0) & (
        view.contexts.full_lengths < MIN_TRAINABLE_STEP_COUNT
    )
    explanation = "ml-compiler-opt's training silently drops episodes of two steps or fewer."
    yield from _report_contexts(view, is_short, Severity.WARNING, "too-short", explanation)


def check_empty_contexts(view: View) -> Iterator[Finding]:
    reason = "the advisor was asked" if get_advisors(view) else "the program recorded"
    explanation = f"That is normal: {reason} nothing there."
    yield from _report_contexts(
        view, view.contexts.full_lengths == 0, Severity.INFO, "empty", explanation
    )


def _is_from_python(view: View) -> bool:
    """Return whether a Python program wrote the log, so that scores and lengths are arbitrary."""
    return not get_roles(view).advisors and bool(get_python_recorders(view) or view.recorders)


def _report_contexts(
    view: View, is_flagged: Array, severity: Severity, kind: str, explanation: str
) -> Iterator[Finding]:
    if count := int(np.count_nonzero(is_flagged)):
        names = list(map(view.format_context_label, view.contexts.numbers[is_flagged][:2]))
        examples = "" if kind == "empty" else f"{format_list(names, count)}. "
        title = format_count(count, f"{kind} context")
        yield Finding(
            severity,
            kind,
            title,
            examples + explanation,
            partial(_select_contexts, view, is_flagged),
        )


def _select_contexts(view: View, is_flagged: Array) -> View:
    contexts = view.get_context_numbers(view.rows)
    return view[np.isin(contexts, view.contexts.numbers[is_flagged])]
