"""Saved policies with a `model_selector` input, or with quantized inputs and outputs."""

from pathlib import Path

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import tensorlog_nb as tl

from ..policies import write_onnx_model, write_threshold_model
from .replays import get_actions, make_command
from .replays import project_directory as project_directory

# The halves of MD5("size") = f7bd60b75b29d79b660a2859395c1a24, each read as little-endian.
SIZE_SELECTOR = 0x241A5C3959280A66, 0x9BD7295BB760BDF7


def write_quantized_model(path, scale, zero_point):
    """Write a LiteRT model of sigmoid(cost_estimate), with an int8 input and an int8 output."""

    def make_tensor(name, tensor_scale, tensor_zero_point):
        quantization = schema.QuantizationParametersT()
        quantization.scale, quantization.zeroPoint = [tensor_scale], [tensor_zero_point]
        tensor = schema.TensorT()
        tensor.name, tensor.shape, tensor.type = name, [1], schema.TensorType.INT8
        tensor.quantization = quantization
        return tensor

    code, operator = schema.OperatorCodeT(), schema.OperatorT()
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.LOGISTIC
    graph, model = schema.SubGraphT(), schema.ModelT()
    graph.tensors = [
        make_tensor("cost_estimate", scale, zero_point),
        make_tensor("y", 1 / 256, -128),
    ]
    graph.inputs, graph.outputs = operator.inputs, operator.outputs = [0], [1]
    graph.operators = [operator]
    model.version, model.operatorCodes, model.subgraphs = 3, [code], [graph]
    model.buffers = [schema.BufferT()]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    Path(path).write_bytes(builder.Output())


def test_quantized_inputs_saturate_and_outputs_round_to_actions():
    write_quantized_model("policy.tflite", 0.5, -100)
    policy = tl.load_policy("policy.tflite")
    costs = np.array([[-15000], [-10], [0], [1], [10], [15000]])
    actions = policy.answers({"cost_estimate": costs}, len(costs))["action"]
    assert actions.tolist() == [0, 0, 0.5, pytest.approx(1 / (1 + np.exp(-1)), abs=1 / 256), 1, 1]
    log = tl.load(tl.sample("inline")).where("abs(cost_estimate) >= 10")
    expected = (log["cost_estimate"].array.ravel() > 0).tolist()
    assert get_actions(log.with_policy(policy), "policy") == expected == list(map(policy, log))
    assert type(policy(log[0])) is int


def test_model_selector_receives_md5_of_name():
    graph = f"""(uint64[1, 2] model_selector) => (int64[1] action)
    <int64[2] expected = {{{", ".join(map(str, np.uint64(SIZE_SELECTOR).view(np.int64)))}}}> {{
        signed = Cast<to = 7>(model_selector)
        is_equal = Equal(signed, expected)
        matches = Cast<to = 7>(is_equal)
        action = ReduceMin<axes = [1], keepdims = 0>(matches)
    }}"""
    write_onnx_model("policy.onnx", graph)
    tl.capture(make_command(), policy="policy.onnx#size", out="a.log")
    log = tl.load("a.log", trust=True)
    assert set(get_actions(log)) == {1} and log.what_if(0).later == "policy.onnx#size"
    assert log.agreement("policy.onnx#speed").rate == 0
    with pytest.warns(tl.TensorLogWarning, match="policy.onnx#NAME"):
        assert log.agreement("policy.onnx").rate == 0
    with pytest.raises(tl.UsageError, match="has no input model_selector"):
        tl.load_policy(f"{write_threshold_model('plain.onnx')}#size")
