"""A source file with the events on each of its lines."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..arrays.result import TabularResult
from ..arrays.spec import Array
from ..core.advisors import get_roles
from ..core.advisors.growth_limit import list_stops
from ..core.catalog import Field, Key
from ..core.index import to_row_array
from ..core.trail import InliningEvent, Recorder, TensorEvent, TraceEvent
from ..core.view import View, cache_per_view
from ..stats.cells import Cells, map_cells
from ..stats.non_finite import find_positions_containing
from .files import SourceText
from .profile import LineProfile


class LineCounts(NamedTuple):
    observations: int
    inlined: int | None
    nan: int
    """The number of observations with a NaN. In a dump, only NaNs that this line produced."""
    score: float | None
    """The mean score, if each step has its own."""


@dataclass(frozen=True, repr=False, eq=False)
class AnnotatedFile[L = Any](TabularResult):
    """A source file with the events on each line, as `log.source(path)` returns it.

    `file[line]` is a log of the observations on that line.

    >>> file = tl.load(tl.sample("tfdbg")).source("make_tf_dump.py")
    >>> len(file[34]), 34 in file.lines
    (4, True)
    """

    log: View[L]
    path: str
    text: SourceText
    events: Mapping[int, list[TraceEvent]]
    names: Mapping[int, list[str]]
    """The ops or callees on each line."""
    selected_lines: range | None = None
    """The lines to show unfolded, in place of those near observations."""
    profile: Mapping[int, LineProfile] = field(default_factory=dict)
    time_description: str = ""
    changes: Mapping[int, float] = field(default_factory=dict)
    """In a blame, the score change that the decisions on each line caused."""
    unit: str = ""
    """The unit of `changes`, such as "bytes"."""
    has_advantages: bool = False
    """Whether each of `changes` is instead the best change of one other action on its line."""

    def __getitem__(self, line: int) -> L:
        """Return the observations on `line`, as a log."""
        rows = [event.row for event in self.events.get(line, ())]
        return self.log[np.isin(to_row_array(self.log.rows), rows)].to_log()

    @cached_property
    def lines(self) -> list[int]:
        """The numbers of the lines that have events."""
        line_numbers = self.profile if self.time_description else {*self.events, *self.names}
        return sorted(
            line
            for line in line_numbers
            if self.selected_lines is None or line in self.selected_lines
        )

    @cached_property
    def rejected_counts(self) -> dict[int, int]:
        """By line, the number of calls that LLVM's growth limit rejected without the policy."""
        counts = Counter[int]()
        for stop in list_stops(self.log):
            for site, count in stop.sites.items():
                if site.path == self.path and site.line in (self.selected_lines or [site.line]):
                    counts[site.line] += count
        return dict(counts)

    @cached_property
    def relative_weights(self) -> dict[int, float]:
        """Each line's time, change or observation count, relative to the file's maximum."""
        weights: Mapping[int, float]
        if self.time_description:
            weights = {line: totals.total_exec_time for line, totals in self.profile.items()}
        elif self.changes:
            weights = {line: abs(change) for line, change in self.changes.items()}
        else:
            weights = {
                line: len({event.row for event in events}) for line, events in self.events.items()
            }
        max_weight = max(weights.values(), default=0) or 1
        return {line: weight / max_weight for line, weight in weights.items()}

    def counts(self, line: int) -> LineCounts:
        """Return the `observations`, `inlined` and `nan` counts and the mean `score` of `line`.

        >>> tl.load(tl.sample("tfdbg")).source("make_tf_dump.py").counts(34).observations
        4
        """
        events = self.events.get(line, ())
        rows = {event.row for event in events}
        outcomes = [
            event.inlined
            for event in events
            if isinstance(event, InliningEvent) and event.inlined is not None
        ]
        inlined_count = sum(outcomes) if outcomes else None
        return LineCounts(
            len(rows),
            inlined_count,
            self._count_nan_rows(events, rows),
            self._compute_mean_score(rows),
        )

    def to_records(self) -> list[dict[str, Any]]:
        def get_line_record(line: int) -> dict[str, Any]:
            if self.time_description:
                return self.profile[line]._asdict()
            counts = self.counts(line)._asdict() | {"names": self.names.get(line, [])}
            return {"change": self.changes[line], **counts} if self.changes else counts

        return [{"line": line} | get_line_record(line) for line in self.lines]

    def _count_nan_rows(self, events: Sequence[TraceEvent], rows: set[int]) -> int:
        if self.log.recorders & {Recorder.DUMP, Recorder.WATCH}:
            return len(
                {
                    event.row
                    for event in events
                    if isinstance(event, TensorEvent) and event.nan_count
                }
            )
        return len(rows & _find_nan_rows(self.log))

    def _compute_mean_score(self, rows: set[int]) -> float | None:
        scores = _read_scores_by_row(self.log)
        line_scores = [scores[row] for row in rows if row in scores]
        return sum(line_scores) / len(line_scores) if line_scores else None


@cache_per_view
def _find_nan_rows(view: View) -> set[int]:
    return set(view.get_rows(find_positions_containing(view, "nan")).tolist())


@cache_per_view
def _read_scores_by_row(view: View) -> dict[int, float]:
    """Return the score of each row, or nothing for final costs, which belong to no line."""

    def read_chunk(chunk: View, cells: Mapping[Key, Cells]) -> tuple[Array, Array]:
        return chunk.get_rows(cells[Field.SCORE].observation_indices), cells[Field.SCORE].values

    spec, scores_by_row = view.specs.get(Field.SCORE), dict[int, float]()
    if spec and spec.size == 1 and not get_roles(view).scoring.final:
        for rows, scores in map_cells(view, [Field.SCORE], read_chunk):
            scores_by_row.update(zip(rows.tolist(), scores.tolist(), strict=True))
    return scores_by_row
