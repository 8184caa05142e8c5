"""Exchange of PyTorch tensors with a layer hook."""

from typing import Any

import torch

from ...arrays.spec import Array
from .runner import QUANTIZED, Layer, LayerHook, QuantizationGrid

_INTEGER_DTYPES = {torch.quint8: "uint8", torch.qint8: "int8", torch.qint32: "int32"}


def is_activation(value: Any) -> bool:
    is_plain = type(value) is torch.Tensor and not (value.is_nested or value.is_inference())
    if not (is_plain and value.layout == torch.strided and value.numel()):
        return False
    return bool(value.is_floating_point() or value.is_quantized)


def to_array(tensor: Any) -> Array:
    """Return a copy of the values, since a later in-place operator may overwrite them."""
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach()
    is_narrow = tensor.is_floating_point() and tensor.dtype != torch.float64
    dtype = torch.float32 if is_narrow else tensor.dtype
    array: Array = tensor.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format).numpy()
    return array


def apply_hook(hook: LayerHook, layer: Layer, tensor: Any) -> Any:
    """Call `hook` with the output of `layer`, and return the tensor that later layers read."""
    grid = None
    if tensor.is_quantized and tensor.qscheme() == torch.per_tensor_affine:
        dtype = _INTEGER_DTYPES[tensor.dtype]
        grid = QuantizationGrid.from_dtype(tensor.q_scale(), tensor.q_zero_point(), dtype)
    precision = QUANTIZED if tensor.is_quantized else str(tensor.dtype).removeprefix("torch.")
    layer = layer._replace(precision=layer.precision or precision, grid=layer.grid or grid)
    if (values := hook(layer, to_array(tensor))) is None or (tensor.is_quantized and not grid):
        return tensor
    if grid:
        scale, zero_point, *_ = grid.refit(values)
        real = torch.tensor(values, dtype=torch.float32, device=tensor.device)
        return torch.quantize_per_tensor(real, scale, zero_point, tensor.dtype)
    # The strides are preserved, since later code may call view().
    return torch.empty_like(tensor).copy_(torch.tensor(values))
