"""Serialization of elements as text of a given width, with optional ANSI colors."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, zip_longest

import numpy as np

from ...text_formatting import escape_unprintable
from ..colormap import is_non_finite_shade
from ..elements import (
    CodeBlock,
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
from .heat_maps import format_color_ramp, rasterize_heat_map

# Characters convey little of an image, so later ones are shown only for their NaN or inf.
MAX_IMAGES = 8

_ANSI_CODES = {"title": 1, "strong": 1, "marked": "1;4", "muted": 2, "nan": 31, "inf": 32}
_ANSI_CODES |= {"negative-inf": 33, "mixed": 35, "error": 31, "red": 31, "warning": 33, "info": 34}
_ANSI_CODES |= {"green": 32, "picked": "1;7", "chosen": "1;7", "faint": 2, "changed": 4}
_ANSI_CODES |= {"keyword": 35, "literal": 32, "comment": 2, "callable": 34, "directive": 33}
_ANSI_ESCAPE = re.compile(r"\x1b\[[\d;]*m")
_NOTICE_PREFIXES = {"error": "Error: ", "warning": "Warning: ", "info": ""}
_BAR_GLYPHS = " ▁▂▃▄▅▆▇█"


def to_text(elements: Iterable[Element], width: int, *, use_color: bool = False) -> str:
    writer = _TextWriter(width, use_color)
    return "\n".join(
        line.rstrip() for element in elements for line in writer.format_element(element)
    ).strip("\n")


def apply_ansi_style(text: str, style: str) -> str:
    if not style:
        return text
    codes = [str(_ANSI_CODES[name]) for name in style.split() if name in _ANSI_CODES]
    return f"\x1b[{';'.join(codes)}m{text}\x1b[0m" if codes and text else text


@dataclass(frozen=True)
class _TextWriter:
    width: int
    use_color: bool

    def format_element(self, element: Element) -> Iterable[str]:
        match element:
            case Paragraph(phrases, style):
                gap = [""] if "section" in style else []
                return [*gap, *self._wrap_phrases(map(self._format_line, phrases), " · ")]
            case Metrics(metrics):
                phrases = [[*value, " ", caption] for value, caption in metrics]
                return self._wrap_phrases(map(self._format_line, phrases), " · ")
            case Notice(level, title, text):
                lines = self._wrap_phrases(
                    [escape_unprintable(f"{_NOTICE_PREFIXES[level]}{title} {text}")], ""
                )
                start = escape_unprintable(_NOTICE_PREFIXES[level] + title)[: len(lines[0])]
                return [
                    self._format_inline(Span(start, level)) + lines[0][len(start) :],
                    *lines[1:],
                ]
            case Table():
                return self._format_table(element)
            case KeyValueList():
                return self._format_key_values(element)
            case Grid():
                return self._format_grid(element)
            case HeatMap():
                return self._format_heat_map(element)
            case Facets():
                return self._format_facets(element)
            case Collapsible():
                return self._format_collapsible(element)
            case CodeBlock():
                return self._format_code_block(element)
            case Listing(lines):
                return map(self._format_line, lines)
            case Hints(title, commands):
                return ["", *self._wrap_phrases(map(escape_unprintable, [title, *commands]), "   ")]

    def _format_line(self, line: Line) -> str:
        return "".join(map(self._format_inline, line))

    def _format_inline(self, inline: Inline) -> str:
        match inline:
            case Span(text, "picked", _) if not self.use_color:
                return "*" + escape_unprintable(text[1:])
            case Span(text, style, _):
                return apply_ansi_style(escape_unprintable(text), style if self.use_color else "")
            case InlineHistogram(counts, _, _, size, overlay_counts):
                step = 1 if size == "large" or len(counts) <= 12 else 2
                return "|".join(
                    _format_sparkline(bars, step) for bars in (counts, overlay_counts) if bars
                )
            case Meter(fraction):
                return ("█" * round(abs(fraction) * 8)).ljust(8, "·")
            case ColorRamp(first, last, _):
                return format_color_ramp(first, last)
        return escape_unprintable(inline)

    def _wrap_phrases(self, phrases: Iterable[str], separator: str) -> list[str]:
        lines: list[str] = []
        for phrase in phrases:
            if lines and _measure_width(lines[-1] + separator + phrase) <= self.width:
                lines[-1] += separator + phrase
            elif _measure_width(phrase) <= self.width:
                lines.append(phrase)
            else:
                lines += textwrap.wrap(
                    phrase, self.width, break_long_words=False, break_on_hyphens=False
                )
        return lines

    def _format_table(self, table: Table) -> list[str]:
        rows = [[self._format_inline(Span(title, "muted")) for title in table.titles]]
        rows += [list(map(self._format_line, row)) for row in table.rows]
        columns = [
            _pad_column(column, align_right=index in table.right_aligned)
            for index, column in enumerate(zip(*rows, strict=True))
        ]
        available_width = self.width - sum(_measure_width(column[0]) + 2 for column in columns[:-1])
        if table.can_truncate_last and _measure_width(columns[-1][0]) > available_width:
            last_column = columns.pop()
            if available_width >= 16:
                columns.append([_truncate_to_width(text, available_width) for text in last_column])
        return ["", *self._join_columns(columns[0], columns[1:], "  ")]

    def _format_facets(self, facets: Facets) -> Iterator[str]:
        """Yield lines with as many panels side by side as fit the width."""
        panels = [
            (label, panel)
            for index, (label, panel) in enumerate(facets.panels)
            if index < MAX_IMAGES or not _is_finite_image(panel)
        ]
        blocks = [
            [escape_unprintable(label), *self.format_element(panel)] for label, panel in panels
        ]
        block_width = max(
            (_measure_width(line.rstrip()) for block in blocks for line in block), default=0
        )
        blocks_per_row = max(1, (self.width + 3) // (block_width + 3))
        for start in range(0, len(blocks), blocks_per_row):
            for row in zip_longest(*blocks[start : start + blocks_per_row], fillvalue=""):
                lines = [line.rstrip() for line in row]
                yield "".join(
                    line + " " * (block_width + 3 - _measure_width(line)) for line in lines
                )
        if omitted_count := len(facets.panels) - len(panels):
            note = f"Text output omits {omitted_count:,} of the images, none with NaN or inf."
            yield from self._wrap_phrases([note], "")

    def _format_collapsible(self, collapsible: Collapsible) -> Iterator[str]:
        yield from self._wrap_phrases(
            [self._format_line(["▾ " if collapsible.is_open else "▸ ", *collapsible.heading])], ""
        )
        if collapsible.is_open:
            child_writer = _TextWriter(self.width - 2, self.use_color)
            yield from (
                f"  {line}"
                for element in collapsible.children
                for line in child_writer.format_element(element)
            )

    def _format_code_block(self, code: CodeBlock) -> Iterator[str]:
        rows = [[*(self._format_inline(Span(title, "muted")) for title in code.titles), ""]]
        rows += [
            [*map(self._format_line, line.gutter), f"{'>' if line.is_current else ''}{line.number}"]
            for line in code.lines
        ]
        columns = [_pad_column(texts, align_right=True) for texts in zip(*rows, strict=True)]
        margins = map("  ".join, zip(*columns, strict=True))
        yield from ("", head := next(margins))
        available_width = max(20, self.width - _measure_width(head) - 3)
        for line in code.iter_lines_and_gaps():
            if isinstance(line, str):
                yield " " * _measure_width(head) + self._format_inline(Span(f" {line}", "muted"))
                continue
            text = self._format_line([*line.code, *line.annotation])
            fitted_text = (
                text
                if _measure_width(text) <= available_width
                else _truncate_to_width(text, available_width)
            )
            yield f"{next(margins)} │ {fitted_text}"

    def _format_key_values(self, element: KeyValueList) -> list[str]:
        keys = _pad_column(
            [self._format_inline(key) for key, _ in element.pairs], align_right=False
        )
        values = _pad_column(
            [self._format_line(value) for _, value in element.pairs], align_right=True
        )
        entries = [f"{key}  {value}" for key, value in zip(keys, values, strict=True)]
        height = -(-len(entries) // max(1, (self.width + 4) // (_measure_width(entries[0]) + 4)))
        columns = [entries[start : start + height] for start in range(0, len(entries), height)]
        return ["    ".join(row) for row in zip_longest(*columns, fillvalue="")]

    def _format_grid(self, grid: Grid) -> Iterator[str]:
        labels = [self._format_inline(Span(grid.corner, "muted"))]
        labels += [self._format_line(label) for label, _ in grid.rows]
        head = [
            self._format_inline(title._replace(style=title.style or "muted"))
            for title in grid.columns
        ]
        rows = [list(map(self._format_cell, cells)) for _, cells in grid.rows]
        columns = [
            _pad_column(texts, align_right=True) for texts in zip_longest(head, *rows, fillvalue="")
        ]
        return self._join_columns(
            _pad_column(labels, align_right=False), columns, " " if grid.is_dense else "  "
        )

    def _format_cell(self, cell: GridCell) -> str:
        secondary = Span(cell.secondary_text and f"{cell.secondary_text}→", "muted")
        return self._format_line([secondary, Span(cell.text, cell.mark)])

    def _join_columns(self, labels: list[str], columns: list[list[str]], gap: str) -> Iterator[str]:
        """Yield rows of `columns`. Those that do not fit continue below, after `labels` again."""
        lines = labels
        for column in columns:
            if lines is not labels and _measure_width(lines[0] + gap + column[0]) > self.width:
                yield from (*lines, "")
                lines = labels
            lines = [line + gap + entry for line, entry in zip(lines, column, strict=True)]
        yield from lines

    def _format_heat_map(self, heat_map: HeatMap) -> list[str]:
        labels, ruler_lines, rows, notes = rasterize_heat_map(heat_map, self.width)
        margin = _pad_column(
            [escape_unprintable(label) for label in ["", *labels]], align_right=True
        )
        muted_style = "muted" if self.use_color else ""
        lines = [apply_ansi_style(f"{margin[0]} {ruler}", muted_style) for ruler in ruler_lines]
        lines += [
            f"{apply_ansi_style(label, muted_style)} {row}"
            for label, row in zip(margin[1:], rows, strict=True)
        ]
        return lines + [
            line for text in notes for line in self._wrap_phrases([escape_unprintable(text)], "")
        ]


def _is_finite_image(element: Element) -> bool:
    if not isinstance(element, HeatMap) or element.rgba_pixels is None:
        return False
    return not is_non_finite_shade(element.shades).any()


def _format_sparkline(counts: Sequence[int], step: int) -> str:
    sums = np.add.reduceat(counts, range(0, len(counts), step))
    return "".join(_BAR_GLYPHS[level] for level in -(-8 * sums // max(int(sums.max()), 1)))


def _measure_width(text: str) -> int:
    """Return the terminal columns that `text` occupies. A CJK character occupies two."""
    plain_text = _ANSI_ESCAPE.sub("", text) if "\x1b" in text else text
    return len(plain_text) if plain_text.isascii() else sum(map(_measure_character, plain_text))


def _truncate_to_width(text: str, available_width: int) -> str:
    """Return `text` without ANSI codes, truncated to `available_width` columns."""
    plain_text = _ANSI_ESCAPE.sub("", text).rstrip()
    if _measure_width(plain_text) <= available_width:
        return plain_text
    end_columns = accumulate(map(_measure_character, plain_text))
    return plain_text[: sum(end < available_width for end in end_columns)] + "…"


@cache
def _measure_character(character: str) -> int:
    from wcwidth import wcwidth

    return max(int(wcwidth(character)), 0)


def _pad_column(texts: Sequence[str], *, align_right: bool) -> list[str]:
    lengths = list(map(_measure_width, texts))
    width = max(lengths)
    gaps = (" " * (width - length) for length in lengths)
    return [
        gap + text if align_right else text + gap for gap, text in zip(gaps, texts, strict=True)
    ]
