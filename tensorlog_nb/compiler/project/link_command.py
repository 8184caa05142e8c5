"""The `link` argument of a capture, in the forms in which build systems print it."""

import os
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from ...errors import UsageError
from ...storage.streams import expand_user_path, read_small_file
from ..arguments import CompilerCommand
from ..process.channel import parse_command, split_command
from ..process.linker import LinkPlan, plan_link
from .database import MAX_BYTES, CompileCommand

# The lookahead excludes a command whose last option names such a file.
_LINK_FILE = re.compile(r"(?!.* -[oWX]).*link\.txt")
_SHELL_OPERATOR = re.compile(r"&&|\|\|?|;|\d?[<>].*")


def plan_project_link(
    link: CompilerCommand, database: Path, compiles: Sequence[CompileCommand]
) -> LinkPlan:
    """Return the plan of `link`, which is a command or the path of CMake's link.txt."""
    directories = [database.absolute().parent, Path.cwd(), *(c.working_directory for c in compiles)]
    # Ninja prints `: && COMMAND && :`, and make prints `cd DIRECTORY && COMMAND`.
    groups = groupby(_read_arguments(link), lambda argument: argument == "&&")
    commands = [list(group) for is_separator, group in groups if not is_separator]
    commands = [command for command in commands if command != [":"]]
    if len(commands) > 1 and commands[0][0] == "cd" and len(commands[0]) == 2:
        directories = [expand_user_path(commands.pop(0)[1]).absolute()]
    operators = [arg for command in commands for arg in command if _SHELL_OPERATOR.fullmatch(arg)]
    if len(commands) != 1 or operators:
        raise UsageError(
            f"link must be one command, but it contains {(operators or ['&&'])[0]}.",
            "No shell runs it. Pass only the command that runs the linker.",
        )
    return plan_link(parse_command(commands[0]), directories, [c.to_invocation() for c in compiles])


def _read_arguments(link: CompilerCommand) -> list[str]:
    if not (isinstance(link, str | os.PathLike) and _LINK_FILE.fullmatch(os.fspath(link))):
        return split_command(link)
    lines = os.fsdecode(read_small_file(expand_user_path(link), MAX_BYTES)).strip().splitlines()
    if len(lines) != 1:
        raise UsageError(
            f"{link} must contain one command, got {len(lines)} lines.",
            "Pass the link.txt of an executable or of a shared library.",
        )
    return split_command(lines[0])
