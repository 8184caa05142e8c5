"""The scores of paired contexts, and their totals. Only scores of one measure are compared."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ...arrays.spec import Array
from ...core.metadata import Scoring
from ...core.view import View
from ..episodes import compute_context_scores, get_module_scorings


class ScoreChange(NamedTuple):
    """A context's score and length in each run. A score is None where it is not known."""

    context: str
    a: Any
    b: Any
    steps_a: int
    steps_b: int
    file: str | None
    """The context's file in run `a`, if that is a corpus."""
    scoring: Scoring | None = None
    """The meaning of both scores, or None if they are not comparable."""

    @property
    def change(self) -> Any:
        """`b - a`, or None unless both are known and measure the same thing."""
        if self.scoring is None or self.a is None or self.b is None:
            return None
        # Two equal infinities have no difference either.
        return 0 if self.a == self.b and abs(self.a) == np.inf else self.b - self.a

    @property
    def loss(self) -> Any:
        """The change, signed so that it is positive if `b` is worse."""
        change = self.change
        return -change if change and self.scoring and self.scoring.better == "higher" else change

    @property
    def missing_score_reason(self) -> str:
        """Why the context has no `change`, given that it has none."""
        if self.a is None or self.b is None:
            run = "either run" if self.a is self.b else "a" if self.a is None else "b"
            return f"no score in {run}"
        return "the scores are not comparable"


class OutcomeCounts(NamedTuple):
    wins: int
    ties: int
    losses: int


def count_outcomes(losses: Sequence[Any] | Array) -> OutcomeCounts:
    """Count the negative, zero and positive `losses`. A NaN is not counted."""
    values = np.asarray(losses, np.float64)
    masks = values < 0, values == 0, values > 0
    return OutcomeCounts(*(int(np.count_nonzero(mask)) for mask in masks))


def has_known_direction(changes: Iterable[ScoreChange]) -> bool:
    """Return whether every nonzero change is of a score whose better direction is known."""
    return not any(
        change.scoring and not change.scoring.better and change.change for change in changes
    )


def sum_by_measure(changes: Iterable[ScoreChange]) -> dict[str, ScoreChange]:
    """Return the sum of the scored `changes` for each measure."""
    by_measure: dict[str, list[ScoreChange]] = {}
    for scoring, group in groupby(filter(is_scored, changes), attrgetter("scoring")):
        by_measure.setdefault(scoring.measure, []).extend(group)
    return {measure: _sum_changes(group) for measure, group in by_measure.items()}


def compute_score_changes(
    a: View, b: View, positions_a: Array, positions_b: Array
) -> list[ScoreChange]:
    """Return the score change of each pair of contexts at these positions."""

    def get_scores(view: View, positions: Array) -> list[Any]:
        context_scores = compute_context_scores(view)
        return (
            [None] * len(positions)
            if context_scores is None
            else list(context_scores[positions].tolist())
        )

    positions, files = positions_a.tolist(), a.contexts.file_names
    columns = (
        map(a.contexts.names.__getitem__, positions),
        get_scores(a, positions_a),
        get_scores(b, positions_b),
        a.contexts.lengths[positions_a].tolist(),
        b.contexts.lengths[positions_b].tolist(),
        map(files.__getitem__, positions) if files else [None] * len(positions),
        _get_shared_scorings(a, b, positions_a, positions_b),
    )
    return list(map(ScoreChange._make, zip(*columns, strict=True)))


def _get_shared_scorings(
    a: View, b: View, positions_a: Array, positions_b: Array
) -> list[Scoring | None]:
    """Return each pair's scoring, or None if only one of its sums is partial."""
    distinct_scorings, codes, is_partial = [], [], []
    for view, positions in (a, positions_a), (b, positions_b):
        contexts, module_scorings = view.contexts, get_module_scorings(view)
        distinct_scorings.append(distinct := list(dict.fromkeys(module_scorings)))
        file_numbers = contexts.file_numbers[positions]
        codes.append(np.array(list(map(distinct.index, module_scorings)), np.int64)[file_numbers])
        is_sum = np.array([not scoring.final for scoring in distinct], bool)[codes[-1]]
        is_partial.append(is_sum & (contexts.lengths != contexts.full_lengths)[positions])
    table = np.array(
        [
            [_merge_scorings(first, second) for second in distinct_scorings[1]]
            for first in distinct_scorings[0]
        ],
        object,
    )
    return list(np.where(is_partial[0] == is_partial[1], table[codes[0], codes[1]], np.array(None)))


def _merge_scorings(first: Scoring, second: Scoring) -> Scoring | None:
    if first.measure != second.measure or {first.better, second.better} == {"lower", "higher"}:
        return None
    return first if first.better else second


def is_scored(change: ScoreChange) -> bool:
    return not (change.scoring is None or change.a is None or change.b is None)


def _sum_changes(changes: Sequence[ScoreChange]) -> ScoreChange:
    a, b, steps_a, steps_b = (
        sum(map(attrgetter(name), changes)) for name in ScoreChange._fields[1:5]
    )
    return ScoreChange("", a, b, steps_a, steps_b, None, changes[0].scoring)
