"""Nested tensors as a collapsible tree, with NaN and inf counts propagated to the root."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, takewhile
from typing import Any

import numpy as np

from ...arrays.adapters import get_storage_key
from ...arrays.extent import Extent
from ...arrays.non_dense import PlaceholderTensor, SparseTensor
from ...arrays.object_arrays import count_non_finite
from ...arrays.summary import Summary
from ...arrays.tensor import Tensor
from ...arrays.wrapping import Tree, wrap_array
from ...errors import UsageError
from ...runtime.threads import map_in_order
from ...text_formatting import format_count, truncate_text
from ..components import (
    format_omitted_count,
    render_distinct_names,
    render_extent,
    render_name,
    render_non_finite_badges,
    render_number,
    render_range,
    select_by_priority,
)
from ..dispatch import register_renderer
from ..elements import Collapsible, Element, Line, Paragraph, Span, Table, render_note
from ..number_formatting import (
    bytes_to_readable_str,
    compute_precision,
    format_number,
    format_range,
)
from ..pooling import SAMPLE_SIZE
from ..screen import screen
from ..text.writer import to_text
from .summary import compute_numeric_summary, render_tensor_histogram, render_tensor_type

MAX_ROWS = 500
MAX_FLAT_ROWS = 20
# Each level is indented, so deeper ones would leave no width for their rows.
MAX_COLLAPSIBLE_DEPTH = 8
MAX_EXPANDED_NON_FINITE = 3


@dataclass(frozen=True)
class _LeafSummary:
    """The summary of one leaf. It references no values, so a widened copy is freed immediately."""

    name: str
    type_label: Span
    statistics: Sequence[Line] = ()
    """The range, mean, standard deviation and histogram, or only the range."""
    is_tensor: bool = False
    size: int = 0
    nbytes: int = 0
    extent: Extent = field(default_factory=Extent)
    gradient: Extent | None = None
    is_sampled: bool = False

    @property
    def has_non_finite(self) -> bool:
        return bool(self.extent.non_finite or (self.gradient and self.gradient.non_finite))


@register_renderer(Tree, "Tree")
def render_tree(tree: Tree) -> list[Element]:
    leaves = _summarize_leaves(tree)
    visible_leaves, omitted_leaves = select_by_priority(
        leaves, MAX_ROWS, lambda leaf: leaf.has_non_finite
    )
    title: list[Line] = [[render_name(tree.name, 80, "title")]] if tree.name else []
    heading = [
        *title,
        *([text] for text in _format_totals(leaves)),
        _render_non_finite_counts(leaves),
    ]
    if first := next((leaf for leaf in leaves if leaf.has_non_finite), None):
        heading.append([Span("first in ", "muted"), render_name(first.name, 72)])
    elements: list[Element] = [Paragraph([line for line in heading if line])]
    elements += _render_subtree(leaves, "", {leaf.name for leaf in visible_leaves}, is_open=True)
    if omitted_leaves:
        elements.append(
            render_note(
                format_omitted_count(
                    len(omitted_leaves), sum(leaf.has_non_finite for leaf in omitted_leaves)
                )
            )
        )
    if any(leaf.is_sampled for leaf in visible_leaves):
        elements.append(
            render_note("Histograms are sampled; the other statistics cover every value.")
        )
    return elements


def format_unread_tree(tree: Tree, count: int) -> str:
    """Describe a huge tree of `count` values without reading them."""
    unread_note = f"{count:,} values, not read here; print() it for their ranges and any NaN"
    phrases = [
        [text] for text in (tree.name, format_count(len(tree), "tensor"), unread_note) if text
    ]
    return to_text([Paragraph(phrases)], screen.columns)


def _summarize_leaves(tree: Tree) -> list[_LeafSummary]:
    """Summarize each leaf. A tensor with two names, such as a tied weight, is counted once."""
    owners: dict[Hashable, str] = {}
    names = {
        name: owners.setdefault(get_storage_key(leaf) or name, name)
        for name, leaf in tree.leaves.items()
    }
    unique_names = list(owners.values())
    summaries = map_in_order(lambda name: _summarize_leaf(name, tree.leaves[name]), unique_names)
    summaries_by_name = dict(zip(unique_names, summaries, strict=True))
    return [
        summaries_by_name[name]
        if name == owner
        else replace(
            summaries_by_name[owner],
            name=name,
            size=0,
            nbytes=0,
            statistics=[[Span("same as ", "muted"), render_name(owner)]],
        )
        for name, owner in names.items()
    ]


def _summarize_leaf(name: str, value: Any) -> _LeafSummary:
    type_label = Span(type(value).__name__, "muted")
    if isinstance(value, str | bytes):
        return _LeafSummary(name, type_label, [[truncate_text(repr(value[:40]), 40)]])
    try:
        tensor = wrap_array(value, copy=False)
    except UsageError as error:
        return _LeafSummary(name, type_label, [[Span("not readable", "muted", str(error))]])
    if isinstance(tensor, PlaceholderTensor):
        return _LeafSummary(
            name, render_tensor_type(tensor), [[Span("no values", "muted")]], True, tensor.size
        )
    if tensor.dtype == object and not tensor.ndim:
        return _LeafSummary(name, type_label, extent=count_non_finite(tensor.array))
    values = tensor.values if isinstance(tensor, SparseTensor) else tensor.resident_array
    nbytes = (
        values.nbytes
        if isinstance(tensor, SparseTensor)
        else getattr(value, "nbytes", values.nbytes)
    )
    leaf = _LeafSummary(name, render_tensor_type(tensor), (), True, tensor.size, nbytes)
    if tensor.grad is not None and (gradient := compute_numeric_summary(tensor.grad)):
        leaf = replace(leaf, gradient=gradient.extent)
    if summary := compute_numeric_summary(tensor):
        return replace(leaf, extent=summary.extent, **_render_statistics(tensor, summary))
    if values.dtype.kind == "c":
        extent = Summary.from_values(np.abs(values.astype(complex))).extent
        return replace(
            leaf, extent=extent, statistics=[[Span("magnitude ", "muted"), *render_range(extent)]]
        )
    return replace(leaf, extent=count_non_finite(values))


def _render_statistics(tensor: Tensor, summary: Summary) -> dict[str, Any]:
    extent = summary.extent
    if tensor.size == 1 and extent.finite:
        return {"statistics": [[render_number(extent.min, 7)]]}
    if tensor.dtype == bool:
        return {"statistics": [[f"{summary.positive:,} true, {summary.zero:,} false"]]}
    if extent.min == extent.max:
        return {"statistics": [render_range(extent)]}
    # Tooltips with exact values would double the size of a model's HTML.
    mean = format_number(summary.mean, compute_precision(extent.min, extent.max, 3))
    bars, is_sampled = render_tensor_histogram(tensor, summary, SAMPLE_SIZE)
    statistics = [
        [format_range(extent.min, extent.max)],
        [mean],
        [format_number(summary.std, 3)],
        bars,
    ]
    return {"statistics": statistics, "is_sampled": is_sampled}


def _render_subtree(
    leaves: Sequence[_LeafSummary],
    prefix: str,
    visible_names: set[str],
    *,
    is_open: bool,
    depth: int = 0,
) -> list[Element]:
    """Render `leaves`, whose names start with `prefix`, as a table or as collapsible groups.

    Of sibling groups, the first is expanded as an example, and so are the first few with NaN or
    inf.
    """
    if len(leaves) <= MAX_FLAT_ROWS or depth == MAX_COLLAPSIBLE_DEPTH:
        return _render_table(leaves, prefix, visible_names)
    groups: dict[str, list[_LeafSummary]] = {}
    for leaf in leaves:
        groups.setdefault(leaf.name[len(prefix) :].partition(".")[0], []).append(leaf)
    non_finite_keys = [
        key for key, group in groups.items() if any(leaf.has_non_finite for leaf in group)
    ]
    is_first = is_open
    elements: list[Element] = []
    for is_collapsible, keys in groupby(
        groups, lambda key: _is_collapsible(key, groups[key], prefix)
    ):
        if not is_collapsible:
            elements += _render_table(
                [leaf for key in keys for leaf in groups[key]], prefix, visible_names
            )
            continue
        for key in keys:
            group = groups[key]
            if visible_names.isdisjoint(leaf.name for leaf in group):
                continue
            group_prefix = _find_common_prefix([leaf.name for leaf in group])
            is_expanded = (
                is_first
                or key in non_finite_keys[:MAX_EXPANDED_NON_FINITE]
                or (is_open and len(groups) <= 3)
            )
            is_first = False
            heading: Line = [
                render_name(group_prefix[len(prefix) : -1], 60, "name strong"),
                " ",
                _render_group_summary(group),
            ]
            children = _render_subtree(
                group, group_prefix, visible_names, is_open=is_expanded, depth=depth + 1
            )
            elements.append(
                Collapsible(
                    [*heading, " ", *_render_non_finite_counts(group)], children, is_expanded
                )
            )
    return elements


def _is_collapsible(key: str, group: Sequence[_LeafSummary], prefix: str) -> bool:
    return len(group) > 2 and all(leaf.name.startswith(f"{prefix}{key}.") for leaf in group)


def _find_common_prefix(names: Sequence[str]) -> str:
    """Return the dotted components that all `names` start with, including the final dot."""
    components = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return "".join(
        f"{column[0]}." for column in takewhile(lambda column: len(set(column)) == 1, components)
    )


def _render_table(
    leaves: Sequence[_LeafSummary], prefix: str, visible_names: set[str]
) -> list[Element]:
    leaves = [leaf for leaf in leaves if leaf.name in visible_names]
    names = render_distinct_names((leaf.name[len(prefix) :] for leaf in leaves), 56)
    rows: list[list[Line]] = []
    for leaf in leaves:
        statistics = [*leaf.statistics, [], [], [], []][:4]
        name = names[leaf.name[len(prefix) :]]
        if leaf.has_non_finite:
            name = name._replace(style="name strong red")
            statistics[0] = [*statistics[0], " ", *render_non_finite_badges(leaf.extent)]
        rows.append([[name], [leaf.type_label], *statistics, _render_gradient(leaf.gradient)])
    titles = ["", "type", "range", "mean", "std", "", "gradient"]
    if not any(leaf.gradient for leaf in leaves):
        titles, rows = titles[:-1], [row[:-1] for row in rows]
    return [Table(titles, rows, [3, 4])] if rows else []


def _render_gradient(extent: Extent | None) -> Line:
    if extent is None:
        return []
    if extent.min == extent.max or extent.non_finite:
        return render_extent(extent)
    return [format_range(extent.min, extent.max)]


def _format_totals(leaves: Sequence[_LeafSummary]) -> list[str]:
    tensors = format_count(sum(leaf.is_tensor for leaf in leaves), "tensor")
    nbytes = sum(leaf.nbytes for leaf in leaves)
    values = format_count(sum(leaf.size for leaf in leaves), "value")
    return [tensors, values, *([bytes_to_readable_str(nbytes, include_b=True)] if nbytes else [])]


def _render_group_summary(leaves: Sequence[_LeafSummary]) -> Span:
    texts = _format_totals(leaves)[:2]
    floats = [leaf.extent for leaf in leaves if isinstance(leaf.extent.min, np.floating)]
    if floats:
        extent = sum(floats, Extent())
        texts.append(format_range(extent.min, extent.max))
    return Span(" · ".join(texts), "muted small")


def _render_non_finite_counts(leaves: Iterable[_LeafSummary]) -> Line:
    non_finite_leaves = [leaf for leaf in leaves if leaf.has_non_finite]
    values = _sum_counts(leaf.extent for leaf in non_finite_leaves if leaf.size)
    gradients = _sum_counts(
        leaf.gradient for leaf in non_finite_leaves if leaf.size and leaf.gradient
    )
    if not gradients.non_finite:
        return render_non_finite_badges(values)
    return [
        *render_non_finite_badges(values),
        " ",
        *render_non_finite_badges(gradients),
        Span(" in gradients", "muted"),
    ]


def _sum_counts(extents: Iterable[Extent]) -> Extent:
    return sum((replace(extent, min=None, max=None) for extent in extents), Extent())
