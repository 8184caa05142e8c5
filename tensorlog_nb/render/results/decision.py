"""The display of the action in an observation, and of its legal alternatives."""

from typing import NamedTuple

import numpy as np

from ...arrays.spec import Array
from ...core.advisors import Roles
from ...core.observation import Observation
from ...text_formatting import format_count
from ..components import render_name
from ..elements import Element, Line, Paragraph, Span


class MaskedChoice(NamedTuple):
    shape: tuple[int, ...]
    legal: Array
    chosen: int | None
    own: int | None
    """For eviction, the column of the range being allocated."""

    @classmethod
    def from_observation(cls, observation: Observation, roles: Roles) -> MaskedChoice | None:
        if roles.mask is None or roles.mask not in observation:
            return None
        mask, action = observation.array(roles.mask), _get_scalar(observation, roles.action)
        chosen_index = int(action) if isinstance(action, np.integer) else None
        own_column = roles.advisor.get_own_column(mask.size)
        return cls(mask.shape, mask.ravel() != 0, chosen_index, own_column)

    def render_column_titles(self) -> list[Span]:
        titles = [
            Span(str(column), "strong" if is_legal else "faint")
            for column, is_legal in enumerate(self.legal)
        ]
        if self.own is not None:
            titles[-1] = titles[-1]._replace(tooltip="the range being allocated")
        if self.chosen is not None and 0 <= self.chosen < len(titles):
            titles[self.chosen] = titles[self.chosen]._replace(style="chosen")
        return titles

    def render_phrases(self) -> list[Line]:
        phrases: list[Line] = []
        if self.chosen is not None:
            is_allowed = 0 <= self.chosen < len(self.legal) and self.legal[self.chosen]
            effect = ", evicting nobody" if self.chosen == self.own else ""
            badge: Line = [] if is_allowed else [" ", Span("illegal", "badge nan")]
            phrases.append([Span(f"Chose {self.chosen}", "strong"), effect, *badge])
        legal_count_text = format_count(int(self.legal.sum()), "legal candidate")
        phrases.append([Span(f"{legal_count_text} of {len(self.legal)}", "muted")])
        if self.own is not None:
            phrases.append([Span(f"column {self.own} is the range being allocated", "muted")])
        return phrases


def render_decision(observation: Observation, roles: Roles) -> list[Element]:
    if choice := MaskedChoice.from_observation(observation, roles):
        return [Paragraph(choice.render_phrases())]
    if (action := _get_scalar(observation, roles.action)) is None:
        return [Paragraph(call)] if (call := _render_call(observation, None)) else []
    phrases: list[Line] = [[Span("Action ", "muted"), Span(roles.format_action(action), "strong")]]
    if (default := _get_scalar(observation, roles.default)) is not None:
        verdict = "as the default" if default == action else "against the default"
        phrases.append([Span(verdict, "muted" if default == action else "strong")])
    return [Paragraph([*phrases, *_render_call(observation, bool(action))])]


def _render_call(observation: Observation, action_inlines: bool | None) -> list[Line]:
    if observation.ambiguous:
        return [[Span("Several remarks match, so its call is unknown", "muted")]]
    if observation.callee is None:
        return []
    outcome = (
        "inlined" if observation.inlined else "inlining failed" if action_inlines else "not inlined"
    )
    call = [render_name(observation.callee, 56), Span(" in ", "muted")]
    call.append(render_name(observation.caller or "", 56))
    return [call] if action_inlines == observation.inlined else [[Span(outcome, "strong")], call]


def _get_scalar(observation: Observation, name: str | None) -> np.generic | None:
    if name is None or name not in observation or observation.array(name).size != 1:
        return None
    value: np.generic = observation.array(name).flat[0]
    return value
