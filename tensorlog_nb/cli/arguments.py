"""Argument parsers that raise `UsageError` instead of exiting, which a kernel must not do."""

import argparse
import os
import re
from collections.abc import Sequence
from typing import NoReturn

from ..errors import UsageError
from ..text_formatting import find_close_matches, truncate_text


class ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str, suggestion: str = "") -> NoReturn:
        next_step = suggestion or f"See {self.prog} --help."
        raise UsageError(f"{self.prog}: {truncate_text(message, 200)}.", next_step)

    @property
    def options(self) -> dict[str, argparse.Action]:
        return {name: action for action in self._actions for name in action.option_strings}

    @property
    def positionals(self) -> list[argparse.Action]:
        return [action for action in self._actions if not action.option_strings]

    @property
    def keywords(self) -> list[str]:
        """The literal values that the positional arguments accept."""
        choice_lists = (
            action.choices or str(action.metavar).split("|") for action in self.positionals
        )
        return [choice for choices in choice_lists for choice in choices if choice.islower()]

    def parse_argv(self, argv: Sequence[str], log_names: Sequence[str] = ()) -> argparse.Namespace:
        """Parse `argv`, allowing options at any position and option values that start with "-".

        `log_names` are suggested for an unexpected positional argument.
        """
        tokens: list[str] = []
        for token in argv:
            option = self.options.get(tokens[-1]) if tokens else None
            if option and option.nargs is None and re.match(r"-([\d.]|inf)", token):
                tokens[-1] += f"={token}"
            else:
                tokens.append(token)
        arguments, unparsed_tokens = self.parse_known_intermixed_args(tokens)
        for token in unparsed_tokens[:1]:
            names = list(self.options) if token.startswith("-") else log_names
            matches = find_close_matches(token.partition("=")[0], names)
            suggestion = f"Did you mean {matches[0]!r}?" if matches else ""
            if os.path.isfile(token):  # noqa: PTH113
                suggestion = "For several logs, pass their directory or a quoted glob."
            self.error(f"unexpected argument {token!r}", suggestion)
        return arguments


def get_print_tensor_argparser(description: str) -> ArgumentParser:
    parser = ArgumentParser(description=description)
    add_print_tensor_arguments(parser)
    return parser


def add_print_tensor_arguments(
    parser: argparse.ArgumentParser, *, name_nargs: str | None = None
) -> None:
    """Add the arguments of `print`. `name_nargs` is the `nargs` of the tensor name."""
    add = parser.add_argument
    add("tensor_name", nargs=name_nargs, metavar="NAME[slice]", help="such as mask[0, :8]")
    add("-n", "--number", type=int, default=-1, metavar="N", help="only observation N")
    add("-r", "--ranges", default="", help="highlight values in [lo, hi] or [[lo, hi], …]")
    add(
        "-a",
        "--all",
        dest="print_all",
        action="store_true",
        help="print every value, without elision",
    )
    add("-s", "--numeric_summary", "--summary", action="store_true", help="add a numeric summary")
    add("-w", "--write_path", "--write", default="", metavar="FILE", help="save the slice as .npy")
