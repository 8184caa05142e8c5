"""Replaying logged actions to a compiler, while checking that its observations match the log."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...arrays.spec import Array
from ...core.advisors.advisor import Advisor, DecisionFunction
from ...core.catalog import Field
from ...core.index import to_row_array
from ...core.observation import Observation
from ...core.view import View
from ...demangling import format_context_name
from ...errors import CaptureError, UsageError
from ...text_formatting import format_count, format_list, truncate_text
from .decision import PendingObservation


class ReplayError(CaptureError):
    """The compiler's observations or output differ from those that the log recorded."""


class DecisionKey(NamedTuple):
    """Identifies a decision within one command."""

    function: str
    """Empty for the inliner, whose decisions are numbered across all modules of the command."""
    occurrence: int
    """Distinguishes local functions of the same name in the modules of a link."""
    id: int


class _KeyCounter:
    """Assigns a key to each decision of a command, in order."""

    def __init__(self, per_function: bool) -> None:
        self._per_function, self._counts = per_function, Counter[str]()

    def assign_key(self, context: str, id: int) -> DecisionKey:
        if not self._per_function:
            self._counts[""] += 1
            return DecisionKey("", 0, self._counts[""] - 1)
        self._counts[context] += id == 0
        return DecisionKey(context, self._counts[context], id)


@dataclass(frozen=True, eq=False)
class RecordedDecisions:
    """The decisions of one module as plain arrays, which are cheap to send to a worker."""

    module: str
    per_function: bool
    positions: Mapping[DecisionKey, int]
    features: Mapping[str, Array]
    actions: list[Any]
    rows: Array
    """The row of each decision in the whole log."""

    @classmethod
    def from_view(cls, view: View, module: str, advisor: Advisor, action: str) -> RecordedDecisions:
        rows, names = to_row_array(view.rows), view.metadata.context_names
        if not len(view):
            return cls(module, advisor.per_function, {}, {}, [], rows)
        columns = view.read([*view.features, Field.ID])
        if np.ma.is_masked(columns[action]):
            raise UsageError(f"Some observations of {module} have no {action}.")
        contexts = [names[number] for number in view.get_context_numbers(rows)]
        assign_key = _KeyCounter(advisor.per_function).assign_key
        keys = map(assign_key, contexts, columns[Field.ID].tolist(), strict=True)
        positions = {key: position for position, key in enumerate(keys)}
        if len(positions) < len(view):
            raise UsageError(f"{module} has duplicate decisions, so it is not one compile's log.")
        features = {name: np.asarray(columns[name]) for name in view.features}
        actions = columns[action].ravel().tolist()
        return cls(module, advisor.per_function, positions, features, actions, rows)

    def __len__(self) -> int:
        return len(self.actions)


class ReplayBranch(NamedTuple):
    """The decision after which a replay stops following the log."""

    position: int
    decide_later: DecisionFunction
    action: Any = None
    """The action for the decision at `position`, or None for the logged one."""
    rejoins: bool = False
    """Whether the replay resumes with the next function."""


class ReplayDecider:
    """Supplies the actions for one compile."""

    def __init__(self, decisions: RecordedDecisions, branch: ReplayBranch | None) -> None:
        self._decisions, self._branch = decisions, branch
        self._keys = _KeyCounter(decisions.per_function)
        self._replayed_count = 0
        self._branch_key: DecisionKey | None = None
        """Set once the replay has passed the branch."""
        self._feature_names: list[str] = []
        self._expected_records: list[bytes] = []

    def decide(self, observation: Observation) -> Any:
        branch, key = self._branch, self._keys.assign_key(observation.context, observation.id)
        if branch and self._branch_key and (self._branch_key[:2] == key[:2] or not branch.rejoins):
            return branch.decide_later(observation)
        if (position := self._decisions.positions.get(key)) is None:
            raise ReplayError(
                f"The compiler requested {self._format_decision(key)}, which is not in the log."
            )
        self._check_features(observation, key, position)
        self._replayed_count += 1
        if branch and position == branch.position:
            self._branch_key = key
            if branch.action is not None:
                return branch.action
        return self._decisions.actions[position]

    def check_end(self) -> None:
        """Raise if the compile ended before the log or the branch did."""
        decisions = self._decisions
        if self._branch_key is None and self._replayed_count < len(decisions):
            raise ReplayError(
                f"The compile of {decisions.module} ended after "
                f"{format_count(self._replayed_count, 'decision')}, "
                f"but the log has {len(decisions):,}."
            )

    def _check_features(self, observation: Observation, key: DecisionKey, position: int) -> None:
        if not self._expected_records:
            self._encode_expected_records(observation)
        record = self._expected_records[position]
        # If the log has every feature, the compiler's record needs no decoding.
        if isinstance(observation, PendingObservation) and observation.record == record:
            return
        arrays = list(map(observation.array, self._feature_names))
        if b"".join(arrays) == record:
            return
        mismatches = {
            name: (actual, expected)
            for name, actual in zip(self._feature_names, arrays, strict=True)
            if actual.tobytes()
            != (expected := self._decisions.features[name][position]).astype(actual.dtype).tobytes()
        }
        name, (actual, expected) = next(iter(mismatches.items()))
        is_scalar = actual.size == expected.size == 1
        raise ReplayError(
            f"The compiler's {self._format_decision(key)} differs from the log's observation "
            f"{self._decisions.rows[position]:,} in {format_list(list(mismatches), limit=3)}."
            + (f" {name} is {actual.item()}, expected {expected.item()}." if is_scalar else "")
        )

    def _encode_expected_records(self, first: Observation) -> None:
        """Encode each logged decision, in the features that both the log and the compiler have."""
        features, count = self._decisions.features, len(self._decisions)
        self._feature_names = [name for name in first if name in features]
        columns = [
            features[name].astype(first.specs[name].dtype).reshape(count, -1).view(np.uint8)
            for name in self._feature_names
        ]
        self._expected_records = [record.tobytes() for record in np.hstack(columns)]

    def _format_decision(self, key: DecisionKey) -> str:
        function = f" of {truncate_text(format_context_name(key.function))}" if key.function else ""
        return f"decision {key.id:,}{function} in {self._decisions.module}"
