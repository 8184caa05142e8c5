"""Assigns observations, or eviction candidates, to a few named groups."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..arrays.spec import Array
from ..core.advisors import get_roles
from ..core.catalog import Key
from ..core.index import to_row_array
from ..core.view import View
from ..errors import UnknownNameError
from ..query import evaluate_per_observation
from ..stats.cells import Cells, map_cells
from ..stats.histogram import Bins
from ..text_formatting import format_count
from .policies.actions import require_role

MAX_GROUPS = 6


class Groups(NamedTuple):
    labels: list[str]
    members: Array | None = None
    """The group index of each observation."""
    rows: Array | None = None
    """The rows of the observations, in file order."""
    action: str | None = None
    """Without `members`, the feature that selects the one candidate in the second group."""

    @property
    def keys(self) -> list[Key]:
        """The columns that `assign` reads."""
        return [self.action] if self.action else []

    def assign(
        self, chunk: View, cells_by_key: Mapping[Key, Cells], cells: Cells, count: int
    ) -> Array:
        """Return the group index of each of the `count` values of `cells`."""
        if self.action:
            chosen_indices = np.ma.filled(cells_by_key[self.action].column, -1).ravel()[
                cells.observation_indices
            ]
            return np.asarray(cells.element_indices == chosen_indices).view(np.int8)
        if self.members is None or self.rows is None:
            return np.zeros(count, np.int8)
        return np.asarray(
            self.members[self.rows.searchsorted(chunk.rows[0]) + cells.observation_indices]
        )


def group_cells(view: View, key: Key, by: str | None) -> Groups:
    """Group the cells of `key` by "context", "action", a feature or a query.

    `view` must be in file order. For a per-candidate feature, the action splits the candidates.
    """
    if by is None:
        return Groups([""])
    roles = get_roles(view)
    if key in roles.masked and by in ("action", roles.action):
        return Groups(["other candidates", "chosen"], action=require_role(view, "action"))
    labels, members = _group_observations(view, by)
    return Groups(labels, members.astype(np.int8), to_row_array(view.rows))


def count_by_group(view: View, key: Key, by: str, bins: Bins) -> dict[str, Array]:
    """Return a histogram for each group."""
    groups = group_cells(view := view.sort_by_row(), key, by)

    def count_chunk(chunk: View, cells: Mapping[Key, Cells]) -> Array:
        values = cells[key].values
        members = groups.assign(chunk, cells, cells[key], len(values))
        return np.array(
            [bins.count(values[members == index]) for index in range(len(groups.labels))]
        )

    zero_counts = np.zeros((len(groups.labels), len(bins)), np.int64)
    counts = sum(map_cells(view, [key, *groups.keys], count_chunk), zero_counts)
    return dict(zip(groups.labels, counts, strict=True))


def _group_observations(view: View, by: str) -> tuple[list[str], Array]:
    roles = get_roles(view)
    if by == "context":
        return _group_by_context(view, view.get_context_numbers(view.rows))
    expression = require_role(view, "action") if by == "action" and by not in view else by
    try:
        values = evaluate_per_observation(view, expression)
    except UnknownNameError:
        if by.isidentifier():
            names = ["action", "context", *view.keys_by_name]
            raise UnknownNameError.from_known_names("feature or grouping", by, names) from None
        raise
    is_missing = np.ma.getmaskarray(values) | np.asarray(values != values)
    distinct, positions = np.unique(np.asarray(values)[~is_missing], return_inverse=True)
    if len(distinct) > MAX_GROUPS:
        median_index = min(np.sort(positions)[(len(positions) - 1) // 2], len(distinct) - 2)
        labels = [f"{expression} {sign} {distinct[median_index]!s}" for sign in "≤>"]
        positions = (positions > median_index).astype(int)
    elif expression == roles.action and set(distinct.tolist()) <= roles.advisor.action_names.keys():
        labels = list(map(roles.format_action, distinct))
    else:
        labels = [f"{expression}: {value!s}" for value in distinct]
    members = np.full(len(view), len(labels))
    members[~is_missing] = positions
    return [*labels, "missing or NaN"] if is_missing.any() else labels, members


def _group_by_context(view: View, contexts: Array) -> tuple[list[str], Array]:
    numbers, positions, sizes = np.unique(contexts, return_inverse=True, return_counts=True)
    order = np.argsort(-sizes, kind="stable")
    labelled_contexts = order if len(order) <= MAX_GROUPS else order[: MAX_GROUPS - 1]
    labels = [
        f"{index} · {view.format_context_label(index)}" for index in numbers[labelled_contexts]
    ]
    if len(order) > len(labelled_contexts):
        labels.append(format_count(len(order) - len(labelled_contexts), "other context"))
    return labels, np.minimum(np.argsort(order), len(labelled_contexts))[positions]
