"""A LiteRT model, run one operator at a time."""

import copy
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...arrays.spec import VARIABLE_LENGTH, Array
from ...errors import UsageError, import_optional_dependency
from ...storage.discovery import make_natural_sort_key
from ..model_files import ModelPort, suppress_stderr
from .graph import GraphNode, GraphRunner
from .runner import LayerHook, LayerKind, ModelInputs, QuantizationGrid

_WEIGHTED_OPS = {"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"}
_WEIGHTED_OPS |= {"BATCH_MATMUL", "EMBEDDING_LOOKUP", "GATHER", "GATHER_ND"}
_STATEFUL_OPS = {"VAR_HANDLE", "HASHTABLE", "CALL_ONCE"}
_WEIGHTED_MODULE = re.compile(r"\.\w*(Linear|Conv)[^./]*$")


class LiteRtRunner(GraphRunner):
    """Tensors pass between operators dequantized, which loses nothing."""

    is_channels_last = True

    def __init__(self, path: Path) -> None:
        self._litert = import_optional_dependency("ai_edge_litert.interpreter", "litert")
        self._utils = import_optional_dependency("ai_edge_litert.tools.flatbuffer_utils", "litert")
        self._model = model = self._utils.read_model_from_bytearray(path.read_bytes())
        signature = model.signatureDefs[0] if model.signatureDefs else None
        self._graph = graph = model.subgraphs[signature.subgraphIndex if signature else 0]
        if len(model.signatureDefs or ()) > 1:
            self.limitation = "only the first of its signatures was run"
        self._names = [(tensor.name or b"").decode(errors="replace") for tensor in graph.tensors]
        for entry in [*signature.outputs, *signature.inputs] if signature else ():
            self._names[entry.tensorIndex] = entry.name.decode(errors="replace")
        for tensor in graph.tensors:
            # Convert arrays to lists, which can be compared and tested for emptiness.
            if tensor.quantization and tensor.quantization.zeroPoint is not None:
                _set_grid(tensor, tensor.quantization.scale, tensor.quantization.zeroPoint)
        counts = Counter(self._names)
        self._names = [
            name if counts[name] == 1 else f"{name}@{index}"
            for index, name in enumerate(self._names)
        ]
        self._grids = {
            self._names[index]: grid
            for index in range(len(graph.tensors))
            if not self._is_constant(index) and (grid := self._read_grid(index))
        }
        self._refitted: dict[str, QuantizationGrid] = {}
        self._interpreters: dict[int, tuple[Any, Any]] = {}
        self._graph_nodes = list(map(self._to_graph_node, graph.operators))
        is_stateful = any(node.op_type in _STATEFUL_OPS for node in self._graph_nodes)
        if is_stateful or any(tensor.isVariable for tensor in graph.tensors):
            raise UsageError(
                f"{path.name} has variables, so its operators cannot run in isolation."
            )
        output_names = [self._names[index] for index in graph.outputs]
        outputs = {name: name for name in sorted(output_names, key=make_natural_sort_key)}
        super().__init__(
            path.name, list(map(self._to_port, graph.inputs)), self._graph_nodes, outputs, {}
        )

    def get_grid(self, tensor: str) -> QuantizationGrid | None:
        return self._grids.get(tensor)

    def override(self, tensor: str, values: Array) -> Array:
        if grid := self._grids.get(tensor):
            self._refitted[tensor] = grid.refit(values)
        return values

    def run(self, inputs: ModelInputs, hook: LayerHook) -> dict[str, Array]:
        self._refitted.clear()
        return super().run(inputs, hook)

    def execute(self, index: int, arguments: Sequence[Any]) -> Sequence[Any]:
        node = self._graph_nodes[index]
        grids = self._resolve_grids(node)
        key = grids, [argument.shape for argument in arguments]
        if index not in self._interpreters or self._interpreters[index][0] != key:
            self._interpreters[index] = key, self._create_interpreter(index, arguments, grids)
        interpreter = self._interpreters[index][1]
        for port, tensor, values in zip(
            interpreter.get_input_details(), node.inputs, arguments, strict=True
        ):
            stored_values = grids[tensor].quantize(values) if tensor in grids else values
            interpreter.set_tensor(port["index"], np.asarray(stored_values, port["dtype"]))
        interpreter.invoke()
        results = (
            interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()
        )
        return [
            grids[tensor].dequantize(stored_values) if tensor in grids else stored_values
            for tensor, stored_values in zip(node.outputs, results, strict=True)
        ]

    def _resolve_grids(self, node: GraphNode) -> dict[str, QuantizationGrid]:
        """Return the grids of a node's tensors. Tensors that share a grid are refitted together."""
        changes = {
            self._grids[tensor]: self._refitted[tensor]
            for tensor in node.inputs
            if self._refitted.get(tensor, self._grids.get(tensor)) != self._grids.get(tensor)
        }
        grids = {
            tensor: changes.get(grid, grid)
            for tensor in (*node.inputs, *node.outputs)
            if (grid := self._grids.get(tensor))
        }
        self._refitted |= {tensor: grids[tensor] for tensor in node.outputs if tensor in grids}
        return grids

    def _create_interpreter(
        self, index: int, arguments: Sequence[Array], grids: dict[str, QuantizationGrid]
    ) -> Any:
        """Return an interpreter for a model that contains only operator `index`."""
        utils, node = self._utils, self._graph_nodes[index]
        operator, model = copy.copy(self._graph.operators[index]), copy.copy(self._model)
        model.buffers, model.metadata, model.signatureDefs = [utils.BufferT()], None, None
        model.metadataBuffer = None
        graph = utils.SubGraphT()
        used = [*operator.inputs, *operator.outputs, *(operator.intermediates or ())]
        positions = {
            old_index: new_index
            for new_index, old_index in enumerate(dict.fromkeys(i for i in used if i >= 0))
        }
        graph.tensors = [
            self._copy_tensor(self._graph.tensors[old_index], model) for old_index in positions
        ]
        by_name = {self._names[old_index]: new_index for old_index, new_index in positions.items()}
        for tensor, values in zip(node.inputs, arguments, strict=True):
            graph.tensors[by_name[tensor]].shape = list(values.shape)
        for tensor, grid in grids.items():
            if grid != self._grids[tensor]:
                _set_grid(graph.tensors[by_name[tensor]], grid.scale, grid.zero_point)
        for field in "inputs", "outputs", "intermediates":
            setattr(
                operator,
                field,
                [positions.get(old_index, -1) for old_index in getattr(operator, field) or ()],
            )
        graph.operators, graph.outputs = [operator], operator.outputs
        graph.inputs = [by_name[tensor] for tensor in node.inputs]
        if (
            node.inputs
            and (source := node.inputs[0]) in grids
            and grids[source] != self._grids[source]
        ):
            self._requantize_constants(graph, model, self._grids[source], grids[source])
        model.subgraphs = [graph]
        if _has_subgraph_call(operator):
            for callee in map(copy.copy, self._model.subgraphs[1:]):
                callee.tensors = [self._copy_tensor(tensor, model) for tensor in callee.tensors]
                model.subgraphs.append(callee)
        content = bytes(utils.convert_object_to_bytearray(model))
        with suppress_stderr():
            interpreter = self._litert.Interpreter(model_content=content)
            interpreter.allocate_tensors()
        return interpreter

    def _copy_tensor(self, tensor: Any, model: Any) -> Any:
        """Return a copy of `tensor`, whose data is appended to the buffers of `model`."""
        tensor, buffer = copy.copy(tensor), self._utils.BufferT()
        if (data := self._model.buffers[tensor.buffer].data) is not None:
            buffer.data = np.frombuffer(data, np.uint8)
        tensor.buffer = len(model.buffers)
        model.buffers.append(buffer)
        return tensor

    def _requantize_constants(
        self, graph: Any, model: Any, old_grid: QuantizationGrid, new_grid: QuantizationGrid
    ) -> None:
        """Update a bias or a pad value, which kernels tie to the grid of the first input."""
        for position, index in enumerate(graph.operators[0].inputs):
            tensor = graph.tensors[index]
            buffer, parameters = model.buffers[tensor.buffer], tensor.quantization
            if index < 0 or buffer.data is None or not (parameters and parameters.scale):
                continue
            dtype = self._get_dtype(tensor)
            if position == 2 and dtype.itemsize >= 4:
                ratio, limits = new_grid.scale / old_grid.scale, np.iinfo(np.int32)
                stored_values = np.rint(buffer.data.view(dtype) / ratio).clip(
                    limits.min, limits.max
                )
                _set_grid(tensor, np.multiply(parameters.scale, ratio), parameters.zeroPoint)
            elif (parameters.scale, parameters.zeroPoint) == (
                [old_grid.scale],
                [old_grid.zero_point],
            ):
                stored_values = buffer.data.view(dtype)
                # The lowest integer pads a max pool, where it stands for minus infinity.
                stored_values = np.where(
                    stored_values == old_grid.low,
                    new_grid.low,
                    new_grid.quantize(old_grid.dequantize(stored_values)),
                )
                _set_grid(tensor, new_grid.scale, new_grid.zero_point)
            else:
                continue
            buffer.data = stored_values.astype(dtype).view(np.uint8)

    def _to_graph_node(self, operator: Any) -> GraphNode:
        op_type = self._utils.opcode_to_name(self._model, operator.opcodeIndex)
        indices = [index for index in operator.inputs if index >= 0]
        inputs = [self._names[index] for index in indices if not self._is_constant(index)]
        outputs = [self._names[index] for index in operator.outputs]
        kind = LayerKind.RELU if op_type.startswith("RELU") else LayerKind.OTHER
        weights = indices[:1] if op_type.startswith("GATHER") else indices[:2]
        if op_type in _WEIGHTED_OPS and (
            "CONV" in op_type
            or op_type == "FULLY_CONNECTED"
            or any(map(self._is_constant, weights))
        ):
            kind = LayerKind.WEIGHTED
        elif op_type == "ADD" and len(inputs) == 1:
            kind = LayerKind.BIAS
        elif op_type == "RESHAPE":
            kind = LayerKind.IDENTITY
        tensors = [self._graph.tensors[index] for index in (*indices, *operator.outputs)]
        input_name, output_name = (
            (tensor.name or b"").decode(errors="replace") for tensor in (tensors[0], tensors[-1])
        )
        return GraphNode(
            outputs[0],
            op_type,
            list(dict.fromkeys(inputs)),
            outputs,
            kind,
            _parse_module_paths(output_name, input_name if kind is LayerKind.WEIGHTED else ""),
            is_quantized=any(
                tensor.quantization and tensor.quantization.scale for tensor in tensors
            ),
            is_conversion=op_type in ("QUANTIZE", "DEQUANTIZE"),
            reads_shape_only=op_type == "SHAPE",
        )

    def _to_port(self, index: int) -> ModelPort:
        tensor, name = self._graph.tensors[index], self._names[index]
        shape = tuple(
            max(length, VARIABLE_LENGTH) for length in tensor.shapeSignature or tensor.shape or ()
        )
        dtype = np.dtype(np.float32) if name in self._grids else self._get_dtype(tensor)
        return ModelPort(name, shape, dtype)

    def _read_grid(self, index: int) -> QuantizationGrid | None:
        tensor = self._graph.tensors[index]
        parameters = tensor.quantization
        if not (parameters and len(parameters.scale or ()) == 1 and parameters.scale[0]):
            return None
        if (dtype := self._get_dtype(tensor)).kind not in "iu":
            return None
        return QuantizationGrid.from_dtype(parameters.scale[0], parameters.zeroPoint[0], dtype)

    def _get_dtype(self, tensor: Any) -> np.dtype[Any]:
        name = self._utils.type_to_name(tensor.type).lower()
        return np.dtype(name if name in np.sctypeDict else "u1")

    def _is_constant(self, index: int) -> bool:
        tensor = self._graph.tensors[index]
        data = self._model.buffers[tensor.buffer].data
        return (data is not None and len(data) > 0) or 0 in (tensor.shape or ())


def _set_grid(tensor: Any, scale: Any, zero_point: Any) -> None:
    tensor.quantization = parameters = copy.copy(tensor.quantization)
    parameters.scale, parameters.zeroPoint = np.ravel(scale).tolist(), np.ravel(zero_point).tolist()


def _has_subgraph_call(operator: Any) -> bool:
    options = filter(None, (operator.builtinOptions, operator.builtinOptions2))
    return any("subgraph" in field.lower() for option in options for field in vars(option))


def _parse_module_paths(tensor_name: str, input_name: str) -> list[str]:
    """Return the PyTorch modules in a name from litert-torch, innermost first.

    A name lists paths like "pkg.Model/pkg.Sequential_layer1/pkg.Conv2d_0;". The converter
    appends the paths of constants that operators share, and prepends the path of the input if
    it has folded part of that module, such as a LayerNorm's bias, into the weights.
    """
    first, *other_parts = tensor_name.split(";")
    if first == input_name.partition(";")[0] and not _WEIGHTED_MODULE.search(first):
        first = next(filter(_WEIGHTED_MODULE.search, other_parts), first)
    paths: list[str] = []
    for segment in first.split("/")[1:]:
        if match := re.search(r"\._?[A-Z][^._]*_(.+)", segment):
            paths.append(f"{paths[-1]}.{match[1]}" if paths else match[1])
    return paths[::-1]
