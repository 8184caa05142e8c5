"""Conversion of any input of `tl.diff` to a view."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from copy import replace
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from ...arrays.adapters import get_storage_key, make_adapter
from ...arrays.column_buffers import Arena
from ...arrays.device_array import DeviceArray, copy_on_device
from ...arrays.ragged import Ragged
from ...arrays.spec import Array, FeatureInfo
from ...arrays.tensor import Tensor
from ...arrays.trees import flatten_tree, is_tree
from ...core.index import LogFile
from ...core.observation import Observation
from ...core.view import View, is_log
from ...errors import LogChangedError, UsageError
from ...formats.armnn import FLAT_AXES
from ...formats.checkpoints.entries import TensorEntry, make_observation
from ...io.assembly import build_view
from ...io.loading import as_view
from ...runtime.threads import map_in_order

IN_MEMORY = "in memory"
MAX_COPIED_BYTES = 64 << 20


class DiffInput(NamedTuple):
    view: View
    non_numeric: Mapping[str, str] = {}
    """The reason for each leaf that cannot be compared, such as the cache in a model's output."""
    storage_keys: Mapping[str, Hashable] = {}
    """Tied weights have equal keys."""
    device_arrays: Mapping[str, DeviceArray] = {}
    """Snapshots of the tensors that stay on their GPU."""


def to_diff_input(source: Any) -> DiffInput:
    """Convert a log, a path or an observation, or make one observation of any array or tree."""
    if is_log(source) or isinstance(source, str | PathLike | View):
        return DiffInput(as_view(source))
    if isinstance(source, Observation):
        return DiffInput(source.view[source.position : source.position + 1])
    if isinstance(source, Ragged):
        source = {f"{source.name}[{index}]": entry for index, entry in enumerate(source)}
    own_name = source.name if isinstance(source, Tensor) else None
    leaves = flatten_tree(source) if is_tree(source) else {own_name or "tensor": source}
    entries, infos, non_numeric, remaining_bytes = [], {}, {}, MAX_COPIED_BYTES
    device_arrays = _copy_device_leaves(leaves)
    for name, leaf in leaves.items():
        if (array := device_arrays.get(name)) is not None:
            read = array.iter_host_slabs
            entries.append(TensorEntry(name, array.dtype, array.shape, read, array.original_type))
            continue
        entry, info = _to_entry(name, leaf)
        if not entry.spec:
            type_name = getattr(leaf, "dtype", type(leaf).__name__)
            if len(leaves) == 1:
                raise UsageError(f"Cannot compare {name!r}: type {type_name} is not numeric.")
            non_numeric[name] = f"type {type_name} is not numeric"
            continue
        nbytes = math.prod(entry.shape) * entry.dtype.itemsize
        if is_copied := nbytes <= remaining_bytes:
            remaining_bytes -= nbytes
        entries.append(entry._replace(read=_StableReader(name, entry.read, is_copied=is_copied)))
        if info:
            infos[name] = info
    storage_keys = {
        entry.name: key
        for entry in entries
        if (key := get_storage_key(leaves[entry.name])) is not None
    }
    return DiffInput(build_memory_view(entries, infos), non_numeric, storage_keys, device_arrays)


def build_memory_view(entries: Sequence[TensorEntry], infos: Mapping[str, FeatureInfo]) -> View:
    result = make_observation(entries)
    result.features |= infos
    result.files = [LogFile("", "", IN_MEMORY, 0, None, ())]
    return build_view(result)


def is_in_memory(view: View) -> bool:
    return view.all_files[0].format == IN_MEMORY


def _copy_device_leaves(leaves: Mapping[str, Any]) -> dict[str, DeviceArray]:
    """Return a snapshot of each GPU tensor, or none of them if the GPU has too little memory."""
    snapshots: dict[str, DeviceArray] = {}
    arrays: dict[str, DeviceArray] = {}
    for name, leaf in leaves.items():
        if isinstance(leaf, Tensor):
            if isinstance(resident := vars(leaf).get("resident_array"), DeviceArray):
                snapshots[name] = resident
        elif (array := make_adapter(leaf).to_device_array()) is not None:
            arrays[name] = array
    return snapshots | dict(zip(arrays, copy_on_device(list(arrays.values())), strict=False))


def _to_entry(name: str, leaf: Any) -> tuple[TensorEntry, FeatureInfo | None]:
    info = None
    if isinstance(leaf, Tensor) and leaf.quantization and leaf.dtype.kind in "iu":
        if leaf.quantization.axis is None:
            scale, offset = (np.asarray(number).item() for number in leaf.quantization[:2])
            info = FeatureInfo(scale=scale, offset=offset)
        else:
            leaf = leaf.dequantize()
    if isinstance(leaf, Tensor) and leaf.dims[-1:] == FLAT_AXES:
        info = replace(info or FeatureInfo(), axes=FLAT_AXES)
    try:
        return TensorEntry.from_array(name, leaf), info
    except UsageError as error:
        raise UsageError(f"Cannot compare {name!r}.", error.message) from None


class _StableReader:
    """Rereads the values that it first read from the user's array, or raises an error.

    It keeps a copy of each slab if `is_copied`, and otherwise only a digest.
    """

    def __init__(self, name: str, read: Callable[[], Iterator[Array]], *, is_copied: bool) -> None:
        self._name, self._read, self._is_copied = name, read, is_copied
        self._copies: list[Array] | None = None
        self._digests: dict[int, int] = {}

    def __call__(self) -> Iterator[Array]:
        if not self._is_copied:
            return self._iter_verified_slabs()
        if self._copies is None:
            self._copies = _copy_slabs(list(self._read()))
        return iter(self._copies)

    def _iter_verified_slabs(self) -> Iterator[Array]:
        for index, slab in enumerate(self._read()):
            mask_digest = xxh3_64_intdigest(np.ma.getmask(slab).tobytes())
            digest = xxh3_64_intdigest(np.asarray(slab).view(np.uint8).data, mask_digest)
            if self._digests.setdefault(index, digest) != digest:
                raise LogChangedError(
                    f"The array {self._name!r} was modified after tl.diff compared it.",
                    "Call tl.diff again.",
                )
            yield slab


def _copy_slabs(slabs: Sequence[Array]) -> list[Array]:
    """Return copies that share large allocations, which take fewer page faults."""
    arena = Arena(sum(slab.nbytes for slab in slabs))
    copies = [
        slab.copy() if np.ma.isMaskedArray(slab) else arena.empty(slab.shape, slab.dtype)
        for slab in slabs
    ]
    list(map_in_order(lambda pair: np.copyto(*pair), zip(copies, slabs, strict=True)))
    return copies
