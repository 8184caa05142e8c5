"""Match remarks to observations.

Both are in decision order, but an always-inline call adds a remark that repeats the preceding
features, and features need not be unique. So runs of equal features are paired, and within a run a
remark is assigned only if the match is unambiguous.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, starmap
from operator import itemgetter
from os import PathLike
from typing import Any

import numpy as np

from ..core.advisors import get_roles, growth_limit
from ..core.advisors.inliner import CALLEE_BLOCK_COUNT, INLINER
from ..core.trail import (
    InliningEvent,
    LazyTrail,
    Location,
    Recorder,
    SourceFileInfo,
    TraceEvent,
    Trail,
)
from ..core.view import View
from ..errors import DamagedLogError, TensorLogError, UsageError
from ..storage.streams import expand_user_path
from ..text_formatting import format_count, format_list, truncate_text
from .remarks import REMARK_FLAGS, read_remarks

type Remark = Mapping[str, str]
type FeatureRun = tuple[tuple[int, ...], list[Any]]

# The typo in the last name is LLVM's.
IS_INLINED_BY_REMARK = {"InliningSuccess": True, "InliningSuccessWithCalleeDeleted": True}
IS_INLINED_BY_REMARK |= {"InliningAttemptedAndUnsuccessful": False, "IniningNotAttempted": False}


def attach_remarks(view: View, path: str | PathLike[str]) -> View:
    whole_view = view.select_all()
    if not get_roles(whole_view).advisor.remarks_pass:
        raise UsageError(
            "with_remarks requires a log of the inliner, and this log has other features."
        )
    # Past the growth limit, calls are rejected without asking the advisor.
    remarks = [remark for remark in read_remarks(path) if remark.get("Name") != growth_limit.REMARK]
    if len(whole_view) and not remarks:
        raise UsageError(
            f"{path} has no remark of the ML inliner.", f"Compile with {REMARK_FLAGS}."
        )
    try:
        events = list(starmap(_to_event, enumerate(align_remarks(whole_view, remarks, str(path)))))
    except TensorLogError:
        raise
    except (KeyError, ValueError) as error:
        reason = truncate_text(str(error))
        raise DamagedLogError(
            f"{path} has a remark that is truncated or corrupt: {reason}."
        ) from None
    file = expand_user_path(path).absolute()
    paths = {frame.path for event in events for frame in event.stack} - {""}
    modified_at, directory = file.stat().st_mtime, str(file.parent)
    trail = Trail(
        events,
        [],
        {
            name: SourceFileInfo(name, recorded_at=modified_at, base_directory=directory)
            for name in paths
        },
    )
    return view.with_log_index(lazy_trail=LazyTrail.from_trail(trail, Recorder.REMARKS))


def align_remarks(view: View, remarks: Sequence[Remark], file_name: str) -> Iterator[Remark | None]:
    """Yield the remark of each observation, or None where several match."""
    if not len(view):
        return
    names = [n for n, spec in view.features.items() if spec.size == 1 and n in remarks[0]]
    # Older LLVMs overwrite this one in their remarks, whereas a capture logs its true value.
    names = [feature for feature in names if feature != CALLEE_BLOCK_COUNT]
    if not INLINER.signature <= set(names):
        raise _make_mismatch_error(file_name, "its remarks lack the log's features")
    action = [INLINER.action] if INLINER.action in view else []
    columns = view.read([*names, *action])
    vectors = map(tuple, np.column_stack([columns[n].ravel() for n in names]).tolist())
    actions = (columns[action[0]].ravel() != 0).tolist() if action else [None] * len(view)
    logged_runs = _group_runs(zip(vectors, actions, strict=True))
    keyed_remarks = ((tuple(map(int, itemgetter(*names)(remark))), remark) for remark in remarks)
    # Before the first decision, an always-inline call shows features that were never set.
    remark_runs = _group_runs(pair for pair in keyed_remarks if any(pair[0]))
    _check_features(logged_runs, remark_runs, names, file_name)
    if len(remark_runs) > len(logged_runs) and not view.problems:
        raise _make_mismatch_error(
            file_name, f"it continues after the log's {format_count(len(view), 'observation')}"
        )
    row = 0
    for number, (_, run_actions) in enumerate(logged_runs):
        run = remark_runs[number][1] if number < len(remark_runs) else []
        if run and view.problems and number == len(logged_runs) - 1:
            # The log is truncated here, so the length of this run is unknown.
            run_remarks: list[Remark | None] | None = [run[0], *[None] * (len(run_actions) - 1)]
        else:
            run_remarks = _align_run(run_actions, run)
        if run_remarks is None:
            raise _make_mismatch_error(
                file_name, f"no remark matches the decisions from observation {row:,} on"
            )
        yield from run_remarks
        row += len(run_actions)


def _group_runs(pairs: Iterator[tuple[tuple[int, ...], Any]]) -> list[FeatureRun]:
    return [(key, [item for _, item in group]) for key, group in groupby(pairs, itemgetter(0))]


def _check_features(
    logged_runs: list[FeatureRun], remark_runs: list[FeatureRun], names: list[str], file_name: str
) -> None:
    row = 0
    for (logged_vector, run_actions), (remark_vector, _) in zip(
        logged_runs, remark_runs, strict=False
    ):
        if logged_vector != remark_vector:
            differing_names = [
                n for n, a, b in zip(names, logged_vector, remark_vector, strict=True) if a != b
            ]
            raise _make_mismatch_error(
                file_name, f"observation {row:,} differs in {format_list(differing_names, limit=3)}"
            )
        row += len(run_actions)


def _align_run(actions: list[bool | None], run: list[Remark]) -> list[Remark | None] | None:
    """Return the remark of each action, or None if the run cannot match `actions`.

    The first remark and every rejection are decisions. Any other may be an always-inline call.
    """
    if len(run) < len(actions) or actions[0] not in (None, _is_inlining_recommended(run[0])):
        return None
    (first, *later_remarks), later_actions = run, actions[1:]
    rejections = [remark for remark in later_remarks if not _is_inlining_recommended(remark)]
    if actions[0] is None:
        if len(rejections) > len(later_actions):
            return None
        candidates = (
            remarks for remarks in (later_remarks, rejections) if len(remarks) == len(later_actions)
        )
        return [first, *next(candidates, [None] * len(later_actions))]
    needed_counts = _count_between_rejections(later_actions)
    available_counts = _count_between_rejections(list(map(_is_inlining_recommended, later_remarks)))
    if len(needed_counts) != len(available_counts) or any(
        map(int.__gt__, needed_counts, available_counts, strict=False)
    ):
        return None
    matches: list[Remark | None] = [first]
    start = 0
    for needed_count, available_count in zip(needed_counts, available_counts, strict=True):
        matches += (
            later_remarks[start : start + needed_count]
            if needed_count == available_count
            else [None] * needed_count
        )
        matches += later_remarks[start + available_count : start + available_count + 1]
        start += available_count + 1
    return matches


def _count_between_rejections(actions: Sequence[bool | None]) -> list[int]:
    return [len(inlined_run) for inlined_run in bytes(map(bool, actions)).split(b"\0")]


def _is_inlining_recommended(remark: Remark) -> bool:
    return remark["ShouldInline"] == "true"


def _to_event(row: int, remark: Remark | None) -> TraceEvent:
    if remark is None:
        return InliningEvent(row, "", (), ambiguous=True)
    if not 0 <= (line := int(remark.get("Line", 0))) < 2**32:
        raise ValueError(f"line {line} is out of range")
    location = Location(remark.get("File", ""), line, remark["Function"])
    return InliningEvent(
        row, remark["Callee"], (location,), inlined=IS_INLINED_BY_REMARK[remark["Name"]]
    )


def _make_mismatch_error(file_name: str, reason: str) -> UsageError:
    return UsageError(
        f"{file_name} is not from the compile that made this log: {reason}.",
        "tl.capture records both in one run.",
    )
