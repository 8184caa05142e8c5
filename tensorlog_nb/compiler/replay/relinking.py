"""Restoring the link of a capture that was made with `link=`."""

from pathlib import Path

from ...core.metadata import LINKED_SIZE, Module
from ...core.view import View
from ...errors import UsageError
from ...runtime.jobs import run_jobs
from ..cache import CompileCache, compute_digest
from ..process.linker import Linker, LinkPlan
from ..process.replay_policy import ReplayError
from .recompilation import (
    Recompiler,
    get_whole_module,
    make_invocation,
    require_trust,
    resolve_score,
)


def restore_linker(view: View, module: Module) -> tuple[Linker | None, str]:
    """Return the verified linker of `module`, if it has a link, and a digest of that link."""
    if not (link := module.details.link):
        return None, ""
    linker = getattr(view.access.capture_callbacks, "linker", None) or _build_linker(view, module)
    outcome = linker.measure({})
    # A score function may be noisy, as a run time is.
    if link.measure == LINKED_SIZE and outcome.cost != link.cost:
        raise ReplayError(
            f"The captured objects now link to {outcome.cost:,} bytes, expected {link.cost:,}.",
            "The linker or another input of the link has changed. Capture again with resume=True.",
        )
    return linker, compute_digest(link, outcome.output_digest, linker.objects)


def _build_linker(view: View, module: Module) -> Linker:
    link, cache = module.details.link, CompileCache()
    assert link
    all_modules = view.metadata.modules
    file_numbers = {
        m.name: number for number, m in enumerate(all_modules) if m.details.link == link
    }
    if len(file_numbers) != link.module_count:
        raise UsageError(
            f"The log contains {len(file_numbers):,} of the {link.module_count:,} modules of its "
            "link, so the linked file cannot be measured.",
            "Load the whole capture directory, and select from that log.",
        )
    modules = [all_modules[number] for number in file_numbers.values()]
    require_trust(view, modules)
    digests = {module.name: module.details.output_digest for module in modules}
    uncached_recompilers = [
        Recompiler.from_view(get_whole_module(view, file_numbers[name]))
        for name, digest in digests.items()
        if not cache.touch_entry(digest)
    ]
    run_jobs(
        "Rebuilding objects",
        _rebuild_object,
        uncached_recompilers,
        client=view.access.executor.client,
    )
    plan = LinkPlan(link.command, Path(link.working_directory), list(map(make_invocation, modules)))
    score_name = link.measure.removeprefix("linked cost by ") + "()"
    score = resolve_score(view, "size" if link.measure == LINKED_SIZE else score_name)
    return Linker(plan, {name: cache.get_path(digest) for name, digest in digests.items()}, score)


def _rebuild_object(recompiler: Recompiler) -> None:
    policy, cache = recompiler.output_policy, recompiler.cache
    recompiler.check_reproduced(policy, outcome := recompiler.measure(policy, keep_object=True))
    # An object that embeds its own path has a new digest each time.
    if outcome.output_digest != (recorded_digest := recompiler.recorded.output_digest):
        cache.store(recorded_digest, cache.get_path(outcome.output_digest).read_bytes())
