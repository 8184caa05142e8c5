"""Parsing of slices and indices in NumPy's syntax."""

import re
from types import EllipsisType
from typing import Any

from ..arrays.tensor import Tensor, to_tensor
from ..errors import UsageError
from .command_tokenizer import strip_quotes
from .source_span import SourceSpan

type Subscript = tuple[int | slice | EllipsisType, ...]


def parse_tensor_name_with_slicing(in_str: str) -> tuple[str, str]:
    """Split `mask[0, :8]` into `mask` and `[0, :8]`. Chained slices stay together."""
    text = in_str.strip()
    match = re.fullmatch(r"""("[^"]*"|'[^']*'|[^[]*)(\[.*\])""", text, re.DOTALL)
    return (strip_quotes(match[1].rstrip()), match[2]) if match else (text, "")


def parse_slice(slicing_string: str) -> Subscript:
    """Parse a subscript such as `[0, -3:, ...]` into a NumPy key."""
    span = SourceSpan.from_text("slice", slicing_string)
    if (inner := span.strip_brackets()) is None:
        raise span.make_error("must be in square brackets")
    return tuple(map(_parse_index, inner.split_items()))


def validate_slicing_string(slicing_string: str) -> bool:
    try:
        parse_slice(slicing_string)
    except UsageError:
        return False
    return True


def evaluate_tensor_slice(tensor: Any, tensor_slicing: str) -> Any:
    """Apply one slice, or a chain of slices, to an array or a `Tensor`."""
    result = to_tensor(tensor)
    for text in re.split(r"(?<=\])\s*(?=\[)", tensor_slicing):
        result = result.get_slice(parse_slice(text))
    return result if isinstance(tensor, Tensor) else result.array[()]


def parse_indices(indices_string: str) -> list[int]:
    """Parse comma-separated integers, with or without brackets."""
    span = SourceSpan.from_text("indices", indices_string)
    return list(map(_parse_integer, (span.strip_brackets("[]()") or span).split_items()))


def _parse_index(span: SourceSpan) -> int | slice | EllipsisType:
    if span.text in ("...", "…"):
        return ...
    parts = list(span.split(":"))
    if len(parts) == 1:
        return _parse_integer(span)
    if len(parts) > 3:
        raise span.make_error("has more parts than start:stop:step")
    bounds = [_parse_integer(part) if part.text else None for part in parts]
    if bounds[2:] == [0]:
        raise parts[2].make_error("is not a valid step")
    return slice(*bounds)


def _parse_integer(span: SourceSpan) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,18}", span.text):
        raise span.make_error("is not an integer index")
    return int(span.text)
