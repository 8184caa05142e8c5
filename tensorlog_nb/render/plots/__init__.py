"""Matplotlib plots of a log. Each accepts `ax=`, returns the axes and changes no global state."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ...analysis.episodes import compute_context_scores
from ...arrays.adapters import to_numpy
from ...arrays.ragged import Ragged
from ...arrays.summary import is_real
from ...arrays.tensor import Tensor
from ...core.catalog import Field, Key
from ...core.view import View
from ...errors import UnknownNameError, UsageError
from ...text_formatting import format_count, make_unique_name, truncate_text
from .histograms import PlotData, plot_ecdf, plot_grid, plot_histogram
from .scatter import plot_scatter
from .sequences import plot_context_scores, plot_timeline

SCORE_PLOTS = ("hist", "ecdf", "contexts")


class Plots:
    """The plots of a log, available as `log.plot`. Each draws on `ax`, or on new axes.

    Each accepts an array with one entry per observation instead of a feature name. With `log=None`,
    an axis is logarithmic if the values are heavy-tailed.

    >>> log = tl.load(tl.sample("inline"))
    >>> axes = log.plot.hist(log["cost_estimate"] - log["threshold"])
    """

    def __init__(self, view: View) -> None:
        self._view = view

    def scores(
        self, kind: str = "hist", *, bins: int = 40, log: bool | None = None, ax: Axes | None = None
    ) -> Axes:
        """Plot the scores as a "hist" with `bins` bars, an "ecdf", or bars of "contexts".

        >>> tl.load(tl.sample()).plot.scores("contexts").get_xlabel()
        'final cost'
        """
        if Field.SCORE not in self._view.specs and compute_context_scores(self._view) is None:
            raise UsageError("This log has no score.", "Plot a feature with log.plot.hist(name).")
        if (kind := str(kind).lower()) not in SCORE_PLOTS:
            raise UnknownNameError.from_known_names("plot of scores", kind, SCORE_PLOTS)
        if kind == "contexts":
            return plot_context_scores(self._view, ax)
        data = PlotData.from_column(self._view, Field.SCORE)
        if kind == "ecdf":
            return plot_ecdf(data, log, ax)
        return plot_histogram(data, None, bins, log, ax)

    def hist(
        self,
        name: Any,
        by: str | None = None,
        *,
        bins: int = 40,
        log: bool | None = None,
        ax: Axes | None = None,
    ) -> Axes:
        """Plot a histogram of the feature or array `name`, with up to `bins` bars.

        `by` groups the values by "action", "context", a feature or a query.

        >>> tl.load(tl.sample()).plot.hist("liverange_size", by="action").get_ylabel()
        'count (logarithmic)'
        """
        data = (
            PlotData.from_column(*_resolve_column(self._view, name))
            if _validate_grouping(by)
            else self._resolve_plot_data(name)
        )
        return plot_histogram(data, by, bins, log, ax)

    def ecdf(self, name: Any, *, log: bool | None = None, ax: Axes | None = None) -> Axes:
        """Plot the empirical cumulative distribution of the feature or array `name`.

        >>> tl.load(tl.sample()).plot.ecdf("progress").get_xlabel()
        'progress'
        """
        return plot_ecdf(self._resolve_plot_data(name), log, ax)

    def grid(self, names: Sequence[str] | None = None, *, ax: Any = None) -> Any:
        """Plot a small histogram of each feature, or of those in `names`.

        `ax` and the result are arrays of axes.

        >>> len(tl.load(tl.sample()).plot.grid(["mask", "progress"]))
        2
        """
        view, keys = self._view, []
        sources = view.features if names is None else names
        is_sequence = np.iterable(sources) and not isinstance(sources, str | Tensor | Ragged)
        for name in sources if is_sequence else [sources]:
            view, key = _resolve_column(view, name)
            keys.append(key)
        return plot_grid(view, keys, ax)

    def timeline(self, name: Any, *, ax: Axes | None = None) -> Axes:
        """Plot the feature `name` by observation, with context boundaries and any NaN or inf.

        >>> tl.load(tl.sample()).plot.timeline("progress").get_ylabel()
        'progress'
        """
        return plot_timeline(*_resolve_column(self._view, name), ax)

    def scatter(self, x: Any, y: Any, by: str | None = None, *, ax: Axes | None = None) -> Axes:
        """Plot `y` against `x`, as a density if there are many points. `by` is as in `hist`.

        >>> axes = tl.load(tl.sample()).plot.scatter("progress", "liverange_size", by="action")
        >>> [label.get_text().strip() for label in axes.get_legend().texts]
        ['other candidates', 'chosen']
        """
        view, x_key = _resolve_column(self._view, x)
        view, y_key = _resolve_column(view, y)
        return plot_scatter(view, x_key, y_key, _validate_grouping(by), ax)

    def _resolve_plot_data(self, source: Any) -> PlotData:
        if isinstance(source, str) or np.shape(_to_real_array(source))[:1] == (len(self._view),):
            return PlotData.from_column(*_resolve_column(self._view, source))
        return PlotData(
            _format_array_title(source),
            [],
            self._view,
            "",
            np.ma.compressed(_to_real_array(source)),
        )


def _resolve_column(view: View, source: Any) -> tuple[View, Key]:
    """Return a view and the key of `source` in it. An array is added as a new column."""
    if isinstance(source, str):
        return view, view.get_key(source)
    if (array := _to_real_array(source)).shape[:1] != (len(view),):
        raise UsageError(
            f"The array must have an entry for each of {format_count(len(view), 'observation')}, "
            f"got shape {array.shape}."
        )
    name = make_unique_name(_format_array_title(source), view.keys_by_name, "'")
    return view.with_column(name, array), name


def _to_real_array(source: Any) -> Any:
    if isinstance(source, Ragged):
        return source.array
    values = source.array if isinstance(source, Tensor) else source
    if np.iterable(values) and is_real((array := to_numpy(values)[0]).dtype):
        return array.astype(np.uint8) if array.dtype == bool else array
    raise UsageError(
        f"Expected a feature name or an array of real numbers, got {truncate_text(repr(source))}."
    )


def _format_array_title(source: Any) -> str:
    return f"values of {name}" if (name := getattr(source, "name", None)) else "values"


def _validate_grouping(by: object) -> str | None:
    if by is None or isinstance(by, str):
        return by
    raise UsageError(
        f'by must be "action", "context", a feature name or a query, got {type(by).__name__}.',
        "To group by an array, first add it with log.with_column.",
    )
