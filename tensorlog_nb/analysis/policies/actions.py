"""Agreement of the action with the default or a policy, and its association with features."""

from collections import Counter
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...arrays.result import ListResult, TabularResult
from ...arrays.spec import Array
from ...core.advisors import get_roles
from ...core.catalog import Key
from ...core.view import View
from ...errors import UsageError
from ...stats.cells import Cells, map_cells
from ...stats.quantiles import compute_distributions, compute_quantiles
from ...stats.value_counts import ValueCounts, compute_cdfs, count_distinct_values
from ...text_formatting import make_unique_name
from ..checks.origins import check_compiler_faults
from .evaluation import get_policy_name, with_policy


@dataclass(frozen=True, repr=False, eq=False)
class Agreement[L: Sized = Any](TabularResult):
    """How often a log's action equals the compiler's default, or a policy's action.

    `rate` is the fraction of the `total` decisions that agree, and `disagreements` is a log of the
    others. With a policy, that log has the policy's action as a column.

    >>> agreement = tl.load(tl.sample("inline")).agreement("always")
    >>> agreement.total, len(agreement.disagreements)
    (65, 29)
    """

    log: View
    counts: dict[tuple[Any, Any], int]
    """The number of decisions for each pair of actions."""
    disagreements: L
    sides: tuple[str, str] = ("action", "default")
    """The labels of the two compared actions."""
    policy: str = ""

    @property
    def total(self) -> int:
        """The number of decisions that have both actions."""
        return sum(self.counts.values())

    @property
    def rate(self) -> float | None:
        """The fraction that agree, from 0 to 1, or None if there are no decisions."""
        return 1 - len(self.disagreements) / self.total if self.total else None

    def to_records(self) -> list[dict[str, Any]]:
        first, second = self.sides
        return [{first: a, second: b, "count": count} for (a, b), count in self.counts.items()]


class Association(NamedTuple):
    name: str
    correlation: float
    """From -1 to 1: P(value in the group > value outside) minus P(value in it < outside)."""


@dataclass(frozen=True, repr=False, eq=False)
class Ranking(ListResult[Association]):
    """Features, ordered by the magnitude of their rank-biserial correlation with the action.

    Each entry has a `name` and a `correlation`. `group` describes the two sets of actions.

    >>> tl.load(tl.sample()).rank_features().group
    'chosen, against other legal candidates'
    """

    log: View
    group: str
    entries: list[Association]


def require_role(view: View, role: str) -> str:
    name: str | None = getattr(get_roles(view), role)
    if name is None:
        raise UsageError(
            f"This log has no feature with the role {role!r}.",
            f"Set it with log.with_roles({role}=NAME), or --{role} NAME.",
        )
    if view.specs[name].size != 1:
        raise UsageError(
            f"The {role} {name!r} must be a scalar, got shape {view.specs[name].shape}."
        )
    return name


def compute_default_agreement[L: Sized](view: View[L]) -> Agreement[L]:
    action, default = require_role(view, "action"), require_role(view, "default")
    if any(default in f.features for f in check_compiler_faults(view)):
        raise UsageError(
            "The compiler wrote its default over callee_basic_block_count, as LLVM 17 to 19 do.",
            'To compare with that: log.with_roles(default="callee_basic_block_count").',
        )
    return Agreement(view, *_compare_columns(view, action, default))


def compute_policy_agreement[L: Sized](view: View[L], policy: Any) -> Agreement[L]:
    """Compare `policy` with the action, or with the default if there is none."""
    roles = get_roles(view)
    role = "default" if roles.default and not roles.action else "action"
    recorded_name, column = require_role(view, role), make_unique_name("policy", view)
    counts, disagreements = _compare_columns(
        with_policy(view, policy, column), recorded_name, column
    )
    return Agreement(view, counts, disagreements, (role, "policy"), get_policy_name(policy))


def _compare_columns[L](
    view: View[L], first_name: str, second_name: str
) -> tuple[dict[tuple[Any, Any], int], L]:
    def process_chunk(chunk: View) -> tuple[Array, Counter[tuple[Any, Any]]]:
        columns = chunk.read([first_name, second_name])
        first, second = columns[first_name].ravel(), columns[second_name].ravel()
        has_both = ~(np.ma.getmaskarray(first) | np.ma.getmaskarray(second))
        pairs = zip(first[has_both].tolist(), second[has_both].tolist(), strict=True)
        return np.ma.filled(first != second, False), Counter(pairs)

    mismatch_masks, counts = [np.zeros(0, bool)], Counter[tuple[Any, Any]]()
    for flags, part in view.map_chunks("Comparing", process_chunk):
        mismatch_masks.append(flags)
        counts.update(part)
    return dict(sorted(counts.items())), view[np.concatenate(mismatch_masks)].to_log()


def rank_features(view: View) -> Ranking:
    roles, action = get_roles(view), require_role(view, "action")
    per_candidate = bool(roles.masked) and view.specs[action].dtype.kind in "iu"
    names = [name for name in view.features if name not in (action, roles.mask)]
    names = [name for name in names if name in roles.masked or not per_candidate]
    chosen_split = "chosen, against other legal candidates", None
    group, is_inside = chosen_split if per_candidate else _split_at_median(view, action)

    def process_chunk(_: View, cells: Mapping[Key, Cells]) -> dict[str, list[ValueCounts]]:
        actions = cells[action].column.ravel()
        has_action = ~np.ma.getmaskarray(actions) & (actions == actions)
        action_values = np.asarray(actions)
        counts_by_name = {}
        for name in names:
            values, owners = cells[name].values, cells[name].observation_indices
            if is_inside is None:
                is_in_group = cells[name].element_indices == action_values[owners]
            else:
                is_in_group = is_inside(action_values)[owners]
            is_usable = np.asarray(has_action)[owners] & (values == values)
            sides = (values[is_usable & (is_in_group == side)] for side in (True, False))
            counts_by_name[name] = [
                ValueCounts.from_distinct(*count_distinct_values(side)) for side in sides
            ]
        return counts_by_name

    value_counts = {name: [ValueCounts(), ValueCounts()] for name in names}
    for parts in map_cells(view.sort_by_row(), [action, *names], process_chunk, long=True):
        value_counts = {
            name: list(map(ValueCounts.merge, value_counts[name], parts[name], strict=False))
            for name in names
        }
    associations = [
        Association(name, _compute_rank_correlation(group_counts, other_counts))
        for name, (group_counts, other_counts) in value_counts.items()
        if group_counts.total and other_counts.total
    ]
    return Ranking(
        view, group, sorted(associations, key=lambda association: -abs(association.correlation))
    )


def _split_at_median(view: View, action: str) -> tuple[str, Callable[[Array], Array]]:
    """Return a label and a predicate that split the actions at their median."""
    summary, action_counts = compute_distributions(view, [action])[action]
    if len(action_counts.keys) < 2:
        raise UsageError("The action is constant, so it has no association with any feature.")
    (median,) = compute_quantiles(view, {action: action_counts}, [0.5])[action]
    if len(action_counts.keys) == 2:
        high, low = map(get_roles(view).format_action, (summary.max, summary.min))
        return f"{high}, against {low}", lambda actions: actions == summary.max
    if median == summary.max:
        return f"action {median:g}, against lower ones", lambda actions: actions >= median
    return f"action above {median:g}, against the rest", lambda actions: actions > median


def _compute_rank_correlation(group_counts: ValueCounts, other_counts: ValueCounts) -> float:
    first, second = compute_cdfs(group_counts, other_counts)
    fractions_below, fractions_above = np.append(0, second[:-1]), 1 - second
    return float(np.diff(first, prepend=0) @ (fractions_below - fractions_above))
