"""Choosing the reduction for a device, and planning the launches for many tensors."""

import importlib
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from ...arrays import reduction
from ...arrays.spec import Array
from .tensors import PLAIN_TYPES, is_dense, unwrap_tensor

_MAX_CACHED_PLANS = 16
_LAYOUT_GETTERS = (
    torch.Tensor.numel,
    torch.Tensor.stride,
    torch.Tensor.get_device,
    attrgetter("dtype"),
)


@cache
def get_reducer(device: torch.device) -> ModuleType:
    """Return the Triton kernel's module if it runs on `device`, or else the plain one."""
    if device.type != "cuda":
        return reduction
    try:
        kernel = importlib.import_module("...arrays.reduction_kernel", __package__)
        with torch.cuda.device(device):
            # The second launch takes another path than the first.
            for values in torch.ones(2, 4, device=device):
                kernel.reduce_into(values, reduction.create_rows(1, device), 0)
    except Exception:
        # Triton is absent on Windows, and needs a C compiler and a recent GPU.
        return reduction
    return kernel


def reduce_on_device(values: torch.Tensor, rows: torch.Tensor, index: int) -> None:
    """Merge the statistics of the dense tensor `values` into `rows[index]`."""
    reducer = get_reducer(device := values.device)
    if reducer is reduction:
        reducer.reduce_into(values.detach(), rows, index)
    elif device.index == torch._C._cuda_getDevice():
        reducer.reduce_into(values, rows, index)
    else:
        with torch.cuda.device(device):
            reducer.reduce_into(values, rows, index)


class BatchPlan(NamedTuple):
    launches: list[tuple[torch.device, Any]]
    remaining_indices: Sequence[int]
    """The tensors that no launch covers."""


class BatchPlanCache:
    """Caches plans by the tensors' layouts, since a gradient has a new address at each step."""

    def __init__(self) -> None:
        self._plans: dict[Any, BatchPlan] = {}

    def get_plan(self, tensors: Sequence[torch.Tensor]) -> tuple[BatchPlan, Array]:
        """Return the plan for `tensors`, and their addresses."""
        if not tensors or get_reducer(tensors[0].device) is reduction:
            return BatchPlan([], range(len(tensors))), np.empty(0)
        try:
            if not PLAIN_TYPES.issuperset(map(type, tensors)):
                tensors = list(map(unwrap_tensor, tensors))
            addresses = np.fromiter(map(torch.Tensor.data_ptr, tensors), np.int64)
            layouts = [tuple(map(getter, tensors)) for getter in _LAYOUT_GETTERS]
        except Exception:
            # A sparse gradient or a quantized subclass has no address.
            addresses = np.array([t.data_ptr() if _can_batch(t) else 0 for t in tensors])
            return _create_plan(tensors), addresses
        key = *layouts, (addresses % reduction.ALIGNMENT_BYTES).tobytes()
        if (plan := self._plans.pop(key, None)) is None:
            plan = _create_plan(tensors)
            if len(self._plans) >= _MAX_CACHED_PLANS:
                del self._plans[next(iter(self._plans))]
        self._plans[key] = plan
        return plan, addresses


def _can_batch(tensor: torch.Tensor) -> bool:
    return bool(
        type(tensor) in PLAIN_TYPES
        and tensor.dtype in reduction.FAST_DTYPES
        and is_dense(tensor)
        and tensor.numel()
        and get_reducer(tensor.device) is not reduction
        and tensor.data_ptr() % reduction.ALIGNMENT_BYTES == 0
    )


def _create_plan(tensors: Sequence[torch.Tensor]) -> BatchPlan:
    groups, remaining_indices = defaultdict(list), []
    for index, tensor in enumerate(tensors):
        if _can_batch(tensor):
            groups[tensor.device, tensor.dtype].append(index)
        else:
            remaining_indices.append(index)
    launches = [
        (device, get_reducer(device).BatchReduction([tensors[i] for i in indices], indices))
        for (device, _), indices in groups.items()
    ]
    return BatchPlan(launches, remaining_indices)
