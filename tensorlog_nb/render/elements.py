"""The display elements shared by HTML and text output. All strings are plain, unescaped text."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from ..arrays.spec import Array
from ..text_formatting import format_count


class Span(NamedTuple):
    text: str
    style: str = ""
    """Names of rules in `styles.css`, separated by spaces."""
    tooltip: str = ""


class InlineHistogram(NamedTuple):
    """A small histogram, with one bin optionally marked."""

    counts: Sequence[int]
    tooltip: str = ""
    marked_bin: int | None = None
    size: Literal["small", "medium", "large"] = "medium"
    overlay_counts: Sequence[int] = ()
    """The counts of a second histogram, drawn over the first."""


class Meter(NamedTuple):
    """A bar whose length and color show a `fraction` from -1 to 1."""

    fraction: float


class ColorRamp(NamedTuple):
    """A gradient from shade `first` to shade `last`."""

    first_row: int
    last_number: int
    is_short: bool = False


type Inline = str | Span | InlineHistogram | Meter | ColorRamp
type Line = Sequence[Inline]


class Paragraph(NamedTuple):
    """A sequence of phrases. Lines wrap between phrases where possible."""

    phrases: Sequence[Line]
    style: str = ""


class Metrics(NamedTuple):
    """Headline values, each with a caption."""

    entries: Sequence[tuple[Line, str]]


type NoticeLevel = Literal["error", "warning", "info"]


class Notice(NamedTuple):
    level: NoticeLevel
    title: str
    text: str


class Table(NamedTuple):
    titles: Sequence[str]
    rows: Sequence[Sequence[Line]]
    right_aligned: Sequence[int] = ()
    can_truncate_last: bool = False


class KeyValueList(NamedTuple):
    """Key-value pairs, in as many columns as fit the width."""

    pairs: Sequence[tuple[Span, Line]]


class GridCell(NamedTuple):
    text: str
    tooltip: str
    shade: int
    mark: Literal["", "marked", "changed"] = ""
    secondary_text: str = ""
    """A muted second value, such as the stored integer of a dequantized value."""


class Grid(NamedTuple):
    """A table of numbers on shaded cells."""

    corner: str
    columns: Sequence[Span]
    rows: Sequence[tuple[Line, Sequence[GridCell]]]
    is_dense: bool = False
    selected_column: int | None = None
    """The index of a column to highlight."""


class Curve(NamedTuple):
    """The minimum, maximum and mean of each cell, normalized to [0, 1], or NaN if it has none."""

    lows: Array
    highs: Array
    means: Array
    bottom: str
    top: str
    zero: float | None


# Control characters cannot collide with a label, since labels are escaped.
ROW_FIELD, ROW_LABEL_FIELD, COLUMN_FIELD, COLUMN_LABEL_FIELD = "\x01", "\x02", "\x03", "\x04"


class HoverData(NamedTuple):
    """The data from which a web page describes the cell under the pointer, without a kernel."""

    templates: Sequence[Sequence[str]]
    """For each tile, the position of a cell with `..._FIELD` placeholders, or "" for no tile."""
    row_fields: Mapping[str, Sequence[str]]
    """For each row placeholder, its text in each row of a tile."""
    column_fields: Mapping[str, Sequence[str]]
    values: Array | None
    """The value of each cell, possibly masked, with an optional last axis of channels."""
    is_pooled: bool = False
    """Whether each value is one of several in its cell."""


class HeatMap(NamedTuple):
    """A heat map, line plot or image, as a matrix of cells between two rulers."""

    shades: Array
    rows: Sequence[int | str | None]
    """The index at which each row of cells or tiles starts. None marks an omitted range."""
    columns: Sequence[int | str | None]
    probe: Callable[[int, int], str]
    """Returns the index and the exact value of the cell at (row, column)."""
    get_hover_data: Callable[[], HoverData] | None = None
    panel_count: int = 1
    """The number of heat maps that are shown side by side with this one, itself included."""
    region: Callable[[range, range], tuple[int | slice, ...]] | None = None
    """Returns the tensor subscript that ranges of cell rows and columns cover."""
    name: str = ""
    """The name of the tensor."""
    row_labels: Sequence[str] = ()
    """A label for each row. Unlike ticks, labels enlarge the cells so that they fit."""
    column_labels: Sequence[str] = ()
    marked_column: int | None = None
    tile: tuple[int, int] = (1, 1)
    """In a sheet of tiles, the number of cells per entry of `rows` and of `columns`."""
    rings: Array | None = None
    """A mask of the cells to circle."""
    priority_mask: Array | None = None
    """A mask of the cells that text output must keep when it downsamples."""
    rgba_pixels: Array | None = None
    """The RGBA bytes of an image, which HTML shows instead of the finite shades."""
    curve: Curve | None = None
    """A line plot above a single row of cells."""
    shared_ruler_length: int = 0
    """If set, the row ruler's width in characters. Maps with equal values align their columns."""


def find_ruler_segments(entries: Sequence[int | str | None]) -> list[range]:
    """Return the runs of `HeatMap.rows` or `HeatMap.columns` between omitted ranges."""
    if isinstance(entries, range):
        return [range(len(entries))]
    breaks = [-1, *(index for index, entry in enumerate(entries) if entry is None), len(entries)]
    return [range(start + 1, stop) for start, stop in pairwise(breaks) if stop > start + 1]


class Facets(NamedTuple):
    panels: Sequence[tuple[str, Element]]


class Collapsible(NamedTuple):
    """A heading that expands to show `children`. In text, a closed one is only its heading."""

    heading: Line
    children: Sequence[Element]
    is_open: bool = False


class Hints(NamedTuple):
    """Commands that the user can run next."""

    title: str
    commands: Sequence[str]


class Listing(NamedTuple):
    """Preformatted lines."""

    lines: Sequence[Line]


class CodeLine(NamedTuple):
    number: int
    gutter: Sequence[Line]
    code: Line
    annotation: Line = ()
    heat: float = 0
    """The intensity of the line's background, from 0 to 1."""
    is_current: bool = False


class CodeBlock(NamedTuple):
    """Source lines with annotation columns. A gap in the line numbers is drawn as one row."""

    titles: Sequence[str]
    lines: Sequence[CodeLine]
    file_line_count: int = 0
    """The length of the file, or 0 to draw no gap before the first or after the last line."""

    def iter_lines_and_gaps(self) -> Iterator[CodeLine | str]:
        last_number = 0 if self.file_line_count else None
        for line in self.lines:
            if last_number is not None and line.number > last_number + 1:
                yield f"⋯ {format_count(line.number - last_number - 1, 'line')}"
            yield line
            last_number = line.number
        if last_number is not None and self.file_line_count > last_number:
            yield f"⋯ {format_count(self.file_line_count - last_number, 'line')}"


type Element = (
    Listing
    | Paragraph
    | Metrics
    | Notice
    | Table
    | KeyValueList
    | Grid
    | HeatMap
    | Facets
    | Collapsible
    | Hints
    | CodeBlock
)


def render_note(text: str) -> Paragraph:
    return Paragraph([[text]], "note")


def render_section_title(title: str) -> Element:
    return Paragraph([[Span(title, "strong")]], "section")


def drop_empty_columns(rows: Sequence[Mapping[str, Line]]) -> tuple[list[str], list[list[Line]]]:
    """Return the titles and rows of a table, without the columns that are empty in every row."""
    titles = [
        title for first_row in rows[:1] for title in first_row if any(row[title] for row in rows)
    ]
    return titles, [[row[title] for title in titles] for row in rows]
