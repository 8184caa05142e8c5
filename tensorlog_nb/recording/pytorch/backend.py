"""Intercepting module calls, backward passes and optimizer steps, without changing their results.

`nn.Module.__call__` is wrapped for the whole process. Hooks on the modules themselves would be
pickled with them, and would disable fast paths. `torch.autograd.backward` is wrapped because no
hook receives the loss.
"""

import os
import threading
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..stacks import StackCache
from ..steps.recorder import StepRecorder
from ..steps.records import Call
from .calls import CallRecorder
from .interception import (
    is_capturing,
    is_in_backward,
    patch_function,
    skip_frame,
    skip_frame_and_callees,
)
from .modules import ModuleIndex, ModuleInfo
from .training import TrainingRecorder

_CONCURRENT_CALL = "called from two threads at once"
_HIDDEN_DIRECTORIES = tuple(
    f"{directory}{os.sep}" for directory in (Path(torch.__file__).parent, Path(__file__).parents[2])
)


def create_stack_cache() -> StackCache:
    """Return a cache whose stacks omit the frames of PyTorch and of this package."""
    return StackCache(lambda filename: filename.startswith(_HIDDEN_DIRECTORIES))


def get_rank_and_world_size() -> tuple[int, int]:
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


class PyTorchBackend:
    """Installs the wrappers. An exception in the recording code goes to `handle_error`."""

    def __init__(
        self,
        modules: ModuleIndex,
        recorder: StepRecorder,
        stacks: StackCache,
        handle_error: Callable[[Exception], None],
    ) -> None:
        self._modules, self._recorder, self._handle_error = modules, recorder, handle_error
        self._calls = CallRecorder(modules, recorder, stacks)
        self._training = TrainingRecorder(modules, recorder, self._calls, stacks)
        self._call_module: Callable[..., Any] = nn.Module.__call__
        self._restorers: list[Callable[[], object]] = []
        self._process_id, self._thread_id = os.getpid(), 0
        self._lock = threading.RLock()
        self._current_call: Call | None = None
        self._is_recomputing = False
        self._is_installed = False
        self._is_bypassed = True

    @property
    def is_idle(self) -> bool:
        """Whether no forward or backward pass is running."""
        return self._current_call is None and not is_in_backward()

    def install(self) -> None:
        scaler = torch.amp.GradScaler
        wrappers = [
            (nn.Module, "__call__", self._wrap_module_call()),
            (torch.autograd, "backward", self._wrap_backward(torch.autograd.backward)),
            (scaler, "scale", self._wrap_method(scaler.scale, self._training.register_scaled_loss)),
            (scaler, "step", self._wrap_method(scaler.step, self._training.finish_scaler_step)),
        ]
        self._restorers += [patch_function(*wrapper) for wrapper in wrappers]
        handles = [
            register_optimizer_step_pre_hook(self._wrap_hook(self._training.begin_optimizer_step)),
            register_optimizer_step_post_hook(self._wrap_hook(self._training.end_optimizer_step)),
            nn.modules.module.register_module_module_registration_hook(self._modules.invalidate),
        ]
        self._restorers += [handle.remove for handle in handles]
        # Graphs that were compiled earlier have no guard on `nn.Module.__call__`.
        torch._dynamo.reset_code_caches()
        self._is_installed, self._is_bypassed = True, False

    def uninstall(self) -> None:
        self._is_installed, self._is_bypassed = False, True
        self._calls.trace_state.is_enabled = False
        while self._restorers:
            self._restorers.pop()()

    @skip_frame_and_callees
    def run_guarded[T](self, function: Callable[..., T], *args: Any) -> T | None:
        """Return `function(*args)`, or None if it raises or the recording has ended."""
        if not self._is_installed:
            return None
        function_state = torch._C._get_torch_function_state()
        try:
            return function(*args)
        except Exception as error:
            self._handle_error(error)
            return None
        except BaseException:
            # An interrupt can arrive after `no_function_modes` is entered, but before its block.
            torch._C._set_torch_function_state(function_state)
            raise

    @skip_frame_and_callees
    def _can_record(self) -> bool:
        return self._is_installed and self._process_id == os.getpid() and not is_capturing()

    def _wrap_module_call(self) -> Callable[..., Any]:
        call_module, trace_state = self._call_module, self._calls.trace_state

        @skip_frame
        def call_watched_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return trace_state.trace_call(call_module, module, args, kwargs)
            if self._is_bypassed or not (info := self._select_module(module)):
                return call_module(module, *args, **kwargs)
            if parent := self._current_call:
                return self._call_submodule(info, parent, module, args, kwargs)
            if is_in_backward():
                return self._call_recomputed(info, module, args, kwargs)
            return self._call_top_level(info, module, args, kwargs)

        return call_watched_module

    @skip_frame_and_callees
    def _select_module(self, module: nn.Module) -> ModuleInfo | None:
        """Return the module's info if this call of it is recorded."""
        if parent := self._current_call:
            info = self._modules.get_info(module)
            # A wrapper and the module inside it make one call.
            if not info or (info.name == parent.name and self._thread_id == threading.get_ident()):
                return None
            if self._thread_id != threading.get_ident():
                self._recorder.add_skipped(info.name, _CONCURRENT_CALL)
                return None
        else:
            if self._modules.is_stale:
                self.run_guarded(self._modules.refresh)
            if not ((info := self._modules.get_info(module)) and self._can_record()):
                return None
        if torch._C._are_functorch_transforms_active():
            self._recorder.add_skipped(info.name, "inside vmap or torch.func")
            return None
        return info

    @skip_frame
    def _call_top_level(self, info: ModuleInfo, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not self._lock.acquire(blocking=False):
            self._recorder.add_skipped(info.name, _CONCURRENT_CALL)
            return self._call_module(module, *args, **kwargs)
        try:
            call = self.run_guarded(self._calls.begin_top_level_call, info, args, kwargs)
            if not call:
                return self._call_module(module, *args, **kwargs)
            first_node = torch.autograd._get_sequence_nr() if info.is_builtin_leaf else None
            try:
                output = self._call_outermost(call, module, args, kwargs)
            except BaseException as error:
                self.run_guarded(self._calls.fail_top_level_call, call, type(error))
                raise
            self.run_guarded(self._calls.end_top_level_call, info, call, output, first_node)
            return output
        finally:
            self._lock.release()

    @skip_frame
    def _call_recomputed(self, info: ModuleInfo, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not (call := self.run_guarded(self._calls.begin_recomputed_call, info)):
            return self._call_module(module, *args, **kwargs)
        first_node = torch.autograd._get_sequence_nr() if info.is_builtin_leaf else None
        try:
            self._is_recomputing = True
            output = self._call_outermost(call, module, args, kwargs)
        finally:
            self._is_recomputing = False
        self.run_guarded(self._calls.record_outputs, call, output, first_node, True)
        return output

    @skip_frame
    def _call_outermost(self, call: Call, module: nn.Module, args: Any, kwargs: Any) -> Any:
        trace_state, is_detailed = self._calls.trace_state, self._calls.is_detailed
        was_enabled = trace_state.is_enabled
        try:
            self._thread_id, self._current_call = threading.get_ident(), call
            self._is_bypassed, trace_state.is_enabled = not is_detailed, is_detailed
            return self._call_module(module, *args, **kwargs)
        finally:
            self._is_bypassed, trace_state.is_enabled = not self._is_installed, was_enabled
            self._current_call = None

    @skip_frame
    def _call_submodule(
        self, info: ModuleInfo, parent: Call, module: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        calls, is_recomputed = self._calls, self._is_recomputing
        call = self.run_guarded(
            calls.begin_submodule_call, info, parent, args, kwargs, is_recomputed
        )
        first_node = torch.autograd._get_sequence_nr() if info.is_builtin_leaf else None
        try:
            self._current_call = call
            output = self._call_module(module, *args, **kwargs)
        finally:
            self._current_call = parent
        self.run_guarded(calls.record_outputs, call, output, first_node, is_recomputed)
        return output

    def _wrap_backward(self, backward: Callable[..., None]) -> Callable[..., None]:
        trace_state = self._calls.trace_state

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        @wraps(backward)
        def run_watched_backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            if not (self.is_idle and self._can_record()):
                return backward(tensors, *args, **kwargs)
            function_state = torch._C._get_torch_function_state()
            try:
                # A checkpoint must recompute with the same graph as the forward pass.
                trace_state.is_enabled = self._calls.is_detailed
                try:
                    backward(tensors, *args, **kwargs)
                finally:
                    trace_state.is_enabled = False
                    # A gradient hook may have been interrupted, as in `run_guarded`.
                    torch._C._set_torch_function_state(function_state)
            except Exception:
                self.run_exclusively(self._training.finish_backward, tensors, True)
                raise
            return self.run_exclusively(self._training.finish_backward, tensors, False)

        return run_watched_backward  # type: ignore[no-any-return]

    def _wrap_method(self, method: Callable[..., Any], record: Callable[..., None]) -> Any:
        """Return `method`, extended to pass its instance, argument and result to `record`."""

        @skip_frame
        @wraps(method)
        def run_watched_method(instance: Any, *args: Any, **kwargs: Any) -> Any:
            result = method(instance, *args, **kwargs)
            if not is_dynamo_compiling():
                argument = args[0] if args else kwargs.get("optimizer", kwargs.get("outputs"))
                self.run_exclusively(record, instance, argument, result)
            return result

        return run_watched_method

    def _wrap_hook(self, record: Callable[[Optimizer], None]) -> Any:
        return torch.compiler.disable(lambda optimizer, *_: self.run_exclusively(record, optimizer))

    @skip_frame_and_callees
    def run_exclusively(self, function: Callable[..., None], *args: Any) -> None:
        if self._current_call is None and self._can_record():
            with self._lock:
                self.run_guarded(function, *args)
