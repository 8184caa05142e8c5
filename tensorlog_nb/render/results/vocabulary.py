"""Renders a vocabulary, and its fit to a log."""

import numpy as np

from ...analysis.policies.vocabulary import (
    FeatureFit,
    Vocabulary,
    VocabularyFit,
    count_wasted_edges,
)
from ...arrays.extent import Extent
from ...core.view import View
from ...redaction import redact_home
from ...text_formatting import format_count, format_list
from ..components import (
    format_mask_note,
    render_name,
    render_non_finite_badges,
    render_number,
    render_problems,
    render_range,
    render_truncation_note,
    select_by_priority,
)
from ..dispatch import register_renderer
from ..elements import (
    Element,
    Hints,
    Line,
    Meter,
    Notice,
    NoticeLevel,
    Paragraph,
    Span,
    Table,
    render_note,
)
from ..screen import get_row_limit

MAX_ROWS = 60
_WASTED_NOTE = "An edge that repeats another is wasted."


@register_renderer(Vocabulary, "Vocabulary", lambda result: [result.log])
def render_vocabulary(vocabulary: Vocabulary) -> list[Element]:
    extents = vocabulary.extents
    visible_names, _ = select_by_priority(
        list(vocabulary), MAX_ROWS, lambda name: extents[name].non_finite
    )
    rows: list[list[Line]] = [
        [
            [render_name(name)],
            _render_fraction(count_wasted_edges(edges := vocabulary[name]), len(edges)),
            [render_number(np.median(edges))],
            render_range(Extent.from_values(edges)),
            render_non_finite_badges(extents[name]),
        ]
        for name in visible_names
    ]
    captions = [format_count(len(vocabulary), "feature")]
    captions += [f"{len(edges):,} edges each" for edges in list(vocabulary.values())[:1]]
    if vocabulary.unique:
        captions.append("of unique values")
    excluded_title = "excluded" if any(row[4] for row in rows) else ""
    titles = ["feature", "wasted", "median", "range", excluded_title]
    return [
        Paragraph(
            [[Span("Vocabulary", "title")], *([Span(caption, "muted")] for caption in captions)]
        ),
        *render_problems(vocabulary.log.problems),
        *_render_feature_notice(
            "warning", "without a finite value", [n for n in extents if n not in vocabulary]
        ),
        Table(titles, rows, [1, 2]),
        *render_truncation_note(len(rows), len(vocabulary)),
        render_note(f"{_WASTED_NOTE} {_format_padding_note(vocabulary.log)}".strip()),
        Hints("To write the .buckets files:", ['.save("vocab")']),
    ]


@register_renderer(VocabularyFit, "Vocabulary fit", lambda result: [result.log])
def render_vocabulary_fit(fit: VocabularyFit) -> list[Element]:
    affected_first = sorted(fit.features, key=lambda feature: -_get_affected_fraction(feature))
    visible_features = affected_first[: get_row_limit(MAX_ROWS)]
    rows: list[list[Line]] = [
        [
            [render_name(feature.name)],
            [Span(f"{feature.edges:,}", "muted")],
            _render_fraction(feature.wasted, feature.edges),
            _render_outlier_count(feature.below, feature.values),
            _render_outlier_count(feature.above, feature.values),
            render_non_finite_badges(Extent(nan=feature.nan)),
        ]
        for feature in visible_features
    ]
    outlier_count = sum(feature.below + feature.above for feature in fit.features)
    verdict = (
        f"{format_count(outlier_count, 'value')} out of range"
        if outlier_count
        else "No value is out of range"
    )
    if fit.missing and not outlier_count:
        verdict = "The vocabulary is incomplete"
    heading: list[Line] = [[Span(verdict, "title")]]
    if fit.directory:
        heading.append([render_name(redact_home(fit.directory), 60, "muted")])
    table = Table(["feature", "edges", "wasted", "below", "above", ""], rows, range(1, 5))
    return [
        Paragraph(heading),
        *render_problems(fit.log.problems),
        *_render_feature_notice("error", "without a vocabulary", fit.missing),
        *_render_feature_notice("info", "of the vocabulary not in the log", fit.unused),
        *([table] if rows else []),
        *render_truncation_note(len(rows), len(fit.features)),
        render_note(f"{_WASTED_NOTE} {_format_padding_note(fit.log)}".strip()),
    ]


def _get_affected_fraction(feature: FeatureFit) -> float:
    return (feature.below + feature.above + feature.nan) / max(feature.values, 1)


def _render_feature_notice(level: NoticeLevel, description: str, names: list[str]) -> list[Notice]:
    if not names:
        return []
    return [
        Notice(level, f"{format_count(len(names), 'feature')} {description}.", format_list(names))
    ]


def _render_fraction(count: int, total: int) -> Line:
    return [f"{count:,} ", Meter(count / max(total, 1))]


def _render_outlier_count(count: int, total: int) -> Line:
    if not count:
        return [Span("0", "muted")]
    return [Span(f"{count:,}", "red"), Span(f" ({100 * count / total:.3g}%)", "muted")]


def _format_padding_note(view: View) -> str:
    return format_mask_note(view) or (
        "Masked cells count, as in training." if "mask" in view else ""
    )
