"""The correct and the faulty variants of one pretrained model."""

import random
from typing import Any, NamedTuple

import torch

from . import faults
from .models import export_onnx, is_cnn, quantize_with_pt2e, quantize_with_torchao

# ONNX is omitted for these, since `qdq_loss_debug` is slow on large weights.
LARGE_MODELS = {"vit", "smollm2"}
# These errors are smaller than int8 rounding, so they are planted in the float export.
ATTRIBUTE_FAULTS = [
    ("epsilon", "LayerNorm", "LayerNormalization", ("epsilon", 1e-3)),
    ("GELU", "GELUActivation", "Gelu", ("approximate", "tanh")),
]


class Case(NamedTuple):
    scheme: str
    other: Any
    """The module or the file to compare with the PyTorch model."""
    fault: str | None = None
    layer: str | None = None
    tensor_names: tuple[str, str] | None = None
    """The ONNX names of the faulty layer's weight and output."""


def iter_cases(name, model, batches, directory, repeat_count):
    """Yield each scheme's correct model, and each kind of fault in `repeat_count` random layers."""
    modules, rng, faulty = dict(model.named_modules()), random.Random(name), directory / "faulty"
    linear_names = list_called_modules(model, batches[0], "Linear", "Conv1D")
    weighted_names = linear_names + list_called_modules(model, batches[0], "Conv2d")

    def sample_faults(layer_names, *extra_kinds):
        kinds = [*faults.WEIGHT_FAULTS, *extra_kinds] * repeat_count
        return zip(kinds, rng.sample(layer_names, len(kinds)), strict=True)

    # Weight-only and dynamic schemes quantize just one layer of a CNN, which would be no test.
    if is_cnn(name):
        yield Case("torchao PT2E", quantized := quantize_with_pt2e(model, batches))
        for fault, layer in sample_faults(weighted_names):
            other = faults.plant_in_pt2e(quantized, modules[layer], fault)
            yield Case("torchao PT2E", other, fault, layer)
    else:
        yield Case("torchao", quantized := quantize_with_torchao(model))
        for fault, layer in sample_faults(linear_names):
            yield Case("torchao", faults.plant_in_torchao(quantized, layer, fault), fault, layer)
    if (path := directory / f"{name}.int8.tflite").exists():
        yield Case("LiteRT", path)
        for fault, layer in sample_faults(weighted_names):
            faults.plant_in_litert(path, faulty, modules[layer], fault)
            yield Case("LiteRT", faulty, fault, layer)
    if name in LARGE_MODELS:
        return
    paths = export_onnx(model, batches, directory / name)
    schemes = [] if is_cnn(name) else [("ONNX dynamic", paths["dynamic"], linear_names)]
    schemes.append(("ONNX QDQ", paths["qdq"], weighted_names, faults.OUTPUT_SCALE_FAULT))
    for scheme, path, *population in schemes:
        yield Case(scheme, path)
        for fault, layer in sample_faults(*population):
            tensor_names = faults.plant_in_onnx(path, faulty, modules[layer], fault)
            yield Case(scheme, faulty, fault, layer, tensor_names)
    yield Case("ONNX float", paths["float"])
    for fault, class_name, op_type, attribute in ATTRIBUTE_FAULTS:
        layer_names = list_called_modules(model, batches[0], class_name)
        for index in rng.sample(range(len(layer_names)), min(repeat_count, len(layer_names))):
            faults.plant_attribute(paths["float"], faulty, op_type, index, *attribute)
            yield Case("ONNX float", faulty, fault, layer_names[index])


def list_called_modules(model, batch, *class_names):
    names = []
    hooks = [
        module.register_forward_hook(lambda *_, name=name: names.append(name))
        for name, module in model.named_modules()
        if type(module).__name__ in class_names
    ]
    with torch.no_grad():
        model(*batch)
    for hook in hooks:
        hook.remove()
    return names
