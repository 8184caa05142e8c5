"""The weights of GGUF, ONNX and LiteRT files, against each format's own library."""

import lzma
import pickle
import random

import gguf
import ml_dtypes
import numpy as np
import onnx
import pytest

import tensorlog_nb as tl

from ...logs import load_without_warnings
from ...policies import MODELS
from .helpers import get_original_types, get_skip_reasons, get_values

WEIGHTS = np.random.default_rng(0).standard_normal((3, 256), np.float32)
GgufType = gguf.GGMLQuantizationType


def write_gguf(path, tensors, **options):
    """Write `tensors`, which maps each name to its data and its raw type."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_token_list(["a", "né"])
    writer.add_token_scores([0.5, 1.5])
    if not options:
        writer.add_custom_alignment(64)
    for name, (data, raw_type) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=raw_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_onnx(path, arrays, **options):
    initializers = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    constant = onnx.helper.make_tensor("", onnx.TensorProto.INT64, [2], [7, -8])
    branch = onnx.helper.make_graph(
        [], "branch", [], [], [onnx.numpy_helper.from_array(np.ones(1), "inner")]
    )
    nodes = [
        onnx.helper.make_node("Constant", [], ["shape"], value=constant),
        onnx.helper.make_node("If", ["flag"], [], then_branch=branch),
    ]
    onnx.save(
        onnx.helper.make_model(onnx.helper.make_graph(nodes, "g", [], [], initializers)),
        path,
        **options,
    )
    return path


def write_litert(path):
    """Write a model with a per-channel int8 filter, a uint8 tensor and a string."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    stored_values = np.int8([[1, -2, 3], [4, 5, -128]])
    quantization = schema.QuantizationParametersT
    per_channel = quantization(scale=[0.5, 2, 3], zeroPoint=[0, 0, 1], quantizedDimension=1)
    per_tensor = quantization(scale=[0.25], zeroPoint=[128])
    tensors = [
        schema.TensorT([2, 3], schema.TensorType.INT8, 1, "filter", per_channel),
        schema.TensorT([6], schema.TensorType.UINT8, 1, "table", per_tensor),
        schema.TensorT([1], schema.TensorType.STRING, 1, "text"),
        schema.TensorT([1], schema.TensorType.FLOAT32, 0, "activation"),
    ]
    buffers = [schema.BufferT(), schema.BufferT(stored_values.view(np.uint8).ravel())]
    model = schema.ModelT(3, subgraphs=[schema.SubGraphT(tensors)], buffers=buffers)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


def test_gguf_matches_its_library(tmp_path, monkeypatch):
    types = GgufType.F32, GgufType.F16, GgufType.BF16, GgufType.Q8_0, GgufType.Q4_0, GgufType.MXFP4
    tensors = {code.name: (gguf.quantize(WEIGHTS, code), code) for code in types}
    # The library has no quantizer for K types, and random blocks are valid.
    blocks = np.random.default_rng(0).integers(100, size=(3, 292), dtype=np.uint8)
    tensors |= {"Q4_K": (blocks[:, :144].copy(), GgufType.Q4_K), "Q8_K": (blocks, GgufType.Q8_K)}
    path = write_gguf(tmp_path / "x.gguf", tensors)
    for module in "arrays.slabs", "formats.checkpoints.entries", "formats.checkpoints.gguf":
        monkeypatch.setattr(f"tensorlog_nb.{module}.FLAT_SLAB_ELEMENTS", 100)
    log = pickle.loads(pickle.dumps(tl.load(path)))
    *readable, _ = gguf.GGUFReader(path).tensors
    expected = {t.name: gguf.dequantize(t.data, t.tensor_type).tolist() for t in readable}
    assert get_values(log[0]) == expected and get_original_types(log)["Q4_K"] == "Q4_K"
    assert list(get_skip_reasons(log)) == ["Q8_K"]


def test_split_gguf_loads_as_one_observation(tmp_path):
    write_gguf(tmp_path / "x.gguf", dict.fromkeys("abc", (WEIGHTS, None)), split_max_tensors=2)
    assert len(list(tmp_path.iterdir())) == 2
    assert list(map(get_values, tl.load(tmp_path))) == [dict.fromkeys("abc", WEIGHTS.tolist())]


@pytest.mark.parametrize("is_external", [False, True])
def test_onnx_initializers_and_constants_match_their_arrays(is_external, tmp_path):
    arrays = {"weight": WEIGHTS, "half": WEIGHTS.astype(ml_dtypes.bfloat16), "scalar": np.array(3)}
    arrays |= {"int4": np.array([-8, 7, -1], ml_dtypes.int4), "empty": np.zeros((0, 2))}
    options = {"save_as_external_data": is_external, "location": "x.data", "size_threshold": 100}
    path = write_onnx(tmp_path / "x.onnx", arrays, **options)
    expected = {name: array.astype(float).tolist() for name, array in arrays.items()}
    for source in path, tmp_path:
        (step,) = pickle.loads(pickle.dumps(tl.load(source)))
        assert get_values(step) == expected | {"shape": [7, -8], "inner": [1]}
    if is_external:
        (tmp_path / "x.data").unlink()
        assert "x.data is missing, so 2 tensors" in str(*load_without_warnings(path).problems)


def test_onnx_external_data_cannot_be_outside_model_directory(tmp_path):
    options = {"save_as_external_data": True, "location": "123x.data"}
    path = write_onnx(tmp_path / "x.onnx", {"weight": WEIGHTS}, **options)
    path.write_bytes(path.read_bytes().replace(b"123x", b"../x"))
    with pytest.raises(tl.DamagedLogError, match="outside its directory"):
        tl.load(path)


def test_litert_weights_match_interpreter():
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=lzma.decompress(MODELS["inline"].read_bytes()))
    indices = {tensor["name"]: tensor["index"] for tensor in interpreter.get_tensor_details()}
    step = tl.load(MODELS["inline"])[0]
    names = [name for name in step if name in indices]
    assert sum(step[name].size for name in names) > 1000
    assert all(np.array_equal(step[name], interpreter.get_tensor(indices[name])) for name in names)


def test_litert_integers_are_dequantized(tmp_path):
    log = tl.load(write_litert(tmp_path / "x.tflite"))
    table = [-31.75, 31.5, -31.25, -31, -30.75, 0]
    assert get_values(log[0]) == {"filter": [[0.5, -4, 6], [2, 10, -387]], "table": table}
    assert list(get_skip_reasons(log)) == ["text"]


@pytest.mark.parametrize(
    "write_file",
    [
        lambda path: write_gguf(
            path, {"a": (gguf.quantize(WEIGHTS[0], GgufType.Q4_0), GgufType.Q4_0)}
        ),
        lambda path: write_onnx(path, {"a": WEIGHTS[0, :8]}),
        write_litert,
    ],
    ids=["gguf", "onnx", "litert"],
)
def test_truncated_or_corrupt_file_raises_only_tensorlog_errors(write_file, tmp_path):
    data, generator = write_file(path := tmp_path / "x").read_bytes(), random.Random(0)
    expected = get_values(tl.load(path)[0])

    def try_load(changed_data):
        path.write_bytes(changed_data)
        try:
            log = load_without_warnings(path)
            return log.problems, get_values(log[0])
        except tl.TensorLogError:
            return None

    for size in range(16, len(data)):
        if result := try_load(data[:size]):
            assert result[0] or result[1] == expected
    results = []
    for _ in range(150):
        corrupt = bytearray(data)
        corrupt[generator.randrange(8, len(data))] ^= generator.randrange(1, 256)
        results.append(try_load(corrupt))
    assert any(results) and not all(results)
