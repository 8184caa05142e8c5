"""The tensors that a PyTorch pickle describes. Only sparse and torchao ones need PyTorch."""

import enum
import importlib
import math
import re
from collections.abc import Callable
from functools import partial
from typing import IO, Any

import numpy as np

from ...arrays.adapters import to_numpy
from ...arrays.quantization import unpack_bits
from ...arrays.spec import Array, get_numeric_dtype
from ...storage.failures import MalformedDataError, check_size
from ...text_formatting import truncate_text
from .entries import TensorEntry, compute_storage_span, count_elements, make_dequantized_entry
from .inert_pickle import PickledObject, decode_value

_FLOAT32 = np.dtype(np.float32)
_STORAGE_DTYPE_NAMES = {
    "Byte": "uint8",
    "Untyped": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "Float": "float32",
    "Double": "float64",
    "Bool": "bool",
    "BFloat16": "bfloat16",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
}
_SUBCLASS = "torch._tensor._rebuild_from_type_v2"
_WRAPPER_SUBCLASS = "torch._utils._rebuild_wrapper_subclass"
_WRAPPER_FUNCTION = re.compile(r"torch\._utils\._rebuild_(parameter|device_tensor|xla_tensor)")


class UnsupportedEntryError(Exception):
    """A pickled value is valid, but cannot be read as a tensor."""


class TensorStorage:
    """The bytes behind one or more tensors. `open_at` returns a stream at a byte offset."""

    def __init__(
        self,
        type_name: str,
        nbytes: int,
        open_at: Callable[[int], IO[bytes]],
        is_big_endian: bool = False,
    ) -> None:
        self.type_name = type_name.rpartition(".")[2].removesuffix("Storage")
        self.nbytes, self.open_at, self.is_big_endian = nbytes, open_at, is_big_endian

    @property
    def dtype(self) -> np.dtype[Any]:
        return get_numeric_dtype(_STORAGE_DTYPE_NAMES.get(self.type_name, "uint8"))


def unwrap_tensor(node: PickledObject) -> PickledObject:
    """Return the tensor inside a Parameter, or inside a subclass that has its own storage."""
    if node.args and _WRAPPER_FUNCTION.match(node.type_name):
        return unwrap_tensor(node.args[0])
    if node.args and node.type_name == _SUBCLASS and node.args[0].type_name != _WRAPPER_SUBCLASS:
        return PickledObject(node.args[0].type_name, node.args[2])
    return node


def get_torch_dtype(node: PickledObject) -> np.dtype[Any]:
    name = node.type_name.removeprefix("torch.")
    try:
        return get_numeric_dtype(name.replace("float4_e2m1fn_x2", "float4_e2m1fn"))
    except TypeError:
        raise UnsupportedEntryError(f"unsupported dtype {name}") from None


def make_tensor_entry(name: str, node: PickledObject) -> TensorEntry:
    """Return the entry for a pickled tensor, or raise `UnsupportedEntryError`."""
    node = unwrap_tensor(node)
    match node.type_name.rpartition("._rebuild_")[2], node.args:
        case "tensor" | "tensor_v2", [TensorStorage() as storage, offset, shape, strides, *rest]:
            entry = _make_view_entry(name, storage, storage.dtype, offset, shape, strides)
            return _apply_lazy_flags(entry, *rest[2:])
        case "tensor_v3", [TensorStorage() as storage, offset, shape, strides, _, _, dtype, *rest]:
            if dtype.type_name == "torch.float4_e2m1fn_x2":
                packed_entry = _make_view_entry(
                    name, storage, storage.dtype, offset, shape, strides
                )
                return _make_float4_entry(packed_entry)
            entry = _make_view_entry(name, storage, get_torch_dtype(dtype), offset, shape, strides)
            return _apply_lazy_flags(entry, *rest)
        case "qtensor", [TensorStorage() as storage, offset, shape, strides, parameters, *_]:
            stored_entry = _make_view_entry(name, storage, storage.dtype, offset, shape, strides)
            return _make_quantized_entry(stored_entry, storage.type_name.lower(), *parameters[1:])
        case "sparse_tensor", [layout, [*fields]]:
            return _make_sparse_entry(name, layout.args[0].removeprefix("torch."), fields)
        case "from_type_v2", [_, tensor_type, arguments, state]:
            return _make_subclass_entry(name, node, tensor_type.type_name, arguments, state)
        case "meta_tensor_no_storage", _:
            raise UnsupportedEntryError("a meta tensor has no values")
    raise UnsupportedEntryError(f"unsupported type {node.type_name}")


def get_shard_description(node: PickledObject) -> str:
    """Return why a pickled DTensor is incomplete, or "" for a complete tensor."""
    match unwrap_tensor(node).args:
        case [_, PickledObject(type_name=name), arguments, state] if name.endswith(".DTensor"):
            shape = list(get_shape(arguments[2]))
            placements = _get_attributes(_get_attributes(state)["_spec"].state)["placements"]
            local = make_tensor_entry("", node)
            if any("Partial" in p.type_name for p in placements) or list(local.shape) != shape:
                return f"the file contains one rank's part of a DTensor of shape {shape}"
    return ""


def get_shape(size: Any) -> tuple[int, ...]:
    return tuple(decode_value(size) if isinstance(size, PickledObject) else size)


def _get_attributes(state: Any) -> dict[str, Any]:
    """Return the attributes in a pickled state, which is a pair of dicts if there are slots."""
    parts = state if isinstance(state, tuple) else (state,)
    return {name: value for part in parts for name, value in (part or {}).items()}


def _make_view_entry(
    name: str, storage: TensorStorage, dtype: np.dtype[Any], offset: int, shape: Any, strides: Any
) -> TensorEntry:
    if storage.type_name not in _STORAGE_DTYPE_NAMES:
        raise UnsupportedEntryError(f"unsupported storage type {storage.type_name}")
    if storage.is_big_endian:
        if dtype.isbuiltin == 2:
            raise UnsupportedEntryError(f"unsupported big-endian dtype {dtype.name}")
        dtype = dtype.newbyteorder(">")
    shape, strides = get_shape(shape), tuple(strides)
    size = count_elements(name, shape)
    span = compute_storage_span(shape, strides) if size else 0
    if min(offset, 0, *strides) < 0 or (size and (offset + span) * dtype.itemsize > storage.nbytes):
        raise MalformedDataError(f"{truncate_text(name)!r} extends outside its storage")
    check_size("a broadcast tensor", size - span)
    is_contiguous = all(
        length == 1 or stride == math.prod(shape[axis + 1 :])
        for axis, (length, stride) in enumerate(zip(shape, strides, strict=True))
    )
    opener = partial(storage.open_at, offset * dtype.itemsize)
    return TensorEntry.from_stream(name, dtype, shape, opener, None if is_contiguous else strides)


def _apply_lazy_flags(entry: TensorEntry, flags: dict[str, bool] | None = None) -> TensorEntry:
    """Apply the conjugation and negation that PyTorch records without changing the storage."""
    for flag, ufunc in ("conj", np.conjugate), ("neg", np.negative):
        if flags and flags.get(flag):
            entry = entry._replace(read=partial(_map_slabs, ufunc, entry.read))
    return entry


def _map_slabs(function: Callable[[Array], Array], read: Callable[[], Any]) -> Any:
    return map(function, read())


def _make_float4_entry(packed_entry: TensorEntry) -> TensorEntry:
    *leading_shape, length = packed_entry.shape or (1,)
    dtype = get_numeric_dtype("float4_e2m1fn")
    load_array = partial(_unpack_float4, packed_entry, dtype)
    return TensorEntry.from_loader(
        packed_entry.name, dtype, (*leading_shape, 2 * length), load_array
    )


def _unpack_float4(packed_entry: TensorEntry, dtype: np.dtype[Any]) -> Array:
    return unpack_bits(packed_entry.load_array().ravel(), 4, dtype)


def _make_quantized_entry(
    stored_entry: TensorEntry, type_name: str, scale: Any, zero_point: Any, axis: int | None = None
) -> TensorEntry:
    if axis is None:
        scale, zero_point = np.float32(scale), np.float32(zero_point)
    else:
        scale, zero_point = (
            make_tensor_entry("", values).load_array()
            if isinstance(values, PickledObject)
            else values
            for values in (scale, zero_point)
        )
    return make_dequantized_entry(stored_entry, scale, zero_point, axis, type_name)


def _make_sparse_entry(name: str, layout: str, fields: list[Any]) -> TensorEntry:
    count = 2 if layout == "sparse_coo" else 3
    parts, shape = [make_tensor_entry(name, field) for field in fields[:count]], fields[count]
    check_size("a sparse tensor", count_elements(name, get_shape(shape)))
    _import_library("torch")
    load_array = partial(_densify, layout, parts, get_shape(shape))
    return TensorEntry.from_loader(name, parts[-1].dtype, get_shape(shape), load_array)


def _densify(layout: str, parts: list[TensorEntry], shape: tuple[int, ...]) -> Array:
    torch = _import_library("torch")
    tensors = [_to_torch_tensor(part) for part in parts]
    if layout == "sparse_coo":
        sparse = torch.sparse_coo_tensor(*tensors, shape, check_invariants=True)
    else:
        options = {"layout": getattr(torch, layout), "check_invariants": True}
        sparse = torch.sparse_compressed_tensor(*tensors, shape, **options)
    return to_numpy(sparse.to_dense())[0].astype(parts[-1].dtype)


def _make_subclass_entry(
    name: str, node: PickledObject, type_name: str, arguments: Any, state: Any
) -> TensorEntry:
    if type_name.endswith(".DTensor"):
        return make_tensor_entry(name, _get_attributes(state)["_local_tensor"])
    if not type_name.startswith("torchao."):
        raise UnsupportedEntryError(f"unsupported tensor subclass {type_name}")
    class_name, shape = _find_torchao_class(type_name).__name__, get_shape(arguments[2])
    check_size("a torchao tensor", count_elements(name, shape))
    return TensorEntry.from_loader(name, _FLOAT32, shape, partial(_dequantize, node), class_name)


def _dequantize(node: PickledObject) -> Array:
    try:
        return to_numpy(_rebuild_torchao_value(node))[0]
    except (UnsupportedEntryError, AssertionError) as error:
        raise MalformedDataError(str(error)) from None


def _import_library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UnsupportedEntryError(f"reading it requires {name}") from None


def _find_torchao_class(type_name: str) -> Any:
    """Return a class that torchao declares safe for `weights_only`, by its qualified name."""
    _import_library("torchao.quantization")
    for safe_global in _import_library("torch").serialization.get_safe_globals():
        is_class = isinstance(safe_global, type) and safe_global.__module__.startswith("torchao.")
        if is_class and f"{safe_global.__module__}.{safe_global.__qualname__}" == type_name:
            return safe_global
    raise UnsupportedEntryError(f"the installed torchao does not register {type_name}")


def _rebuild_torchao_value(node: Any) -> Any:
    """Rebuild a torchao tensor or one of its attributes: a tensor, dtype, enum or dataclass."""
    if type(node) in (list, tuple):
        return type(node)(map(_rebuild_torchao_value, node))
    if not isinstance(node, PickledObject):
        return node
    torch, node = _import_library("torch"), unwrap_tensor(node)
    if node.args is None:
        return getattr(torch, get_torch_dtype(node).name)
    if node.type_name == _SUBCLASS:
        _, tensor_type, arguments, state = node.args
        tensor_class = _find_torchao_class(tensor_type.type_name)
        dtype, shape = _rebuild_torchao_value(arguments[1]), get_shape(arguments[2])
        value = torch.Tensor._make_wrapper_subclass(tensor_class, shape, dtype=dtype)
    elif node.type_name.startswith("torchao."):
        value_class, state = _find_torchao_class(node.type_name), node.state
        if issubclass(value_class, enum.Enum):
            return value_class(*node.args)
        value = object.__new__(value_class)
    elif "._rebuild_" in node.type_name:
        return _to_torch_tensor(make_tensor_entry("", node))
    else:
        return decode_value(node)
    vars(value).update({k: _rebuild_torchao_value(v) for k, v in _get_attributes(state).items()})
    return value


def _to_torch_tensor(entry: TensorEntry) -> Any:
    torch, values = _import_library("torch"), entry.load_array()
    if values.dtype.isbuiltin != 2:
        return torch.from_numpy(values)
    bits = torch.from_numpy(values.view(f"i{values.itemsize}"))
    return bits.view(getattr(torch, values.dtype.name))
