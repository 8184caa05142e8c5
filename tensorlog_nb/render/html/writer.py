"""Serialization of elements as HTML with inline styles, no ids and no `<script>` tags."""

from collections.abc import Iterable, Sequence
from functools import cache, lru_cache

from ..colormap import is_non_finite_shade, to_css_color
from ..elements import (
    CodeBlock,
    CodeLine,
    Collapsible,
    ColorRamp,
    Element,
    Facets,
    Grid,
    GridCell,
    HeatMap,
    Hints,
    Inline,
    InlineHistogram,
    KeyValueList,
    Line,
    Listing,
    Meter,
    Metrics,
    Notice,
    Paragraph,
    Span,
    Table,
)
from .data_uris import compute_bar_pitch, encode_histogram
from .heat_maps import build_heat_map
from .hover import load_hover_handler
from .markup import Markup, build_tag, join_markup

_HISTOGRAM_PIXELS = {"small": (48, 12), "medium": (96, 14), "large": (120, 22)}


def to_html(elements: Iterable[Element | Markup], *, has_hover: bool = False) -> str:
    """Serialize `elements`. With `has_hover`, heat maps describe the cell under the pointer."""
    children = [_build_element(element, has_hover) for element in elements]
    needs_handler = has_hover and any(' data-hover="' in child for child in children)
    handler = load_hover_handler() if needs_handler else ""
    classes = "tensorlog mathjax_ignore tex2jax_ignore"
    return str(build_tag("div", "root", *children, class_=classes, onpointermove=handler))


def _build_element(element: Element | Markup, has_hover: bool) -> Markup:
    match element:
        case Markup():
            return element
        case Paragraph(phrases, style):
            spans = (build_tag("span", "phrase", _build_line(phrase), " ") for phrase in phrases)
            return build_tag("div", f"paragraph {style}", *spans)
        case Metrics(metrics):
            return build_tag("div", "facts", *(_build_metric(*metric) for metric in metrics))
        case Notice(level, title, text):
            return build_tag("div", f"notice {level}", build_tag("b", "", title), " ", text)
        case Table():
            return _build_table(element)
        case KeyValueList(pairs):
            # Names can differ at any position, so widen the columns instead of truncating.
            max_key_length = max((len(key.text) for key, _ in pairs), default=0)
            css = f"width:{max_key_length * 7 + 110}px" if max_key_length > 40 else ""
            return build_tag("div", "pairs", *(_build_key_value(*pair, css) for pair in pairs))
        case Grid():
            return _build_grid(element)
        case HeatMap():
            return build_heat_map(element, has_hover=has_hover)
        case Facets(panels):
            return build_tag(
                "div", "facets", *(_build_facet(*panel, has_hover) for panel in panels)
            )
        case Collapsible(heading, elements, is_open):
            summary = build_tag("summary", "summary", _build_line(heading))
            body = build_tag(
                "div", "folded", *(_build_element(child, has_hover) for child in elements)
            )
            return build_tag("details", "", summary, body, open="open" if is_open else "")
        case CodeBlock():
            return _build_code_block(element)
        case Listing(lines):
            return build_tag("pre", "listing", Markup("\n".join(map(_build_line, lines))))
        case Hints(title, commands):
            codes = (join_markup(" ", build_tag("code", "hint", command)) for command in commands)
            return build_tag("div", "hints", build_tag("span", "muted", title), *codes)


def _build_line(line: Line) -> Markup:
    return join_markup(*map(_build_inline, line))


def _build_inline(inline: Inline) -> str:
    # Fast path: most inlines are spans, and `match` is slow to destructure them.
    if isinstance(inline, Span):
        text, style, tooltip = inline
        return build_tag("span", style, text, title=tooltip) if style or tooltip else text
    match inline:
        case InlineHistogram():
            return _build_histogram(inline)
        case Meter(fraction):
            color, end = "#4a90e8" if fraction > 0 else "#e8960c", f"{abs(fraction):.0%}"
            fill = f"{color} {end},rgba(128,128,128,0.15) {end}"
            return build_tag("span", "meter", css=f"background:linear-gradient(90deg,{fill})")
        case ColorRamp():
            return _build_color_ramp(inline)
    return inline


@cache
def _build_color_ramp(ramp: ColorRamp) -> Markup:
    first, last, is_short = ramp
    stops = ",".join(to_css_color(round(first + (last - first) * index / 8)) for index in range(9))
    style = "ramp short-ramp" if is_short else "ramp"
    return build_tag("span", style, css=f"background:linear-gradient(90deg,{stops})")


def _build_histogram(bars: InlineHistogram) -> Markup:
    """Build the image with a separate marker, so a browser can cache it between observations."""
    width, height = _HISTOGRAM_PIXELS[bars.size]
    uri = encode_histogram(tuple(bars.counts), tuple(bars.overlay_counts), width, height)
    size = f"width:{width}px;height:{height}px"
    image = build_tag(
        "img", "bars", css=size, src=uri, width=width, alt="histogram", title=bars.tooltip
    )
    if bars.marked_bin is None:
        return image
    offset = round(width + 5 - (bars.marked_bin + 0.5) * compute_bar_pitch(len(bars.counts), width))
    return join_markup(
        image, build_tag("span", "needle", css=f"margin:0 {offset - 2}px 0 -{offset}px")
    )


def _build_metric(value: Line, caption: str) -> Markup:
    return build_tag(
        "div",
        "fact",
        build_tag("div", "figure", _build_line(value)),
        build_tag("div", "caption", caption),
    )


def _build_key_value(key: Span, value: Line, css: str) -> Markup:
    name = build_tag("span", f"{key.style} key", key.text, title=key.tooltip or key.text)
    return build_tag(
        "div", "pair", name, " ", build_tag("span", "value", _build_line(value)), css=css
    )


def _build_facet(label: str, element: Element, has_hover: bool) -> Markup:
    is_image = isinstance(element, HeatMap) and element.rgba_pixels is not None
    return build_tag(
        "div",
        "facet image-facet" if is_image else "facet",
        build_tag("div", "name muted", label),
        _build_element(element, has_hover),
    )


def _build_table(table: Table) -> Markup:
    def build_cells(tag: str, style: str, lines: Sequence[Line]) -> list[Markup]:
        return [
            build_tag(
                tag,
                f"{style} right" if index in right_aligned else style,
                *map(_build_inline, line),
            )
            for index, line in enumerate(lines)
        ]

    right_aligned = table.right_aligned
    head = build_cells("th", "column", [[title] for title in table.titles])
    rows = (build_tag("tr", "ruled", *build_cells("td", "entry", row)) for row in table.rows)
    return _build_scrollable_table("table", head, rows)


def _build_code_block(code: CodeBlock) -> Markup:
    def build_row(line: CodeLine | str) -> Markup:
        if isinstance(line, str):
            return build_tag(
                "tr", "row", build_tag("td", "fold", line, colspan=len(code.titles) + 2)
            )
        gutter = [build_tag("td", "gutter", _build_line(entry)) for entry in line.gutter]
        text = build_tag("td", "source", _build_line([*line.code, *line.annotation]))
        fill = line.heat and f"background:rgba(48,138,236,{0.06 + 0.3 * line.heat:.2f})"
        return build_tag(
            "tr",
            "row current-line" if line.is_current else "row",
            *gutter,
            build_tag("td", "line-number", str(line.number)),
            text,
            css="" if line.is_current else fill or "",
            class_="tl-line" if line.heat else "",
        )

    head = [build_tag("th", "column gutter", title) for title in code.titles]
    return _build_scrollable_table("table code", head, map(build_row, code.iter_lines_and_gaps()))


def _build_grid(grid: Grid) -> Markup:
    header_style, cell_style = ("dense-index", "dense-cell") if grid.is_dense else ("index", "cell")
    if grid.is_dense and any(len(entry.text) > 4 for _, row in grid.rows for entry in row):
        cell_style += " roomy"
    head = [build_tag("th", "label muted", grid.corner)]
    head += [
        build_tag("th", f"{header_style} {style or 'gray'}", text, title=tooltip)
        for text, style, tooltip in grid.columns
    ]
    rows = (
        build_tag(
            "tr",
            "row",
            build_tag("th", "label", _build_line(label)),
            *(
                _build_cell(
                    entry,
                    f"{cell_style} in-chosen" if index == grid.selected_column else cell_style,
                )
                for index, entry in enumerate(row)
            ),
        )
        for label, row in grid.rows
    )
    return _build_scrollable_table("grid dense" if grid.is_dense else "grid", head, rows)


@lru_cache(maxsize=4096)
def _build_cell(cell: GridCell, style: str) -> Markup:
    style += f" alarm {cell.mark}" if is_non_finite_shade(cell.shade) else f" {cell.mark}"
    fill = f"background-color:{to_css_color(cell.shade, is_text_background=True)}"
    secondary = cell.secondary_text and build_tag("div", "aside", cell.secondary_text, " ")
    return build_tag("td", style, secondary, cell.text, css=fill, title=cell.tooltip)


def _build_scrollable_table(style: str, head: Iterable[Markup], rows: Iterable[Markup]) -> Markup:
    thead = build_tag("thead", "head", build_tag("tr", "row", *head))
    classes = " ".join(f"tl-{name}" for name in style.split())
    table = build_tag("table", style, thead, build_tag("tbody", "", *rows), class_=classes)
    return build_tag("div", "scroll", table)
