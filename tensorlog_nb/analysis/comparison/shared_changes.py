"""The change of a score that several contexts share."""

from typing import NamedTuple

import numpy as np

from ...arrays.spec import Array
from ...core.metadata import LinkRecord, Scoring
from ...core.view import View
from ..shared_scores import compute_shared_costs, find_shared_score_files
from .score_changes import ScoreChange


class MergedChanges(NamedTuple):
    changes: list[ScoreChange]
    pairs: Array
    """For each change, the position of its first context in each run."""
    merged_indexes: frozenset[int] = frozenset()
    """The indexes of the changes that stand for a whole module."""


def compare_links(
    views: tuple[View, View], a: LinkRecord | None, b: LinkRecord | None
) -> ScoreChange | None:
    """Return the change between two links, if both exist and have the same measure."""
    if not (a and b and a.measure == b.measure):
        return None
    scoring = Scoring(a.measure, "lower", final=True)
    return ScoreChange("", a.cost, b.cost, len(views[0]), len(views[1]), None, scoring)


def merge_shared_scores(
    a: View, b: View, pairs: Array, changes: list[ScoreChange]
) -> MergedChanges:
    """Replace the changes of contexts that share one cost by a single change for their module."""
    shared_a, shared_b = find_shared_score_files(a), find_shared_score_files(b)
    if not (shared_a or shared_b):
        return MergedChanges(changes, pairs)
    costs_a, costs_b = compute_shared_costs(a).tolist(), compute_shared_costs(b).tolist()
    files_a, files_b = a.contexts.file_numbers, b.contexts.file_numbers
    changes_by_position: dict[int, ScoreChange] = {}
    indexes_by_file: dict[int, int] = {}
    for index, (left, right) in enumerate(pairs.tolist()):
        if files_a[left] not in shared_a and files_b[right] not in shared_b:
            changes_by_position[index] = changes[index]
        elif files_a[left] not in indexes_by_file:
            indexes_by_file[files_a[left]] = len(changes_by_position)
            changes_by_position[index] = changes[index]._replace(
                context="",
                a=costs_a[left],
                b=costs_b[right],
                steps_a=int(a.contexts.lengths[files_a == files_a[left]].sum()),
                steps_b=int(b.contexts.lengths[files_b == files_b[right]].sum()),
            )
    merged_indexes = frozenset(indexes_by_file.values())
    return MergedChanges(
        list(changes_by_position.values()), pairs[list(changes_by_position)], merged_indexes
    )


def select_context_module[L](view: View[L], context_position: int) -> View[L]:
    """Return the contexts of `view` that are in the same module as the one at that position."""
    file_numbers = view.contexts.file_numbers
    positions = np.flatnonzero(file_numbers == file_numbers[context_position])
    return view.contexts.select_range(int(positions[0]), int(positions[-1]) + 1)
