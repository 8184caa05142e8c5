"""Following non-finite values through a replay, one operation at a time.

Many are computed on purpose and masked before a module returns, as under `torch.where`. So an
origin is only remembered, by storage, and becomes a fault when a module outputs its value.
"""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Container, Sequence
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ...core.trail import Phase, Stack
from ..steps.records import Call, Fault, NonFiniteKind, Origin
from .interception import no_dispatch_modes, no_function_modes
from .modules import ModuleIndex
from .tensors import (
    UnsupportedTensorError,
    copy_to_host,
    count_non_finite,
    find_tensors,
    get_version,
    unwrap_tensor,
)

_INFINITIES = NonFiniteKind.POSITIVE_INF, NonFiniteKind.NEGATIVE_INF

type _Origins = dict[NonFiniteKind, Origin]


class ReplayAborted(BaseException):
    """Ends a replay. It is no `Exception`, so that the model's code does not catch it."""


class _Site(NamedTuple):
    call: Call
    stack: Stack


class OperationTracer(TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that finds origins, blocks collectives and journals external writes."""

    supports_higher_order_operators = True

    def __init__(
        self,
        modules: ModuleIndex,
        get_stack: Callable[[FrameType], Stack],
        kept_kinds: Container[NonFiniteKind],
    ) -> None:
        super().__init__()
        self.faults: dict[tuple[NonFiniteKind, bool], Fault] = {}
        """The first fault of each kind, in the forward pass (False) and the backward pass."""
        self.undo_actions: list[Callable[[], object]] = []
        self._inspected_nan: Origin | None = None
        """The origin of the last NaN that a running module compared or passed to a failing op."""
        self._modules, self._get_stack, self._kept_kinds = modules, get_stack, kept_kinds
        self._thread = threading.get_ident()
        self._calls: list[Call] = []
        self._call_counts = Counter[str]()
        self._origins: dict[StorageWeakRef | None, _Origins] = {}
        self._own_storages: set[StorageWeakRef | None] = set()
        self._sites: dict[int, _Site] = {}
        self._hooked_nodes: set[Any] = set()
        self._node_origins: list[Origin] = []
        self._last_site: _Site | None = None

    def set_origin(self, tensor: torch.Tensor, origin: Origin) -> None:
        """Attribute the non-finite values that `tensor` already contains to `origin`."""
        if counts := count_non_finite(tensor):
            self._origins[_get_storage(tensor)] = dict.fromkeys(counts, origin)

    def call_module(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Run `module`, and record a fault for each new kind of value in its outputs."""
        info = self._modules.get_info(module) if self._thread == threading.get_ident() else None
        if not info or (self._calls and self._calls[-1].name == info.name):
            return module._call_impl(*args, **kwargs)
        call = Call(info.name, info.module_type, self._calls[-1] if self._calls else None)
        if torch._C._current_autograd_node() is None:
            self._call_counts[call.name] += 1
            call.number = self._call_counts[call.name]
        inputs = find_tensors(dict(enumerate(args)) | kwargs)
        versions = list(map(get_version, inputs.values()))
        self._calls.append(call)
        try:
            output = module._call_impl(*args, **kwargs)
        except Exception, SystemExit:
            self.record_error()
            self._keep_call_tensors(call, inputs, versions, {})
            raise
        finally:
            self._calls.pop()
        self._inspected_nan = None
        outputs = {f":{path}" if path else "": t for path, t in find_tensors(output).items()}
        site = _Site(call, self._get_stack(sys._getframe()))
        for suffix, tensor in outputs.items():
            self.check_tensor(call.label + suffix, site, False, tensor)
            if tensor.grad_fn:
                self._hook_nodes(tensor.grad_fn)
        self._keep_call_tensors(call, inputs, versions, outputs)
        return output

    def record_error(self) -> None:
        """Record a fault for the NaN, if any, that the code inspected before it raised."""
        if origin := self._inspected_nan:
            key = NonFiniteKind.NAN, origin.phase is Phase.BACKWARD
            self.faults.setdefault(key, Fault(NonFiniteKind.NAN, origin, "", 1))

    def check_tensor(
        self, name: str, site: _Site | None, is_gradient: bool, tensor: torch.Tensor
    ) -> None:
        """Record a fault for each new kind of non-finite value in a module's tensor."""
        with no_function_modes(), no_dispatch_modes():
            counts = count_non_finite(tensor)
            if not counts or (NonFiniteKind.NAN, False) in self.faults:
                return
            origins = self._origins.setdefault(_get_storage(tensor), {})
        site = site or self._last_site
        assert site
        for kind, count in counts.items():
            # A custom kernel writes its output without passing through the dispatcher.
            untraced_origin = Origin(Phase.BACKWARD if is_gradient else Phase.FORWARD, *site)
            fault = Fault(kind, origins.setdefault(kind, untraced_origin), name, count)
            self.faults.setdefault((kind, is_gradient), fault)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for cls in types):
            # The subclass decomposes the operation, and this mode then sees the parts.
            return NotImplemented
        namespace, kwargs = str(func.namespace), kwargs or {}
        if "c10d" in namespace or namespace in ("symm_mem", "fsdp"):
            raise ReplayAborted
        if getattr(func, "is_view", False):
            self._record_site()
            return func(*args, **kwargs)
        leaves = tree_leaves((args, kwargs))
        inputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        written_tensors = _get_written_tensors(func, args, kwargs)
        self._journal_side_effects(leaves, written_tensors)
        site = self._record_site()
        try:
            result = func(*args, **kwargs)
        except Exception:
            self._record_inspection(inputs)
            raise
        returned_tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        input_storages = set(map(_get_storage, inputs))
        self._own_storages.update(set(map(_get_storage, returned_tensors)) - input_storages)
        if not written_tensors and not any(
            tensor.is_floating_point() for tensor in returned_tensors
        ):
            self._record_inspection(inputs)
        # The output of `empty` is uninitialized memory.
        if site and "empty" not in func.__name__ and "resize" not in func.__name__:
            for output in {
                id(tensor): tensor for tensor in (*returned_tensors, *written_tensors)
            }.values():
                self._trace_output(output, inputs, written_tensors, site, func)
        return result

    def _get_running_node(self) -> Any:
        """Return the autograd node that is running, unless it is recomputing a checkpoint."""
        is_forward = self._calls or torch.is_grad_enabled()
        return None if is_forward else torch._C._current_autograd_node()

    def _record_site(self) -> _Site | None:
        """Return the call and stack of this operation, or of the one that it differentiates."""
        if not self._calls and (node := torch._C._current_autograd_node()):
            self._last_site = self._sites.get(node._sequence_nr(), self._last_site)
        if not self._get_running_node() and (self._calls or self._last_site):
            call = self._calls[-1] if self._calls else self._last_site and self._last_site.call
            assert call
            self._last_site = _Site(call, self._get_stack(sys._getframe()))
            # Autograd creates the node of an operation before this mode runs it.
            self._sites.setdefault(torch.autograd._get_sequence_nr() - 1, self._last_site)
        return self._last_site

    def _journal_side_effects(self, leaves: Sequence[Any], written: list[torch.Tensor]) -> None:
        for tensor in written:
            if _get_storage(tensor) not in self._own_storages:
                self.undo_actions.append(partial(tensor.data.copy_, tensor.detach().clone()))
        for leaf in leaves:
            if isinstance(leaf, torch.Generator):
                self.undo_actions.append(partial(leaf.set_state, leaf.get_state()))

    def _record_inspection(self, inputs: Sequence[torch.Tensor]) -> None:
        for tensor in inputs:
            origin = self._origins.get(_get_storage(tensor), {}).get(NonFiniteKind.NAN)
            if origin and NonFiniteKind.NAN in count_non_finite(tensor):
                self._inspected_nan = origin

    def _trace_output(
        self,
        output: torch.Tensor,
        inputs: Sequence[torch.Tensor],
        written: Sequence[torch.Tensor],
        site: _Site,
        func: Any,
    ) -> None:
        """Attribute each non-finite value of `output` to an input, or else to this operation."""
        storage = _get_storage(output)
        if not (kinds := count_non_finite(output)):
            if storage in self._origins and _covers_storage(output):
                del self._origins[storage]
            return
        node = self._get_running_node()
        phase = Phase.BACKWARD if node else Phase.FORWARD
        input_origins: _Origins = {}
        for tensor in inputs:
            known_origins = self._origins.get(_get_storage(tensor), {})
            # The previous values of an overwritten tensor are known only from its origins.
            is_overwritten = any(tensor is other for other in written)
            for kind in known_origins if is_overwritten else count_non_finite(tensor):
                input_origins.setdefault(kind, known_origins.get(kind) or Origin(phase, *site))
        operation = node.name() if node else _format_operation(func)
        origins = self._origins.setdefault(storage, {})
        for kind in kinds:
            explanations = (kind,) if kind is NonFiniteKind.NAN else (kind, *_INFINITIES)
            origin = next(
                (input_origins[other] for other in explanations if other in input_origins), None
            )
            if not origin:
                origin = Origin(phase, *site, operation)
                if kind is NonFiniteKind.NAN:
                    origin.source = next(
                        (input_origins[k] for k in _INFINITIES if k in input_origins), None
                    )
                if node and kind in self._kept_kinds:
                    self._node_origins.append(origin)
            origins[kind] = origin

    def _hook_nodes(self, last_node: Any) -> None:
        nodes = [last_node]
        while nodes:
            if (
                node := nodes.pop()
            ) not in self._hooked_nodes and node._sequence_nr() in self._sites:
                self._hooked_nodes.add(node)
                self.undo_actions.append(node.register_hook(self._keep_node_tensors).remove)
                nodes += [input_node for input_node, _ in node.next_functions if input_node]

    def _keep_node_tensors(self, grad_inputs: Any, grad_outputs: Any) -> None:
        """Copy the gradients on both sides of a node that returns a new non-finite value."""
        new_origins, self._node_origins = self._node_origins, []
        sides = {"grad_output": grad_outputs, "grad_input": grad_inputs}
        with no_function_modes(), no_dispatch_modes():
            for gradient in find_tensors(grad_inputs).values():
                for origin in self._origins.get(_get_storage(gradient), {}).values():
                    if origin in new_origins and not origin.tensors:
                        _copy_tensors(origin, {f".{p}": t for p, t in find_tensors(sides).items()})

    def _keep_call_tensors(
        self,
        call: Call,
        inputs: dict[str, torch.Tensor],
        versions: Sequence[int | None],
        outputs: dict[str, torch.Tensor],
    ) -> None:
        """Copy the outputs and the unmodified inputs of `call`, if it computed a fault."""
        for fault in self.faults.values():
            origin = fault.origin
            if origin.call is call and fault.kind in self._kept_kinds and not origin.tensors:
                unmodified_inputs = {
                    f".input.{path}": tensor
                    for (path, tensor), version in zip(inputs.items(), versions, strict=True)
                    if version == get_version(tensor)
                    and (version is not None or all(tensor is not t for t in outputs.values()))
                }
                with no_function_modes(), no_dispatch_modes():
                    _copy_tensors(origin, outputs | unmodified_inputs)


def _copy_tensors(origin: Origin, tensors: dict[str, torch.Tensor]) -> None:
    assert origin.call
    for suffix, tensor in tensors.items():
        try:
            origin.tensors.append((origin.call, suffix, copy_to_host(tensor)))
        except UnsupportedTensorError:
            continue


def _get_storage(tensor: torch.Tensor) -> StorageWeakRef | None:
    """Return a key that views share, or None for a tensor without storage, such as a sparse one."""
    try:
        return StorageWeakRef(unwrap_tensor(tensor).untyped_storage())
    except UnsupportedTensorError, RuntimeError:
        return None


def _covers_storage(tensor: torch.Tensor) -> bool:
    return _get_storage(tensor) is None or tensor.nbytes >= tensor.untyped_storage().nbytes()


def _get_written_tensors(func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    if not (hasattr(func, "_schema") and func._schema.is_mutable):
        return []
    written_tensors = [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(func._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]
    return [leaf for leaf in tree_leaves(written_tensors) if isinstance(leaf, torch.Tensor)]


def _format_operation(func: Any) -> str:
    """Return `layer_norm` for `aten.native_layer_norm.default`, and `log` for `aten.log_`."""
    return str(func.__name__).partition(".")[0].strip("_").removeprefix("native_")
