"""A tensor's exact values in NumPy's bracket notation, wrapped to a width."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...arrays.spec import Array
from ...arrays.summary import is_real
from ...arrays.tensor import Tensor
from ...errors import UsageError
from ...query.ranges import Highlight
from ...text_formatting import escape_unprintable, truncate_text
from ..elements import Element, Inline, Listing, Span, render_note
from ..number_formatting import format_exact_number

ELISION_THRESHOLD = 2000
MAX_LISTED_VALUES = 5_000_000

_STYLES = {"NaN": "strong red", "inf": "strong green", "-inf": "strong green", "--": "muted"}


def render_listing(
    tensor: Tensor, options: Mapping[str, Any], highlight: Highlight | None, *, list_all: bool
) -> list[Element]:
    """List the values of `tensor` using NumPy's print `options`, ignoring the global ones."""
    array, edge_count = tensor.array, options.get("edgeitems", 3)
    is_elided = not list_all and array.size > options.get("threshold", ELISION_THRESHOLD)

    def select_visible_values(values: Array) -> Array:
        for axis, length in enumerate(values.shape):
            if is_elided and length > 2 * edge_count:
                values = values[
                    (slice(None),) * axis + (np.r_[:edge_count, length - edge_count : length],)
                ]
        check_listable(values.size)
        return values.ravel()

    values = select_visible_values(array)
    texts = _format_values(values, options.get("precision"))
    styles = [_STYLES.get(text, "") for text in texts]
    if highlight:
        styles = [
            "picked" if is_selected else style
            for is_selected, style in zip(highlight(values), styles, strict=True)
        ]
    if tensor.stored is not None:
        pairs = zip(_format_values(select_visible_values(tensor.stored), None), texts, strict=True)
        texts = [f"{stored_text}→{real}" for stored_text, real in pairs]
    if highlight:
        # Reserve a column for the asterisk that marks a highlight in uncolored text.
        texts = [f" {text}" for text in texts]
    placeholder = "@" * max(map(len, texts))
    template = np.array2string(
        np.broadcast_to(0, array.shape),
        options["linewidth"],
        separator=", ",
        formatter={"all": lambda _: placeholder},
        threshold=0 if is_elided else sys.maxsize,
        edgeitems=edge_count,
        legacy=False,
    )
    elements: list[Element] = [_fill_template(template, placeholder, texts, styles)]
    if len(values) < array.size:
        elements.append(
            render_note(f"{len(values):,} of {array.size:,} values are listed; print -a lists all.")
        )
    return elements


def check_listable(count: int) -> None:
    if count > MAX_LISTED_VALUES:
        raise UsageError(
            f"Cannot list {count:,} values: the limit is {MAX_LISTED_VALUES:,}.",
            "Slice them, or save them with -w FILE.",
        )


def _format_values(values: Array, precision: int | None) -> list[str]:
    def format_value(value: Any) -> str:
        if not is_real(values.dtype):
            return escape_unprintable(truncate_text(repr(np.asarray(value).item())))
        is_rounded = precision is not None and values.dtype.kind == "f"
        return format_exact_number(round(float(value), precision) if is_rounded else value)

    mask = np.ma.getmaskarray(values).tolist() if not values.dtype.names else [False] * len(values)
    pairs = zip(np.asarray(values), mask, strict=True)
    return ["--" if is_masked else format_value(value) for value, is_masked in pairs]


def _fill_template(template: str, placeholder: str, texts: list[str], styles: list[str]) -> Listing:
    entries = zip(texts, styles, strict=True)
    lines = []
    for line in template.split("\n"):
        pending_text, *gaps = line.split(placeholder)
        inlines: list[Inline] = []
        for gap, (text, style) in zip(gaps, entries, strict=False):
            pending_text += " " * (len(placeholder) - len(text))
            if style:
                inlines += [pending_text, Span(text, style)]
            pending_text = gap if style else pending_text + text + gap
        lines.append([*inlines, pending_text])
    return Listing(lines)
