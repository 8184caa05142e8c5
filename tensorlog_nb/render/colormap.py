"""Mapping of values to colors. Fills are translucent, so one palette suits light and dark themes.

A shade is a small integer: either a signed level of distance from the scale's origin, or one of the
special codes from `BLANK` to `MIXED`.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from ..arrays.extent import Extent, compute_offsets, get_unmasked_values
from ..arrays.spec import Array

LEVELS = 24
LINEAR_LEVELS = 15
"""The levels in the linear segment of a scale that has outliers."""
BLANK, MASKED, FADED, NEGATIVE_INF, POSITIVE_INF, NAN, MIXED = range(LEVELS + 1, LEVELS + 8)
ALL_SHADES = range(-LEVELS, MIXED + 1)

_POSITIVE_STOPS = [(64, 186, 214, 0.14), (48, 138, 236, 0.62), (92, 66, 240, 1.0)]
_NEGATIVE_STOPS = [(240, 190, 70, 0.16), (240, 150, 40, 0.62), (214, 84, 8, 1.0)]
_SPECIAL_COLORS = {
    0: (128, 128, 128, 0.07),
    BLANK: (128, 128, 128, 0.0),
    MASKED: (128, 128, 128, 0.28),
    FADED: (128, 128, 128, 0.07),
    NEGATIVE_INF: (130, 130, 0, 1.0),
    POSITIVE_INF: (10, 145, 85, 1.0),
    NAN: (222, 32, 84, 1.0),
    MIXED: (190, 40, 200, 1.0),
}


@dataclass(frozen=True)
class ColorScale:
    """A scale whose intensity grows with the distance from the point of its range nearest zero."""

    low: Any
    high: Any
    knee: float | None = None
    """The distance beyond which the scale is logarithmic."""

    @classmethod
    def from_extent(cls, extent: Extent) -> ColorScale:
        return cls(0, 0) if extent.min is None else cls(extent.min, extent.max)

    @classmethod
    def from_values(cls, extent: Extent, values: Array) -> ColorScale:
        """Return a scale with a knee, if a few outliers would otherwise compress all other
        `values`.
        """
        scale = cls.from_extent(extent)
        with np.errstate(all="ignore"):
            distances = np.abs(compute_offsets(get_unmasked_values(values), scale.origin))
        distances = distances[(distances > 0) & (distances < np.inf)]
        if (
            len(distances) < 32
            or np.count_nonzero(distances > scale.max_distance / 3) > len(distances) // 10
        ):
            return scale
        distances.sort()
        knee = float(
            distances[
                distances.searchsorted(3 * float(distances[len(distances) * 9 // 10]), "right") - 1
            ]
        )
        return replace(scale, knee=knee) if scale.max_distance > 2 * knee else scale

    @cached_property
    def limits(self) -> tuple[Any, Any]:
        """`low` and `high` as Python numbers, whose arithmetic cannot overflow."""
        return np.asarray(self.low).item(), np.asarray(self.high).item()

    @cached_property
    def origin(self) -> Any:
        return get_scale_origin(self.low, self.high)

    @cached_property
    def max_distance(self) -> Any:
        (low, high), origin = self.limits, self.origin
        return max(high - origin, origin - low) or 1

    def to_shades(self, values: Array) -> Array:
        data, (low, high), origin, max_distance = (
            np.asarray(values),
            self.limits,
            self.origin,
            self.max_distance,
        )
        with np.errstate(all="ignore"):
            offsets = compute_offsets(data, origin)
            if low < high:
                offsets = np.minimum(np.maximum(offsets, float(low - origin)), float(high - origin))
            distances = np.abs(offsets)
            levels = (
                distances / (self.knee or max_distance) * (LINEAR_LEVELS if self.knee else LEVELS)
            )
            if self.knee:
                log_fraction = (np.log(distances) - np.log(self.knee)) / (
                    np.log(float(max_distance)) - np.log(self.knee)
                )
                levels = np.where(
                    log_fraction > 0,
                    LINEAR_LEVELS + log_fraction * (LEVELS - LINEAR_LEVELS),
                    levels,
                )
            # Rounding up keeps even the smallest nonzero distance visible.
            shades = np.array(np.copysign(np.minimum(np.ceil(levels), LEVELS), offsets), np.int8)
        if data.dtype.kind == "f" and not np.isfinite(data).all():
            shades[np.isnan(data)] = NAN
            shades[np.isposinf(data)] = POSITIVE_INF
            shades[np.isneginf(data)] = NEGATIVE_INF
        if np.ma.is_masked(values):
            shades[np.ma.getmask(values)] = MASKED
        return shades


def get_scale_origin(low: Any, high: Any) -> Any:
    low, high = np.asarray(low).item(), np.asarray(high).item()
    return min(max(0, low), high) if low < high else 0


def is_non_finite_shade(shade: Any) -> Any:
    """Return whether `shade`, a scalar or an array, represents NaN or an infinity."""
    return shade >= NEGATIVE_INF


def to_rgba(shade: int) -> tuple[int, int, int, float]:
    if shade in _SPECIAL_COLORS:
        return _SPECIAL_COLORS[shade]
    stops = np.array(_POSITIVE_STOPS if shade > 0 else _NEGATIVE_STOPS)
    red, green, blue, alpha = (
        np.interp(abs(shade), [1, LEVELS / 2, LEVELS], channel) for channel in stops.T
    )
    return round(red), round(green), round(blue), round(float(alpha), 2)


@cache
def to_css_color(shade: int, *, is_text_background: bool = False) -> str:
    red, green, blue, alpha = to_rgba(shade)
    if is_text_background and not is_non_finite_shade(shade):
        alpha = min(alpha, round(0.06 + alpha / 2, 2))
    return f"rgba({red},{green},{blue},{alpha:g})"
