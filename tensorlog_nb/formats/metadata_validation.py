"""Validates stored metadata against the observations that the file contains.

The file may have been truncated or edited since it was saved. Metadata that no longer applies is
dropped, and the results that depend on it become unknown.
"""

from copy import replace
from typing import Any

from ..core.metadata import Metadata, Module, Scoring
from ..storage.failures import MalformedDataError, TruncatedDataError
from .stored_metadata import MODIFIED_WARNING, StoredMetadata


def validate_stored_metadata(
    document: Any, names: list[str], lengths: list[int], scoring: Scoring | None
) -> tuple[StoredMetadata, MalformedDataError | None]:
    """Return the metadata for contexts with `names` and `lengths`, and any error.

    `scoring` is the default if `document` does not define one.
    """
    default_metadata = Metadata([Module(scoring=scoring)], names)
    if document is None:
        return StoredMetadata(default_metadata, lengths), None
    try:
        stored_metadata = (
            document if isinstance(document, StoredMetadata) else StoredMetadata.from_json(document)
        )
    except MalformedDataError as failure:
        return StoredMetadata(
            replace(default_metadata, results=dict.fromkeys(range(len(names)))), lengths
        ), failure
    stored_metadata = _fill_implicit_fields(stored_metadata, names, lengths, scoring)
    saved_lengths, actual_lengths = stored_metadata.lengths or [], lengths
    if not _has_every_context(stored_metadata):
        saved_lengths = list(filter(None, saved_lengths))
        actual_lengths = list(filter(None, actual_lengths))
    if actual_lengths == saved_lengths:
        return stored_metadata, None
    if _is_truncation(actual_lengths, saved_lengths):
        actual_count, saved_count = sum(actual_lengths), sum(saved_lengths)
        cause = (
            f"it ends after {actual_count:,} of the {saved_count:,} observations that were saved"
        )
        return _truncate_metadata(stored_metadata, actual_count), TruncatedDataError(cause)
    return StoredMetadata(_drop_stale_metadata(stored_metadata.metadata, names), lengths), None


def _has_every_context(stored_metadata: StoredMetadata) -> bool:
    """Return whether the format records empty contexts, which only LLVM's does.

    Tables and traces are recognized by their stored schema.
    """
    return stored_metadata.schema is None


def _fill_implicit_fields(
    stored_metadata: StoredMetadata, names: list[str], lengths: list[int], scoring: Scoring | None
) -> StoredMetadata:
    """Fill in the fields that the writer omitted because the file implies them."""
    metadata = stored_metadata.metadata
    if metadata.scoring is None:
        modules = [replace(module, scoring=scoring) for module in metadata.modules]
        metadata = replace(metadata, modules=modules)
    if _has_every_context(stored_metadata):
        metadata = replace(metadata, context_names=names)
    if stored_metadata.lengths is not None:
        lengths = stored_metadata.lengths
    return replace(stored_metadata, metadata=metadata, lengths=lengths)


def _is_truncation(actual_lengths: list[int], saved_lengths: list[int]) -> bool:
    """Return whether `actual_lengths` is a prefix of `saved_lengths`, up to its last item."""
    last_index = max(len(actual_lengths) - 1, 0)
    return (
        actual_lengths[:last_index] == saved_lengths[:last_index]
        and actual_lengths <= saved_lengths
    )


def _truncate_metadata(stored_metadata: StoredMetadata, row_count: int) -> StoredMetadata:
    """Return the metadata of the first `row_count` observations."""
    metadata, results, lengths = (
        stored_metadata.metadata,
        dict(stored_metadata.metadata.results),
        list[int](),
    )
    for context_index, saved_length in enumerate(
        (stored_metadata.lengths or [])[: len(metadata.context_names)]
    ):
        if not row_count and not _has_every_context(stored_metadata):
            break
        lengths.append(min(saved_length, row_count))
        row_count -= lengths[-1]
        if lengths[-1] < saved_length:
            results[context_index] = None
    starts = tuple(start for start in stored_metadata.module_starts if start < len(lengths)) or (0,)
    metadata = replace(
        metadata,
        modules=metadata.modules[: len(starts)],
        context_names=metadata.context_names[: len(lengths)],
        results=results,
    )
    return StoredMetadata(
        metadata,
        lengths,
        starts,
        stored_metadata.shards,
        problems=stored_metadata.problems,
        skipped=stored_metadata.skipped,
    )


def _drop_stale_metadata(metadata: Metadata, names: list[str]) -> Metadata:
    """Return the metadata that remains valid when the contexts have changed."""
    return Metadata(
        [Module(scoring=metadata.scoring)],
        names,
        metadata.roles,
        results=dict.fromkeys(range(len(names))),
        features=metadata.features,
        warnings={
            MODIFIED_WARNING: (
                "Its observations differ from those saved, so no final cost is known."
            )
        },
    )
