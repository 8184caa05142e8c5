"""Node-by-node execution of a model's graph, so that any tensor can be read or overridden."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...arrays.adapters import to_numpy
from ...arrays.spec import VARIABLE_LENGTH, Array
from ...errors import TensorLogError, UsageError
from ...text_formatting import format_list, truncate_text
from ..model_files import ModelPort, format_runtime_error
from .runner import (
    INPUT_TYPE,
    QUANTIZED,
    Layer,
    LayerHook,
    LayerKind,
    ModelInputs,
    QuantizationGrid,
)


class GraphNode(NamedTuple):
    name: str
    op_type: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    kind: LayerKind = LayerKind.OTHER
    scopes: Sequence[str] = ()
    is_quantized: bool = False
    is_conversion: bool = False
    """Whether it only quantizes or dequantizes. Its output then stands for its input's layer."""
    reads_shape_only: bool = False
    module_path: str = ""


class _Lineage(NamedTuple):
    """The node that a tensor is attributed to, and the nearest layers upstream of the tensor."""

    node: GraphNode
    layer_names: tuple[str, ...]
    is_layer: bool = False


class GraphRunner:
    """Subclasses execute single nodes. A tensor is released after the last node that reads it."""

    limitation, is_channels_last = "", False

    def __init__(
        self,
        name: str,
        ports: Sequence[ModelPort],
        nodes: Sequence[GraphNode],
        outputs: Mapping[str, str],
        constants: dict[str, Any],
    ) -> None:
        """`outputs` maps each output's name to its tensor. `nodes` are in topological order."""
        self.name, self.input_names = name, [port.name for port in ports]
        self._ports, self._outputs, self._constants = ports, outputs, constants
        self._nodes: dict[int, GraphNode] = {}
        quantized_constants = set[str]()
        for index, node in enumerate(nodes):
            if quantized_constants.intersection(node.inputs):
                node = node._replace(is_quantized=True)
            if all(tensor in constants for tensor in node.inputs):
                constants |= self._execute_node(index, node, constants)
                quantized_constants.update(node.outputs if node.is_quantized else ())
            else:
                self._nodes[index] = node
        readers = defaultdict[str, list[int]](list)
        for index, node in self._nodes.items():
            for tensor in node.inputs:
                readers[tensor].append(index)
        self._last_readers = {tensor: indices[-1] for tensor, indices in readers.items()}
        self._hidden = {
            tensor
            for tensor, indices in readers.items()
            if len(indices) == 1 and nodes[indices[0]].is_conversion
        }
        for tensor in outputs.values():
            self._last_readers[tensor] = len(nodes)
            self._hidden.discard(tensor)
        for tensor in constants.keys() - self._last_readers.keys():
            del constants[tensor]
        self._layers: dict[str, Layer] = {}
        self._lineages: dict[str, _Lineage] = {}
        self._name_counts = Counter[str]()

    def execute(self, index: int, arguments: Sequence[Any]) -> Sequence[Any]:
        """Return the outputs of node `index`, given a value for each of its inputs."""
        raise NotImplementedError

    def get_grid(self, tensor: str) -> QuantizationGrid | None:
        raise NotImplementedError

    def override(self, tensor: str, values: Array) -> Any:
        """Return the value that `tensor` takes when a hook returns `values` for it."""
        return values

    def run(self, inputs: ModelInputs, hook: LayerHook) -> dict[str, Array]:
        values = dict(self._constants)

        def store_outputs(node: GraphNode, outputs: Mapping[str, Any]) -> None:
            for tensor, value in outputs.items():
                if tensor not in self._lineages:
                    self._trace_tensor(node, tensor, value)
                layer = self._layers.get(tensor)
                if layer and (override := hook(layer, value)) is not None:
                    value = self.override(tensor, np.ascontiguousarray(override, value.dtype))
                if tensor in self._last_readers:
                    values[tensor] = value

        for name, value in self.bind_inputs(inputs).items():
            store_outputs(GraphNode(name, INPUT_TYPE, (), [name]), {name: value})
        for index, node in self._nodes.items():
            store_outputs(node, self._execute_node(index, node, values))
            for tensor in node.inputs:
                if self._last_readers[tensor] == index:
                    values.pop(tensor, None)
        outputs = {name: values[tensor] for name, tensor in self._outputs.items()}
        return {name: value for name, value in outputs.items() if isinstance(value, np.ndarray)}

    def run_optimized(self, inputs: ModelInputs) -> dict[str, Array] | None:
        return None

    def _execute_node(self, index: int, node: GraphNode, values: dict[str, Any]) -> dict[str, Any]:
        try:
            results = self.execute(index, [values[tensor] for tensor in node.inputs])
        except TensorLogError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no other base class.
            raise UsageError(
                f"Node {truncate_text(node.name)!r} ({node.op_type}) of {self.name} failed: "
                f"{format_runtime_error(error)}"
            ) from None
        return dict(zip(node.outputs, results, strict=True))

    def _trace_tensor(self, node: GraphNode, tensor: str, value: Any) -> None:
        """Record the lineage of `tensor`, and create its layer unless it is hidden."""
        node = node._replace(module_path=next(iter(node.scopes), ""))
        sources = [self._lineages[name] for name in node.inputs if name in self._lineages]
        is_quantized = node.is_quantized or any(
            source.node.is_quantized and not source.is_layer for source in sources
        )
        upstream = tuple(dict.fromkeys(name for source in sources for name in source.layer_names))
        if node.reads_shape_only or (isinstance(value, np.ndarray) and not value.ndim):
            upstream = ()
        if node.is_conversion and sources and not sources[0].is_layer:
            node = sources[0].node
        node = node._replace(scopes=[tensor, *node.scopes], is_quantized=is_quantized)
        is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
        if not (is_float and value.ndim and value.size) or tensor in self._hidden:
            self._lineages[tensor] = _Lineage(node, upstream)
            return
        self._name_counts[node.name] += 1
        count = self._name_counts[node.name]
        name = node.name if count == 1 else f"{node.name}#{count}"
        precision = QUANTIZED if is_quantized else value.dtype.name
        grid = self.get_grid(tensor)
        self._layers[tensor] = Layer(
            name, node.op_type, node.kind, node.scopes, upstream, precision, grid, node.module_path
        )
        self._lineages[tensor] = _Lineage(node, (name,), is_layer=True)

    def bind_inputs(self, inputs: ModelInputs) -> dict[str, Array]:
        """Return an array for each input of the graph. A dict may have unused entries."""
        names = self.input_names
        if isinstance(inputs, Mapping) and all(name in inputs for name in names):
            arguments = [inputs[name] for name in names]
        elif len(inputs) == len(names) and (isinstance(inputs, tuple) or len(names) == 1):
            arguments = list(inputs.values() if isinstance(inputs, Mapping) else inputs)
        else:
            received_inputs = (
                format_list(list(inputs)) if isinstance(inputs, Mapping) else len(inputs)
            )
            raise UsageError(
                f"{self.name} has the inputs {format_list(names)}, but got {received_inputs}.",
                "Pass inputs as a dict with those keys, or as a tuple in that order.",
            )
        return {
            port.name: self._convert_input(port, to_numpy(argument)[0])
            for port, argument in zip(self._ports, arguments, strict=True)
        }

    def _convert_input(self, port: ModelPort, values: Array) -> Array:
        """Return `values` in the dtype of `port`, transposed if it needs NHWC or NCHW."""
        transposed_arrays = [
            np.moveaxis(values, *axes) for axes in ((1, -1), (-1, 1)) if values.ndim == 4
        ]
        for candidate in values, *transposed_arrays:
            lengths = zip(port.shape, candidate.shape, strict=False)
            has_rank = candidate.ndim == len(port.shape) or not port.shape
            if has_rank and all(
                expected in (VARIABLE_LENGTH, actual) for expected, actual in lengths
            ):
                return np.array(candidate, port.dtype, order="C")
        raise UsageError(
            f"Input {port.name!r} of {self.name} must have shape {list(port.shape)}, "
            f"got {list(values.shape)}."
        )
