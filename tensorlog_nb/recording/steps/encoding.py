"""Converting a step record to the features of an observation and the events of its trail."""

import math
import warnings
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ...arrays.spec import Array, FeatureInfo, TensorSpec
from ...arrays.statistics_row import STATISTICS_DTYPE, Column, to_statistics
from ...core.index_columns import LOSS, LOSS_SCALE, RANK, STEP
from ...core.trail import ObservationEvent, OriginEvent, SkipEvent, TraceEvent
from ...errors import TensorLogWarning
from ...formats.llvm.syntax import LogHeader
from ...storage.failures import MAX_RECORD_BYTES
from ...text_formatting import make_numbered_name
from ..appending import LogAppender
from ..writer import make_spec, to_stored_arrays
from .records import Entry, Fault, NonFiniteKind, Origin, Role, StepRecord

MAX_KEPT_BYTES = MAX_RECORD_BYTES - (16 << 20)

_GRADIENT_ROLES = Role.GRADIENT, Role.PARAMETER_GRADIENT
_UNWRITTEN_ROLES = Role.INITIAL_STATE, Role.SUBMODULE_INPUT, Role.LOSS
_FLOAT16_INFO = FeatureInfo("float16")


class StepEncoder:
    def __init__(self) -> None:
        self.rank: int | None = None
        self.reserved_names: Container[str] = ()
        """A statistic whose feature would have one of these names gets the suffix `()`."""
        self._is_first = True
        self._get_header = lru_cache(maxsize=16)(self._create_header)

    def append_record(self, record: StepRecord, appender: LogAppender) -> None:
        indices = _select_written_entries(record)
        entries = [record.entries[index] for index in indices]
        names = _number_duplicates([entry.name for entry in entries])
        tensors = _select_whole_tensors(record, zip(entries, names, strict=True))
        arrays, infos = to_stored_arrays(tensors, {}, appender.state.feature_infos)
        columns = {k: v for k, v in self._get_columns(record).items() if k not in arrays}
        specs = tuple(make_spec(name, array) for name, array in arrays.items())
        column_types = tuple((name, value.dtype) for name, value in columns.items())
        header = self._get_header(column_types, tuple(names), specs)
        for name, entry in zip(names, entries, strict=True):
            if entry.is_float16 and entry.role not in _GRADIENT_ROLES:
                feature = self._get_feature_name(name, "max")
                if feature not in appender.state.feature_infos:
                    infos[feature] = _FLOAT16_INFO
        buffers: list[Any] = list(columns.values())
        if entries:
            buffers.append(_compute_statistics(record.rows[indices], entries, record.loss_scale))
        # The first event also creates the trail, or reopens that of a resumed log.
        has_events = record.has_statistics or record.faults or record.skipped or self._is_first
        events, self._is_first = _create_events(record) if has_events else [], False
        appender.append(header, infos, [*buffers, *arrays.values()], None, events)

    def _get_columns(self, record: StepRecord) -> dict[str, Array]:
        integers = {STEP: record.step, RANK: self.rank}
        floats = {LOSS: record.loss, LOSS_SCALE: record.loss_scale} | record.metrics
        return {
            name: np.array([value], dtype)
            for values, dtype in ((integers, "<i8"), (floats, "<f8"))
            for name, value in values.items()
            if value is not None
        }

    def _get_feature_name(self, tensor: str, statistic: str) -> str:
        name = f"{tensor}.{statistic}"
        return f"{name}()" if name in self.reserved_names else name

    def _create_header(
        self,
        column_types: tuple[tuple[str, np.dtype[Any]], ...],
        tensors: tuple[str, ...],
        whole_specs: tuple[TensorSpec, ...],
    ) -> LogHeader:
        statistic_types = (
            (self._get_feature_name(tensor, statistic), STATISTICS_DTYPE[statistic])
            for tensor in tensors
            for statistic in STATISTICS_DTYPE.names or ()
        )
        scalar_types = *column_types, *statistic_types
        specs = (TensorSpec(name, 0, (1,), dtype) for name, dtype in scalar_types)
        return LogHeader((*specs, *whole_specs))


def _select_written_entries(record: StepRecord) -> list[int]:
    """Return the indices of the entries that have statistics in the log."""
    if not record.has_statistics:
        return []
    faulty_names = {fault.tensor for fault in record.faults}
    return [
        index
        for index in np.flatnonzero(record.rows[:, Column.COUNT]).tolist()
        if (entry := record.entries[index]).role not in _UNWRITTEN_ROLES
        or (entry.role is Role.SUBMODULE_INPUT and entry.name in faulty_names)
    ]


def _number_duplicates(names: list[str]) -> list[str]:
    """Append `#2`, `#3` and so on to the names that repeat."""
    if len(set(names)) == len(names):
        return names
    use_counts = Counter[str]()
    return [make_numbered_name(name, use_counts, separator="#") for name in names]


def _compute_statistics(rows: Array, entries: Sequence[Entry], loss_scale: float | None) -> Array:
    statistics = to_statistics(rows)
    if loss_scale:
        is_gradient = np.array([entry.role in _GRADIENT_ROLES for entry in entries])
        for name in "rms", "mean", "min", "max":
            statistics[name][is_gradient] /= loss_scale
    return statistics


def _select_whole_tensors(record: StepRecord, names: Iterable[tuple[Entry, str]]) -> dict[str, Any]:
    """Return the tensors that fit in one observation, those of a fault first."""
    kept_tensors = record.kept_tensors
    selected_tensors = (
        {name: kept_tensors[entry] for entry, name in names if entry in kept_tensors}
        if kept_tensors
        else {}
    )
    stored_tensors, remaining_bytes = {}, MAX_KEPT_BYTES
    for name, tensor in (record.fault_tensors | selected_tensors).items():
        if (size := math.prod(tensor.shape) * max(4, tensor.itemsize)) <= remaining_bytes:
            stored_tensors[name], remaining_bytes = tensor, remaining_bytes - size
        else:
            limit = f"the limit of {MAX_RECORD_BYTES >> 30} GiB for one observation"
            message = f"The values of {name} ({size:,} bytes) exceed {limit}, and were not kept."
            warnings.warn(message, TensorLogWarning, stacklevel=1)
    return stored_tensors


def _create_events(record: StepRecord) -> list[TraceEvent]:
    time = round(record.start_time, 6)
    events: list[TraceEvent] = [ObservationEvent(row=0, name="", stack=record.stack, time=time)]
    for fault in record.faults:
        events += _create_origin_events(fault, record.precision, time)
    for name, reason in record.skipped.items():
        events.append(SkipEvent(row=0, name=name, stack=record.stack, time=time, reason=reason))
    return events


def _create_origin_events(fault: Fault, precision: str, time: float) -> Iterator[OriginEvent]:
    """Yield the event of the origin, after that of the infinity which a NaN was computed from."""

    def create_event(origin: Origin, **fields: Any) -> OriginEvent:
        call, previous_call = origin.call, origin.previous_call
        return OriginEvent(
            row=0,
            name=call.label if call else "",
            stack=origin.stack,
            time=time,
            phase=origin.phase,
            module_type=call.module_type if call else "",
            operation=origin.operation,
            precision=precision,
            previous_module=previous_call.label if previous_call else "",
            is_scale_overflow=fault.is_scale_overflow,
            **fields,
        )

    is_nan = fault.kind is NonFiniteKind.NAN
    if source := fault.origin.source if is_nan else None:
        yield create_event(source)
    count = {"nan_count" if is_nan else "inf_count": fault.element_count}
    yield create_event(fault.origin, tensor=fault.tensor, follows_infinity=bool(source), **count)
