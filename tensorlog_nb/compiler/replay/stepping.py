"""Runs that the user steps through: starting one, and finding the call that it is waiting on."""

from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ...core.observation import Observation
from ...core.view import View
from ...runtime.progress import get_running_shell
from ...storage.streams import expand_user_path
from ..arguments import OutputPath
from ..cache import CompileCache
from ..process.compilation import CaptureSettings
from ..process.invocation import Invocation
from ..process.replay_policy import RecordedDecisions, ReplayBranch
from ..process.run import MANUAL_POLICY, Run
from .continuation import get_fallback_policy
from .recompilation import CompileOutcome, Recompiler


class _RunOrigin(NamedTuple):
    target: tuple[object, Path | None]
    """The output path, or else the command, and the log path."""
    cell_id: str | None
    execution_id: str | None

    def is_repeat_of(self, other: _RunOrigin) -> bool:
        is_same_cell = self.cell_id is not None and self.cell_id == other.cell_id
        is_rerun = is_same_cell and self.execution_id != other.execution_id
        return is_rerun or self.target == other.target


_origins_by_run: WeakKeyDictionary[Run, _RunOrigin] = WeakKeyDictionary()
_lookahead_views: WeakKeyDictionary[Run, View] = WeakKeyDictionary()


def start_manual_run(invocation: Invocation, settings: CaptureSettings, out: OutputPath) -> Run:
    """Start a run, and stop any displayed run that an earlier execution of the cell started."""
    request = getattr(get_running_shell(), "parent_header", None) or {}
    log_path = expand_user_path(out).absolute() if out else None
    origin = _RunOrigin(
        (invocation.known_output or invocation.recorded_argv, log_path),
        request.get("metadata", {}).get("cellId"),
        request.get("header", {}).get("msg_id"),
    )
    for run, other_origin in list(_origins_by_run.items()):
        # A panel keeps its run alive. Any other run ends when it is garbage collected.
        if run.listeners and origin.is_repeat_of(other_origin):
            run.stop()
    run = Run(invocation, MANUAL_POLICY, settings, out)
    run.awaited_call = find_pending_call
    _origins_by_run[run] = origin
    return run


def find_pending_call(run: Run) -> Observation | None:
    """Return the pending inlining decision of `run`, with its `caller`, `callee` and `location`.

    LLVM names a call only after it is decided, so a second compile runs ahead. Its log is reused
    while the user takes the same actions.
    """
    if run.observation is None or not run.advisor.remarks_pass:
        return None
    view, advisor = run.view, run.advisor
    module, lookahead = view.modules[0], _lookahead_views.get(run)
    decisions = RecordedDecisions.from_view(view, module.name, advisor, advisor.action)
    if (
        lookahead is None
        or lookahead.get_column(advisor.action)[: run.count].ravel().tolist() != decisions.actions
    ):
        recompiler = Recompiler(module, decisions, None, CompileOutcome("", None), CompileCache())
        policy = get_fallback_policy(module)
        if run.count and policy.decide:
            policy = recompiler.make_replay(ReplayBranch(run.count - 1, policy.decide))
        lookahead = _lookahead_views[run] = recompiler.capture(policy).view
    return lookahead[run.count] if run.count < len(lookahead) else None
