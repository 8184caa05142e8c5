"""An ONNX model, run by ONNX Runtime one node at a time."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...arrays.spec import VARIABLE_LENGTH, Array
from ...errors import UsageError, import_optional_dependency
from ...text_formatting import format_list
from ..model_files import ModelPort, format_runtime_error
from .graph import GraphNode, GraphRunner
from .runner import LayerKind, ModelInputs, QuantizationGrid

_QUANTIZE, _DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
_QOPERATOR_PREFIXES = "QLinear", "QGemm"
_INTEGER_OPS = {"MatMulInteger", "ConvInteger"}
_QUANTIZED_OPS = {*_INTEGER_OPS, "MatMulNBits", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"}
_WEIGHTED_OPS = {*_QUANTIZED_OPS, "Conv", "ConvTranspose", "Gemm", "MatMul", "Gather"}
_COPYING_OPS = {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Expand", "Slice"}
_COPYING_OPS |= {"Split", "Gather", "MaxPool"}
_KINDS = {
    "BatchNormalization": LayerKind.BATCH_NORM,
    "Relu": LayerKind.RELU,
    "Clip": LayerKind.RELU,
    "Identity": LayerKind.IDENTITY,
    "Reshape": LayerKind.IDENTITY,
}
# A thread pool pays off only for nodes with large weights.
_MIN_THREADED_SIZE = 1 << 16


class OnnxRunner(GraphRunner):
    """Weights are passed as inputs, so that all nodes of one type share a session."""

    def __init__(self, path: Path) -> None:
        self._onnx = onnx = import_optional_dependency("onnx", "onnx")
        self._runtime = import_optional_dependency("onnxruntime", "onnx")
        model = onnx.load(path, "protobuf")
        if model.functions:
            inliner = import_optional_dependency("onnx.inliner", "onnx")
            model = inliner.inline_local_functions(model)
        self._path, graph = path, model.graph
        self._opsets = [(opset.domain, opset.version) for opset in model.opset_import]
        self._ir_version = max(model.ir_version, 4)
        # Copies let the model, and with it a second copy of the weights, be freed.
        self._protos = [onnx.NodeProto.FromString(node.SerializeToString()) for node in graph.node]
        constants = {
            tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer
        }
        self._grids = dict(_iter_grids(self._protos, constants))
        self._bypassed = _find_redundant_conversions(self._protos, self._grids)
        self._sessions: dict[Any, Any] = {}
        self._node_sessions: dict[int, Any] = {}
        self._graph_nodes = list(_iter_graph_nodes(self._protos, constants))
        self.limitation = _describe_limitation(self._protos)
        ports = [self._to_port(value) for value in graph.input if value.name not in constants]
        outputs = {value.name: value.name for value in graph.output}
        super().__init__(path.name, ports, self._graph_nodes, outputs, constants)

    def get_grid(self, tensor: str) -> QuantizationGrid | None:
        return self._grids.get(tensor)

    def execute(self, index: int, arguments: Sequence[Any]) -> Sequence[Any]:
        if index in self._bypassed:
            return arguments[:1]
        if index not in self._node_sessions:
            self._node_sessions[index] = self._get_session(index, arguments)
        session, positions = self._node_sessions[index]
        feed = {name: arguments[position] for name, position in positions.items()}
        results: Sequence[Any] = session.run(None, feed)
        return results

    def run_optimized(self, inputs: ModelInputs) -> dict[str, Array] | None:
        """ONNX Runtime replaces Q and DQ nodes with integer kernels, which may overflow."""
        if not any(node.is_quantized for node in self._graph_nodes):
            return None
        options, feed = self._runtime.SessionOptions(), self.bind_inputs(inputs)
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            session = self._runtime.InferenceSession(self._path, options, ["CPUExecutionProvider"])
            results = session.run(None, feed)
        except Exception as error:  # ONNX Runtime's errors have no other base class.
            raise UsageError(f"{self.name} failed: {format_runtime_error(error)}") from None
        return dict(zip((output.name for output in session.get_outputs()), results, strict=True))

    def _get_session(self, index: int, arguments: Sequence[Any]) -> tuple[Any, dict[str, int]]:
        """Return a session for node `index`, and the position in `arguments` of each input."""
        onnx, node, proto = self._onnx, self._graph_nodes[index], self._protos[index]
        helper = onnx.helper
        # A subgraph refers to outer tensors by name, so its node keeps the original names.
        has_subgraph = _has_subgraph(proto)
        names = {
            tensor: tensor if has_subgraph else f"tensor_{position}"
            for position, tensor in enumerate([*node.inputs, *node.outputs])
        }
        single_node = helper.make_node(
            proto.op_type,
            [names.get(tensor, "") for tensor in proto.input],
            [names.get(tensor, "") for tensor in proto.output],
            domain=proto.domain,
        )
        single_node.attribute.extend(proto.attribute)
        graph = helper.make_graph([single_node], "node", [], [])
        graph.output.extend(onnx.ValueInfoProto(name=names[tensor]) for tensor in node.outputs)
        positions = {names[tensor]: position for position, tensor in enumerate(node.inputs)}
        for name, position in list(positions.items()):
            value = arguments[position]
            if isinstance(value, list):
                element_type = helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else 1
                graph.input.append(helper.make_tensor_sequence_value_info(name, element_type, None))
            elif value.dtype.isbuiltin == 2:
                # ONNX Runtime accepts no NumPy array of int4 or float8 weights.
                graph.initializer.append(onnx.numpy_helper.from_array(value, name))
                del positions[name]
            else:
                element_type = helper.np_dtype_to_tensor_dtype(value.dtype)
                graph.input.append(helper.make_tensor_value_info(name, element_type, None))
        is_threaded = node.kind is LayerKind.WEIGHTED and any(
            np.size(value) >= _MIN_THREADED_SIZE for value in arguments
        )
        opsets = [helper.make_opsetid(*opset) for opset in self._opsets]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=self._ir_version)
        key = model.SerializeToString(), is_threaded
        if key not in self._sessions:
            self._sessions[key] = self._create_session(*key)
        return self._sessions[key], positions

    def _create_session(self, content: bytes, is_threaded: bool) -> Any:
        options = self._runtime.SessionOptions()
        options.intra_op_num_threads = 0 if is_threaded else 1
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.graph_optimization_level = self._runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return self._runtime.InferenceSession(content, options, ["CPUExecutionProvider"])

    def _to_port(self, value: Any) -> ModelPort:
        tensor_type = value.type.tensor_type
        shape = tuple(
            axis.dim_value if axis.dim_value > 0 else VARIABLE_LENGTH
            for axis in tensor_type.shape.dim
        )
        dtype = self._onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
        return ModelPort(value.name, shape, dtype)


def _iter_graph_nodes(protos: Sequence[Any], constants: dict[str, Any]) -> Iterator[GraphNode]:
    # For each constant tensor, the initializers and operators that it is computed from.
    constant_sources = {name: {name} for name in constants}
    producer_types: dict[str, str] = {}
    for proto in protos:
        op_type, inputs = proto.op_type, list(_iter_inputs(proto))
        outputs = [tensor for tensor in proto.output if tensor]
        constant_inputs = [tensor for tensor in inputs if tensor in constant_sources]
        sources = {source for tensor in constant_inputs for source in constant_sources[tensor]}
        if len(constant_inputs) == len(inputs):
            constant_sources |= dict.fromkeys(outputs, sources | {op_type})
        first_producer = producer_types.get(inputs[0], "") if inputs else ""
        # Dynamic quantization dequantizes an integer product with a Cast and a Mul.
        is_rescaling = op_type in ("Cast", "Mul") and first_producer in _INTEGER_OPS
        stands_for = first_producer if is_rescaling and op_type == "Cast" else op_type
        producer_types |= dict.fromkeys(outputs, stands_for)
        kind = _KINDS.get(op_type, LayerKind.OTHER)
        weights = inputs[:1] if op_type == "Gather" else inputs[:2]
        if op_type in _WEIGHTED_OPS and any(tensor in constant_sources for tensor in weights):
            kind = LayerKind.WEIGHTED
        elif op_type == "Add" and constant_inputs:
            kind = LayerKind.BIAS
        is_conversion = is_rescaling or op_type in (_QUANTIZE, _DEQUANTIZE)
        yield GraphNode(
            proto.name or outputs[0],
            op_type,
            inputs,
            outputs,
            kind,
            _read_module_paths(proto) or _find_parameter_owners(sources),
            is_quantized=is_conversion or op_type in _QUANTIZED_OPS or _DEQUANTIZE in sources,
            is_conversion=is_conversion,
            reads_shape_only=op_type in ("Shape", "Size"),
        )


def _has_subgraph(proto: Any) -> bool:
    return any(attribute.HasField("g") for attribute in proto.attribute)


def _describe_limitation(protos: Sequence[Any]) -> str:
    if any(proto.op_type.startswith(_QOPERATOR_PREFIXES) for proto in protos):
        return "its QLinear operators cannot be isolated; quantize it in the QDQ format"
    op_types = sorted({proto.op_type for proto in protos if _has_subgraph(proto)})
    return f"the nodes inside {format_list(op_types)} cannot be isolated" if op_types else ""


def _iter_inputs(proto: Any) -> Iterator[str]:
    """Yield the tensors that a node reads, including outer tensors that its subgraphs read."""
    yield from filter(None, proto.input)
    for graph in (attribute.g for attribute in proto.attribute if attribute.HasField("g")):
        local_names = {value.name for value in (*graph.input, *graph.initializer)}
        local_names.update(tensor for node in graph.node for tensor in node.output)
        for node in graph.node:
            yield from (tensor for tensor in _iter_inputs(node) if tensor not in local_names)


def _read_module_paths(proto: Any) -> list[str]:
    """Return the PyTorch modules that contain a node, innermost first."""
    for entry in proto.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            # The list ends with the name of the FX node.
            return [path for path in re.findall(r"'([^']*)'", entry.value)[-2::-1] if path]
    # The TorchScript exporter names nodes like "/layer1/layer1.0/conv1/Conv".
    paths: list[str] = []
    previous = ""
    for segment in proto.name.split("/")[1:-1] if proto.name.startswith("/") else ():
        suffix = segment.removeprefix(f"{previous}.")
        paths.append(f"{paths[-1]}.{suffix}" if paths else suffix)
        previous = segment
    return paths[::-1]


def _find_parameter_owners(initializers: set[str]) -> list[str]:
    """Return the module paths in names such as "fc.bias", which outlive node metadata."""
    matches = (re.match(r"(.+)\.(weight|bias)", name) for name in initializers)
    return sorted({match[1] for match in matches if match})


def _iter_grids(
    protos: Sequence[Any], constants: dict[str, Any]
) -> Iterator[tuple[str, QuantizationGrid]]:
    """Yield the output of each per-tensor QuantizeLinear and DequantizeLinear, with its grid."""
    for proto in protos:
        if proto.op_type in (_QUANTIZE, _DEQUANTIZE) and len(proto.input) == 3:
            scale, zero_point = (constants.get(tensor, np.empty(0)) for tensor in proto.input[1:])
            if scale.size == zero_point.size == 1 and zero_point.dtype.kind in "iu":
                grid = QuantizationGrid.from_dtype(
                    scale.item(), zero_point.item(), zero_point.dtype
                )
                yield proto.output[0], grid


def _find_redundant_conversions(protos: Sequence[Any], grids: dict[str, Any]) -> set[int]:
    """Return the Q and DQ nodes that follow a copying operator and repeat its input's grid.

    They change no value of a normal run, but would clip an override of that input again.
    """
    copied_grids: dict[str, QuantizationGrid] = {}
    quantizers: dict[str, int] = {}
    redundant_nodes, required_nodes = set[int](), set[int]()
    for index, proto in enumerate(protos):
        source = proto.input[0] if proto.input else ""
        grid = grids.get(proto.output[0])
        is_dequantizing = grid and proto.op_type == _DEQUANTIZE and grids.get(source) == grid
        if is_dequantizing and source in quantizers:
            redundant_nodes |= {index, quantizers[source]}
            continue
        required_nodes.update(quantizers[tensor] for tensor in proto.input if tensor in quantizers)
        if proto.op_type in _COPYING_OPS and source in grids:
            copied_grids |= dict.fromkeys(proto.output, grids[source])
        elif proto.op_type == _QUANTIZE and grid and copied_grids.get(source) == grid:
            quantizers[proto.output[0]] = index
    # An operator that reads the integers themselves needs its QuantizeLinear.
    return set() if required_nodes else redundant_nodes
