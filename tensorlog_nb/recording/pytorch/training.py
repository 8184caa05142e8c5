"""Recording the end of a backward pass, and the optimizer step."""

import gc
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from ..stacks import StackCache
from ..steps.recorder import StepRecorder
from ..steps.records import Call, Entry, Role
from .calls import CallRecorder
from .interception import is_in_backward, no_dispatch_modes, no_function_modes
from .modules import ModuleIndex
from .passes import PassRecorder
from .replay import iter_nodes
from .tensors import find_tensors


class _ScaledLoss(NamedTuple):
    loss: torch.Tensor | None
    scaled_loss_id: int
    scale: torch.Tensor


def has_optimizer(modules: ModuleIndex) -> bool:
    """Return whether any optimizer in this process has a parameter of the model.

    Before the first optimizer step, only this distinguishes gradient accumulation from a loop
    without an optimizer.
    """
    with no_function_modes():
        parameter_ids = set(map(id, modules.get_parameters().values()))
    classes = set(_iter_subclasses(Optimizer))
    instances = gc.get_referrers(*classes) if parameter_ids else ()
    optimizers = (instance for instance in instances if type(instance) in classes)
    return any(parameter_ids & _get_parameter_ids(optimizer) for optimizer in optimizers)


def _iter_subclasses(cls: type) -> Iterator[type]:
    subclasses: list[type] = cls.__subclasses__()
    for subclass in subclasses:
        yield subclass
        yield from _iter_subclasses(subclass)


def _get_parameter_ids(optimizer: Optimizer) -> set[int]:
    groups = getattr(optimizer, "param_groups", ())
    return {id(parameter) for group in groups for parameter in group["params"]}


class TrainingRecorder:
    def __init__(
        self, modules: ModuleIndex, recorder: StepRecorder, calls: CallRecorder, stacks: StackCache
    ) -> None:
        self._modules, self._recorder, self._calls, self._stacks = modules, recorder, calls, stacks
        self._scaled_loss: _ScaledLoss | None = None
        self._parameters: dict[str, torch.Tensor] = {}
        self._optimizers_in_backward: list[Optimizer] = []

    def register_scaled_loss(self, scaler: Any, loss: Any, scaled_loss: Any) -> None:
        if scaler.is_enabled() and scaler._scale is not None:
            single_loss = loss if isinstance(loss, torch.Tensor) else None
            self._scaled_loss = _ScaledLoss(single_loss, id(scaled_loss), scaler._scale)

    def finish_backward(self, tensors: Any, has_failed: bool) -> None:
        """Record the loss, the parameter gradients and the buffers, and examine the pass."""
        scaled_loss, self._scaled_loss = self._scaled_loss, None
        with no_function_modes():
            self._parameters, roots = self._modules.get_parameters(), find_tensors(tensors)
            if not self._has_reached_model(list(roots.values())):
                return
        if not (current := self._calls.open_pass):
            current = self._calls.begin_pass()
            if not self._calls.has_seen_call:
                reason = "its forward pass ran inside a compiled function"
                self._recorder.add_skipped(self._modules.root.name, reason)
        data = current.data
        data.has_gradients = True
        if has_failed:
            data.failed_call = next((call for call in data.calls[::-1] if not call.parent), None)
        with no_function_modes(), no_dispatch_modes():
            if (loss := next(iter(roots.values()), None)) is not None:
                self._record_loss(current, loss, scaled_loss)
            self._record_parameter_gradients(current)
        self._calls.record_buffers(current)
        loss_stack = self._stacks.get_stack(sys._getframe())
        self._recorder.finish_passes(loss_stack=loss_stack)
        optimizers, self._optimizers_in_backward = self._optimizers_in_backward, []
        if optimizers:
            self._finish_step(optimizers)

    def begin_optimizer_step(self, optimizer: Optimizer) -> None:
        """Examine the passes that are waiting, while a replay still has their parameters."""
        is_waiting = self._recorder.waiting_passes and not is_in_backward()
        if is_waiting and self._select_parameters(_get_parameter_ids(optimizer)):
            self._recorder.finish_passes(force=True)

    def end_optimizer_step(self, optimizer: Optimizer) -> None:
        if is_in_backward():
            self._optimizers_in_backward.append(optimizer)
        else:
            self._finish_step([optimizer])

    def finish_scaler_step(self, _scaler: Any, optimizer: Optimizer, _result: Any) -> None:
        """Count the step even if the GradScaler has skipped the optimizer."""
        if self._select_parameters(parameter_ids := _get_parameter_ids(optimizer)):
            self._recorder.finish_step(parameter_ids, None)

    def _finish_step(self, optimizers: list[Optimizer]) -> None:
        parameter_ids = set[int]().union(*map(_get_parameter_ids, optimizers))
        if parameters := self._select_parameters(parameter_ids):
            update = self._calls.create_pass()
            update.data.calls.append(Call("", type(optimizers[0]).__name__))
            with no_function_modes(), no_dispatch_modes():
                trainable_parameters = {
                    name: p for name, p in parameters.items() if p.requires_grad
                }
                update.record_batch(Role.UPDATED_PARAMETER, trainable_parameters)
            self._recorder.finish_step(parameter_ids, update.data)

    def _select_parameters(self, parameter_ids: set[int]) -> dict[str, torch.Tensor]:
        if not self._parameters:
            with no_function_modes():
                self._parameters = self._modules.get_parameters()
        return {name: p for name, p in self._parameters.items() if id(p) in parameter_ids}

    def _has_reached_model(self, roots: list[torch.Tensor]) -> bool:
        if any(waiting_pass.has_gradients for waiting_pass in self._recorder.waiting_passes):
            return True
        parameter_ids = set(map(id, self._parameters.values()))
        leaves = (getattr(node, "variable", None) for node in iter_nodes(roots))
        return not parameter_ids.isdisjoint(map(id, leaves))

    def _record_loss(
        self, current: PassRecorder, loss: torch.Tensor, scaled_loss: _ScaledLoss | None
    ) -> None:
        if not scaled_loss:
            current.record_loss(loss, None)
        elif scaled_loss.scaled_loss_id == id(loss) and scaled_loss.loss is not None:
            # The product may have overflowed.
            current.record_loss(scaled_loss.loss, scaled_loss.scale)
        else:
            current.record_loss(loss, scaled_loss.scale)
            current.data.is_loss_scaled = True

    def _record_parameter_gradients(self, current: PassRecorder) -> None:
        gradients = {
            f"{name}.grad": gradient
            for name, parameter in self._parameters.items()
            if parameter.is_leaf and (gradient := parameter.grad) is not None
        }
        current.record_batch(Role.PARAMETER_GRADIENT, gradients)
        if self._recorder.can_keep_tensors():
            for name, gradient in gradients.items():
                owner = name.removesuffix(".grad").rpartition(".")[0] or self._modules.root.name
                if owner in self._recorder.options.kept_modules:
                    current.keep_tensor(gradient, Entry(Role.PARAMETER_GRADIENT, None, name))
