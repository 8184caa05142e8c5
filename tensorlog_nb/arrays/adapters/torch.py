"""PyTorch tensors, including quantized, torchao, distributed, sparse and meta tensors."""

import sys
from collections.abc import Hashable, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from ...errors import UsageError
from ..device_array import DEVICE_DTYPE_NAMES, DeviceArray
from ..quantization import Quantization, unpack_bits
from ..spec import Array, get_numeric_dtype
from .base import ArrayAdapter, is_library_subclass

DEVICE_TYPES = frozenset({"cuda"})
# The host processes a smaller tensor in a few milliseconds, with no kernel to compile.
MIN_DEVICE_ELEMENTS = 1 << 20


class TorchAdapter(ArrayAdapter):
    @staticmethod
    def can_adapt(array_type: type) -> bool:
        return is_library_subclass(array_type, "torch", "Tensor")

    @property
    def is_sparse(self) -> bool:
        return "sparse" in str(self.array.layout)

    @property
    def is_placeholder(self) -> bool:
        return bool(self.array.is_meta) or self._is_uninitialized

    @property
    def is_on_accelerator(self) -> bool:
        return not self.array.is_cpu

    @property
    def shape(self) -> tuple[int, ...]:
        return (0,) if self._is_uninitialized else tuple(self.array.shape)

    @property
    def dtype_name(self) -> str:
        return str(self.array.dtype).removeprefix("torch.")

    @property
    def axis_names(self) -> Sequence[Any]:
        return getattr(self.array, "names", ())

    @property
    def notes(self) -> tuple[str, ...]:
        tensor = self.array
        notes = [f"torch on {tensor.device}"]
        if tensor.requires_grad:
            grad_fn = f" ({type(tensor.grad_fn).__name__})" if tensor.grad_fn else ""
            notes.append(f"requires_grad{grad_fn}")
        if self._is_sharded:
            placements = ", ".join(map(repr, tensor.placements))
            notes.append(f"only this rank's shard of a DTensor {list(tensor.shape)}, {placements}")
        return tuple(notes)

    @property
    def gradient(self) -> Any:
        # PyTorch warns when .grad is read on a tensor that does not retain it.
        return self.array.grad if self.array.is_leaf or self.array.retains_grad else None

    @property
    def storage_key(self) -> Hashable | None:
        tensor = self.array
        if self.is_sparse or self.is_placeholder or tensor.is_nested or not tensor.numel():
            return None
        # The data pointer of every wrapper subclass is 0, so compare the wrapped tensors.
        if hasattr(tensor, "__tensor_flatten__"):
            attributes = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
            keys = [TorchAdapter(a).storage_key for a in attributes if self.can_adapt(type(a))]
            return (tensor.shape, tuple(keys)) if any(keys) else None
        if not (pointer := tensor.data_ptr()):
            return None
        flags = tensor.is_conj(), tensor.is_neg()
        return tensor.device, pointer, tensor.shape, tensor.stride(), tensor.dtype, flags

    @property
    def local_shard(self) -> Any:
        return self.array.detach().to_local() if self._is_distributed else self.array

    def to_numpy(self) -> tuple[Array, str]:
        tensor, dtype_name = self.array, self.dtype_name
        if self._is_sharded:
            # full_tensor() is a collective, which would hang unless every rank called it.
            raise UsageError(
                f"This rank has only a shard of the DTensor of shape {list(tensor.shape)}.",
                "Call full_tensor() on every rank, or to_local() for the shard.",
            )
        if self._is_distributed:
            return TorchAdapter(self.local_shard).to_numpy()
        if type(tensor).__module__.startswith("torchao."):
            return _dequantize_torchao(tensor).float().numpy(force=True), type(tensor).__name__
        if tensor.is_quantized:
            return tensor.dequantize().numpy(force=True), dtype_name
        if dtype_name == "float4_e2m1fn_x2":
            packed_bytes = tensor.detach().view(sys.modules["torch"].uint8).numpy(force=True)
            values = unpack_bits(packed_bytes.ravel(), 4, get_numeric_dtype("float4_e2m1fn"))
            return values.astype(np.float32).reshape(*packed_bytes.shape[:-1], -1), "float4_e2m1fn"
        if tensor.is_floating_point() and dtype_name not in ("float16", "float32", "float64"):
            return tensor.detach().cpu().float().numpy(force=True), dtype_name
        if dtype_name == "complex32":
            return tensor.detach().cfloat().numpy(force=True), dtype_name
        return tensor.numpy(force=True), ""

    def to_device_array(self) -> DeviceArray | None:
        tensor, torch = self.array, sys.modules["torch"]
        if not (
            type(tensor) in (torch.Tensor, torch.nn.Parameter)
            and tensor.device.type in DEVICE_TYPES
            and tensor.layout == torch.strided
            and not tensor.is_nested
            and self.dtype_name in DEVICE_DTYPE_NAMES
            and tensor.numel() >= MIN_DEVICE_ELEMENTS
            and find_spec("triton")
        ):
            return None
        return DeviceArray(tensor.detach().resolve_neg())

    def get_quantized_values(self) -> tuple[Array, Quantization] | None:
        tensor = self.array
        if not tensor.is_quantized:
            return None
        stored_values = tensor.int_repr().numpy(force=True)
        if "per_tensor" in str(tensor.qscheme()):
            return stored_values, Quantization(tensor.q_scale(), tensor.q_zero_point())
        scales = np.array(tensor.q_per_channel_scales().tolist())
        offsets = np.array(tensor.q_per_channel_zero_points().tolist())
        return stored_values, Quantization(scales, offsets, tensor.q_per_channel_axis())

    def get_sparse_entries(self) -> tuple[Array, Any]:
        entries = self.array.detach().to_sparse_coo().coalesce()
        return entries.indices().numpy(force=True), entries.values()

    @property
    def _is_uninitialized(self) -> bool:
        module_name = "torch.nn.parameter"
        return is_library_subclass(type(self.array), module_name, "UninitializedTensorMixin")

    @property
    def _is_distributed(self) -> bool:
        return is_library_subclass(type(self.array), "torch.distributed.tensor", "DTensor")

    @property
    def _is_sharded(self) -> bool:
        """Whether this is a DTensor whose local tensor differs from the full one."""
        return self._is_distributed and any(
            size > 1 and not placement.is_replicate()
            for size, placement in zip(
                self.array.device_mesh.shape, self.array.placements, strict=True
            )
        )


def _dequantize_torchao(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    with torch.no_grad():
        if hasattr(tensor, "get_original_weight"):
            return tensor.get_original_weight()
        if type(tensor).dequantize is not torch.Tensor.dequantize:
            return tensor.dequantize()
        # A weight that is packed for one kernel implements only that kernel's linear().
        identity = torch.eye(tensor.shape[-1], dtype=tensor.dtype, device=tensor.device)
        return torch.nn.functional.linear(identity, tensor).T
