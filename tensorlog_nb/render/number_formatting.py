"""Formatting of numbers, shapes, sizes and durations. Integers are never rounded."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..arrays.spec import VARIABLE_LENGTH, Array
from ..errors import UnknownNameError
from ..text_formatting import truncate_text

TIME_UNITS = ["us", "ms", "s"]


def format_exact_number(value: Any) -> str:
    """Return the shortest text that parses back to `value` in its own dtype."""
    if isinstance(value, float | np.floating):
        return str(value).removesuffix(".0") if math.isfinite(value) else format_number(value)
    return str(value)


def format_number(value: Any, digits: int = 4) -> str:
    if not isinstance(value, float | np.floating):
        return str(value)
    if value != value:
        return "NaN"
    # `str` drops the spurious digits that widening a float32 or float16 would add.
    number = float(str(value) if digits > 4 else value)
    if 10**digits - 0.5 <= abs(number) < 1e7:
        return f"{number:.0f}"
    return f"{number:.{digits}g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def compute_precision(low: Any, high: Any, minimum: int = 4) -> int:
    """Return the significant digits, at least `minimum`, that resolve 1% of `high - low`."""
    low, high = float(low), float(high)
    if not 0 < high - low < math.inf:
        return minimum
    magnitude, spread = (math.floor(math.log10(x)) for x in (max(abs(low), abs(high)), high - low))
    return min(max(minimum, magnitude - spread + 2), 17)


def compute_distinct_precision(values: Iterable[Any]) -> int:
    """Return the significant digits that resolve the range of `values` and keep them distinct."""
    finite = sorted({float(value) for value in values if math.isfinite(value)})
    digits = compute_precision(finite[0], finite[-1]) if finite else 4
    while digits < 17 and len({format_number(value, digits) for value in finite}) < len(finite):
        digits += 1
    return digits


def format_range(low: Any, high: Any) -> str:
    digits = compute_precision(low, high, 3)
    return f"{format_number(low, digits)} … {format_number(high, digits)}"


def format_distinct_floats(values: Array, digits: int) -> list[str]:
    """Format `values` with `digits` significant digits, or more where two would look equal."""
    distinct, inverse = np.unique(values, return_inverse=True)
    texts = [format_number(value, digits) for value in distinct]
    while digits < 17 and len(text_counts := Counter(texts)) < len(texts):
        digits += 1
        texts = [
            format_number(value, digits) if text_counts[text] > 1 else text
            for value, text in zip(distinct, texts, strict=True)
        ]
    return [texts[index] for index in inverse.tolist()]


def format_compact_number(value: Any) -> str:
    """Format `value` in about three characters, for a dense grid. Only exact zero is a dot."""
    if value == 0:
        return "·"
    if isinstance(value, bool | np.bool_):
        return "T"
    magnitude = abs(float(value))
    if not isinstance(value, float | np.floating) or not magnitude < 1:
        return format_number(value, 2)
    if magnitude < 0.00095:
        return f"{value:.0e}".replace("e-0", "e-")
    return f"{value:.{2 if magnitude >= 0.0095 else 3}f}".replace("1.00", "1.0").replace("0.", ".")


def bytes_to_readable_str(num_bytes: int | None, include_b: bool = False) -> str:
    """Format `num_bytes` as `900`, `1.50k` or `5.25M`, in powers of 1024."""
    if num_bytes is None:
        return "None"
    text, size = str(num_bytes), num_bytes * 1.0
    for prefix in "kMGT":
        if round(size, 2) >= 1024:
            size /= 1024
            text = f"{size:.2f}{prefix}"
    return f"{text}B" if include_b else text


def time_to_readable_str(value_us: float | None, force_time_unit: str | None = None) -> str:
    """Format microseconds with 3 digits in a suitable unit, or with 10 in `force_time_unit`."""
    if force_time_unit and force_time_unit not in TIME_UNITS:
        raise UnknownNameError.from_known_names("unit of time", force_time_unit, TIME_UNITS)
    if not value_us:
        return "0"
    if force_time_unit:
        return f"{value_us / 1000 ** TIME_UNITS.index(force_time_unit):.10g}{force_time_unit}"
    power = sum(abs(value_us) >= 999.5 * 1000**step for step in range(len(TIME_UNITS) - 1))
    return format_number(value_us / 1000**power, 3) + TIME_UNITS[power]


def format_shape(shape: tuple[int, ...], names: Sequence[str | None] = ()) -> str:
    """Format `shape`, with `names` if there is one for each axis."""
    lengths = ["?" if length == VARIABLE_LENGTH else str(length) for length in shape]
    if len(names) == len(shape):
        pairs = zip(names, lengths, strict=True)
        lengths = [
            f"{truncate_text(name, 24)}: {length}" if name else length for name, length in pairs
        ]
    return f"[{', '.join(lengths)}]"
