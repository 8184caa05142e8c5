"""Rendering of one observation with all its values, optionally compared with another."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import PurePath

import numpy as np

from ...arrays.extent import Extent
from ...arrays.tensor import NO_ORIGIN
from ...core.advisors import Roles, get_roles
from ...core.catalog import Field, Key
from ...core.observation import Observation
from ...stats.histogram import ValueHistogram
from ...stats.layers import get_statistic_features
from ..colormap import BLANK, ColorScale
from ..components import (
    format_omitted_count,
    join_with_spaces,
    render_bytes_as_text,
    render_context_name,
    render_distinct_names,
    render_name,
    render_number,
    render_path,
    render_problems,
    select_by_priority,
)
from ..dispatch import register_renderer
from ..elements import (
    Element,
    Grid,
    GridCell,
    Inline,
    InlineHistogram,
    KeyValueList,
    Line,
    Paragraph,
    Span,
    render_note,
)
from ..number_formatting import format_exact_number, format_shape, time_to_readable_str
from ..tensors.layout import TensorRenderOptions
from ..tensors.number_grids import DENSE_ABOVE_COLUMNS, build_grid_cells
from ..tensors.tensor import render_tensor
from .changes import ChangeTracker
from .decision import MaskedChoice, render_decision
from .layers import render_layer_statistics

MAX_SCALARS = 150
MAX_VECTORS = 40
MAX_VECTOR_LENGTH = 64
MAX_OTHERS = 8
# The number of grid columns that fit in a window 800 pixels wide.
MIN_VISIBLE_COLUMNS = 12

_BLANK_CELL = GridCell("", "", BLANK)


@register_renderer(Observation, "Observation", lambda result: [result.view])
def render_observation(observation: Observation) -> list[Element]:
    notices = render_problems(observation.view.problems)
    return [
        render_observation_heading(observation),
        *notices,
        *ObservationRenderer(observation).render_features(observation),
    ]


def render_observation_heading(
    observation: Observation, other: Observation | None = None
) -> Paragraph:
    """Render the position, context and score. A score that differs from `other` is marked."""
    title = f"Observation {observation.position:,}"
    phrases: list[Line] = [[Span(title, "title"), Span(f" of {len(observation.view):,}", "muted")]]
    if file := observation.view.get_corpus_file_name(observation.row):
        phrases.append([render_path(file, 40)])
    if observation.context:
        phrases.append([render_context_name(observation.context, 64)])
    phrases.append([Span("id ", "muted"), str(observation.id)])
    if spec := observation.specs.get(Field.SCORE):
        score = ChangeTracker(observation, other).render_score_change(_render_score(observation))
        phrases.append([render_name(f"{spec.name} ", style="muted"), *score])
    if location := observation.location:
        phrases.append([render_name(f"{PurePath(location.path).name}:{location.line}")])
    trail = observation.view.trail
    if observation.time is not None:
        elapsed_text = time_to_readable_str(
            trail.get_elapsed_microseconds(trail.get_events(observation.row)[0])
        )
        phrases.append([Span("at ", "muted"), elapsed_text])
    return Paragraph(phrases)


def _render_score(observation: Observation) -> Line:
    if observation.score is None:
        return [Span("missing", "badge missing")]
    values = np.ravel(observation.score)
    first_values = sorted(values, key=np.isfinite)[:6] if len(values) > 6 else values
    line = join_with_spaces([render_number(value, 7, "strong") for value in first_values])
    return [*line, " …"] if len(values) > 6 else line


@dataclass
class ObservationRenderer:
    """Renders scalars as a list, vectors of equal shape as one grid, and other tensors singly."""

    observation: Observation
    other: Observation | None = None
    """The observation to compare with. Values that differ from it are marked."""
    histograms: Mapping[Key, ValueHistogram] = field(default_factory=dict)
    """The distribution of each scalar over the log, in which its value is marked."""

    def render_features(self, names: Collection[str]) -> list[Element]:
        """Render the features in `names`. One that only `other` has is shown as absent."""
        if names is self.observation and self.other is not None:
            names = dict.fromkeys([*names, *self.other])
        scalars: list[str] = []
        vectors: list[str] = []
        other_names: list[str] = []
        texts: list[Element] = []
        statistic_features: set[str] = set()
        for name in names:
            if name in get_statistic_features(self.observation.view):
                statistic_features.add(name)
                continue
            if name not in self.observation:
                scalars.append(name)
                continue
            array = self.observation.array(name)
            if array.ndim == 1 and (text := render_bytes_as_text(array)):
                texts.append(
                    Paragraph([[self._render_names([name], 48, "name muted")[name]], text])
                )
            is_vector = 1 < array.size == max(array.shape, default=0) <= MAX_VECTOR_LENGTH
            (scalars if array.size == 1 else vectors if is_vector else other_names).append(name)
        groups = (scalars, MAX_SCALARS), (vectors, MAX_VECTORS), (other_names, MAX_OTHERS)
        (scalars, vectors, other_names), omitted_groups = zip(
            *(select_by_priority(group, limit, self._get_priority) for group, limit in groups),
            strict=True,
        )
        elements = render_decision(self.observation, self._roles) + texts[:MAX_VECTORS]
        if scalars:
            spans = self._render_names(scalars, 48, "name")
            elements.append(
                KeyValueList([(span, self._render_scalar(name)) for name, span in spans.items()])
            )
        elements += self._render_grids(vectors)
        for name, span in self._render_names(other_names, 64, "name").items():
            elements += self._render_tensor(name, span)
        if omitted_names := [name for group in omitted_groups for name in group]:
            text = format_omitted_count(
                len(omitted_names), sum(map(self._has_non_finite, omitted_names))
            )
            elements.append(render_note(text))
        elements += render_layer_statistics(self._changes, statistic_features)
        return elements + self._changes.render_unmarked_changes(names)

    @cached_property
    def _changes(self) -> ChangeTracker:
        return ChangeTracker(self.observation, self.other)

    @cached_property
    def _roles(self) -> Roles:
        return get_roles(self.observation.view)

    def _has_non_finite(self, name: str) -> bool:
        return name in self.observation and not np.isfinite(self.observation.array(name)).all()

    def _get_priority(self, name: str) -> int:
        is_changed = name not in self.observation or self._changes.is_changed(name)
        return 2 * self._has_non_finite(name) + is_changed

    def _render_names(self, names: Iterable[str], limit: int, style: str) -> dict[str, Span]:
        spans = render_distinct_names(names, limit, style)
        for name, span in spans.items():
            if description := self._roles.describe_feature(name):
                spans[name] = span._replace(tooltip=f"{name}: {description}")
        return spans

    def _render_scalar(self, name: str) -> Line:
        line: list[Inline] = [*self._changes.render_scalar_change(name)]
        if name not in self.observation:
            return line
        value = self.observation.array(name).flat[0]
        line = line or [render_number(value, 7, "strong" if value else "muted")]
        if histogram := self.histograms.get(name):
            bin_index = int(histogram.bins.get_bin_indices(value)) if np.isfinite(value) else None
            tooltip = (
                f"{format_exact_number(histogram.extent.min)} to "
                f"{format_exact_number(histogram.extent.max)} over "
                "the log"
            )
            bars = InlineHistogram(histogram.counts.tolist(), tooltip, bin_index, "small")
            line.append(Span("", "no-bars") if histogram.extent.is_constant else bars)
        return line

    def _render_grids(self, names: list[str]) -> list[Element]:
        by_shape = defaultdict(list)
        for name in names:
            by_shape[self.observation.array(name).shape].append(name)
        if not by_shape:
            return []
        grids: list[Element] = [
            self._render_grid(shape, shape_names) for shape, shape_names in by_shape.items()
        ]
        masked_names = self._roles.masked.intersection(names)
        mask_note = (
            "; blank columns are illegal, and consecutive ones are collapsed"
            if masked_names
            else ""
        )
        return [*grids, render_note(f"Each row is shaded on its own scale; · is 0{mask_note}.")]

    def _render_grid(self, shape: tuple[int, ...], names: list[str]) -> Grid:
        is_dense = max(shape) > DENSE_ABOVE_COLUMNS
        choice = MaskedChoice.from_observation(self.observation, self._roles)
        choice = choice if choice and choice.shape == shape else None
        rows: list[tuple[Line, Sequence[GridCell]]] = []
        for name, label in self._render_names(names, 32, "name small").items():
            # In a narrow output, the cell with the NaN can be scrolled out of view.
            if self._has_non_finite(name):
                label = label._replace(style="name small strong red")
            rows.append(
                ([label, *self._render_shape_note(name)], self._render_row(name, is_dense, choice))
            )
        if choice is None:
            return Grid(
                format_shape(shape),
                [Span(str(index)) for index in range(max(shape))],
                rows,
                is_dense,
            )
        return _collapse_blank_columns(
            Grid(format_shape(shape), choice.render_column_titles(), rows, is_dense, choice.chosen)
        )

    def _render_row(self, name: str, is_dense: bool, choice: MaskedChoice | None) -> list[GridCell]:
        values = self.observation.array(name).ravel()
        row = build_grid_cells(
            values, ColorScale.from_extent(Extent.from_values(values)), is_dense=is_dense
        )
        for index in np.flatnonzero(~choice.legal & (values == 0)).tolist() if choice else ():
            row[index] = _BLANK_CELL
        if change := self._changes.take_change(name):
            old_values = np.ravel([] if change.before is None else change.before)
            for index in np.flatnonzero(change.differs).tolist():
                is_present = index < len(old_values)
                old_text = format_exact_number(old_values[index]) if is_present else "absent"
                tooltip = f"{old_text} → {format_exact_number(values[index])}"
                row[index] = row[index]._replace(
                    text=row[index].text or "·", mark="changed", tooltip=tooltip
                )
        return row

    def _render_shape_note(self, name: str) -> Line:
        change = self._changes.take_change(name)
        return (
            [" ", Span(change.shape_note, "small strong picked")]
            if change and change.shape_note
            else []
        )

    def _render_tensor(self, name: str, title: Span) -> list[Element]:
        change = self._changes.take_change(name)
        difference_mask = change.differs if change and change.differs.any() else None
        tensor = self.observation[name]._replace_attributes(origin=NO_ORIGIN)
        heading, *body = render_tensor(tensor, TensorRenderOptions(changed=difference_mask))
        assert isinstance(heading, Paragraph)
        phrases = [[title, *self._render_shape_note(name)], *heading.phrases[1:]]
        if difference_mask is not None:
            phrases.append(
                [Span(f"{np.count_nonzero(difference_mask):,} changed", "strong picked")]
            )
        return [Paragraph(phrases, "section"), *body]


def _collapse_blank_columns(grid: Grid) -> Grid:
    """Merge each run of blank columns, and move the selected column first if it is far right."""
    blank_flags = [
        index != grid.selected_column and all(row[index] is _BLANK_CELL for _, row in grid.rows)
        for index in range(len(grid.columns))
    ]
    titles, kept_columns = [], []
    for is_blank, indices in groupby(range(len(blank_flags)), blank_flags.__getitem__):
        run = list(indices)
        if is_blank and len(run) > 1:
            titles.append(Span(f"{run[0]}–{run[-1]}", "faint folded-index", "illegal"))
            kept_columns.append(run[0])
        else:
            titles += [grid.columns[index] for index in run]
            kept_columns += run
    selected_column = (
        kept_columns.index(grid.selected_column) if grid.selected_column in kept_columns else None
    )
    if selected_column is not None and selected_column > MIN_VISIBLE_COLUMNS:
        titles.insert(0, titles.pop(selected_column))
        kept_columns.insert(0, kept_columns.pop(selected_column))
        selected_column = 0
    rows = [(label, [row[index] for index in kept_columns]) for label, row in grid.rows]
    return grid._replace(columns=titles, rows=rows, selected_column=selected_column)
