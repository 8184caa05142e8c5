"""The JSON schema of stored metadata. docs/formats.md specifies the keys."""

import json
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct, field

from ..arrays.spec import FeatureInfo, TensorSpec
from ..core.metadata import Module, RoleValue, StoredRecord
from ..core.skipped import SkippedData
from ..errors import NotALogError, Problem
from ..storage.failures import MalformedDataError

METADATA_KEY = "tensorlog_nb"
METADATA_VERSION = 1

type _Count = Annotated[int, Meta(ge=0, lt=2**62)]
type _Shape = Annotated[tuple[Annotated[int, Meta(ge=-1, lt=2**31)], ...], Meta(max_length=31)]


class SpecRecord(Struct, array_like=True):
    """A `TensorSpec`, stored as an array in field order."""

    name: str
    port: int
    shape: _Shape
    dtype_name: str
    is_text: bool

    def __post_init__(self) -> None:
        dtype = np.dtype(self.dtype_name)
        if dtype.kind not in "iuf" or dtype.itemsize > 8:
            raise ValueError(f"unsupported dtype {dtype}")

    @classmethod
    def from_spec(cls, spec: TensorSpec) -> SpecRecord:
        return cls(spec.name, spec.port, spec.shape, spec.dtype.name, spec.is_text)

    def to_spec(self) -> TensorSpec:
        return TensorSpec(self.name, self.port, self.shape, np.dtype(self.dtype_name), self.is_text)


class ProblemRecord(Struct, array_like=True):
    """A `Problem`, stored as an array in field order."""

    path: str
    byte_offset: int
    context: str | None
    cause: str
    intact_count: int
    is_truncated: bool

    @classmethod
    def from_problem(cls, problem: Problem) -> ProblemRecord:
        location = problem.path, problem.byte_offset, problem.context
        return cls(*location, problem.cause, problem.observations_before, problem.truncated)

    def to_problem(self) -> Problem:
        return Problem(*msgspec.structs.astuple(self))


class _VersionRecord(Struct):
    version: int = field(name="version")


class MetadataDocument(StoredRecord, frozen=True):
    version: int = field(name="version")
    modules: tuple[Module, ...] = field(name="modules", default=(Module(),))
    module_starts: tuple[_Count, ...] = field(name="module_starts", default=())
    shard_indices: tuple[_Count, ...] = field(name="shards", default=())
    roles: dict[str, RoleValue] = field(name="roles", default={})
    features: dict[str, FeatureInfo] = field(name="features", default={})
    warnings: dict[str, str] = field(name="warnings", default={})
    problems: tuple[ProblemRecord, ...] = field(name="problems", default=())
    skipped: tuple[SkippedData, ...] = field(name="skipped", default=())
    context_names: list[str] = field(name="context_names", default=[])
    results: dict[_Count, int | float | str | None] = field(name="results", default={})
    """NaN and the infinities are strings, because JSON has no literals for them."""
    full_lengths: dict[_Count, _Count] = field(name="steps", default={})
    repeat_counts: dict[_Count, _Count] = field(name="repeats", default={})
    median_length: _Count | None = field(name="median_steps", default=None)
    row_order: list[_Count] | None = field(name="order", default=None)
    schema: tuple[list[SpecRecord], SpecRecord | None] | None = field(name="schema", default=None)
    trail: str = field(name="trail", default="")
    context_lengths: list[_Count] | None = field(name="lengths", default=None)
    ids_digest: int | None = field(name="ids_digest", default=None)

    def __post_init__(self) -> None:
        lengths, starts = self.context_lengths or [], list(self.module_starts or [0])
        if len(starts) != len(self.modules) or starts != sorted(starts) or starts[0]:
            raise ValueError("module_starts does not match modules")
        if starts[-1] > len(lengths):
            raise ValueError("module_starts does not match lengths")
        if (self.context_names or self.schema) and len(self.context_names) != len(lengths):
            raise ValueError("context_names does not match lengths")
        if self.schema and self.context_lengths is None:
            raise ValueError("schema requires lengths")
        if (order := self.row_order) is not None and (
            len(order) != sum(lengths) or sorted(order) != list(range(len(order)))
        ):
            raise ValueError("order is not a permutation of the rows")
        for roles in self.roles, *(module.roles for module in self.modules):
            _check_roles(roles)
        for result in self.results.values():
            float(0 if result is None else result)


def _check_roles(roles: dict[str, Any]) -> None:
    """Raise ValueError if a role has a value of the wrong type."""
    if roles.get("better") not in (None, "lower", "higher") or any(
        isinstance(value, tuple) != (role == "infinite") for role, value in roles.items()
    ):
        raise ValueError("roles has an invalid value")


def encode_document(document: MetadataDocument) -> dict[str, Any]:
    """Return `document` as objects that `json.dumps` accepts."""
    encoded: dict[str, Any] = msgspec.to_builtins(document, enc_hook=np.generic.item)
    return encoded


def decode_document(source: Any) -> MetadataDocument:
    """Validate `source`, which is JSON text or the result of `json.loads`."""
    try:
        # msgspec's own JSON decoder rejects lone surrogates, which names may contain.
        fields = json.loads(source) if isinstance(source, str | bytes) else source
        if (version := msgspec.convert(fields, _VersionRecord).version) <= METADATA_VERSION:
            return msgspec.convert(fields, MetadataDocument, str_keys=True)
    except (msgspec.ValidationError, ValueError, OverflowError, RecursionError) as error:
        raise MalformedDataError(f"the stored metadata is corrupt ({error})") from None
    raise NotALogError(
        f"A later release of tensorlog_nb wrote this file (metadata version {version}).",
        "Upgrade to read it.",
    )
