"""Formatting shared by the displays of blame, advantages and what-if."""

from pathlib import PurePath
from typing import Any

from ...core.advisors import get_roles
from ...core.view import View
from ...provenance.lines import get_unqualified_name
from ...text_formatting import truncate_text
from ..elements import Line, Span
from ..number_formatting import format_number


def format_action(view: View, action: Any) -> str:
    value = format_number(action, 7) if isinstance(action, float) else action
    return get_roles(view).format_action(value)


def format_policy_name(name: str) -> str:
    return "the default" if name == "default" else name


def render_function_name(name: str | None) -> Line:
    """Render the unqualified name, with the full name as a tooltip."""
    if not name:
        return []
    return [Span(truncate_text(get_unqualified_name(name), 32), "name", truncate_text(name, 500))]


def render_location(path: str | None, line: int | None) -> Line:
    return [Span(f"{PurePath(path).name}:{line}", "", path)] if path else []
