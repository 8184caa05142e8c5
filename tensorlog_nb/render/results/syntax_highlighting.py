"""Syntax highlighting of a range of lines, at a cost independent of the file's length."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

from pygments import token
from pygments.lexers import find_lexer_class_for_filename, get_lexer_by_name

from ...text_formatting import truncate_text
from ..elements import Line, Span

MAX_LINE_CHARACTERS = 240
LOOK_BACK_LINES = 60

# Pygments maps these to other languages, but any file that clang includes can be C++.
_CPP_INCLUDE_SUFFIXES = (".h", ".inc", ".def", ".cl", ".i")
_STYLES = [
    (token.Comment.PreprocFile, "literal"),
    (token.Comment.Preproc, "directive"),
    (token.Comment, "comment"),
    (token.Keyword, "keyword"),
    (token.Operator.Word, "keyword"),
    (token.Literal, "literal"),
    (token.Name.Function, "callable"),
    (token.Name.Class, "callable"),
    (token.Name.Decorator, "directive"),
]


def normalize_source_line(line: str) -> str:
    return truncate_text(
        line[: MAX_LINE_CHARACTERS + 1].expandtabs(4).rstrip(), MAX_LINE_CHARACTERS
    )


def highlight_lines(path: str, text: Sequence[str], lines: range) -> list[Line]:
    """Highlight the 1-based line numbers `lines` of `text`, with a lexer chosen by `path`."""
    start = _find_lexing_start(text, lines.start - 1)
    code = "".join(normalize_source_line(line) + "\n" for line in text[start : lines.stop - 1])
    return _tokenize_lines(_get_lexer(path), code)[lines.start - 1 - start :]


@lru_cache
def _get_lexer(path: str) -> Any:
    if path.startswith(("In[", "<")):
        return get_lexer_by_name("python")
    lexer_class = not path.endswith(_CPP_INCLUDE_SUFFIXES) and find_lexer_class_for_filename(path)
    return lexer_class() if lexer_class else get_lexer_by_name("cpp")


def _find_lexing_start(text: Sequence[str], index: int) -> int:
    """Return a line at or before `index` that is probably outside any comment or string."""
    # An unindented line after a blank one usually starts a top-level declaration.
    for candidate in range(min(index, len(text) - 1), max(0, index - LOOK_BACK_LINES), -1):
        if text[candidate][:1].strip() and not text[candidate - 1].strip():
            return candidate
    return 0 if index <= LOOK_BACK_LINES else index


@lru_cache(maxsize=256)
def _tokenize_lines(lexer: Any, code: str) -> list[Line]:
    lines: list[list[Span]] = [[]]
    tokens = lexer.get_tokens_unprocessed(code)
    for style, group in groupby(tokens, lambda lexeme: _get_token_style(lexeme[1])):
        first, *later_parts = "".join(text for _, _, text in group).split("\n")
        lines[-1].append(Span(first, style))
        lines += [[Span(text, style)] for text in later_parts]
    return [[span for span in line if span.text] for line in lines[:-1]]


@lru_cache
def _get_token_style(token_type: Any) -> str:
    return next((style for family, style in _STYLES if token_type in family), "")
