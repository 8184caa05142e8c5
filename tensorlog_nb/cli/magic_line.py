"""Split a `%tensorlog` line into arguments and a redirect path. Queries may be unquoted."""

import re
from collections.abc import Callable, Collection
from itertools import takewhile

from ..errors import UnknownNameError, UsageError
from ..query.command_tokenizer import (
    QuotedArgument,
    extract_output_file_path,
    parse_command,
    strip_quotes,
)

# `--sort` and `--by` take one token, unless a comparison operator follows it.
_QUERY_START = re.compile(
    r"""^where\s+|\s--where[=\s]+|\s--(?:by|sort)[=\s]+(?=[^\s"']+?\s*[<>=!])""", re.IGNORECASE
)
_QUERY_START_IN_LIST = re.compile(r"\s--where[=\s]+")
# Matches only paths that cannot be the right operand of a comparison.
_UNAMBIGUOUS_PATH = r"""["']?(?:(?:\.{0,2}|~)/.*|[^<>]*\.(?:txt|jsonl?|[ct]sv|md|html?)["']?)"""
_QUERY_END = (
    rf"(?:^|\s+)(?:--[a-z]|-[a-z](?:\s|$)|#\s)|\s*>>?\s*{_UNAMBIGUOUS_PATH}\s*(?:#\s.*)?$|\s*$"
)
_QUERY = re.compile(rf"""(?:"[^"]*"|'[^']*'|`[^`]*`|.)*?(?={_QUERY_END})""")
_QUOTED_QUERY = re.compile(r"""(?!["']\w+["']\s*>)("[^"]*"|'[^']*')(?!\s*(?:not\s|in\s|[=!]=))""")
_NUMBER = re.compile(r"=?[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?")
_OPEN_QUOTE = re.compile(r"""[^"']*(?:(?:"[^"]*"|'[^']*')[^"']*)*\s(["'])[^"']*/""")


def parse_magic_line(
    line: str, is_log_name: Callable[[str], bool], command_names: Collection[str]
) -> tuple[list[str], str | None]:
    argv, remainder = list[str](), close_open_quote(line.strip().removesuffix(";"))
    query_start = _QUERY_START_IN_LIST if remainder.lower().startswith("list") else _QUERY_START
    while start := query_start.search(remainder):
        argv += parse_command(remainder[: start.end()].removesuffix("="))
        remainder = remainder[start.end() :]
        if (
            start.start() == 0
            and (first_tokens := parse_command(remainder)[:1])
            and is_log_name(first_tokens[0])
        ):
            quote_count = 2 if isinstance(first_tokens[0], QuotedArgument) else 0
            suffix = remainder[len(first_tokens[0]) + quote_count :]
            if not re.match(r"\s*[<>=!*/+[]", suffix):
                argv, remainder = [*argv, *first_tokens], suffix.lstrip()
        query = _QUOTED_QUERY.match(remainder) or _QUERY.match(remainder)
        if query and query[0]:
            # The leading space stops argparse from parsing a query such as "-x > 1" as an option.
            argv.append(QuotedArgument(" " + strip_quotes(query[0])))
            remainder = remainder[query.end() :]
        remainder = " " + remainder
    argv += parse_command(remainder)
    argv, path = extract_output_file_path(list(takewhile(lambda token: token != "#", argv)))
    if path is not None and _NUMBER.fullmatch(path):
        # A mistyped `where` also leaves its comparison outside any query.
        if argv and argv[0].lower() not in command_names:
            raise UnknownNameError.from_known_names("command", argv[0], command_names)
        raise UsageError(
            f"‹> {path}› is outside any query, so it would redirect to a file named {path}.",
            f"Quote the whole query, or write > ./{path} to redirect.",
        )
    return argv, path


def close_open_quote(line: str) -> str:
    """Close the quote that tab completion leaves open after a directory name."""
    match = _OPEN_QUOTE.fullmatch(" " + line)
    return line + match[1] if match else line
