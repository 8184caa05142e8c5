"""Deciding whether compiling a module again would reproduce its existing log."""

from pathlib import Path

import numpy as np

from ...core.advisors.advisor import Advisor
from ...core.metadata import Module
from ...errors import TensorLogError
from ..process.decision import iter_logged_decisions
from ..process.policies import Policy, encode_policy_result


def has_same_actions(
    policy: Policy, advisor: Advisor, module: Module, log_path: Path, feature_count: int
) -> bool:
    """Return whether `policy` still returns every action and output in the log at `log_path`.

    A function may depend on any state, so it has to be called. Compiles are deterministic, so the
    same actions would lead to the same observations.
    """
    if not policy.uses_advisor:
        return True
    try:
        with policy.open_decider(module) as decide, log_path.open("rb") as file:
            for observation, logged_record in iter_logged_decisions(
                file, module.name, feature_count
            ):
                reply, outputs = encode_policy_result(advisor, observation, decide(observation))
                *output_names, action_name = logged_record.dtype.names or ()
                if logged_record[action_name].tobytes() != reply or len(output_names) != len(
                    outputs
                ):
                    return False
                if not all(
                    np.array_equal(logged_record[name].ravel(), np.ravel(value))
                    for name, value in zip(output_names, outputs.values(), strict=True)
                ):
                    return False
    except TensorLogError:
        return False
    return True
