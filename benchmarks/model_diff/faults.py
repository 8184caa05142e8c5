"""Planting of one fault in a quantized or exported model."""

import copy

import numpy as np
import onnx
import torch
from ai_edge_litert.tools import flatbuffer_utils
from onnx import numpy_helper

# Each changes the stored int8 weights as the misread parameter would.
WEIGHT_FAULTS = {
    "scale": lambda weights: np.rint(weights / 2),
    "zero point": lambda weights: (weights.astype(int) + 16).clip(-127, 127),
    "transposed": lambda weights: weights.T.reshape(weights.shape),
}
OUTPUT_SCALE_FAULT = "output scale"
SAMPLE_SIZE = 4096


def find_weights(module, candidates):
    """Return the key of the int8 array in `candidates` that was quantized from `module`."""
    # Folding a BatchNorm may flip the signs of a channel, so compare magnitudes.
    weights = np.abs(module.weight.detach().numpy())
    if type(module).__name__ == "Conv1D":
        weights = weights.T
    weights = weights / (weights.max(axis=tuple(range(1, weights.ndim)), keepdims=True) + 1e-30)
    all_axes = [(0, 1), (1, 0)] if weights.ndim == 2 else [(0, 1, 2, 3), (0, 2, 3, 1), (1, 2, 3, 0)]
    samples = [weights.transpose(axes).flat[:SAMPLE_SIZE] for axes in all_axes]
    correlations = {
        key: np.corrcoef(np.abs(values.flat[:SAMPLE_SIZE].astype(float)), samples)[0, 1:].max()
        for key, values in candidates.items()
        if values.size == weights.size and values.ndim > 1
    }
    key = max(correlations, key=correlations.get)
    assert correlations[key] > 0.5, f"no int8 array resembles the weights of {module}"
    return key


def plant_in_torchao(model, layer_name, fault):
    # Only the faulty layer is copied.
    layer = model.get_submodule(layer_name)
    shared = {id(tensor): tensor for tensor in model.parameters() if tensor is not layer.weight}
    faulty = copy.deepcopy(model, shared)
    stored = faulty.get_submodule(layer_name).weight.qdata
    stored.copy_(torch.tensor(WEIGHT_FAULTS[fault](stored.numpy()).astype(np.int8)))
    return faulty


def plant_in_pt2e(graph_module, module, fault):
    faulty = copy.deepcopy(graph_module)
    buffers = {name: t.numpy() for name, t in faulty.named_buffers() if t.dtype == torch.int8}
    stored = buffers[find_weights(module, buffers)]
    stored[...] = WEIGHT_FAULTS[fault](stored).astype(np.int8)
    return faulty


def plant_in_onnx(source, destination, module, fault):
    """Return the names of the layer's weight and output, as `qdq_loss_debug` reports them."""
    model = onnx.load(source)
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    arrays = {
        name: numpy_helper.to_array(tensor)
        for name, tensor in tensors.items()
        if tensor.data_type == onnx.TensorProto.INT8
    }
    name = weight_name = find_weights(module, arrays)
    readers = {tensor: node for node in model.graph.node for tensor in node.input}
    quantizer = readers[weight_name]
    while quantizer.op_type != "QuantizeLinear" and quantizer.output[0] in readers:
        quantizer = readers[quantizer.output[0]]
    if fault == OUTPUT_SCALE_FAULT:
        name = quantizer.input[1]
        changed = numpy_helper.to_array(tensors[name]) / 8
    else:
        changed = WEIGHT_FAULTS[fault](arrays[name]).astype(np.int8)
    tensors[name].CopyFrom(numpy_helper.from_array(np.asarray(changed), name))
    onnx.save(model, destination)
    return weight_name.removesuffix("_quantized"), quantizer.input[0].removesuffix(
        "_QuantizeLinear_Input"
    )


def plant_in_litert(source, destination, module, fault):
    model = flatbuffer_utils.read_model_from_bytearray(source.read_bytes())
    for buffer in model.buffers:
        if buffer.data is not None:
            buffer.data = np.frombuffer(buffer.data, np.uint8)
    arrays = {
        tensor.buffer: data.view(np.int8).reshape(tensor.shape)
        for tensor in model.subgraphs[0].tensors
        if tensor.type == flatbuffer_utils.TensorType.INT8
        if (data := model.buffers[tensor.buffer].data) is not None and len(data)
    }
    index = find_weights(module, arrays)
    changed = WEIGHT_FAULTS[fault](arrays[index]).astype(np.int8)
    model.buffers[index].data = changed.ravel().view(np.uint8)
    destination.write_bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def plant_attribute(source, destination, op_type, position, name, value):
    """Set an attribute of the node at `position` among those of type `op_type`."""
    model = onnx.load(source)
    node = [node for node in model.graph.node if node.op_type == op_type][position]
    attributes = [attribute for attribute in node.attribute if attribute.name != name]
    del node.attribute[:]
    node.attribute.extend([*attributes, onnx.helper.make_attribute(name, value)])
    onnx.save(model, destination)
