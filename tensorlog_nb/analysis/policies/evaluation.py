"""Evaluates a policy on the observations of a log, without compiling."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...arrays.column_buffers import find_missing_rows
from ...arrays.result import ListResult
from ...arrays.spec import Array
from ...arrays.summary import is_real
from ...core.advisors import get_roles
from ...core.advisors.advisor import Advisor, DecisionFunction
from ...core.catalog import Key
from ...core.observation import Observation
from ...core.view import View
from ...errors import UnknownNameError, UsageError
from ...inference.saved_policy import ACTION, SavedPolicy, load_policy
from ...redaction import redact_home
from ...runtime.executor import LOCAL_EXECUTOR
from ...storage.streams import expand_user_path
from ...text_formatting import truncate_text

# At this sample size, a fraction is within about 1% of the whole log's.
MAX_SHUFFLED_OBSERVATIONS = 10_000

Columns = Mapping[Key, Array]


class Influence(NamedTuple):
    name: str
    changed: float
    """The fraction of actions that change when this feature is shuffled."""


@dataclass(frozen=True, repr=False, eq=False)
class PolicyRanking(ListResult[Influence]):
    """The features that a policy reads, ordered by how often they change its action.

    Each entry has a `name` and the fraction of actions that `changed`. `observations` is the sample
    size, and `unread` names the log's features that the model has no input for.

    >>> tl.load(tl.sample("inline")).rank_features(tl.sample("inliner-policy"))[0].name
    'cost_estimate'
    """

    log: View
    policy: str
    entries: list[Influence]
    observations: int
    unread: list[str]


def resolve_policy_function(advisor: Advisor, policy: Any) -> DecisionFunction:
    """Return `policy` itself, the built-in of that name, or the model at that path."""
    if callable(policy):
        return policy  # type: ignore[no-any-return]
    if not isinstance(policy, str | os.PathLike):
        raise UsageError(
            "The policy must be a function, the name of a built-in or the path of a model, "
            f"not a {type(policy).__name__}."
        )
    name_or_path = os.fspath(policy)
    if isinstance(policy, str):
        if built_in := advisor.policies.get(name_or_path.lower().replace("_", "-")):
            return built_in
        is_path = not {os.sep, ".", "#"}.isdisjoint(name_or_path)
        if not (is_path or os.path.exists(expand_user_path(name_or_path))):  # noqa: PTH110
            raise UnknownNameError.from_known_names(
                "built-in policy or saved policy", name_or_path, advisor.policies
            )
    return load_policy(name_or_path)


def get_policy_name(policy: Any) -> str:
    if isinstance(policy, SavedPolicy):
        return policy.name
    if callable(policy):
        return str(getattr(policy, "__name__", type(policy).__name__))
    return redact_home(str(policy))


def with_policy(view: View, policy: Any, name: str) -> View:
    decide = resolve_policy_function(get_roles(view).advisor, policy)
    for output, values in _evaluate_in_chunks(view, decide, include_outputs=True).items():
        view = view.with_column(name if output == ACTION else f"{name}_{output}", values)
    return view


def compute_actions(view: View, decide: DecisionFunction) -> Array:
    """Return the action for each observation, ignoring the policy's other outputs."""
    return _evaluate_in_chunks(view, decide, include_outputs=False)[ACTION].ravel()


def _evaluate_in_chunks(
    view: View, decide: DecisionFunction, *, include_outputs: bool
) -> dict[str, Array]:
    """Return the action column and, with `include_outputs`, the other outputs."""
    keys, mask = _get_input_keys(view, decide), get_roles(view).mask

    def evaluate_chunk(chunk: View) -> dict[str, Array]:
        columns = chunk.read({*keys, mask} if mask else keys)
        outputs = _evaluate_policy(
            decide, chunk, columns, np.arange(len(chunk)), include_outputs=include_outputs
        )
        _require_legal(view, chunk, outputs[ACTION], columns[mask] if mask else None)
        return outputs

    if isinstance(decide, SavedPolicy):
        parts = list(view.map_chunks("Evaluating the policy", evaluate_chunk))
    else:
        # A user function may be stateful, so it is called in this thread and in order.
        parts = [
            evaluate_chunk(view.select_chunk(*bounds)) for bounds in view.compute_chunk_bounds()
        ]
    if not parts:
        return {ACTION: np.zeros((0, 1), np.int64)}
    outputs = _join_outputs(parts, np.concatenate)
    # Logs store an action with shape [1].
    return outputs | {ACTION: outputs[ACTION].reshape(-1, 1)}


def rank_by_shuffling(view: View, policy: Any) -> PolicyRanking:
    roles, generator = get_roles(view), np.random.default_rng(0)
    decide = resolve_policy_function(roles.advisor, policy)
    if not len(view):
        raise UsageError("The log has no observations to evaluate the policy on.")
    keys, sample = _get_input_keys(view, decide), view
    if len(view) > MAX_SHUFFLED_OBSERVATIONS:
        sample = view[
            np.sort(generator.choice(len(view), MAX_SHUFFLED_OBSERVATIONS, replace=False))
        ]
    columns = sample.read({*keys, roles.mask} if roles.mask else keys)
    original_actions = _evaluate_policy(decide, sample, columns, np.arange(len(sample)))[ACTION]

    def measure_influence(name: str) -> Influence:
        legal_mask = (
            np.asarray(columns[roles.mask] != 0) if roles.mask and name in roles.masked else None
        )
        shuffled_column = _shuffle_column(columns[name], legal_mask)
        rows = _find_differing_rows(shuffled_column, columns[name])
        shuffled_actions = _evaluate_policy(
            decide, sample, {**columns, name: shuffled_column}, rows
        )[ACTION]
        return Influence(
            name, float((shuffled_actions != original_actions[rows]).sum() / len(sample))
        )

    # The mask is not shuffled, since the original action could become illegal.
    feature_names = [name for name in view.features if name not in (roles.action, roles.mask)]
    names = [name for name in feature_names if name in keys]
    is_saved = isinstance(decide, SavedPolicy)
    influences = (
        LOCAL_EXECUTOR.map("Shuffling", measure_influence, names)
        if is_saved
        else map(measure_influence, names)
    )
    ranked_influences = sorted(influences, key=lambda influence: -influence.changed)
    unread_names = [name for name in feature_names if name not in keys]
    return PolicyRanking(
        view, get_policy_name(policy), ranked_influences, len(sample), unread_names
    )


def _get_input_keys(view: View, decide: DecisionFunction) -> list[Key]:
    if not isinstance(decide, SavedPolicy):
        return list(view.specs)
    if len(view):
        decide.require_features(view.features)
    return list(decide.features)


def _evaluate_policy(
    decide: DecisionFunction,
    view: View,
    columns: Columns,
    positions: Array,
    *,
    include_outputs: bool = False,
) -> dict[str, Array]:
    """Evaluate `decide` at `positions` of `view`, with values taken from `columns`."""
    if not len(positions):
        return {ACTION: np.zeros(0)}
    if not isinstance(decide, SavedPolicy):
        steps = (Observation(view, position, columns, position) for position in positions.tolist())
        outputs = [_parse_outputs(decide(step), step) for step in steps]
        return _join_outputs(
            outputs if include_outputs else [{ACTION: row[ACTION]} for row in outputs], np.array
        )
    for name in decide.features:
        if np.ma.is_masked(columns[name]):
            row = view.rows[int(find_missing_rows(columns[name]).argmax())]
            raise UsageError(
                f"The policy {decide.name} reads {name}, which observation {row:,} lacks.",
                "Select the observations of its own advisor first.",
            )
    if len(positions) < len(view):
        columns = {name: columns[name][positions] for name in decide.features}
    return decide.answers(columns, len(positions))


def _join_outputs(
    parts: list[dict[str, Any]], join: Callable[[list[Any]], Array]
) -> dict[str, Array]:
    """Return a column for each output."""
    columns = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        try:
            columns[name] = join([part[name] for part in parts])
        except KeyError, ValueError:
            raise UsageError(
                f"The policy's output {name!r} cannot become a column.",
                "Return it for every observation, with the same shape each time.",
            ) from None
    return columns


def _parse_outputs(answer: Any, observation: Observation) -> dict[str, Any]:
    """Normalize a function's result: an action, or a mapping with other outputs too."""
    other_outputs = dict(answer) if isinstance(answer, Mapping) else {}
    array = np.asarray(
        other_outputs.pop(get_roles(observation.view).advisor.action, None)
        if other_outputs
        else answer
    )
    if array.size != 1 or not is_real(array.dtype):
        raise UsageError(
            f"The policy's action for observation {observation.row:,} must be one number, "
            f"got {truncate_text(repr(answer))}."
        )
    return {**other_outputs, ACTION: int(array.item()) if array.dtype == bool else array.item()}


def _require_legal(view: View, chunk: View, actions: Array, mask: Array | None) -> None:
    advisor = get_roles(view).advisor
    is_illegal = advisor.find_undefined_actions(actions)
    if advisor.action_names:
        is_illegal |= ~np.isin(actions, list(advisor.action_names))
    if mask is not None:
        legal_mask = np.ma.filled(mask, 1).reshape(len(actions), -1) != 0
        is_illegal |= ~(legal_mask & (np.arange(legal_mask.shape[1]) == actions[:, None])).any(1)
    if is_illegal.any():
        step = chunk[int(is_illegal.argmax())]
        raise UsageError(
            f"The policy's action for observation {step.row:,} must be "
            f"{advisor.describe_legal_actions(step) or 'a choice that the mask allows'}, "
            f"got {actions[step.position]}."
        )


def _shuffle_column(column: Array, legal_mask: Array | None) -> Array:
    """Return a shuffled copy. With `legal_mask`, only those candidates' values are permuted."""
    generator = np.random.default_rng(0)
    if legal_mask is None:
        return column[generator.permutation(len(column))]
    shuffled_column = column.copy()
    shuffled_column[legal_mask] = generator.permutation(column[legal_mask])
    return shuffled_column


def _find_differing_rows(first: Array, second: Array) -> Array:
    if first.dtype == object:
        return np.arange(len(first))
    return np.flatnonzero(np.ma.filled(first != second, True).reshape(len(first), -1).any(1))
