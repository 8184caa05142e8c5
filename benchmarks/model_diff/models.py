"""Pretrained models and their inputs, and their exported and quantized files.

`python -m benchmarks.model_diff.models DIRECTORY MODEL...` writes the LiteRT files. It needs
litert-torch and ai-edge-quantizer, which pin an older PyTorch, so give it its own environment.
"""

import copy
import sys
from pathlib import Path

import numpy as np
import torch
from matplotlib import cbook
from PIL import Image

MODELS = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "mobilenetv2": "timm/mobilenetv2_100.ra_in1k",
    "mobilenetv3": "timm/mobilenetv3_small_100.lamb_in1k",
    "efficientnet": "timm/efficientnet_b0.ra_in1k",
    "dinov2": "facebook/dinov2-small",
    "vit": "google/vit-base-patch16-224",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "e5": "intfloat/e5-small-v2",
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
CNN_IMAGE_SIZE, PATCHES_PER_SIDE, TOKEN_COUNT = 128, 5, 16
TEXTS = [
    ["The train to the coast leaves at noon and arrives before dark.", "It rained all day."],
    ["She tuned the piano twice before the concert began that evening.", "Prices rose again."],
    ["Water boils at a lower temperature high in the mountains.", "The dog found its ball."],
]


class LastHiddenState(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, values, attention_mask=None):
        options = {} if attention_mask is None else {"attention_mask": attention_mask}
        return self.model(values, **options).last_hidden_state


def is_cnn(name):
    return MODELS[name].startswith("timm/")


def load_model(name):
    """Return the model and three batches. The first is for testing, the rest for calibration."""
    if is_cnn(name):
        import timm

        model = timm.create_model(f"hf-hub:{MODELS[name]}", pretrained=True)
        return model.eval(), make_image_batches(CNN_IMAGE_SIZE)
    import transformers

    model = transformers.AutoModel.from_pretrained(
        MODELS[name], attn_implementation="eager", dtype=torch.float32
    )
    model.config.use_cache, model.pooler = False, None
    if patch_size := getattr(model.config, "patch_size", None):
        # Interpolating the position embeddings once keeps that operator out of the exports.
        embeddings, size = model.embeddings, patch_size * PATCHES_PER_SIDE
        tokens = torch.empty(1, 1 + PATCHES_PER_SIDE**2, model.config.hidden_size)
        positions = embeddings.interpolate_pos_encoding(tokens, size, size)
        embeddings.position_embeddings = torch.nn.Parameter(positions.detach())
        embeddings.image_size = embeddings.patch_embeddings.image_size = size, size
        return LastHiddenState(model).eval(), make_image_batches(size)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"padding": "max_length", "truncation": True, "max_length": TOKEN_COUNT}
    encoded = [tokenizer(texts, return_tensors="pt", **options) for texts in TEXTS]
    return LastHiddenState(model).eval(), [(e["input_ids"], e["attention_mask"]) for e in encoded]


def make_image_batches(size):
    with Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) as image:
        boxes = (50, 40, 450, 440), (0, 0, 512, 600), (100, 200, 480, 580)
        crops = [np.array(image.resize((size, size), box=box)) for box in boxes]
    pixels = torch.tensor(np.array(crops)).permute(0, 3, 1, 2).contiguous()
    return [(((crop / 255 - 0.45) / 0.225)[None],) for crop in pixels]


def quantize_with_torchao(model):
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    quantized = copy.deepcopy(model)
    # GPT-2 stores its linear layers transposed, as Conv1D modules, which torchao ignores.
    for name, module in model.named_modules():
        if type(module).__name__ == "Conv1D":
            linear = torch.nn.Linear(*module.weight.shape)
            linear.load_state_dict({"weight": module.weight.T, "bias": module.bias})
            quantized.set_submodule(name, linear)
    quantize_(quantized, Int8DynamicActivationInt8WeightConfig())
    return quantized


def quantize_with_pt2e(model, batches):
    from torchao.quantization.pt2e import quantize_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer()
    quantizer.set_global(x86.get_default_x86_inductor_quantization_config())
    exported = torch.export.export(copy.deepcopy(model), batches[0]).module()
    prepared = quantize_pt2e.prepare_pt2e(exported, quantizer)
    with torch.no_grad():
        for batch in batches[1:]:
            prepared(*batch)
    return quantize_pt2e.convert_pt2e(prepared)


def export_onnx(model, batches, prefix):
    """Write the float, dynamic int8 and static QDQ files, unless they exist."""
    from onnxruntime import quantization

    paths = {scheme: Path(f"{prefix}.{scheme}.onnx") for scheme in ("float", "dynamic", "qdq")}
    if all(path.exists() for path in paths.values()):
        return paths
    program = torch.onnx.export(model, batches[0], opset_version=20, verbose=False)
    program.save(paths["float"], external_data=False)
    names = [value.name for value in program.model.graph.inputs]
    feeds = iter(dict(zip(names, map(np.asarray, batch), strict=True)) for batch in batches[1:])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    op_types = ["Conv", "MatMul", "Gemm"]
    options = {"op_types_to_quantize": op_types[1:], "per_channel": True}
    quantization.quantize_dynamic(paths["float"], paths["dynamic"], **options)
    # Quantizing the addition of the attention mask, with its -3e38, would ruin a transformer.
    options["op_types_to_quantize"] = None if is_cnn(prefix.name) else op_types
    quantization.quantize_static(paths["float"], paths["qdq"], Reader(), **options)
    return paths


def export_litert(name, directory):
    """Write an int8 file: fully quantized for a CNN, and dynamically for a transformer."""
    import litert_torch
    from ai_edge_quantizer import quantizer, recipe

    model, batches = load_model(name)
    litert_torch.convert(model, batches[0]).export(path := f"{directory}/{name}.float.tflite")
    converter, calibration = quantizer.Quantizer(path), None
    if is_cnn(name):
        converter.load_quantization_recipe(recipe.static_wi8_ai8())
        feeds = [{"args_0": pixels.numpy()} for (pixels,) in batches[1:]]
        calibration = converter.calibrate({"serving_default": feeds})
    else:
        converter.load_quantization_recipe(recipe.dynamic_wi8_afp32())
    converter.quantize(calibration).export_model(f"{directory}/{name}.int8.tflite")


if __name__ == "__main__":
    for model_name in sys.argv[2:]:
        export_litert(model_name, sys.argv[1])
