"""What `Blame` and `Advantages` share: a measured score change for each of some decisions."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, Protocol

import numpy as np

from ...arrays.result import ListResult
from ...core.advisors import get_roles
from ...core.index import to_row_array
from ...core.view import View
from ...provenance import AnnotatedFile, SourceFiles, SourceFilter, build_source_view
from .what_if import WhatIf, compute_what_if


class MeasuredDecision(Protocol):
    @property
    def index(self) -> int | None: ...
    @property
    def change(self) -> float: ...
    @property
    def path(self) -> str | None: ...
    @property
    def line(self) -> int | None: ...
    @property
    def best_action(self) -> Any: ...


@dataclass(frozen=True, repr=False, eq=False)
class DecisionCosts[Entry: MeasuredDecision, L = Any](ListResult[Entry]):
    log: View[L]
    unit: str
    """The unit of the changes, such as "bytes"."""
    entries: list[Entry]

    def what_if(self, index: int | Mapping[int, Any], action: Any = None) -> WhatIf[L]:
        """Return `Log.what_if` of the measured log, for the `index` of an entry.

        >>> log = tl.capture(["clang-22", "-Oz", "-c", tl.sample("kernels.cpp")], policy="never")
        >>> log[:1].blame().what_if(0).action
        1
        """
        return compute_what_if(self.log, index, action)

    def source(
        self, path: str | PathLike[str] | None = None, *, lines: str | range | None = None
    ) -> SourceFiles | AnnotatedFile:
        """Return the source files of the entries, or the one at `path` with each line's change.

        A line shows the sum of its changes in a blame, and the best of them in advantages. `path`
        and `lines` are as for `Log.source`.

        >>> log = tl.capture(["clang-22", "-Oz", "-c", tl.sample("kernels.cpp")], policy="never")
        >>> list(log[:1].blame().source("kernels.cpp").changes)
        [20]
        """
        indexes = sorted(entry.index for entry in self.entries if entry.index is not None)
        source = build_source_view(self.log[indexes], path, lines, SourceFilter(), profile=False)
        if isinstance(source, SourceFiles):
            return source
        changes = defaultdict[int, list[float]](list)
        for entry in self.entries:
            if entry.line and entry.path == source.path:
                changes[entry.line].append(entry.change)
        return self._annotate_lines(replace(source, unit=self.unit), changes)

    def to_dataset(self) -> L:
        """Return a log of the measured observations, with `best_action` and `weight` columns.

        `best_action` is the cheaper of the two measured actions, or the logged one in a tie.
        `weight` is the absolute score change between them. A change of NaN has no row.

        >>> log = tl.capture(["clang-22", "-Oz", "-c", tl.sample("kernels.cpp")], policy="never")
        >>> dataset = log[:2].blame().to_dataset()
        >>> dataset["best_action"].shape, dataset["weight"].shape
        ((2, 1), (2, 1))
        """
        entries = {e.index: e for e in self if e.index is not None and not math.isnan(e.change)}
        indexes, action = sorted(entries), get_roles(self.log).action
        dtype = self.log.specs[action].dtype if action else np.dtype(np.int64)
        best_actions = np.array([entries[index].best_action for index in indexes], dtype)
        weights = np.array([abs(entries[index].change) for index in indexes], np.float32)
        view = self.log[indexes].with_column("best_action", best_actions[:, np.newaxis])
        return view.with_column("weight", weights[:, np.newaxis]).to_log()

    def _annotate_lines(
        self, source: AnnotatedFile, changes: Mapping[int, list[float]]
    ) -> AnnotatedFile:
        return replace(source, changes={line: sum(values) for line, values in changes.items()})


def map_rows_to_indexes(view: View) -> dict[int, int]:
    """Return the first index in `view` of each row that it selects."""
    rows, indexes = np.unique(to_row_array(view.rows), return_index=True)
    return dict(zip(rows.tolist(), indexes.tolist(), strict=True))


def describe_decision(view: View, index: int) -> dict[str, Any]:
    """Return the fields of an entry that identify `view[index]`."""
    observation = view[index]
    path, line = observation.location[:2] if observation.location else (None, None)
    return {
        "index": index,
        "context": observation.context or None,
        "caller": observation.caller,
        "callee": observation.callee,
        "path": path,
        "line": line,
    }
