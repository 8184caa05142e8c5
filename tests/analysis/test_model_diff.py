"""`tl.diff_models` on small networks with one known fault, in every supported runtime."""

import copy
import json
import math
import pickle
from collections import OrderedDict
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from onnxruntime import quantization
from torch import nn
from torch.ao import quantization as eager_quantization
from torch.ao.quantization import quantize_fx
from torchao.quantization import (
    Int8DynamicActivationInt8WeightConfig,
    IntxWeightOnlyConfig,
    quantize_,
)
from torchao.quantization.pt2e import quantize_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer

import tensorlog_nb as tl
from tensorlog_nb.cli.shell import main

from .litert_encoder import TOKEN_IDS, TokenEncoder
from .litert_models import write_litert_model

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning"
)

LITERT_ENCODER_PATH = Path(__file__).parents[1] / "data/encoder-int8.tflite"
GENERATOR = torch.Generator().manual_seed(0)
IMAGES = torch.randn(2, 3, 10, 10, generator=GENERATOR)
TOKENS = torch.randn(2, 6, 32, generator=GENERATOR)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.activation = nn.LayerNorm(32), nn.GELU()
        self.up, self.down = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, values):
        return values + self.down(self.activation(self.up(self.norm(values))))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block(), Block())

    def forward(self, values, attention_mask=None):
        return self.blocks(values)


def make_encoder():
    torch.manual_seed(0)
    return Encoder().eval()


def make_cnn():
    torch.manual_seed(0)
    layers = OrderedDict()
    for index, channel_count in enumerate([3, 8, 8]):
        layers[f"conv{index}"] = nn.Conv2d(channel_count, 8, 3)
        layers[f"norm{index}"] = norm = nn.BatchNorm2d(8)
        layers[f"relu{index}"] = nn.ReLU(inplace=True)
        norm.running_var.uniform_(0.1, 0.3)
    return nn.Sequential(layers).eval()


def copy_with_scaled_weight(model, name, factor=4):
    faulty = copy.deepcopy(model)
    faulty.get_submodule(name).weight.data *= factor
    return faulty


def compute_sqnr(expected, actual):
    expected, actual = (torch.as_tensor(side).detach().double() for side in (expected, actual))
    return 10 * math.log10(expected.square().sum() / (actual - expected).square().sum())


def quantize_qdq(source, destination, batch, **options):
    feeds = iter([{onnx.load(source).graph.input[0].name: batch.numpy()}])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    quantization.quantize_static(source, destination, Reader(), **options)
    return destination


@pytest.fixture(scope="module")
def cnn_files(tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "cnn.onnx"
    torch.onnx.export(make_cnn(), (IMAGES,), path, verbose=False)
    return path, quantize_qdq(path, path.with_name("qdq.onnx"), IMAGES)


@pytest.fixture(scope="module")
def encoder_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "encoder.onnx"
    torch.onnx.export(make_encoder(), (TOKENS,), path, verbose=False)
    return path


def test_errors_equal_reference_computation():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3)))
    other = copy_with_scaled_weight(copy_with_scaled_weight(model, "0", 1.01), "1")
    diff = tl.diff_models(model, other, TOKENS)
    record, hidden_states = diff.rank_layers(1)[0], model[0](TOKENS)
    restored_output = other[2](model[1](other[0](TOKENS)))
    assert [row["name"] for row in diff.rank_layers(5)] == ["1", "0"] and diff.suspect == "1"
    assert [record[key] for key in ("local_sqnr", "sqnr", "restored_sqnr")] == pytest.approx(
        [
            compute_sqnr(model[1](hidden_states), other[1](hidden_states)),
            compute_sqnr(model[:2](TOKENS), other[:2](TOKENS)),
            compute_sqnr(model(TOKENS), restored_output),
        ],
        abs=1e-3,
    )
    assert diff.output_sqnr == pytest.approx(compute_sqnr(model(TOKENS), other(TOKENS)), abs=1e-3)


def test_models_inputs_and_random_state_are_unchanged():
    model = nn.Sequential(nn.ReLU(inplace=True), make_cnn(), nn.Dropout()).train()
    other, batch = copy.deepcopy(model), IMAGES.clone()
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert tl.diff_models(model, other, batch).matches
    assert tl.diff(state, model).matches and torch.equal(batch, IMAGES)
    assert torch.equal(random_state, torch.get_rng_state())
    for module in *model.modules(), *other.modules():
        assert module.training and not (module._forward_hooks or module._forward_pre_hooks)


def quantize_with_torchao(model):
    quantize_(model, Int8DynamicActivationInt8WeightConfig())
    return model


def quantize_with_pt2e(model, batch):
    quantizer = x86_inductor_quantizer.X86InductorQuantizer()
    quantizer.set_global(x86_inductor_quantizer.get_default_x86_inductor_quantization_config())
    prepared_model = quantize_pt2e.prepare_pt2e(
        torch.export.export(model, (batch,)).module(), quantizer
    )
    prepared_model(batch)
    return quantize_pt2e.convert_pt2e(prepared_model)


ENCODER_CONVERSIONS = {
    "torchao": quantize_with_torchao,
    "dynamic": eager_quantization.quantize_dynamic,
    "bfloat16": lambda model: model.bfloat16(),
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "wrapped": lambda model: nn.Sequential(OrderedDict(backbone=model)),
    "traced": torch.fx.symbolic_trace,
    "exported": lambda model: torch.export.export(model, (TOKENS,)),
    "pt2e": lambda model: quantize_with_pt2e(model, TOKENS),
}


@pytest.mark.parametrize("conversion", ENCODER_CONVERSIONS)
def test_converted_module_has_suspect_only_with_fault(conversion):
    model, convert = make_encoder(), ENCODER_CONVERSIONS[conversion]
    correct = tl.diff_models(model, convert(make_encoder()), TOKENS)
    assert correct.suspect is None and not correct.is_degraded
    faulty = convert(copy_with_scaled_weight(model, "blocks.1.up"))
    assert tl.diff_models(model, faulty, TOKENS).suspect == "blocks.1.up"


@pytest.mark.parametrize("fault", [None, "conv0", "conv1", "conv2"])
def test_fused_int8_module_is_aligned(fault):
    model = make_cnn()
    source = copy_with_scaled_weight(model, fault) if fault else make_cnn()
    mapping = eager_quantization.get_default_qconfig_mapping()
    prepared_model = quantize_fx.prepare_fx(source, mapping, (IMAGES,))
    prepared_model(IMAGES)
    diff = tl.diff_models(model, quantize_fx.convert_fx(prepared_model), IMAGES)
    assert diff.suspect == fault and diff.paired_fraction == 1
    assert diff["conv1"].fused == ["norm1", "relu1"]


class NormWithActivation(nn.BatchNorm2d):
    def __init__(self):
        super().__init__(8)
        self.activation = nn.Hardswish()
        self.running_var.fill_(0.05)

    def forward(self, values):
        return self.activation(super().forward(values))


def test_folded_batch_norm_with_activation_is_aligned():
    model = make_cnn()
    model.norm1, model.relu1 = NormWithActivation().eval(), nn.Identity()
    correct = tl.diff_models(model, quantize_with_pt2e(copy.deepcopy(model), IMAGES), IMAGES)
    assert not correct.divergent_layers and not correct.skipped
    faulty = quantize_with_pt2e(copy_with_scaled_weight(model, "conv1"), IMAGES)
    assert tl.diff_models(model, faulty, IMAGES).suspect == "conv1"


class TwoBranches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Conv2d(3, 8, 1)
        self.left, self.right = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)

    def forward(self, images):
        hidden_states = self.stem(images)
        return self.left(hidden_states) * self.right(hidden_states)


def test_override_reaches_every_reader_of_a_pt2e_tensor():
    faulty = quantize_with_pt2e(copy_with_scaled_weight(TwoBranches(), "stem", 2), IMAGES)
    diff = tl.diff_models(TwoBranches(), faulty, IMAGES)
    assert [layer.name for layer in diff.divergent_layers] == ["stem"]


def test_int4_model_has_no_single_cause():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(12)))
    other = copy.deepcopy(model)
    quantize_(other, IntxWeightOnlyConfig(torch.int4))
    diff = tl.diff_models(model, other, TOKENS)
    assert diff.is_degraded and diff.suspect is None and "no single cause" in repr(diff)


def test_float_layer_that_differs_is_reported_beside_larger_int8_errors():
    model, other = make_encoder(), make_encoder()
    other.blocks[1].norm.eps = 2e-3
    diff = tl.diff_models(model, quantize_with_torchao(other), TOKENS)
    assert [layer.name for layer in diff.divergent_layers] == ["blocks.1.norm"]
    assert diff.suspect is None and "blocks.1.norm" in repr(diff).partition("output SQNR")[0]


def test_error_inside_torchscript_is_not_attributed_to_another_layer():
    # PyTorch 2.16 removed the public name of this function.
    script = torch.jit._script.script
    model = make_encoder()
    faulty = copy_with_scaled_weight(model, "blocks.1.up")
    diff = tl.diff_models(model, script(faulty), TOKENS)
    assert diff.is_degraded and "was not found" in repr(diff) and not diff.paired_fraction
    faulty.blocks[1] = script(faulty.blocks[1])
    diff = tl.diff_models(model, faulty, TOKENS)
    assert diff.suspect is None and [layer.name for layer in diff.ranked_layers] == ["blocks.1"]
    assert "blocks.1.up" in diff.dominant_layer.unpaired_ancestors


class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.taken, self.other, self.last = (nn.Linear(32, 32) for _ in range(4))

    def forward(self, values):
        hidden_states = self.first(values)
        if not torch.compiler.is_exporting():
            return self.last(self.taken(hidden_states))
        return self.last(
            torch.cond(hidden_states.abs().sum() > 0, self.taken, self.other, (hidden_states,))
        )


def test_error_inside_onnx_subgraph_is_not_attributed_to_the_next_layer(tmp_path):
    torch.onnx.export(Branch().eval(), (TOKENS,), path := tmp_path / "if.onnx", verbose=False)
    assert (
        tl.diff_models(copy_with_scaled_weight(Branch(), "first"), path, TOKENS).suspect == "first"
    )
    diff = tl.diff_models(copy_with_scaled_weight(Branch(), "taken"), path, TOKENS)
    assert diff.suspect is None and diff["last"].unpaired_ancestors == ["taken"]
    assert "enters at last, or at an unpaired layer" in repr(diff)
    assert diff.skipped[0].reason == "the nodes inside If cannot be isolated"


def test_file_of_legacy_onnx_exporter_is_aligned(tmp_path):
    model, path = make_encoder(), tmp_path / "legacy.onnx"
    torch.onnx.export(copy_with_scaled_weight(model, "blocks.1.up"), (TOKENS,), path, dynamo=False)
    diff = tl.diff_models(model, path, TOKENS)
    assert diff.suspect == "blocks.1.up" and diff.paired_fraction == 1


def test_qoperator_file_is_reported_as_not_isolated(cnn_files, tmp_path):
    options = {"quant_format": quantization.QuantFormat.QOperator}
    options["activation_type"] = options["weight_type"] = quantization.QuantType.QUInt8
    path = quantize_qdq(cnn_files[0], tmp_path / "qoperator.onnx", IMAGES, **options)
    diff = tl.diff_models(make_cnn(), path, IMAGES)
    assert not (diff.is_degraded or diff.matches) and "QDQ format" in diff.skipped[0].reason


def test_error_of_compiled_code_is_reported_as_not_isolated():
    def compile_with_error(graph, _):
        return lambda *arguments: [output * 2 for output in graph(*arguments)]

    model = make_encoder()
    diff = tl.diff_models(model, torch.compile(model, backend=compile_with_error), TOKENS)
    assert diff.output_sqnr == pytest.approx(0) and diff.suspect is None and not diff.matches
    assert "compiled kernels cannot be isolated" in diff.skipped[0].reason
    assert "no single cause" not in repr(diff)


def test_missing_relu_is_not_mistaken_for_fusion():
    model, other = make_cnn(), make_cnn()
    other.relu1 = nn.Identity()
    assert tl.diff_models(model, other, IMAGES).suspect == "relu1"


def test_rescaling_that_the_next_layer_undoes_is_no_fault():
    model = make_encoder()
    smoothed_model = copy_with_scaled_weight(
        copy_with_scaled_weight(model, "blocks.0.norm"), "blocks.0.up", 0.25
    )
    assert tl.diff_models(model, smoothed_model, TOKENS).suspect is None
    diff = tl.diff_models(
        model, copy_with_scaled_weight(smoothed_model, "blocks.2.down", 1.5), TOKENS
    )
    assert diff.suspect == "blocks.2.down" and "compensates" in diff.unpaired["blocks.0.norm"]


def test_fault_after_a_folded_normalization_is_not_attributed_to_it():
    model = make_encoder()
    other = copy_with_scaled_weight(model, "blocks.0.norm", 8)
    other.blocks[0].up.weight.data = model.blocks[0].up.weight.data.T.contiguous() / 8
    assert tl.diff_models(model, other, TOKENS).suspect == "blocks.0.up"


def test_error_in_every_layer_has_no_single_cause():
    model, other = make_encoder(), make_encoder()
    for parameter in other.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    diff = tl.diff_models(model, other, TOKENS)
    assert diff.is_degraded and diff.suspect is None and "no single cause" in repr(diff)


def test_nan_is_attributed_to_the_layer_that_computes_it():
    model = make_encoder()
    diff = tl.diff_models(model, copy_with_scaled_weight(model, "blocks.1.down", math.nan), TOKENS)
    assert diff.suspect == "blocks.1.down" and "blocks.1.down causes" in repr(diff)


def test_padding_is_excluded_by_attention_mask():
    model, other = make_encoder(), make_encoder()
    mask = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    other.blocks[0].up.register_forward_hook(lambda *arguments: arguments[2] * mask[..., None])
    for inputs in (TOKENS, mask), {"values": TOKENS, "attention_mask": mask}:
        assert tl.diff_models(model, other, inputs).matches
    assert tl.diff_models(model, other, TOKENS, mask=mask).matches
    assert tl.diff_models(model, other, TOKENS).suspect == "blocks.0.up"


def test_name_map_overrides_pairing():
    model = nn.Sequential(OrderedDict(first=nn.Tanh(), second=nn.Sigmoid(), third=nn.Tanh()))
    other = nn.Sequential(OrderedDict(a=nn.Tanh(), b=nn.Softplus(), c=nn.Tanh()))
    assert "second" in tl.diff_models(model, other, TOKENS * 9).unpaired
    assert tl.diff_models(model, other, TOKENS * 9, name_map={"b": "second"}).suspect == "second"


def test_onnx_output_error_equals_that_of_a_plain_session(cnn_files):
    for path in cnn_files:
        diff = tl.diff_models(make_cnn(), path, IMAGES)
        assert diff.suspect is None and not diff.unpaired and not diff.is_degraded
    session = onnxruntime.InferenceSession(path)
    (output,) = session.run(None, {session.get_inputs()[0].name: IMAGES.numpy()})
    assert diff.output_sqnr == pytest.approx(compute_sqnr(make_cnn()(IMAGES), output), abs=0.01)


def test_wrong_qdq_scale_is_reported_with_saturation(cnn_files, tmp_path, capsys):
    float_path, path = cnn_files[0], tmp_path / "faulty.onnx"
    model = onnx.load(cnn_files[1])
    convolution = [node for node in model.graph.node if node.op_type == "Conv"][1]
    (quantizer,) = (node for node in model.graph.node if node.input[0] == convolution.output[0])
    (scale,) = (tensor for tensor in model.graph.initializer if tensor.name == quantizer.input[1])
    scale.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scale) / 8, scale.name))
    onnx.save(model, path)
    diff = tl.diff_models(make_cnn(), path, IMAGES)
    values = make_cnn()[:6](IMAGES)
    expected = (values > values.max() / 8).float().mean().item()
    assert diff.suspect == "conv1" and "of its values saturate" in repr(diff)
    assert diff["conv1"].to_dict()["saturated"] == pytest.approx(expected, abs=0.01)
    assert f"{convolution.name} in norm1 causes" in repr(tl.diff_models(float_path, path, IMAGES))
    np.save(inputs := tmp_path / "images.npy", IMAGES.numpy())
    for other, status, suspect in (float_path, 0, None), (path, 1, convolution.name):
        assert main(["diff-models", str(float_path), str(other), str(inputs), "--json"]) == status
        assert json.loads(capsys.readouterr().out)["suspect"] == suspect


@pytest.mark.parametrize("has_names", [True, False])
@pytest.mark.parametrize("is_quantized", [True, False])
def test_transposed_weight_is_found_in_onnx(encoder_file, tmp_path, has_names, is_quantized):
    path, model = tmp_path / "other.onnx", onnx.load(encoder_file)
    for node in [] if has_names else model.graph.node:
        del node.metadata_props[:]
        node.input[:] = [name.replace(".", "_") for name in node.input]
    for value in [] if has_names else [*model.graph.initializer, *model.graph.value_info]:
        value.name = value.name.replace(".", "_")
    weight_name = [node for node in model.graph.node if node.op_type == "MatMul"][2].input[1]
    (weight,) = (tensor for tensor in model.graph.initializer if tensor.name == weight_name)
    for expected in None, "blocks.1.up":
        onnx.save(model, path)
        if is_quantized:
            quantization.quantize_dynamic(path, path)
        diff = tl.diff_models(make_encoder(), path, TOKENS)
        assert diff.suspect == expected and diff.paired_fraction == 1
        weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight).T, weight_name))


def test_other_gelu_is_found_in_float_export(encoder_file):
    model = make_encoder()
    model.blocks[2].activation = nn.GELU("tanh")
    assert tl.diff_models(model, encoder_file, TOKENS).suspect == "blocks.2.activation"


@pytest.mark.parametrize("fault", [None, 0, 1, 2])
def test_wrong_litert_scale_is_found_across_layouts(fault, tmp_path):
    model = make_cnn()
    fused_layers = [
        nn.utils.fuse_conv_bn_eval(model[index], model[index + 1]) for index in (0, 3, 6)
    ]
    factors = [1 / 8 if index == fault else 1 for index in range(3)]
    float_path = write_litert_model(
        tmp_path / "float.tflite", fused_layers, IMAGES, is_quantized=False
    )
    path = write_litert_model(
        tmp_path / "int8.tflite", fused_layers, IMAGES, is_quantized=True, scale_factors=factors
    )
    for reference, names in (
        (model, ["conv0", "conv1", "conv2"]),
        (float_path, ["tensor3", "tensor6", "tensor9"]),
    ):
        diff = tl.diff_models(reference, path, IMAGES)
        assert diff.suspect == (None if fault is None else names[fault]) and not diff.skipped


@pytest.mark.parametrize("fault", [None, "layers.0.value", "layers.1.down"])
def test_file_from_litert_torch_is_aligned(fault):
    model = copy_with_scaled_weight(TokenEncoder(), fault, -1) if fault else TokenEncoder()
    diff = tl.diff_models(model, LITERT_ENCODER_PATH, TOKEN_IDS)
    assert diff.suspect == fault and list(diff.unpaired) == ["positions"]
    assert [layer.name for layer in diff.divergent_layers] == ([fault] if fault else [])


def test_layer_with_a_folded_activation_ranks_first_in_litert():
    model = copy_with_scaled_weight(TokenEncoder(), "layers.0.score", -1)
    diff = tl.diff_models(model, LITERT_ENCODER_PATH, TOKEN_IDS)
    assert diff.ranked_layers[0].name == "layers.0.score"


def test_layer_display_names_the_worst_channel(monkeypatch):
    monkeypatch.setattr("tensorlog_nb.analysis.model_diff.activations.MAX_MEMORY_BYTES", 5000)
    model, other = make_cnn(), make_cnn()
    other.conv1.weight.data[5] *= 3
    diff = pickle.loads(pickle.dumps(tl.diff_models(model, other, IMAGES)))
    assert [entry[:2] for entry in diff["conv1"].worst_channels] == [(5, 1)]
    assert np.allclose(diff["conv1"].other, other[:4](IMAGES).detach())
    assert all("worst channel" in result._repr_html_() for result in (diff, diff["conv1"]))
    assert "conv1" in diff.plot().get_title("left")


def test_magic_accepts_variables_and_unnamed_arrays(shell, capsys):
    model = make_encoder()
    shell.push(
        {"model": model, "other": copy_with_scaled_weight(model, "blocks.1.up"), "batch": TOKENS}
    )
    np.save("tokens.npy", TOKENS.numpy())
    np.savez("tokens.npz", TOKENS.numpy(), np.ones((2, 6)))
    for inputs in "batch", "tokens.npy", "tokens.npz":
        shell.run_line_magic("tensorlog", f"diff-models model other {inputs} --json")
        assert json.loads(capsys.readouterr().out)["suspect"] == "blocks.1.up"


def test_invalid_arguments_are_named(cnn_files, tmp_path):
    (truncated_path := tmp_path / "truncated.onnx").write_bytes(cnn_files[1].read_bytes()[:99])
    for other, inputs, message in [
        (3, IMAGES, "other must be a PyTorch module"),
        (tl.sample(), IMAGES, "neither a TensorFlow Lite model nor"),
        (truncated_path, IMAGES, "truncated.onnx cannot be loaded"),
        (cnn_files[0], IMAGES[:1], r"must have shape \[2, 3, 10, 10\], got \[1, 3"),
    ]:
        with pytest.raises(tl.UsageError, match=message):
            tl.diff_models(make_cnn(), other, inputs)
    for options, message in [
        ({"mask": [[2, 3]]}, "mask must have shape"),
        ({"mask": [[1, 0, 1]]}, r"mask has shape \[1, 3\], but no layer"),
        ({"name_map": {"conv7": "conv1"}}, "key 'conv7'"),
        ({"name_map": {"conv1": "conv7"}}, "value 'conv7'"),
    ]:
        with pytest.raises(tl.UsageError, match=message):
            tl.diff_models(make_cnn(), make_cnn(), IMAGES, **options)
