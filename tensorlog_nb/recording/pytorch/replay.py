"""Running a top-level call again after a fault, without changing the training run."""

import copy
import logging
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.overrides import _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from ...core.trail import Phase, Stack
from ..stacks import MAX_FRAMES, StackCache
from ..steps.records import Call, Fault, NonFiniteKind, Origin, ReplayOptions
from .interception import (
    can_receive_gradient,
    get_unpatched,
    no_dispatch_modes,
    no_function_modes,
    patch_function,
    replaying_threads,
)
from .modules import ModuleIndex, ModuleInfo
from .tensors import (
    UnsupportedTensorError,
    copy_to_host,
    count_non_finite,
    find_tensors,
    get_version,
    is_plain_strided,
)
from .tracer import OperationTracer, ReplayAborted

# A smaller input is cloned, in case it is overwritten. A larger one is only referenced.
MAX_CLONED_INPUT_BYTES = 16 << 20


class _RandomState(NamedTuple):
    generator_states: list[tuple[torch.Generator, torch.Tensor]]
    python_state: Any
    numpy_state: Any

    @classmethod
    def capture(cls) -> _RandomState:
        generators = [torch.default_generator]
        if torch.cuda.is_initialized():
            generators += torch.cuda.default_generators
        if torch.backends.mps.is_available():
            generators.append(torch.mps._get_default_mps_generator())
        states = [(generator, generator.get_state()) for generator in generators]
        return cls(states, random.getstate(), np.random.get_state(legacy=False))

    def restore(self) -> None:
        for generator, state in self.generator_states:
            generator.set_state(state)
        random.setstate(self.python_state)
        np.random.set_state(self.numpy_state)


class _RetainedInput(NamedTuple):
    """An input without its autograd history, which would keep the caller's graph alive."""

    values: torch.Tensor
    version: int | None
    requires_grad: bool

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> _RetainedInput:
        if not is_plain_strided(tensor):
            return cls(tensor, get_version(tensor), tensor.requires_grad)
        values = tensor.detach()
        values = values.clone() if values.nbytes <= MAX_CLONED_INPUT_BYTES else values
        return cls(values, get_version(values), tensor.requires_grad)

    @property
    def is_unmodified(self) -> bool:
        return self.version == get_version(self.values)


def get_autocast_dtypes() -> dict[str, torch.dtype]:
    """Return the dtype of each device type on which autocast is enabled."""
    enabled_types = filter(torch.is_autocast_enabled, ("cuda", "cpu", "mps", "xpu"))
    return {device_type: torch.get_autocast_dtype(device_type) for device_type in enabled_types}


class CallReplay:
    """The inputs, random state and modes of a top-level call. Create it with modes disabled."""

    def __init__(
        self,
        info: ModuleInfo,
        arguments: tuple[Any, Any],
        stack: Stack,
        modules: ModuleIndex,
        stacks: StackCache,
    ) -> None:
        self.output_gradients: dict[str, torch.Tensor] = {}
        self.expected_error_type: type[BaseException] = Exception
        """What the call raised, such as `SystemExit`."""
        self._info, self._stack, self._modules, self._stacks = info, stack, modules, stacks
        self._inputs: dict[int, _RetainedInput] = {}
        self._arguments = _map_leaves(self._retain_input, arguments)
        self._random_state, self._autocast_dtypes = _RandomState.capture(), get_autocast_dtypes()
        self._is_training = info.module.training
        self._is_grad_enabled = can_receive_gradient()
        self._is_inference_mode = torch.is_inference_mode_enabled()

    def copy_inputs(self) -> dict[str, Any]:
        def get_values(leaf: Any) -> Any:
            is_retained = isinstance(leaf, _RetainedInput)
            return (leaf.values if leaf.is_unmodified else None) if is_retained else leaf

        args, kwargs = _map_leaves(get_values, self._arguments)
        copies = {}
        with no_function_modes(), no_dispatch_modes():
            for path, tensor in find_tensors(dict(enumerate(args)) | kwargs).items():
                with suppress(UnsupportedTensorError):
                    copies[path] = copy_to_host(tensor)
        return copies

    def trace_faults(self, options: ReplayOptions) -> Sequence[Fault]:
        is_unchanged = self._is_training == self._info.module.training and all(
            retained_input.is_unmodified for retained_input in self._inputs.values()
        )
        if not (self._modules.can_replay and is_unchanged):
            return []
        replay_frame = sys._getframe()

        def get_stack(frame: FrameType) -> Stack:
            return (self._stack + self._stacks.get_stack(frame, replay_frame))[-MAX_FRAMES:]

        tracer = OperationTracer(self._modules, get_stack, options.kept_kinds)
        # The model's code may raise anything, and the faults up to that point are still valid.
        try:
            with self._isolate_side_effects(tracer):
                self._run_passes(tracer, options)
        except Exception, ReplayAborted, self.expected_error_type:
            logging.getLogger(__name__).debug("The replay ended early.", exc_info=True)
        # A backward fault comes first, so that a mask's infinity does not hide one of its kind.
        return sorted(tracer.faults.values(), key=lambda f: f.origin.phase is not Phase.BACKWARD)

    def _retain_input(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if id(leaf) not in self._inputs:
            self._inputs[id(leaf)] = _RetainedInput.from_tensor(leaf)
        return self._inputs[id(leaf)]

    @contextmanager
    def _isolate_side_effects(self, tracer: OperationTracer) -> Iterator[None]:
        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return tracer.call_module(module, args, kwargs)

        def undo_writes() -> None:
            while tracer.undo_actions:
                tracer.undo_actions.pop()()

        with ExitStack() as stack:
            stack.callback(replaying_threads.discard, threading.get_ident())
            replaying_threads.add(threading.get_ident())
            while torch._C._len_torch_function_stack():
                stack.enter_context(_pop_mode_temporarily())
            stack.enter_context(_disable_current_modes())
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.autograd.set_detect_anomaly(False))
            stack.enter_context(torch.inference_mode(self._is_inference_mode))
            # On one thread, each node has its own sequence number. `inference_mode` resets this.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(torch.set_grad_enabled(self._is_grad_enabled))
            stack.callback(_RandomState.capture().restore)
            for module in self._info.module.modules():
                stack.callback(_snapshot_attributes(module))
            stack.callback(undo_writes)
            stack.callback(patch_function(nn.Module, "__call__", call_module))
            yield

    def _run_passes(self, tracer: OperationTracer, options: ReplayOptions) -> None:
        call = Call(self._info.name, self._info.module_type)
        leaves = self._substitute_state(tracer, call, options)
        args, kwargs = self._recreate_arguments(leaves)
        for tensor in find_tensors((args, kwargs)).values():
            tracer.set_origin(tensor, Origin(Phase.INPUT, call, self._stack))
        self._random_state.restore()
        with ExitStack() as stack:
            for device_type in {*self._autocast_dtypes, *get_autocast_dtypes()}:
                dtype = self._autocast_dtypes.get(device_type)
                stack.enter_context(torch.autocast(device_type, dtype, dtype is not None, False))
            with tracer:
                outputs = find_tensors(self._info.module(*args, **kwargs))
        if not options.runs_backward or (NonFiniteKind.NAN, False) in tracer.faults:
            return
        pairs = [
            (outputs[path], gradient / options.loss_scale)
            for path, gradient in self.output_gradients.items()
            if not count_non_finite(gradient)
        ]
        for name, leaf in leaves.items():
            leaf.register_post_accumulate_grad_hook(partial(_check_gradient, tracer, name))
        roots, gradients = zip(*pairs, strict=True)
        inputs = _select_backward_inputs(roots, list(leaves.values()))
        try:
            with tracer:
                get_unpatched(torch.autograd.backward)(roots, gradients, inputs=inputs)
        except Exception:
            tracer.record_error()

    def _substitute_state(
        self, tracer: OperationTracer, call: Call, options: ReplayOptions
    ) -> dict[str, torch.Tensor]:
        """Give the modules new parameter objects and buffer copies, and return the new leaves.

        The backward pass then reaches neither the real gradients nor DDP's hooks.
        """
        substitutes, leaves = dict[int, torch.Tensor](), dict[str, torch.Tensor]()
        own_modules = list(self._info.module.modules())
        own_ids = {id(t) for m in own_modules for t in (m._parameters | m._buffers).values()}
        buffers = self._modules.get_buffers()
        for name, tensor in (self._modules.get_parameters() | buffers).items():
            if id(tensor) not in own_ids:
                continue
            if name in options.overwritten_buffers:
                tensor_copy = tensor.detach().nan_to_num(1.0, 1.0, -1.0)
            elif name in buffers:
                tensor_copy = tensor.detach().clone()
            elif tensor.requires_grad:
                tensor_copy = leaves[name] = nn.Parameter(tensor.detach())
                vars(tensor_copy).update(vars(tensor) | vars(tensor_copy))
            else:
                tensor_copy = tensor
            substitutes[id(tensor)] = tensor_copy
            tracer.set_origin(tensor_copy, Origin(Phase.PARAMETER, call, self._stack, name))
        for module in own_modules:
            for tensors in module._parameters, module._buffers:
                for name, tensor in list(tensors.items()):
                    tensors[name] = substitutes.get(id(tensor), tensor)
        return leaves

    def _recreate_arguments(self, leaves: dict[str, torch.Tensor]) -> Any:
        """Return copies of the arguments. An object such as a key-value cache is deep-copied."""
        tensors = {}
        for index, retained_input in enumerate(self._inputs.values()):
            tensor = retained_input.values.detach()
            if retained_input.requires_grad:
                leaves[f"{self._info.name}.input.{index}"] = tensor.requires_grad_()
            tensors[id(retained_input)] = tensor.clone()
        memo = {id(info.module): info.module for info in self._modules.infos}

        def recreate_leaf(leaf: Any) -> Any:
            if isinstance(leaf, _RetainedInput):
                return tensors[id(leaf)]
            with _DetachingCopyMode():
                return copy.deepcopy(leaf, memo)

        return _map_leaves(recreate_leaf, self._arguments)


class _DetachingCopyMode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Lets `copy.deepcopy` copy tensors that have an autograd history."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def _map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to whatever is not a plain tuple, list or dict."""
    if type(tree) in (tuple, list):
        return type(tree)([_map_leaves(function, child) for child in tree])
    if type(tree) is dict:
        return {key: _map_leaves(function, child) for key, child in tree.items()}
    return function(tree)


def _snapshot_attributes(module: nn.Module) -> Callable[[], None]:
    """Return a function that restores the attributes of `module`, and its containers' items."""
    attributes = vars(module)
    mutable_types = dict, list, set
    containers = [attributes, *(v for v in attributes.values() if isinstance(v, mutable_types))]
    snapshots = [dict(items) if isinstance(items, dict) else list(items) for items in containers]

    def restore() -> None:
        for container, snapshot in zip(containers, snapshots, strict=True):
            # An immutable subclass raises, and cannot have changed.
            with suppress(Exception):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(snapshot)

    return restore


def _check_gradient(tracer: OperationTracer, name: str, leaf: torch.Tensor) -> None:
    tracer.check_tensor(f"{name}.grad", None, True, leaf.grad)
    leaf.grad = None


def iter_nodes(roots: Sequence[torch.Tensor]) -> Iterator[Any]:
    """Yield each node of the autograd graph of `roots` once."""
    nodes = [root.grad_fn for root in roots]
    seen_nodes = {None}
    while nodes:
        if (node := nodes.pop()) not in seen_nodes:
            seen_nodes.add(node)
            yield node
            nodes += [input_node for input_node, _ in node.next_functions]


def _select_backward_inputs(
    roots: Sequence[torch.Tensor], leaves: list[torch.Tensor]
) -> list[torch.Tensor] | None:
    """Return `leaves` if the graph has other leaves, which must not receive a gradient.

    Otherwise return None, because a reentrant checkpoint does not accept `inputs`.
    """
    own_ids = set(map(id, leaves))
    reached_leaves = (node.variable for node in iter_nodes(roots) if hasattr(node, "variable"))
    return None if own_ids.issuperset(map(id, reached_leaves)) else leaves
