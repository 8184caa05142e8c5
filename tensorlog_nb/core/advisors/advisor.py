"""The interface of an advisor. Its defaults apply to a log that no known advisor wrote."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ...arrays.extent import Extent
from ...arrays.spec import Array, TensorSpec
from ..catalog import Key
from ..metadata import Scoring
from ..observation import Observation

type DecisionFunction = Callable[[Observation], Any]

NUMBER_TYPES = int, float
FINAL_COST = Scoring("final cost", "lower", final=True)
TRAINING_REWARD = Scoring("reward", "higher", final=True)
STAGES = "0 New, 1 Assign, 2 Split, 3 Split2, 4 Spill"
MIN_RUNAWAY_STEPS = 1000
RUNAWAY_RATIO = 20
OUTLINED_CONTEXT = "(outlined functions)"
"""The context that counts the code of all functions that the machine outliner created."""


class CompilerFault(NamedTuple):
    """A known bug of the compiler that wrote a log."""

    kind: str
    title: str
    explanation: str
    features: Sequence[str]


class ActionMetric(NamedTuple):
    """A value per action, whose mean summarizes the actions of a context."""

    label: str
    measure: Callable[[Array], Array]


class Advisor:
    name = ""
    title = ""
    signature: frozenset[str] = frozenset()
    """The features that every LLVM version logs."""
    action = ""
    default: str | None = None
    mask: str | None = None
    scores: ClassVar[Mapping[str, Scoring]] = {}
    """The scoring for each name that the compiler gives a score."""
    feature_descriptions: ClassVar[Mapping[str, str]] = {}
    footnote = ""
    """A note that applies to several feature descriptions."""
    action_names: ClassVar[Mapping[int, str]] = {}
    infinite_features: frozenset[str] = frozenset()
    """The features in which infinity is a valid value."""
    unbucketed_features: frozenset[str] = frozenset()
    """Features for which ml-compiler-opt makes no vocabulary."""
    untrained_features: frozenset[str] = frozenset()
    """Features that the signature of ml-compiler-opt lacks."""
    undefined_reason = ""
    """Why the actions from `find_undefined_actions` are invalid, if there can be any."""

    enable_flag = ""
    channel_flag = ""
    default_flag = ""
    """The option that makes the compiler report its default action, if it has one."""
    no_limit_flag = ""
    """The option that disables LLVM's growth limit, if it has one."""
    remarks_pass = ""
    """The pass whose remarks give each decision's source location, if it has one."""
    per_function = True
    """Whether a context is a function. Otherwise it is the whole module."""
    policies: ClassVar[Mapping[str, DecisionFunction]] = {}
    """The built-in policies. Without a "default", LLVM's heuristic runs only with no advisor."""
    choice_title = ""
    choice_names: ClassVar[Mapping[int, str]] = {}
    """With `choice_title`, the labels of the actions when deciding by hand."""

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other)

    def __hash__(self) -> int:
        return hash(self.name)

    def find_builtin_name(self, decide: DecisionFunction) -> str | None:
        """Return the name of `decide`, if it is a built-in policy."""
        return next((name for name, builtin in self.policies.items() if builtin is decide), None)

    def get_action_metric(
        self, specs: Mapping[Key, TensorSpec], action: str | None
    ) -> ActionMetric:
        return ActionMetric("mean action", lambda actions: actions.astype(np.float64))

    def compute_runaway_threshold(self, median: int) -> float:
        """Return the context length that is anomalous, given the `median` length."""
        return max(MIN_RUNAWAY_STEPS, RUNAWAY_RATIO * median)

    def get_own_column(self, candidate_count: int) -> int | None:
        """Return the index of the candidate that means choosing none of the others."""
        return None

    def find_undefined_actions(self, actions: Array) -> Array:
        """Return a mask of the actions that are invalid whatever the legality mask."""
        return np.zeros(actions.shape, bool)

    def find_faults(self, extents: Mapping[Key, Extent]) -> Iterator[CompilerFault]:
        return iter(())

    def list_legal_actions(self, observation: Observation) -> list[int] | None:
        """Return the legal actions, or None if an action is a number from a range."""
        return None

    def encode_reply(self, observation: Observation, action: Any) -> bytes | None:
        """Return `action` in the compiler's encoding, or None if it is illegal."""
        return None

    def describe_legal_actions(self, observation: Observation) -> str:
        """Return a phrase that describes the legal actions."""
        return ""
