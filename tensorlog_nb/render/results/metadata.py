"""Rendering of a log's metadata: its roles, its scoring and the command that produced it."""

from ...arrays.spec import FeatureInfo
from ...core.metadata import Metadata
from ...redaction import redact_command
from ...text_formatting import format_count, format_list, truncate_text
from ..dispatch import register_renderer
from ..elements import Element, Line, Paragraph, Span, Table

COMPLETENESS_LABELS = {True: "yes", False: "no; it was stopped, or it failed", None: ""}


@register_renderer(Metadata, "Metadata")
def render_metadata(metadata: Metadata) -> list[Element]:
    fields = {
        role: name if isinstance(name, str) else format_list(name or ())
        for role, name in metadata.roles.items()
    }
    if scoring := metadata.scoring:
        aggregation = (
            "a context's last score counts" if scoring.final else "a context's scores add up"
        )
        fields["score"] = "; ".join(filter(None, [scoring.measure, aggregation, scoring.direction]))
    fields |= {
        "compiler": metadata.compiler or "",
        "policy": metadata.policy or "",
        "command": redact_command(metadata.command or ()),
        "whole run": COMPLETENESS_LABELS[metadata.whole],
        "features": format_list(
            [f"{name} ({_format_feature_info(info)})" for name, info in metadata.features.items()]
        ),
    }
    rows: list[list[Line]] = [
        [[Span(name, "muted")], [truncate_text(text, 500)]] for name, text in fields.items() if text
    ]
    counts = (
        format_count(len(metadata.modules), "module"),
        format_count(len(metadata.context_names), "context"),
    )
    heading = Paragraph([[Span("Metadata", "title")], *([Span(text, "muted")] for text in counts)])
    return [heading, Table(["", ""], rows, can_truncate_last=True)] if rows else [heading]


def _format_feature_info(info: FeatureInfo) -> str:
    axes = " × ".join(name or "?" for name in info.axes)
    scale = "" if info.scale is None else f"scale {info.scale:g}, offset {info.offset}"
    return ", ".join(filter(None, [info.original_type, axes, scale]))
