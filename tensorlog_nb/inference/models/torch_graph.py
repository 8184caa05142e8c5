"""A graph from `torch.export`, whose operators replace the modules that hooks would observe."""

import inspect
from typing import Any

import torch

from .runner import QUANTIZED, Layer, LayerHook, LayerKind
from .torch_tensors import apply_hook, is_activation

_KINDS = {
    LayerKind.WEIGHTED: ("conv", "linear", "addmm", "embedding"),
    LayerKind.BATCH_NORM: ("batch_norm", "_native_batch_norm"),
    LayerKind.RELU: ("relu", "hardtanh"),
    LayerKind.IDENTITY: ("dropout", "clone"),
}


def is_exported_graph(module: Any) -> bool:
    return isinstance(module, torch.fx.GraphModule) and any(
        isinstance(node.target, torch._ops.OpOverload) for node in module.graph.nodes
    )


class GraphTracer:
    def __init__(self, module: Any, hook: LayerHook) -> None:
        self._module, self._hook = module, hook
        self._interpreter = torch.fx.Interpreter(module)
        self._interpreter.extra_traceback = False
        self._run_plain_node, self._interpreter.run_node = (
            self._interpreter.run_node,
            self._run_node,
        )
        self._upstream: dict[Any, list[str]] = {}
        """For each node that depends on the inputs, the nearest layers that it stands for."""
        self._dequantized: dict[Any, tuple[Any, Any]] = {}
        """For each quantized tensor with readers left, its first dequantization and the result."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(self._module.forward).bind(*args, **kwargs)
        return self._interpreter.run(*arguments.args)

    def _run_node(self, node: Any) -> Any:
        # PT2E gives each reader of a quantized tensor its own dequantization. They are one layer.
        if not _get_op_name(node).startswith("dequantize") or node.args[0] not in self._upstream:
            return self._trace_node(node)
        source = node.args[0]
        if source not in self._dequantized:
            self._dequantized[source] = node, self._trace_node(node)
        first, value = self._dequantized[source]
        self._upstream[node] = self._upstream[first]
        if node is max(source.users):
            del self._dequantized[source]
            return value
        # A reader may modify its input in place.
        return value.clone()

    def _trace_node(self, node: Any) -> Any:
        value = self._run_plain_node(node)
        sources = [
            self._upstream[source] for source in node.all_input_nodes if source in self._upstream
        ]
        if node.op == "output" or not (sources or node.op == "placeholder"):
            return value
        inputs = self._upstream[node] = list(
            dict.fromkeys(name for names in sources for name in names)
        )
        is_quantized_next = len(node.users) == 1 and _get_op_name(*node.users).startswith(
            "quantize"
        )
        if is_quantized_next or not is_activation(value):
            return value
        # The output of a dequantization stands for the operator before the quantization.
        origin = node
        while "quantize" in _get_op_name(origin) and origin.args[0] in self._upstream:
            if self._upstream[origin.args[0]] == [origin.args[0].name]:
                break
            origin = origin.args[0]
        op_name = _get_op_name(origin)
        kind = next(
            (kind for kind, names in _KINDS.items() if op_name.startswith(names)), LayerKind.OTHER
        )
        paths = [path for path, _ in origin.meta.get("nn_module_stack", {}).values() if path]
        is_quantized = any(
            "quantize" in _get_op_name(member) for member in (node, *node.all_input_nodes)
        )
        layer = Layer(
            node.name,
            op_name,
            kind,
            [origin.name, *paths[::-1]],
            inputs,
            QUANTIZED if is_quantized else "",
            module_path=paths[-1] if paths else "",
        )
        self._upstream[node] = [node.name]
        return apply_hook(self._hook, layer, value)


def _get_op_name(node: Any) -> str:
    return str(getattr(node.target, "__name__", node.op)).partition(".")[0]
