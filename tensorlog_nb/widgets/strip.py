"""A chart of one column over the log, with context boundaries, NaN marks and the cursor."""

import numpy as np

from ..arrays.spec import Array
from ..core.advisors import get_roles
from ..core.catalog import Field, Key
from ..core.index import to_row_array
from ..core.view import View, cache_per_view
from ..render.colormap import NAN, POSITIVE_INF, to_css_color
from ..render.html.data_uris import encode_svg
from ..render.html.markup import Markup, build_tag
from ..render.number_formatting import format_number
from ..stats.non_finite import find_positions_containing
from ..stats.timeline import Timeline, compute_timeline
from .state import BrowserState, get_or_compute

SEGMENT_COUNT = 400
HEIGHT = 36
MAX_BOUNDARIES = 150


def render_strip(state: BrowserState) -> Markup:
    view = state.view
    cache_key = state.selection.filters, state.strip_column, state.has_non_finite_marks
    uri = get_or_compute(view, _render_strip_uri, cache_key, lambda: _render_strip_uri(state))
    image = build_tag("img", "image", css=f"height:{HEIGHT}px", src=uri, alt="strip")
    offset = f"margin-left:calc({100 * (state.index + 0.5) / len(view):.3f}% - 1px)"
    cursor = build_tag("div", "strip-needle", css=offset)
    caption = get_column_svg(view, state.strip_column)[1]
    return build_tag("div", "strip", image, cursor, class_="tl-strip", title=caption)


@cache_per_view
def get_non_finite_svg(view: View) -> str:
    """Return marks for the observations that have a NaN or an infinity in any column."""
    inf_indices, nan_indices = (find_positions_containing(view, kind) for kind in ("inf", "nan"))
    return _render_non_finite_marks(
        _to_segments(inf_indices, view), _to_segments(nan_indices, view)
    )


def get_column_svg(view: View, key: Key | None) -> tuple[str, str]:
    """Return the SVG of a column's chart, and a caption with its range."""
    return (
        ("", "")
        if key is None
        else get_or_compute(view, _render_column_svg, key, lambda: _render_column_svg(view, key))
    )


def _render_column_svg(view: View, key: Key) -> tuple[str, str]:
    timeline = compute_timeline(view, key, SEGMENT_COUNT)
    low, high = np.fmin.reduce(timeline.lows), np.fmax.reduce(timeline.highs)
    if key is Field.SCORE and get_roles(view).scoring.final:
        timeline = _backfill_final_scores(timeline)
    caption = "" if np.isnan(low) else f"{format_number(low)} to {format_number(high)}"
    marks = _render_non_finite_marks(np.flatnonzero(timeline.infs), np.flatnonzero(timeline.nans))
    return _render_bars(timeline) + marks, caption


def _render_strip_uri(state: BrowserState) -> str:
    view, selection = state.view, state.selection
    width = min(SEGMENT_COUNT, len(view))
    body = _render_context_boundaries(view, width) + get_column_svg(view, state.strip_column)[0]
    if state.has_non_finite_marks:
        body += get_non_finite_svg(view)
    if selection.filters:
        segments = _to_segments(to_row_array(selection.indices), view)
        body += _render_marks(segments, HEIGHT - 4, "#e8960c")
    return encode_svg(width, HEIGHT, body)


def _to_segments(indices: Array, view: View) -> Array:
    """Return the distinct segments of `indices`, with the bounds of `compute_timeline`."""
    return np.unique(((indices + 1) * min(SEGMENT_COUNT, len(view)) - 1) // len(view))


def _render_context_boundaries(view: View, width: int) -> str:
    """Render at most `MAX_BOUNDARIES` contexts, preferring the longest."""
    starts = view.context_starts
    lengths = np.diff(starts, append=len(view))
    longest_indices = np.argsort(-lengths, kind="stable")[:MAX_BOUNDARIES]
    if len(starts) > MAX_BOUNDARIES:
        longest_indices = longest_indices[lengths[longest_indices] * SEGMENT_COUNT >= len(view)]
    edges = np.union1d(starts[longest_indices], (starts + lengths)[longest_indices])
    lines = "".join(f"M{x:.2f} 0v{HEIGHT}" for x in edges * width / len(view))
    return f"<path d='{lines}' stroke='#888' vector-effect='non-scaling-stroke'/>"


def _backfill_final_scores(timeline: Timeline) -> Timeline:
    """Assign each context's final cost to the segments that precede it."""
    finite_segments = np.flatnonzero(~np.isnan(timeline.highs))
    next_finite = np.append(finite_segments, -1)[
        finite_segments.searchsorted(np.arange(len(timeline.highs)))
    ]
    return timeline._replace(lows=timeline.lows[next_finite], highs=timeline.highs[next_finite])


def _render_bars(timeline: Timeline) -> str:
    finite_segments = np.flatnonzero(~np.isnan(timeline.highs))
    extremes = (
        np.stack(
            [
                np.maximum(timeline.highs[finite_segments], 0),
                np.minimum(timeline.lows[finite_segments], 0),
            ]
        )
        / 2
    )
    high, low = extremes.max(initial=0), extremes.min(initial=0)
    tops, bottoms = 5 + (high - extremes) / ((high - low) or 1) * (HEIGHT - 6)
    if high == low:
        tops = bottoms = tops + HEIGHT - 6
    bars = zip(finite_segments.tolist(), tops.tolist(), (bottoms - tops + 1).tolist(), strict=True)
    path = "".join(f"M{x}.5 {top:.0f}v{length:.0f}" for x, top, length in bars)
    return f"<path d='{path}' stroke='#4a90e8' opacity='.6' shape-rendering='crispEdges'/>"


def _render_non_finite_marks(inf_segments: Array, nan_segments: Array) -> str:
    inf_marks = _render_marks(inf_segments, 0, to_css_color(POSITIVE_INF))
    return inf_marks + _render_marks(nan_segments, 0, to_css_color(NAN))


def _render_marks(segments: Array, top: int, color: str) -> str:
    path = "".join(f"M{x}.5 {top}v4" for x in segments.tolist())
    return f"<path d='{path}' stroke='{color}'/>"
