"""JSON mode, in which a message is one object. Strings and booleans become uint8.

A list of strings, which bytes mode cannot send, becomes a text tensor with one row per string.
"""

import json
import re
from typing import Any

import numpy as np

from ...arrays.spec import MAX_NDIM, Array
from ...storage.failures import MalformedDataError
from ...storage.framing import iter_message_bounds
from ...text_formatting import truncate_text
from ..batches import DecodedBatch
from ..blocks import ArrayBlock, encode_strings

# An unterminated string also matches, which avoids a quadratic search from each quote.
_NON_FINITE_PATTERN = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*"?)|-?\bnan\b|(\binf\b)')


class JsonDecoder:
    """Infers each feature's dtype over the whole stream, since JSON has one number type."""

    def __init__(self) -> None:
        self.types_changed = False
        self._dtypes: dict[str, np.dtype[Any]] = {}
        self._text_names: set[str] = set()

    def decode(self, data: bytes, first_row: int) -> DecodedBatch:
        rows, end_offset, failure, previous_text_names = [], 0, None, set(self._text_names)
        try:
            for start, end in iter_message_bounds(data):
                rows.append(parse_json_message(data[start:end], self._text_names))
                end_offset = end
        except MalformedDataError as error:
            failure = error.copy_without_traceback()
        previous_dtypes = dict(self._dtypes)
        for row in rows:
            for name, array in row.items():
                self._promote_dtype(name, array)
        self.types_changed |= any(
            self._dtypes[name] != previous_dtype for name, previous_dtype in previous_dtypes.items()
        )
        self.types_changed |= bool(
            previous_dtypes.keys() & (self._text_names - previous_text_names)
        )
        converted_rows = [
            {name: self._cast_losslessly(name, array) for name, array in row.items()}
            for row in rows
        ]
        block = ArrayBlock.from_rows(
            converted_rows, first_row + np.arange(len(rows)), self._text_names
        )
        return DecodedBatch(block, end_offset, failure)

    def _promote_dtype(self, name: str, array: Array) -> None:
        dtype = self._dtypes.setdefault(name, array.dtype)
        if array.size and _get_promotion_rank(array.dtype) > _get_promotion_rank(dtype):
            self._dtypes[name] = array.dtype

    def _cast_losslessly(self, name: str, array: Array) -> Array:
        """Cast to the feature's dtype if that is exact. Otherwise the value gets its own column."""
        if name in self._text_names and array.shape == (0,):
            return array.reshape(0, 0)
        if array.dtype == self._dtypes[name]:
            return array
        converted_array = array.astype(self._dtypes[name])
        return converted_array if converted_array.tolist() == array.tolist() else array


def parse_json_message(body: bytes, text_names: set[str]) -> dict[str, Array]:
    """Return the arrays by name, and add the names of string lists to `text_names`."""
    text = body.decode(errors="surrogateescape")
    if "inf" in text or "nan" in text:
        text = _NON_FINITE_PATTERN.sub(
            lambda fragment: fragment[1] or ("Infinity" if fragment[2] else "NaN"), text
        )
    try:
        fields = json.loads(text)
        text_names.update(name for name, value in fields.items() if _is_string_list(value))
        return {name: _to_array(value) for name, value in fields.items() if value is not None}
    except ValueError, AttributeError, RecursionError:
        fragment = truncate_text(repr(body[:48])[1:], 56)
        raise MalformedDataError(
            f"a message contains no JSON object of numbers, strings and lists: {fragment}"
        ) from None


def _is_string_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is str for item in value)


def _to_array(value: Any) -> Array:
    if _is_string_list(value):
        return np.atleast_2d(
            encode_strings([text.encode(errors="surrogateescape") for text in value])
        )
    if isinstance(value, str):
        return np.frombuffer(value.encode(errors="surrogateescape"), np.uint8)
    array = np.array(value, ndmin=1)
    if array.ndim >= MAX_NDIM:
        raise MalformedDataError(f"a message nests lists deeper than the limit of {MAX_NDIM - 1}")
    if array.dtype.kind == "b" or not array.size:
        return array.astype(np.uint8)
    if array.dtype.kind not in "iuf":
        raise ValueError
    if (
        array.dtype.kind == "f"
        and array.ndim == 1
        and np.abs(array).max() >= 2**63
        and isinstance(value, list)
    ):
        # NumPy infers float64 for a list with integers on both sides of 2**63.
        is_uint64 = all(isinstance(item, int) and 0 <= item < 2**64 for item in value)
        return np.array(value, np.uint64) if is_uint64 else array
    return array


def _get_promotion_rank(dtype: np.dtype[Any]) -> int:
    return ["uint8", "int64", "uint64", "float64"].index(dtype.name)
