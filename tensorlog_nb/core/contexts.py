"""A view grouped into contexts or files. Each group is created on demand."""

from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, cast, overload

import numpy as np

from ..arrays.result import Displayable
from ..arrays.spec import Array
from ..demangling import demangle_symbol
from ..errors import OutOfRangeError, UnknownNameError
from ..text_formatting import format_count
from .base_view import BaseView
from .index import Rows, slice_rows, to_row_array


class ViewGroups[L = Any, V: BaseView = Any](Displayable, Sequence[L]):
    noun: str
    view: V
    numbers: Array
    """The groups' numbers in the whole log. A slice has only the groups that it overlaps."""
    lengths: Array

    def __len__(self) -> int:
        return len(self.numbers)

    @overload
    def __getitem__(self, key: int | str) -> L: ...
    @overload
    def __getitem__(self, key: slice) -> list[L]: ...
    def __getitem__(self, key: int | str | slice) -> L | list[L]:
        if isinstance(key, str):
            return cast(L, self.select_by_name(key).to_log())
        if isinstance(key, slice):
            return [self[position] for position in slice_rows(range(len(self)), key)]
        if not (hasattr(key, "__index__") and -len(self) <= key < len(self)):
            raise OutOfRangeError(
                f"There is no {self.noun} {key}: the log has {format_count(len(self), self.noun)}."
            )
        return cast(L, self.select_by_position(key % len(self)).to_log())

    @cached_property
    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def select_by_name(self, name: str) -> V: ...

    @abstractmethod
    def select_by_position(self, position: int) -> V: ...


class Contexts[L = Any, V: BaseView = Any](ViewGroups[L, V]):
    """A log for each context, by index or name, as returned by `log.contexts`.

    >>> len(tl.load(tl.sample()).contexts)
    11
    """

    noun = "context"

    def __init__(self, view: V) -> None:
        self.view = view
        self._rows = rows = view.sort_by_row().rows
        bounds = view.log_index.context_bounds

        def count_rows_before(ends: Array) -> Array:
            if isinstance(rows, range):
                return np.asarray(np.clip(ends - rows.start, 0, len(rows)))
            return rows.searchsorted(ends)

        numbers = range(len(bounds) - 1) if view.is_whole else view.context_numbers
        is_implicit = numbers is None
        self.numbers = (
            np.flatnonzero(np.diff(count_rows_before(bounds)))
            if is_implicit
            else np.asarray(numbers, int)
        )
        self.starts = count_rows_before(bounds[self.numbers])
        """The position at which each context starts in the view, sorted in file order."""
        self.lengths = count_rows_before(bounds[self.numbers + 1]) - self.starts

    @cached_property
    def names(self) -> list[str]:
        names = self.view.metadata.context_names
        return [names[number] for number in self.numbers.tolist()]

    @cached_property
    def file_numbers(self) -> Array:
        """The number of each context's file."""
        return self.view.log_index.context_files.take(self.numbers)

    @cached_property
    def file_names(self) -> list[str] | None:
        """The name of each context's file, if the log is a corpus."""
        log_index = self.view.log_index
        if len(log_index.files) == 1:
            return None
        return [log_index.file_names[index] for index in self.file_numbers.tolist()]

    @cached_property
    def full_lengths(self) -> Array:
        """The recorded length of each context, including steps outside the view."""
        lengths, steps = np.diff(self.view.log_index.context_bounds), self.view.metadata.steps
        lengths[list(steps)] = list(steps.values())
        return np.asarray(lengths[self.numbers])

    @cached_property
    def reaches_end(self) -> Array:
        """For each context, whether the view includes its last observation in the whole log."""
        bounds, is_non_empty = self.view.log_index.context_bounds, self.lengths > 0
        is_at_end = bounds[self.numbers + 1] == bounds[self.numbers]
        last_rows = self.view.sort_by_row().get_rows((self.starts + self.lengths - 1)[is_non_empty])
        is_at_end[is_non_empty] = last_rows + 1 == bounds[self.numbers[is_non_empty] + 1]
        return np.asarray(is_at_end)

    @cached_property
    def is_finished(self) -> Array:
        """For each context, whether the view includes the step at which it really ended."""
        return np.asarray(self.reaches_end & ~np.isin(self.numbers, self.view.unfinished_contexts))

    @cached_property
    def median_length(self) -> int:
        """The median length of the whole log's non-empty contexts."""
        lengths = np.diff(self.view.log_index.context_bounds)
        median = np.quantile(lengths[lengths > 0], 0.5, method="lower") if lengths.any() else 0
        return self.view.metadata.median_steps or int(median)

    @cached_property
    def repeat_counts(self) -> Array:
        """For each context, the number of earlier contexts of that name in its file."""
        metadata, occurrence_counts, counts = self.view.metadata, Counter[tuple[int, str]](), []
        file_numbers = self.view.log_index.context_files.tolist()
        for key in zip(file_numbers, metadata.context_names, strict=True):
            counts.append(occurrence_counts[key])
            occurrence_counts[key] += 1
        repeats = np.array(counts, np.int64)
        repeats[list(metadata.repeats)] = list(metadata.repeats.values())
        return np.asarray(repeats[self.numbers])

    def select_by_name(self, name: str) -> V:
        """Select every context that has this raw or demangled `name`."""
        positions = self._positions_by_name.get(name) or self._positions_by_demangled_name.get(name)
        if not positions:
            raise UnknownNameError.from_known_names(
                "context", name, self._positions_by_demangled_name
            )
        return self._select_positions(sorted(positions))

    def select_by_position(self, position: int) -> V:
        """Select the context at `position`."""
        return self._select_positions([position])

    def select_range(self, first: int, stop: int) -> V:
        """Select the contexts from position `first` up to `stop`, as one view."""
        start = self.starts[first] if first < stop else 0
        rows = self._rows[start : start + self.lengths[first:stop].sum()]
        return self.view.select(rows, context_numbers=self.numbers[first:stop])

    @cached_property
    def _positions_by_name(self) -> dict[str, list[int]]:
        positions_by_name = defaultdict(list)
        for position, name in enumerate(self.names):
            positions_by_name[name].append(position)
        return positions_by_name

    @cached_property
    def _positions_by_demangled_name(self) -> dict[str, list[int]]:
        positions_by_name: dict[str, list[int]] = defaultdict(list)
        for name, positions in self._positions_by_name.items():
            positions_by_name[demangle_symbol(name)] += positions
        return positions_by_name

    def _select_positions(self, positions: list[int]) -> V:
        parts = [self._rows[self.starts[index] :][: self.lengths[index]] for index in positions]
        rows: Rows = parts[0] if len(parts) == 1 else np.concatenate(list(map(to_row_array, parts)))
        name = self.names[positions[0]]
        return self.view.select(rows, context_numbers=self.numbers[positions], name=name)


class Files[L = Any, V: BaseView = Any](ViewGroups[L, V]):
    """A log for each file, by index, name or path, as returned by `log.files`.

    >>> tl.load(tl.sample("inline")).files.names
    ['inline.log']
    """

    noun = "file"

    def __init__(self, view: V, contexts: Contexts[L, V]) -> None:
        self.view, self._contexts = view, contexts
        log_index = view.log_index
        self._context_file_numbers = file_numbers = contexts.file_numbers
        if view.is_whole or len(log_index.files) == 1:
            self.numbers = np.arange(len(log_index.files))
        else:
            self.numbers = (
                np.unique(file_numbers) if view.file_numbers is None else view.file_numbers
            )
        file_positions = self.numbers.searchsorted(file_numbers)
        self.lengths = np.bincount(file_positions, contexts.lengths, len(self.numbers)).astype(
            np.int64
        )

    @cached_property
    def names(self) -> list[str]:
        """The paths relative to the root of the corpus."""
        return [self.view.all_files[number].name for number in self.numbers.tolist()]

    def select_by_name(self, name: str) -> V:
        """Select the file that has this `name` or path."""
        if name not in self._positions_by_name:
            raise UnknownNameError.from_known_names("file", name, self.names)
        return self.select_by_position(self._positions_by_name[name])

    def select_by_position(self, position: int) -> V:
        """Select the file at `position`."""
        number = self.numbers[position]
        file = self._contexts.select_range(
            *self._context_file_numbers.searchsorted([number, number + 1])
        )
        # The file number is explicit, since a file may have no contexts.
        return file.select(
            file.rows, context_numbers=file.context_numbers, file_numbers=self.numbers[[position]]
        )

    def to_records(self) -> list[dict[str, Any]]:
        """Return a dict for each file, with its name, format, size and any problem."""
        log_index = self.view.log_index
        context_counts = np.bincount(
            self._context_file_numbers, minlength=len(log_index.files)
        ).tolist()
        causes = {problem.path: problem.cause for problem in log_index.problems}
        return [
            {
                "file": (file := log_index.files[number]).name,
                "path": file.path,
                "format": file.format,
            }
            | {"bytes": file.nbytes, "observations": length, "contexts": context_counts[number]}
            | {"problem": causes.get(file.path)}
            for number, length in zip(self.numbers.tolist(), self.lengths.tolist(), strict=True)
        ]

    @cached_property
    def _positions_by_name(self) -> dict[str, int]:
        files = enumerate(self.view.all_files[number] for number in self.numbers.tolist())
        return {name: position for position, file in files for name in (file.path, file.name)}

    def _ipython_key_completions_(self) -> list[str]:
        return self.names
