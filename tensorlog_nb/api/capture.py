"""Capturing logs from a stock compiler, and from one that uses ML-Compiler-Bridge."""

from collections.abc import Callable
from os import PathLike
from typing import TYPE_CHECKING, Any

from ..compiler.arguments import CompilerCommand, OutputPath, PolicyArgument, ScoreArgument
from ..errors import UsageError
from .log import Log, publish_log

if TYPE_CHECKING:
    from ..compiler.process.run import Run
    from ..compiler.project.database import ModuleSelector
    from ..core.observation import Observation


def capture(
    command: CompilerCommand,
    advisor: str = "inline",
    *,
    policy: PolicyArgument = None,
    out: OutputPath = None,
    score: ScoreArgument = None,
    timeout: float | None = None,
    with_default: bool = True,
    jobs: int | None = None,
    resume: bool = False,
    compiler: str | PathLike[str] | None = None,
    modules: ModuleSelector = None,
    client: Any = None,
    link: CompilerCommand | None = None,
    object_directory: OutputPath = None,
) -> Log:
    """Run clang, opt, llc or lld with `policy` as its advisor, and return the log of its decisions.

    `command` is a list of arguments, or a string that is split into them. `advisor` is "inline",
    "evict" or "priority". `policy` is a function of the observation, the name of a built-in, the
    path of a saved model, or a log to replay; by default, the compiler's heuristic decides. `score`
    is "size", "spills", or a function from the output path to a cost or to a cost per function. The
    log atomically replaces any log at `out`. The compiler is terminated after `timeout` seconds.
    With `with_default`, the inliner also reports its default action.

    `command` may also be a project: a compile_commands.json, an ml-compiler-opt corpus, or the
    directory of either. `out` is then a directory with a log for each module, or for the `modules`
    that a name, a glob, a list or a function selects. `jobs` compiles run in parallel, locally or
    on the workers of a Dask `client`, with `compiler` replacing the project's. `resume` reuses each
    log that is up to date. `link` is the project's link command or CMake's link.txt. It is run on
    the captured objects, and the linked file is scored. `object_directory` keeps the objects.

    >>> command = ["clang-22", "-Oz", "-c", tl.sample("kernels.cpp")]
    >>> log = tl.capture(command, policy="never", score="size")
    >>> log.metadata.policy, log.metadata.scoring.measure
    ('never', 'size')
    """
    from ..compiler.process.channel import parse_command
    from ..compiler.process.compilation import CaptureSettings
    from ..compiler.process.invocation import Invocation
    from ..compiler.process.policies import resolve_policy
    from ..compiler.process.run import capture_module
    from ..compiler.project.capture import ProjectOptions, capture_project
    from ..compiler.project.database import find_database

    resolved_policy = resolve_policy(advisor, policy, with_default=with_default)
    settings = CaptureSettings(advisor, score, timeout, with_default)
    options = ProjectOptions(compiler, jobs, resume, modules, client, link, object_directory)
    if database := find_database(command):
        return publish_log(capture_project(database, options, settings, resolved_policy, out))
    defaults = ProjectOptions._field_defaults
    if names := [name for name, value in options._asdict().items() if value is not defaults[name]]:
        raise UsageError(
            f"Only a project accepts {' and '.join(names)}, but command is a single compile.",
            "Pass the path of a compile_commands.json or of a corpus as command.",
        )
    return publish_log(
        capture_module(Invocation(parse_command(command)), resolved_policy, settings, out)
    )


def step_through(
    command: CompilerCommand,
    advisor: str = "inline",
    *,
    out: OutputPath = None,
    score: ScoreArgument = None,
    with_default: bool = True,
) -> Run[Log]:
    """Start a compile that pauses at each decision, and return its `Run`.

    The arguments are those of `capture`. In a notebook the run has a button for each choice, and
    running the cell again stops the run that it showed before.

    >>> with tl.step_through(["clang-22", "-Oz", "-c", tl.sample("kernels.cpp")]) as run:
    ...     run.decide(True)
    ...     log = run.finish("default")
    >>> run.outcome, log.metadata.whole
    ('finished', True)
    """
    from ..compiler.process.channel import parse_command
    from ..compiler.process.compilation import CaptureSettings
    from ..compiler.process.invocation import Invocation
    from ..compiler.replay.stepping import start_manual_run

    settings = CaptureSettings(advisor, score, None, with_default)
    run = start_manual_run(Invocation(parse_command(command)), settings, out)
    run.log_factory = Log
    return run


def capture_bridge(
    command: CompilerCommand,
    policy: Callable[[Observation], Any],
    *,
    out: OutputPath = None,
    base: OutputPath = None,
    timeout: float | None = None,
) -> Log:
    """Serve the pipes of a compiler that uses ML-Compiler-Bridge, and return its messages.

    `{base}` in `command` is replaced by the base name of the pipes, unless `base` sets that name.
    `policy` maps each message to the reply, which is a number or an array. The messages are saved
    at `out`, and the compiler is terminated after `timeout` seconds.

    >>> compiler = ["sh", "-c", 'cat "$0" > {base}.out', tl.sample("bridge")]
    >>> len(tl.capture_bridge(compiler, lambda message: len(message["edges"])))
    40
    """
    from ..compiler.process.bridge import serve_bridge

    return publish_log(serve_bridge(command, policy, out, base, timeout))
