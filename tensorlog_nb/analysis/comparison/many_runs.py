"""Compares any number of runs with the first, such as the checkpoints of a training run."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from ...arrays.result import TabularResult
from ...core.metadata import Scoring
from ...core.skipped import SkippedData
from ...core.view import View
from ...demangling import demangle_symbol
from ...errors import OutOfRangeError, UnknownNameError, UsageError
from ...formats.watch_files import find_run_path
from ...frontend import load_frontend
from ...text_formatting import format_count, format_list
from ..coverage import Verdict, find_unread_data
from ..episodes import compute_context_scores
from .score_changes import (
    OutcomeCounts,
    ScoreChange,
    count_outcomes,
    has_known_direction,
    sum_by_measure,
)
from .two_runs import Comparison, compare, compare_scores, format_policy_names, share_roles

SPREAD_QUANTILES = {"min": 0, "25%": 0.25, "50%": 0.5, "75%": 0.75, "max": 1}


class RunSummary(NamedTuple):
    """One run compared with the first, over the contexts that have a score in every run."""

    name: str
    policy: str
    total: ScoreChange | None
    """None if the run has no comparable score."""
    modules: dict[str, ScoreChange]
    """The summed scores of each module, or of each context if there is only one module."""

    @property
    def outcome_counts(self) -> OutcomeCounts:
        return count_outcomes([module.loss for module in self.modules.values()])


@dataclass(frozen=True, repr=False, eq=False)
class Comparisons[L = Any](TabularResult, Verdict):
    """Many runs compared with the first, as `tl.compare` returns for a dict or a list.

    `runs["name"]` or `runs[2]` is the `Comparison` of that run with the first.

    >>> runs = tl.compare({"default": tl.sample(), "step 100": tl.sample()})
    >>> runs.names, runs["step 100"].ties
    (['default', 'step 100'], 6)
    """

    views: tuple[View[L], ...]
    summaries: list[RunSummary]
    """One for each run, including the first."""
    left_out: int
    """The number of the first run's scored contexts that another run has no score for."""
    skipped_by_run: dict[str, list[SkippedData]]
    """The data that the score comparison of each later run does not cover."""

    @cached_property
    def skipped(self) -> list[SkippedData]:
        """The files and contexts that some total does not cover."""
        return find_unread_data(*self.views) + [
            entry._replace(reason=f"{entry.reason}, where b is {name}")
            for name, entries in self.skipped_by_run.items()
            for entry in entries
        ]

    def __len__(self) -> int:
        return len(self.views)

    def __getitem__(self, run: int | str) -> Comparison[L]:
        return self.pair(0, run)

    @property
    def names(self) -> list[str]:
        """The keys of the dict, or else the shortest suffixes that distinguish the runs' paths."""
        return [summary.name for summary in self.summaries]

    @property
    def scoring(self) -> Scoring | None:
        """The meaning of the scores, or None if there are none."""
        total = self.summaries[0].total
        return total.scoring if total else None

    @property
    def has_direction(self) -> bool:
        """Whether every change of a score is known to be a win or a loss."""
        return all(
            has_known_direction([run.total, *run.modules.values()])
            for run in self.summaries
            if run.total
        )

    @property
    def best(self) -> str | None:
        """The name of the run with the best total, or None if the direction is unknown."""
        return self.lowest_loss_name if self.has_direction else None

    @property
    def lowest_loss_name(self) -> str | None:
        """As `best`, but if the direction is unknown, the run with the lowest total."""
        losses = {run.name: run.total.loss for run in self.summaries if run.total}
        finite_names = [name for name, loss in losses.items() if loss == loss]
        return min(finite_names, key=losses.__getitem__, default=None)

    @property
    def is_by_module(self) -> bool:
        """Whether `spread` and `worse` refer to modules, and not to contexts."""
        return _is_corpus(self.views[0])

    @cached_property
    def is_relative(self) -> bool:
        """Whether `spread` is relative to the first run's scores, which must all be positive."""
        return all(0 < module.a < np.inf for module in self.summaries[0].modules.values())

    @property
    def worse(self) -> dict[str, dict[str, Any]] | None:
        """Each regressed module's change in each run, or None if the direction is unknown."""
        return self.regressions if self.has_direction else None

    @cached_property
    def regressions(self) -> dict[str, dict[str, Any]]:
        """As `worse`, worst first, but if the direction is unknown, the scores that rose."""
        runs, worst_losses = self.summaries[1:], dict[str, Any]()
        for run in runs:
            for name, module in run.modules.items():
                if not module.loss <= 0:
                    loss = module.loss if module.loss == module.loss else np.inf
                    worst_losses[name] = max(worst_losses.get(name, 0), loss)
        return {
            name: {run.name: run.modules[name].change for run in runs if name in run.modules}
            for name in sorted(worst_losses, key=lambda name: -worst_losses[name])
        }

    def pair(self, a: int | str, b: int | str) -> Comparison[L]:
        """Return the `Comparison` of two runs, each given by its name or its index.

        >>> tl.compare(tl.sample(), tl.sample(), tl.sample()).pair(1, 2).total_change
        0.0
        """
        return compare(self.views[self._get_run_index(a)], self.views[self._get_run_index(b)])

    def spread(self, run: int | str) -> dict[str, float | None]:
        """Return the minimum, quartiles and maximum of the module changes in `run`.

        >>> tl.compare(tl.sample(), tl.sample(), tl.sample()).spread(2)["50%"]
        0.0
        """
        modules = self.summaries[self._get_run_index(run)].modules.values()
        if not modules:
            return dict.fromkeys(SPREAD_QUANTILES)
        changes = [
            module.change / module.a if self.is_relative else module.change for module in modules
        ]
        with np.errstate(invalid="ignore"):
            quantiles = np.quantile(np.array(changes, np.float64), list(SPREAD_QUANTILES.values()))
        return dict(zip(SPREAD_QUANTILES, quantiles.tolist(), strict=True))

    def to_records(self) -> list[dict[str, Any]]:
        """Return a dict for each run: its `total`, `change`, outcome counts and spread.

        >>> [run["change"] for run in tl.compare({"a": tl.sample(), "b": tl.sample()}).to_records()]
        [0.0, 0.0]
        """
        return [
            {
                "run": run.name,
                "policy": run.policy or None,
                "total": run.total and run.total.b,
                "change": run.total and run.total.change,
                **run.outcome_counts._asdict(),
                **({} if self.has_direction else {"wins": None, "losses": None}),
                **self.spread(number),
            }
            for number, run in enumerate(self.summaries)
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return the whole result as plain Python values.

        >>> tl.compare({"a": tl.sample(), "b": tl.sample()}).to_dict()["worse"]
        {}
        """
        return {
            "measure": self.scoring and self.scoring.measure,
            "best": self.best,
            "left_out": self.left_out,
            "spread_is_relative": self.is_relative,
            "runs": self.to_records(),
            "worse": self.worse,
        }

    def plot(self, *, ax: Any = None) -> Any:
        """Plot the change of the total and its spread over modules by run, and return the axes.

        >>> axes = tl.compare(tl.sample(), tl.sample(), tl.sample()).plot()
        """
        return load_frontend().plot_result(self, ax)

    def _get_run_index(self, run: int | str) -> int:
        if isinstance(run, str):
            if run not in self.names:
                raise UnknownNameError.from_known_names("run", run, self.names)
            return self.names.index(run)
        if not -len(self) <= run < len(self):
            raise OutOfRangeError(
                f"Run index {run} is out of range for {format_count(len(self), 'run')}.",
                "To select a run by name, pass a string.",
            )
        return run % len(self)

    def _ipython_key_completions_(self) -> list[str]:
        return self.names


def compare_many(views: Sequence[View], names: Sequence[str] = ()) -> Comparisons:
    if len(views) < 2:
        raise UsageError(f"A comparison needs at least two runs, got {len(views)}.")
    views = [view.sort_by_row() for view in share_roles(views)]
    comparisons = [compare_scores(views[0], view) for view in views[1:]]
    if (
        len(measures := {measure for comparison in comparisons for measure in comparison.totals})
        > 1
    ):
        raise UsageError(
            f"The runs mix measures that cannot be summed: {format_list(sorted(measures))}.",
            "Compare two at a time, or the modules of one kind.",
        )
    changes = list(map(_get_scored_changes, comparisons))
    common_positions = _find_common_contexts(comparisons, changes)
    labels, runs = _make_module_labels(views[0]), []
    links = [comparison.linked for comparison in comparisons]
    for comparison, run_changes in zip(comparisons, changes, strict=True):
        common_changes = {
            position: change
            for position, change in run_changes.items()
            if position in common_positions
        }
        unidentified_total = (
            comparison.unidentified
            if common_positions.issuperset(comparison.alignment.unidentified[0])
            else None
        )
        runs.append(
            (
                comparison.linked
                if all(links)
                else _compute_total(
                    [
                        *common_changes.values(),
                        *([unidentified_total] if unidentified_total else []),
                    ]
                ),
                _sum_by_label(common_changes, labels),
            )
        )
    total, modules = max(runs, key=lambda run: (run[0] is not None, len(run[1])))
    first = (
        total and _to_zero_change(total),
        {name: _to_zero_change(module) for name, module in modules.items()},
    )
    summaries = [
        RunSummary(name, format_policy_names(view), *run)
        for name, view, run in zip(
            names or make_run_names(views), views, [first, *runs], strict=True
        )
    ]
    own_scores = compute_context_scores(views[0])
    excluded_count = 0 if own_scores is None else np.ma.count(own_scores) - len(common_positions)
    skipped_by_run = {
        summary.name: comparison.skipped_contexts
        for summary, comparison in zip(summaries[1:], comparisons, strict=True)
    }
    return Comparisons(tuple(views), summaries, int(excluded_count), skipped_by_run)


def make_run_names(views: Sequence[View]) -> list[str]:
    """Return the shortest distinguishing suffix of each run's path, numbered if repeated."""
    paths = [PurePath(_get_common_path(view)).parts for view in views]
    depth = next(
        depth
        for depth in range(1, max(map(len, paths), default=0) + 2)
        if len({path[-depth:] for path in paths}) == len(set(paths))
    )
    occurrence_counts, names = Counter[tuple[str, ...]](), []
    for path in paths:
        occurrence_counts[path] += 1
        name = str(PurePath(*path[-depth:]))
        names.append(
            name if occurrence_counts[path] == 1 else f"{name} ({occurrence_counts[path]})"
        )
    return names


def _get_common_path(view: View) -> str:
    """Return the path of the view's file or distributed run, or else of its directory."""
    paths = list(dict.fromkeys(file.path for file in view.all_files))
    paths = [run_path] if (run_path := find_run_path(paths)) else paths
    return os.path.commonpath(map(os.path.abspath, paths)) if paths else ""


def _get_scored_changes(comparison: Comparison) -> dict[int, ScoreChange]:
    positions = zip(comparison.alignment.pairs[:, 0].tolist(), comparison.contexts, strict=True)
    return {position: context for position, context in positions if context.change is not None}


def _find_common_contexts(
    comparisons: list[Comparison], changes: list[dict[int, ScoreChange]]
) -> set[int]:
    """Return the first run's contexts that every run with any score has a score for."""
    paired_sets = [set(run_changes) for run_changes in changes]
    covered_sets = [
        positions.union(comparison.alignment.unidentified[0] if comparison.unidentified else ())
        for comparison, positions in zip(comparisons, paired_sets, strict=True)
    ]
    if not (non_empty := list(filter(None, covered_sets))):
        return set()
    if all(positions == non_empty[0] for positions in non_empty):
        return non_empty[0]
    # The sum of records that could not be paired cannot be split.
    return set.intersection(
        *(
            paired_positions
            for paired_positions, covered_positions in zip(paired_sets, covered_sets, strict=True)
            if covered_positions
        )
    )


def _is_corpus(view: View) -> bool:
    return len(view.files) > 1 and all(file.is_module for file in view.all_files)


def _make_module_labels(view: View) -> list[str]:
    """Return each context's group label: its module in a corpus, or else its own name."""
    contexts = view.contexts
    if _is_corpus(view) and contexts.file_names:
        return contexts.file_names
    counts = Counter(contexts.names)
    return [
        demangle_symbol(name)
        if name and counts[name] == 1
        else f"{demangle_symbol(name) or 'context'} {number}"
        for name, number in zip(contexts.names, contexts.numbers.tolist(), strict=True)
    ]


def _sum_by_label(changes: dict[int, ScoreChange], labels: list[str]) -> dict[str, ScoreChange]:
    groups: dict[str, list[ScoreChange]] = {}
    for position, change in changes.items():
        groups.setdefault(labels[position], []).append(change)
    totals = (_compute_total(group) if len(group) > 1 else group[0] for group in groups.values())
    return {label: total for label, total in zip(groups, totals, strict=True) if total}


def _compute_total(changes: list[ScoreChange]) -> ScoreChange | None:
    return next(iter(sum_by_measure(changes).values()), None)


def _to_zero_change(change: ScoreChange) -> ScoreChange:
    context, a, _, steps, _, file, scoring = change
    return ScoreChange(context, a, a, steps, steps, file, scoring)
