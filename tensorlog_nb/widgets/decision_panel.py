"""The widget of a paused compilation: the observation, and a button per legal action."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import ipywidgets

from ..core.advisors.priority import MAX_PRIORITY
from ..core.observation import Observation
from ..errors import TensorLogError, UsageError
from ..render.components import render_name
from ..render.elements import CodeBlock, Line, Notice, Paragraph, Span, render_note
from ..render.results.observation import ObservationRenderer, render_observation_heading
from ..render.results.overview import render_overview
from ..render.screen import screen
from ..runtime.progress import is_in_kernel
from ..text_formatting import format_count
from .application import Application
from .controls import set_visible
from .source_tab import render_source_excerpt
from .viewport import Frame, WidgetState

if TYPE_CHECKING:
    from ..compiler.process.run import Run


@dataclass(frozen=True, eq=False, kw_only=True)
class DecisionPanelState(WidgetState):
    """The state of the run at its last notification."""

    number: int = 0
    outcome: str = "paused"
    observation: Observation | None = None
    previous: Observation | None = None
    call: Frame | None = None
    """The caller, callee and source line; None until they have been looked up."""


class DecisionPanel(Application[DecisionPanelState]):
    def __init__(self, run: Run, find_call: Callable[[Run], Observation | None]) -> None:
        """Create the panel. `find_call` looks up the pending call, and may run the compiler."""
        self._run, self._find_call = run, find_call
        self._lookup_lock = threading.Lock()
        super().__init__(DecisionPanelState(columns=screen.columns))
        run.listeners.append(self._sync_with_run)
        self._sync_with_run()

    def _make_rows(self) -> list[Any]:
        run, make_widget = self._run, self.controls.make_widget
        self._buttons: list[Any] = []
        self._buttons_observation: Observation | None = None
        self._priority = make_widget(ipywidgets.BoundedFloatText, "number", max=MAX_PRIORITY)
        self._title = make_widget(ipywidgets.Label, "title", value=run.advisor.choice_title)
        self._choices = self.controls.make_row()
        policy = make_widget(ipywidgets.Dropdown, "policy", options=list(run.advisor.policies))
        self._finish_row = self.controls.make_row(
            make_widget(
                ipywidgets.Button,
                "finish",
                lambda: run.finish(policy.value),
                description="Finish with",
            ),
            policy,
            make_widget(ipywidgets.Button, "stop", run.stop, description="Stop"),
        )
        self.add_class("tl-auto-height")
        return [self._choices, self._finish_row]

    def _sync_with_run(self) -> None:
        self.update_state(self._read_run_state)
        if is_in_kernel():
            self.schedule_task("call", 0, self._look_up_call)
        else:
            self._look_up_call()

    def _look_up_call(self) -> None:
        with self._lookup_lock:
            if (observation := self.state.observation) is None:
                return
            try:
                decision = self._find_call(self._run)
                call = _render_call_site(decision) if decision else []
            except TensorLogError as error:
                call = [render_note(f"The call is unknown. {error}")]
            self.update_state(
                lambda state: (
                    replace(state, call=call) if self._run.observation is observation else state
                )
            )

    def _read_run_state(self, state: DecisionPanelState) -> DecisionPanelState:
        run = self._run
        previous = state.previous if run.observation is state.observation else state.observation
        return replace(
            state,
            number=run.count,
            outcome=run.outcome,
            observation=run.observation,
            previous=previous,
            call=None,
        )

    def _sync_controls(self, state: DecisionPanelState) -> None:
        """Create new buttons per decision, so that a late click cannot answer the next one."""
        set_visible(self._finish_row, state.observation is not None)
        if state.observation is self._buttons_observation:
            return
        advisor, old_buttons = self._run.advisor, self._buttons
        self._buttons_observation, self._buttons, leading_widgets = state.observation, [], []
        if state.observation is not None:
            choices = advisor.list_legal_actions(state.observation)
            if choices is None:
                leading_widgets, self._buttons = (
                    [self._priority],
                    [self._make_choice_button(state, None, "Set priority")],
                )
            else:
                # The inliner's buttons have names; column numbers need a title.
                leading_widgets = [self._title] if advisor.choice_title else []
                self._buttons = [
                    self._make_choice_button(
                        state, action, advisor.choice_names.get(action, str(action))
                    )
                    for action in choices
                ]
        self._choices.children = [*leading_widgets, *self._buttons]
        self.controls.close_widgets(old_buttons)

    def _make_choice_button(self, state: DecisionPanelState, action: int | None, label: str) -> Any:
        def decide() -> None:
            if self._run.observation is not state.observation:
                raise UsageError(f"Decision {state.number:,} was already made.")
            self._run.decide(self._priority.value if action is None else action)

        return self.controls.make_widget(ipywidgets.Button, "choice", decide, description=label)

    def _render_frame(self, state: DecisionPanelState) -> Frame:
        if (observation := state.observation) is None:
            return [_render_outcome(state), *render_overview(self._run.view)]
        title = [Span(f"Decision {state.number:,}", "title")]
        heading = Paragraph([title, *render_observation_heading(observation).phrases[1:]])
        call = state.call or []
        if state.call is None and self._run.advisor.remarks_pass:
            call = [render_note("Looking up the call…")]
        return [
            heading,
            *call,
            *ObservationRenderer(observation, state.previous).render_features(observation),
        ]


def _render_call_site(decision: Observation) -> Frame:
    if decision.callee is None:
        return [render_note("The call is unknown, because no unique remark matches it.")]
    callee, caller = render_name(decision.callee, 56), render_name(decision.caller or "", 56)
    phrases: list[Line] = [[Span("Call of ", "muted"), callee, Span(" in ", "muted"), caller]]
    if location := decision.location:
        phrases.append([render_name(f"{PurePath(location.path).name}:{location.line}")])
    # The gutter counts come from the lookahead compilation, so they are removed.
    code = [
        CodeBlock([], [line._replace(gutter=(), annotation=(), heat=0) for line in element.lines])
        for element in render_source_excerpt(decision, 1)
        if isinstance(element, CodeBlock)
    ]
    return [Paragraph(phrases), *code]


def _render_outcome(state: DecisionPanelState) -> Notice:
    decision_count = format_count(state.number, "decision")
    if state.outcome == "finished":
        return Notice("info", "The compile has ended.", f"Its .log has all {decision_count}.")
    title = "The compile was stopped." if state.outcome == "stopped" else "The compile failed."
    return Notice("warning", title, f"Its .log has only the {decision_count} made until then.")
