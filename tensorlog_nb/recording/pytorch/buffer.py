"""Reducing tensors into rows that stay on their device until one readback."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from ...arrays import reduction
from ...arrays.spec import Array
from ...arrays.statistics_row import EMPTY_ROW, Column
from .interception import no_dispatch_modes, no_function_modes
from .reducers import BatchPlanCache, reduce_on_device
from .tensors import to_dense_values

_INITIAL_ROW_COUNT = 2048


@cache
def get_empty_rows(row_count: int, device: torch.device) -> torch.Tensor:
    """Return shared rows to clone, since creating them would wait for the device."""
    with torch.inference_mode(False):
        return reduction.create_rows(row_count, device)


class DeviceBuffer:
    """A row for each slot. Call the methods that add tensors with the user's modes disabled."""

    def __init__(self) -> None:
        self._slot_count = 0
        self._host_rows: dict[int, Sequence[float]] = {}
        self._device_rows: dict[torch.device, torch.Tensor] = {}
        self._implicit_zero_counts: dict[int, int] = {}
        self._readbacks: list[tuple[torch.Tensor, Any]] | None = None
        self._rows: Array | None = None

    def add_tensor(self, tensor: torch.Tensor) -> int:
        """Reduce `tensor` into a new slot, and return the slot."""
        self._reduce_tensor(tensor, slot := self._reserve_slots(1))
        return slot

    def add_batch(
        self, tensors: Sequence[torch.Tensor], plans: BatchPlanCache
    ) -> tuple[range, dict[int, Exception]]:
        """Reduce `tensors` in few launches. Return their slots, and the errors by index."""
        plan, addresses = plans.get_plan(tensors)
        first_slot, errors = self._reserve_slots(len(tensors)), {}
        for device, launch in plan.launches:
            with torch.cuda.device_of(rows := self._get_device_rows(device)):
                launch.reduce_into(addresses, rows, first_slot)
        for index in plan.remaining_indices:
            try:
                self._reduce_tensor(tensors[index], first_slot + index)
            except Exception as error:
                errors[index] = error
        return range(first_slot, first_slot + len(tensors)), errors

    def add_rows(self, rows: torch.Tensor) -> range:
        """Copy rows that compiled code has computed, and return their slots."""
        first_slot = self._reserve_slots(len(rows))
        self._get_device_rows(rows.device)[first_slot : self._slot_count] = rows.detach()
        return range(first_slot, self._slot_count)

    def start_readback(self) -> None:
        readbacks = []
        with no_function_modes(), no_dispatch_modes():
            for device, rows in self._device_rows.items():
                is_cuda = device.type == "cuda"
                host_rows = rows[: self._slot_count].to("cpu", non_blocking=is_cuda)
                event = torch.cuda.current_stream(device).record_event() if is_cuda else None
                readbacks.append((host_rows, event))
        self._readbacks = readbacks

    def read_rows(self) -> Array:
        if self._rows is not None:
            return self._rows
        assert self._readbacks is not None
        rows = np.tile(EMPTY_ROW, (self._slot_count, 1))
        if self._host_rows:
            rows[list(self._host_rows)] = list(self._host_rows.values())
        for host_rows, event in self._readbacks:
            if event:
                event.synchronize()
            with no_function_modes(), no_dispatch_modes():
                part = host_rows.numpy()
            np.copyto(rows[: len(part)], part, where=part[:, Column.COUNT, None] > 0)
        for slot, zero_count in self._implicit_zero_counts.items():
            row = rows[slot]
            row[Column.MIN], row[Column.MAX] = min(row[Column.MIN], 0), max(row[Column.MAX], 0)
            row[Column.COUNT] += zero_count
        self._rows = rows
        return rows

    def _reserve_slots(self, count: int) -> int:
        self._slot_count += count
        return self._slot_count - count

    def _reduce_tensor(self, tensor: torch.Tensor, slot: int) -> None:
        values, zero_count = to_dense_values(tensor)
        if zero_count:
            self._implicit_zero_counts[slot] = zero_count
        if not values.numel():
            return
        if values.is_cpu:
            self._host_rows[slot] = reduction.compute_cpu_row(values.detach())
        else:
            reduce_on_device(values, self._get_device_rows(values.device), slot)

    def _get_device_rows(self, device: torch.device) -> torch.Tensor:
        rows = self._device_rows.get(device)
        while rows is None or rows.shape[0] < self._slot_count:
            # Rows made in inference mode could not be written outside it.
            with torch.inference_mode(False):
                empty_rows = get_empty_rows(_INITIAL_ROW_COUNT, device)
                rows = empty_rows.clone() if rows is None else torch.cat([rows, empty_rows])
            self._device_rows[device] = rows
        return rows
