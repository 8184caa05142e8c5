"""Capturing every compile of a project in parallel, and scoring the link of their objects."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from ...core.advisors import get_advisor
from ...core.metadata import LINKED_SIZE, LinkRecord
from ...core.view import View
from ...errors import CaptureError, TensorLogError, UsageError, WriteError
from ...formats.manifest import FILE_NAME, get_log_path
from ...inference.saved_policy import identify_model
from ...io.loading import open_view
from ...runtime.jobs import run_jobs
from ...runtime.progress import is_in_kernel
from ...storage.atomic_output import (
    open_atomic_output,
    reserve_temporary_path,
    translate_write_errors,
)
from ...storage.streams import expand_user_path
from ...text_formatting import escape_unprintable, format_count
from ..arguments import CompilerCommand, OutputPath
from ..cache import CompileCache, compute_digest
from ..process.compilation import CaptureSettings
from ..process.linker import Linker, LinkPlan
from ..process.policies import Policy
from ..process.remark_collection import get_source_roots
from ..process.run import CaptureCallbacks
from ..process.scores import get_score_name, validate_score
from .database import CompileCommand, ModuleSelector, read_database, select_module_names
from .link_command import plan_project_link
from .log_directory import LogDirectory
from .module_capture import CaptureJob, CaptureOutcome, ModuleCapturer


class ProjectOptions(NamedTuple):
    """The arguments of `tl.capture` that apply only to a project."""

    compiler: str | PathLike[str] | None = None
    jobs: int | None = None
    resume: bool = False
    modules: ModuleSelector = None
    client: Any = None
    link: CompilerCommand | None = None
    object_directory: OutputPath = None


class CaptureInterrupt(KeyboardInterrupt):
    """An interrupt whose message reports which logs were kept."""

    def _render_traceback_(self) -> list[str]:
        """Return what IPython shows instead of a traceback. Run All still stops."""
        return [str(self)]


def capture_project(
    database: Path,
    options: ProjectOptions,
    settings: CaptureSettings,
    policy: Policy,
    out: OutputPath,
) -> View:
    """Capture the modules of `database` into `out`. Failures become problems, unless all fail."""
    if out is None:
        raise UsageError("out is required for a project.", 'Pass a directory, as in out="logs".')
    compiles = read_database(database, options.compiler)
    selected_names = select_module_names(compiles, options.modules)
    score = validate_score(settings.score)
    if options.link is not None:
        if score == "spills":
            raise UsageError('With link, score must be "size" or a function, got "spills".')
        # A score function receives the linked file, which it may execute.
        settings = settings._replace(score="size")
    cache = CompileCache() if options.link is not None or options.object_directory else None
    with _translate_write_errors(expand_user_path(out)):
        directory = LogDirectory(expand_user_path(out))
        policy, manifest_settings = _describe_settings(settings, policy, directory)
        planned_compiles = directory.plan_compiles(
            compiles, selected_names, manifest_settings, resume=options.resume
        )
        link_plan = (
            None
            if options.link is None
            else plan_project_link(options.link, database, planned_compiles)
        )
        object_paths = _plan_object_paths(options, planned_compiles)
        outcomes = _capture_modules(planned_compiles, directory, options, settings, policy, cache)
        errors = [outcome.error for outcome in outcomes if outcome.error]
        if len(errors) == len(planned_compiles):
            raise _make_all_failed_error(errors[0], options)
        directory.write_manifest()
        digests = {o.entry.module: o.output_digest for o in outcomes if not o.error}
        link, warnings = None, dict[str, str]()
        if cache:
            objects = {name: cache.get_path(digest) for name, digest in digests.items()}
            _copy_objects(objects, object_paths)
            if link_plan:
                _check_linked_modules(link_plan, outcomes, directory)
                linker = Linker(link_plan, objects, score, settings.timeout)
                link, warnings = _measure_link(linker, digests), link_plan.list_warnings()
            cache.prune()
        for outcome in outcomes:
            if not outcome.error and (link or outcome.is_reused):
                directory.store_link(outcome.entry.module, link, warnings)
    if options.resume:
        summary = _format_reuse_summary(outcomes, settings)
        print(summary, file=sys.stdout if is_in_kernel() else sys.stderr)
    view = open_view(directory.path, client=options.client)
    log_paths = {str(get_log_path(directory.path, compile.name)) for compile in planned_compiles}
    return view.with_access(
        # The directory may also contain a log from another source.
        is_trusted=all(file.path in log_paths for file in view.all_files),
        capture_callbacks=CaptureCallbacks(policy, score),
        source_roots=get_source_roots(compile.source for compile in planned_compiles),
    )


def _describe_settings(
    settings: CaptureSettings, policy: Policy, directory: LogDirectory
) -> tuple[Policy, dict[str, str]]:
    """Return the policy, named as in `directory` if it is the same model, and the settings."""
    model_settings = {"model": policy.model.identity} if policy.model else {}
    if policy.model and (existing_settings := directory.existing_settings):
        with suppress(TensorLogError):
            # Manifests of earlier releases have only the path as it was typed.
            if policy.model.identity == (
                existing_settings.get("model") or identify_model(existing_settings["policy"])
            ):
                policy = copy(policy)
                policy.name = existing_settings["policy"]
    return policy, {
        "advisor": get_advisor(settings.advisor).name,
        "policy": policy.name,
        "score": get_score_name(settings.score),
        "with_default": str(settings.with_default),
        **model_settings,
    }


def _capture_modules(
    compiles: Sequence[CompileCommand],
    directory: LogDirectory,
    options: ProjectOptions,
    settings: CaptureSettings,
    policy: Policy,
    object_cache: CompileCache | None,
) -> list[CaptureOutcome]:
    jobs = [CaptureJob(c, directory.existing_entries.get(c.name)) for c in compiles]
    path, finished_count = directory.path.absolute(), 0

    def record_outcome(_: CaptureJob, outcome: CaptureOutcome) -> None:
        nonlocal finished_count
        if outcome.is_reused or outcome.error:
            directory.record_entry(outcome.entry)
        else:
            directory.commit_log(outcome.entry, get_log_path(drafts, outcome.entry.module))
        finished_count += not outcome.error

    try:
        with reserve_temporary_path(path / FILE_NAME) as drafts:
            settings = settings._replace(quiet=True, allow_unused_advisor=True)
            return run_jobs(
                "Capturing",
                ModuleCapturer(path, drafts, settings, policy, object_cache),
                jobs,
                jobs=options.jobs,
                client=options.client,
                on_result=record_outcome,
            )
    except KeyboardInterrupt:
        message = (
            f"Interrupted with {finished_count:,} of {format_count(len(jobs), 'module')} done. "
            f"Their logs are kept in {escape_unprintable(str(directory.path))}. "
            "To continue, capture again with resume=True or --resume."
        )
    raise CaptureInterrupt(message)


def _check_linked_modules(
    plan: LinkPlan, outcomes: Sequence[CaptureOutcome], directory: LogDirectory
) -> None:
    linked_modules = plan.linked_modules
    for outcome in outcomes:
        if outcome.error and outcome.entry.module in linked_modules:
            raise CaptureError(
                f"Cannot link, because {outcome.entry.module} was not captured: "
                f"{outcome.entry.failure}.",
                f"The other logs are kept in {directory.path}. Fix it, and pass resume=True.",
            )


def _measure_link(linker: Linker, digests: Mapping[str, str]) -> LinkRecord:
    invocation, score = linker.plan.invocation, linker.score
    return LinkRecord(
        command=invocation.recorded_argv,
        working_directory=str(invocation.working_directory),
        measure=f"linked cost by {get_score_name(score)}" if callable(score) else LINKED_SIZE,
        cost=linker.measure({}).cost,
        module_count=len(digests),
        objects_digest=compute_digest(digests),
    )


def _plan_object_paths(
    options: ProjectOptions, compiles: Sequence[CompileCommand]
) -> dict[str, Path]:
    """Return the path of each module in `object_directory`. Only resuming replaces a file."""
    if not options.object_directory:
        return {}
    directory = expand_user_path(options.object_directory)
    paths = {compile.name: directory / f"{compile.name}.o" for compile in compiles}
    outputs = (compile.to_invocation().known_output for compile in compiles)
    build_outputs = {output.resolve() for output in outputs if output}
    for path in paths.values():
        if path.resolve() in build_outputs or (path.exists() and not options.resume):
            raise WriteError(
                f"{path} belongs to the build or to another capture, and was not modified.",
                "Pass another directory as object_directory.",
            )
    return paths


def _copy_objects(objects: Mapping[str, Path], destinations: Mapping[str, Path]) -> None:
    for name in objects.keys() & destinations.keys():
        with _translate_write_errors(destinations[name]):
            destinations[name].parent.mkdir(parents=True, exist_ok=True)
        with open_atomic_output(destinations[name]) as file:
            file.write(objects[name].read_bytes())


@contextmanager
def _translate_write_errors(directory: Path) -> Iterator[None]:
    """Convert only errors on paths in or above `directory`, so a policy's own errors propagate."""
    try:
        yield
    except OSError as error:
        path, directory = Path(error.filename or "").absolute(), directory.absolute()
        is_related = path.is_relative_to(directory) or directory.is_relative_to(path)
        if not (error.filename and is_related):
            raise
        with translate_write_errors(error.filename):
            raise


def _make_all_failed_error(first_error: CaptureError, options: ProjectOptions) -> CaptureError:
    next_steps = list(first_error.next_steps)
    if options.compiler is None:
        next_steps.append('To select a clang, pass compiler="clang" or --compiler clang.')
    return CaptureError(f"Every compile failed. The first: {first_error.message}", *next_steps)


def _format_reuse_summary(outcomes: Sequence[CaptureOutcome], settings: CaptureSettings) -> str:
    reused_count = sum(outcome.is_reused for outcome in outcomes)
    text = f"Reused {reused_count:,} of {format_count(len(outcomes), 'module')}."
    if callable(settings.score):
        text += " A score function is always called again."
    return text
