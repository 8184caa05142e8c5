"""Splitting a command line into arguments and a final redirect."""

import re
from collections.abc import Sequence

from ..errors import UsageError
from .units import QUANTITY

_QUOTED = r""""[^"]*"|(?<!\w)'[^']*'"""
_TOKEN = re.compile(rf"{_QUOTED}|[][()]|\s+")
_REDIRECT = re.compile(r"""([^<>"']*?)(>>?)([^<>]*)""")


class QuotedArgument(str):
    """An argument that was quoted, so a `>` in it is not a redirect."""

    __slots__ = ()


class AppendPath(str):
    """A path that followed `>>`."""

    __slots__ = ()


def parse_command(command: str) -> list[str]:
    """Split at whitespace outside quotes and brackets. Unclosed ones are literal."""
    separators: list[re.Match[str]] = []
    open_brackets: list[int] = []
    for token in _TOKEN.finditer(command):
        if token[0].isspace():
            separators.append(token)
        elif token[0] in "[(":
            open_brackets.append(len(separators))
        elif token[0] in "])" and open_brackets:
            del separators[open_brackets.pop() :]
    starts = [0, *(separator.end() for separator in separators)]
    ends = [*(separator.start() for separator in separators), None]
    tokens = (command[start:end] for start, end in zip(starts, ends, strict=True))
    return [strip_quotes(token_text) for token_text in tokens if token_text]


def strip_quotes(token_text: str) -> str:
    return QuotedArgument(token_text[1:-1]) if re.fullmatch(_QUOTED, token_text) else token_text


def extract_output_file_path(args: Sequence[str]) -> tuple[list[str], str | None]:
    """Return the arguments before a final `> FILE` or `>> FILE`, and FILE or None."""
    tokens = list(args)
    if len(tokens) > 1 and (match := _match_redirect(tokens[-2])) and not match[3]:
        remaining_tokens, path = tokens[:-2], tokens[-1]
    elif tokens and (match := _match_redirect(tokens[-1])) and not _is_interval(tokens, match):
        remaining_tokens, path = tokens[:-1], strip_quotes(match[3])
        if not path:
            raise UsageError(f"A file name must follow {match[2]!r}.")
    else:
        return tokens, None
    if match[1]:
        remaining_tokens.append(match[1])
    return remaining_tokens, AppendPath(path) if match[2] == ">>" else path


def _match_redirect(token_text: str) -> re.Match[str] | None:
    return None if isinstance(token_text, QuotedArgument) else _REDIRECT.fullmatch(token_text)


def _is_interval(tokens: list[str], match: re.Match[str]) -> bool:
    """Return whether the `>` starts an option's value, as in `--size >4k`."""
    option = match[1] or "".join(tokens[-2:-1])
    return option.startswith("-") and bool(QUANTITY.fullmatch(match[3].removeprefix("=")))
