"""The observations that pass the browser's filters.

An observation has an index in the log, and a rank among the selected observations.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Literal, NamedTuple, Self

import numpy as np

from ..arrays.spec import Array
from ..core.index import Rows, to_row_array
from ..core.view import View
from ..errors import TensorLogError

type FilterKind = Literal["query", "range", "line", "python"]


class ObservationFilter(NamedTuple):
    label: str
    find_indices: Callable[[View], Array]
    """Returns the ascending indices that pass. It is called again when the log grows."""


@dataclass(frozen=True, eq=False)
class Selection:
    view: View
    filters: Mapping[FilterKind, ObservationFilter] = field(default_factory=dict)
    matches: Mapping[FilterKind, Array | TensorLogError] = field(default_factory=dict)
    """Per filter, the indices that pass, or the reason why it does not apply to `view`."""

    @classmethod
    def from_filters(cls, view: View, filters: Mapping[FilterKind, ObservationFilter]) -> Self:
        """Apply `filters` to `view`. One that fails is kept, since a later view may suit it."""
        matches: dict[FilterKind, Array | TensorLogError] = {}
        for kind, observation_filter in filters.items():
            try:
                matches[kind] = observation_filter.find_indices(view)
            except TensorLogError as error:
                matches[kind] = error.with_traceback(None)
        return cls(view, filters, matches)

    def replace_filter(self, kind: FilterKind, new_filter: ObservationFilter | None) -> Selection:
        """Return a selection with the filter of `kind` replaced, or removed for None."""
        filters, matches = dict(self.filters), dict(self.matches)
        if new_filter:
            filters[kind], matches[kind] = new_filter, new_filter.find_indices(self.view)
        elif filters.pop(kind, None):
            del matches[kind]
        return Selection(self.view, filters, matches)

    @cached_property
    def indices(self) -> Rows:
        arrays = [match for match in self.matches.values() if isinstance(match, np.ndarray)]
        return reduce(np.intersect1d, arrays) if arrays else range(len(self.view))

    @cached_property
    def selected_view(self) -> View:
        return self.view[to_row_array(self.indices)] if self.filters else self.view

    def __len__(self) -> int:
        return len(self.indices)

    def __contains__(self, index: int) -> bool:
        return bool(len(self)) and self.get_index(self.get_rank(index)) == index

    def get_index(self, rank: int) -> int:
        return int(self.indices[max(0, min(rank, len(self) - 1))])

    def get_rank(self, index: int) -> int:
        """Return the rank of the first selected observation from `index` on, or the last rank."""
        return max(0, min(bisect_left(self.indices, index), len(self) - 1))


def find_subview_indices(subview: View, view: View) -> Array:
    """Return the indices in `view` of the observations of `subview`."""
    return np.flatnonzero(np.isin(to_row_array(view.rows), to_row_array(subview.rows)))
