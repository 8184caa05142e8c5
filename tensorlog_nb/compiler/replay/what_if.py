"""`log.what_if`: the comparison of a log with a compile in which some decisions are changed."""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import replace
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...analysis.alignment import align_contexts
from ...analysis.comparison.score_changes import ScoreChange
from ...analysis.comparison.shared_changes import compare_links
from ...analysis.comparison.two_runs import Comparison
from ...core.metadata import LinkRecord
from ...core.observation import Observation
from ...core.view import View
from ...demangling import demangle_symbol
from ...errors import TensorLogError, UsageError
from ...io.view_builder import concatenate_views
from ...runtime.jobs import run_jobs
from ..cache import CompileCache, compute_digest
from ..process.linker import Linker
from ..process.policies import DEFAULT, Policy, encode_action
from ..process.replay_policy import RecordedDecisions, ReplayBranch
from ..process.run import CaptureCallbacks
from .continuation import (
    choose_other_action,
    find_own_policy,
    format_changed_policy_name,
    get_fallback_policy,
)
from .recompilation import (
    RecompiledModule,
    Recompiler,
    get_module_advisor,
    get_score_unit,
    get_whole_module,
    is_captured,
    require_trust,
    require_uniform_modules,
)
from .relinking import restore_linker


class FunctionChange(NamedTuple):
    """A size is None if the object has no such function."""

    name: str
    before: int | None
    after: int | None

    @property
    def change(self) -> int:
        return (self.after or 0) - (self.before or 0)


class ChangedDecision(NamedTuple):
    decision: Observation
    recorded: Any
    action: Any


@dataclass(frozen=True, repr=False, eq=False)
class WhatIf[L = Any](Comparison[L]):
    """The comparison of a recorded compile, `a`, with one in which decisions are changed, `b`.

    `total_change` is the score change, and `functions` are those whose size changed. `later` names
    the policy that made the later decisions, which is the log's own if `by_own_policy`.

    >>> log = tl.capture(["clang-22", "-Oz", "-c", tl.sample("kernels.cpp")])
    >>> result = log.what_if(0)
    >>> result.action, result.later, result.by_own_policy
    (0, 'default', True)
    """

    changes: list[ChangedDecision]
    unit: str
    functions: list[FunctionChange]
    later: str
    by_own_policy: bool
    alone: float | None
    """For one decision, its change if the default decides the rest in both compiles."""

    @property
    def decision(self) -> Observation:
        """The first changed observation."""
        return self.changes[0].decision

    @property
    def recorded(self) -> Any:
        """The logged action of `decision`."""
        return self.changes[0].recorded

    @property
    def action(self) -> Any:
        """The new action of `decision`."""
        return self.changes[0].action

    @property
    def linked(self) -> ScoreChange | None:
        """The score of the linked file before and after, for a capture with `link`."""
        return compare_links(self.views, *(view.modules[0].details.link for view in self.views))

    def to_dict(self) -> dict[str, Any]:
        """Return every attribute as plain Python values."""
        names = "recorded", "action", "later", "by_own_policy", "alone"
        return super().to_dict() | {
            **{name: getattr(self, name) for name in names},
            "changes": [
                {"index": decision.position, "recorded": recorded_action, "action": action}
                for decision, recorded_action, action in self.changes
            ],
            "functions": [function._asdict() for function in self.functions],
        }


class _ModuleResult(NamedTuple):
    before: RecompiledModule
    after: RecompiledModule
    later_policy: Policy
    is_own_policy: bool
    alone: float | None


def can_flip(view: View, position: int) -> bool:
    """Return whether `what_if(position)` works without an action, provided the log is trusted."""
    observation = view[position]
    module = view.metadata.modules[int(view.get_file_numbers(observation.row))]
    with suppress(TensorLogError):
        if is_captured(module):
            return choose_other_action(get_module_advisor(module), observation) is not None
    return False


def compute_what_if[L](view: View[L], index: int | Mapping[int, Any], action: Any) -> WhatIf[L]:
    changes = _resolve_changes(view, index, action)
    changes_by_file = defaultdict[int, list[ChangedDecision]](list)
    for change in changes:
        changes_by_file[int(view.get_file_numbers(change.decision.row))].append(change)
    modules = [view.metadata.modules[number] for number in changes_by_file]
    require_uniform_modules(modules)
    linker, _ = restore_linker(view, modules[0])
    results = [
        _change_module(get_whole_module(view, number), module_changes, linker, len(changes) == 1)
        for number, module_changes in changes_by_file.items()
    ]
    is_own_policy = all(result.is_own_policy for result in results)
    callbacks = replace(
        view.access.capture_callbacks or CaptureCallbacks(),
        policy=results[0].later_policy if is_own_policy else None,
    )
    old_view, new_view = (
        _combine_modules(view, side, callbacks, linker, modules[0].details.link)
        for side in ([r.before for r in results], [r.after for r in results])
    )
    functions = [function for result in results for function in _list_function_changes(result)]
    return WhatIf(
        (old_view, new_view),
        align_contexts(old_view, new_view),
        changes=changes,
        unit=get_score_unit(modules[0]),
        functions=sorted(functions, key=lambda function: (-function.change, function.name)),
        later=", ".join(dict.fromkeys(result.later_policy.name for result in results)),
        by_own_policy=is_own_policy,
        alone=results[0].alone,
    )


def _resolve_changes(view: View, index: Any, action: Any) -> list[ChangedDecision]:
    """Validate the arguments of `what_if`, and return its changes in row order."""
    if isinstance(index, Mapping) and (action is not None or not index):
        raise UsageError("Pass what_if a non-empty {index: action} mapping, without action.")
    changes: dict[int, ChangedDecision] = {}
    for key, value in index.items() if isinstance(index, Mapping) else [(index, action)]:
        if isinstance(key, bool) or not hasattr(key, "__index__"):
            raise UsageError(
                f"index must be an observation's index or an {{index: action}} dict, got {key!r}.",
                "In a blame, a row without an index is not a decision.",
            )
        observation = view[operator.index(key)]
        module = view.metadata.modules[int(view.get_file_numbers(observation.row))]
        require_trust(view, [module])
        advisor = get_module_advisor(module)
        if value is None and advisor.list_legal_actions(observation) is None:
            raise UsageError(f"action is required: {advisor.describe_legal_actions(observation)}.")
        new_action = choose_other_action(advisor, observation) if value is None else value
        if new_action is None:
            raise UsageError(f"Observation {observation.position:,} has no other legal action.")
        if observation.row in changes:
            raise UsageError(f"index {key} names a decision that is already changed in this call.")
        logged_action = observation.array(advisor.action)
        reply = encode_action(advisor, observation, new_action)
        sent_action = np.frombuffer(reply, logged_action.dtype).item()
        changes[observation.row] = ChangedDecision(observation, logged_action.item(), sent_action)
    return [changes[row] for row in sorted(changes)]


def _change_module(
    module_view: View, changes: Sequence[ChangedDecision], linker: Linker | None, is_single: bool
) -> _ModuleResult:
    recompiler, own_policy = Recompiler.from_view(module_view), find_own_policy(module_view)
    module, fallback = recompiler.module, get_fallback_policy(recompiler.module)
    later_policy, first_row = own_policy or fallback, int(module_view.rows[0])
    assert later_policy.decide and fallback.decide
    requested_actions = {change.decision.row - first_row: change.action for change in changes}
    # The changes of earlier `what_if` calls must survive, although the policy disagrees with them.
    actions = {
        p: recompiler.decisions.actions[p] for p in module.details.overrides
    } | requested_actions
    overrides = sorted(position for position in actions if position <= min(requested_actions))
    name = format_changed_policy_name(module, sorted(actions))
    branch = ReplayBranch(
        overrides[-1], later_policy.decide, actions[overrides[-1]], not own_policy
    )

    jobs: list[Callable[[], Any]] = [
        partial(recompiler.capture, replay := recompiler.make_replay()),
        partial(recompiler.capture, recompiler.make_replay(branch, name=name)),
    ]
    if is_single and (not own_policy or fallback.name == DEFAULT != own_policy.name):
        # This is the change that blame measures, which later departures do not affect.
        for action in None, branch.action:
            isolated_branch = ReplayBranch(branch.position, fallback.decide, action, rejoins=True)
            policy = recompiler.make_replay(isolated_branch, is_limited=False)
            jobs.append(partial(recompiler.measure, policy, linker))
    old_result, new_result, *isolated_pair = run_jobs(
        "Compiling", operator.call, jobs, unit=" compiles"
    )
    recompiler.check_reproduced(replay, old_result.outcome)

    for position in sorted(actions.keys() - overrides):
        new_position = _find_same_decision(
            old_result.view, position, new_result.view, overrides[-1]
        )
        overrides.append(new_position)
        advisor = recompiler.advisor
        decisions = RecordedDecisions.from_view(
            new_result.view, module.name, advisor, advisor.action
        )
        if decisions.actions[new_position] != actions[position]:
            branch = branch._replace(position=new_position, action=actions[position])
            step = replace(recompiler, decisions=decisions)
            new_result = step.capture(step.make_replay(branch, name=name))
    isolated_change = isolated_pair[1].subtract(isolated_pair[0]).change if isolated_pair else None
    return _ModuleResult(
        _with_details(old_result, overrides=module.details.overrides),
        _with_details(new_result, overrides=tuple(overrides)),
        later_policy,
        own_policy is not None,
        isolated_change,
    )


def _find_same_decision(original: View, position: int, changed: View, last_change: int) -> int:
    """Return the position in `changed`, after `last_change`, of the decision `original[position]`.

    Earlier changes add and remove decisions, so a call is identified by its caller, callee and
    line. The register allocator does not name its live ranges, so there the id is used.
    """
    is_inliner = not get_module_advisor(original.modules[0]).per_function

    def identify(observation: Observation) -> tuple[Any, ...]:
        if is_inliner:
            return observation.callee, observation.caller, observation.location
        return observation.context, observation.id

    key = identify(original[position])
    old_positions, new_positions = (
        [o.position for o in view if identify(o) == key] for view in (original, changed)
    )
    if (
        key[0] is not None
        and len(old_positions) == len(new_positions)
        and new_positions[old_positions.index(position)] > last_change
    ):
        return new_positions[old_positions.index(position)]
    label = f"Decision {position} of {original.modules[0].name}"
    label += f" ({key[0]} in {key[1]})" if is_inliner and key[0] else ""
    reason = "cannot be identified" if new_positions or key[0] is None else "no longer occurs"
    raise UsageError(
        f"{label} {reason} once the decisions before it are changed.",
        "Apply the earlier changes first, and select the next one from result.b.",
    )


def _with_details(compiled_module: RecompiledModule, **changes: Any) -> RecompiledModule:
    (module,) = compiled_module.view.metadata.modules
    module = replace(module, details=replace(module.details, **changes))
    return compiled_module._replace(view=compiled_module.view.with_metadata(modules=[module]))


def _combine_modules[L](
    original: View[L],
    modules: Sequence[RecompiledModule],
    callbacks: CaptureCallbacks,
    linker: Linker | None,
    link: LinkRecord | None,
) -> View[L]:
    """Return one log of `modules`. With a `linker`, it records their link with all others."""
    if linker and link:
        get_path = CompileCache().get_path
        objects = {m.view.modules[0].name: get_path(m.outcome.output_digest) for m in modules}
        if (objects := {**linker.objects, **objects}) != linker.objects:
            linker = replace(linker, objects=objects)
            link = replace(
                link, cost=linker.measure({}).cost, objects_digest=compute_digest(objects)
            )
        modules = [_with_details(module, link=link) for module in modules]
    view: View[L] = concatenate_views(module.view for module in modules)
    access = original.access._replace(capture_callbacks=replace(callbacks, linker=linker))
    return view.with_access(**access._asdict())


def _list_function_changes(result: _ModuleResult) -> list[FunctionChange]:
    old_sizes, new_sizes = result.before.function_sizes, result.after.function_sizes
    changes = (
        FunctionChange(demangle_symbol(n), old_sizes.get(n), new_sizes.get(n))
        for n in old_sizes | new_sizes
    )
    return [function for function in changes if function.change]
