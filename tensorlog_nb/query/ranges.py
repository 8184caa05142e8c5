"""Parsing of value ranges and of quantization parameters."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays.slabs import iter_slabs
from ..arrays.spec import Array
from ..arrays.summary import is_real
from ..errors import UsageError
from .source_span import SourceSpan

_NUMBER = re.compile(r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|inf|infinity)", re.I | re.A)
_LIST_SEPARATOR = r"(?<=\])\s*,"


def parse_ranges(range_string: str) -> list[list[float]]:
    """Parse `lo, hi`, `[lo, hi]` or a list of those into pairs. Integers stay exact."""
    span = SourceSpan.from_text("range", range_string)
    if not span.text:
        return []
    inner_span = span.strip_brackets() if re.match(r"\[\s*\[", span.text) else None
    return list(map(_parse_bounds, (inner_span or span).split_items(_LIST_SEPARATOR)))


def parse_quantization(text: str) -> tuple[float | list[float], float | list[float]]:
    """Parse `SCALE` or `SCALE,OFFSET`, where each may be a list in brackets."""
    span = SourceSpan.from_text("quantization", text)
    parts = span.split_items(r",(?![^[]*\])")
    if len(parts) > 2:
        raise parts[2].make_error("follows SCALE,OFFSET; put per-index scales in brackets")
    scale, *offset = (
        list(map(_parse_number, inner.split_items()))
        if (inner := part.strip_brackets())
        else _parse_number(part)
        for part in parts
    )
    return scale, offset[0] if offset else 0


def _parse_bounds(span: SourceSpan) -> list[float]:
    bounds = list(map(_parse_number, (span.strip_brackets() or span).split_items()))
    if len(bounds) != 2:
        raise span.make_error("needs two bounds, as in [0.5, inf]")
    if bounds[0] > bounds[1]:
        raise span.make_error("has its upper bound first")
    return bounds


def _parse_number(span: SourceSpan) -> float:
    if not _NUMBER.fullmatch(span.text):
        raise span.make_error("is not a number")
    return int(span.text) if re.fullmatch(r"[-+]?\d{1,30}", span.text) else float(span.text)


@dataclass(frozen=True)
class Highlight:
    """A test for values in closed ranges. NaN and masked values never match."""

    ranges: Sequence[Sequence[float]]

    def __call__(self, values: Any) -> Array:
        array = np.asarray(values)
        if not is_real(array.dtype):
            raise UsageError(f"A range requires real numbers, got dtype {array.dtype}.")
        array = array.view(np.uint8) if array.dtype == bool else array
        is_inside = np.zeros(array.shape, bool)
        for bounds in self.ranges:
            low, high = cast_bounds(array.dtype, *bounds)
            is_inside |= (array >= low) & (array <= high)
        return np.asarray(is_inside & ~np.ma.getmask(values))

    def count_matches(self, values: Array) -> int:
        return sum(int(np.count_nonzero(self(slab))) for slab in iter_slabs(values))

    @property
    def description(self) -> str:
        return " or ".join(f"[{low}, {high}]" for low, high in self.ranges)


def cast_bounds(dtype: np.dtype[Any], low: float, high: float) -> tuple[Any, Any]:
    """Return bounds that compare exactly with `dtype`, such as float32(0.1) for 0.1."""
    if dtype.kind != "f":
        roundings = zip((math.ceil, math.floor), (low, high), strict=True)
        low, high = (
            round_bound(bound) if math.isfinite(bound) else bound
            for round_bound, bound in roundings
        )
        return low, high
    max_value = float(np.finfo(dtype).max)
    low, high = (
        dtype.type(bound) if abs(bound) <= max_value else np.float64(bound) for bound in (low, high)
    )
    return low, high
