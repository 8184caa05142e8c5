"""Concatenates small files of one format, so that they are indexed in one pass.

Otherwise, NumPy's per-call overhead exceeds the cost of a typical module's data.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ..arrays.spec import Array
from .content import FileContent, compute_digest


class BundleMember(NamedTuple):
    content: FileContent
    bundle_key: bytes
    """Only members with equal keys are bundled."""
    header: bytes
    body: memoryview


class Bundle:
    """The concatenated bodies of the members, as `Content`."""

    compression: str | None = None
    failure: Exception | None = None

    def __init__(self, members: Sequence[BundleMember]) -> None:
        self._members = [
            (content, len(header), compute_digest(body)) for content, _, header, body in members
        ]
        self._cached_data = b"".join([member.body for member in members])
        self.name, self.budget = members[0].content.name, members[0].content.budget
        self.size = len(self._cached_data)
        self.total: int | None = self.size

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cached_data": b""}

    def finish_indexing(self, *, cache: bool) -> None:
        """Release the bytes, unless `cache` is set and the budget allows caching them."""
        if not (cache and self.budget.try_reserve(self.size)):
            self._cached_data = b""

    def find_member_starts(self, offsets: Sequence[int] | Array) -> list[int] | None:
        """Return the index in `offsets` of each member's start, or None if one is absent."""
        sizes = (content.size - start for content, start, _ in self._members[:-1])
        starts, bounds = np.array([0, *accumulate(sizes)]), np.append(offsets, self.size)
        indices = bounds.searchsorted(starts)
        return indices.tolist() if (bounds[indices] == starts).all() else None

    def read(self, offset: int, size: int) -> bytes:
        data = self._cached_data or b"".join(
            [file.reread(start, file.size - start, digest) for file, start, digest in self._members]
        )
        return data[offset : offset + size]

    def reread(self, offset: int, size: int, expected_digest: int) -> bytes:
        """Read a range. Each member is verified by its own digest, not by `expected_digest`."""
        return self.read(offset, size)

    def drop_unverified_bytes(self) -> bool:
        return False
