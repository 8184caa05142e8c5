"""Lists of observations, of features, and of the tensors in a ragged column."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...arrays.extent import Extent
from ...arrays.ragged import Ragged
from ...arrays.spec import TensorSpec
from ...arrays.tensor import add_observation_axis
from ...core.catalog import Features, Field, Key
from ...core.observation import Observation
from ...core.view import View
from ...text_formatting import format_count
from ..components import (
    render_bytes_as_text,
    render_context_location,
    render_distinct_names,
    render_extent,
    render_name,
    render_non_finite_badges,
    render_number,
    render_problems,
    render_truncation_note,
    render_type,
)
from ..dispatch import register_renderer
from ..elements import Element, Line, Paragraph, Span, Table, render_note
from ..number_formatting import bytes_to_readable_str, format_number, format_shape
from ..screen import get_row_limit

MAX_ROWS = 30
MAX_FEATURE_ROWS = 100
MAX_RAGGED_VALUES = 8


def render_observations(view: View, keys: Sequence[Key], limit: int | None) -> list[Element]:
    """Render a table of the first observations of `view`, with a column for each of `keys`."""

    def render_value(observation: Observation, key: Key) -> Line:
        array = observation.score if key is Field.SCORE else observation.get(str(key))
        if array is None:
            return [Span("missing", "muted")]
        flat = np.ravel(array)
        return (
            [render_number(flat[0], 7)]
            if flat.size == 1
            else render_extent(Extent.from_values(flat))
        )

    rows: list[list[Line]] = [
        [
            [str(observation.row)],
            *(render_value(observation, key) for key in keys),
            [str(observation.id)],
            render_context_location(
                view.get_corpus_file_name(observation.row), observation.context
            ),
        ]
        for observation in view[: limit or get_row_limit(MAX_ROWS)]
    ]
    titles = ["index", *(view.names_by_key[key] for key in keys), "id", "context"]
    table = Table(titles, rows, range(len(titles) - 1), can_truncate_last=True)
    title = Span(format_count(len(view), "observation"), "title")
    heading = Paragraph([[title, Span(f" of {view.total_length:,}", "muted")]])
    return [
        heading,
        *render_problems(view.problems),
        *([table] if rows else []),
        *render_truncation_note(len(rows), len(view)),
    ]


@register_renderer(Features, "Features")
def render_features(features: Features, limit: int | None = MAX_FEATURE_ROWS) -> list[Element]:
    names = render_distinct_names(list(features)[: limit and get_row_limit(limit)], 120)
    rows: list[list[Line]] = []
    for name, span in names.items():
        spec = features[name]
        type_label = render_type(spec.dtype, spec.shape, features.info.get(name))
        rows.append([[span], [type_label], [_format_size(spec)]])
    if not rows:
        return [render_note("No features.")]
    return [
        Table(["feature", "type", "size"], rows, [2]),
        *render_truncation_note(len(rows), len(features)),
    ]


def _format_size(spec: TensorSpec) -> str:
    return "varies" if spec.ragged else bytes_to_readable_str(spec.nbytes, include_b=True)


@register_renderer(Ragged, "Ragged")
def render_ragged(column: Ragged) -> list[Element]:
    extent = column.summary().extent
    shape = (len(column), *column.spec.shape)
    type_label = render_type(
        column.spec.dtype, shape, add_observation_axis(column.info, len(shape))
    )
    heading = [[render_name(column.name, style="title")], [type_label]]
    rows = [
        _render_ragged_row(*entry) for entry in enumerate(column.array[: get_row_limit(MAX_ROWS)])
    ]
    return [
        Paragraph([*heading, render_extent(extent)]),
        *render_problems(column.origin.problems),
        Table(["observation", "shape", "values", ""], rows, [0]),
        *render_truncation_note(len(rows), len(column)),
    ]


def _render_ragged_row(position: int, values: Any) -> list[Line]:
    if values is None:
        return [[str(position)], [Span("absent", "muted")], [], []]
    text = ", ".join(map(format_number, values.flat[:MAX_RAGGED_VALUES]))
    if values.size > MAX_RAGGED_VALUES:
        text += ", …"
    return [
        [str(position)],
        [Span(format_shape(values.shape), "muted")],
        render_bytes_as_text(values) or [text],
        render_non_finite_badges(Extent.from_values(values)),
    ]
