"""`log.compute_advantages()`: for each decision, the score change of taking the other action."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, override

import numpy as np

from ...core.index import to_row_array
from ...core.view import View
from ...errors import UsageError, validate_integer
from ...provenance import AnnotatedFile
from .continuation import choose_other_action, find_departures, find_own_policy, get_fallback_policy
from .decision_costs import DecisionCosts, describe_decision, map_rows_to_indexes
from .measurement import Measurer, ModuleOutcomes, Variant, iter_module_batches
from .recompilation import (
    Recompiler,
    get_module_advisor,
    get_score_unit,
    get_whole_module,
    require_trust,
    require_uniform_modules,
)


class Advantage(NamedTuple):
    index: int  # type: ignore[assignment]
    """The observation's index in the measured log."""
    change: float
    """The score with `other_action` minus that with `action`. Negative is a missed opportunity."""
    module: str
    context: str | None
    action: Any
    other_action: Any
    caller: str | None
    callee: str | None
    path: str | None
    line: int | None
    object_change: float | None
    """The change of the object's size, if `change` is that of the linked file."""

    @property
    def best_action(self) -> Any:
        return self.other_action if self.change < 0 else self.action


@dataclass(frozen=True, repr=False, eq=False)
class Advantages[L = Any](DecisionCosts[Advantage, L]):
    """For each measured decision, the score change of taking the other action, the best first.

    An entry has the observation's `index`, the `change`, the `action` and the `other_action`, and
    for the inliner the `caller`, `callee`, `path` and `line`.

    >>> log = tl.capture(["clang-22", "-Oz", "-c", tl.sample("kernels.cpp")])
    >>> advantages = log.compute_advantages(budget=2)
    >>> len(advantages), advantages.decision_count
    (2, 65)
    """

    decision_count: int
    """The number of decisions that have another legal action, measured or not."""
    seed: int
    later_policies: dict[str, bool]
    """The name of each policy that made later decisions, and whether it is the log's own."""

    @override
    def _annotate_lines(
        self, source: AnnotatedFile, changes: Mapping[int, list[float]]
    ) -> AnnotatedFile:
        # A sum would hide a missed opportunity behind a good decision on the same line.
        best_changes = {line: min(values) for line, values in changes.items()}
        return replace(source, changes=best_changes, has_advantages=True)


class _Experiment(NamedTuple):
    index: int  # type: ignore[assignment]
    changed: Variant
    reference: Variant | None
    """The compile with the logged action, or None if that is the log's own compile."""


class _ModulePlanner:
    def __init__(self, module_view: View) -> None:
        module, own_policy = module_view.modules[0], find_own_policy(module_view)
        self.is_own_policy = own_policy is not None and not module.details.overrides
        self.policy = own_policy or get_fallback_policy(module)
        self._first_row = int(module_view.rows[0])
        self._is_limited = module.details.is_growth_limited and own_policy is not None
        self._rejoins = own_policy is None
        if not self.is_own_policy:
            # Branching anywhere between two departures of a function produces the same compile.
            starts = list(find_departures(module_view, self.policy))
            is_split = get_module_advisor(module).per_function
            starts += module_view.context_starts.tolist() if is_split else [0]
            self._reference_positions = np.unique(starts)

    def plan_experiment(self, index: int, row: int, other_action: int) -> _Experiment:
        position = row - self._first_row
        changed_variant = Variant(
            self.policy, position, other_action, self._is_limited, self._rejoins
        )
        if self.is_own_policy:
            return _Experiment(index, changed_variant, None)
        # Another policy makes the later decisions, so it must do so in the reference compile too.
        positions = self._reference_positions
        start = int(positions[positions.searchsorted(position, "right") - 1])
        return _Experiment(
            index, changed_variant, changed_variant._replace(position=start, action=None)
        )


def compute_advantages[L](view: View[L], budget: int | None, seed: int) -> Advantages[L]:
    budget = None if budget is None else validate_integer("budget", budget, 1)
    seed = validate_integer("seed", seed, 0)
    if not len(view):
        raise UsageError(
            "The log has no decision to measure.",
            "The register allocator's default logs none; capture it with a policy.",
        )
    require_trust(view, modules := view.modules)
    require_uniform_modules(modules)
    get_planner = cache(lambda number: _ModulePlanner(get_whole_module(view, number)))
    candidates = _list_candidates(view)
    experiments: dict[int, list[_Experiment]] = {}
    planned_variants = set[tuple[int, Variant]]()
    # A larger budget extends the sample of a smaller one, whose compiles are then cached.
    for candidate in np.random.default_rng(seed).permutation(len(candidates)).tolist():
        index, row, other_action = candidates[candidate]
        file_number = int(view.get_file_numbers(row))
        experiment = get_planner(file_number).plan_experiment(index, row, other_action)
        planned_variants |= {(file_number, variant) for variant in _list_variants([experiment])}
        if budget is not None and len(planned_variants) > budget:
            break
        experiments.setdefault(file_number, []).append(experiment)

    measurer, entries = Measurer.from_view(view), list[Advantage]()
    for batch, label_suffix in iter_module_batches(sorted(experiments)):
        plans = [
            (Recompiler.from_view(get_whole_module(view, n)), _list_variants(experiments[n]))
            for n in batch
        ]
        label, client = f"Measuring{label_suffix}", view.access.executor.client
        results = measurer.measure_variants(plans, label, client)
        for number, (recompiler, _), outcomes in zip(batch, plans, results, strict=True):
            entries += _build_entries(view, recompiler, experiments[number], outcomes)
    # NaN sorts first, so that it is noticed.
    entries.sort(key=lambda e: (-math.inf if math.isnan(e.change) else e.change, e.index))
    planners = map(get_planner, experiments)
    later_policies = {planner.policy.name: planner.is_own_policy for planner in planners}
    unit = get_score_unit(modules[0])
    return Advantages(view, unit, entries, len(candidates), seed, later_policies)


def _list_candidates(view: View) -> list[tuple[int, int, int]]:
    """Return the index, row and other action of each distinct decision that has one, by row."""
    advisor, indexes_by_row = get_module_advisor(view.modules[0]), map_rows_to_indexes(view)
    if advisor.list_legal_actions(view[0]) is None:
        raise UsageError(
            f"An action of the {advisor.title} is a number, so a decision has no other action.",
            "Measure a particular one with log.what_if(index, action).",
        )
    distinct = view.select(np.array(list(indexes_by_row)))
    other_actions = (choose_other_action(advisor, observation) for observation in distinct)
    rows = to_row_array(distinct.rows).tolist()
    return [
        (indexes_by_row[row], row, action)
        for row, action in zip(rows, other_actions, strict=True)
        if action is not None
    ]


def _list_variants(experiments: Sequence[_Experiment]) -> list[Variant]:
    pairs = ((experiment.changed, experiment.reference) for experiment in experiments)
    return list(dict.fromkeys(variant for pair in pairs for variant in pair if variant))


def _build_entries(
    view: View, recompiler: Recompiler, experiments: Sequence[_Experiment], outcomes: ModuleOutcomes
) -> Iterator[Advantage]:
    for index, changed_variant, reference in sorted(
        experiments, key=lambda experiment: experiment.index
    ):
        reference_outcome = outcomes.variants[reference] if reference else outcomes.replayed
        yield Advantage(
            module=recompiler.module.name,
            action=recompiler.decisions.actions[changed_variant.position],
            other_action=changed_variant.action,
            **describe_decision(view, index),
            **outcomes.variants[changed_variant].subtract(reference_outcome)._asdict(),
        )
