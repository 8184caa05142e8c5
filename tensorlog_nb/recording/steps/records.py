"""The records that a framework backend passes to the step recorder."""

import time
import weakref
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any, NamedTuple, Protocol

import numpy as np
from msgspec import Struct

from ...arrays.spec import Array
from ...arrays.statistics_row import Column, to_statistics
from ...core.trail import Phase, Stack

_FORWARD_PHASES = Phase.PARAMETER, Phase.INPUT, Phase.FORWARD, Phase.BETWEEN


class NonFiniteKind(IntEnum):
    """The value is the column that counts it.

    The two infinities are traced separately, so that a mask does not hide an overflow.
    """

    NAN = Column.NAN_COUNT
    POSITIVE_INF = Column.POSITIVE_INF_COUNT
    NEGATIVE_INF = Column.NEGATIVE_INF_COUNT


class Role(IntEnum):
    """What a recorded tensor is to the model, in the order of a training step."""

    INITIAL_STATE = auto()
    """A parameter or buffer before the first call."""
    INPUT = auto()
    SUBMODULE_INPUT = auto()
    OUTPUT = auto()
    LOSS = auto()
    GRADIENT = auto()
    PARAMETER_GRADIENT = auto()
    BUFFER = auto()
    UPDATED_PARAMETER = auto()


class StatisticsBuffer(Protocol):
    """Rows of statistics that stay on their device until they are read."""

    def start_readback(self) -> None:
        """Begin the copy to the host, without waiting for it."""

    def read_rows(self) -> Array:
        """Wait for the copy, and return the rows, indexed by slot and `Column`."""


@dataclass(eq=False, slots=True)
class Call:
    """One call of a module."""

    name: str
    module_type: str
    parent: Call | None = None
    stack: Stack = ()
    """Recorded for a top-level call only."""
    replay: Replay | None = None
    """For a top-level call, the means to run it again."""
    number: int = 1
    """Its position among the calls of its module in the observation, from 1."""

    @property
    def label(self) -> str:
        return self.name if self.number == 1 else f"{self.name}#{self.number}"

    @property
    def top_level_call(self) -> Call:
        return self.parent.top_level_call if self.parent else self


class Entry(Struct, frozen=True):
    """A recorded tensor. Its name is the label of its call, if any, followed by `suffix`."""

    role: Role
    call: Call | None
    suffix: str
    is_float16: bool = False
    is_computed: bool = False
    """For an input, whether it may have been computed from an earlier call's output."""

    @property
    def name(self) -> str:
        return self.call.label + self.suffix if self.call else self.suffix


@dataclass(eq=False)
class Origin:
    """Where a NaN or an infinity was first computed."""

    phase: Phase
    call: Call | None
    stack: Stack
    operation: str = ""
    """Empty if the operation is unknown."""
    source: Origin | None = None
    """For a NaN, the origin of the infinity that it was computed from."""
    previous_call: Call | None = None
    tensors: list[tuple[Call, str, Any]] = field(default_factory=list)
    """Host copies of the failing call's tensors, each with its call and its name's suffix."""


class Fault(NamedTuple):
    """A non-finite value that reached a recorded tensor, and its origin."""

    kind: NonFiniteKind
    origin: Origin
    tensor: str
    element_count: int
    is_scale_overflow: bool = False

    @property
    def is_fatal(self) -> bool:
        """Whether it is a NaN, or an infinity that the optimizer would apply or has written."""
        is_harmless_inf = self.origin.phase in _FORWARD_PHASES and self.kind != NonFiniteKind.NAN
        return not (self.is_scale_overflow or is_harmless_inf)


class ReplayOptions(NamedTuple):
    runs_backward: bool
    loss_scale: float
    """The retained gradients are divided by it."""
    kept_kinds: Container[NonFiniteKind]
    """The kinds whose origins receive copies of their tensors."""
    overwritten_buffers: Container[str]
    """The buffers that were finite before the call, and are not now."""


class Replay(Protocol):
    """The retained inputs and random state of a top-level call."""

    def trace_faults(self, options: ReplayOptions) -> Sequence[Fault]:
        """Run the call again with no side effects. Return no faults if that is impossible."""

    def copy_inputs(self) -> dict[str, Any]:
        """Return host copies of the inputs that are unmodified, by path."""


class GraphToken:
    """Only hooks in the autograd graph reference it, so it dies when no gradient can arrive."""


@dataclass(eq=False)
class Pass:
    """The tensors of one forward pass and its backward pass, or of one optimizer step."""

    buffer: StatisticsBuffer
    is_detailed: bool = False
    """Whether submodules are recorded."""
    stack: Stack = ()
    precision: str = ""
    start_time: float = field(default_factory=time.time)
    calls: list[Call] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    """The row of `buffer` for each entry. Entries of the same tensor share one."""
    kept_tensors: dict[Entry, Any] = field(default_factory=dict)
    """Host copies that `keep` selects."""
    metrics: dict[str, float] = field(default_factory=dict)
    graph: Callable[[], GraphToken | None] = field(
        default_factory=lambda: weakref.ref(GraphToken())
    )
    has_gradients: bool = False
    has_buffers: bool = False
    loss_slot: int | None = None
    loss_scale_slot: int | None = None
    is_loss_scaled: bool = False
    """Whether the tensor in `loss_slot` includes the factor in `loss_scale_slot`."""
    failed_call: Call | None = None
    """The top-level call that raised an exception."""
    is_finished: bool = False
    cleanups: list[Callable[[], object]] = field(default_factory=list)

    def read_rows(self) -> Array:
        """Return the row of each entry."""
        return self.buffer.read_rows()[self.slots]

    def read_loss(self) -> tuple[float | None, float | None]:
        """Return the mean of the unscaled loss, and the loss scale."""
        loss, scale = (
            None
            if slot is None
            else float(to_statistics(self.buffer.read_rows()[[slot]])["mean"][0])
            for slot in (self.loss_slot, self.loss_scale_slot)
        )
        return loss / scale if loss and scale and self.is_loss_scaled else loss, scale

    def finish(self) -> None:
        """Remove the hooks, and begin the readback."""
        self.is_finished = True
        while self.cleanups:
            self.cleanups.pop()()
        self.buffer.start_readback()


@dataclass(eq=False)
class StepRecord:
    """One observation of the log: the passes that share a backward pass, or one without any."""

    step: int
    stack: Stack
    start_time: float
    precision: str
    has_statistics: bool
    """Whether the statistics of `entries` are written."""
    entries: list[Entry] = field(default_factory=list)
    rows: Array = field(default_factory=lambda: np.empty((0, len(Column))))
    loss: float | None = None
    loss_scale: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    kept_tensors: dict[Entry, Any] = field(default_factory=dict)
    fault_tensors: dict[str, Any] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason why each tensor could not be summarized, by name."""
    update_count: int = 0
    updates: list[Pass] = field(default_factory=list)
    """The parameters after each optimizer's step, until they are read back."""
    is_written: bool = False
