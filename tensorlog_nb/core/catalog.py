"""Assigns one key to each column of a log, across schemas and repeated names."""

from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import lru_cache

import numpy as np

from ..arrays.result import Displayable
from ..arrays.spec import VARIABLE_LENGTH, FeatureInfo, Schema, TensorSpec, promote_specs
from ..errors import UnknownNameError
from ..text_formatting import make_numbered_name


class Field(IntEnum):
    """Columns that are not features. Features have the slots 0, 1, 2… of their schema."""

    SCORE = -1
    ID = -2


type Key = str | Field

MAX_GAP_BYTES = 16 << 10

ID_SPEC = TensorSpec("id", 0, (), np.dtype(np.int64))


class Catalog:
    """Maps the slots of each schema to column keys. Tensors of one name share a column.

    A key in `split_keys` gets a column for each dtype kind. A score that cannot share the first
    score's column becomes a feature.
    """

    def __init__(self, schemas: Sequence[Schema], split_keys: Container[Key]) -> None:
        self._split_keys = split_keys
        self._names = {spec.name for schema in schemas for spec in schema.features}
        self._keys: dict[Hashable, Key] = {}
        self._uses: Counter[str] = Counter()
        self._has_score = False
        self._specs: dict[tuple[Schema, ...], dict[Key, TensorSpec]] = {}
        self.slots = {schema: self._assign_slots(schema) for schema in schemas}

    def get_specs(self, schemas: tuple[Schema, ...]) -> dict[Key, TensorSpec]:
        """Return the specs of the columns of `schemas`, in file order."""
        if schemas not in self._specs:
            specs_by_key: defaultdict[Key, list[TensorSpec]] = defaultdict(list)
            for schema in schemas:
                specs = _get_specs_by_slot(schema)
                for key, slot in self.slots[schema].items():
                    specs_by_key[key].append(specs[slot])
            self._specs[schemas] = {Field.ID: ID_SPEC} | {
                key: _merge_column_specs(specs_by_key[key], len(schemas), key)
                for key in _merge_key_orders(self.slots[schema] for schema in schemas)
            }
        return self._specs[schemas]

    def _assign_slots(self, schema: Schema) -> dict[Key, int]:
        slots: dict[Key, int] = {Field.ID: Field.ID}
        occurrence_counts: Counter[Hashable] = Counter()
        for slot, spec in enumerate(schema.features):
            kind = spec.name, spec.name in self._split_keys and spec.dtype.kind
            occurrence_counts[kind] += 1
            slots[self._assign_key((kind, occurrence_counts[kind]), spec.name)] = slot
        if score := schema.score:
            identity = (
                Field.SCORE,
                Field.SCORE in self._split_keys and score.dtype.kind,
                score.shape,
            )
            if not self._has_score:
                self._keys[identity], self._has_score = Field.SCORE, True
            slots[self._assign_key(identity, score.name)] = Field.SCORE
        return slots

    def _assign_key(self, identity: Hashable, name: str) -> Key:
        if identity not in self._keys:
            self._keys[identity] = make_numbered_name(name, self._uses, self._names)
        return self._keys[identity]


def _merge_column_specs(specs: Sequence[TensorSpec], schema_count: int, key: Key) -> TensorSpec:
    """Merge `specs`. A large, partly absent tensor is ragged, so gaps use no memory."""
    spec = specs[0] if len(specs) == 1 else promote_specs(specs)
    has_gaps = len(specs) < schema_count and key is not Field.SCORE
    if has_gaps and spec.nbytes > MAX_GAP_BYTES and not spec.ragged:
        return replace(spec, shape=(VARIABLE_LENGTH, *spec.shape[1:]))
    return spec


def _merge_key_orders(orders: Iterable[Iterable[Key]]) -> list[Key]:
    """Merge key orders, inserting a new key before the key that follows it in its own."""
    merged_keys: list[Key] = []
    seen_keys: set[Key] = set()
    for order in orders:
        new_keys: list[Key] = []
        for key in order:
            if key not in seen_keys:
                new_keys.append(key)
                seen_keys.add(key)
            elif new_keys:
                index = merged_keys.index(key)
                merged_keys[index:index], new_keys = new_keys, []
        merged_keys += new_keys
    return merged_keys


# The files of a corpus usually have the same schemas.
@lru_cache(maxsize=4)
def find_mixed_kinds(
    schemas: tuple[Schema, ...],
) -> Mapping[Key, list[tuple[Schema, int, TensorSpec]]]:
    """Return the slots of each name that has more than one dtype kind."""
    uses_by_key: defaultdict[Key, list[tuple[Schema, int, TensorSpec]]] = defaultdict(list)
    for schema in schemas:
        for slot, spec in _get_specs_by_slot(schema).items():
            uses_by_key[spec.name if slot >= 0 else Field(slot)].append((schema, slot, spec))
    return {
        key: uses
        for key, uses in uses_by_key.items()
        if len({use[2].dtype.kind for use in uses}) > 1
    }


def _get_specs_by_slot(schema: Schema) -> dict[int, TensorSpec]:
    specs = {Field.ID: ID_SPEC, **dict(enumerate(schema.features))}
    return specs | {Field.SCORE: schema.score} if schema.score else specs


class FeatureMapping[Entry](Mapping[str, Entry]):
    """A mapping by feature name whose `KeyError` suggests close matches."""

    entries: dict[str, Entry]

    def __getitem__(self, name: str) -> Entry:
        if name not in self.entries:
            raise UnknownNameError.from_known_names("feature", str(name), self.entries)
        return self.entries[name]

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self.entries)


class Features(Displayable, FeatureMapping[TensorSpec]):
    """The `TensorSpec` of each feature by name, in file order, as in `log.features`.

    A repeated name gets `_2`, `_3` and so on, while `spec.name` stays the file's own.

    >>> tl.load(tl.sample()).features["mask"].shape
    (1, 33)
    """

    def __init__(
        self, specs: Mapping[Key, TensorSpec], info: Mapping[str, FeatureInfo] | None = None
    ) -> None:
        self.info = info or {}
        """The original dtype, axis names and quantization of the features that have any."""
        self.entries = {key: spec for key, spec in specs.items() if isinstance(key, str)}
