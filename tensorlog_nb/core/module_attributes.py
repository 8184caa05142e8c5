"""Roles and feature attributes, which belong to a file and may differ within a corpus.

`Metadata.roles` and `Metadata.features` contain what all files of a view agree on. Where the files
of a log disagree, each `Module` keeps its own values, and a selection derives them again.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import replace
from typing import Any, NamedTuple

from ..arrays.spec import FeatureInfo
from ..text_formatting import format_list
from .catalog import Key
from .metadata import Metadata, Module

_ABSENT = object()


class ModuleAttributes(NamedTuple):
    roles: Mapping[str, Any]
    features: Mapping[str, FeatureInfo]


def get_module_attributes(metadata: Metadata, module: Module) -> ModuleAttributes:
    """Return the roles and feature attributes that apply to `module`."""
    if not (module.roles or module.features):
        return ModuleAttributes(metadata.roles, metadata.features)
    return ModuleAttributes(
        {**module.roles, **metadata.roles}, {**metadata.features, **module.features}
    )


def merge_attributes(
    metadata: Metadata,
    attributes: Sequence[ModuleAttributes],
    feature_keys: Sequence[Collection[Key]],
) -> Metadata:
    """Return `metadata` with the given attributes of each module.

    `feature_keys` lists each module's columns. It is empty for a module without observations.
    """
    nonempty_attributes = [
        entry for entry, keys in zip(attributes, feature_keys, strict=True) if keys
    ]
    role_maps = [entry.roles for entry in nonempty_attributes or attributes]
    roles = _get_common_roles(role_maps)
    divergent_roles = {role for role_map in role_maps for role in role_map} - roles.keys()
    declared_names = {name for entry in attributes for name in entry.features}
    infos_by_module = [
        {
            key: entry.features.get(key) or FeatureInfo()
            for key in keys
            if isinstance(key, str) and key in declared_names
        }
        for entry, keys in zip(attributes, feature_keys, strict=True)
    ]
    infos_by_name = _group_by_name(infos_by_module)
    divergent_features = {name for name, infos in infos_by_name.items() if len(infos) > 1}
    modules = []
    for module, entry, infos in zip(metadata.modules, attributes, infos_by_module, strict=True):
        own_roles = {role: value for role, value in entry.roles.items() if role in divergent_roles}
        scoring = module.scoring
        if (direction := own_roles.pop("better", _ABSENT)) is not _ABSENT and scoring:
            scoring = replace(scoring, better=direction)
        own_infos = {name: info for name, info in infos.items() if name in divergent_features}
        modules.append(replace(module, scoring=scoring, roles=own_roles, features=own_infos))
    return replace(
        metadata,
        modules=modules,
        roles=roles,
        features={name: _merge_infos(infos) for name, infos in infos_by_name.items()},
        warnings={**metadata.warnings, **_make_scale_warning(infos_by_name)},
        divergent_roles=frozenset(divergent_roles - {"better"}),
        divergent_features=frozenset(divergent_features),
    )


def narrow_attributes(metadata: Metadata, modules: Sequence[Module]) -> Metadata:
    """Return `metadata` with the roles and feature attributes that `modules` agree on."""
    divergent_roles = metadata.divergent_roles
    roles = {role: value for role, value in metadata.roles.items() if role not in divergent_roles}
    common_roles = _get_common_roles([module.roles for module in modules])
    infos_by_name = _group_by_name(module.features for module in modules)
    infos = {name: _merge_infos(infos) for name, infos in infos_by_name.items()}
    return replace(metadata, roles=common_roles | roles, features={**metadata.features, **infos})


def _get_common_roles(role_maps: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {
        role: value
        for role, value in (role_maps[0].items() if role_maps else ())
        if all(role_map.get(role, _ABSENT) == value for role_map in role_maps)
    }


def _group_by_name(info_maps: Iterable[Mapping[str, FeatureInfo]]) -> dict[str, set[FeatureInfo]]:
    infos_by_name = defaultdict(set)
    for info_map in info_maps:
        for name, info in info_map.items():
            infos_by_name[name].add(info)
    return infos_by_name


def _merge_infos(infos: set[FeatureInfo]) -> FeatureInfo:
    """Return the attributes that all of `infos` have in common."""
    if len(infos) == 1:
        return next(iter(infos))

    def get_common[Value](values: set[Value], default: Value) -> Value:
        return values.pop() if len(values) == 1 else default

    return FeatureInfo(
        get_common({info.original_type for info in infos}, ""),
        get_common({info.axes for info in infos}, ()),
        *get_common({(info.scale, info.offset) for info in infos}, (None, 0)),
    )


def _make_scale_warning(infos_by_name: Mapping[str, set[FeatureInfo]]) -> dict[str, str]:
    names = [
        name
        for name, infos in infos_by_name.items()
        if len({(info.scale, info.offset) for info in infos}) > 1
    ]
    text = (
        f"{format_list(names)}: each observation has the scale of its own file, but a column or "
        "a statistic over several files contains the stored integers."
    )
    return {"The files were saved with different scales": text} if names else {}
