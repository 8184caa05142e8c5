"""Recording module calls: top-level calls at every step, and submodules at sampled steps."""

import sys
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ..stacks import StackCache
from ..steps.recorder import StepRecorder
from ..steps.records import Call, Entry, GraphToken, Role
from .buffer import get_empty_rows
from .compiled import TraceState
from .interception import (
    can_receive_gradient,
    no_dispatch_modes,
    no_function_modes,
    skip_frame_and_callees,
)
from .modules import ModuleIndex, ModuleInfo
from .passes import PassRecorder
from .reducers import BatchPlanCache
from .replay import CallReplay, get_autocast_dtypes
from .tensors import find_tensors, format_dtype

# Beside a loss, a longer output such as the logits is read only at sampled steps.
_MAX_AUXILIARY_LENGTH = 1 << 22


class CallRecorder:
    """Adds calls and their tensors to the current pass, and begins new passes."""

    def __init__(self, modules: ModuleIndex, recorder: StepRecorder, stacks: StackCache) -> None:
        self.trace_state = TraceState()
        self.is_detailed = False
        """Whether the latest top-level call records submodules."""
        self.has_seen_call = False
        self._modules, self._recorder, self._stacks = modules, recorder, stacks
        self._plans = BatchPlanCache()
        self._latest_pass: PassRecorder | None = None
        self._graph_token: GraphToken | None = None

    @property
    def open_pass(self) -> PassRecorder | None:
        """The latest pass, unless it is part of an observation already."""
        latest_pass = self._latest_pass
        return None if latest_pass is None or latest_pass.data.is_finished else latest_pass

    def create_pass(self, *, may_keep: bool = False) -> PassRecorder:
        """Return a pass that begins at the caller's stack."""
        kept_modules = self._recorder.options.kept_modules if may_keep else ()
        new_pass = PassRecorder(self._recorder, self._plans, kept_modules)
        new_pass.data.stack = self._stacks.get_stack(sys._getframe(1))
        return new_pass

    def begin_pass(self) -> PassRecorder:
        self._recorder.finish_passes()
        new_pass = self.create_pass(may_keep=self._recorder.can_keep_tensors())
        # A sharded model cannot be replayed, so only statistics can locate a fault in it.
        new_pass.data.is_detailed = self._modules.has_collectives or self._recorder.can_be_sampled()
        new_pass.data.precision = next(map(format_dtype, get_autocast_dtypes().values()), "")
        if self._latest_pass is None:
            with no_function_modes(), no_dispatch_modes():
                state = self._modules.get_parameters() | self._modules.get_buffers()
                new_pass.record_batch(Role.INITIAL_STATE, state)
        self._recorder.add_pass(new_pass.data)
        self._latest_pass = new_pass
        return new_pass

    def begin_top_level_call(self, info: ModuleInfo, args: Any, kwargs: Any) -> Call:
        """Record the inputs. Parts of a model that are called in turn share a pass."""
        current, root_name = self.open_pass, self._modules.root.name
        if (
            current is None
            or info.name == root_name
            or current.data.has_gradients
            or any(call.name in (info.name, root_name) for call in current.data.calls)
        ):
            current = self.begin_pass()
        data = current.data
        stack = self._stacks.get_stack(sys._getframe(1)) if data.calls else data.stack
        call = Call(info.name, info.module_type, None, stack)
        self._graph_token = data.graph() or GraphToken()
        data.graph = weakref.ref(self._graph_token)
        with no_function_modes(), no_dispatch_modes():
            call.replay = CallReplay(info, (args, kwargs), stack, self._modules, self._stacks)
            inputs = find_tensors(dict(enumerate(args)) | kwargs)
            for path, tensor in inputs.items():
                is_computed = tensor.grad_fn is not None or not torch.is_grad_enabled()
                is_float16 = tensor.dtype is torch.float16
                entry = Entry(Role.INPUT, call, f".input.{path}", is_float16, is_computed)
                current.record_tensor(tensor, entry)
                if tensor.requires_grad:
                    current.hook_gradient(tensor, call, entry.suffix, None)
            if data.is_detailed:
                self._prepare_sink()
        data.calls.append(call)
        self.is_detailed, self.has_seen_call = data.is_detailed, True
        return call

    def end_top_level_call(
        self, info: ModuleInfo, call: Call, output: Any, first_sequence_number: int | None
    ) -> None:
        if not (current := self.open_pass):
            return
        self.record_outputs(call, output, first_sequence_number, False)
        self._graph_token = None
        if info.name == self._modules.root.name:
            if info.module.training:
                self.record_buffers(current)
            if not can_receive_gradient():
                self._recorder.finish_passes()

    def fail_top_level_call(self, call: Call, error_type: type[BaseException]) -> None:
        self._graph_token = None
        if (current := self.open_pass) and isinstance(call.replay, CallReplay):
            self.collect_traced_outputs(call, False)
            call.replay.expected_error_type = error_type
            # An interrupt is no sign of a NaN, and should not be delayed by a replay.
            current.data.failed_call = None if error_type is KeyboardInterrupt else call
            self._recorder.finish_passes(force=True)

    def begin_submodule_call(
        self, info: ModuleInfo, parent: Call, args: Any, kwargs: Any, is_recomputed: bool
    ) -> Call:
        self.collect_traced_outputs(parent, is_recomputed)
        call = Call(info.name, info.module_type, parent)
        if not is_recomputed and (current := self.open_pass):
            current.data.calls.append(call)
            if self._modules.has_collectives:
                with no_function_modes(), no_dispatch_modes():
                    for path, tensor in find_tensors(dict(enumerate(args)) | kwargs).items():
                        entry = Entry(Role.SUBMODULE_INPUT, call, f".input.{path}")
                        current.record_tensor(tensor, entry)
        return call

    def begin_recomputed_call(self, info: ModuleInfo) -> Call | None:
        """Return the call for a module that a checkpoint runs again, or None to ignore it."""
        if not (current := self.open_pass):
            return None
        current.data.has_gradients = True
        top_level_calls = [call for call in reversed(current.data.calls) if not call.parent]
        for call in top_level_calls:
            if call.name == info.name:
                return call
            if call.name == self._modules.root.name or info.name.startswith(f"{call.name}."):
                return Call(info.name, info.module_type, call) if current.data.is_detailed else None
        return None

    def record_outputs(
        self,
        call: Call,
        output: Any,
        first_sequence_number: int | None,
        is_recomputed: bool,
    ) -> None:
        """Record the outputs, or only their gradients if a checkpoint has recomputed them."""
        if not (current := self.open_pass):
            return
        self.collect_traced_outputs(call, is_recomputed)
        replay = call.replay if isinstance(call.replay, CallReplay) else None
        with no_function_modes(), no_dispatch_modes():
            outputs = find_tensors(output)
            has_loss = replay and any(t.requires_grad and not t.ndim for t in outputs.values())
            for path, tensor in outputs.items():
                is_auxiliary = has_loss and tensor.numel() > _MAX_AUXILIARY_LENGTH
                if is_auxiliary and not current.data.is_detailed:
                    continue
                suffix = path and f":{path}"
                if not is_recomputed:
                    entry = Entry(Role.OUTPUT, call, suffix, tensor.dtype is torch.float16)
                    current.record_tensor(tensor, entry)
                if tensor.requires_grad:
                    current.hook_gradient(
                        tensor,
                        call,
                        suffix,
                        self._graph_token,
                        first_sequence_number=first_sequence_number,
                        retained_gradients=replay.output_gradients
                        if replay and not is_auxiliary
                        else None,
                    )

    def record_buffers(self, current: PassRecorder) -> None:
        if not current.data.has_buffers:
            current.data.has_buffers = True
            with no_function_modes(), no_dispatch_modes():
                current.record_batch(Role.BUFFER, self._modules.get_buffers())

    def collect_traced_outputs(self, parent: Call, is_recomputed: bool) -> None:
        """Move the rows that compiled code has returned into the pass, and hook its sink."""
        state = self.trace_state
        if not state.rows:
            return
        rows, outputs, sink = state.rows, state.outputs, state.sink
        state.rows, state.outputs, state.sink, state.last_output = [], [], None, None
        with no_function_modes(), no_dispatch_modes():
            self._prepare_sink()
            if not (current := self.open_pass):
                return
            entries = self._create_traced_entries(outputs, parent)
            if not is_recomputed:
                current.data.calls += dict.fromkeys(
                    entry.call for _, entry in entries if entry.call
                )
                current.record_rows(torch.cat(rows), entries)
            sink.register_hook(partial(_record_sink_gradient, current, entries, len(rows)))

    def _create_traced_entries(self, outputs: Any, parent: Call) -> list[tuple[int, Entry]]:
        entries: list[tuple[int, Entry]] = []
        for module, suffix, row_index, is_float16 in outputs:
            # The outputs of `parent` itself are recorded outside the compiled code.
            if (info := self._modules.get_info(module)) and info.name != parent.name:
                previous = entries[-1][1] if entries else None
                call = previous.call if previous and "" < previous.suffix < suffix else None
                if not call or call.name != info.name:
                    call = Call(info.name, info.module_type, parent)
                if info.name in self._recorder.options.kept_modules:
                    reason = "keep cannot store a tensor from inside compiled code"
                    self._recorder.add_skipped(info.name, reason)
                entries.append((row_index, Entry(Role.OUTPUT, call, suffix, is_float16)))
        return entries

    def _prepare_sink(self) -> None:
        state, device = self.trace_state, self._modules.get_device()
        if state.sink is None or state.sink.device != device:
            state.sink = _create_sink(2 * len(self._modules.infos), device)


def _create_sink(row_count: int, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return get_empty_rows(row_count, device).clone().requires_grad_()


@skip_frame_and_callees
def _record_sink_gradient(
    current: PassRecorder, outputs: Sequence[tuple[int, Entry]], row_count: int, rows: Any
) -> None:
    if rows is not None and not current.data.is_finished:
        entries = [
            (index, Entry(Role.GRADIENT, entry.call, f"{entry.suffix}.grad"))
            for index, entry in sorted(outputs, key=lambda pair: -pair[0])
            if index < len(rows)
        ]
        with no_function_modes(), no_dispatch_modes():
            current.record_rows(rows[:row_count], entries)
