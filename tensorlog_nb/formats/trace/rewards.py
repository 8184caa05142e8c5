"""Infers what `reward` means in a trace that another program wrote."""

from collections.abc import Sequence
from enum import IntFlag, auto

import numpy as np

from ...arrays.spec import Array, Schema
from ...core.advisors import infer_scoring
from ...core.advisors.advisor import FINAL_COST, TRAINING_REWARD
from ...core.metadata import Scoring


class RecordTrait(IntFlag):
    CONSTANT_REWARD = auto()
    AT_MOST_ONE = auto()
    """No reward exceeds 1, which is the maximum of `1 - cost / baseline`."""
    LAST_STEP_ONLY = auto()
    """The reward is 0 before the last step, as in a compiler's log."""
    IMITATION = auto()
    """The record has the features that ml-compiler-opt's `ModuleExplorer` adds."""


def compute_reward_traits(rewards: Array | None, lengths: Array) -> Array:
    """Return the reward traits of each record, given the step count of each."""
    traits = np.full(len(lengths), ~RecordTrait.IMITATION)
    if rewards is None or not rewards.size:
        return traits
    values, record_ends = np.ma.filled(rewards, 0), lengths.cumsum()
    bits = values.view(np.uint32)
    has_next_step = np.ones(len(values), bool)
    has_next_step[record_ends[lengths > 0] - 1] = False
    differs_from_next = np.append((bits[1:] != bits[:-1]).any(1), False)
    for trait, violations in (
        (RecordTrait.CONSTANT_REWARD, differs_from_next & has_next_step),
        (RecordTrait.AT_MOST_ONE, (values > 1).any(1)),
        (RecordTrait.LAST_STEP_ONLY, values.any(1) & has_next_step),
    ):
        traits[record_ends.searchsorted(np.flatnonzero(violations), "right")] &= int(~trait)
    return traits


def infer_trace_scoring(traits: RecordTrait, schemas: Sequence[Schema]) -> Scoring:
    """Return the scoring of a trace whose records all have `traits`.

    It has no direction unless the trace matches a convention of ml-compiler-opt or LLVM.
    """
    is_constant = RecordTrait.CONSTANT_REWARD in traits
    if is_constant and RecordTrait.IMITATION in traits:
        return FINAL_COST
    advisor_scoring = next(filter(None, map(infer_scoring, schemas)), None)
    if advisor_scoring and advisor_scoring.better:
        if is_constant and RecordTrait.AT_MOST_ONE in traits:
            return TRAINING_REWARD
        if RecordTrait.LAST_STEP_ONLY in traits:
            return advisor_scoring
    return Scoring("reward", final=is_constant)
