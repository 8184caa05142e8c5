"""LLVM's eviction advisor, which asks whose register a live range should take."""

import struct
from collections.abc import Mapping
from copy import replace
from typing import Any, ClassVar

import numpy as np

from ...arrays.spec import TensorSpec
from ..catalog import Key
from ..metadata import Scoring
from ..observation import Observation
from .advisor import FINAL_COST, STAGES, ActionMetric, Advisor, DecisionFunction

RUNAWAY_EVICTIONS = 10_000
_SCALED = {
    "nr_urgent": "occupants that only an urgent range may evict",
    "nr_broken_hints": "occupants that now have their preferred register",
    "nr_rematerializable": "occupants that can be recomputed, not reloaded",
    "nr_defs_and_uses": "the occupants' definitions and uses",
    "weighed_reads_by_max": "their pure reads, weighted by block frequency",
    "weighed_writes_by_max": "their pure writes, weighted by block frequency",
    "weighed_read_writes_by_max": "their read-and-writes, weighted by block frequency",
    "weighed_indvars_by_max": "their writes in loop exits, weighted likewise",
    "hint_weights_by_max": "their hinted copies, weighted by block frequency",
    "start_bb_freq_by_max": "frequency of the block where they begin",
    "end_bb_freq_by_max": "frequency of the block where they end",
    "hottest_bb_freq_by_max": "frequency of the hottest block that uses them",
    "liverange_size": "distance from their first start to their last end",
    "use_def_density": "their largest spill weight; NaN if one cannot spill",
}
FEATURE_DESCRIPTIONS = {
    "mask": "1 for a legal choice; the last column is the range being allocated",
    "is_free": "whether nothing occupies the register",
    "is_hint": "whether the range being allocated prefers this register",
    "is_local": "for a one-block range, one-block occupants that cannot move",
    **{name: f"{meaning} (scaled)" for name, meaning in _SCALED.items()},
    "max_stage": f"the occupants' latest stage: {STAGES}",
    "min_stage": "their earliest stage",
    "progress": "ranges still queued, over the function's virtual registers at the start",
    "instructions": "opcodes of the instructions that the ranges span",
    "instructions_mapping": "which candidates are live at which of those instructions",
    "mbb_frequencies": "frequencies of the blocks that contain them",
    "mbb_mapping": "the block of each instruction",
    "index_to_evict": "the action: a position in the allocation order, or the last to evict none",
}


def _list_legal_columns(observation: Observation) -> list[int]:
    return list(observation.array("mask").ravel().nonzero()[0].tolist())


class Eviction(Advisor):
    name = "evict"
    title = "eviction advisor"
    signature = frozenset({"mask", "nr_urgent", "liverange_size"})
    action = "index_to_evict"
    mask = "mask"
    # A function with evictions has a positive cost, so a final 0 means that its end is missing.
    scores: ClassVar[Mapping[str, Scoring]] = {"reward": replace(FINAL_COST, marker=0)}
    feature_descriptions = FEATURE_DESCRIPTIONS
    footnote = "LLVM divides each scaled feature by its largest value in the observation."
    unbucketed_features = frozenset(
        {"mask", "nr_urgent", "is_hint", "is_local", "is_free", "max_stage", "min_stage"}
    )

    enable_flag = "-regalloc-enable-advisor=release"
    channel_flag = "-regalloc-evict-interactive-channel-base"
    policies: ClassVar[Mapping[str, DecisionFunction]] = {
        "last-legal": lambda observation: _list_legal_columns(observation)[-1],
        "first-legal": lambda observation: _list_legal_columns(observation)[0],
    }
    choice_title = "Evict column"

    def get_action_metric(
        self, specs: Mapping[Key, TensorSpec], action: str | None
    ) -> ActionMetric:
        own_column = self.get_own_column(specs["mask"].size)
        return ActionMetric("evicting", lambda actions: (actions != own_column).astype(np.float64))

    def compute_runaway_threshold(self, median: int) -> float:
        return min(super().compute_runaway_threshold(median), RUNAWAY_EVICTIONS)

    def get_own_column(self, candidate_count: int) -> int:
        return candidate_count - 1

    def list_legal_actions(self, observation: Observation) -> list[int]:
        return _list_legal_columns(observation)

    def encode_reply(self, observation: Observation, action: Any) -> bytes | None:
        # An illegal column would crash the compiler.
        mask = observation.array("mask")
        is_legal = type(action) is int and 0 <= action < mask.size and mask.item(action)
        return struct.pack("<q", action) if is_legal else None

    def describe_legal_actions(self, observation: Observation) -> str:
        return f"one of the legal columns {_list_legal_columns(observation)}"


EVICTION = Eviction()
