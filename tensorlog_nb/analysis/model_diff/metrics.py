"""Errors of layer outputs, without the padding positions."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...arrays.adapters import to_numpy
from ...arrays.spec import Array
from ...errors import UsageError


class PaddingMask:
    """Maps a mask of shape (batch, position) onto tensors that have those axes."""

    def __init__(self, mask: Any = None) -> None:
        self._is_padding = None
        if mask is None:
            return
        values = to_numpy(mask)[0]
        if not (values.ndim in (1, 2) and np.isin(values, (0, 1)).all() and values.any()):
            raise UsageError(
                "mask must have shape (batch, position) or (batch,), with 1 for data and 0 for "
                f"padding, got shape {values.shape} with values {np.unique(values)[:4].tolist()}."
            )
        self._is_padding = None if values.all() else values == 0

    def __bool__(self) -> bool:
        return self._is_padding is not None

    def validate_shapes(self, shapes: Iterable[tuple[int, ...]]) -> None:
        """Raise if the mask has padding, but applies to none of `shapes`."""
        if (flags := self._is_padding) is None:
            return
        if all(self.find_padding(shape) is None for shape in shapes):
            raise UsageError(
                f"mask has shape {list(flags.shape)}, but no layer's output has those axes."
            )

    def find_padding(self, shape: tuple[int, ...]) -> Array | None:
        """Return which elements of a tensor are padding, or None if it lacks the mask's axes."""
        if (flags := self._is_padding) is None:
            return None
        if shape[: flags.ndim] == flags.shape:
            leading_flags = flags
        elif flags.ndim == 1 or len(shape) < 2:
            return None
        elif shape[0] == flags.size:
            leading_flags = flags.ravel()
        elif shape[:3:2] == flags.shape:
            leading_flags = flags[:, np.newaxis]
        elif shape[:2] == flags.shape[::-1]:
            leading_flags = flags.T
        else:
            return None
        trailing_axes = (1,) * (len(shape) - leading_flags.ndim)
        return np.broadcast_to(leading_flags.reshape(leading_flags.shape + trailing_axes), shape)

    def apply(self, values: Array) -> Array:
        padding = self.find_padding(values.shape)
        return values if padding is None else np.ma.MaskedArray(values, padding.copy())

    def zero_padding(self, values: Array) -> Array:
        padding = self.find_padding(values.shape)
        return values if padding is None else np.where(padding, 0, values)


def compute_affine_fit_sqnr(reference: Array, other: Array) -> float:
    """Return the SQNR of `other` with the best scale and offset for each index of the last axis."""
    rows = (side.reshape(-1, *side.shape[-1:]).astype(np.float64) for side in (reference, other))
    with np.errstate(all="ignore"):
        expected, actual = (side - side.mean(axis=0) for side in rows)
        scales = np.nan_to_num((expected * actual).sum(axis=0) / np.square(actual).sum(axis=0))
        return compute_sqnr(expected, actual * scales)


def compute_sqnr(reference: Array, other: Array) -> float:
    """Return the SQNR in decibels. It is minus infinity if a NaN or an infinity is mismatched."""
    dtype = np.result_type(reference, other, np.float32)
    expected, actual = (side.astype(dtype, copy=False).ravel() for side in (reference, other))
    with np.errstate(all="ignore"):
        signal, noise = float(expected @ expected), float((error := actual - expected) @ error)
        if not (1e-30 < signal < math.inf and noise < math.inf):
            is_finite = np.isfinite(expected) & np.isfinite(actual)
            if not np.array_equal(expected[~is_finite], actual[~is_finite], equal_nan=True):
                return -math.inf
            expected, actual = (side[is_finite].astype(np.float64) for side in (expected, actual))
            unit = max(np.abs(expected).max(initial=0), np.abs(actual).max(initial=0)) or 1
            expected, error = expected / unit, actual / unit - expected / unit
            signal, noise = float(expected @ expected), float(error @ error)
    if not (noise and signal):
        return -math.inf if noise else math.inf
    return 10 * math.log10(signal / noise)
