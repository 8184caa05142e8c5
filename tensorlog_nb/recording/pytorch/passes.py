"""Recording the tensors of one pass, and hooking their gradients."""

import weakref
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

import torch
from msgspec import Struct

from ...core.index_columns import LOSS
from ..steps.recorder import StepRecorder
from ..steps.records import Call, Entry, GraphToken, Pass, Role
from .buffer import DeviceBuffer
from .interception import no_dispatch_modes, no_function_modes, skip_frame_and_callees
from .reducers import BatchPlanCache
from .tensors import UnsupportedTensorError, copy_to_host, get_version


class _GradientTarget(Struct):
    call: Call
    suffix: str
    retained_gradients: dict[str, torch.Tensor] | None
    """Where a replay receives the gradient of a top-level output, under the output's path."""


class _SeenTensor(Struct):
    """Lets a tensor that several modules return be reduced and hooked once."""

    reference: weakref.ref[torch.Tensor]
    version: int
    slot: int | None
    gradient_targets: list[_GradientTarget]


class PassRecorder:
    """Fills a `Pass`. Call its methods with the user's modes disabled."""

    def __init__(
        self, recorder: StepRecorder, plans: BatchPlanCache, kept_modules: Container[str] = ()
    ) -> None:
        self._recorder, self._plans, self._kept_modules = recorder, plans, kept_modules
        self._buffer = DeviceBuffer()
        self._seen_tensors: dict[int, _SeenTensor] = {}
        self.data = Pass(self._buffer, cleanups=[self._seen_tensors.clear])

    def record_tensor(self, tensor: torch.Tensor, entry: Entry) -> None:
        slot = self._reduce_once(tensor, entry).slot
        if slot is not None:
            self.data.entries.append(entry)
            self.data.slots.append(slot)
            if (
                self._kept_modules
                and entry.call
                and entry.call.name in self._kept_modules
                and entry.role is not Role.SUBMODULE_INPUT
            ):
                self.keep_tensor(tensor, entry)

    def keep_tensor(self, tensor: torch.Tensor, entry: Entry) -> None:
        # Such a tensor is already listed as skipped.
        with suppress(UnsupportedTensorError):
            self.data.kept_tensors[entry] = copy_to_host(tensor)

    def record_batch(self, role: Role, tensors: Mapping[str, torch.Tensor]) -> None:
        """Record parameters, their gradients, or buffers, by name."""
        slots, errors = self._buffer.add_batch(list(tensors.values()), self._plans)
        dtypes = tuple(map(attrgetter("dtype"), tensors.values()))
        entries = _create_batch_entries(role, tuple(tensors), dtypes)
        self.data.entries += entries
        self.data.slots += slots
        # The outputs of a module cover those of its frozen weights that cannot be read.
        for index, error in errors.items() if role is not Role.INITIAL_STATE else ():
            self._recorder.add_skipped(entries[index].name, describe_error(error))

    def record_rows(self, rows: torch.Tensor, entries: Sequence[tuple[int, Entry]]) -> None:
        """Record rows from compiled code. Each entry is paired with the index of its row."""
        slots = self._buffer.add_rows(rows)
        self.data.entries += [entry for _, entry in entries]
        self.data.slots += [slots[index] for index, _ in entries]

    def record_loss(self, loss: torch.Tensor, scale: torch.Tensor | None) -> None:
        """Record the loss, before the gradients that have been recorded already."""
        data, entry = self.data, Entry(Role.LOSS, None, LOSS)
        data.loss_scale_slot = None if scale is None else self._buffer.add_tensor(scale)
        data.loss_slot = self._reduce_once(loss, entry).slot
        if data.loss_slot is not None:
            roles = [other.role for other in data.entries]
            index = roles.index(Role.GRADIENT) if Role.GRADIENT in roles else len(roles)
            data.entries.insert(index, entry)
            data.slots.insert(index, data.loss_slot)

    def hook_gradient(
        self,
        tensor: torch.Tensor,
        call: Call,
        suffix: str,
        token: GraphToken | None,
        *,
        first_sequence_number: int | None = None,
        retained_gradients: dict[str, torch.Tensor] | None = None,
    ) -> None:
        """Record the gradient of `tensor` when it arrives. The hook keeps `token` alive.

        `first_sequence_number` is given for a built-in module: that of its first autograd node.
        """
        seen_tensor = self._find_seen_tensor(tensor)
        targets = seen_tensor.gradient_targets if seen_tensor else []
        targets.append(_GradientTarget(call, suffix, retained_gradients))
        if len(targets) > 1:
            return
        view_shape = None
        # An in-place op replaces a view's grad_fn and drops its hooks, so hook the view's base.
        if first_sequence_number is not None and _is_new_reshape(tensor, first_sequence_number):
            view_shape, tensor = tensor.shape, tensor._base
        node = tensor.grad_fn
        if node is None:
            hook = partial(self._record_gradient, targets, view_shape, None, None)
            handle = tensor.register_hook(torch.utils.hooks.unserializable_hook(hook))
        else:
            hook = partial(self._record_gradient, targets, view_shape, token, tensor.output_nr)
            handle = node.register_prehook(hook)
        if node is None or token is None:
            self.data.cleanups.append(handle.remove)

    @skip_frame_and_callees
    def _record_gradient(
        self,
        targets: Sequence[_GradientTarget],
        view_shape: torch.Size | None,
        _token: GraphToken | None,
        output_index: int | None,
        gradients: Any,
    ) -> None:
        if torch.compiler.is_dynamo_compiling() or self.data.is_finished:
            return
        gradient = gradients if output_index is None else gradients[output_index]
        if gradient is None:
            return
        self.data.has_gradients = True
        with no_function_modes(), no_dispatch_modes():
            for target in targets:
                entry = Entry(Role.GRADIENT, target.call, f"{target.suffix}.grad")
                try:
                    if view_shape is not None and gradient.shape != view_shape:
                        gradient = gradient.reshape(view_shape)
                    self.record_tensor(gradient, entry)
                except Exception as error:
                    self._recorder.add_skipped(entry.name, describe_error(error))
                if target.retained_gradients is not None:
                    target.retained_gradients[target.suffix.removeprefix(":")] = gradient

    def _find_seen_tensor(self, tensor: torch.Tensor) -> _SeenTensor | None:
        seen_tensor = self._seen_tensors.get(id(tensor))
        is_same = (
            seen_tensor
            and seen_tensor.version == get_version(tensor)
            and seen_tensor.reference() is tensor
        )
        return seen_tensor if is_same else None

    def _reduce_once(self, tensor: torch.Tensor, entry: Entry) -> _SeenTensor:
        if (seen_tensor := self._find_seen_tensor(tensor)) and seen_tensor.slot is not None:
            return seen_tensor
        try:
            slot = self._buffer.add_tensor(tensor)
        except Exception as error:
            self._recorder.add_skipped(entry.name, describe_error(error))
            slot = None
        version = get_version(tensor)
        seen_tensor = _SeenTensor(weakref.ref(tensor), version or 0, slot, [])
        if version is not None:
            self._seen_tensors[id(tensor)] = seen_tensor
        return seen_tensor


@lru_cache(maxsize=16)
def _create_batch_entries(
    role: Role, names: tuple[str, ...], dtypes: tuple[torch.dtype, ...]
) -> Sequence[Entry]:
    pairs = zip(names, dtypes, strict=True)
    return [Entry(role, None, name, dtype is torch.float16) for name, dtype in pairs]


def _is_new_reshape(tensor: torch.Tensor, first_sequence_number: int) -> bool:
    """Return whether `tensor` is a view of all of a base that its own module computed."""
    base = tensor._base
    return bool(
        base is not None
        and base.grad_fn
        and base.grad_fn._sequence_nr() >= first_sequence_number
        and type(tensor) is torch.Tensor
        and not tensor.is_nested
        and base.numel() == tensor.numel()
        and base.is_contiguous()
        and tensor.is_contiguous()
    )


def describe_error(error: Exception) -> str:
    message = str(error).partition("\n")[0]
    is_expected = isinstance(error, UnsupportedTensorError)
    return message if is_expected else f"{type(error).__name__}: {message[:200]}"
