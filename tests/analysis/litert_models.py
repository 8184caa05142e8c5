"""A small convolutional network as a LiteRT file, in float32 or fully quantized to int8."""

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

TENSOR_TYPES = {"float32": 0, "int32": 2, "int8": 9}


def write_litert_model(path, convolutions, batch, *, is_quantized, scale_factors=(1, 1, 1)):
    """Write NHWC convolutions with fused ReLUs. `scale_factors` distort their output scales."""
    model = schema.ModelT(version=3, buffers=[schema.BufferT()])
    code = schema.BuiltinOperator.CONV_2D
    model.operatorCodes = [schema.OperatorCodeT(code, builtinCode=code, version=3)]
    graph = schema.SubGraphT(tensors=[], operators=[])

    def add_tensor(values, scale, zero_point=0, dtype="int8", *, is_constant=False):
        values = values.detach().numpy()
        values = np.moveaxis(values, 1, -1) if values.ndim == 4 else values
        tensor = schema.TensorT(list(values.shape), name=f"tensor{len(graph.tensors)}")
        if is_quantized:
            count = len(values) if is_constant else 1
            tensor.quantization = schema.QuantizationParametersT(
                scale=[scale] * count, zeroPoint=[zero_point] * count
            )
            values = np.rint(values / scale).astype(dtype) if is_constant else values
        tensor.type = TENSOR_TYPES[dtype if is_quantized else "float32"]
        if is_constant:
            tensor.buffer = len(model.buffers)
            model.buffers.append(schema.BufferT(np.frombuffer(values.tobytes(), np.uint8)))
        graph.tensors.append(tensor)
        return len(graph.tensors) - 1

    scale = batch.abs().max().item() / 127
    graph.inputs = [previous := add_tensor(batch, scale)]
    for convolution, factor in zip(convolutions, scale_factors, strict=True):
        weight_scale = convolution.weight.abs().max().item() / 127
        weights = add_tensor(convolution.weight, weight_scale, is_constant=True)
        bias = add_tensor(convolution.bias, scale * weight_scale, dtype="int32", is_constant=True)
        batch = torch.relu(convolution(batch))
        scale = batch.max().item() / 255 * factor
        operator = schema.OperatorT(inputs=[previous, weights, bias])
        operator.outputs = [previous := add_tensor(batch, scale, -128)]
        operator.builtinOptionsType = schema.BuiltinOptions.Conv2DOptions
        operator.builtinOptions = schema.Conv2DOptionsT(
            schema.Padding.VALID, 1, 1, schema.ActivationFunctionType.RELU
        )
        graph.operators.append(operator)
    graph.outputs, model.subgraphs = [previous], [graph]
    path.write_bytes(flatbuffer_utils.convert_object_to_bytearray(model))
    return path
