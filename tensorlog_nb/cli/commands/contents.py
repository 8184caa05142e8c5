"""Commands that show a log's contents: `info`, `metadata`, `list` and `dump`."""

import shlex
import sys
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np
from msgspec import structs, to_builtins

from ...arrays.spec import TensorSpec
from ...core.catalog import Field, Key
from ...core.metadata import Module
from ...core.view import View
from ...errors import TensorLogError, UnknownNameError
from ...formats.llvm.dump import (
    BATCH_BYTES,
    DumpBatch,
    format_batches,
    iter_step_batches,
    iter_view_batches,
)
from ...formats.llvm.syntax import has_header_prefix
from ...formats.protocols import HEAD_BYTES
from ...query.filters import SORT_KEYS
from ...redaction import redact_command, redact_home
from ...render.components import render_problems
from ...render.display import RenderedOutput
from ...render.elements import Hints
from ...render.results.collections import render_features
from ...render.results.overview import render_overview, select_example_feature
from ...stats.sketches import compute_sketches
from ...storage.streams import STREAM_ERRORS, expand_user_path, open_binary_input, open_decompressed
from ...text_formatting import find_close_matches
from ..command import Command, CommandRequest, CommandResult, format_json, resolve_input_file


def _run_info(request: CommandRequest) -> CommandResult:
    view = request.view
    if request.session:
        return CommandResult(request.log, lambda: _build_info_record(view))
    quoted_path = shlex.quote(request.arguments.log)
    commands = [f"tensorlog {'check' if len(view) else 'contexts'} {quoted_path}"]
    if name := select_example_feature(view):
        commands.append(f"tensorlog print {quoted_path} {shlex.quote(name)} -s")
    report = RenderedOutput(
        render_overview(view, Hints("Next:", commands) if view.contexts else None)
    )
    return CommandResult(report, lambda: _build_info_record(view), report_source=view)


def _build_info_record(view: View) -> dict[str, Any]:
    def build_column_record(key: Key) -> dict[str, Any]:
        return _build_spec_record(key, view.specs[key]) | asdict(compute_sketches(view)[key].extent)

    return {
        "files": [
            {"path": file.path, "format": file.format, "bytes": file.nbytes}
            for file in view.all_files
        ],
        "observations": len(view),
        "contexts": len(view.contexts),
        "empty_contexts": np.count_nonzero(view.contexts.lengths == 0),
        "features": list(map(build_column_record, view.features)),
        "score": build_column_record(Field.SCORE) if Field.SCORE in view.specs else None,
        "problems": list(map(asdict, view.problems)),
    }


def _build_spec_record(key: Key, spec: TensorSpec) -> dict[str, Any]:
    name, size = key if isinstance(key, str) else spec.name, None if spec.ragged else spec.nbytes
    return {"name": name, "dtype": spec.dtype.name, "shape": spec.shape, "bytes": size}


def _build_module_record(module: Module) -> dict[str, Any]:
    """Return every field under its serialized name, including those with default values."""
    record = {field.encode_name: getattr(module, field.name) for field in structs.fields(module)}
    return dict(to_builtins(record)) | {
        "scoring": module.scoring and structs.asdict(module.scoring),
        "command": redact_command(module.command),
        "folder": redact_home(module.working_directory),
    }


def _run_metadata(request: CommandRequest) -> CommandResult:
    metadata = request.log.metadata
    modules = list(map(_build_module_record, metadata.modules))
    return CommandResult(metadata, lambda: {"roles": metadata.roles, "modules": modules})


def _add_list_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("pattern", nargs="?", default="", metavar="PATTERN", help="a substring, glob or regex")
    add("-n", "--name", default="", metavar="PATTERN", help="same as the positional PATTERN")
    add("-t", "--type", "--dtype", default="", help="such as float, int or uint8")
    add("--size", default="", metavar="INTERVAL", help='bytes per observation: ">1k", "[1k, 4M)"')
    add("--time", default="", metavar="INTERVAL", help='filter by timestamp: "[5ms, 2s)"')
    add("-s", "--sort", default="file", choices=list(SORT_KEYS), type=str.lower, help="sort key")
    add("-r", "--reverse", action="store_true", help="reverse the order")


def _run_list(request: CommandRequest) -> CommandResult:
    arguments, log = request.arguments, request.log
    if (pattern := arguments.pattern or arguments.name) and not log.list_features(pattern):
        log_names = request.session.list_log_variables() if request.session else []
        matches = find_close_matches(pattern, [*log.features, *log_names])
        suggestion = f"Did you mean {matches[0]!r}?" if matches else "Omit it to list all features."
        raise UnknownNameError(f"No feature matches the pattern {pattern!r}.", suggestion)
    features = log.list_features(
        pattern,
        dtype=arguments.type,
        size=arguments.size,
        time=arguments.time,
        sort=arguments.sort,
        reverse=arguments.reverse,
    )
    report = RenderedOutput(
        [*render_problems(log.problems), *render_features(features, limit=None)]
    )
    return CommandResult(
        report, lambda: [_build_spec_record(name, spec) for name, spec in features.items()]
    )


def _run_dump(request: CommandRequest) -> CommandResult:
    batches = _stream_batches(request) or iter_view_batches(request.view)
    return CommandResult(
        _iter_json_lines(batches) if request.arguments.json else format_batches(batches)
    )


def _stream_batches(request: CommandRequest) -> Iterator[DumpBatch] | None:
    """Return batches without indexing the file, or None if the options require an index."""
    from ...log_reader import iter_file_steps

    arguments = request.arguments
    view_options = arguments.context, arguments.where, arguments.keys, arguments.with_policy
    if request.session or any(option is not None for option in view_options):
        return None
    is_pipe = arguments.log == "-" or expand_user_path(arguments.log).is_fifo()
    if not (is_pipe or _is_llvm_log(arguments.log)):
        return None
    # Print each observation of a running job to the terminal as it arrives.
    is_interactive = is_pipe and sys.stdout.isatty()
    return iter_step_batches(
        iter_file_steps(resolve_input_file(arguments.log)), 0 if is_interactive else BATCH_BYTES
    )


def _is_llvm_log(path: str) -> bool:
    with (
        suppress(TensorLogError, *STREAM_ERRORS),
        open_binary_input(path) as file,
        open_decompressed(file) as stream_and_codec,
    ):
        return has_header_prefix(stream_and_codec[0].read(HEAD_BYTES))
    return False


def _iter_json_lines(batches: Iterator[DumpBatch]) -> Iterator[str]:
    for contexts, ids, tensors in batches:
        for row, (context, observation_id) in enumerate(zip(contexts, ids, strict=True)):
            records = [{"name": name, "values": values[row]} for name, values in tensors]
            yield (
                format_json({"context": context, "observation": observation_id, "tensors": records})
                + "\n"
            )


INFO = Command("info", "show a log's overview and problems", _run_info)
METADATA = Command(
    "metadata", "show the meaning of the score and the origin of the log", _run_metadata
)
LIST = Command("list", "list features by name, dtype and size", _run_list, _add_list_arguments)
DUMP = Command("dump", "print every value, in the format of LLVM's log reader", _run_dump)
