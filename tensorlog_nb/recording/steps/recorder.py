"""Grouping passes into observations, numbering the steps, and deciding what is sampled."""

from collections import deque
from collections.abc import Callable, Container, Mapping, Sequence, Set
from dataclasses import dataclass
from time import time

import numpy as np

from ...core.trail import Stack
from .localization import FaultLocator
from .records import Pass, Role, StepRecord
from .step_log import StepLog

MAX_WAITING_PASSES = 64


class NonFiniteDetectedError(Exception):
    """Raised under `on_nan="raise"`, once the log contains the fault."""


@dataclass(frozen=True)
class RecorderOptions:
    interval: int = 1
    initial_step: int = 0
    raises_on_nan: bool = False
    resume: bool = False
    kept_modules: Container[str] = ()
    kept_steps: Container[int] | None = None
    """None selects every sampled step."""


class StepRecorder:
    """Receives passes from a backend, and writes an observation for each backward pass.

    Calls that share a backward pass form one observation, so a pass waits while its gradients may
    still arrive. The latest observation stays open for the optimizer step and for metrics.
    """

    def __init__(
        self, log: StepLog, options: RecorderOptions, find_optimizer: Callable[[], bool]
    ) -> None:
        self.options, self.raises_on_nan = options, options.raises_on_nan
        self.waiting_passes: list[Pass] = []
        self._log, self._find_optimizer = log, find_optimizer
        self._locator = FaultLocator()
        self._unwritten_records: deque[StepRecord] = deque()
        self._has_optimizer: bool | None = None
        self._record_count = self._optimizer_step_count = 0
        self._last_step, self._max_update_count = options.initial_step, 0
        self._is_step_open = False
        self._stepped_parameters: set[int] = set()
        self._next_metrics: dict[str, float] = {}
        self._metric_names: set[str] = set()
        self._leading_metric_names: set[str] = set()
        self._skipped_names: set[str] = set()
        self._new_skipped: dict[str, str] = {}

    def can_be_sampled(self) -> bool:
        """Return whether a pass that begins now may belong to a sampled step."""
        return self.options.interval == 1 or any(map(self._is_sampled, self._get_possible_steps()))

    def can_keep_tensors(self) -> bool:
        """Return whether a pass that begins now may belong to a step that `steps` selects."""
        return bool(self.options.kept_modules) and any(
            map(self._is_kept, self._get_possible_steps())
        )

    def add_pass(self, new_pass: Pass) -> None:
        self._log.open()
        if self._unwritten_records and self._unwritten_records[-1].faults:
            self._submit_records()
        new_pass.metrics, self._next_metrics = self._next_metrics, {}
        self.waiting_passes.append(new_pass)

    def add_skipped(self, name: str, reason: str) -> None:
        """List a tensor that cannot be summarized, once for each name."""
        if name not in self._skipped_names:
            self._skipped_names.add(name)
            self._new_skipped[name] = reason

    def add_metrics(self, metrics: Mapping[str, float]) -> None:
        """Add `metrics` to the pass that is running, or else to the latest observation."""
        if not (self._record_count or self.waiting_passes):
            # A loop that records them before its forward pass does so at every step.
            self._leading_metric_names.update(metrics)
        self._metric_names.update(metrics)
        for name, value in metrics.items():
            if name in self._leading_metric_names:
                self._next_metrics[name] = value
            elif self.waiting_passes:
                self.waiting_passes[-1].metrics[name] = value
            else:
                self._get_open_record().metrics[name] = value
        self._submit_complete_fault()

    def finish_passes(self, *, force: bool = False, loss_stack: Stack = ()) -> None:
        """Make observations of the passes that can receive no gradient, or with `force` of all."""
        waiting_passes = self.waiting_passes
        force = force or any(waiting_pass.has_gradients for waiting_pass in waiting_passes)
        while waiting_passes and not waiting_passes[0].has_gradients:
            if not force and waiting_passes[0].graph() and len(waiting_passes) < MAX_WAITING_PASSES:
                return
            self._finish_record(waiting_passes[:1])
        if waiting_passes:
            self._finish_record(waiting_passes[:], loss_stack)

    def finish_step(self, parameter_ids: Set[int], update: Pass | None) -> None:
        """End the step of the optimizer with these parameters. A skipped step has no `update`."""
        self.finish_passes(force=True)
        if self._is_step_open:
            # Optimizers with disjoint parameters, as in a GAN, share a step.
            if not self._stepped_parameters.isdisjoint(parameter_ids):
                self._stepped_parameters.clear()
            self._optimizer_step_count += not self._stepped_parameters
            self._last_step = self.options.initial_step + self._optimizer_step_count - 1
            if self._unwritten_records:
                self._unwritten_records[-1].step = self._last_step
        self._stepped_parameters |= parameter_ids
        self._has_optimizer, self._is_step_open = True, False
        if not update:
            return
        record = self._get_open_record(update.stack)
        update.buffer.start_readback()
        # An optimizer that calls its base class's `step` reports the same parameters twice.
        record.updates = [*(u for u in record.updates if u.entries != update.entries), update]
        record.update_count += 1
        if self.raises_on_nan:
            self._read_updates(record)
            self._raise_for_nan(record)
        self._submit_complete_fault()

    def flush(self) -> None:
        """Write every finished observation, and wait until it is in the file."""
        self._submit_records()
        self._log.wait()

    def record_failure(self, name: str, reason: str) -> None:
        """Write what has been read back, and list `name` as skipped from there on."""
        self._get_open_record().skipped[name] = reason
        for record in self._unwritten_records:
            record.updates.clear()
        self.flush()

    def _get_step(self) -> int:
        if self._has_optimizer is None and self._record_count:
            self._has_optimizer = self._find_optimizer()
        count = self._optimizer_step_count if self._has_optimizer else self._record_count
        return self.options.initial_step + count

    def _get_possible_steps(self) -> range:
        """Return the steps of a new pass, which depend on how the waiting passes are grouped."""
        step = self._get_step()
        return range(step, step + 1 + (0 if self._has_optimizer else len(self.waiting_passes)))

    def _is_sampled(self, step: int) -> bool:
        kept_steps = self.options.kept_steps
        return step % self.options.interval == 0 or (kept_steps is not None and step in kept_steps)

    def _is_kept(self, step: int) -> bool:
        kept_steps = self.options.kept_steps
        return self._is_sampled(step) if kept_steps is None else step in kept_steps

    def _finish_record(self, passes: Sequence[Pass], loss_stack: Stack = ()) -> None:
        for finished_pass in passes:
            finished_pass.finish()
        # The host would be idle until the device finishes, so earlier steps are written now.
        self._submit_records()
        record = self._create_record(passes)
        self._unwritten_records.append(record)
        del self.waiting_passes[: len(passes)]
        self._record_count, self._is_step_open = self._record_count + 1, True
        self._last_step = record.step
        calls, call_counts = [call for part in passes for call in part.calls], dict[str, int]()
        for call in calls:
            call.number = call_counts[call.name] = call_counts.get(call.name, 0) + 1
        # Examining a step during the next one would avoid the wait for the device, but a replay
        # would then see the next step's state, and its hooks would overwrite that step's values.
        try:
            self._locator.examine_passes(record, calls, passes[-1], loss_stack)
        finally:
            for call in calls:
                call.replay = None
        if self.raises_on_nan and not passes[-1].failed_call:
            self._raise_for_nan(record)
        self._submit_complete_fault()

    def _create_record(self, passes: Sequence[Pass]) -> StepRecord:
        """Wait for the statistics of `passes`, and merge them into one record."""
        first, step = passes[0], self._get_step()
        is_sampled = self._is_sampled(step) and first.is_detailed
        record = StepRecord(step, first.stack, first.start_time, first.precision, is_sampled)
        record.rows = np.concatenate([part.read_rows() for part in passes])
        for part in passes:
            record.kept_tensors |= part.kept_tensors if self._is_kept(step) else {}
            record.entries += part.entries
            record.metrics |= part.metrics
        if len(passes) > 1:
            _sort_by_execution_order(record, passes)
        record.loss, record.loss_scale = passes[-1].read_loss()
        record.skipped, self._new_skipped = self._new_skipped, {}
        return record

    def _get_open_record(self, stack: Stack = ()) -> StepRecord:
        """Return the latest record, or a new one for its step if it is written already."""
        if not self._unwritten_records:
            self._unwritten_records.append(StepRecord(self._last_step, stack, time(), "", False))
        return self._unwritten_records[-1]

    def _submit_complete_fault(self) -> None:
        """Write a fault at once if its observation has all that earlier ones had."""
        if (
            self._unwritten_records
            and (record := self._unwritten_records[-1]).faults
            and self._has_optimizer is not None
            and record.update_count >= max(self._has_optimizer, self._max_update_count)
            and self._metric_names <= record.metrics.keys()
        ):
            self._submit_records()

    def _submit_records(self) -> None:
        while self._unwritten_records:
            self._read_updates(record := self._unwritten_records[0])
            self._max_update_count = max(self._max_update_count, record.update_count)
            self._log.submit(record)
            self._unwritten_records.popleft()

    def _read_updates(self, record: StepRecord) -> None:
        while record.updates:
            update = record.updates.pop(0)
            rows = np.concatenate([record.rows, update.read_rows()])
            record.rows, record.entries = rows, record.entries + update.entries
            self._locator.examine_update(record, update)

    def _raise_for_nan(self, record: StepRecord) -> None:
        if any(fault.is_fatal for fault in record.faults):
            self.flush()
            raise NonFiniteDetectedError


def _sort_by_execution_order(record: StepRecord, passes: Sequence[Pass]) -> None:
    """Order merged passes: all forward entries, and then the gradients of the last pass first."""
    pass_indices = [index for index, part in enumerate(passes) for _ in part.entries]
    keys = [
        (0, index) if entry.role < Role.LOSS else (entry.role, -index)
        for entry, index in zip(record.entries, pass_indices, strict=True)
    ]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    record.entries, record.rows = [record.entries[index] for index in order], record.rows[order]
