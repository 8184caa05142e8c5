"""The part of a log index and its metadata that some rows need, to send to a worker.

Rows, contexts and files keep the numbers that they have in the whole log.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np

from ..arrays.spec import Array, Schema
from .index import Block, LogIndex, Rows
from .metadata import Metadata


@dataclass(frozen=True)
class _Window[Item](Sequence[Item]):
    """A long sequence of which one range is stored. Items outside it repeat the nearest end."""

    first: int
    items: Sequence[Item]
    length: int

    @classmethod
    def from_sequence(cls, sequence: Sequence[Item], first: int, last: int) -> _Window[Item]:
        return cls(first, sequence[first : last + 1], len(sequence))

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        return self.items[min(max(index - self.first, 0), len(self.items) - 1)]

    def __iter__(self) -> Iterator[Item]:
        trailing_count = self.length - self.first - len(self.items)
        return chain(
            repeat(self.items[0], self.first), self.items, repeat(self.items[-1], trailing_count)
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        trailing_count = self.length - self.first - len(self.items)
        return np.pad(np.array(self.items, dtype), (self.first, trailing_count), "edge")


@dataclass
class _PlaceholderBlock:
    """Replaces consecutive blocks that contain none of the rows."""

    count: int
    schema: Schema
    nbytes: int = 0

    def __len__(self) -> int:
        return self.count

    def read(self, slots: Sequence[int], rows: slice | Array) -> list[Array]:
        raise AssertionError("these rows are not in the excerpt")


class Excerpt(NamedTuple):
    """The fields of a log index and of its metadata that grow with the log."""

    index_fields: dict[str, Any]
    metadata_fields: dict[str, Any]

    @classmethod
    def from_rows(cls, log_index: LogIndex, metadata: Metadata, rows: Rows) -> Excerpt:
        ends = np.array(
            [rows[0], rows[-1]] if isinstance(rows, range) else [rows.min(), rows.max()]
        )
        first, last = log_index.get_context_numbers(ends).tolist()
        files = log_index.get_file_numbers(ends).tolist()
        blocks, row_count = list[Block](), 0
        for block, start in log_index.find_blocks(rows):
            blocks += (
                [_PlaceholderBlock(start - row_count, block.schema), block]
                if start > row_count
                else [block]
            )
            row_count = start + len(block)
        if row_count < len(log_index):
            blocks.append(_PlaceholderBlock(len(log_index) - row_count, blocks[-1].schema))
        results = metadata.results
        return cls(
            {
                "files": _Window.from_sequence(log_index.files, *files),
                "file_starts": _slice_starts(log_index.file_starts, *files),
                "context_starts": _slice_starts(log_index.context_starts, first, last),
                "blocks": blocks,
            },
            {
                "modules": _Window.from_sequence(metadata.modules, *files),
                "context_names": _Window.from_sequence(metadata.context_names, first, last),
                "results": {
                    number: results[number]
                    for number in range(first, last + 1)
                    if number in results
                },
            },
        )


def strip_excerpt_fields(log_index: LogIndex, metadata: Metadata) -> tuple[LogIndex, Metadata]:
    """Return copies without the fields that `Excerpt` supplies."""
    stripped_index = log_index.with_changes(
        files=(),
        file_starts=(),
        context_starts=(),
        blocks=(),
        schemas=list(dict.fromkeys(log_index.schemas)),
        spans=(),
        unread_paths=(),
    )
    return stripped_index, replace(
        metadata, modules=(), context_names=(), results={}, steps={}, repeats={}
    )


def _slice_starts(sequence: Sequence[int], first: int, last: int) -> _Window[int]:
    """Return the starts from `first` to `last + 1`, preceded by 0 so that they ascend."""
    starts = [0, *sequence[first : last + 2]] if first else sequence[: last + 2]
    return _Window(max(0, first - 1), starts, len(sequence))
