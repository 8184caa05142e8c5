"""Finding the origin of a non-finite value: from the statistics, and then by a replay."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...arrays.spec import Array
from ...core.trail import Phase, Stack
from .records import (
    Call,
    Entry,
    Fault,
    NonFiniteKind,
    Origin,
    Pass,
    ReplayOptions,
    Role,
    StepRecord,
)

_COUNT_COLUMNS = slice(min(NonFiniteKind), max(NonFiniteKind) + 1)
_FORWARD_ROLES = Role.INPUT, Role.SUBMODULE_INPUT, Role.OUTPUT
_GRADIENT_ROLES = Role.GRADIENT, Role.PARAMETER_GRADIENT
_STATE_ROLES = Role.INITIAL_STATE, Role.BUFFER, Role.UPDATED_PARAMETER
# A GradScaler needs up to 16 steps to lower its initial scale to 1.
_REPLAYED_OVERFLOW_COUNT = 16
_FINITE_STEPS_UNTIL_RESET = 50


class _Symptom(NamedTuple):
    """A recorded tensor that contains a non-finite value."""

    entry_index: int
    entry: Entry
    kind: NonFiniteKind
    element_count: int

    @property
    def is_like_mask(self) -> bool:
        return self.kind is NonFiniteKind.NEGATIVE_INF and self.entry.role in _FORWARD_ROLES


class FaultLocator:
    """Adds faults to step records. It limits the replays of a fault that recurs."""

    def __init__(self) -> None:
        self._non_finite_state: set[tuple[str, NonFiniteKind]] = set()
        self._occurrence_counts = Counter[Hashable]()
        self._finite_step_count = 0
        self._kinds_with_tensors: set[tuple[NonFiniteKind, bool]] = set()
        self._nan_parameter_name = ""

    def examine_passes(
        self, record: StepRecord, calls: Sequence[Call], last_pass: Pass, loss_stack: Stack
    ) -> None:
        """Add the faults of the forward and backward passes to `record`."""
        failed_call = last_pass.failed_call
        all_symptoms = self._drop_known_state(
            record.entries, _find_symptoms(record.entries, record.rows)
        )
        symptoms = _select_first_symptoms(all_symptoms)
        if not record.has_statistics:
            symptoms = [symptom for symptom in symptoms if not symptom.is_like_mask]
        if not (symptoms or failed_call):
            self._finite_step_count += 1
            if self._finite_step_count == _FINITE_STEPS_UNTIL_RESET:
                self._occurrence_counts.clear()
            return
        self._finite_step_count = 0
        is_scaled = (record.loss_scale or 0) >= 1
        is_overflow = is_scaled and all(
            symptom.is_like_mask or symptom.entry.role in _GRADIENT_ROLES for symptom in symptoms
        )
        is_replayed = self._count_occurrence(symptoms, failed_call, is_overflow=is_overflow)
        traced_faults: dict[NonFiniteKind, Fault] = {}
        if is_replayed:
            buffers = {s.entry.name for s in all_symptoms if s.entry.role is Role.BUFFER}
            traced_faults = self._replay_calls(record, calls, symptoms, last_pass, buffers)
        for symptom in symptoms:
            is_gradient = symptom.entry.role in _GRADIENT_ROLES
            origin = self._infer_origin(record, symptom, loss_stack)
            fault = Fault(symptom.kind, origin, symptom.entry.name, symptom.element_count)
            match = _pop_matching_fault(traced_faults, symptom)
            # At a sampled step, statistics are better evidence than a replay with no operation.
            if match and (match.origin.operation or not record.has_statistics):
                fault = fault._replace(origin=match.origin)
            elif not match and is_gradient and is_overflow:
                fault = fault._replace(is_scale_overflow=True)
            record.faults.append(fault)
        if failed_call and (fault_before_error := traced_faults.get(NonFiniteKind.NAN)):
            record.faults.append(fault_before_error)
        if is_replayed and record.faults:
            record.has_statistics = True
            self._keep_tensors(record, calls)

    def examine_update(self, record: StepRecord, update: Pass) -> None:
        """Add a fault to `record` if the optimizer wrote a new non-finite value to a parameter."""
        symptoms = _find_symptoms(update.entries, update.read_rows())
        new_symptoms = self._drop_known_state(update.entries, symptoms)
        nan_names = (s.entry.name for s in symptoms if s.kind is NonFiniteKind.NAN)
        self._nan_parameter_name = next(nan_names, "")
        is_explained = any(
            fault.kind is NonFiniteKind.NAN and not fault.is_scale_overflow
            for fault in record.faults
        )
        if new_symptoms and not is_explained:
            first = min(new_symptoms, key=lambda symptom: symptom.kind is not NonFiniteKind.NAN)
            origin = Origin(Phase.OPTIMIZER, update.calls[0], update.stack)
            record.faults.append(Fault(first.kind, origin, first.entry.name, first.element_count))
            record.has_statistics = True

    def _drop_known_state(self, entries: list[Entry], symptoms: list[_Symptom]) -> list[_Symptom]:
        """Return `symptoms` without those of parameters and buffers that are not new."""
        if self._non_finite_state:
            # A tensor that is finite again, as after loading a checkpoint, can fail anew.
            names = {entry.name for entry in entries if entry.role in _STATE_ROLES}
            current_keys = {(symptom.entry.name, symptom.kind) for symptom in symptoms}
            self._non_finite_state = {
                key for key in self._non_finite_state if key[0] not in names or key in current_keys
            }
        new_symptoms = []
        for symptom in symptoms:
            if (role := symptom.entry.role) in _STATE_ROLES:
                is_known = (key := (symptom.entry.name, symptom.kind)) in self._non_finite_state
                self._non_finite_state.add(key)
                # Masks and quantization observers are initialized with infinities.
                if is_known or (role is Role.INITIAL_STATE and symptom.kind != NonFiniteKind.NAN):
                    continue
            new_symptoms.append(symptom)
        return new_symptoms

    def _count_occurrence(
        self, symptoms: list[_Symptom], failed_call: Call | None, *, is_overflow: bool
    ) -> bool:
        """Count this fault, and return whether to replay it, with exponential backoff."""
        key = failed_call and failed_call.name, *((s.entry.name, s.kind) for s in symptoms)
        self._occurrence_counts[key] += 1
        count = self._occurrence_counts[key]
        if not failed_call and all(symptom.is_like_mask for symptom in symptoms):
            return (NonFiniteKind.NEGATIVE_INF, False) not in self._kinds_with_tensors
        return count.bit_count() == 1 or (is_overflow and count <= _REPLAYED_OVERFLOW_COUNT)

    def _replay_calls(
        self,
        record: StepRecord,
        calls: Sequence[Call],
        symptoms: list[_Symptom],
        last_pass: Pass,
        overwritten_buffers: set[str],
    ) -> dict[NonFiniteKind, Fault]:
        """Replay the top-level calls that may have computed `symptoms`, until a NaN recurs."""
        suspects = {last_pass.failed_call: last_pass.has_gradients} if last_pass.failed_call else {}
        for symptom in symptoms:
            role, call = symptom.entry.role, symptom.entry.call
            if role is Role.PARAMETER_GRADIENT:
                suspects |= {call: True for call in reversed(calls) if not call.parent}
            elif call and role is not Role.INPUT:
                suspects[call.top_level_call] = role in _GRADIENT_ROLES
        traced_faults: dict[NonFiniteKind, Fault] = {}
        for call, runs_backward in suspects.items():
            if not call.replay or NonFiniteKind.NAN in traced_faults:
                continue
            kinds = [k for k in NonFiniteKind if (k, runs_backward) not in self._kinds_with_tensors]
            scale = record.loss_scale or 1.0
            options = ReplayOptions(runs_backward, scale, kinds, overwritten_buffers)
            faults = call.replay.trace_faults(options)
            _renumber_calls(faults, calls[: calls.index(call)])
            traced_faults = {fault.kind: fault for fault in reversed(faults)} | traced_faults
        return traced_faults

    def _infer_origin(self, record: StepRecord, symptom: _Symptom, loss_stack: Stack) -> Origin:
        """Return the origin that the statistics alone indicate."""
        entry, call = symptom.entry, symptom.entry.call
        stack = call.top_level_call.stack if call else record.stack
        earlier_entries = record.entries[: symptom.entry_index][::-1]
        match entry.role:
            case Role.INITIAL_STATE:
                first_call = next((other.call for other in record.entries if other.call), None)
                return Origin(Phase.PARAMETER, first_call, stack, entry.name)
            case Role.INPUT:
                previous = _find_last_call(earlier_entries) if entry.is_computed else None
                phase = Phase.BETWEEN if previous else Phase.INPUT
                return Origin(phase, call, stack, previous_call=previous)
            case Role.OUTPUT | Role.SUBMODULE_INPUT if self._nan_parameter_name:
                return Origin(Phase.PARAMETER, call, stack, self._nan_parameter_name)
            case Role.OUTPUT:
                return Origin(Phase.FORWARD, call, stack)
            case Role.SUBMODULE_INPUT:
                return Origin(Phase.FORWARD, call and call.parent, stack)
            case Role.GRADIENT if call:
                return _infer_gradient_origin(call, earlier_entries, loss_stack or stack)
            case Role.PARAMETER_GRADIENT:
                return Origin(Phase.GRADIENT, None, loss_stack or stack)
            case Role.BUFFER:
                return Origin(Phase.BUFFER, None, stack)
        return Origin(Phase.LOSS, _find_last_call(earlier_entries), loss_stack)

    def _keep_tensors(self, record: StepRecord, calls: Sequence[Call]) -> None:
        """Add the batch and the failing call's tensors, for the run's first fault of each kind."""
        for fault in record.faults:
            key = fault.kind, fault.origin.phase in (Phase.LOSS, Phase.BACKWARD, Phase.GRADIENT)
            if fault.is_scale_overflow or key in self._kinds_with_tensors:
                continue
            self._kinds_with_tensors.add(key)
            for call, suffix, tensor in fault.origin.tensors:
                record.fault_tensors[call.label + suffix] = tensor
            for call in calls:
                for path, tensor in (call.replay.copy_inputs() if call.replay else {}).items():
                    record.fault_tensors[f"{call.label}.input.{path}"] = tensor


def _find_symptoms(entries: Sequence[Entry], rows: Array) -> list[_Symptom]:
    counts = rows[:, _COUNT_COLUMNS]
    return [
        _Symptom(index, entries[index], NonFiniteKind(min(NonFiniteKind) + column), int(count))
        for (index, column), count in zip(
            np.argwhere(counts).tolist(), counts[counts != 0], strict=True
        )
    ]


def _select_first_symptoms(symptoms: list[_Symptom]) -> list[_Symptom]:
    """Return the first NaN, and before it the first infinities that no earlier one explains."""
    selected_symptoms: list[_Symptom] = []
    for symptom in symptoms:
        if symptom.kind is NonFiniteKind.NAN:
            return [*selected_symptoms, symptom]
        if symptom.entry.role in _FORWARD_ROLES:
            is_explained = any(
                earlier_symptom.kind is symptom.kind for earlier_symptom in selected_symptoms
            )
        else:
            is_explained = not all(
                earlier_symptom.is_like_mask for earlier_symptom in selected_symptoms
            )
        if not is_explained:
            selected_symptoms.append(symptom)
    return selected_symptoms


def _pop_matching_fault(traced: dict[NonFiniteKind, Fault], symptom: _Symptom) -> Fault | None:
    """Remove and return the traced fault that explains `symptom`."""
    role, fault = symptom.entry.role, traced.get(symptom.kind)
    if role in _GRADIENT_ROLES:
        if symptom.kind is not NonFiniteKind.NAN:
            # Each operation of the backward pass may change the sign.
            infinities = (other for kind, other in traced.items() if kind is not NonFiniteKind.NAN)
            fault = next((f for f in infinities if f.origin.phase is Phase.BACKWARD), None)
    elif role not in (Role.OUTPUT, Role.SUBMODULE_INPUT):
        traced.pop(symptom.kind, None)
        return None
    return fault and traced.pop(fault.kind)


def _infer_gradient_origin(call: Call, earlier_entries: list[Entry], loss_stack: Stack) -> Origin:
    """Return the origin of a gradient of `call`. Its consumer recorded the gradient before it."""
    gradients = (entry for entry in earlier_entries if entry.role is Role.GRADIENT)
    if (previous := next(gradients, None)) and (consumer := previous.call):
        if consumer.top_level_call is call.top_level_call:
            # A container's entry follows that of the child whose output it returns.
            while (alias := next(gradients, None)) and alias.call and alias.call.parent is consumer:
                consumer = alias.call
            return Origin(Phase.BACKWARD, consumer, call.top_level_call.stack)
        if previous.suffix.startswith(".input."):
            return Origin(
                Phase.BACKWARD, consumer, consumer.stack, previous_call=call.top_level_call
            )
    return Origin(Phase.LOSS, call, loss_stack)


def _find_last_call(earlier_entries: Sequence[Entry]) -> Call | None:
    return next((entry.call for entry in earlier_entries if entry.role is Role.OUTPUT), None)


def _renumber_calls(faults: Sequence[Fault], earlier_calls: Sequence[Call]) -> None:
    """Convert call numbers within a replay to call numbers within the observation."""
    call_counts = Counter(call.name for call in earlier_calls)
    for call in {call for fault in faults for call in _iter_calls(fault.origin)}:
        call.number += call_counts[call.name]


def _iter_calls(origin: Origin | None) -> Iterator[Call]:
    while origin:
        yield from filter(None, [origin.call])
        origin = origin.source
