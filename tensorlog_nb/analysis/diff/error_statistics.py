"""Error statistics of one tensor against another, accumulated slab by slab."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ...arrays.scratch import borrow_scratch
from ...arrays.spec import Array
from ...arrays.sums import compute_dot_product
from ...errors import UsageError

# A batch and its float64 copies fit in the CPU cache. With smaller batches, threads would spend
# most of their time exchanging the GIL.
BATCH_SIZE = 1 << 18
# A relative error this close to `rtol` may be on either side of it, depending on rounding.
ROUNDING_MARGIN = 1e-9

_ADDITIVE_FIELDS = "count", "mismatched", "non_finite", "signal", "other_signal", "noise", "product"


@dataclass(frozen=True)
class Tolerance:
    """None selects the default: that of `np.isclose`, or 0 if both sides are integers."""

    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not 0 <= value < math.inf:
                raise UsageError(f"{name} must be finite and non-negative, got {value}.")

    def resolve_defaults(self, *, exact: bool) -> tuple[float, float]:
        rtol, atol = (0.0, 0.0) if exact else (1e-5, 1e-8)
        return rtol if self.rtol is None else self.rtol, atol if self.atol is None else self.atol


class ElementLocation(NamedTuple):
    """The position of an observation in the reference, and an index in its tensor."""

    observation: int
    tensor_index: tuple[int, ...]
    time: int = 0
    """The observation's entry in `IndexColumns.times`."""


type LocateElement = Callable[[int | Array], ElementLocation]
"""Converts a flat index to a location. Of several ascending indices, it selects the earliest."""


@dataclass
class ErrorStatistics:
    """The maxima and the sums cover the elements that are finite on both sides."""

    count: int = 0
    mismatched: int = 0
    non_finite: int = 0
    """The number of mismatches in which a side is NaN, infinite or masked."""
    first_non_finite: ElementLocation | None = None
    max_abs: float = 0
    max_abs_location: ElementLocation | None = None
    max_rel: float = 0
    max_rel_location: ElementLocation | None = None
    # Sums of squares are Decimals, since the square of a float64 can overflow.
    signal: Decimal = Decimal()
    other_signal: Decimal = Decimal()
    noise: Decimal = Decimal()
    product: Decimal = Decimal()

    @property
    def sqnr(self) -> float:
        if not (self.noise and self.signal):
            return -math.inf if self.noise else math.inf
        return float(10 * (self.signal / self.noise).log10())

    @property
    def cosine(self) -> float:
        if not (self.noise and self.signal and self.other_signal):
            return 0.0 if self.noise else 1.0
        return max(-1.0, min(1.0, float(self.product / (self.signal * self.other_signal).sqrt())))

    def add(
        self, reference: Array, other: Array, tolerance: Tolerance, locate: LocateElement
    ) -> None:
        """Accumulate two flat arrays. `locate` converts an index in them to a location."""
        limits = tolerance.resolve_defaults(exact=_is_integer_pair(reference, other))
        self.count += reference.size
        scratch_shape = 3, min(reference.size, BATCH_SIZE)
        with (
            borrow_scratch(scratch_shape, _get_working_dtype(reference, other)) as scratch,
            np.errstate(all="ignore"),
        ):
            for start in range(0, reference.size, BATCH_SIZE):
                first, second = (side[start : start + BATCH_SIZE] for side in (reference, other))
                indices: Any = range(start, start + len(first))
                if not self._try_add_finite(first, second, scratch, limits, indices, locate):
                    finite = self._add_non_finite(first, second, indices, locate)
                    first, second, indices = first[finite], second[finite], start + finite
                    if len(finite):
                        self._try_add_finite(first, second, scratch, limits, indices, locate)

    def merge(self, next_errors: ErrorStatistics) -> None:
        """Accumulate the statistics of the elements that follow."""
        for name in _ADDITIVE_FIELDS:
            setattr(self, name, getattr(self, name) + getattr(next_errors, name))
        self._add_non_finite_location(next_errors.first_non_finite)
        if next_errors.max_abs > self.max_abs:
            self.max_abs, self.max_abs_location = next_errors.max_abs, next_errors.max_abs_location
        if next_errors.max_rel > self.max_rel:
            self.max_rel, self.max_rel_location = next_errors.max_rel, next_errors.max_rel_location

    def _add_non_finite_location(self, location: ElementLocation | None) -> None:
        locations = filter(None, (self.first_non_finite, location))
        self.first_non_finite = min(locations, key=attrgetter("time"), default=None)

    def _add_non_finite(
        self, reference: Array, other: Array, indices: Any, locate: LocateElement
    ) -> Array:
        """Count mismatched NaNs, infinities and masks, and return the indices of finite pairs."""
        mask, other_mask = np.ma.getmaskarray(reference), np.ma.getmaskarray(other)
        first, second = np.ma.filled(reference, 0), np.ma.filled(other, 0)
        is_finite = np.isfinite(first) & np.isfinite(second) & ~(mask | other_mask)
        is_equal = ((first == second) | (np.isnan(first) & np.isnan(second))) & (mask == other_mask)
        if len(mismatches := np.flatnonzero(~(is_finite | is_equal))):
            self.mismatched += len(mismatches)
            self.non_finite += len(mismatches)
            self._add_non_finite_location(locate(indices[0] + mismatches))
        self.count -= int(np.count_nonzero(mask & other_mask))
        return np.flatnonzero(is_finite)

    def _try_add_finite(
        self,
        reference: Array,
        other: Array,
        buffers: Array,
        limits: tuple[float, float],
        indices: Any,
        locate: LocateElement,
    ) -> bool:
        """Accumulate the values and return True, unless one is masked or not finite."""
        if np.ma.is_masked(reference) or np.ma.is_masked(other):
            return False
        reference, other = np.asarray(reference), np.asarray(other)
        first, second, scratch = buffers[:, : len(reference)]
        first[:], second[:] = reference, other
        np.abs(np.subtract(second, first, out=scratch), out=scratch)
        errors = np.ascontiguousarray(scratch.real)
        max_index = int(errors.argmax())
        # If the largest error is finite, so are all values.
        if not (errors[max_index] < np.inf or (np.isfinite(reference) & np.isfinite(other)).all()):
            return False
        if _is_beyond_float64_precision(reference, other):
            exact_errors = np.abs(compute_differences(reference, other))
            errors, max_index = exact_errors.astype(np.float64), int(exact_errors.argmax())
        signal = _compute_dot_product(first, first)
        self.signal += signal
        if not errors[max_index]:
            self.other_signal += signal
            self.product += signal
            return True
        if errors[max_index] < np.inf:
            noise = _compute_dot_product(errors, errors)
        else:
            noise = 4 * _compute_dot_product(half_errors := second / 2 - first / 2, half_errors)
        other_signal = _compute_dot_product(second, second)
        self.noise += noise
        self.other_signal += other_signal
        # The law of cosines saves a pass, and does not cancel while the noise is small.
        is_close = 4 * noise < signal
        self.product += (
            (signal + other_signal - noise) / 2 if is_close else _compute_dot_product(first, second)
        )
        max_abs = float(errors[max_index])
        if _is_integer_pair(reference, other):
            max_abs = abs(int(other[max_index]) - int(reference[max_index]))
        if max_abs > self.max_abs:
            self.max_abs, self.max_abs_location = max_abs, locate(int(indices[max_index]))
        magnitudes, (rtol, atol) = np.abs(first, out=first).real, limits
        relative_errors = np.divide(errors, magnitudes, out=second.real)
        max_index = int(relative_errors.argmax())
        # As in NumPy's assert_allclose, errors relative to 0 are ignored.
        if has_zeros := not relative_errors[max_index] < np.inf:
            relative_errors[magnitudes == 0] = 0
            max_index = int(relative_errors.argmax())
        if (max_rel := float(relative_errors[max_index])) > self.max_rel:
            self.max_rel, self.max_rel_location = max_rel, locate(int(indices[max_index]))
        if max_abs > atol and (has_zeros or max_rel > rtol * (1 - ROUNDING_MARGIN)):
            thresholds = np.multiply(magnitudes, rtol, out=magnitudes)
            thresholds += atol
            self.mismatched += int(np.count_nonzero(errors > thresholds))
        return True


def compute_differences(reference: Array, other: Array) -> Array:
    """Return `other - reference` without overflow, as exact Python numbers beyond 2**53."""
    if not _is_beyond_float64_precision(reference, other):
        dtype: np.dtype[Any] = _get_working_dtype(reference, other)
        with np.errstate(all="ignore"):
            return np.asanyarray(other.astype(dtype) - reference.astype(dtype), dtype)
    to_exact = np.frompyfunc(_to_exact_number, 1, 1)
    first, second = (
        to_exact(side) if side.dtype.kind == "f" else side.astype(object)
        for side in (reference, other)
    )
    return np.asanyarray(second - first, object)


def _to_exact_number(value: float) -> Fraction | float:
    return Fraction(value) if math.isfinite(value) else value


def _is_integer_pair(reference: Array, other: Array) -> bool:
    return reference.dtype.kind not in "fc" and other.dtype.kind not in "fc"


def _get_working_dtype(reference: Array, other: Array) -> Any:
    return np.complex128 if "c" in (reference.dtype.kind, other.dtype.kind) else np.float64


def _is_beyond_float64_precision(*arrays: Array) -> bool:
    """Return whether float64 would round an integer, or the difference of two."""
    wide_arrays = (
        np.asarray(side) for side in arrays if side.dtype.kind in "iu" and side.itemsize == 8
    )
    return any(
        max(int(side.max(initial=0)), -int(side.min(initial=0))) > 2**52 for side in wide_arrays
    )


def _compute_dot_product(first: Array, second: Array) -> Decimal:
    """Return the real inner product, without overflow or underflow."""
    first, second = first.view(np.float64), second.view(np.float64)
    if 1e-250 < abs(product := compute_dot_product(first, second)) < 1e250:
        return Decimal(product)
    exponent, other_exponent = (math.frexp(np.abs(side).max())[1] for side in (first, second))
    scaled_product = compute_dot_product(
        np.ldexp(first, -exponent), np.ldexp(second, -other_exponent)
    )
    return Decimal(scaled_product) * Decimal(2) ** (exponent + other_exponent)
