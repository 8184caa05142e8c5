"""Detection of tensors that contain the same values in another layout, such as NHWC and NCHW."""

from collections.abc import Iterator
from itertools import permutations
from typing import NamedTuple

import numpy as np

from ...arrays.slabs import iter_flat_slabs
from ...arrays.spec import Array
from .error_statistics import ElementLocation, ErrorStatistics, Tolerance
from .operands import Operand

MIN_AGREEMENT_DB = 20
MAX_PERMUTED_NDIM = 5
SAMPLE_SIZE = 256

_LAYOUT_DESCRIPTIONS = {
    (0, 2, 3, 1): "the other is NCHW where the reference is NHWC",
    (0, 3, 1, 2): "the other is NHWC where the reference is NCHW",
    (1, 2, 0): "the other is CHW where the reference is HWC",
    (2, 0, 1): "the other is HWC where the reference is CHW",
}


class Rearrangement(NamedTuple):
    """The other side agrees with the reference after `.reshape(shape).transpose(axes)`."""

    shape: tuple[int, ...] | None
    axes: tuple[int, ...] | None
    """Each is None if that call is not needed."""
    sqnr: float = 0
    mismatched: int = 0

    def __str__(self) -> str:
        calls = "".join(
            f".{method}({', '.join(map(str, arguments))})"
            for method, arguments in (("reshape", self.shape), ("transpose", self.axes))
            if arguments is not None
        )
        agreement = f"agrees to {self.sqnr:.1f} dB" if self.mismatched else "agrees"
        description = _LAYOUT_DESCRIPTIONS.get(self.axes or ())
        return f"other{calls} {agreement}" + (f", as when {description}" if description else "")


def find_rearrangement(
    reference: Operand, other: Operand, tolerance: Tolerance
) -> Rearrangement | None:
    """Select a rearrangement on a sample of the values, and verify it on all of them."""
    if reference.size != other.size or reference.size < 2:
        return None
    if not (candidates := list(_iter_candidates(reference.shape, other.shape))):
        return None
    flat_indices = np.random.default_rng(0).integers(reference.size, size=SAMPLE_SIZE)
    indices = np.array(np.unravel_index(flat_indices, reference.shape))
    other_indices = [
        np.ravel_multi_index(indices[np.argsort(axes)], shape) for shape, axes in candidates
    ]
    sample = reference.take(flat_indices)
    sample_sqnrs = [
        _compute_error_statistics(sample, values, tolerance).sqnr
        for values in other.take(np.array(other_indices))
    ]
    if max(sample_sqnrs) < MIN_AGREEMENT_DB / 2:
        return None
    values, other_values = reference.read_array(), other.read_array()
    # A sample of a sparse tensor may fit several candidates equally well.
    for (shape, axes), sqnr in zip(candidates, sample_sqnrs, strict=True):
        if sqnr == max(sample_sqnrs):
            rearranged_values = other_values.reshape(shape).transpose(axes)
            errors = _compute_error_statistics(values, rearranged_values, tolerance)
            if errors.sqnr >= MIN_AGREEMENT_DB and not errors.non_finite:
                new_shape = None if shape == other.shape else shape
                new_axes = None if axes == tuple(sorted(axes)) else axes
                return Rearrangement(new_shape, new_axes, errors.sqnr, errors.mismatched)
    return None


def _iter_candidates(
    expected: tuple[int, ...], actual: tuple[int, ...]
) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Yield shapes and axes. The `actual` shape is wrong if a buffer was read in another layout."""
    identity = tuple(range(len(expected)))
    orders = list(permutations(identity)) if len(expected) <= MAX_PERMUTED_NDIM else [identity]
    candidates = [(tuple(expected[axis] for axis in np.argsort(axes)), axes) for axes in orders]
    # Prefer a plain transposition, and then a well-known layout.
    candidates.sort(
        key=lambda pair: (pair[0] != actual, pair[1] not in (identity, *_LAYOUT_DESCRIPTIONS))
    )
    for shape, axes in candidates:
        long_axes = [axis for axis in axes if shape[axis] > 1]
        if expected != actual or long_axes != sorted(long_axes):
            yield shape, axes


def _compute_error_statistics(
    reference: Array, other: Array, tolerance: Tolerance
) -> ErrorStatistics:
    errors = ErrorStatistics()
    for first, second in zip(iter_flat_slabs(reference), iter_flat_slabs(other), strict=True):
        errors.add(first, second, tolerance, lambda _: ElementLocation(0, ()))
    return errors
