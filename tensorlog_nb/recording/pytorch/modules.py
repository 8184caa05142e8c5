"""The names of a model's modules, parameters and buffers, without wrapper prefixes."""

from itertools import chain
from operator import attrgetter, methodcaller
from typing import NamedTuple

import torch
from torch import nn
from torch._dynamo import OptimizedModule

# By class name, so that torch.distributed need not be imported.
_WRAPPED_ATTRIBUTES = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}
_SHARDED_CLASS_NAMES = {"FSDPModule", "FullyShardedDataParallel", "DeepSpeedEngine"}


class ModuleInfo(NamedTuple):
    module: nn.Module
    name: str
    module_type: str
    parameter_prefix: str
    is_builtin_leaf: bool


class _CachedTensors(NamedTuple):
    names_and_tensors: list[str | torch.Tensor | None]
    tensors_by_name: dict[str, torch.Tensor]


class ModuleIndex:
    """Maps each module to its `ModuleInfo`. A wrapper shares that of the module inside it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.is_stale = False
        self.refresh()

    def invalidate(self, *_: object) -> None:
        """Note that a submodule was assigned somewhere, as when an adapter is injected."""
        self.is_stale = True

    def refresh(self) -> None:
        self.is_stale = False
        self.infos: list[ModuleInfo] = []
        self.can_replay = True
        """False if a replay would run the model's sharding or reduction hooks."""
        self.has_collectives = False
        # Modules may be unhashable. The references in `_modules` keep their ids unique.
        self._infos_by_id: dict[int, ModuleInfo] = {}
        self._modules: list[nn.Module] = []
        self._add_module(self._model, "")
        self._own_modules = [info.module for info in self.infos]
        self._cached_tensors: dict[str, _CachedTensors] = {}

    @property
    def root(self) -> ModuleInfo:
        return self.infos[0]

    def get_info(self, module: nn.Module) -> ModuleInfo | None:
        info = self._infos_by_id.get(id(module))
        if info is None and isinstance(module, OptimizedModule):
            return self._infos_by_id.get(id(_unwrap_module(module)[-1]))
        return info

    def get_names(self) -> list[str]:
        return [info.name for info in self.infos]

    def get_device(self) -> torch.device:
        """Return the device of the first parameter."""
        parameters = (p for info in self.infos for p in info.module._parameters.values())
        return next((p.device for p in parameters if p is not None), torch.device("cpu"))

    def get_parameters(self) -> dict[str, torch.Tensor]:
        return self._get_tensors("_parameters")

    def get_buffers(self) -> dict[str, torch.Tensor]:
        return self._get_tensors("_buffers")

    def _get_tensors(self, attribute: str) -> dict[str, torch.Tensor]:
        """Return the floating-point tensors by name. The result is shared while it is valid."""
        containers = map(attrgetter(attribute), self._own_modules)
        items = chain.from_iterable(map(methodcaller("items"), containers))
        current = list(chain.from_iterable(items))
        cached_tensors = self._cached_tensors.get(attribute)
        if cached_tensors and list(map(id, current)) == list(
            map(id, cached_tensors.names_and_tensors)
        ):
            return cached_tensors.tensors_by_name
        tensors = self._find_tensors(attribute)
        # A lazy tensor keeps its identity when it is materialized.
        if not any(map(nn.parameter.is_lazy, current[1::2])):
            self._cached_tensors[attribute] = _CachedTensors(current, tensors)
        return tensors

    def _find_tensors(self, attribute: str) -> dict[str, torch.Tensor]:
        """Return the floating-point tensors by name. A tied tensor has its first name."""
        tensors, seen_ids = {}, set()
        for info in self.infos:
            for name, tensor in vars(info.module)[attribute].items():
                if tensor is not None and id(tensor) not in seen_ids:
                    seen_ids.add(id(tensor))
                    is_inexact = tensor.is_floating_point() or tensor.is_complex()
                    if is_inexact and not nn.parameter.is_lazy(tensor):
                        tensors[info.parameter_prefix + name] = tensor
        return tensors

    def _add_module(self, outer_module: nn.Module, path: str) -> None:
        *wrappers, module = _unwrap_module(outer_module)
        if id(module) in self._infos_by_id:
            return
        class_names = {cls.__name__ for layer in (*wrappers, module) for cls in type(layer).__mro__}
        module_type = type(module).__name__
        if "FSDPModule" in class_names:
            module_type = module_type.removeprefix("FSDP")
        is_nested_ddp = bool(path) and "DistributedDataParallel" in class_names
        self.can_replay &= not (is_nested_ddp or class_names & _SHARDED_CLASS_NAMES)
        self.has_collectives |= (
            not self.can_replay
            or "SyncBatchNorm" in class_names
            or any(hasattr(tensor, "_local_tensor") for tensor in module._parameters.values())
        )
        is_builtin_leaf = not module._modules and type(module).__module__.startswith("torch.")
        prefix = f"{path}." if path else ""
        info = ModuleInfo(module, path or module_type, module_type, prefix, is_builtin_leaf)
        self.infos.append(info)
        # Inside these two wrappers, the call of the module itself is traced or is a replica's.
        opaque_types = OptimizedModule, nn.DataParallel
        for alias in module, *(layer for layer in wrappers if isinstance(layer, opaque_types)):
            self._modules.append(alias)
            self._infos_by_id[id(alias)] = info
        for name, child in module._modules.items():
            if child is not None:
                self._add_module(child, prefix + name)


def _unwrap_module(module: nn.Module) -> list[nn.Module]:
    """Return `module` and the modules that it wraps, outermost first."""
    for cls in type(module).__mro__:
        if (inner := module._modules.get(_WRAPPED_ATTRIBUTES.get(cls.__name__))) is not None:
            return [module, *_unwrap_module(inner)]
    return [module]
