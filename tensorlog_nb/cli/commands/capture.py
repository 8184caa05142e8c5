"""`capture`: record a log from an unmodified compiler."""

from argparse import ArgumentParser
from typing import TYPE_CHECKING

from ...api.capture import capture, step_through
from ...core.view import get_view
from ...errors import UsageError
from ...render.display import RenderedOutput
from ...render.elements import Hints
from ...render.results.overview import render_overview
from ..command import Command, CommandRequest, CommandResult

if TYPE_CHECKING:
    from ..session import NotebookSession


def _add_capture_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION …] -- COMPILER ARGUMENT …\n       %(prog)s [OPTION …] PROJECT"
    add = parser.add_argument
    add("database", nargs="?", metavar="PROJECT", help="a compile_commands.json or a corpus")
    add("--advisor", default="inline", choices=["inline", "evict", "priority"], type=str.lower)
    add(
        "--policy",
        help="a built-in, model or module:function; in a notebook a variable, or by-hand",
    )
    add("-o", "--out", metavar="FILE", help="the output log, or a project's log directory")
    add("--score", choices=["size", "spills"], type=str.lower, help="the cost to record")
    add("--timeout", type=float, metavar="SECONDS", help="kill the compiler after SECONDS")
    add = parser.add_argument_group("project options").add_argument
    add("-j", "--jobs", type=int, metavar="N", help="parallel jobs; defaults to the core count")
    add("--resume", action="store_true", help="reuse logs that are up to date")
    add("--module", action="append", metavar="GLOB", help="only matching modules; repeatable")
    add("--compiler", metavar="FILE", help="override the project's compiler")
    add("--link", metavar="COMMAND", help="the quoted link command, or its link.txt")
    add("--object-directory", metavar="DIRECTORY", help="keep the captured objects there")


def _run_capture(request: CommandRequest) -> CommandResult:
    from ...compiler.project.database import find_database

    arguments, session = request.arguments, request.session
    command = request.program_argv or ([arguments.database] if arguments.database else [])
    is_project = bool(find_database(command))
    if bool(request.program_argv) == bool(arguments.database) or not (
        request.program_argv or is_project
    ):
        raise UsageError("Expected a PROJECT, or a command after --: capture -- clang -Oz -c a.c")
    if session and not is_project and arguments.policy == "by-hand":
        return _start_interactive_capture(request, session)
    default_output = (
        f"{arguments.advisor}-logs"
        if is_project
        else None
        if session
        else f"{arguments.advisor}.log"
    )
    output_path = arguments.out or default_output
    log = capture(
        command,
        arguments.advisor,
        policy=request.resolve_policy(arguments.policy),
        out=output_path,
        score=arguments.score,
        timeout=arguments.timeout,
        jobs=arguments.jobs,
        resume=arguments.resume,
        compiler=arguments.compiler,
        modules=arguments.module,
        link=arguments.link,
        object_directory=arguments.object_directory,
    )
    request.opened_logs.append(log)
    return CommandResult(
        log
        if session
        else RenderedOutput(render_overview(get_view(log), Hints("Saved as", [str(output_path)])))
    )


def _start_interactive_capture(request: CommandRequest, session: NotebookSession) -> CommandResult:
    arguments = request.arguments
    run = step_through(
        request.program_argv, arguments.advisor, out=arguments.out, score=arguments.score
    )

    def set_last_log_if_ended() -> None:
        if run.outcome != "paused":
            session.set_last_log(run.log)

    set_last_log_if_ended()
    run.listeners.append(set_last_log_if_ended)
    name = session.bind_variable("run", run)
    text = f"The variable `{name}` is this compilation, and `{name}.log` contains its decisions.\n"
    return CommandResult(iter([text]), return_value=run)


CAPTURE = Command(
    "capture",
    "record the decisions of an unmodified clang, opt, llc or lld",
    _run_capture,
    _add_capture_arguments,
    takes_log=False,
    takes_program_argv=True,
)
