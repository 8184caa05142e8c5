"""Reads one file or stream into a view, from the reader's result and any stored metadata."""

import os
from collections.abc import Iterator
from copy import replace
from itertools import accumulate, pairwise

import numpy as np

from ..core.advisors import infer_scoring
from ..core.catalog import Field
from ..core.index import LogFile
from ..core.metadata import Metadata, Module, Scoring
from ..core.view import View
from ..formats.metadata_validation import validate_stored_metadata
from ..formats.protocols import FileReader, ReadResult, make_log_file, read_verified
from ..formats.stored_metadata import MODIFIED_WARNING, StoredMetadata
from ..formats.trail.reader import read_embedded_trail
from ..storage.content import Content, FileContent
from .registry import detect_format
from .view_builder import ViewBuilder


def read_content(
    content: Content, name: str, reader: FileReader | None = None, *, in_corpus: bool = False
) -> View:
    """Index `content` as the file `name`. Without a `reader`, detect the format."""
    reader = reader or detect_format(content)
    result = read_verified(reader, content)
    return build_file_view(result, reader, content, name, in_corpus=in_corpus)


def build_file_view(
    result: ReadResult, reader: FileReader, content: Content, name: str, *, in_corpus: bool = False
) -> View:
    """Return the view of `result`, which `reader` produced from `content`."""
    if isinstance(content, FileContent):
        real_path = content.path
    else:
        # Standard input may be a redirected file, which must not be overwritten either.
        real_path = os.path.realpath("/dev/stdin" if content.name == "<stdin>" else content.name)
    result.files = [make_log_file(reader, content, name, real_path)]
    return build_view(result, in_corpus=in_corpus)


def build_view(result: ReadResult, *, in_corpus: bool = False) -> View:
    builder = ViewBuilder()
    builder.schemas, builder.blocks = result.schemas, result.blocks
    builder.problems, builder.skipped = list(result.problems), list(result.skipped)
    builder.trails, builder.warnings = [(0, result.lazy_trail)], dict(result.warnings)
    scored_schemas = (schema for schema in result.schemas if schema.score)
    scoring = next((result.scoring or infer_scoring(schema) for schema in scored_schemas), None)
    row_count = sum(map(len, result.blocks))
    if result.stored:
        _add_stored_logs(builder, result, row_count, scoring, in_corpus=in_corpus)
    else:
        modules = [Module(scoring=scoring)] * len(result.files)
        metadata = Metadata(modules, result.context_names, result.roles, features=result.features)
        builder.add_contexts(metadata, result.files, result.file_starts, result.context_starts)
    builder.row_count = row_count
    view = builder.build_view(spans=result.spans)
    if unfinished_contexts := [
        *_iter_stopped_contexts(view),
        *_iter_truncated_contexts(view, result),
    ]:
        results = {**view.metadata.results, **dict.fromkeys(unfinished_contexts)}
        return replace(view, metadata=replace(view.metadata, results=results))
    return view


def _add_stored_logs(
    builder: ViewBuilder,
    result: ReadResult,
    row_count: int,
    scoring: Scoring | None,
    *,
    in_corpus: bool,
) -> None:
    bounds = [*result.context_starts, row_count]
    for file, first, stop in _iter_saved_logs(result, bounds):
        lengths = [end - start for start, end in pairwise(bounds[first : stop + 1])]
        names = result.context_names[first:stop]
        # In a bundle, a file without contexts has the same `first` as the next file.
        document = result.stored.get(first) if names or len(result.files) == 1 else None
        stored_metadata, failure = validate_stored_metadata(document, names, lengths, scoring)
        builder.row_count = bounds[first]
        # If the file is truncated, the reader has already reported that.
        if failure and not (result.problems and stop == len(result.context_names)):
            file_size = (file if len(result.files) > 1 else result.files[0]).nbytes
            builder.problems.append(failure.to_problem(file.path, file_size, None, bounds[stop]))
        builder.problems += stored_metadata.problems
        builder.skipped += stored_metadata.skipped
        if stored_metadata.trail:
            trail = read_embedded_trail(stored_metadata.trail, file.path, sum(lengths))
            builder.trails.append((builder.row_count, trail))
        if document is not None and MODIFIED_WARNING not in stored_metadata.metadata.warnings:
            # A trace from `log.save` preserves the order of its contexts, so it is not a shard.
            file = file._replace(is_module=True)
        starts = [0, *accumulate(stored_metadata.lengths or ())]
        files = _split_file_by_module(file, stored_metadata, starts, in_corpus=in_corpus)
        order = np.array(stored_metadata.order) if stored_metadata.order else None
        builder.add_contexts(
            stored_metadata.metadata, files, stored_metadata.module_starts, starts[:-1], order
        )


def _iter_saved_logs(result: ReadResult, bounds: list[int]) -> Iterator[tuple[LogFile, int, int]]:
    """Yield each log with its context range. A file contains several if `cat` joined them."""
    context_count = len(result.context_names)
    later_starts = [first for first in result.stored if first > 0]
    if len(result.files) > 1 or not later_starts:
        stops = [*result.file_starts[1:], context_count]
        yield from zip(result.files, result.file_starts, stops, strict=True)
        return
    (file,) = result.files
    for number, (first, stop) in enumerate(pairwise([0, *later_starts, context_count]), 1):
        nbytes = file.nbytes * (bounds[stop] - bounds[first]) // max(bounds[-1], 1)
        yield file._replace(name=f"{file.name} ({number})", nbytes=nbytes), first, stop


def _split_file_by_module(
    file: LogFile, stored_metadata: StoredMetadata, context_bounds: list[int], *, in_corpus: bool
) -> list[LogFile]:
    """Return a `LogFile` for each module, so that a saved corpus keeps its original files."""
    modules = stored_metadata.metadata.modules
    is_part = bool(modules[0].details.part_link)
    if len(modules) == 1 and not is_part:
        return [file._replace(is_module=False) if stored_metadata.shards else file]
    prefix = f"{file.name}/" if in_corpus and not is_part else ""
    row_bounds = [context_bounds[first] for first in (*stored_metadata.module_starts, -1)]
    sizes = np.diff([file.nbytes * row // max(row_bounds[-1], 1) for row in row_bounds]).tolist()
    return [
        file._replace(
            name=prefix + module.name, nbytes=size, is_module=index not in stored_metadata.shards
        )
        for index, (module, size) in enumerate(zip(modules, sizes, strict=True))
    ]


def _iter_stopped_contexts(view: View) -> Iterator[int]:
    """Yield the last context of each interrupted run, whose summed score is incomplete."""
    ranges = pairwise([*view.log_index.file_starts, len(view.metadata.context_names)])
    for module, (first, stop) in zip(view.metadata.modules, ranges, strict=True):
        # A saved selection stores its results, and may end earlier than the run.
        is_stopped = module.whole is False and module.details.functions_digest is None
        if is_stopped and first < stop and module.scoring and not module.scoring.final:
            yield stop - 1


def _iter_truncated_contexts(view: View, result: ReadResult) -> Iterator[int]:
    """Yield the context in which the file is truncated, if its result is lost."""
    if not (result.problems and view.scoring):
        return
    if not view.scoring.final:
        # A trace can be truncated only between records, and each record is a complete context.
        if result.files[-1].is_module and view.metadata.context_names:
            yield len(view.metadata.context_names) - 1
    elif len(view):
        # A last score of 0 is only a placeholder for the final cost.
        last = view.select(range(len(view) - 1, len(view)))
        if Field.SCORE in last.specs and not np.ma.filled(last.get_column(Field.SCORE), 1).any():
            yield int(last.contexts.numbers[0])
