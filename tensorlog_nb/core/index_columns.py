"""The `step` and `rank` columns, which define the chronological order of observations."""

from dataclasses import dataclass

import numpy as np

from ..arrays.spec import Array
from .index import to_row_array
from .view import View, cache_per_view

STEP, RANK, LOSS, LOSS_SCALE = "step", "rank", "loss", "loss_scale"


@dataclass(frozen=True, eq=False)
class IndexColumns:
    """int64 arrays with an entry for each position of a view."""

    rows: Array
    step_ordinals: Array
    """Increases with every step, also if `steps` restarts. All ranks share a step's ordinal."""
    steps: Array | None = None
    ranks: Array | None = None
    """None unless the rank is constant within each file."""
    is_distributed: bool = False
    """Whether the view has several ranks, whose files are concurrent and not consecutive."""

    @property
    def times(self) -> Array:
        """The sort key that defines "first". Observations with equal keys are concurrent."""
        return self.step_ordinals if self.is_distributed else self.rows

    def get_positions(self, rows: Array | list[int]) -> Array:
        """Return the first position of each of `rows`, which must be in the view."""
        order = self.rows.argsort(kind="stable")
        return np.asarray(order[self.rows.searchsorted(rows, sorter=order)])

    def find_first(self, positions: Array) -> int:
        """Return the earliest of `positions`. The lowest row breaks a tie."""
        return int(positions[np.lexsort((self.rows[positions], self.times[positions]))[0]])

    def format_step(self, position: int) -> str:
        """Return text such as "step 3 on rank 1", or the position if there is no step column."""
        if self.steps is None:
            return f"observation {position:,}"
        rank = "" if self.ranks is None else f" on rank {self.ranks[position]}"
        return f"step {self.steps[position]:,}{rank}"


@cache_per_view
def read_index_columns(view: View) -> IndexColumns:
    """Return the index columns. Without an integer `step` feature, each row is one step."""
    rows = to_row_array(view.rows)
    columns = view.read(name for name in (STEP, RANK) if has_scalar_feature(view, name, "iu"))
    steps, ranks = (_to_index_column(columns.get(name)) for name in (STEP, RANK))
    if steps is None or not len(rows):
        return IndexColumns(rows, rows)
    order = rows.argsort(kind="stable")
    is_file_start = np.diff(view.get_file_numbers(rows[order]), prepend=-1) != 0
    if ranks is not None and np.diff(ranks[order])[~is_file_start[1:]].any():
        ranks = None
    is_distributed = ranks is not None and bool(np.ptp(ranks))
    # A run that resumes from an earlier checkpoint repeats steps, so count the restarts.
    dense_steps = np.unique(steps, return_inverse=True)[1][order]
    restart_counts = np.cumsum(is_file_start | (np.diff(dense_steps, prepend=0) < 0))
    if is_distributed:
        restart_counts -= np.maximum.accumulate(restart_counts * is_file_start)
    ordinals = np.empty(len(rows), np.int64)
    ordinals[order] = np.unique(restart_counts * len(rows) + dense_steps, return_inverse=True)[1]
    return IndexColumns(rows, ordinals, steps, ranks, is_distributed)


def sort_chronologically[L](view: View[L]) -> View[L]:
    """Return the observations in the order that defines "first"."""
    if not (index := read_index_columns(view)).is_distributed:
        return view.sort_by_row()
    return view[np.lexsort((index.rows, index.times))]


def has_scalar_feature(view: View, name: str, dtype_kinds: str = "iuf") -> bool:
    spec = view.specs.get(name)
    return (
        spec is not None and spec.size == 1 and not spec.ragged and spec.dtype.kind in dtype_kinds
    )


def _to_index_column(column: Array | None) -> Array | None:
    if column is None or np.ma.is_masked(column):
        return None
    return np.asarray(column, np.int64).reshape(len(column))
