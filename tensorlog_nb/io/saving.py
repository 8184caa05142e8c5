"""Saves a view atomically, as one file of any format or as a directory of Parquet parts."""

import os
from contextlib import ExitStack
from copy import replace
from functools import partial
from itertools import islice, pairwise
from os import PathLike
from pathlib import Path
from urllib.parse import quote

import numpy as np

from ..core.metadata import Module, PartLink
from ..core.view import View
from ..errors import UnknownNameError, UsageError, WriteError
from ..formats.bridge import BridgeFormat
from ..formats.llvm import LLVM
from ..formats.llvm.writer import encode_log
from ..formats.protocols import FileWriter
from ..formats.tables.conversion import TableColumns, escape_surrogates
from ..formats.tables.parquet import write_parquet
from ..formats.trail import check_replaceable, get_trail_path, remove_trail
from ..formats.trail.writer import encode_trail
from ..redaction import redact_diagnostic, redact_macro_values
from ..storage.atomic_output import (
    is_file_or_absent,
    open_atomic_output,
    open_compressed_output,
    reserve_temporary_path,
    translate_write_errors,
)
from ..storage.content import Content
from ..storage.overwrite import check_overwrite
from ..storage.streams import expand_user_path
from .registry import FILE_WRITERS, detect_format, get_format_by_suffix

PART_BYTES = 256 << 20
PARTITION_MODES = ["size", "file"]


def save_view(view: View, path: str | PathLike[str], *, include_defines: bool = False) -> None:
    """Write `view` in the format that the suffix of `path` selects.

    Only LLVM's format stores the values of `-D` options, unless `include_defines` is set.
    """
    writer, path = get_format_by_suffix(os.fspath(path)), expand_user_path(path)
    check_log_overwrite(path, writer)
    if writer is not LLVM and not include_defines:
        view = _redact_defines(view)
    has_sidecar_trail = writer is LLVM and view.recorders and is_file_or_absent(path)
    with ExitStack() as outputs:
        if has_sidecar_trail:
            check_replaceable(trail_path := get_trail_path(path))
            trail_file = outputs.enter_context(open_atomic_output(trail_path))
        log_file = outputs.enter_context(open_compressed_output(path, view.origin.real_paths))
        if has_sidecar_trail:
            chunks = encode_log(view, embeds_trail=False)
            log_file.writelines(islice(chunks, 1))
            # The trail's checksum covers the chunks after the header, as they are written.
            trail_file.write(encode_trail(view, filter(log_file.write, chunks)))
        else:
            writer.write(view, log_file)
    if not has_sidecar_trail:
        remove_trail(path)


def check_log_overwrite(path: Path, writer: FileWriter = LLVM) -> None:
    """Raise `WriteError` unless `path` is absent, empty, or a log in the format of `writer`."""

    def can_replace(content: Content) -> bool:
        # A capture through ML-Compiler-Bridge has a path like any other capture.
        if writer is LLVM and isinstance(detect_format(content), BridgeFormat):
            return True
        return writer.can_replace(content)

    description = "a tensor log" if writer is LLVM else f"a log that was saved as {writer.name}"
    check_overwrite(path, description, can_replace)


def save_partitioned(
    view: View, destination: str | PathLike[str], mode: str, *, include_defines: bool = False
) -> None:
    """Write `view` as a directory of Parquet parts, in parallel on the view's executor."""
    if (mode := str(mode).lower()) not in PARTITION_MODES:
        raise UnknownNameError.from_known_names("partition", mode, PARTITION_MODES)
    suffix = expand_user_path(destination).suffix.lower()
    known_suffixes = {".html", ".htm"}.union(*(writer.suffixes for writer in FILE_WRITERS))
    if suffix in known_suffixes - {".parquet", ".log"}:
        raise UsageError(f"Only Parquet can be partitioned, not {suffix}.")
    view = (view if include_defines else _redact_defines(view)).sort_by_row()
    boundaries = {0, len(view), *(start for start, _ in view.compute_chunk_bounds(PART_BYTES))}
    if mode == "file":
        boundaries |= set(np.cumsum(view.files.lengths).tolist())
    parts = list(enumerate(pairwise(sorted(boundaries)))) or [(0, (0, 0))]
    with translate_write_errors(destination):
        directory = expand_user_path(destination).resolve()
        if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
            raise WriteError(
                f"Cannot write {destination}: it exists and is not an empty directory.",
                "Choose another path.",
            )
        with reserve_temporary_path(directory) as temporary_directory:
            temporary_directory.mkdir()
            write_part = partial(_write_part, view, temporary_directory, mode == "file")
            for _ in view.access.executor.map("Exporting", write_part, parts):
                pass
            # A worker that died leaves its temporary file behind.
            for orphaned_path in temporary_directory.rglob(".*.part"):
                orphaned_path.unlink()
            temporary_directory.replace(directory)


def _redact_defines(view: View) -> View:
    """Return `view` without the values of the `-D` options in its commands."""
    modules = view.metadata.modules
    redacted_modules = list(map(_redact_module, modules))
    if redacted_modules == list(modules):
        return view
    argv = [argument for module in modules for argument in module.command]
    # The failure of a module that was not captured quotes the compiler's diagnostics.
    problems = [
        problem
        if problem.byte_offset
        else replace(problem, cause=redact_diagnostic(problem.cause, argv))
        for problem in view.problems
    ]
    return view.with_metadata(modules=redacted_modules).with_log_index(problems=problems)


def _redact_module(module: Module) -> Module:
    details = module.details
    if details.link:
        link = replace(details.link, command=tuple(redact_macro_values(details.link.command)))
        details = replace(details, link=link)
    return replace(module, command=tuple(redact_macro_values(module.command)), details=details)


def _write_part(
    view: View, directory: Path, is_per_file: bool, indexed_bounds: tuple[int, tuple[int, int]]
) -> None:
    part_index, (start, stop) = indexed_bounds
    part = _select_part(view, start, stop)
    if has_file_directory := is_per_file and len(part) > 0:
        # Hive partitioning: the directory name replaces the column.
        file_name = escape_surrogates(view.log_index.get_file(part.rows[0]).name)
        directory /= f"{TableColumns(view).make_column_name('file')}={quote(file_name, safe='')}"
        directory.mkdir(exist_ok=True)
    with open_atomic_output(directory / f"part-{part_index:06}.parquet") as file:
        write_parquet(part, file, with_file=not has_file_directory)


def _select_part(view: View, start: int, stop: int) -> View:
    """Return positions `start:stop`, with the links that let loading join the parts."""
    contexts, log_index = view.contexts, view.log_index
    ends = contexts.starts + contexts.lengths
    # An empty context belongs to the part that contains the preceding observations.
    first = int(ends.searchsorted(start, "right")) if start else 0
    last = max(ends.searchsorted(stop, "right"), contexts.starts.searchsorted(stop))
    context_indices = contexts.numbers[first:last]
    part = view.select(
        view.rows[start:stop], context_numbers=context_indices, chunk_specs=view.specs
    )
    link: PartLink = "start"
    file_indices = log_index.context_files[contexts.numbers[max(first - 1, 0) : first + 1]]
    if start and contexts.starts[first] < start:
        link = "context"
    elif first and file_indices[0] == file_indices[1]:
        link = "module"
    modules = list(view.metadata.modules)
    for index in part.files.numbers.tolist():
        module = modules[index]
        details = replace(module.details, part_link=link, table_row_count=len(view))
        name = module.name or log_index.files[index].name
        modules[index], link = replace(module, name=name, details=details), "start"
    return part.with_metadata(modules=modules)
