"""Tab completion of commands, in a notebook or the shell."""

import os
import re
from argparse import Action, Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.view import get_view
from ..demangling import demangle_symbol
from ..errors import TensorLogError
from ..query.command_tokenizer import parse_command
from .command import CommandRequest
from .dispatch import build_parser, get_available_commands

if TYPE_CHECKING:
    from ..api.log import Log
    from .session import NotebookSession

MAX_CANDIDATES = 1000

_COMPLETE_TOKENS = re.compile(r"""(?:(?:"[^"]*"|'[^']*'|\\.|[^\s"'\\])*+\s)*+""")
_LOAD_MAGIC_PATH = re.compile(
    r"%load_tensorlog\s+(?:--(?:strict|trust)\s+)*(?:.*\s--keys[=\s]+)?([^${]*)$"
)
_COMMAND_MAGIC_LINE = re.compile(r"%tensorlog\s+(.*)$")


def get_notebook_completions(
    line: str, full_line: str, session: NotebookSession
) -> tuple[str, list[str]]:
    """Return the fragment that ends `line`, the text before the cursor, and its replacements."""
    if path := _LOAD_MAGIC_PATH.search(line):
        token = path[1]
        candidates = _list_paths(_remove_quoting(token))
    elif command := _COMMAND_MAGIC_LINE.search(line):
        token, candidates = _get_last_token(command[1]), get_candidates(command[1], session)[1]
    else:
        return "", []
    prefix, quote = _remove_quoting(token), token[:1] if token.startswith(("'", '"')) else ""
    fragment = token.removeprefix(quote)
    is_quote_closed = quote and quote in full_line[len(line) :]

    def format_completion(text: str) -> str:
        opening = '"' if not path and " " in text and token == prefix else ""
        closing_quote = "" if text.endswith("/") or is_quote_closed else quote or opening
        return opening + fragment + text[len(prefix) :] + closing_quote

    return fragment, list(map(format_completion, candidates))


def is_shadowed_by_identifier(fragment: str, cell: str) -> bool:
    """Return whether JupyterLab also offers an identifier of `cell` to complete `fragment`."""
    word = re.split(r"\W", fragment)[-1]
    return bool(word and re.search(rf"\b{word}\w", cell))


def get_candidates(line: str, session: NotebookSession | None) -> tuple[str, list[str]]:
    """Return the unquoted last token of `line`, and the candidates that start with it."""
    token = _get_last_token(line)
    prefix = _remove_quoting(token)
    with suppress(TensorLogError):
        for group in _iter_candidate_groups(
            parse_command(line.removesuffix(token)), prefix, session
        ):
            matches = [text for text in dict.fromkeys(group) if text.startswith(prefix)]
            if matches:
                return prefix, list(filter(str.isprintable, matches))[:MAX_CANDIDATES]
    return prefix, []


def _get_last_token(line: str) -> str:
    return _COMPLETE_TOKENS.sub("", line, count=1)


def _remove_quoting(token: str) -> str:
    return re.sub(r"""^["']|\\(?=\W)""", "", token)


def _iter_candidate_groups(
    argv: list[str], prefix: str, session: NotebookSession | None
) -> Iterator[Iterable[str]]:
    """Yield groups of candidates, most likely first. The first group with a match is used."""
    commands = get_available_commands(session)
    if argv in ([], ["help"]):
        yield [*commands, "help"]
        return
    if not (command := commands.get(argv[0])):
        return
    parser = build_parser(command, session)
    option = parser.options.get(argv[-1])
    if prefix.startswith("-"):
        yield parser.options
    elif argv[-1] in (">", ">>"):
        yield _list_paths(prefix)
    elif option and option.nargs != 0:
        yield _get_argument_values(option, argv, prefix, session)
    elif command.takes_log and not session and len(argv) == 1:
        yield _list_paths(prefix)
    else:
        has_keyword = bool(set(parser.keywords) & set(argv))
        if not has_keyword:
            yield parser.keywords
        for argument in parser.positionals:
            if not argument.choices and argument.dest != "log":
                yield _get_argument_values(argument, argv, prefix, session)
        if command.takes_log and session and len(argv) == 1:
            yield [*session.list_log_variables(), *_list_paths(prefix)]


def _get_argument_values(
    argument: Action, argv: list[str], prefix: str, session: NotebookSession | None
) -> list[str]:
    """Return the possible values of `argument`, inferred from its `dest` and `metavar`."""
    metavar = str(argument.metavar or argument.dest).upper()
    if argument.choices:
        return list(argument.choices)
    if metavar in ("LOG", "OTHER"):
        return [*(session.list_log_variables() if session else []), *_list_paths(prefix)]
    if metavar in ("FILE", "DIRECTORY", "OUT", "PROJECT", "POLICY"):
        return _list_paths(prefix)
    with suppress(TensorLogError):
        if argument.dest == "context":
            names = _resolve_log(argv, session).contexts.names
            return (
                names if prefix.startswith("_") else list(map(demangle_symbol, filter(None, names)))
            )
        if metavar.startswith(("NAME", "QUERY", "PATTERN")):
            return list(get_view(_resolve_log(argv, session)).keys_by_name)
        if metavar == "PATH":
            from ..source_utils import list_source_files_against_dump

            return [
                file.path for file in list_source_files_against_dump(_resolve_log(argv, session))
            ]
    return []


def _list_paths(prefix: str) -> list[str]:
    name_prefix = os.path.basename(prefix)  # noqa: PTH119 (pathlib drops a final slash)
    directory = prefix.removesuffix(name_prefix)
    with suppress(OSError, RuntimeError):
        return [
            directory + entry.name + ("/" if entry.is_dir() else "")
            for entry in sorted(Path(directory).expanduser().iterdir())
            if entry.name.startswith(name_prefix)
            and (name_prefix or not entry.name.startswith("."))
        ]
    return []


def _resolve_log(argv: list[str], session: NotebookSession | None) -> Log:
    name = argv[argv.index("--log") + 1] if "--log" in argv[:-1] else "".join(argv[1:2])
    is_known = session.is_log_name(name) if session else Path(name).expanduser().is_file()
    if not is_known and not session:
        # Reading a pipe would block the shell and consume the input of the command.
        raise TensorLogError("Completion reads only regular files.")
    return CommandRequest(Namespace(), session).resolve_log(name if is_known else None)
