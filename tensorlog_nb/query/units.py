"""Parsing of sizes, times and intervals of either."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from .source_span import SourceSpan

_BYTES_PER_UNIT = {
    prefix + suffix: 1024**power
    for power, prefix in enumerate(["", "k", "m", "g", "t"])
    for suffix in ("", "b", "ib" if prefix else "b")
}
_MICROSECONDS_PER_UNIT: dict[str, Fraction | int] = {
    "ns": Fraction(1, 1000),
    "": 1,
    "us": 1,
    "µs": 1,
    "μs": 1,
}
_MICROSECONDS_PER_UNIT |= {
    "ms": 10**3,
    "s": 10**6,
    "m": 60 * 10**6,
    "min": 60 * 10**6,
    "h": 3600 * 10**6,
}
_SECONDS_PER_UNIT = {
    unit: Fraction(size, 10**6) for unit, size in _MICROSECONDS_PER_UNIT.items()
} | {"": Fraction(1)}
_TIME_DESCRIPTION = "a time such as 30us, 2.5ms or 3s"

QUANTITY = re.compile(
    rf"\+?((?:\d{{1,30}}(?:\.\d{{0,30}})?|\.\d{{1,30}})(?:e[-+]?\d\d?)?)\s*"
    rf"({'|'.join([*_BYTES_PER_UNIT, *_MICROSECONDS_PER_UNIT])})",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Interval:
    start: float
    start_included: bool
    end: float
    end_included: bool

    def contains(self, value: Any) -> Any:
        """Return whether `value` is in the interval, elementwise for an array."""
        is_above = value >= self.start if self.start_included else value > self.start
        return is_above & (value <= self.end if self.end_included else value < self.end)


def parse_readable_size_str(size_str: str) -> int:
    """Parse `900`, `1.5kB` or `2G` into bytes. Prefixes are powers of 1024."""
    return _parse_bytes(SourceSpan.from_text("size", size_str))


def parse_readable_time_str(time_str: str) -> float:
    """Parse `75`, `2.5ms` or `3 s` into microseconds."""
    return _parse_microseconds(SourceSpan.from_text("time", time_str))


def parse_memory_interval(interval_str: str) -> Interval:
    """Parse `>1k`, `<=4M` or `[1k, 4M)` into an interval in bytes."""
    return _parse_interval(SourceSpan.from_text("interval", interval_str), _parse_bytes, "1k", "4M")


def parse_time_interval(interval_str: str) -> Interval:
    """Parse `>5ms`, `<=2s` or `[5ms, 2s)` into an interval in microseconds."""
    return _parse_interval(
        SourceSpan.from_text("interval", interval_str), _parse_microseconds, "5ms", "2s"
    )


def parse_seconds(text: str) -> float:
    """Parse a time such as `2.5ms` into seconds."""
    return _parse_seconds(SourceSpan.from_text("time", text))


def parse_seconds_interval(text: str) -> Interval:
    """Parse a time interval into seconds, which is also the default unit."""
    return _parse_interval(SourceSpan.from_text("interval", text), _parse_seconds, "5ms", "2s")


def _parse_seconds(span: SourceSpan) -> float:
    return float(_parse_quantity(span, _SECONDS_PER_UNIT, _TIME_DESCRIPTION))


def _parse_bytes(span: SourceSpan) -> int:
    return int(_parse_quantity(span, _BYTES_PER_UNIT, "a size such as 900, 1.5k or 2MB"))


def _parse_microseconds(span: SourceSpan) -> float:
    value = _parse_quantity(span, _MICROSECONDS_PER_UNIT, _TIME_DESCRIPTION)
    return int(value) if value.denominator == 1 else float(value)


def _parse_quantity(
    span: SourceSpan, units: Mapping[str, Fraction | int], description: str
) -> Fraction:
    match = QUANTITY.fullmatch(span.text)
    if not match or match[2].lower() not in units:
        raise span.make_error(f"is not {description}")
    return Fraction(match[1]) * units[match[2].lower()]


def _parse_interval(
    span: SourceSpan, parse: Callable[[SourceSpan], float], low: str, high: str
) -> Interval:
    def parse_bound(bound_span: SourceSpan) -> float:
        return math.inf if bound_span.text.lower() == "inf" else parse(bound_span)

    if comparison := re.match(r"([<>])(=?)", span.text):
        limit = parse_bound(span.get_subspan(span.start + comparison.end(), span.stop))
        is_included = bool(comparison[2])
        if comparison[1] == "<":
            return Interval(0, True, limit, is_included)
        return Interval(limit, is_included, math.inf, False)
    inner = span.strip_brackets("[]()")
    if inner is None or len(bounds := inner.split_items()) != 2:
        raise span.make_error(f"is not of the form >{low}, <={high} or [{low}, {high})")
    start, end = map(parse_bound, bounds)
    if start > end:
        raise span.make_error("has its upper bound first")
    return Interval(start, span.text[0] == "[", end, span.text[-1] == "]")
