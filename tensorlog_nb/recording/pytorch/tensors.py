"""Finding the tensors in a module's arguments and results, and reading their stored values."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ...arrays.reduction import FAST_DTYPES
from ...storage.failures import MAX_RECORD_BYTES
from ..steps.records import NonFiniteKind

PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})

_MAX_DEPTH = 8
_INTEGER_DTYPES = torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64
_NATIVE_DTYPES = frozenset({*FAST_DTYPES, torch.float64, *_INTEGER_DTYPES})


class UnsupportedTensorError(Exception):
    """The message is the reason why the tensor is listed as skipped."""


def find_tensors(tree: Any) -> dict[str, torch.Tensor]:
    """Return the tensors in nested tuples, lists, mappings and dataclasses, by dotted path."""
    return {"": tree} if isinstance(tree, torch.Tensor) else dict(_iter_tensors(tree, "", 0))


def _iter_tensors(node: Any, path: str, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    children: Any = ()
    if isinstance(node, torch.Tensor):
        yield path, node
    elif isinstance(node, Mapping):
        children = node.items()
    elif isinstance(node, tuple | list):
        children = zip(getattr(node, "_fields", range(len(node))), node, strict=True)
    elif dataclasses.is_dataclass(type(node)):
        children = ((f.name, getattr(node, f.name, None)) for f in dataclasses.fields(node))
    for key, child in children if depth < _MAX_DEPTH else ():
        if child is not None:
            yield from _iter_tensors(child, f"{path}.{key}" if path else str(key), depth + 1)


def unwrap_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Return the plain tensor with this process's values, without any collective."""
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return tensor
    if hasattr(tensor, "_local_tensor"):
        return unwrap_tensor(tensor._local_tensor)
    if hasattr(tensor, "trigger_wait"):
        return unwrap_tensor(tensor.trigger_wait())
    if tensor.is_nested:
        if tensor._lengths is None:
            return unwrap_tensor(tensor._values)
        starts, lengths = tensor._offsets.tolist(), tensor._lengths.tolist()
        axis, spans = tensor._ragged_idx - 1, zip(starts, lengths, strict=False)
        return torch.cat([tensor._values.detach().narrow(axis, *span) for span in spans], axis)
    raise UnsupportedTensorError(f"tensor subclass {type(tensor).__name__}")


def is_plain_strided(tensor: torch.Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_nested


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether the memory of a plain tensor can be reduced as it is."""
    return bool(
        tensor.dtype in _NATIVE_DTYPES
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta or tensor.is_neg())
        and torch._C._has_storage(tensor)
        and (
            tensor.is_contiguous()
            or tensor.is_contiguous(memory_format=torch.channels_last)
            or _is_permutation_of_contiguous(tensor)
        )
    )


def _is_permutation_of_contiguous(tensor: torch.Tensor) -> bool:
    expected_stride = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride != expected_stride:
            return False
        expected_stride *= length
    return True


def to_dense_values(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Return the stored values as a dense real tensor, and the number of implicit zeros."""
    values = tensor if type(tensor) in PLAIN_TYPES else unwrap_tensor(tensor)
    if is_dense(values):
        return values, 0
    functorch = torch._C._functorch
    if functorch.is_functorch_wrapped_tensor(values) or functorch.is_legacy_batchedtensor(values):
        raise UnsupportedTensorError("inside vmap or torch.func")
    if values.is_meta:
        raise UnsupportedTensorError("on the meta device")
    values, zero_count = values.detach(), 0
    if values.is_nested:
        values = torch.cat([part.reshape(-1) for part in values.unbind()])
    elif values.is_quantized:
        values = values.dequantize()
    elif values.is_mkldnn:
        values = values.to_dense()
    elif values.layout is not torch.strided:
        stored_values = values.to_sparse().coalesce().values()
        values, zero_count = stored_values, values.numel() - stored_values.numel()
    if values.is_complex():
        values, zero_count = torch.view_as_real(values.resolve_conj()), 2 * zero_count
    if values.dtype is torch.bool:
        values = values.view(torch.uint8)
    elif values.dtype not in _NATIVE_DTYPES:
        try:
            values = values.to(torch.bfloat16 if values.is_floating_point() else torch.float64)
        except RuntimeError:
            raise UnsupportedTensorError(f"dtype {format_dtype(values.dtype)}") from None
    values = values.resolve_neg()
    return values if is_dense(values) else values.contiguous(), zero_count


def count_non_finite(tensor: torch.Tensor) -> dict[NonFiniteKind, int]:
    """Return the count of each kind that `tensor` contains. This waits for the device."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return {}
    try:
        values = to_dense_values(tensor)[0].detach()
    except UnsupportedTensorError:
        return {}
    if values.sum(dtype=torch.promote_types(values.dtype, torch.float32)).isfinite():
        return {}
    predicates = zip(NonFiniteKind, (torch.isnan, torch.isposinf, torch.isneginf), strict=True)
    return {
        kind: count for kind, test in predicates if (count := int(test(values).count_nonzero()))
    }


def copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return a dense, real CPU copy. One too large for a log is a meta tensor of its shape."""
    values = unwrap_tensor(tensor).detach()
    if values.is_nested:
        values = to_dense_values(values)[0]
    if values.numel() * max(4, values.element_size()) > MAX_RECORD_BYTES:
        return torch.empty(values.shape, dtype=values.dtype, device="meta")
    values = values.to("cpu", copy=True)
    values = values if values.layout is torch.strided else values.to_dense()
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def get_version(tensor: torch.Tensor) -> int | None:
    """Return the count of in-place modifications, or None for an inference tensor."""
    return None if tensor.is_inference() else int(tensor._version)


def format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
