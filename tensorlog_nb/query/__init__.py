"""Expressions over one observation, vectorized over a log. They cannot run code."""

import numpy as np

from ..arrays.spec import Array
from ..core.view import View
from ..errors import validate_integer
from .evaluation import evaluate_query
from .syntax import Query

__all__ = ["Query", "evaluate_per_observation", "filter_view", "sort_view"]


def filter_view(view: View, text: str) -> View:
    """Return the observations where `text` is true. A missing result counts as false."""
    is_selected: Array = np.ma.filled(evaluate_per_observation(view, text, as_truth=True), False)
    return view[is_selected]


def sort_view(view: View, text: str, *, descending: bool, limit: int | None = None) -> View:
    """Sort stably by `text`. NaNs and missing values come last in both directions."""
    if limit is not None:
        validate_integer("k", limit, 0)
    keys = evaluate_per_observation(view, text)
    is_unordered = np.ma.getmaskarray(keys) | np.asarray(keys != keys)
    # Reversing both before and after a stable sort keeps ties in their order.
    step = -1 if descending else 1
    ordered_positions = np.flatnonzero(~is_unordered)[::step]
    order = ordered_positions[np.argsort(np.asarray(keys)[ordered_positions], kind="stable")][
        ::step
    ]
    positions: Array = np.append(order, np.flatnonzero(is_unordered))[:limit]
    return view[positions]


def evaluate_per_observation(view: View, text: str, *, as_truth: bool = False) -> Array:
    """Return a masked array with the value of `text` for each observation."""
    query, sorted_view = Query(text, view), view.sort_by_row()
    chunk_values = list(
        sorted_view.map_chunks("Querying", lambda chunk: evaluate_query(query, chunk, as_truth))
    )
    values: Array = np.ma.concatenate(chunk_values or [evaluate_query(query, view, as_truth)])
    return values if sorted_view is view else values[np.searchsorted(sorted_view.rows, view.rows)]
