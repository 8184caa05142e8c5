"""ml-compiler-opt's training reward: how much lower a cost is than a baseline's."""

from copy import replace

import numpy as np

from ...arrays.spec import Array
from ...core.advisors import get_roles
from ...core.advisors.advisor import TRAINING_REWARD
from ...core.columns import build_added_column
from ...core.index import to_row_array
from ...core.metadata import MIXED_MEASURE
from ...core.view import View
from ...errors import UsageError
from ...text_formatting import format_count, format_list
from ..alignment import align_contexts
from ..episodes import compute_context_scores
from ..shared_scores import compute_shared_costs, get_whole_link

# Prevents a division by zero when the baseline is 0.
COST_OFFSET = 0.01


def with_rewards(view: View, baseline: View) -> View:
    """Return `view` with each context's reward as the score of all its steps.

    A cost belongs to a whole context, so a selection has the rewards of its whole log.
    """
    rewards = _compute_rewards(view.select_all(), baseline.select_all())
    rows = to_row_array(view.rows)
    contexts = view.get_context_numbers(rows)
    if (unscored_numbers := np.unique(contexts[np.ma.getmaskarray(rewards)[contexts]])).size:
        names = [view.format_context_label(number) for number in unscored_numbers[:8].tolist()]
        subject = format_count(len(unscored_numbers), "context")
        raise UsageError(
            f"The cost of {subject} is not known in both runs: "
            f"{format_list(names, len(unscored_numbers))}.",
            "Capture the baseline for the same modules, or select the others with log.where.",
        )
    column = build_added_column("reward", np.asarray(rewards)[contexts, np.newaxis], rows)
    # The baseline's files must not be overwritten either.
    return view.with_scores(column, protected_paths=baseline.origin.real_paths).with_metadata(
        modules=[
            replace(module, scoring=TRAINING_REWARD, details=replace(module.details, link=None))
            for module in view.metadata.modules
        ],
        roles={role: name for role, name in view.metadata.roles.items() if role != "better"},
        results=dict(enumerate(rewards.tolist())),
    )


def _compute_rewards(view: View, baseline: View) -> Array:
    """Return each context's reward, masked where either cost is unknown."""
    costs, baseline_costs = _get_costs(view, "log"), _get_costs(baseline, "baseline")
    link, baseline_link = get_whole_link(view), get_whole_link(baseline)
    if link and baseline_link and link.measure == baseline_link.measure:
        # The linked file has one cost, which every decision in it shares.
        costs[:], baseline_costs[:] = link.cost, baseline_link.cost
    measure, baseline_measure = (get_roles(run).scoring.measure for run in (view, baseline))
    if measure != baseline_measure:
        raise UsageError(
            f"The log measures {measure}, but the baseline measures {baseline_measure}."
        )
    positions, baseline_positions = align_contexts(view, baseline).pairs.T
    rewards: Array = np.ma.masked_all(len(costs), np.float32)
    rewards[positions] = 1 - (costs[positions] + COST_OFFSET) / (
        baseline_costs[baseline_positions] + COST_OFFSET
    )
    return rewards


def _get_costs(view: View, noun: str) -> Array:
    scoring, scores = get_roles(view).scoring, compute_context_scores(view)
    if scores is None:
        raise UsageError(f"The {noun} has no score.", 'Capture it with score="size".')
    if not scoring.final or scoring.better != "lower" or scoring.measure == MIXED_MEASURE:
        raise UsageError(f"A reward requires final costs, but the {noun} has a {scoring.measure}.")
    return compute_shared_costs(view).astype(np.float64)
