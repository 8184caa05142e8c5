"""Parse a command line, run the command and apply the output options."""

from argparse import Namespace
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from ..analysis.coverage import Verdict
from ..arrays.result import Displayable
from ..core.skipped import SkippedData
from ..errors import UnknownNameError, UsageError
from ..render.display import RenderedOutput, render_elements, render_text
from ..render.elements import Hints, Line, Listing, Span, Table, render_note
from .arguments import ArgumentParser
from .command import Command, CommandRequest, CommandResult, ExitStatus, format_json
from .commands import COMMANDS

if TYPE_CHECKING:
    from .session import NotebookSession

HELP_TOKENS = ("help", "-h", "--help")


def run_command(
    argv: Sequence[str], session: NotebookSession | None
) -> tuple[CommandResult, CommandRequest]:
    request = CommandRequest(Namespace(), session)
    if not argv or argv[0].lower() in HELP_TOKENS:
        return CommandResult(_render_help(argv[1:2], session)), request
    own_argv = list(takewhile(lambda token: token != "--", argv))
    if {"-h", "--help"} & set(own_argv):
        return CommandResult(_render_help(argv[:1], session)), request
    command = _get_command(argv[0])
    if command.name not in get_available_commands(session):
        raise UsageError(
            f"{command.name} is only available in IPython, as %tensorlog {command.name}."
        )
    request.arguments = _parse_arguments(
        command, own_argv[1:] if command.takes_program_argv else argv[1:], session
    )
    request.program_argv = argv[len(own_argv) + 1 :]
    result = _apply_coverage(command.run(request))
    if report_path := getattr(request.arguments, "report", None):
        _save_report(result, request, report_path)
    if result.get_json_data and request.arguments.json:
        result = replace(result, output=iter([format_json(result.get_json_data()), "\n"]))
    return result if session else _remove_python_hints(result), request


def iter_output_text(result: CommandResult, *, use_color: bool = False) -> Iterable[str]:
    if isinstance(result.output, Displayable):
        return [render_text(result.output, use_color=use_color), "\n"]
    return result.output or []


def get_available_commands(session: NotebookSession | None) -> dict[str, Command]:
    return {
        name: command
        for name, command in COMMANDS.items()
        if session or command.is_available_in_shell
    }


def build_parser(command: Command, session: NotebookSession | None) -> ArgumentParser:
    parser = ArgumentParser(
        f"{_get_program_name(session)} {command.name}", description=command.summary
    )
    if command.takes_log and not session:
        parser.add_argument(
            "log", metavar="FILE", help="a log, a directory, a quoted glob, or - for stdin"
        )
    command.add_arguments(parser)
    if command.takes_log:
        # Fix the usage line now, so that it lists only the command-specific options.
        parser.usage = parser.format_usage().removeprefix("usage: ").replace("%", "%%").rstrip()
        add = parser.add_argument_group("common options").add_argument
        if session:
            add("--log", help="a variable or path; defaults to the last loaded log")
        add("-c", "--context", metavar="NAME", help="only this context, raw or demangled")
        add("--where", metavar="QUERY", help="only the observations that match QUERY")
        for role in "action", "default", "mask":
            add(f"--{role}", metavar="NAME", help=f"the feature that has the {role} role")
        add("--keys", metavar="FILE", action="append", help="record names or a performance file")
        add("--remarks", metavar="FILE", help="clang's remarks for the same compilation")
        add("--root", metavar="DIRECTORY", help="allow reading source files under DIRECTORY")
        add("--with-policy", metavar="POLICY", help="add its actions as the column 'policy'")
        add("--json", action="store_true", help="print JSON")
        add("--report", metavar="FILE", help="also save the result as an HTML report")
    return parser


def _save_report(result: CommandResult, request: CommandRequest, path: str) -> None:
    from ..render.report import save_report

    if result.report_content is None:
        raise UsageError(f"Cannot write --report {path}: this command has no displayable result.")
    save_report(result.report_content, path, request.protected_paths)


def _remove_python_hints(result: CommandResult) -> CommandResult:
    """Remove a result's Python hints. Hints in a `RenderedOutput` are for the shell, and remain."""
    if not isinstance(result.output, Displayable) or isinstance(result.output, RenderedOutput):
        return result
    elements = [
        element for element in render_elements(result.output) if not isinstance(element, Hints)
    ]
    return replace(result, output=RenderedOutput(elements), report_source=result.report_content)


def _get_command(name: str) -> Command:
    if name.lower() not in COMMANDS:
        raise UnknownNameError.from_known_names("command", name, COMMANDS)
    return COMMANDS[name.lower()]


def _parse_arguments(
    command: Command, argv: Sequence[str], session: NotebookSession | None
) -> Namespace:
    parser = build_parser(command, session)
    if session and command.takes_log and argv and session.is_log_name(argv[0]):
        # The first argument may be the log, as in the shell, unless the command requires it.
        with suppress(UsageError):
            return parser.parse_argv([f"--log={argv[0]}", *argv[1:]])
    return parser.parse_argv(argv, session.list_log_variables() if session else ())


def _render_help(names: Sequence[str], session: NotebookSession | None) -> RenderedOutput:
    if names:
        text = build_parser(_get_command(names[0]), session).format_help()
        return RenderedOutput([Listing([[line] for line in text.splitlines()])])
    rows: list[list[Line]] = [
        [[Span(name, "name strong")], [command.summary]]
        for name, command in get_available_commands(session).items()
    ]
    program = _get_program_name(session)
    usage = f"{program} COMMAND [LOG] … [> FILE]" if session else f"{program} COMMAND FILE …"
    return RenderedOutput(
        [
            Listing([[f"usage: {usage}"]]),
            Table(["command", ""], rows, can_truncate_last=True),
            render_note(f"{program} help COMMAND lists a command's options."),
        ]
    )


def _get_program_name(session: NotebookSession | None) -> str:
    return "%tensorlog" if session else "tensorlog"


def _apply_coverage(result: CommandResult) -> CommandResult:
    """Add a verdict's skipped data to its JSON, and replace a successful exit status."""
    verdict, get_json_data = result.report_content, result.get_json_data
    if not (isinstance(verdict, Verdict) and get_json_data):
        return result
    skipped_data = verdict.skipped
    return replace(
        result,
        get_json_data=lambda: _add_skipped_data(get_json_data(), skipped_data),
        status=result.status or (ExitStatus.CORRUPT_LOG if skipped_data else ExitStatus.SUCCESS),
    )


def _add_skipped_data(data: Any, skipped_data: Sequence[SkippedData]) -> Any:
    if isinstance(data, dict):
        return data | {"skipped": [entry._asdict() for entry in skipped_data]}
    # `check` prints a list of findings, so each entry also has the keys of a finding.
    return data + [
        {
            "kind": "skipped",
            "severity": "warning",
            "title": f"{entry.name} was skipped",
            "explanation": entry.reason,
            "features": [entry.name] if entry.kind == "tensor" else [],
            "observations": 0,
            "skipped": entry._asdict(),
        }
        for entry in skipped_data
    ]
