"""The policy that makes the decisions after a changed one."""

import re
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np

from ...analysis.policies.evaluation import compute_actions
from ...arrays.spec import Array
from ...core.advisors.advisor import Advisor
from ...core.metadata import Module
from ...core.observation import Observation
from ...core.view import View
from ...errors import TensorLogError
from ...storage.streams import expand_user_path
from ..process.policies import DEFAULT, Policy, resolve_policy
from .recompilation import get_module_advisor

_CHANGE_SUFFIX = re.compile(r" with decisions? [\d, ]+ changed$")


def find_own_policy(module_view: View) -> Policy | None:
    """Return the policy that made the log, if it is available and still returns its actions."""
    module = module_view.modules[0]
    policy: Policy | None = getattr(module_view.access.capture_callbacks, "policy", None)
    with suppress(TensorLogError):
        policy = policy or _load_policy(module)
        if policy.decide:
            departures = find_departures(module_view, policy)
            return policy if departures.keys() <= set(module.details.overrides) else None
    return None


def get_fallback_policy(module: Module) -> Policy:
    """Return the first built-in policy, which is the default if the compiler reports that."""
    policies = get_module_advisor(module).policies
    name = next(name for name in policies if module.details.with_default or name != DEFAULT)
    return Policy(name, policies[name])


def find_departures(module_view: View, policy: Policy) -> dict[int, Any]:
    """Return the action of `policy` at each position where the log has another."""
    assert policy.decide
    if not len(module_view):
        return {}
    logged_actions: Array = module_view.get_column(
        get_module_advisor(module_view.modules[0]).action
    ).ravel()
    # A priority is sent as a float32, so it is compared as one.
    actions = compute_actions(module_view, policy.decide).astype(logged_actions.dtype)
    return {
        index: actions[index].item() for index in np.flatnonzero(actions != logged_actions).tolist()
    }


def choose_other_action(advisor: Advisor, observation: Observation) -> int | None:
    """Return the last legal action that the log did not take, or None if there is none."""
    logged_action = observation.array(advisor.action).item()
    legal_actions = advisor.list_legal_actions(observation) or ()
    return next((action for action in reversed(legal_actions) if action != logged_action), None)


def format_changed_policy_name(module: Module, indexes: list[int]) -> str:
    noun = "decision" if len(indexes) == 1 else "decisions"
    name = _CHANGE_SUFFIX.sub("", module.policy)
    return f"{name} with {noun} {', '.join(map(str, indexes))} changed"


def _load_policy(module: Module) -> Policy:
    advisor, name = get_module_advisor(module), _CHANGE_SUFFIX.sub("", module.policy)
    path = Path(module.working_directory, expand_user_path(name))
    source = name if name in advisor.policies or not path.exists() else path
    policy = copy(resolve_policy(advisor.name, source, with_default=module.details.with_default))
    policy.name = name
    return policy
