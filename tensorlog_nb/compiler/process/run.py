"""A logged compile that pauses at each decision."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import replace
from dataclasses import dataclass
from typing import Any, Literal, Self

from ...core.observation import Observation
from ...core.view import View
from ...errors import NeverAskedError, TensorLogError, UsageError
from ...formats.llvm import LLVM
from ...formats.trail.writer import save_trail
from ...frontend import load_frontend
from ...io.registry import get_format_by_suffix
from ...storage.atomic_output import is_file_or_absent
from ...text_formatting import format_count
from ..arguments import OutputPath, PolicyArgument, ScoreArgument
from .capture_file import CaptureFile
from .compilation import CaptureSettings, Compilation
from .invocation import Invocation
from .linker import Linker
from .policies import NO_OUTPUTS, Policy, encode_action, resolve_policy
from .remark_collection import attach_source_locations, get_source_roots
from .transcript import Transcript

MANUAL_POLICY = Policy("by-hand", None)


@dataclass(frozen=True)
class CaptureCallbacks:
    """The objects behind a capture that its log cannot store. Pickling drops them."""

    policy: Policy | None = None
    score: ScoreArgument = None
    linker: Linker | None = None
    """Set for the result of `what_if`, which contains only some modules of its link."""

    def __reduce__(self) -> tuple[Any, ...]:
        return CaptureCallbacks, ()


def capture_module(
    invocation: Invocation, policy: Policy, settings: CaptureSettings, out: OutputPath = None
) -> View:
    """Run one compile to completion, and return its log."""
    return Run(invocation, policy, settings, out).run_to_end(policy)


class Run[L = Any]:
    """A compile that pauses at each decision, as returned by `tl.step_through`.

    `observation` is the pending one, or None once the compile has ended. `count` is the number of
    decisions made, and `outcome` is "paused", "finished", "stopped" or "failed".

    >>> command = ["clang-22", "-Oz", "-c", tl.sample("kernels.cpp")]
    >>> with tl.step_through(command) as run:
    ...     run.decide(True)
    >>> run.count, run.outcome
    (1, 'stopped')
    """

    log_factory: Callable[[View], L]
    """Set for a run that is returned to the user."""

    def __init__(
        self, invocation: Invocation, policy: Policy, settings: CaptureSettings, out: OutputPath
    ) -> None:
        self._compilation = compilation = Compilation(invocation, policy, settings)
        self.advisor = compilation.advisor
        self.outcome: Literal["paused", "finished", "stopped", "failed"] = "paused"
        self.listeners: list[Callable[[], None]] = []
        """Called after `decide`, `finish` and `stop`."""
        self.awaited_call: Callable[[Run], Observation | None] = lambda _: None
        """Finds the pending call site. It is injected because it replays through this class."""
        self.invocation, self._policy, self._settings = invocation, policy, settings
        if out is not None and get_format_by_suffix(os.fspath(out)) is not LLVM:
            raise UsageError(
                f"A capture is written in LLVM's format, but out={out} names another.",
                "Use .log, and convert the result with log.save().",
            )
        stem = "-".join([invocation.name.rpartition(".")[0], self.advisor.name, policy.name])
        self._file = CaptureFile(out, re.sub(r"[^\w.-]", "", stem).lstrip("-.") + ".log")
        if self._file.out and self._file.out == invocation.known_output:
            raise UsageError(f"out={out} is the output of this compile.", "Name another file.")
        self._transcript = Transcript(self._file, compilation.module)
        self._final_view: View | None = None
        self._session = compilation.start(self._transcript)
        with self._abort_on_failure():
            self._session.advance()
            if policy is MANUAL_POLICY and self.observation is None:
                self._finalize_log()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def observation(self) -> Observation | None:
        """The observation that is waiting for an action, or None once the compile has ended."""
        return self._session.observation if self.outcome == "paused" else None

    @property
    def count(self) -> int:
        """The number of decisions made."""
        return self._session.decision_count

    @property
    def choices(self) -> list[int] | None:
        """The legal actions; None for a priority, which is any non-negative number.

        >>> with tl.step_through(["clang-22", "-Oz", "-c", tl.sample("kernels.cpp")]) as run:
        ...     run.choices
        [0, 1]
        """
        return [] if self.observation is None else self.advisor.list_legal_actions(self.observation)

    @property
    def log(self) -> L:
        """The decisions made so far. `metadata.whole` is False until the compile finishes.

        >>> with tl.step_through(["clang-22", "-Oz", "-c", tl.sample("kernels.cpp")]) as run:
        ...     len(run.log), run.log.metadata.whole
        (0, False)
        """
        return self.view.with_log_factory(self.log_factory).to_log()

    @property
    def view(self) -> View:
        """The view that `log` wraps. This property is internal."""
        if self._final_view is not None:
            return self._final_view
        return self._grant_access(self._transcript.read_snapshot())

    def decide(self, action: Any) -> None:
        """Send `action`, and wait for the next observation. An illegal action raises, unsent.

        >>> with tl.step_through(["clang-22", "-Oz", "-c", tl.sample("kernels.cpp")]) as run:
        ...     run.decide(False)
        ...     run.observation.id
        1
        """
        if (observation := self.observation) is None:
            raise self._make_ended_error()
        reply = encode_action(self.advisor, observation, action)
        with self._abort_on_failure():
            self._session.send_reply(reply, NO_OUTPUTS)
            if self.observation is None:
                self._finalize_log()
        self._notify_listeners()

    def finish(self, policy: PolicyArgument = None) -> L:
        """Let `policy` make the remaining decisions, and return the log.

        The register allocator's heuristic cannot take over during a compile, so for its advisors
        `policy=None` selects the first built-in.

        >>> run = tl.step_through(["clang-22", "-Oz", "-c", tl.sample("kernels.cpp")])
        >>> run.finish("never").metadata.policy
        'by-hand, then never'
        """
        advisor, compilation = self.advisor, self._compilation
        if self.outcome == "finished":
            return self.log
        if self.outcome != "paused":
            raise self._make_ended_error()
        policy = next(iter(advisor.policies)) if policy is None else policy
        resolved_policy = resolve_policy(
            advisor.name, policy, with_default=compilation.with_default
        )
        if not resolved_policy.uses_advisor:
            raise UsageError(
                f"The {advisor.title}'s default heuristic cannot take over during a compile.",
                f"Pass a function as policy, or one of: {', '.join(advisor.policies)}.",
            )
        name = f"{self._policy.name}, then {resolved_policy.name}"
        compilation.module = replace(compilation.module, policy=name)
        self.run_to_end(resolved_policy)
        self._notify_listeners()
        return self.log

    def run_to_end(self, policy: Policy) -> View:
        """Implement `finish` for a resolved policy. This method is internal."""
        with self._abort_on_failure():
            if policy.uses_advisor:
                with policy.open_decider(self._compilation.module) as decide:
                    self._session.answer_remaining(decide)
            self._finalize_log()
        return self.view

    def stop(self) -> None:
        """Terminate the compiler. The decisions made so far remain in `log`.

        >>> run = tl.step_through(["clang-22", "-Oz", "-c", tl.sample("kernels.cpp")])
        >>> run.stop()
        >>> run
        Stopped after 0 decisions, before the compile finished.
        """
        if self.outcome == "paused":
            self._abort("stopped")

    def __repr__(self) -> str:
        text = f"{self.outcome.capitalize()} after {format_count(self.count, 'decision')}"
        if self.outcome == "paused":
            return f"{text}.\n{self.observation}"
        if self.outcome == "finished":
            return f"{text}."
        path = self._file.partial_path
        location = f" They are in {path}." if path and path != self._file.out else ""
        return f"{text}, before the compile finished.{location}"

    def _ipython_display_(self) -> None:
        load_frontend().create_panel(self)._ipython_display_()

    def _make_ended_error(self) -> UsageError:
        return UsageError(f"The compile has ended. {self!r}")

    def _notify_listeners(self) -> None:
        for listener in self.listeners:
            listener()

    def _grant_access(self, view: View) -> View:
        policy = None if self._policy is MANUAL_POLICY else self._policy
        return view.with_access(
            is_trusted=True,
            capture_callbacks=CaptureCallbacks(policy, self._settings.score),
            source_roots=get_source_roots(self.invocation.sources),
        )

    @contextmanager
    def _abort_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._abort("failed")
            self._file.add_partial_path_note(error)
            raise

    def _abort(self, outcome: Literal["stopped", "failed"]) -> None:
        self.outcome = outcome
        self._session.close()
        try:
            if self._policy is MANUAL_POLICY:
                with suppress(TensorLogError):
                    self._final_view = self.view
        finally:
            # Without `out`, the partial log is kept only if an error message names it.
            is_findable = self._file.out or outcome == "failed"
            if self.count and is_findable and self._settings.keep_partial_log:
                self._file.close()
            else:
                self._file.discard()
        self._notify_listeners()

    def _finalize_log(self) -> None:
        transcript, session = self._transcript, self._session
        metadata, costs, functions, remarks_path = self._compilation.collect_result(session)
        has_pass_run = functions or not self.advisor.per_function
        if session.header is None and (self._policy.uses_advisor or not has_pass_run):
            error = self.invocation.make_unused_advisor_error(self.advisor)
            if not (self._settings.allow_unused_advisor and isinstance(error, NeverAskedError)):
                raise error
        logged_names = set(transcript.context_names)
        for name in functions:
            if name not in logged_names:
                transcript.start_context(name)
        if not (transcript.context_names or isinstance(costs, Mapping | None)):
            transcript.start_context("")
        view = transcript.finish(metadata, costs)
        if self._compilation.locates_decisions and len(view):
            view = attach_source_locations(view, remarks_path, self.invocation)
            if self._file.out and is_file_or_absent(self._file.out):
                save_trail(view, self._file.out)
        self._final_view, self.outcome = self._grant_access(view), "finished"
        session.close()
