"""Names for the records of a trace, from ml-compiler-opt's performance file or its keys file."""

import re
from copy import replace
from itertools import groupby
from os import PathLike

from ...core.view import View
from ...errors import UsageError
from ...storage.streams import read_small_file

MAX_KEYS_BYTES = 256 << 20

INLINER_KEY = "default"
"""The key of every inliner record, each of which is a whole module."""

# Module, key, default cost and moving average. The tool quotes nothing, so a module may contain
# commas. A spreadsheet that saves the file again may add quotes, or use another separator.
_NUMBER = r"[-+]?(?:\d[\d.]*(?:e[-+]?\d+)?|nan|inf)"
_PERFORMANCE_PATTERN = re.compile(
    rf"""
    "?(.+?)"? ([,;\t]) [ "]*([^,;\t"]*)[ "]*
    (?: \2 [ "]*{_NUMBER}[ "]* ){{2}} \2?
    """,
    re.IGNORECASE | re.VERBOSE,
)


def apply_keys(view: View, path: str | PathLike[str]) -> View:
    """Name the contexts from a file with a line per record. A truncated trace may have fewer."""
    text = read_small_file(path, MAX_KEYS_BYTES).decode(errors="replace")
    lines = [line.strip() for line in text.strip().splitlines()]
    is_performance = any(map(_PERFORMANCE_PATTERN.fullmatch, lines))
    if is_performance:
        lines = [line for line in lines if line.strip(",;")]
    record_count = len(view.metadata.context_names)
    is_truncated = view.problems and len(view.log_index.files) == 1
    if len(lines) < record_count or (len(lines) > record_count and not is_truncated):
        raise UsageError(
            f"{path} has {len(lines):,} names, but there are {record_count:,} records."
        )
    if not (is_performance and record_count):
        return view.with_metadata(context_names=lines[:record_count])
    matches = [_PERFORMANCE_PATTERN.fullmatch(line) for line in lines[:record_count]]
    if not all(matches):
        raise UsageError(
            f"Line {matches.index(None) + 1:,} of {path} is not of the form "
            "module,key,default cost,moving average."
        )
    return _split_into_modules(
        view, [(match[1].strip(), match[3].strip()) for match in matches if match]
    )


def _split_into_modules(view: View, records: list[tuple[str, str]]) -> View:
    """Return the trace as a corpus of modules, whose records are consecutive."""
    log_index, files, modules, starts = view.log_index, [], [], [0]
    for name, group in groupby(module for module, _ in records):
        shard = int(log_index.context_files[starts[-1]])
        files.append(log_index.files[shard]._replace(name=name, is_module=True))
        modules.append(replace(view.metadata.modules[shard], name=name))
        starts.append(starts[-1] + len(list(group)))
    nbytes, bounds = sum(file.nbytes for file in log_index.files), log_index.context_bounds[starts]
    ends = [nbytes * bound // max(len(log_index), 1) for bound in bounds.tolist()]
    files = [
        file._replace(nbytes=ends[index + 1] - ends[index]) for index, file in enumerate(files)
    ]
    # A shard in which no module starts must also be protected from overwriting.
    unused_shard_paths = sorted(
        set(log_index.origin.real_paths).difference(*(log_file.real_paths for log_file in files))
    )
    view = view.with_log_index(
        files=files, file_starts=starts[:-1], unread_paths=unused_shard_paths
    )
    names = [module if key == INLINER_KEY else key for module, key in records]
    return replace(view, file_numbers=None).with_metadata(modules=modules, context_names=names)
