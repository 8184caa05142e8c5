"""The cost of a compile: its size, its spills, or the result of a user's function."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ...core.advisors.advisor import OUTLINED_CONTEXT, Advisor
from ...core.metadata import Scoring
from ...errors import UsageError
from ...provenance.remarks import read_remarks
from ...text_formatting import truncate_text
from ..arguments import ScoreArgument
from .invocation import Invocation
from .sizes import can_outline, measure_function_sizes, measure_text_size

type Costs = float | Mapping[str, float]

BUILTIN_SCORES = ("size", "spills")
SPILLS_PASS = "regalloc"
# This pass reports the stack size of every compiled function. LLVM 23 added the hyphen.
FUNCTIONS_PASS = "prolog-?epilog"


def get_score_name(score: ScoreArgument) -> str:
    if callable(score):
        return getattr(score, "__name__", type(score).__name__)
    return str(score or "").lower()


def validate_score(score: ScoreArgument) -> ScoreArgument:
    """Return `score` with a built-in name normalized, or raise `UsageError`."""
    if score is None or callable(score):
        return score
    if get_score_name(score) not in BUILTIN_SCORES:
        raise UsageError(
            f'score must be "size", "spills" or a function of the output path, got {score!r}.'
        )
    return get_score_name(score)


def make_scoring(score: ScoreArgument, advisor: Advisor) -> Scoring | None:
    """Return the scoring of `score`. Distinct measures keep unlike costs out of one total."""
    if score is None:
        return None
    measures = {"size": "code size" if advisor.per_function else "size", "spills": "spill cost"}
    measure = f"cost by {get_score_name(score)}" if callable(score) else measures[score]
    return Scoring(measure, "lower", final=True)


def measure_costs(
    score: ScoreArgument,
    advisor: Advisor,
    invocation: Invocation,
    remarks_path: Path,
    context_names: Collection[str],
) -> Costs | None:
    """Return the cost of the output, or the cost of each function if contexts are functions."""
    if score is None:
        return None
    if callable(score):
        return validate_costs(score(invocation.output))
    if score == "spills":
        costs = _read_spill_costs(remarks_path)
        return costs if advisor.per_function else sum(costs.values())
    if not advisor.per_function:
        return measure_text_size(invocation.output, invocation)
    sizes = measure_function_sizes(invocation.output, invocation)
    costs = {name: sizes[name] for name in context_names if name in sizes}
    # Runs are compared by context, so the context must also exist where nothing was outlined.
    if OUTLINED_CONTEXT in sizes or (costs and can_outline(invocation)):
        costs[OUTLINED_CONTEXT] = sizes.get(OUTLINED_CONTEXT, 0)
    return costs


def sum_costs(costs: Costs) -> float:
    """Return the total of `costs`, as an int if it is integral."""
    total = float(sum(costs.values()) if isinstance(costs, Mapping) else costs)
    return int(total) if total.is_integer() else total


def validate_costs(costs: Any) -> Costs:
    """Return the result of a score function as floats, or raise `UsageError`."""
    try:
        if isinstance(costs, Mapping):
            return {name: float(cost) for name, cost in costs.items() if cost is not None}
        return float(costs)
    except TypeError, ValueError:
        raise UsageError(
            "A score function must return a number or a mapping from function names to numbers, "
            f"got {truncate_text(repr(costs))}."
        ) from None


def list_compiled_functions(remarks_path: Path) -> list[str]:
    """Return the names of the compiled functions, in code generation order."""
    remarks = read_remarks(remarks_path, FUNCTIONS_PASS, "StackSize")
    return [remark["Function"] for remark in remarks]


def read_allocator_statistics(remarks_path: Path) -> dict[str, Counter[str]]:
    """Return each function's counts and costs of spills, reloads and copies, by LLVM's keys."""
    statistics = defaultdict[str, Counter[str]](Counter)
    for remark in read_remarks(remarks_path, SPILLS_PASS, "SpillReloadCopies"):
        values: Any = {k: float(v) for k, v in remark.items() if k.startswith(("Num", "Total"))}
        statistics[remark["Function"]].update(values)
    return statistics


def _read_spill_costs(remarks_path: Path) -> dict[str, float]:
    """Return each function's spills and reloads, weighted by block frequency."""
    statistics = read_allocator_statistics(remarks_path)
    keys = [f"Total{kind}Cost" for kind in ("Spills", "FoldedSpills", "Reloads", "FoldedReloads")]
    return dict.fromkeys(list_compiled_functions(remarks_path), 0.0) | {
        name: float(sum(values[key] for key in keys)) for name, values in statistics.items()
    }
