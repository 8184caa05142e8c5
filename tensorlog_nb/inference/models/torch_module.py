"""A PyTorch module, observed through hooks that are removed after each run."""

import inspect
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from ...arrays.spec import Array
from ...arrays.trees import flatten_tree
from .runner import (
    INPUT_TYPE,
    QUANTIZED,
    Layer,
    LayerHook,
    LayerKind,
    ModelInputs,
)
from .torch_graph import GraphTracer, is_exported_graph
from .torch_tensors import apply_hook, is_activation, to_array

# Observers and running statistics are small. Larger buffers are weights, which no run updates.
MAX_CLONED_BUFFER_SIZE = 1 << 16


class TorchRunner:
    is_channels_last = False

    def __init__(self, module: Any) -> None:
        self._module = module
        self._is_compiled = any(
            hasattr(child, "_orig_mod") or child._compiled_call_impl for child in module.modules()
        )
        inner_module = getattr(module, "_orig_mod", module)
        self.name, self.limitation = type(inner_module).__name__, ""
        self.input_names = []
        if isinstance(inner_module, torch.jit.ScriptModule):
            self.name = "TorchScript module"
        else:
            self.input_names = list(inspect.signature(inner_module.forward).parameters)
        if any(isinstance(child, torch.jit.ScriptModule) for child in module.modules()):
            self.limitation = "TorchScript does not expose the layers inside a scripted module"

    def run(self, inputs: ModelInputs, hook: LayerHook) -> dict[str, Array]:
        with ExitStack() as stack:
            if is_exported_graph(self._module):
                return self._call(GraphTracer(self._module, hook), inputs)
            _ModuleTracer(hook).attach(self._module, stack)
            if self._is_compiled:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            return self._call(self._module, inputs)

    def run_optimized(self, inputs: ModelInputs) -> dict[str, Array] | None:
        return self._call(self._module, inputs) if self._is_compiled else None

    def _call(self, forward: Any, inputs: ModelInputs) -> dict[str, Array]:
        is_dict = isinstance(inputs, Mapping)
        arguments = pytree.tree_map(self._convert_input, dict(inputs) if is_dict else inputs)
        with _preserve_state(self._module), torch.no_grad():
            result = forward(**arguments) if is_dict else forward(*arguments)
        leaves = {"output": result} if torch.is_tensor(result) else flatten_tree(result)
        return {name: to_array(leaf) for name, leaf in leaves.items() if torch.is_tensor(leaf)}

    def _convert_input(self, value: Any) -> Any:
        """Return a copy of an array, with the device and the float dtype of the parameters."""
        if not hasattr(value, "__array__"):
            return value
        tensor = value.detach() if torch.is_tensor(value) else torch.tensor(value.__array__())
        if (parameter := next(self._module.parameters(), None)) is None:
            return tensor.clone()
        is_float = tensor.is_floating_point() and parameter.is_floating_point()
        return tensor.to(parameter.device, parameter.dtype if is_float else None, copy=True)


class _ModuleTracer:
    """Reports each tensor once: as the output of its innermost module, or else as an input."""

    def __init__(self, hook: LayerHook) -> None:
        self._hook = hook
        self._layers = WeakIdKeyDictionary()
        """The layer and the version counter of each tensor that was reported."""
        self._call_counts = Counter[str]()
        self._total_call_count = 0
        self._calls: list[tuple[str, list[str], int]] = []
        """For each running module: its name, its input layers, and the number of earlier calls."""
        self._unread: dict[str, None] = {}
        """Layers that no module has read, from which functional code computes the next tensor."""

    def attach(self, root: Any, stack: ExitStack) -> None:
        # The children of these layers are parametrizations, adapters or fake quantizers.
        inner_modules = {
            child
            for module in root.modules()
            if _get_kind(module) is not LayerKind.OTHER
            for child in list(module.modules())[1:]
        }
        for path, module in root.named_modules():
            if not (isinstance(module, torch.jit.ScriptModule) or module in inner_modules):
                enter = partial(self._enter_module, path)
                stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(partial(self._exit_module, path)))

    def _enter_module(self, path: str, module: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        self._call_counts[path] += 1
        self._total_call_count += 1
        count = self._call_counts[path]
        name = f"{path}#{count}" if count > 1 else path or "output"
        args, input_names = list(args), []
        # Only the first argument of a container is an activation for certain.
        for position, tensor in enumerate(args[:1] if next(module.children(), None) else args):
            if is_activation(tensor):
                label = f"{name}.input{position or ''}" if path else f"input{position or ''}"
                if known_layer := self._get_layer(tensor):
                    # The other model may compute this input in code that no hook observes.
                    known_layer.scopes.append(label)
                else:
                    sources = self._take_unread_tensors()
                    # A functional ReLU may be fused in the other model, as an nn.ReLU may.
                    is_relu = len(sources) == 1 and not tensor.is_quantized and tensor.min() == 0
                    kind = LayerKind.RELU if is_relu else LayerKind.OTHER
                    layer = Layer(label, INPUT_TYPE, kind, [label], sources, "")
                    args[position] = tensor = self._report(layer, tensor)
                input_names.append(self._layers[tensor][0].name)
                self._unread.pop(input_names[-1], None)
        self._calls.append((name, input_names, self._total_call_count))
        return tuple(args), kwargs

    def _exit_module(self, path: str, module: Any, args: Any, output: Any) -> Any:
        # litert-torch's paths omit the containers that are never called, such as a ModuleList.
        call_path = ".".join(call[0].rpartition(".")[2] for call in self._calls[1:])
        name, input_names, call_count = self._calls.pop()
        is_leaf = call_count == self._total_call_count
        leaves, structure = pytree.tree_flatten(output)
        positions = [position for position, leaf in enumerate(leaves) if is_activation(leaf)]
        is_replaced = False
        for position in positions:
            suffix, tensor = f".{position}" if position > positions[0] else "", leaves[position]
            scopes = [f"{path}#{self._call_counts[path]}{suffix}", f"{path}{suffix}"]
            if call_path != name:
                scopes.append(call_path + suffix)
            if (known_layer := self._get_layer(tensor)) and not is_leaf:
                known_layer.scopes.extend(scopes)
                continue
            layer = Layer(
                name + suffix,
                type(module).__name__,
                LayerKind.IDENTITY if known_layer else _get_kind(module),
                scopes,
                input_names if is_leaf else self._take_unread_tensors(),
                QUANTIZED if _is_quantized(module) else "",
            )
            leaves[position] = self._report(layer, tensor)
            is_replaced |= leaves[position] is not tensor
        return pytree.tree_unflatten(leaves, structure) if is_replaced else None

    def _get_layer(self, tensor: Any) -> Any:
        layer, version = self._layers.get(tensor, (None, None))
        return layer if version == tensor._version else None

    def _take_unread_tensors(self) -> list[str]:
        names, self._unread = list(self._unread), {}
        return names

    def _report(self, layer: Layer, tensor: Any) -> Any:
        tensor = apply_hook(self._hook, layer, tensor)
        self._layers[tensor] = layer, tensor._version
        self._unread[layer.name] = None
        return tensor


@contextmanager
def _preserve_state(root: Any) -> Iterator[None]:
    """Run in evaluation mode, and restore the mode, the buffers and the random state afterwards."""
    devices = {tensor.device for tensor in root.parameters() if tensor.is_cuda}
    with ExitStack() as stack:
        # Inference tensors have no version counter.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.random.fork_rng(devices))
        for module in root.modules():
            # A frozen TorchScript module has no mode.
            if getattr(module, "training", False):
                stack.callback(setattr, module, "training", True)
                module.training = False
            for name, buffer in list(module._buffers.items()):
                if buffer is not None and buffer.numel() <= MAX_CLONED_BUFFER_SIZE:
                    stack.callback(module._buffers.__setitem__, name, buffer)
                    module._buffers[name] = buffer.detach().clone()
        yield


def _get_kind(module: Any) -> LayerKind:
    type_names = " ".join(cls.__name__ for cls in type(module).__mro__)
    if re.search("Conv|Linear|Embedding", type_names) and hasattr(module, "weight"):
        return LayerKind.WEIGHTED
    if "BatchNorm" in type_names and hasattr(module, "running_mean"):
        return LayerKind.BATCH_NORM
    if isinstance(module, torch.nn.Flatten | torch.nn.Unflatten):
        return LayerKind.IDENTITY
    return LayerKind.RELU if isinstance(module, torch.nn.ReLU | torch.nn.ReLU6) else LayerKind.OTHER


def _is_quantized(module: Any) -> bool:
    """Return whether `module` is of a quantized class, or has a quantized or integer weight."""
    weight = module._parameters.get("weight", module._buffers.get("weight"))
    if weight is None:
        return "quant" in type(module).__module__.lower()
    is_subclass = type(weight) not in (torch.Tensor, torch.nn.Parameter)
    return is_subclass or weight.element_size() == 1 or "qat" in type(module).__module__
