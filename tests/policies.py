"""Saved policies for tests: those that ml-compiler-opt trained, and small ONNX ones."""

import json
import lzma

import numpy as np
import onnx

import tensorlog_nb as tl

from .logs import DATA

MODELS = {
    "inline": tl.sample("inliner-policy"),
    "evict": DATA / "policies/eviction.tflite.xz",
    "exploring": DATA / "policies/exploring.tflite.xz",
}
# The action of TensorFlow's SavedModel for each observation, by sample name.
EXPECTED_ACTIONS = json.loads((DATA / "policies/answers.json").read_text(encoding="utf-8"))


def write_policy_directory(directory, name="inline"):
    """Write a policy in ml-compiler-opt's directory layout."""
    directory.mkdir(parents=True)
    (directory / "model.tflite").write_bytes(lzma.decompress(MODELS[name].read_bytes()))
    tensor = {"name": "StatefulPartitionedCall", "port": 0, "type": "int64_t", "shape": [1]}
    action = "index_to_evict" if name == "evict" else "inlining_decision"
    spec = json.dumps([{"logging_name": action, "tensor_spec": tensor}])
    (directory / "output_spec.json").write_text(spec, encoding="utf-8")
    return directory


def write_onnx_model(path, text, **save_options):
    """Write a model from a graph in ONNX's text syntax."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> policy {text}')
    for weights in model.graph.initializer:
        array = np.asarray(onnx.numpy_helper.to_array(weights))
        weights.CopyFrom(onnx.numpy_helper.from_array(array, weights.name))
    onnx.save(model, path, **save_options)
    return path


def write_threshold_model(path, limit=100, batch="N", **save_options):
    """Write a model that inlines if cost_estimate < `limit`; it outputs logits, then the action."""
    text = f"""
    (float[{batch}, 1] cost_estimate) => (float[{batch}, 2] logits, int64[{batch}] choice)
    <float[1, 2] weights = {{1, 0}}, float[2] bias = {{0, {limit}}}> {{
        logits = Gemm(cost_estimate, weights, bias)
        choice = ArgMax<axis = 1, keepdims = 0>(logits)
    }}"""
    return write_onnx_model(path, text, **save_options)
