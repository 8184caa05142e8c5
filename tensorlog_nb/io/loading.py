"""Loads a view from a file, a stream, a directory, a glob or a list."""

import os
import warnings
from collections.abc import Iterable, Sequence
from os import PathLike
from typing import Any

from ..core.view import View, get_view, is_log
from ..errors import LogNotFoundError, Problem, TensorLogWarning, UsageError
from ..formats.trace.keys import apply_keys
from ..formats.trail import SUFFIX
from ..runtime.executor import Executor
from ..storage.content import CacheBudget, open_content
from ..storage.discovery import find_files
from ..storage.streams import expand_user_path
from ..text_formatting import format_count
from .assembly import read_content
from .corpus import read_corpus
from .refresh import get_log_stamp
from .registry import FILE_SELECTORS, detect_group
from .view_builder import concatenate_views, remove_part_links


def open_view(
    source: Any,
    *,
    strict: bool = False,
    keys: str | PathLike[str] | None = None,
    client: Any = None,
    trust: bool = False,
) -> View:
    """Implement `tl.load`, without making the result the current log of the magics."""
    executor = Executor(client)
    view = remove_part_links(_load_source(source, executor))
    view = view.with_access(executor=executor, is_trusted=trust)
    if keys is not None:
        view = apply_keys(view, keys)
    if strict and view.problems:
        raise view.problems[0].to_error("Load it with strict=False to get the intact observations.")
    warn_about_problems(view.problems)
    return view


def as_view(source: Any) -> View:
    """Return the view of a `Log`, or load it from a path."""
    if isinstance(source, View):
        return source
    return get_view(source) if is_log(source) else open_view(source)


def warn_about_problems(problems: Sequence[Problem]) -> None:
    if problems:
        suffix = f" {len(problems) - 1:,} more in log.problems." if problems[1:] else ""
        # In a notebook, the caller's location is a temporary file that changes on each run.
        message = f"{problems[0]}{suffix}"
        warnings.warn_explicit(message, TensorLogWarning, "<tensorlog_nb>", 0, "tensorlog_nb")


def _load_source(source: Any, executor: Executor) -> View:
    if isinstance(source, str | PathLike):
        return _load_paths([source], executor, is_list=False)
    if isinstance(source, Iterable) and not (hasattr(source, "read") or isinstance(source, bytes)):
        members = list(source)
        if all(isinstance(member, str | PathLike) for member in members):
            return _load_paths(members, executor, is_list=True)
        return concatenate_views([_load_source(member, executor) for member in members])
    return _load_single_source(source, executor)


def _load_paths(paths: list[Any], executor: Executor, *, is_list: bool) -> View:
    files, root = find_files(paths, SUFFIX)
    directories = [path for path in map(expand_user_path, paths) if path.is_dir()]
    problems: list[Problem] = []
    for selector in FILE_SELECTORS:
        files, selector_problems = selector.select_files(files, directories)
        problems += selector_problems
    if not (is_list or directories or problems) and len(files) == 1 and files[0].is_explicit:
        file = files[0]
        if file.size is None or not (executor.client or detect_group(file.absolute_path)):
            stamp = get_log_stamp(file.path)
            return _load_single_source(file.path, executor).with_log_index(stamp=stamp)
    view = read_corpus(files, root, executor)
    view = view.with_log_index(problems=[*problems, *view.problems])
    if view.all_files:
        return view
    description = "The list" if is_list else expand_user_path(paths[0])
    ignored_count = view.log_index.ignored_file_count
    advice = [f"It has {format_count(ignored_count, 'other file')}."] if ignored_count else []
    raise LogNotFoundError(f"{description} contains no log.", *map(str, view.problems[:1]), *advice)


def _load_single_source(source: Any, executor: Executor) -> View:
    with open_content(source, CacheBudget()) as content:
        view = read_content(content, os.path.basename(content.name))
    if executor.client:
        raise UsageError("client requires a path: Dask workers cannot read a stream.")
    return view
