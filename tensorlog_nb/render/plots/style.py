"""Colors, captions and other styling shared by all plots."""

from collections.abc import Iterable
from typing import Any, Literal

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import same_color
from matplotlib.figure import Figure

from ...analysis.episodes import compute_context_scores
from ...arrays.extent import Extent
from ...core.advisors import get_roles
from ...core.catalog import Field, Key
from ...core.metadata import Scoring
from ...core.view import View
from ...runtime.progress import is_in_kernel
from ...stats.sketches import find_missing_scores
from ...text_formatting import escape_unprintable, format_count, truncate_text
from ..components import format_value_coverage

SERIES_COLORS = ["#4a90e8", "#e8960c", "#12a060", "#9b59d0", "#18b0c0", "#a0704a", "#999999"]
NAN_COLOR, INF_COLOR, GRAY = "#e8305e", "#0a9155", "#808080"
_DARK_GRAY = "#7b7b7b"
PANEL_INCHES = 2.2, 1.35
NOTE_INCHES = 0.2
# The margins of each panel in inches: at its sides, for its ticks and for its title.
_SIDE_INCHES, _TICK_INCHES, _TITLE_INCHES = 0.17, 0.38, 0.22


def get_or_create_axes(ax: Axes | None, height: float = 3.2) -> Axes:
    return ax or _apply_style(_create_figure((7.2, height), "constrained").add_subplot())


def create_panels(count: int, columns: int, headroom: float) -> list[Axes]:
    """Create `count` small axes at fixed positions, which is faster than automatic layout."""
    rows, (width, height) = -(-count // columns), PANEL_INCHES
    inches = columns * width, headroom + rows * height + NOTE_INCHES
    figure, panels = _create_figure(inches, "none"), []
    for index in range(count):
        row, column = divmod(index, columns)
        left = column * width + _SIDE_INCHES
        bottom = (rows - 1 - row) * height + NOTE_INCHES + _TICK_INCHES
        size = width - 2 * _SIDE_INCHES, height - _TICK_INCHES - _TITLE_INCHES
        box = left / inches[0], bottom / inches[1], size[0] / inches[0], size[1] / inches[1]
        panels.append(ax := _apply_style(figure.add_axes(box)))
        # Without fixed coordinates, each label measures the ticks on every draw.
        ax.xaxis.set_label_coords(0.5, -0.28)
        ax.yaxis.set_label_coords(0, 0.5)
    return panels


def _create_figure(inches: tuple[float, float], layout: Literal["constrained", "none"]) -> Figure:
    from matplotlib import pyplot

    return pyplot.figure(figsize=inches, layout=layout)


def _apply_style(ax: Axes) -> Axes:
    """Style `ax`, but keep the colors of a Matplotlib style that the user selected."""
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[:].set_color(GRAY)
    ax.tick_params(which="both", color=GRAY, labelsize=9)
    if is_in_kernel() and same_color(matplotlib.rcParams["text.color"], "black"):
        _apply_theme_neutral_colors(ax)
    return ax


def _apply_theme_neutral_colors(ax: Axes) -> None:
    """Use a transparent background and gray text, since a kernel cannot know the theme.

    Jupyter adds a background unless some ticks are lighter than mid-gray and some are darker.
    """
    ax.figure.set_facecolor("none")
    ax.set_facecolor("none")
    ax.set_title("", loc="left", color=_DARK_GRAY)
    ax.title.set_color(_DARK_GRAY)
    for axis, color in (ax.xaxis, GRAY), (ax.yaxis, _DARK_GRAY):
        axis.set_tick_params("both", labelcolor=color)
        axis.label.set_color(_DARK_GRAY)


def get_text_color(ax: Axes) -> Any:
    """Return the color for text that is added to `ax`."""
    return ax.xaxis.label.get_color()


def escape_plot_text(text: str, limit: int = 60) -> str:
    """Truncate `text`, and escape it so that Matplotlib does not parse it as mathtext."""
    return escape_unprintable(truncate_text(text, limit)).replace("$", r"\$")


def set_caption(ax: Axes, title: str, notes: Iterable[str]) -> None:
    """Set `title`, with `notes` below it on what the plot covers and excludes."""
    lines = [""]
    for note in filter(None, notes):
        if lines[-1] and len(lines[-1] + note) > 11.5 * ax.bbox.width / ax.figure.dpi + 22:
            lines.append("")
        lines[-1] += f" · {note}" if lines[-1] else note
    ax.set_title(title, loc="left", fontsize=11, fontweight="bold", pad=6 + 11 * len(lines))
    options: dict[str, Any] = {"xycoords": "axes fraction", "textcoords": "offset points"}
    ax.annotate("\n".join(lines), (0, 1), (0, 5), fontsize=8.5, color=GRAY, **options)


def draw_placeholder(ax: Axes, text: str) -> None:
    """Show `text` instead of a plot, since empty axes would show a meaningless scale."""
    ax.text(
        0.5, 0.45, text, color=GRAY, fontsize=9, ha="center", va="center", transform=ax.transAxes
    )
    ax.spines["left"].set_visible(False)
    for axis in ax.xaxis, ax.yaxis:
        hide_ticks(axis)
        axis.set_label_text("")


def hide_ticks(axis: Any) -> None:
    """Hide the ticks of `axis`, except one with no text, whose color Jupyter inspects."""
    axis.set_ticks([sum(axis.get_view_interval()) / 2], [""])
    axis.set_ticks([], minor=True)
    axis.set_tick_params(length=0)


def add_legend(ax: Axes, handles: list[Any], labels: Iterable[str]) -> None:
    position: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    ax.legend(
        handles,
        format_legend_labels(labels),
        frameon=False,
        fontsize=8,
        labelcolor=get_text_color(ax),
        **position,
    )


def format_legend_labels(labels: Iterable[str]) -> list[str]:
    """Prefix each label with a space, since Matplotlib drops one that starts with `_`."""
    return [f" {escape_plot_text(label, 40)}" for label in labels]


def add_colorbar(ax: Axes, image: Any, label: str) -> Any:
    bar = ax.figure.colorbar(image, ax=ax, aspect=30, pad=0.01)
    bar.set_label(label, color=get_text_color(ax))
    bar.ax.tick_params(which="both", color=GRAY, labelcolor=get_text_color(ax), labelsize=8)
    bar.ax.yaxis.offsetText.set_color(get_text_color(ax))
    bar.ax.spines[:].set_visible(False)
    return bar


def format_column_title(view: View, key: Key) -> str:
    """Return the name of column `key`. A score is named by its measure, not as "reward"."""
    scoring = get_roles(view).scoring
    if key is Field.SCORE and (scoring.measure != Scoring.measure or key not in view.specs):
        return scoring.measure
    return view.names_by_key[key]


def format_coverage_notes(view: View, key: Key) -> list[str]:
    """Describe which values of column `key` are included, and how many scores are missing."""
    notes = [format_value_coverage(view, key)]
    if key is Field.SCORE and get_roles(view).scoring.final:
        notes.append(format_unscored_contexts(view))
    elif key is Field.SCORE and (count := len(find_missing_scores(view))):
        notes.append(f"{format_count(count, 'observation')} without a score")
    return notes


def format_unscored_contexts(view: View) -> str:
    """Describe how many non-empty contexts have no score."""
    scores, is_non_empty = compute_context_scores(view), view.contexts.lengths > 0
    count = int((is_non_empty if scores is None else is_non_empty & scores.mask).sum())  # type: ignore[attr-defined]
    return f"{format_count(count, 'context')} without a score" if count else ""


def format_undrawn_note(extent: Extent) -> str:
    return f"not drawn: {format_non_finite_counts(extent)}" if extent.non_finite else ""


def format_non_finite_counts(extent: Extent) -> str:
    kinds = (extent.nan, "NaN"), (extent.inf, "inf")
    return ", ".join(f"{count:,} {kind}" for count, kind in kinds if count)
