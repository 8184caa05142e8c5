"""The horizontal axis that the loss and the layer heat maps of a training log share."""

from typing import NamedTuple

import numpy as np

from ...arrays.spec import Array
from ...core.index_columns import read_index_columns
from ...core.view import View
from ...text_formatting import escape_unprintable
from ..colormap import is_non_finite_shade
from ..elements import COLUMN_FIELD, ROW_FIELD, HoverData
from ..pooling import round_up_step

MAX_COLUMNS = 600


class StepAxis(NamedTuple):
    """Divides the steps of a log into columns, in chronological order."""

    ordinals: Array
    """The chronological rank of the step of each observation."""
    steps: Array
    """The step number of each observation, or its position if the log has no steps."""
    first_ordinals: Array
    """The ordinal at which each column begins."""
    labels: list[int]
    noun: str

    @classmethod
    def from_positions(cls, view: View, positions: Array) -> StepAxis:
        index = read_index_columns(view)
        steps = np.arange(len(view)) if index.steps is None else index.steps
        ordinals, starts = np.unique(index.step_ordinals[positions], return_index=True)
        stride = round_up_step(-(-len(starts) // MAX_COLUMNS))
        labels = steps[positions[starts[::stride]]].tolist()
        noun = "observation" if index.steps is None else "step"
        return cls(index.step_ordinals, steps, ordinals[::stride], labels, noun)

    def find_columns(self, positions: Array | int) -> Array:
        columns = self.first_ordinals.searchsorted(self.ordinals[positions], "right") - 1
        return np.asarray(np.maximum(columns, 0))


class StepSeries(NamedTuple):
    """Observations grouped by column. A column without any repeats the previous group."""

    axis: StepAxis
    order: Array
    """Sorts the observations by step."""
    starts: Array
    """The index into `order` at which each group begins."""
    group_labels: list[str]
    """The steps of each group, such as "step 5" or "steps 10–19"."""
    groups: Array
    """The group of each column."""
    is_repeated: Array
    """A mask of the columns that have no observation."""
    is_before_first: Array

    @classmethod
    def from_positions(cls, axis: StepAxis, positions: Array) -> StepSeries:
        order = axis.ordinals[positions].argsort(kind="stable")
        columns, starts = np.unique(axis.find_columns(positions[order]), return_index=True)
        steps = axis.steps[positions[order]]
        last_steps = steps[np.append(starts[1:], len(order)) - 1]
        labels = [
            f"{axis.noun} {first:,}" if first == last else f"{axis.noun}s {first:,}–{last:,}"
            for first, last in zip(steps[starts].tolist(), last_steps.tolist(), strict=True)
        ]
        all_columns = np.arange(len(axis.labels))
        groups = np.maximum(columns.searchsorted(all_columns, "right") - 1, 0)
        is_repeated = columns[groups] != all_columns
        return cls(axis, order, starts, labels, groups, is_repeated, all_columns < columns[0])

    def reduce_columns(self, values: Array, reduction: np.ufunc) -> Array:
        """Reduce the last axis of `values`, one per observation, to one value per column."""
        reduced_values = reduction.reduceat(values[..., self.order], self.starts, axis=-1)
        return np.asarray(reduced_values[..., self.groups])

    def find_blank_cells(self, shades: Array) -> Array:
        """Return a mask of the cells of `shades` that have no group that may be repeated."""
        # A NaN is drawn only in the step that had it: a GradScaler's overflow lasts one step.
        return np.asarray(self.is_before_first | self.is_repeated & is_non_finite_shade(shades))

    def get_indices(self, column: int) -> Array:
        start, stop = [*self.starts[self.groups[column] :][:2], None][:2]
        return self.order[start:stop]

    def format_column(self, column: int) -> str:
        return self.group_labels[int(self.groups[column])]

    def build_hover_data(self, row_names: list[str], statistic: str, values: Array) -> HoverData:
        """Return the hover readout of a picture with one of `values` per row and column."""
        return HoverData(
            [[f"{ROW_FIELD}, {COLUMN_FIELD}: {statistic}"]],
            {ROW_FIELD: list(map(escape_unprintable, row_names))},
            {COLUMN_FIELD: list(map(self.format_column, range(len(self.groups))))},
            values,
        )
