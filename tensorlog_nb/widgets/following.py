"""State transitions for following a file that is being appended to or rewritten."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NoReturn

from ..analysis.checks import get_serious_findings
from ..core.view import View, cache_per_view
from ..errors import TensorLogError, UsageError
from ..io.refresh import RefreshResult
from ..render.elements import Element, Line, Notice, Span
from ..render.results.findings import render_finding_notices
from ..stats.layers import get_summarized_tensors
from ..stats.non_finite import find_non_finite_positions
from .selection import Selection
from .state import BrowserState, has_large_observations

_NON_FINITE_KINDS = ("first-nan", "nan", "inf")


def can_follow(view: View) -> bool:
    files = view.all_files
    return (
        view.is_whole and len(files) == len(files[0].real_paths) == 1 and not files[0].compression
    )


def apply_refresh(state: BrowserState, refresh: RefreshResult) -> BrowserState:
    """Switch to the refreshed view, keeping every filter, and staying at the end if there."""
    view, filters = refresh.view, dict(state.selection.filters)
    if refresh.is_new_run and "python" in filters:
        filters["python"] = filters["python"]._replace(find_indices=_reject_stale_selection)
    can_scan = not has_large_observations(view)
    new_state = replace(
        state.replace_selection(Selection.from_filters(view, filters)),
        # A writer may compress its log when it closes.
        is_following=can_follow(view),
        has_statistics=state.has_statistics and can_scan,
        has_non_finite_marks=state.has_non_finite_marks and can_scan,
    )
    if refresh.is_new_run:
        text = f"This is the new run, first read at {time.strftime('%H:%M:%S')}."
        new_state = replace(
            new_state,
            origin=view,
            restart_notice=Notice("info", "The job was restarted.", text),
            page=0,
            pinned=None,
            what_if=None,
            annotation=None,
        )
    if state.is_at_end:
        new_state = new_state.go_to_rank(len(new_state.selection))
    return new_state.fill_defaults()


def _reject_stale_selection(view: View) -> NoReturn:
    raise UsageError("It selects observations of the previous run.")


def render_filter_errors(selection: Selection) -> Iterator[Notice]:
    """Yield a notice for each filter that is kept but has no effect."""
    for kind, match in selection.matches.items():
        label = selection.filters[kind].label
        if not len(selection.view):
            yield Notice("info", f"The filter ‹{label}› is kept", "for new observations.")
        elif isinstance(match, TensorLogError):
            yield Notice("warning", f"The filter ‹{label}› is not applied.", str(match))


@cache_per_view
def render_non_finite_findings(view: View) -> list[Element]:
    """Render the finding about the first NaN or infinity, if the log has one."""
    # A watch log has large observations only when it stores the tensors of a NaN's step.
    can_scan = not has_large_observations(view) or get_summarized_tensors(view)
    if not (can_scan and len(find_non_finite_positions(view))):
        return []
    findings = [
        finding for finding in get_serious_findings(view) if finding.kind in _NON_FINITE_KINDS
    ]
    return render_finding_notices(findings, len(findings))


def set_read_error(state: BrowserState, error: Exception | None) -> BrowserState:
    """Set or clear the notice. Polling continues, since a restarted job recreates its file."""
    notice = Notice("warning", "Waiting for the file.", str(error)) if error else None
    return state if notice == state.read_error_notice else replace(state, read_error_notice=notice)


def render_follow_status(state: BrowserState) -> list[Line]:
    if not state.is_following:
        return []
    return [
        [Span("following" if state.is_at_end else "following; End goes to the newest", "muted")]
    ]
