"""Compares two runs: the scores of their contexts, and their first divergence."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ...arrays.result import TabularResult
from ...arrays.spec import Array
from ...core.advisors import FEATURE_ROLES, get_roles
from ...core.skipped import SkippedData
from ...core.view import View
from ...demangling import format_context_name
from ...errors import OutOfRangeError, UsageError
from ...frontend import load_frontend
from ...text_formatting import format_count
from ..alignment import ContextAlignment, align_contexts
from ..coverage import Verdict, find_unread_data
from ..episodes import compute_context_scores
from ..shared_scores import get_whole_link
from .feature_differences import (
    Divergence,
    Drift,
    SchemaDifferences,
    compute_drifts,
    find_comparable_features,
    find_first_divergence,
    find_schema_differences,
)
from .score_changes import (
    OutcomeCounts,
    ScoreChange,
    compute_score_changes,
    count_outcomes,
    has_known_direction,
    is_scored,
    sum_by_measure,
)
from .shared_changes import MergedChanges, compare_links, merge_shared_scores, select_context_module


@dataclass(frozen=True, repr=False, eq=False)
class Comparison[L = Any](TabularResult, Verdict):
    """How run `b` differs from run `a`, as returned by `tl.compare`.

    Wins and losses are those of `b`. They are None if it is not known which direction is better.

    >>> log = tl.load(tl.sample())
    >>> comparison = tl.compare(log, log[:200])
    >>> comparison.ties, len(comparison.only_in_a), comparison.divergence.step
    (2, 3, 105)
    """

    views: tuple[View[L], View[L]]
    alignment: ContextAlignment
    is_arbitrary_tie: bool = field(default=False, kw_only=True)
    """Whether `worst` chose this context from a comparison in which every context ties."""

    @cached_property
    def a(self) -> L:
        """The first run, in file order."""
        return self.views[0].to_log()

    @cached_property
    def b(self) -> L:
        """The second run, in file order."""
        return self.views[1].to_log()

    @cached_property
    def contexts(self) -> list[ScoreChange]:
        """The contexts that are in both runs, in the order of `a`."""
        return self._merged_contexts[0]

    @cached_property
    def scored(self) -> list[ScoreChange]:
        """The contexts that have a score in both runs: any NaN first, then the worst for `b`."""
        return [self.contexts[position] for position in self._ranking]

    @cached_property
    def unidentified(self) -> ScoreChange | None:
        """The summed scores of unpaired records, if both traces have the same number of them."""
        left, right = (np.array(positions, np.int64) for positions in self.alignment.unidentified)
        records = compute_score_changes(*self.views, left, right) if len(left) == len(right) else []
        totals = list(sum_by_measure(records).values())
        return totals[0] if len(totals) == 1 and all(map(is_scored, records)) else None

    @cached_property
    def totals(self) -> dict[str, ScoreChange]:
        """For each measure, the summed scores of `scored` and `unidentified`."""
        return sum_by_measure([*self.contexts, *([self.unidentified] if self.unidentified else [])])

    @property
    def linked(self) -> ScoreChange | None:
        """The score of each run's linked file, if both are whole captures with `link`."""
        return compare_links(self.views, *map(get_whole_link, self.views))

    @property
    def lacks_scores(self) -> bool:
        """Whether a selection excluded the step that has some context's final score."""
        return any(map(_is_missing_final_scores, self.views))

    @property
    def total_change(self) -> Any:
        """The change of `linked`, or else the summed `b - a`.

        It is None if scores are absent, excluded or of several measures.
        """
        if self.linked:
            return self.linked.change
        if len(self.totals) != 1 or self.lacks_scores:
            return None
        return next(iter(self.totals.values())).change

    @cached_property
    def has_direction(self) -> bool:
        """Whether every change of a score is known to be a win or a loss."""
        return has_known_direction(self.contexts)

    @cached_property
    def outcome_counts(self) -> OutcomeCounts:
        """The outcomes, in which a lower score is a win unless higher is known to be better."""
        return count_outcomes(self._losses[1])

    @property
    def wins(self) -> int | None:
        """The number of contexts in which `b` is better."""
        return self.outcome_counts.wins if self.has_direction else None

    @property
    def ties(self) -> int:
        """The number of contexts with the same score in both."""
        return self.outcome_counts.ties

    @property
    def losses(self) -> int | None:
        """The number of contexts in which `b` is worse."""
        return self.outcome_counts.losses if self.has_direction else None

    @property
    def only_in_a(self) -> list[str]:
        """The names of the contexts that `b` lacks. An unnamed one has its file's name."""
        return _get_context_names(self.views[0], self.alignment.unmatched[0])

    @property
    def only_in_b(self) -> list[str]:
        """The names of the contexts that `a` lacks."""
        return _get_context_names(self.views[1], self.alignment.unmatched[1])

    @cached_property
    def schema(self) -> SchemaDifferences:
        """The specs of the columns that differ in dtype or shape, with None for an absent one."""
        return find_schema_differences(*self.views)

    @property
    def not_compared(self) -> list[str]:
        """The features that one run lacks, or whose shapes differ. `divergence` skips them."""
        a, b = self.views
        compared_names = set(find_comparable_features(a, b))
        return [name for name in {**a.features, **b.features} if name not in compared_names]

    @cached_property
    def skipped(self) -> list[SkippedData]:
        """The files, contexts and features that this comparison does not cover."""
        has_steps = all(view.total_length for view in self.views)
        features = map(self._skip_feature, self.not_compared if has_steps else [])
        return [*find_unread_data(*self.views), *self.skipped_contexts, *features]

    @property
    def skipped_contexts(self) -> list[SkippedData]:
        """The contexts and records that are neither a win, a tie nor a loss."""
        entries: list[SkippedData] = []
        for run, names in ("a", self.only_in_a), ("b", self.only_in_b):
            entries += [_skip_context(name, f"only in {run}") for name in names]
        if any(view.scoring for view in self.views):
            entries += [
                _skip_context(context.context or context.file or "", context.missing_score_reason)
                for context in self.contexts
                if not is_scored(context)
            ]
        for run, positions in zip("ab", self.alignment.unidentified, strict=True):
            if positions:
                name = f"{format_count(len(positions), 'record')} of {run}"
                entries.append(SkippedData("observations", name, "could not be paired"))
        return entries

    @cached_property
    def divergence(self) -> Divergence | None:
        """The first step at which a feature differs or one run ends, if both have observations."""
        has_steps = all(view.total_length for view in self.views)
        return find_first_divergence(*self.views, self.alignment.pairs) if has_steps else None

    @cached_property
    def drift(self) -> list[Drift]:
        """The shared features, ordered by the distance between their distributions."""
        return compute_drifts(*self.views)

    @property
    def drifted(self) -> list[Drift]:
        """The entries of `drift` with a nonzero distance. Identical runs are not read again."""
        a, b = self.views
        steps = a.contexts.lengths[self.alignment.pairs[:, 0]].sum()
        is_covered = len(a) == len(b) == steps and not self.schema
        if is_covered and not self.divergence and get_roles(a).mask == get_roles(b).mask:
            return []
        return [drift for drift in self.drift if drift.distance]

    def worst(self, rank: int = 0) -> Comparison[L]:
        """Return the comparison of the context in which `b` lost most, or of `scored[rank]`.

        >>> tl.compare(tl.sample(), tl.sample()).worst().ties
        1
        """
        if not self.scored:
            raise OutOfRangeError(
                "No context has a score in both runs, so none is the worst.",
                'Pass score="size" to tl.capture to record one.',
            )
        if not self.has_direction:
            raise UsageError(
                "The worst context is unknown, because the score's direction is not recorded.",
                'Set it with log.with_roles(better="lower") or better="higher".',
            )
        if not -len(self.scored) <= rank < len(self.scored):
            count = format_count(len(self.scored), "context")
            raise OutOfRangeError(
                f"rank {rank} is out of range for {count} with a score in both runs."
            )
        (a, b), (_, pairs, merged_changes) = self.views, self._merged_contexts
        left, right = pairs[index := self._ranking[rank]].tolist()
        if index in merged_changes:
            views = select_context_module(a, left), select_context_module(b, right)
            alignment = align_contexts(*views)
        else:
            views = a.contexts.select_by_position(left), b.contexts.select_by_position(right)
            alignment = ContextAlignment(np.zeros((1, 2), np.int64))
        is_tie = self.ties == len(self.scored)
        return Comparison(views, alignment, is_arbitrary_tie=is_tie).materialize()

    def diff_assembly(self) -> Any:
        """Recompile both runs, and return the `AssemblyDiff` of the functions that differ.

        Both logs must come from `tl.capture`, in this process or loaded with `trust=True`.

        >>> command = ["clang-22", "-Oz", "-c", tl.sample("calculator") / "table.c"]
        >>> len(tl.compare(tl.capture(command), tl.capture(command)).diff_assembly())
        0
        """
        return load_frontend().diff_assembly(self)

    def to_records(self) -> list[dict[str, Any]]:
        """Return a dict for each of `contexts`, with its `change` and `measure`.

        >>> tl.compare(tl.sample(), tl.sample()).to_records()[0]["change"]
        0.0
        """
        return [
            dict(zip(ScoreChange._fields[:-1], context, strict=False))
            | {"change": context.change, "measure": context.scoring and context.scoring.measure}
            for context in self.contexts
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return the whole result as plain Python values.

        >>> tl.compare(tl.sample(), tl.sample()).to_dict()["ties"]
        6
        """
        first_divergence = self.divergence
        divergence = first_divergence and first_divergence._asdict() | {
            side: None if step is None else step.position
            for side, step in (("a", first_divergence.a), ("b", first_divergence.b))
        }
        attribute_names = ("total_change", "wins", "ties", "losses", "only_in_a", "only_in_b")
        return {name: getattr(self, name) for name in attribute_names} | {
            "policies": [format_policy_names(view) or None for view in self.views],
            "totals": {
                measure: {"a": sums.a, "b": sums.b} for measure, sums in self.totals.items()
            },
            "linked": self.linked and {"a": self.linked.a, "b": self.linked.b},
            "unidentified": list(map(len, self.alignment.unidentified)),
            "schema": list(self.schema),
            "not_compared": self.not_compared,
            "divergence": divergence,
            "contexts": self.to_records(),
            "drift": {drift.name: drift.distance for drift in self.drift},
        }

    def plot(self, count: int = 10, *, ax: Any = None) -> Any:
        """Plot overlaid histograms of the `count` most drifted features, and return the axes.

        >>> log = tl.load(tl.sample())
        >>> len(tl.compare(log[:99], log[99:]).plot(3))
        3
        """
        return load_frontend().plot_result(self, ax, count)

    def materialize(self) -> Comparison[L]:
        """Read everything that the display needs, so that the result outlives the files."""
        _ = self.contexts, self.totals, self.divergence, self.drifted
        return self

    def _skip_feature(self, name: str) -> SkippedData:
        a, b = self.views
        if name in a and name in b:
            return SkippedData("tensor", name, "the shapes differ")
        return SkippedData("tensor", name, f"only in {'a' if name in a else 'b'}")

    @cached_property
    def _merged_contexts(self) -> MergedChanges:
        changes = compute_score_changes(*self.views, *self.alignment.pairs.T)
        return merge_shared_scores(*self.views, self.alignment.pairs, changes)

    @cached_property
    def _losses(self) -> tuple[Array, Array]:
        """The positions of the scored contexts, and the loss of each."""
        losses = [context.loss for context in self.contexts]
        positions = np.flatnonzero([loss is not None for loss in losses])
        return positions, np.array(losses, np.float64)[positions]

    @cached_property
    def _ranking(self) -> list[int]:
        positions, losses = self._losses
        return list(positions[np.lexsort((-losses, ~np.isnan(losses)))].tolist())


def compare[L](a: View[L], b: View[L]) -> Comparison[L]:
    return compare_scores(*share_roles([a, b])).materialize()


def compare_scores(a: View, b: View) -> Comparison:
    """Return a comparison that reads features only on demand."""
    a, b = a.sort_by_row(), b.sort_by_row()
    return Comparison((a, b), align_contexts(a, b))


def share_roles(views: Sequence[View]) -> list[View]:
    """Apply the roles that the user set on one run to the other runs too."""
    explicit_roles = list(map(_get_explicit_roles, views))
    if len({roles["better"] for roles in explicit_roles if "better" in roles}) > 1:
        raise UsageError(
            'The runs have conflicting score directions: better="lower" and better="higher".',
            "Set the same direction on both, using with_roles(better=…).",
        )
    combined_roles = {
        role: name for roles in reversed(explicit_roles) for role, name in roles.items()
    }
    shared_views = []
    for view, own_roles in zip(views, explicit_roles, strict=True):
        inherited_roles = {
            role: name
            for role, name in combined_roles.items()
            if role not in own_roles and (role == "better" or name in view)
        }
        shared_views.append(view.with_roles(inherited_roles) if inherited_roles else view)
    return shared_views


def format_policy_names(view: View) -> str:
    """Return the names of the policies recorded in the modules of `view`."""
    return ", ".join(dict.fromkeys(module.policy for module in view.modules if module.policy))


def _get_explicit_roles(view: View) -> dict[str, str]:
    """Return the roles of `view`, without those that its advisor already implies."""
    advisor, roles = get_roles(view).advisor, view.metadata.roles
    return {
        role: roles[role]
        for role in (*FEATURE_ROLES, "better")
        if roles.get(role) and roles[role] != getattr(advisor, role, None)
    }


def _skip_context(name: str, reason: str) -> SkippedData:
    return SkippedData("context", format_context_name(name), reason)


def _get_context_names(view: View, positions: list[int]) -> list[str]:
    names, files = view.contexts.names, view.contexts.file_names
    return [names[index] or (files[index] if files else "") for index in positions]


def _is_missing_final_scores(view: View) -> bool:
    is_partial = view.contexts.lengths != view.contexts.full_lengths
    scores = (
        compute_context_scores(view)
        if view.scoring and view.scoring.final and is_partial.any()
        else None
    )
    return scores is not None and bool((is_partial & np.ma.getmaskarray(scores)).any())
