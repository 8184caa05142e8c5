"""Removal of the home directory and of `-D` macro values from paths, commands and diagnostics."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

REDACTED = "…"
# Outside quotes, a shorter word is more likely the compiler's own than part of a macro value.
MIN_UNQUOTED_WORD_LENGTH = 4

# An option can also be embedded in an argument: -Wp,-DA=1, -Xclang=-DA=1 or CFLAGS=-DA=1.
_DEFINITION = re.compile(r"(?:^|[\s,=])(?:-D|--define-macro=?)[^=]*=(.*)", re.DOTALL)
_FORWARDING_OPTION = re.compile(r"-X(?:clang|preprocessor|arch_\w+)")
_WORD = re.compile(r"\w+")
_QUOTED = re.compile(r"""(?<!\w)(['"\u2018`])(.+?)(['"\u2019])(?!\w)""")
_LINE_AND_COLUMN = re.compile(r"((?::\d+){1,2}:(?= |$))", re.MULTILINE)


def redact_home(text: str) -> str:
    """Replace the home directory with `~` where it starts a path in `text`.

    An option may precede the path, as in `-I/home/me/include`. `encoder/root/conv` is unchanged.
    """
    home = os.path.expanduser("~").rstrip(os.sep)  # noqa: PTH111 (pathlib raises without a home)
    return _compile_home_pattern(home).sub(r"\1~", text) if home and os.sep in text else text


def redact_macro_values(argv: Sequence[str]) -> list[str]:
    """Return `argv` with the value of each `-D` option replaced by `REDACTED`."""
    return [
        argument.removesuffix(value) + REDACTED if value else argument
        for argument, value in zip(argv, _iter_macro_values(argv), strict=True)
    ]


def has_redacted_values(argv: Sequence[str]) -> bool:
    """Return whether `redact_macro_values` removed a value from `argv`."""
    return REDACTED in _iter_macro_values(argv)


def redact_command(argv: Sequence[str]) -> str:
    """Format `argv` for a report or an error, without the home directory or macro values."""
    arguments = map(redact_home, redact_macro_values(argv))
    return " ".join(repr(argument) if " " in argument else argument for argument in arguments)


def redact_diagnostic(text: str, argv: Sequence[str]) -> str:
    """Remove the home directory and the macro values of `argv` from the compiler's output `text`.

    Call it before truncating `text`. A diagnostic can quote a fragment of a value, as in
    "invalid suffix '.30.41'", so any quotation that shares a token with a value is removed too.
    """
    values = {value.strip("\"'<> ") for value in _iter_macro_values(argv)} - {"", REDACTED}
    if not values:
        return redact_home(text)
    tokens = {token for value in values for token in _WORD.findall(value)}

    def has_token_overlap(word: str) -> bool:
        return any(
            word in token or (len(token) >= MIN_UNQUOTED_WORD_LENGTH and token in word)
            for token in tokens
        )

    def is_fragment(word: str) -> bool:
        if len(word) >= MIN_UNQUOTED_WORD_LENGTH:
            return has_token_overlap(word)
        # The lexer splits a token such as 12ab into a number and an invalid suffix.
        return any(word == t or (t[0].isdigit() and t.endswith(word)) for t in tokens)

    def redact_quotation(match: re.Match[str]) -> str:
        is_derived = match[2] in values or any(map(is_fragment, _WORD.findall(match[2])))
        return match[1] + REDACTED + match[3] if is_derived else match[0]

    def redact_word(match: re.Match[str]) -> str:
        is_derived = len(match[0]) >= MIN_UNQUOTED_WORD_LENGTH and has_token_overlap(match[0])
        return REDACTED if is_derived else match[0]

    # A value such as 1 also occurs in "exit status 1", so one character counts only in quotes.
    literals = sorted((value for value in values if len(value) > 1), key=len, reverse=True)
    literal_pattern = rf"(?<!\w)(?:{'|'.join(map(re.escape, literals))})(?!\w)"
    segments = _LINE_AND_COLUMN.split(text)
    for index in range(0, len(segments), 2):
        segment = segments[index]
        source_name = segment[_find_last_word(segment) :]
        # A source file is public in the command, even if a macro's value equals part of its name.
        source_name = source_name if index < len(segments) - 1 and source_name in argv else ""
        segment = segment.removesuffix(source_name)
        if literals:
            segment = re.sub(literal_pattern, REDACTED, segment)
        segment = _QUOTED.sub(redact_quotation, redact_home(segment)) + redact_home(source_name)
        # The file name before a line number is the user's only pointer to the error.
        path_start = len(segment) if index == len(segments) - 1 else _find_last_word(segment)
        segments[index] = _WORD.sub(redact_word, segment[:path_start]) + segment[path_start:]
    return "".join(segments)


@lru_cache
def _compile_home_pattern(home: str) -> re.Pattern[str]:
    # A log records real paths, which differ from `home` if that is a symbolic link.
    spellings = sorted({home, os.path.realpath(home), repr(home)[1:-1]}, key=len, reverse=True)
    prefix = r"(?<![\w.~/-])(-[\w-]{1,32}|file://)?"
    return re.compile(rf"{prefix}(?:{'|'.join(map(re.escape, spellings))})(?![\w-]|\.\w)")


def _find_last_word(text: str) -> int:
    return max(text.rfind(" "), text.rfind("\n")) + 1


def _iter_macro_values(argv: Sequence[str]) -> Iterator[str]:
    """Yield, for each argument, the value that it assigns to a macro, or an empty string."""
    previous = ""
    for argument in argv:
        prefix = "-D" if previous in ("-D", "--define-macro") else ""
        match = _DEFINITION.search(prefix + argument)
        yield match[1] if match else ""
        if not _FORWARDING_OPTION.fullmatch(argument):
            previous = argument
