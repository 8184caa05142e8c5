"""Report the first NaN or infinity of a log as one finding, with the tensors that follow it."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ...core.advisors import get_roles
from ...core.index_columns import STEP, has_scalar_feature, read_index_columns
from ...core.trail import OriginEvent, Phase, Recorder, TensorEvent
from ...core.view import View
from ...stats.layers import (
    GRADIENT_SUFFIX,
    get_features_by_tensor,
    get_summarized_tensors,
    read_statistic_table,
)
from ...stats.non_finite import (
    NonFiniteName,
    NonFiniteTensor,
    find_non_finite_tensors,
    find_positions_containing,
    get_event_count,
    get_event_subject,
    get_non_finite_events,
    is_infinity_expected,
)
from ...stats.sketches import compute_sketches
from ...text_formatting import format_count, format_list, truncate_text
from ..alignment import has_execution_order
from .causes import describe_origin
from .findings import Finding, Severity
from .loss_scaling import find_scale_overflows, report_scale_overflows

_NOUNS: dict[NonFiniteName, str] = {"nan": "NaN", "inf": "inf"}
_DUMP_COUNT_SUFFIXES = (".any_non_finite", ".negative_infs", ".positive_infs", ".nans")
_MASKING_PHASES = Phase.PARAMETER, Phase.INPUT, Phase.FORWARD, Phase.BETWEEN, Phase.BUFFER
# The origin of a NaN in these phases names the infinity that produced it, if there is one.
_TRACED_PHASES = Phase.INPUT, Phase.FORWARD, Phase.BETWEEN, Phase.BACKWARD


class _InfinityGroups(NamedTuple):
    expected: list[NonFiniteTensor]
    unexpected: list[NonFiniteTensor]
    suspect: list[NonFiniteTensor]
    """The unexpected ones that do not resemble a mask."""


def check_non_finite(view: View) -> Iterator[Finding]:
    infs = _classify_infinities(view)
    overflows = find_scale_overflows(view, {tensor.name for tensor in infs.suspect})
    checked_view = view
    if overflows.is_skipped.any():
        yield report_scale_overflows(view, overflows)
        checked_view = view[~overflows.is_skipped]
        infs = _classify_infinities(checked_view)
    reporter = _Reporter(view, checked_view, infs)
    if nans := find_non_finite_tensors(checked_view, "nan"):
        yield reporter.report_first_non_finite("nan", nans, nans)
    elif infs.unexpected:
        expected_names = {tensor.name for tensor in infs.expected}
        inf_tensors = [
            t for t in find_non_finite_tensors(checked_view, "inf") if t.name not in expected_names
        ]
        yield reporter.report_first_non_finite("inf", infs.suspect or infs.unexpected, inf_tensors)
    if infs.expected:
        yield reporter.report_expected_infinities()


def _classify_infinities(view: View) -> _InfinityGroups:
    """Group the tensors in which infinities originate, ignoring those that only propagate them."""
    origins = {get_event_subject(e): e for e in get_non_finite_events(view)[::-1] if e.inf_count}
    has_all_origins = Recorder.WATCH in view.recorders and has_scalar_feature(view, STEP)
    expected, unexpected_tensors = list[NonFiniteTensor](), list[NonFiniteTensor]()
    for tensor in find_non_finite_tensors(view, "inf"):
        origin = origins.get(tensor.name)
        if origin or not (origins or has_all_origins) or _is_metric(view, tensor.name):
            names = tensor.name, origin.name if origin else tensor.name
            is_expected = any(is_infinity_expected(view, name) for name in names)
            (expected if is_expected else unexpected_tensors).append(tensor)
    masks = _find_masks(
        view, {tensor.name: origins.get(tensor.name) for tensor in unexpected_tensors}
    )
    return _InfinityGroups(
        expected, unexpected_tensors, [t for t in unexpected_tensors if t.name not in masks]
    )


def _is_metric(view: View, name: str) -> bool:
    """Return whether `name` is a scalar that the user added to a watched model's log."""
    is_watched = Recorder.WATCH in view.recorders and name not in get_features_by_tensor(view)
    return is_watched and has_scalar_feature(view, name)


def _find_masks(view: View, origins: dict[str, TensorEvent | None]) -> set[str]:
    """Return the tensors whose infinities are all negative and occur among finite values."""
    candidates = {
        name
        for name, origin in origins.items()
        if not name.endswith(GRADIENT_SUFFIX)
        and (not isinstance(origin, OriginEvent) or origin.phase in _MASKING_PHASES)
    }
    if not candidates or get_roles(view).advisors:
        return set()
    tensors = get_summarized_tensors(view)
    numbers = [number for number, name in enumerate(tensors) if name in candidates]
    maxima = np.ma.filled(read_statistic_table(view, "max", numbers), 0)
    masks = {tensors[n] for n, row in zip(numbers, maxima, strict=True) if not np.isinf(row).any()}
    for name in candidates.difference(tensors).intersection(view.features):
        spec, extent = view.features[name], compute_sketches(view)[name].extent
        if (spec.ragged or spec.size > 1) and extent.finite and not extent.positive_inf:
            masks.add(name)
    return masks


class _Reporter(NamedTuple):
    view: View
    """The view to which the positions in a finding refer."""
    checked: View
    """`view` without the steps that a GradScaler skipped."""
    infs: _InfinityGroups

    def report_first_non_finite(
        self,
        kind: NonFiniteName,
        candidates: list[NonFiniteTensor],
        all_tensors: list[NonFiniteTensor],
    ) -> Finding:
        """Report the origin of the first of `candidates`, and list the rest of `all_tensors`."""
        first, finding_kind, severity = candidates[0], str(kind), Severity.ERROR
        tied: list[NonFiniteTensor] = []
        remark = self._describe_infinities(first) if kind == "nan" else ""
        if event := self._find_origin(kind, candidates):
            first = next(tensor for tensor in candidates if tensor.name == get_event_subject(event))
            finding_kind, (title, opening) = "first-nan", describe_origin(self.view, event)
            if isinstance(event, OriginEvent) and event.is_scale_overflow:
                remark = "Skipping steps to lower the loss scale did not end it."
            elif isinstance(event, OriginEvent) and event.phase in _TRACED_PHASES:
                remark = ""
        elif tied := self._find_unordered_tensors(candidates):
            title = f"The first {_NOUNS[kind]}s are in {_format_names(tied)}"
            opening = (
                f"That is in {self._format_location(first._replace(element=()))}. "
                "The tensors are not stored in execution order, so the origin is unknown."
            )
        elif all_tensors[1:]:
            title = f"The first {_NOUNS[kind]} is in {truncate_text(first.name)}"
            opening = f"That is in {self._format_location(first)}."
        else:
            title = f"{format_count(first.total, _NOUNS[kind])} in {truncate_text(first.name)}"
            opening = f"The first is in {self._format_location(first)}."
        sentences = [opening, remark]
        named_tensors = {tensor.name: tensor for tensor in tied or [first]}
        if other_tensors := [tensor for tensor in all_tensors if tensor.name not in named_tensors]:
            sentences.append(f"There are more in {_format_names(other_tensors)}.")
        if kind == "inf" and not self.infs.suspect:
            # In a watched model, every later tensor was checked, so the mask is known to be safe.
            severity = Severity.INFO if isinstance(event, OriginEvent) else Severity.WARNING
            sentences.append(
                "They are all negative, as in an attention mask, and no NaN follows. "
                "If they are intended, name the tensor in log.with_roles(infinite=…)."
            )
        elif get_roles(self.view).advisors:
            sentences.append("One is enough to corrupt a vocabulary or a gradient.")
        explanation = " ".join(filter(None, sentences))
        return Finding(
            severity,
            finding_kind,
            title,
            explanation,
            *self._link_observations(kind, [*named_tensors.values(), *other_tensors]),
        )

    def report_expected_infinities(self) -> Finding:
        tensors = self.infs.expected
        title = f"{format_count(sum(t.total for t in tensors), 'inf')} in {_format_names(tensors)}"
        explanation = (
            f"The first is in {self._format_location(tensors[0])}. They are expected there."
        )
        return Finding(
            Severity.INFO, "inf", title, explanation, *self._link_observations("inf", tensors)
        )

    def _find_origin(
        self, kind: NonFiniteName, tensors: list[NonFiniteTensor]
    ) -> TensorEvent | None:
        """Return the first event of `tensors`, unless a value without an event precedes all."""
        names = {tensor.name for tensor in tensors}
        events = [
            event
            for event in get_non_finite_events(self.checked)
            if get_event_count(event, kind) and get_event_subject(event) in names
        ]
        index = read_index_columns(self.checked)
        times = index.times[index.get_positions([event.row for event in events])]
        return events[0] if (times <= tensors[0].time).any() else None

    def _find_unordered_tensors(self, tensors: list[NonFiniteTensor]) -> list[NonFiniteTensor]:
        """Return the tensors of the first observation, if the log cannot order several."""
        tied = [tensor for tensor in tensors if tensor.time == tensors[0].time]
        if len(tied) < 2 or get_summarized_tensors(self.view):
            return []
        return [] if has_execution_order(list(self.view.features)) else tied

    def _describe_infinities(self, first_nan: NonFiniteTensor) -> str:
        """Mention the infinities in the NaN's finding, because most NaNs come from one."""
        if not (infs := self.infs.suspect or self.infs.unexpected):
            return ""
        if infs[0].sort_key >= first_nan.sort_key:
            return f"Infinities come with it, in {_format_names(infs)}."
        name, location = _format_names(infs[:1]), self._format_location(infs[0])
        return f"An infinity came before it, in {name} in {location}."

    def _format_location(self, tensor: NonFiniteTensor) -> str:
        index = read_index_columns(self.view)
        position = int(index.get_positions([tensor.row])[0])
        step = "" if index.steps is None else index.format_step(position)
        file_name = truncate_text(self.view.get_corpus_file_name(tensor.row) or "")
        detail = ", ".join(filter(None, (step, file_name)))
        element = f", at {list(tensor.element)}" if tensor.element else ""
        return f"observation {position:,}{detail and f' ({detail})'}{element}"

    def _link_observations(
        self, kind: NonFiniteName, tensors: Sequence[NonFiniteTensor]
    ) -> tuple[partial[View], list[str]]:
        """Return a selector of the observations of `tensors`, and the features that store them."""
        features_by_tensor, features = get_features_by_tensor(self.view), list[str]()
        for tensor in tensors:
            dump_counts = (tensor.name + suffix for suffix in _DUMP_COUNT_SUFFIXES)
            names = (tensor.name, *features_by_tensor.get(tensor.name, dump_counts))
            features += filter(self.view.keys_by_name.__contains__, names)
        return partial(_select_observations, self.checked, kind, tensors), features


def _format_names(tensors: Sequence[NonFiniteTensor]) -> str:
    return format_list([tensor.name for tensor in tensors], limit=3)


def _select_observations(
    view: View, kind: NonFiniteName, tensors: Sequence[NonFiniteTensor]
) -> View:
    return view[find_positions_containing(view, kind, {tensor.name for tensor in tensors})]
