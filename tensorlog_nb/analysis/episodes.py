"""A row per context: its steps, its score and the balance of its actions."""

from collections.abc import Callable, Mapping
from copy import replace
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays.column_buffers import find_missing_rows
from ..arrays.result import TabularResult
from ..arrays.spec import Array
from ..core.advisors import get_roles
from ..core.catalog import Field, Key
from ..core.index import to_row_array
from ..core.metadata import MIXED_MEASURE, Scoring
from ..core.view import View, cache_per_view
from ..demangling import demangle_symbol
from ..stats.cells import Cells, map_cells


@dataclass(frozen=True, repr=False, eq=False)
class Episodes(TabularResult):
    """The contexts of a log, as returned by `log.describe_contexts()`.

    Each array has an entry per context of `log.contexts`, masked where there is no value.

    >>> tl.load(tl.sample("inline")).describe_contexts().steps.tolist()
    [65]
    """

    log: View
    steps: Array
    scores: Array | None
    """The final score if only that counts, and otherwise the sum."""
    balance: Array | None
    balance_label: str
    """A label such as "inlined", for a fraction of the steps, or "mean action"."""

    def __len__(self) -> int:
        return len(self.steps)

    def to_records(self) -> list[dict[str, Any]]:
        columns = {"steps": self.steps, "score": self.scores, self.balance_label: self.balance}
        lists = {name: array.tolist() for name, array in columns.items() if array is not None}
        if files := self.log.contexts.file_names:
            lists["file"] = files
        return [
            {"context": name, "demangled": demangle_symbol(name)}
            | {key: values[index] for key, values in lists.items()}
            for index, name in enumerate(self.log.contexts.names)
        ]


@cache_per_view
def describe_contexts(view: View) -> Episodes:
    action, balance = get_roles(view).action, None
    label, measure = get_roles(view).advisor.get_action_metric(view.specs, action)
    if action is not None:
        sums, counts, _ = _sum_by_context(view, action, measure)
        balance = sums / np.maximum(counts, 1)
    return Episodes(view, view.contexts.lengths, compute_context_scores(view), balance, label)


@cache_per_view
def compute_context_scores(view: View) -> Array | None:
    """Return each context's score, according to the scoring of its module."""
    scoring = get_roles(view).scoring
    if scoring.measure == MIXED_MEASURE:
        return _compute_mixed_scores(view)
    scores = None
    if Field.SCORE in view.specs:
        scores, _, has_missing_term = _sum_by_context(view, Field.SCORE, _to_summable)
        if not scoring.final:
            # The sum is unknown if a term is missing or the run was interrupted.
            contexts = view.contexts
            is_truncated = ~contexts.is_finished & (contexts.lengths == contexts.full_lengths)
            scores[has_missing_term | is_truncated] = np.ma.masked
    return (
        _apply_recorded_results(view, scores) if scoring.final and view.metadata.results else scores
    )


def get_module_scorings(view: View) -> list[Scoring]:
    """Return each module's scoring, with any direction that the user set."""
    scorings = [module.scoring or Scoring() for module in view.metadata.modules]
    direction = view.metadata.roles.get("better")
    return [replace(scoring, better=direction) for scoring in scorings] if direction else scorings


def _compute_mixed_scores(view: View) -> Array:
    view = view.sort_by_row()
    contexts, scorings = view.contexts, [module.scoring for module in view.metadata.modules]
    file_numbers = view.contexts.file_numbers
    scores: list[Any] = [None] * len(contexts)
    for scoring in filter(None, dict.fromkeys(scorings)):
        has_scoring = np.array([module_scoring == scoring for module_scoring in scorings])[
            file_numbers
        ]
        rows = to_row_array(view.rows)[has_scoring.repeat(contexts.lengths)]
        selection = view.select(rows, context_numbers=contexts.numbers[has_scoring])
        selection_scores = (
            compute_context_scores(selection)
            if has_scoring.any() and scoring.measure != MIXED_MEASURE
            else None
        )
        for position, score in zip(
            np.flatnonzero(has_scoring),
            () if selection_scores is None else selection_scores.tolist(),
            strict=False,
        ):
            scores[position] = score
    return np.ma.MaskedArray([score or 0 for score in scores], [score is None for score in scores])


def _apply_recorded_results(view: View, scores: Array | None) -> Array | None:
    """Fill in recorded final costs, which exist even without observations."""
    results, contexts = view.metadata.results, view.contexts
    numbers = contexts.numbers.tolist()
    positions = [
        index
        for index in np.flatnonzero(contexts.is_finished).tolist()
        if numbers[index] in results
    ]
    if not positions:
        return scores
    recorded_results = np.array([results[numbers[index]] for index in positions])
    merged_scores: Array = (
        np.ma.masked_all(len(numbers), recorded_results.dtype) if scores is None else scores
    )
    merged_scores = merged_scores.astype(np.result_type(merged_scores, recorded_results))
    merged_scores[positions] = recorded_results
    return merged_scores


def _to_summable(scores: Array) -> Array:
    """Convert integers to Python integers, whose sums neither overflow nor round."""
    return scores.astype(np.float64 if scores.dtype.kind == "f" else object)


def _sum_by_context(
    view: View, key: Key, measure: Callable[[Array], Array]
) -> tuple[Array, Array, Array]:
    """Return each context's sum of `measure`, term count, and whether a term is missing."""
    numbers = view.contexts.numbers

    def sum_chunk(chunk: View, cells: Mapping[Key, Cells]) -> tuple[Array, ...]:
        position_by_row = numbers.searchsorted(chunk.get_context_numbers(chunk.rows))
        positions = position_by_row[cells[key].observation_indices]
        starts = np.flatnonzero(np.diff(positions, prepend=-1))
        with np.errstate(all="ignore"):
            sums = np.add.reduceat(measure(cells[key].values), starts)
        sizes = np.diff(starts, append=len(positions))
        return positions[starts], sums, sizes, position_by_row[find_missing_rows(cells[key].column)]

    totals = np.zeros(len(numbers), measure(np.zeros(0, view.specs[key].dtype)).dtype)
    counts, has_missing_term = np.zeros(len(numbers), np.int64), np.zeros(len(numbers), bool)
    for positions, sums, sizes, incomplete_positions in map_cells(
        view.sort_by_row(), [key], sum_chunk, long=True
    ):
        with np.errstate(all="ignore"):
            totals[positions] += sums
        counts[positions] += sizes
        has_missing_term[incomplete_positions] = True
    if totals.dtype == object and np.abs(totals).max(initial=0) < 2**63:
        totals = totals.astype(np.int64)
    return np.ma.MaskedArray(totals, counts == 0), counts, has_missing_term
