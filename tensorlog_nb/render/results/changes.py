"""The differences between two observations, and the record of which ones have been marked."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...arrays.spec import Array
from ...core.observation import Observation
from ...text_formatting import format_list
from ..components import render_number
from ..elements import Element, Line, Paragraph, Span
from ..number_formatting import format_number, format_shape


class FeatureChange(NamedTuple):
    """The difference between a feature's value and its value in the other observation."""

    before: Array | None
    """The other observation's value, or None if it lacks the feature."""
    differs: Array
    """A mask of changed elements, in the current shape. A new element counts as changed."""
    shape_note: str = ""


@dataclass
class ChangeTracker:
    """Tracks which changes the renderers have marked, so that the others can be listed."""

    observation: Observation
    other: Observation | None
    _marked_names: set[str] = field(default_factory=set, init=False)

    def is_changed(self, name: str) -> bool:
        if self.other is None:
            return False
        if name not in self.observation or name not in self.other:
            return name in self.observation or name in self.other
        return _is_different(self.observation.array(name), self.other.array(name))

    def take_change(self, name: str) -> FeatureChange | None:
        """Return the change of a feature of `observation`, which the caller must mark."""
        if self.other is None or not self.is_changed(name):
            return None
        self._marked_names.add(name)
        return _compute_change(self.observation.array(name), self._get_other_array(name))

    def render_scalar_change(self, name: str) -> list[Span]:
        """Render "before → after" for a scalar feature, or nothing if it is unchanged."""
        if not self.is_changed(name):
            return []
        self._marked_names.add(name)
        old_value = self._get_other_array(name)
        if name not in self.observation:
            return [_render_previous_value(old_value), Span("absent", "strong picked")]
        return _render_transition(old_value, self.observation.array(name))

    def render_score_change(self, score_line: Line) -> Line:
        """Return `score_line`, the rendered score, with a mark if the score changed."""
        if self.other is None:
            return score_line
        current, old_value = (
            None if score is None else np.asarray(score)
            for score in (self.observation.score, self.other.score)
        )
        if current is None and old_value is None:
            return score_line
        if current is not None and old_value is not None and not _is_different(current, old_value):
            return score_line
        if current is not None and current.size == 1:
            return _render_transition(old_value, current)
        return [_render_previous_value(old_value, style="small picked"), *score_line]

    def render_unmarked_changes(self, names: Iterable[str]) -> list[Element]:
        """List the changed features among `names` that no renderer has marked."""
        unmarked_names = [n for n in names if n not in self._marked_names and self.is_changed(n)]
        line: Line = [Span("Also changed:", "strong picked"), f" {format_list(unmarked_names)}"]
        return [Paragraph([line], "note")] if unmarked_names else []

    def _get_other_array(self, name: str) -> Array | None:
        return self.other.array(name) if self.other is not None and name in self.other else None


def _is_different(current: Array, old_value: Array) -> bool:
    if current.shape != old_value.shape:
        return True
    if current.size == 1:
        # Python scalars compare ten times faster, and a watch log has thousands per observation.
        new_scalar, old_scalar = current.item(), old_value.item()
        return bool(
            new_scalar != old_scalar and (new_scalar == new_scalar or old_scalar == old_scalar)
        )
    return bool(_find_differences(current, old_value).any())


def _find_differences(current: Array, old_value: Array) -> Array:
    return np.asarray((current != old_value) & ((current == current) | (old_value == old_value)))


def _compute_change(current: Array, old_value: Array | None) -> FeatureChange:
    """Compare element-wise. Tensors of different shapes are compared where they overlap."""
    if old_value is None:
        return FeatureChange(None, np.ones(current.shape, bool), "new")
    if current.shape == old_value.shape:
        return FeatureChange(old_value, _find_differences(current, old_value))
    is_different = np.ones(current.shape, bool)
    if current.ndim == old_value.ndim:
        overlap = tuple(map(slice, map(min, current.shape, old_value.shape, strict=True)))
        is_different[overlap] = _find_differences(current[overlap], old_value[overlap])
    return FeatureChange(old_value, is_different, f"was {format_shape(old_value.shape)}")


def _render_transition(old_value: Array | None, current: Array) -> list[Span]:
    """Render "before → current", with enough digits to distinguish the two."""
    digits = 17 if _render_previous_value(old_value) == _render_previous_value(current) else 0
    span = render_number(current.flat[0], digits or 7, "strong picked")
    # A NaN is a badge with its own color, so the previous value carries the mark instead.
    style = "muted small" if "picked" in span.style else "small picked"
    return [_render_previous_value(old_value, digits or 4, style), span]


def _render_previous_value(
    old_value: Array | None, digits: int = 4, style: str = "muted small"
) -> Span:
    if old_value is None:
        return Span("absent → ", style)
    text = (
        format_number(old_value.flat[0], digits)
        if old_value.size == 1
        else format_shape(old_value.shape)
    )
    return Span(f"{text} → ", style)
