"""Selection of a diff's suspect from the cumulative SQNR of its tensors."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from .operands import Operand

SLIGHT_DROP_DB, STEEP_DROP_DB = 3, 12
# A noisy model has few decibels left to lose, so a drop also counts if the error grows by this
# fraction of the signal.
MIN_ERROR_GROWTH = 0.2
# Ordinary 8-bit rounding gives an SQNR between these two, whatever dtype the outputs have.
MIN_INT8_DB, MAX_INT8_DB = 20, 55
# Rounding to each dtype stays above these values, even after several layers.
ROUNDING_DB = {"float64": 100, "float32": 100, "float16": 45, "bfloat16": 28}
QUANTIZED_DB = 25
# Parallel branches, such as keys and values after queries, are shorter than this.
RECOVERY_LENGTH = 3
MIN_OUTLIER_GAP_DB = 20


class TensorSqnr(NamedTuple):
    name: str
    sqnr: float
    """Minus infinity if a NaN or an infinity is on only one side."""
    rounding_sqnr: float
    is_mismatched: bool


class SqnrDrop(NamedTuple):
    position: int
    tensor: TensorSqnr
    previous_sqnr: float
    """The lowest SQNR of the earlier tensors."""

    @property
    def error_growth(self) -> float:
        """The growth of the error as a fraction of the signal, with each error capped at 1."""
        current, previous = (
            10 ** (-max(0, sqnr) / 20) for sqnr in (self.tensor.sqnr, self.previous_sqnr)
        )
        return float(current - previous)

    @property
    def is_steep(self) -> bool:
        return self.tensor.sqnr < self.previous_sqnr - STEEP_DROP_DB


def get_rounding_sqnr(operand: Operand) -> float:
    """Return the SQNR above which an error may be only the rounding of the operand's dtype."""
    if not operand.is_inexact:
        return math.inf
    if operand.info.scale is not None:
        return QUANTIZED_DB
    if operand.dtype.kind == "c":
        return ROUNDING_DB["float32"]
    return ROUNDING_DB.get(operand.info.original_type or operand.dtype.name, MIN_INT8_DB)


def find_first_drop(tensors: Sequence[TensorSqnr]) -> str | None:
    """Return the tensor at which a lasting error enters, given tensors in execution order."""
    drops = list(_iter_lasting_drops(tensors))
    # A drop may continue over consecutive tensors. Its first large step is the suspect.
    for _, indexed_drops in groupby(enumerate(drops), lambda pair: pair[1].position - pair[0]):
        run = [drop for _, drop in indexed_drops]
        growth = sum(drop.error_growth for drop in run)
        is_severe = any(drop.is_steep and drop.tensor.sqnr < MIN_INT8_DB for drop in run)
        if is_severe or growth >= MIN_ERROR_GROWTH:
            threshold = growth / (len(run) + 3)
            return next(drop for drop in run if drop.error_growth >= threshold).tensor.name
    mild_drops = (
        drop
        for drop in drops
        if drop.tensor.rounding_sqnr == math.inf
        or (drop.is_steep and drop.tensor.sqnr > MAX_INT8_DB)
    )
    return next((drop.tensor.name for drop in mild_drops), None)


def find_outlier(tensors: Sequence[TensorSqnr]) -> str | None:
    """Return the one tensor that is far worse than all others, given tensors in no order."""
    ranked_tensors = sorted(
        (tensor for tensor in tensors if tensor.is_mismatched), key=lambda tensor: tensor.sqnr
    )
    if not ranked_tensors or ranked_tensors[0].sqnr >= ranked_tensors[0].rounding_sqnr:
        return None
    worst_tensor = ranked_tensors[0]
    next_sqnr = ranked_tensors[1].sqnr if ranked_tensors[1:] else math.inf
    is_int8_rounding = (
        worst_tensor.rounding_sqnr < math.inf and MIN_INT8_DB <= worst_tensor.sqnr <= MAX_INT8_DB
    )
    if is_int8_rounding and ranked_tensors[1:]:
        return None
    return worst_tensor.name if worst_tensor.sqnr < next_sqnr - MIN_OUTLIER_GAP_DB else None


def _iter_lasting_drops(tensors: Sequence[TensorSqnr]) -> Iterator[SqnrDrop]:
    """Yield each tensor whose SQNR is below that of all earlier ones, unless later ones recover."""
    min_sqnr = math.inf
    for position, tensor in enumerate(tensors):
        if tensor.is_mismatched and tensor.sqnr < min(
            tensor.rounding_sqnr, min_sqnr - SLIGHT_DROP_DB
        ):
            drop = SqnrDrop(position, tensor, min_sqnr)
            if _is_recovered(drop, tensors):
                continue
            yield drop
        min_sqnr = min(min_sqnr, tensor.sqnr)


def _is_recovered(drop: SqnrDrop, tensors: Sequence[TensorSqnr]) -> bool:
    """Return whether the next tensors, or else the last one, have the earlier SQNR again."""

    def has_earlier_sqnr(later_tensor: TensorSqnr) -> bool:
        expected = min(drop.previous_sqnr - 2 * SLIGHT_DROP_DB, later_tensor.rounding_sqnr)
        return later_tensor.sqnr >= max(expected, drop.tensor.sqnr + STEEP_DROP_DB)

    next_tensors = tensors[drop.position + 1 : drop.position + 1 + RECOVERY_LENGTH]
    # A NaN or a wrong integer is never a difference of representation, such as a fused layer.
    if not next_tensors or drop.tensor.sqnr == -math.inf or drop.tensor.rounding_sqnr == math.inf:
        return False
    return all(map(has_earlier_sqnr, next_tensors)) or has_earlier_sqnr(tensors[-1])
