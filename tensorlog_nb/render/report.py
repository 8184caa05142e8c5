"""Saving a result as a self-contained HTML report, with no scripts and no external resources."""

import os
from collections.abc import Iterator, Sequence
from os import PathLike
from typing import Any

from ..analysis.checks import check_view
from ..analysis.description import describe
from ..analysis.episodes import describe_contexts
from ..analysis.policies.actions import Agreement
from ..arrays.result import Displayable, TabularResult
from ..core.view import LogHandle, View, get_view
from ..errors import UsageError
from ..redaction import redact_diagnostic, redact_home
from ..storage.atomic_output import open_compressed_output, translate_write_errors
from ..storage.content import Content
from ..storage.overwrite import check_overwrite
from ..storage.streams import expand_user_path, remove_compression_suffix
from ..text_formatting import format_count
from . import renderers  # noqa: F401 (a report nests results of other types)
from .components import format_view_title
from .dispatch import unwrap_log
from .display import import_renderer, render_elements
from .elements import Collapsible, Element, HeatMap, Hints, Notice, Span, Table
from .html.markup import Markup, build_tag
from .html.writer import to_html
from .results.runs import render_decisions, render_origins
from .screen import use_report_mode

EXPANDED_ROW_COUNT = 12

_HEAD = (
    '<!doctype html><html lang="en"><meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width">'
    '<meta name="color-scheme" content="light dark">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; """
    """style-src 'unsafe-inline'">"""
)


def is_report_path(path: str | PathLike[str]) -> bool:
    return remove_compression_suffix(os.fspath(path)).lower().endswith((".html", ".htm"))


def save_report(
    result: Displayable, path: str | PathLike[str], protected_paths: Sequence[str] = ()
) -> None:
    """Write `result` to `path`, which must not be a source of `result` or in `protected_paths`."""
    if not is_report_path(path):
        is_tabular = isinstance(result, TabularResult | LogHandle)
        raise UsageError(
            f"A result is saved as an HTML report, so path must end in .html, got {path}.",
            *(["For a table, use .to_pandas()."] if is_tabular else []),
        )
    with translate_write_errors(path):
        check_overwrite(expand_user_path(path), "a saved report", _is_report)
    result, renderer = unwrap_log(result), import_renderer(result)
    views: list[View] = []
    for view in renderer.get_views(result) if renderer else ():
        if not any(map(view.has_same_data, views)):
            views.append(view)
    with use_report_mode():
        sections = [*_render_sections(result), render_origins(views)]
    redactor = _Redactor(views)
    section_tags = (
        build_tag(
            "section", "chapter", Markup(to_html(_adapt_for_report(redactor.redact(section))))
        )
        for section in sections
        if section
    )
    log_names = ", ".join(map(format_view_title, views[:3]))
    title = ": ".join(filter(None, [renderer.title if renderer else "Report", log_names]))
    head = f"{_HEAD}{build_tag('title', '', redact_home(title))}"
    document = f"{head}{build_tag('body', 'page', *section_tags)}</html>\n"
    source_paths = [real_path for view in views for real_path in view.origin.real_paths]
    with open_compressed_output(path, [*protected_paths, *source_paths]) as file:
        file.write(document.encode())


class _Redactor:
    """Redacts paths and compiler errors in elements, before they are escaped as HTML.

    A path that is truncated for display is redacted earlier, by `render_path`.
    """

    def __init__(self, views: Sequence[View]) -> None:
        # ONNX names such as /root/conv look like paths.
        self._feature_names = {name for view in views for name in view.features}
        # A capture made by version 0.2.1 can have part of a macro value in a stored error.
        self._redacted_causes: dict[str, str] = {}
        for view in views:
            if view.problems:
                commands = {module.command for module in view.modules if module.command}
                argv = [argument for command in commands for argument in command]
                self._redacted_causes |= {
                    problem.cause: redact_diagnostic(problem.cause, argv)
                    for problem in view.problems
                    if "error" in problem.cause
                }

    def redact(self, node: Any) -> Any:
        """Return a copy of `node`, which is any nesting of elements, lines and strings."""
        if isinstance(node, str):
            return node if os.sep not in node or node in self._feature_names else redact_home(node)
        if isinstance(node, Span) and os.sep not in node.text and os.sep not in node.tooltip:
            return node
        if isinstance(node, Notice):
            for cause, redacted_cause in self._redacted_causes.items():
                node = node._replace(text=node.text.replace(cause, redacted_cause))
        if isinstance(node, HeatMap) or not isinstance(node, tuple | list):
            return node
        return getattr(node, "_make", list)(map(self.redact, node))


def _is_report(content: Content) -> bool:
    return content.read(0, len(_HEAD)) == _HEAD.encode()


def _render_sections(result: Displayable) -> Iterator[Sequence[Element]]:
    yield render_elements(result)
    if isinstance(result, View):
        yield render_elements(check_view(result))
        if len(result):
            yield render_decisions(result)
            yield render_elements(describe(result, (0.25, 0.5, 0.75)))
            yield render_elements(describe_contexts(result))
            yield [Collapsible(["The first observation"], render_elements(result[0]))]
    elif isinstance(result, Agreement):
        yield render_decisions(get_view(result.disagreements))


def _adapt_for_report(elements: Sequence[Element]) -> Iterator[Element]:
    """Drop hints, which need a kernel, and collapse the tail of each long table."""
    for element in elements:
        if isinstance(element, Collapsible):
            children = [child for child in element.children if not isinstance(child, Hints)]
            yield element._replace(children=children)
        elif isinstance(element, Table) and len(element.rows) > 2 * EXPANDED_ROW_COUNT:
            head, tail = element.rows[:EXPANDED_ROW_COUNT], element.rows[EXPANDED_ROW_COUNT:]
            yield element._replace(rows=head)
            yield Collapsible([format_count(len(tail), "more row")], [element._replace(rows=tail)])
        elif not isinstance(element, Hints):
            yield element
