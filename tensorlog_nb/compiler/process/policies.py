"""The policy of a compile (a function, a model or a log), and the validation of its actions."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import PurePath
from typing import Any

import numpy as np

from ...analysis.policies.actions import require_role
from ...analysis.policies.evaluation import get_policy_name, resolve_policy_function
from ...core.advisors import get_advisor, get_roles
from ...core.advisors.advisor import Advisor, DecisionFunction
from ...core.metadata import Module
from ...core.observation import Observation
from ...core.view import View, get_view, is_log
from ...errors import LogNotFoundError, NotALogError, UsageError
from ...inference.model_files import NotAModelError
from ...inference.saved_policy import ACTION, SavedPolicy
from ...io.loading import open_view
from ...text_formatting import truncate_text
from ..arguments import PolicyArgument
from .replay_policy import RecordedDecisions, ReplayBranch, ReplayDecider, ReplayError

DEFAULT = "default"
NO_OUTPUTS: Mapping[str, Any] = {}
POLICY_LOCK = threading.RLock()
"""Held while parallel compiles call a user's function, which need not be thread-safe."""


class Policy:
    """The source of a compile's actions.

    `decide` returns an action, or a mapping that contains it under the advisor's action name.
    Without `decide`, the compiler runs without an advisor and uses its own heuristic.
    """

    def __init__(
        self,
        name: str,
        decide: DecisionFunction | None,
        *,
        is_limited: bool = True,
        is_plain: bool = False,
    ) -> None:
        self.name, self.decide = name, decide
        self.is_limited = is_limited
        """Whether LLVM's growth limit applies, as it does to a deployed model."""
        self.is_plain = is_plain
        """Whether the output must be that of the unmodified command."""
        self.uses_advisor = decide is not None or not is_plain
        self.model: SavedPolicy | None = None

    @contextmanager
    def open_decider(self, module: Module) -> Iterator[DecisionFunction]:
        """Yield the decision function for one compile of `module`."""
        assert self.decide
        yield self.decide


class ReplayPolicy(Policy):
    """Repeats the decisions of one module, to the end or up to `branch`."""

    def __init__(
        self,
        name: str,
        decisions: RecordedDecisions,
        branch: ReplayBranch | None = None,
        *,
        is_limited: bool = True,
    ) -> None:
        super().__init__(name, None, is_limited=is_limited)
        self._decisions, self._branch = decisions, branch

    @contextmanager
    def open_decider(self, module: Module) -> Iterator[DecisionFunction]:
        decider = ReplayDecider(self._decisions, self._branch)
        yield decider.decide
        decider.check_end()


class LogReplayPolicy(Policy):
    """Implements `policy=log`: each module repeats the decisions that the log has for it."""

    def __init__(self, view: View, advisor: Advisor) -> None:
        logged_advisor = get_roles(view).advisor
        if len(view) and logged_advisor != advisor:
            raise UsageError(
                f"policy is not a log of the {advisor.title}, so it cannot be replayed there.",
                *([f"Capture with advisor={logged_advisor.name!r}."] * bool(logged_advisor.name)),
            )
        self._view, self._advisor = view.sort_by_row(), advisor
        self._action = require_role(view, "action") if len(view) else advisor.action
        modules = view.modules
        self._module_names = [
            module.name or file_name.removesuffix(".log")
            for module, file_name in zip(modules, view.files.names, strict=True)
        ]
        super().__init__(
            f"replay of {view.metadata.policy or 'a log'}",
            None,
            is_limited=all(module.details.is_growth_limited for module in modules),
            is_plain=any(module.details.advised_output for module in modules),
        )
        self.uses_advisor = True

    @contextmanager
    def open_decider(self, module: Module) -> Iterator[DecisionFunction]:
        view = self._view.files.select_by_position(self._find_module_index(module.name))
        decisions = RecordedDecisions.from_view(view, module.name, self._advisor, self._action)
        with ReplayPolicy(self.name, decisions).open_decider(module) as decide:
            yield decide

    def _find_module_index(self, name: str) -> int:
        names = self._module_names
        if len(names) == 1 or name in names:
            return names.index(name) if name in names else 0
        # A single command names its module by the file name, and a project by the relative path.
        matches = [index for index, other in enumerate(names) if PurePath(other).name == name]
        if len(matches) != 1:
            raise ReplayError(
                f"The log has {'several modules' if matches else 'no module'} named {name}.",
                "Replay one of log.files.",
            )
        return matches[0]


def resolve_policy(
    advisor_name: str, policy: PolicyArgument, *, with_default: bool = True
) -> Policy:
    """Convert the `policy` argument of a public function to a `Policy`."""
    advisor = get_advisor(advisor_name)
    if is_log(policy):
        return _make_replay_policy(get_view(policy), advisor)
    if policy is None or (isinstance(policy, str) and policy.lower() == DEFAULT):
        if DEFAULT in advisor.policies and not with_default:
            names = ", ".join(name for name in advisor.policies if name != DEFAULT)
            raise UsageError(
                f"With with_default=False, the {advisor.title} does not report its default action.",
                f"Pass a function as policy, or one of: {names}.",
            )
        return Policy(DEFAULT, advisor.policies.get(DEFAULT), is_limited=False, is_plain=True)
    try:
        decide = resolve_policy_function(advisor, policy)
    except NotAModelError:
        with suppress(NotALogError, LogNotFoundError):
            return _make_replay_policy(open_view(policy), advisor)
        raise
    resolved_policy = Policy(advisor.find_builtin_name(decide) or get_policy_name(policy), decide)
    if isinstance(decide, SavedPolicy):
        resolved_policy.model = decide
        if decide.further_outputs:
            resolved_policy.decide = _MultiOutputDecider(decide, advisor.action)
    return resolved_policy


def encode_policy_result(
    advisor: Advisor, observation: Observation, result: Any
) -> tuple[bytes, Mapping[str, Any]]:
    """Return the reply to the compiler and the additional outputs in a policy's `result`."""
    # Most results are a legal Python number, which needs no conversion.
    if reply := advisor.encode_reply(observation, result):
        return reply, NO_OUTPUTS
    if not isinstance(result, Mapping):
        return encode_action(advisor, observation, result), NO_OUTPUTS
    outputs = dict(result)
    if advisor.action not in outputs:
        raise UsageError(
            f"A mapping returned by the policy must contain the key {advisor.action!r}, "
            f"got {truncate_text(repr(list(outputs)))}."
        )
    return encode_action(advisor, observation, outputs.pop(advisor.action)), outputs


def encode_action(advisor: Advisor, observation: Observation, action: Any) -> bytes:
    """Return the reply that encodes `action`, or raise `UsageError` if it is illegal."""
    if type(action) not in (int, float):
        action = np.asarray(action).item() if np.size(action) == 1 else action
    if (reply := advisor.encode_reply(observation, action)) is None:
        raise UsageError(
            f"The action for decision {observation.id} must be "
            f"{advisor.describe_legal_actions(observation)}, got {truncate_text(repr(action))}."
        )
    return reply


def _make_replay_policy(view: View, advisor: Advisor) -> Policy:
    # The register allocator's heuristic logs no decisions, so it is run again.
    if view.metadata.policy == DEFAULT and DEFAULT not in advisor.policies and not len(view):
        return resolve_policy(advisor.name, DEFAULT)
    return LogReplayPolicy(view, advisor)


class _MultiOutputDecider:
    def __init__(self, model: SavedPolicy, action_name: str) -> None:
        self._model, self._action_name = model, action_name

    def __call__(self, observation: Observation) -> dict[str, Any]:
        outputs = dict(self._model.answer(observation))
        return {self._action_name: outputs.pop(ACTION), **outputs}
