"""LLVM's inliner, which asks for each call whether to inline it."""

import math
import struct
from collections.abc import Iterator, Mapping
from copy import replace
from typing import Any, ClassVar

import numpy as np

from ...arrays.extent import Extent
from ...arrays.spec import TensorSpec
from ..catalog import Key
from ..metadata import Scoring
from ..observation import Observation
from .advisor import (
    FINAL_COST,
    NUMBER_TYPES,
    ActionMetric,
    Advisor,
    CompilerFault,
    DecisionFunction,
)

CALLEE_BLOCK_COUNT = "callee_basic_block_count"
CALLEE_CONDITIONAL_BLOCKS = "callee_conditionally_executed_blocks"
_REPLIES: dict[float, bytes] = {action: struct.pack("<q", action) for action in (0, 1)}
FEATURE_DESCRIPTIONS = {
    "sroa_savings": "cost saved if the caller's stack variables can split into registers",
    "sroa_losses": "such savings that the callee's uses rule out",
    "load_elimination": "1 once a store or call rules out removing loads; else repeated loads",
    "call_penalty": "cost of the direct calls that the callee makes",
    "call_argument_setup": "cost of arguments to the callee's indirect calls that stay unresolved",
    "load_relative_intrinsic": "cost of llvm.load.relative calls",
    "lowered_call_arg_setup": "cost of arguments to its calls that have a known target",
    "indirect_call_penalty": "always 0, since LLVM never fills it in",
    "jump_table_penalty": "cost of switches that become jump tables",
    "case_cluster_penalty": "cost of switches with up to 3 case clusters",
    "switch_default_dest_penalty": "cost of switches whose default can be reached",
    "switch_penalty": "cost of switches that become trees of comparisons",
    "unsimplified_common_instructions": "cost of instructions that would not simplify",
    "num_loops": "cost of the callee's outermost live loops; 0 except at -Oz",
    "dead_blocks": "callee blocks that this call site cannot reach",
    "simplified_instructions": "callee instructions that would simplify",
    "constant_args": "constant arguments, as the cost model counts them",
    "constant_offset_ptr_args": "pointer arguments at a constant offset from a base",
    "callsite_cost": "cost of the call itself; negative, since inlining removes it",
    "cold_cc_penalty": "whether the callee has the cold calling convention",
    "last_call_to_static_bonus": "whether this is the only call of a local function",
    "is_multiple_blocks": "whether a live callee block ends in a branch with several targets",
    "nested_inlines": "indirect calls whose target becomes known and could be inlined",
    "nested_inline_cost_estimate": "cost of inlining those",
    "threshold": "not the heuristic's budget: on x86 it is 5, less 2 for each further live block",
    "callee_basic_block_count": "reachable blocks in the callee",
    "callsite_height": "the caller's height in the original call graph",
    "node_count": "functions now defined in the module",
    "nr_ctant_params": "constant arguments at this call site",
    "cost_estimate": "the heuristic's cost with no threshold; about 15,000 less for a sole call",
    "edge_count": "direct calls to functions now defined in the module",
    "caller_users": "uses of the caller, plus 1 if other modules can see it",
    "caller_conditionally_executed_blocks": "targets of the caller's conditional branches",
    "caller_basic_block_count": "reachable blocks in the caller",
    "callee_conditionally_executed_blocks": "targets of the callee's conditional branches",
    "callee_users": "uses of the callee, plus 1 if other modules can see it",
    "is_callee_avail_external": "whether the callee is available_externally",
    "is_caller_avail_external": "whether the caller is available_externally",
    "callee_embedding": "IR2Vec embedding of the callee",
    "caller_embedding": "IR2Vec embedding of the caller",
    "inlining_default": "what the compiler's own heuristic would do",
    "inlining_decision": "the action: 1 inlines the call",
}


class Inliner(Advisor):
    name = "inline"
    title = "inliner"
    signature = frozenset({"callee_users", "callsite_height", "cost_estimate"})
    action = "inlining_decision"
    default = "inlining_default"
    scores: ClassVar[Mapping[str, Scoring]] = {
        "delta_size": Scoring("size change", "lower", marker=2**31 - 1),
        # A module with a call has a positive cost, so a final 0 means that its end is missing.
        "reward": replace(FINAL_COST, marker=0),
    }
    feature_descriptions = FEATURE_DESCRIPTIONS
    action_names: ClassVar[Mapping[int, str]] = {0: "not inlined", 1: "inlined"}
    unbucketed_features = frozenset({"inlining_decision", "callee_embedding", "caller_embedding"})
    untrained_features = frozenset(
        {
            "inlining_default",
            "switch_default_dest_penalty",
            "is_callee_avail_external",
            "is_caller_avail_external",
        }
    )

    enable_flag = "-enable-ml-inliner=release"
    channel_flag = "-inliner-interactive-channel-base"
    default_flag = "-inliner-interactive-include-default"
    no_limit_flag = "-ml-advisor-size-increase-threshold=1e30"
    remarks_pass = "inline-ml"
    per_function = False
    policies: ClassVar[Mapping[str, DecisionFunction]] = {
        "default": lambda observation: observation.array("inlining_default").item(),
        "always": lambda observation: 1,
        "never": lambda observation: 0,
    }
    choice_names: ClassVar[Mapping[int, str]] = {0: "Keep the call", 1: "Inline"}

    def get_action_metric(
        self, specs: Mapping[Key, TensorSpec], action: str | None
    ) -> ActionMetric:
        if action != self.action:
            return super().get_action_metric(specs, action)
        return ActionMetric("inlined", lambda actions: (actions != 0).astype(np.float64))

    def compute_runaway_threshold(self, median: int) -> float:
        # A context is a whole module, which can have any size.
        return math.inf

    def find_faults(self, extents: Mapping[Key, Extent]) -> Iterator[CompilerFault]:
        if not extents.keys() >= {CALLEE_BLOCK_COUNT, CALLEE_CONDITIONAL_BLOCKS, self.default}:
            return
        # No callee has 0 blocks, and none with 1 has a branch: such counts are really decisions.
        blocks = extents[CALLEE_BLOCK_COUNT]
        if blocks.min == 0 or (blocks.max == 1 and extents[CALLEE_CONDITIONAL_BLOCKS].max):
            yield CompilerFault(
                "overwritten-feature",
                f"{CALLEE_BLOCK_COUNT} is overwritten",
                f"With {self.default_flag}, LLVM 17 to 19 store the default decision "
                "in it and leave inlining_default at 0. Neither feature can be trusted; "
                "LLVM 22 writes both correctly.",
                [CALLEE_BLOCK_COUNT, "inlining_default"],
            )

    def list_legal_actions(self, observation: Observation) -> list[int]:
        return [0, 1]

    def encode_reply(self, observation: Observation, action: Any) -> bytes | None:
        return _REPLIES.get(action) if isinstance(action, NUMBER_TYPES) else None

    def describe_legal_actions(self, observation: Observation) -> str:
        return "True or False"


INLINER = Inliner()
