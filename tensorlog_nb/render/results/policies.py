"""Renders a saved policy, and the features that its actions depend on."""

from ...analysis.policies.evaluation import PolicyRanking
from ...inference.saved_policy import SavedPolicy
from ...text_formatting import format_count, format_list
from ..components import (
    render_name,
    render_path,
    render_problems,
    render_truncation_note,
    render_type,
)
from ..dispatch import register_renderer
from ..elements import (
    Element,
    Hints,
    KeyValueList,
    Line,
    Meter,
    Paragraph,
    Span,
    Table,
    render_note,
)
from ..screen import get_row_limit

MAX_INPUTS = 100
MAX_RANKED = 15


@register_renderer(SavedPolicy, "Saved policy")
def render_policy(policy: SavedPolicy) -> list[Element]:
    captions = [f"reads {format_count(len(policy.features), 'feature')}"]
    if policy.further_outputs:
        captions.append(f"also returns {format_list(policy.further_outputs)}")
    heading: list[Line] = [[render_path(policy.name)._replace(style="title")]]
    heading += [[Span(caption, "muted")] for caption in captions]
    ports = {name: policy.inputs[name] for name in policy.features[: get_row_limit(MAX_INPUTS)]}
    return [
        Paragraph(heading),
        KeyValueList(
            [
                (render_name(name), [render_type(port.dtype, port.shape)])
                for name, port in ports.items()
            ]
        ),
        *render_truncation_note(len(ports), len(policy.features)),
        Hints("Ask it:", ["log.agreement(policy)", "log.rank_features(policy)"]),
    ]


@register_renderer(PolicyRanking, "Policy ranking", lambda result: [result.log])
def render_policy_ranking(ranking: PolicyRanking) -> list[Element]:
    nonzero_influences = [influence for influence in ranking if influence.changed]
    rows: list[list[Line]] = [
        [
            [render_name(name)],
            [_format_percent(changed_fraction)],
            [Meter(changed_fraction / ranking[0].changed)],
        ]
        for name, changed_fraction in nonzero_influences[: get_row_limit(MAX_RANKED)]
    ]
    sample_text = format_count(ranking.observations, "observation")
    if ranking.observations < len(ranking.log):
        sample_text = f"a sample of {sample_text}"
    heading: list[Line] = [[Span("What the policy depends on", "title")]]
    heading += [[render_path(ranking.policy)], [Span(sample_text, "muted")]]
    elements: list[Element] = [Paragraph(heading), *render_problems(ranking.log.problems)]
    if rows:
        elements.append(Table(["feature", "actions changed", ""], rows, [1]))
        elements += render_truncation_note(len(rows), len(nonzero_influences))
    notes = ["Each feature was shuffled in turn, and the policy was evaluated again."]
    if unused_names := [influence.name for influence in ranking if not influence.changed]:
        notes.append(f"No action changed for {format_list(unused_names, limit=get_row_limit(3))}.")
    if ranking.unread:
        notes.append(
            f"The model has no input for {format_list(ranking.unread, limit=get_row_limit(3))}."
        )
    return [*elements, render_note(" ".join(notes))]


def _format_percent(fraction: float) -> str:
    return f"{fraction:.1%}" if fraction >= 0.0005 else "<0.1%"
