"""`tl.diff`: element-wise comparison of two sets of tensors."""

from collections.abc import Mapping
from typing import Any

from ...arrays.trees import is_tree
from ...core.index_columns import read_index_columns
from ...runtime.progress import ProgressBar
from ...stats.layers import get_statistic_names, get_summarized_tensors
from ..alignment import NameMap, pair_names, pair_observations
from .accumulation import compare_on_device, compare_operands
from .error_statistics import Tolerance
from .inputs import DiffInput, to_diff_input
from .operands import AlignedViews, Operand, OperandPair, align_operands
from .rearrangement import MIN_AGREEMENT_DB, find_rearrangement
from .results import Diff, TensorDiff
from .suspect import get_rounding_sqnr

__all__ = ["Diff", "TensorDiff", "Tolerance", "diff_inputs"]


def diff_inputs(
    reference: Any, other: Any, tolerance: Tolerance, name_map: NameMap | None = None
) -> Diff:
    inputs = to_diff_input(reference), to_diff_input(other)
    views = inputs[0].view, inputs[1].view
    has_names = bool(name_map) or (is_tree(reference) and is_tree(other))
    names, unpaired_reasons = _pair_tensors(*inputs, name_map, has_names=has_names)
    sides = AlignedViews(*views, *pair_observations(*views), names)
    times = read_index_columns(sides.reference).times
    tensors, compared_counts = dict[str, TensorDiff](), dict.fromkeys(names, 0)
    with ProgressBar("Comparing", len(sides.positions) * len(names)) as progress:
        completed_count = 0
        for pair in sides.iter_pairs():
            name, position = pair.name, int(pair.positions[0])
            if operands := _get_comparable_operands(pair):
                if name not in tensors:
                    rounding = min(map(get_rounding_sqnr, operands))
                    tensors[name] = TensorDiff(name, sides, position, rounding)
                first = inputs[0].device_arrays.get(name)
                second = inputs[1].device_arrays.get(names[name])
                if first is not None and second is not None and first.device == second.device:
                    errors, saturated_count = compare_on_device(first, second, tolerance), None
                else:
                    errors, saturated_count = compare_operands(
                        *operands, pair.positions, times[pair.positions], tolerance
                    )
                tensors[name].errors.merge(errors)
                if saturated_count is not None:
                    tensors[name].saturated = (tensors[name].saturated or 0) + saturated_count
                compared_counts[name] += len(pair.positions)
            elif name not in unpaired_reasons and (pair.reference or pair.other):
                unpaired_reasons[name] = _describe_incomparable(sides, pair, tolerance)
            progress.update(completed_count := completed_count + len(pair.positions))
    redundant_names = {
        statistic
        for name in get_summarized_tensors(sides.reference)
        if name in tensors
        for statistic in get_statistic_names(name)
        if compared_counts.get(statistic, 0) <= compared_counts[name]
    }
    entries = {
        name: tensors[name] for name in names if name in tensors and name not in redundant_names
    }
    for tensor in entries.values():
        tensor.unpaired_reason = unpaired_reasons.get(tensor.name, "")
        _diagnose_mismatch(tensor, tolerance)
    return Diff(views, len(sides.positions), tolerance, entries, unpaired_reasons)


def _pair_tensors(
    reference: DiffInput, other: DiffInput, name_map: NameMap | None, *, has_names: bool
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the other's name for each paired tensor, and the reason for each unpaired one."""
    names, other_names = (list(side.view.names_by_key.values()) for side in (reference, other))
    if len(names) == len(other_names) == 1 and not has_names:
        pairs = {names[0]: other_names[0]}
    else:
        pairs = pair_names(names, other_names, name_map)
    # A checkpoint stores tied weights under only one of their names.
    names_by_storage_key = {
        key: pairs[name] for name, key in reference.storage_keys.items() if name in pairs
    }
    pairs = {
        name: other_name
        for name in names
        if (
            other_name := pairs.get(
                name, names_by_storage_key.get(reference.storage_keys.get(name))
            )
        )
        is not None
    }
    paired_keys = {other.storage_keys.get(name, name) for name in pairs.values()}
    unpaired_reasons: Mapping[str, str] = {
        name: "only in the reference" for name in names if name not in pairs
    } | {
        name: "only in the other"
        for name in other_names
        if other.storage_keys.get(name, name) not in paired_keys
    }
    return pairs, {**unpaired_reasons, **reference.non_numeric, **other.non_numeric}


def _get_comparable_operands(pair: OperandPair) -> tuple[Operand, Operand] | None:
    if not (pair.reference and pair.other):
        return None
    reference, other = align_operands(pair.reference, pair.other)
    is_comparable = reference.shape == other.shape and str(reference.time_dtype) == str(
        other.time_dtype
    )
    return (reference, other) if is_comparable else None


def _describe_incomparable(sides: AlignedViews, pair: OperandPair, tolerance: Tolerance) -> str:
    position = int(pair.positions[0])
    if not (pair.reference and pair.other):
        side = "other" if pair.reference else "reference"
        return f"missing from the {side} in observation {position:,}"
    reference, other = operands = sides.get_operands(pair.name, position)
    if reference.shape == other.shape:
        return " against ".join(side.info.original_type or side.dtype.name for side in operands)
    reason = f"{list(reference.shape)} against {list(other.shape)}"
    if len(sides.positions) > 1:
        reason += f" in observation {position:,}"
    rearrangement = find_rearrangement(reference, other, tolerance)
    return f"{reason}; {rearrangement}" if rearrangement else reason


def _diagnose_mismatch(tensor: TensorDiff, tolerance: Tolerance) -> None:
    """Detect whether a large error comes from a missing scale or from another layout."""
    if not tensor.errors.mismatched or tensor.errors.sqnr >= MIN_AGREEMENT_DB:
        return
    operands = tensor.operands
    integers = [operand for operand in operands if not operand.is_inexact]
    is_narrow = len(integers) == 1 and integers[0].dtype.itemsize <= 2
    tensor.is_unscaled = is_narrow and tensor.errors.sqnr < 1 and tensor.errors.cosine > 0
    tensor.rearrangement = find_rearrangement(*operands, tolerance)
