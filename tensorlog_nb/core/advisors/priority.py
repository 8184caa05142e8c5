"""LLVM's priority advisor, which asks how soon a live range should get a register."""

import struct
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from ...arrays.extent import Extent
from ...arrays.spec import Array
from ..catalog import Key
from ..metadata import Scoring
from ..observation import Observation
from .advisor import FINAL_COST, NUMBER_TYPES, STAGES, Advisor, CompilerFault, DecisionFunction

# The largest float32 that fits an unsigned 32-bit integer.
MAX_PRIORITY = 2**32 - 256
FEATURE_DESCRIPTIONS = {
    "li_size": "total length of the live range's segments, in slot indexes",
    "stage": f"{STAGES}, 5 Done (in older LLVMs, 5 Memory and 6 Done)",
    "weight": "spill weight; infinite if the range cannot be spilled",
    "priority": "the action: larger is allocated first",
}


class Priority(Advisor):
    name = "priority"
    title = "priority advisor"
    signature = frozenset({"li_size", "stage", "weight"})
    action = "priority"
    scores: ClassVar[Mapping[str, Scoring]] = {"reward": FINAL_COST}
    feature_descriptions = FEATURE_DESCRIPTIONS
    infinite_features = frozenset({"weight"})
    undefined_reason = (
        "A priority becomes an unsigned integer, so a negative one or NaN is undefined."
    )

    enable_flag = "-regalloc-enable-priority-advisor=release"
    channel_flag = "-regalloc-priority-interactive-channel-base"
    policies: ClassVar[Mapping[str, DecisionFunction]] = {
        "longest-first": lambda observation: observation.array("li_size").item(),
        "all-equal": lambda observation: 0,
    }

    def find_undefined_actions(self, actions: Array) -> Array:
        return ~(actions >= 0)

    def find_faults(self, extents: Mapping[Key, Extent]) -> Iterator[CompilerFault]:
        names = sorted(self.signature)
        if all(extents[name].is_constant and extents[name].min == 0 for name in names):
            yield CompilerFault(
                "all-zero-features",
                "Every priority feature is 0",
                "LLVM fills them in only when it runs a model, so there is nothing to learn from.",
                names,
            )

    def encode_reply(self, observation: Observation, action: Any) -> bytes | None:
        is_legal = isinstance(action, NUMBER_TYPES) and 0 <= action <= MAX_PRIORITY
        return struct.pack("<f", action) if is_legal else None

    def describe_legal_actions(self, observation: Observation) -> str:
        return f"a number from 0 to {MAX_PRIORITY}"


PRIORITY = Priority()
