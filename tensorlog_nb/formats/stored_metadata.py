"""Conversion between a view's metadata and the document that every writable format stores."""

import json
import math
from copy import deepcopy, replace
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np

from ..arrays.spec import Array, Schema
from ..core.advisors import FEATURE_ROLES, get_roles
from ..core.catalog import Field
from ..core.index import is_ascending
from ..core.metadata import Metadata, Module
from ..core.skipped import SkippedData
from ..core.view import View
from ..errors import Problem
from ..redaction import redact_home
from .metadata_document import (
    METADATA_VERSION,
    MetadataDocument,
    ProblemRecord,
    SpecRecord,
    decode_document,
    encode_document,
)

# Saved files contain these warning titles, so they cannot change.
RING_BUFFER_WARNING = "The start may be missing"
NO_VALUES_WARNING = "No values were recorded"
MODIFIED_WARNING = "The file was changed after it was saved"


@dataclass(frozen=True)
class StoredMetadata:
    """Everything that a file stores about a log except its values.

    Context indices start at the first context that it covers, and rows are in file order.
    """

    metadata: Metadata
    lengths: list[int] | None = None
    """The observation count of each context, or None while the log is being written."""
    module_starts: tuple[int, ...] = (0,)
    shards: tuple[int, ...] = ()
    """The indices of the modules that are shards of a trace."""
    order: list[int] | None = None
    """The row at each position, if the view was not in file order."""
    problems: tuple[Problem, ...] = ()
    skipped: tuple[SkippedData, ...] = ()
    schema: Schema | None = None
    """Set by formats that cannot represent the complete schema themselves."""
    trail: str = ""
    """The text of a trail file, if there is no sidecar file."""
    ids_digest: int | None = None
    """Set by tables, which other programs may sort or filter without dropping the metadata."""

    @classmethod
    def from_view(cls, view: View, *, with_names: bool = True) -> StoredMetadata:
        """Return the metadata of `view`, without the contexts that it excludes."""
        contexts, log_index = view.contexts, view.log_index
        # An empty view keeps one module, which defines its scoring.
        file_indices = view.files.numbers.tolist() or [0]
        infos = view.metadata.features
        metadata = Metadata(
            modules=[_get_module(view, index) for index in file_indices],
            context_names=contexts.names if with_names else (),
            roles=_get_stored_roles(view),
            results=_get_stored_results(view),
            features={name: info for name, info in infos.items() if name in view.features},
            warnings=view.metadata.warnings,
            steps=_select_by_index(
                contexts.full_lengths, contexts.full_lengths != contexts.lengths
            ),
        )
        if not view.is_whole or view.metadata.repeats:
            counts = contexts.repeat_counts
            metadata = replace(metadata, repeats=_select_by_index(counts, counts > 0))
        if not view.is_whole or view.metadata.median_steps is not None:
            metadata = replace(metadata, median_steps=contexts.median_length)
        order = None
        if not is_ascending(view.rows):
            order = np.argsort(np.argsort(view.rows, kind="stable")).tolist()
        context_files = log_index.context_files[contexts.numbers]
        files = [log_index.files[index] for index in file_indices]
        return cls(
            metadata,
            lengths=contexts.lengths.tolist(),
            module_starts=tuple(context_files.searchsorted(file_indices).tolist()),
            shards=tuple(index for index, file in enumerate(files) if not file.is_module),
            order=order,
            problems=tuple(map(_remove_directories, view.problems)),
            skipped=tuple(log_index.skipped),
        )

    def with_schema(self, view: View) -> StoredMetadata:
        features = tuple(replace(spec, name=name) for name, spec in view.features.items())
        return replace(self, schema=Schema(features, view.specs.get(Field.SCORE)))

    def to_json(self) -> dict[str, Any]:
        metadata, schema = self.metadata, None
        if self.schema:
            score = SpecRecord.from_spec(self.schema.score) if self.schema.score else None
            schema = list(map(SpecRecord.from_spec, self.schema.features)), score
        document = MetadataDocument(
            METADATA_VERSION,
            modules=tuple(metadata.modules),
            module_starts=self.module_starts if len(metadata.modules) > 1 else (),
            shard_indices=self.shards,
            roles=dict(metadata.roles),
            features=dict(metadata.features),
            warnings=dict(metadata.warnings),
            problems=tuple(map(ProblemRecord.from_problem, self.problems)),
            skipped=self.skipped,
            context_names=list(metadata.context_names),
            results={
                index: result if result is None or math.isfinite(result) else str(result)
                for index, result in metadata.results.items()
            },
            full_lengths=dict(metadata.steps),
            repeat_counts=dict(metadata.repeats),
            median_length=metadata.median_steps or None,
            row_order=self.order,
            schema=schema,
            trail=self.trail,
            context_lengths=self.lengths,
            ids_digest=self.ids_digest,
        )
        return encode_document(document)

    def to_text(self) -> str:
        return json.dumps(self.to_json(), separators=(",", ":"))

    @classmethod
    def from_json(cls, source: Any) -> StoredMetadata:
        """Parse JSON text or the result of `json.loads`. Raise `MalformedDataError` if invalid."""
        document, schema = decode_document(source), None
        if document.schema:
            features, score = document.schema
            specs = tuple(feature.to_spec() for feature in features)
            schema = Schema(specs, score.to_spec() if score else None)
        metadata = Metadata(
            modules=document.modules,
            context_names=document.context_names,
            roles=document.roles,
            results={
                index: float(result) if isinstance(result, str) else result
                for index, result in document.results.items()
            },
            features=document.features,
            warnings=document.warnings,
            steps=document.full_lengths,
            repeats=document.repeat_counts,
            median_steps=document.median_length or None,
        )
        return cls(
            metadata,
            lengths=document.context_lengths,
            module_starts=document.module_starts or (0,),
            shards=document.shard_indices,
            order=document.row_order,
            problems=tuple(problem.to_problem() for problem in document.problems),
            skipped=document.skipped,
            schema=schema,
            trail=document.trail,
            ids_digest=document.ids_digest,
        )


def copy_view_metadata(view: View) -> Metadata:
    """Return a copy for `log.metadata`, restricted to `view`, with the roles in effect."""
    metadata, roles = StoredMetadata.from_view(view).metadata, get_roles(view)
    feature_roles = {role: name for role in FEATURE_ROLES if (name := getattr(roles, role))}
    stored_roles = {role: value for role, value in metadata.roles.items() if value}
    direction = {"better": stored_roles.pop("better")} if "better" in stored_roles else {}
    modules = tuple(
        replace(module, scoring=module.scoring and replace(module.scoring, **direction))
        for module in metadata.modules
    )
    return replace(
        metadata,
        modules=deepcopy(modules),
        context_names=tuple(metadata.context_names),
        roles=feature_roles | stored_roles,
        warnings=dict(metadata.warnings),
    )


def _get_module(view: View, file_index: int) -> Module:
    module, files = view.metadata.modules[file_index], view.log_index.files
    if len(files) > 1:
        module = replace(module, name=module.name or files[file_index].name)
    if view.is_whole:
        return module
    # With the digest of the complete module, a selection still aligns with other runs.
    digest = view.compute_functions_digest(file_index)
    return replace(module, details=replace(module.details, functions_digest=digest))


def _get_stored_roles(view: View) -> dict[str, Any]:
    """Return the user's roles, plus the advisor's if exactly one advisor wrote the log."""
    roles = get_roles(view)
    names = {role: getattr(roles, role) for role in FEATURE_ROLES if len(roles.advisors) == 1}
    return {role: name for role, name in names.items() if name} | dict(view.metadata.roles)


def _get_stored_results(view: View) -> dict[int, float | None]:
    """Return results by position in `view.contexts`; None if the context's end is excluded."""
    all_results, contexts = view.metadata.results, view.contexts
    context_indices = contexts.numbers.tolist() if all_results else []
    results = {
        position: all_results[index]
        for position, index in enumerate(context_indices)
        if index in all_results
    }
    if Field.SCORE in view.specs:
        results |= dict.fromkeys(np.flatnonzero(~contexts.reaches_end).tolist())
    return results


def _remove_directories(problem: Problem) -> Problem:
    """Return `problem` without the original file's directory, since a saved log may be shared."""
    name = PurePath(problem.path).name
    cause = redact_home(problem.cause.replace(problem.path, name))
    return replace(problem, path=name, cause=cause)


def _select_by_index(values: Array, mask: Array) -> dict[int, int]:
    indices = np.flatnonzero(mask)
    return dict(zip(indices.tolist(), values[indices].tolist(), strict=True))
