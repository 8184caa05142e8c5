"""The record of data that was not loaded or not examined."""

from typing import Literal, NamedTuple


class SkippedData(NamedTuple):
    """Data that `check`, `diff` or `compare` did not examine, as listed in `result.skipped`.

    `kind` says what `name` refers to, and `reason` why it was skipped.

    >>> tl.diff({"a": [1], "b": [2]}, {"a": [1]}).skipped
    [SkippedData(kind='tensor', name='b', reason='only in the reference')]
    """

    kind: Literal["file", "tensor", "context", "observations", "layer"]
    name: str
    reason: str
