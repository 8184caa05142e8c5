"""`log.blame()`: the score difference from a baseline, attributed to single decisions.

A departure is a decision for which the baseline returns another action. For each, the log is
replayed up to and including it, and the baseline makes the remaining decisions. Its change is that
compile's cost minus the cost for the previous departure, so the changes sum to the total.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...core.metadata import Module
from ...core.view import View
from ...errors import UsageError
from ..arguments import PolicyArgument
from ..process.policies import DEFAULT, Policy, resolve_policy
from .continuation import find_departures
from .decision_costs import DecisionCosts, describe_decision, map_rows_to_indexes
from .measurement import (
    BEFORE_FIRST_DECISION,
    Measurer,
    ModuleOutcomes,
    Variant,
    iter_module_batches,
)
from .recompilation import (
    PLAIN_POLICY,
    Recompiler,
    get_module_advisor,
    get_score_unit,
    get_whole_module,
    is_default_capture,
    require_trust,
    require_uniform_modules,
)

DECISION, GROWTH_LIMIT = "decision", "growth limit"
RECURSIVE_CALLS, LINK_INTERACTIONS = "recursive calls", "link interactions"


class BlameEntry(NamedTuple):
    """One row of a blame. A row whose `cause` is not a decision has no `index` and no actions."""

    index: int | None  # type: ignore[assignment]
    """The observation's index in the blamed log."""
    change: float
    cause: str
    module: str
    context: str | None = None
    action: Any = None
    baseline: Any = None
    caller: str | None = None
    callee: str | None = None
    path: str | None = None
    line: int | None = None
    object_change: float | None = None
    """The change of the object's size, if `change` is that of the linked file."""

    @property
    def best_action(self) -> Any:
        return self.baseline if self.change > 0 else self.action


@dataclass(frozen=True, repr=False, eq=False)
class Blame[L = Any](DecisionCosts[BlameEntry, L]):
    """The score change of each departure from a baseline, the worst first.

    An entry has the observation's `index`, its `change`, the `action` and the `baseline`'s, and for
    the inliner the `caller`, `callee`, `path` and `line`. Its `cause` is "decision", or "growth
    limit", "recursive calls" or "link interactions" for a change that no single decision explains.

    >>> log = tl.capture(["clang-22", "-Oz", "-c", tl.sample("kernels.cpp")], policy="never")
    >>> blame = log[:2].blame()
    >>> len(blame), blame[0].cause
    (2, 'decision')
    """

    baseline: str
    left_out: int
    """The number of departures in the same modules that the blamed log does not select."""

    @property
    def total_change(self) -> float:
        """The sum of the changes. For whole modules, it is their score minus the baseline's."""
        return sum(entry.change for entry in self.entries)


class _BlamePlan:
    """The compiles that blaming one module requires."""

    def __init__(self, module_view: View, indexes_by_row: dict[int, int], baseline: Policy) -> None:
        self.recompiler = Recompiler.from_view(module_view)
        details, rows = self.recompiler.module.details, self.recompiler.decisions.rows.tolist()
        self.departures = departures = find_departures(module_view, baseline)
        self.indexes = {p: indexes_by_row[rows[p]] for p in departures if rows[p] in indexes_by_row}
        """For the position of each selected departure, its index in the blamed view."""
        self.is_whole = all(row in indexes_by_row for row in rows)
        self._previous = dict(zip(departures, [BEFORE_FIRST_DECISION, *departures], strict=False))
        self._last = max(departures, default=BEFORE_FIRST_DECISION)
        self._blames_limit = bool(details.growth_limit) and not baseline.is_limited

        positions = {*self.indexes, *(self._previous[position] for position in self.indexes)}
        if not self._blames_limit:
            # After the last departure, the log itself follows the baseline.
            positions.discard(self._last)
        elif self.is_whole:
            positions.add(self._last)
        is_limited = baseline.is_limited and details.is_growth_limited
        self._branches = {p: Variant(baseline, p, None, is_limited) for p in sorted(positions)}
        if self.is_whole or BEFORE_FIRST_DECISION in positions:
            start = Variant(
                baseline, is_limited=baseline.is_limited, keeps_object=bool(details.link)
            )
            self._branches[BEFORE_FIRST_DECISION] = self.baseline_variant = start
        if self.is_whole and baseline.is_plain:
            self.baseline_variant = Variant(PLAIN_POLICY, keeps_object=bool(details.link))

    @property
    def variants(self) -> list[Variant]:
        variants = [*self._branches.values(), *([self.baseline_variant] if self.is_whole else [])]
        return list(dict.fromkeys(variants))

    def build_entries(self, view: View, outcomes: ModuleOutcomes) -> Iterator[BlameEntry]:
        module, actions = self.recompiler.module, self.recompiler.decisions.actions
        branches = {self._last: outcomes.replayed}
        branches |= {p: outcomes.variants[variant] for p, variant in self._branches.items()}
        for position, index in self.indexes.items():
            yield BlameEntry(
                cause=DECISION,
                module=module.name,
                action=actions[position],
                baseline=self.departures[position],
                **describe_decision(view, index),
                **branches[position].subtract(branches[self._previous[position]])._asdict(),
            )
        if not self.is_whole:
            return
        if self._blames_limit:
            change, object_change = outcomes.replayed.subtract(branches[self._last])
            yield BlameEntry(None, change, GROWTH_LIMIT, module.name, object_change=object_change)
        plain_outcome = outcomes.variants[self.baseline_variant]
        advised_outcome = branches[BEFORE_FIRST_DECISION]
        if (
            advised_outcome.output_digest != plain_outcome.output_digest
            or module.details.advised_output
        ):
            change, object_change = advised_outcome.subtract(plain_outcome)
            if module.details.advised_output and module.scoring:
                recursion_change = self.recompiler.recorded.subtract(outcomes.replayed)
                change += recursion_change.change
                if object_change is not None and recursion_change.object_change is not None:
                    object_change += recursion_change.object_change
            if change:
                yield BlameEntry(
                    None, change, RECURSIVE_CALLS, module.name, object_change=object_change
                )


def compute_blame[L](view: View[L], baseline: PolicyArgument) -> Blame[L]:
    if not (modules := view.modules):
        raise UsageError("The log has no observation to blame.")
    require_trust(view, modules)
    policy, measurer = _resolve_baseline(modules, baseline), Measurer.from_view(view)
    file_numbers = [
        number
        for number, module in zip(view.files.numbers.tolist(), modules, strict=True)
        if not (policy.is_plain and is_default_capture(module))
    ]
    indexes_by_row, entries, left_out = map_rows_to_indexes(view), list[BlameEntry](), 0
    baseline_objects = {}
    for batch, label_suffix in iter_module_batches(file_numbers):
        plans = [_BlamePlan(get_whole_module(view, n), indexes_by_row, policy) for n in batch]
        left_out += sum(len(plan.departures) - len(plan.indexes) for plan in plans)
        plans = [plan for plan in plans if plan.variants]
        results = measurer.measure_variants(
            [(plan.recompiler, plan.variants) for plan in plans],
            f"Blaming{label_suffix}",
            view.access.executor.client,
        )
        for plan, outcomes in zip(plans, results, strict=True):
            entries += plan.build_entries(view, outcomes)
            if plan.is_whole:
                digest = outcomes.variants[plan.baseline_variant].output_digest
                baseline_objects[plan.recompiler.module.name] = plan.recompiler.cache.get_path(
                    digest
                )
    link = modules[0].details.link
    if link and measurer.linker and len(baseline_objects) == len(file_numbers) > 1:
        total = link.cost - measurer.linker.measure(baseline_objects).cost
        if remainder := total - sum(entry.change for entry in entries):
            entries.append(BlameEntry(None, remainder, LINK_INTERACTIONS, ""))
    # NaN sorts first, so that it is noticed.
    entries.sort(key=lambda entry: -math.inf if math.isnan(entry.change) else -entry.change)
    return Blame(view, get_score_unit(modules[0]), entries, policy.name, left_out)


def _resolve_baseline(modules: Sequence[Module], baseline: PolicyArgument) -> Policy:
    require_uniform_modules(modules)
    advisor = get_module_advisor(modules[0])
    with_default = all(module.details.with_default for module in modules)
    policy = resolve_policy(advisor.name, baseline, with_default=with_default)
    if policy.decide is None:
        raise UsageError(
            f"baseline must take over during a compile, which the {policy.name} of the "
            f"{advisor.title} cannot.",
            f"Pass as baseline: {', '.join(advisor.policies)}, a function or a saved policy.",
        )
    if DEFAULT not in advisor.policies and any(map(is_default_capture, modules)):
        raise UsageError(f"The {DEFAULT} of the {advisor.title} logs no decisions to blame.")
    return policy
