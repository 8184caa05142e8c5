"""Render the findings of `log.check()`."""

from collections import Counter
from collections.abc import Sequence

from ...analysis.checks import Finding, Findings, Severity
from ...text_formatting import format_count
from ..dispatch import register_renderer
from ..elements import Element, Hints, Notice, Paragraph, Span, render_note
from ..screen import get_row_limit
from .coverage import render_skipped_data

MAX_FINDINGS = 40


@register_renderer(Findings, "Findings", lambda result: [result.log])
def render_findings(findings: Findings) -> list[Element]:
    counts = Counter(finding.severity for finding in findings)
    if error_count := counts[Severity.ERROR]:
        verdict = Span(format_count(error_count, "serious finding"), "title red")
    else:
        verdict = Span("Not fully checked" if findings.skipped else "Nothing serious", "title")
    minor_counts = {"warning": counts[Severity.WARNING], "note": counts[Severity.INFO]}
    details = [format_count(count, noun) for noun, count in minor_counts.items() if count]
    details.append(f"{format_count(len(findings.log), 'observation')} checked")
    # A truncated or corrupt file is already reported as a finding.
    explanations = {finding.explanation for finding in findings}
    return [
        Paragraph([[verdict], *([Span(detail, "muted")] for detail in details)]),
        *render_finding_notices(findings, get_row_limit(MAX_FINDINGS)),
        *render_skipped_data(
            [entry for entry in findings.skipped if entry.reason not in explanations]
        ),
    ]


@register_renderer(Finding, "Finding")
def render_finding(finding: Finding) -> list[Element]:
    return [*render_finding_notices([finding], 1), Hints("As a log:", [".observations"])]


def render_finding_notices(findings: Sequence[Finding], limit: int) -> list[Element]:
    elements: list[Element] = [
        Notice(finding.severity.value, f"{finding.title}.", finding.explanation)
        for finding in findings[:limit]
    ]
    if len(findings) > limit:
        elements.append(render_note(f"{len(findings) - limit:,} more in log.check()."))
    return elements
