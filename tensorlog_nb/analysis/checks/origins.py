"""Checks that depend on the producer of a log: its compiler, its recorder, or several of them."""

from collections.abc import Iterator

from ...core.advisors import get_roles
from ...core.advisors.growth_limit import format_stop_warnings
from ...core.metadata import MIXED_MEASURE
from ...core.skipped import SkippedData
from ...core.trail import Recorder, SkipEvent
from ...core.view import View
from ...formats.stored_metadata import NO_VALUES_WARNING, RING_BUFFER_WARNING
from ...formats.trail import UNFINISHED_WARNING
from ...stats.sketches import compute_sketches
from ...text_formatting import format_list
from .findings import Finding, Severity


def get_python_recorders(view: View) -> list[str]:
    """Return which of tl.Writer and tl.watch wrote the log, or [] unless they wrote every file."""
    titles = {Recorder.WRITER.value: "tl.Writer", Recorder.WATCH.value: "tl.watch"}
    recorders = [titles.get(module.details.recorder, "") for module in view.metadata.modules]
    return list(dict.fromkeys(recorders)) if all(recorders) else []


def check_compiler_faults(view: View) -> Iterator[Finding]:
    extents = {key: sketch.extent for key, sketch in compute_sketches(view).items()}
    for kind, title, explanation, features in get_roles(view).advisor.find_faults(extents):
        yield Finding(Severity.ERROR, kind, title, explanation, view, features)


def check_recorded_warnings(view: View) -> Iterator[Finding]:
    warnings, roles = dict(view.metadata.warnings), get_roles(view)
    if len(advisors := [advisor.title for advisor in roles.advisors]) > 1:
        warnings["Logs of several advisors are mixed"] = (
            f"They come from the {' and the '.join(advisors)}. Action statistics cover only "
            f"the {advisors[0]}. For another advisor's, select its observations."
        )
    if roles.scoring.measure == MIXED_MEASURE:
        warnings["Scores of several kinds are mixed"] = (
            "The scores of the files do not all have the same measure. "
            "For score statistics, select or load the files of one measure."
        )
    if _is_empty_watch_log(view):
        warnings["No call of the model was recorded"] = "Call the model inside the with block."
    if any(module.whole is False for module in view.modules):
        warnings[UNFINISHED_WARNING] = "It was stopped or is still running, so its log is partial."
    for title, explanation in warnings.items():
        kind = "unfinished" if title == UNFINISHED_WARNING else "caution"
        yield Finding(Severity.WARNING, kind, title, explanation, view)
    for title, explanation in format_stop_warnings(view).items():
        yield Finding(Severity.WARNING, "growth-limit", title, explanation, view)


def find_unrecorded_data(view: View) -> Iterator[SkippedData]:
    """Yield the data that the log's producer saw or should have seen, but did not record."""
    if RING_BUFFER_WARNING in view.metadata.warnings:
        yield SkippedData("observations", "start of the dump", "may have left the circular buffer")
    if NO_VALUES_WARNING in view.metadata.warnings:
        count_suffixes = ".nans", ".any_non_finite"
        if not any(name.endswith(count_suffixes) for name in view.select_all().features):
            yield SkippedData("observations", "op outputs", "no values or NaN counts were recorded")
    details = [m.details for m in view.metadata.modules if m.details.recorder == Recorder.WATCH]
    if Recorder.WATCH in view.recorders:
        # A skipped tensor has one event, at its first step, which may be outside the selection.
        skips = {e.name: e.reason for e in view.trail.events if isinstance(e, SkipEvent)}
        yield from (SkippedData("tensor", name, reason) for name, reason in skips.items())
    elif _is_empty_watch_log(view):
        yield SkippedData("observations", "all steps", "no call of the model was recorded")
    elif details:
        yield SkippedData("file", "trail", "missing, so origins and skipped tensors are unknown")
    ranks = {entry.rank for entry in details}
    world_size = max((entry.world_size for entry in details), default=1)
    if missing_count := world_size - len(ranks.intersection(range(world_size)) or {0}):
        examples = [str(rank) for rank in range(len(ranks) + 8) if rank not in ranks]
        name = f"rank {format_list(examples[:missing_count], missing_count)}"
        yield SkippedData("file", name, f"not loaded; the run has {world_size:,} ranks")


def _is_empty_watch_log(view: View) -> bool:
    return not view.total_length and get_python_recorders(view) == ["tl.watch"]
