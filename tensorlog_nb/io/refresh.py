"""Updates a view from a file that has grown or been rewritten."""

import pathlib
import time
from copy import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ..core.view import View
from ..errors import LogChangedError, UsageError
from ..formats.protocols import IncrementalReader, verify_spans
from ..formats.trail import get_trail_path
from ..storage.compression import detect_compression
from ..storage.content import CacheBudget, CompressedFileContent, FileContent, open_content
from ..storage.file_status import get_file_stamp
from ..storage.framing import PREFIX_BYTES
from .assembly import build_file_view, read_content
from .registry import detect_format

# A file can be written twice within one tick of the file system's clock.
CLOCK_TICK_NS = 50_000_000


class RefreshResult(NamedTuple):
    view: View
    """The same object if the file is unchanged."""
    is_new_run: bool
    """Whether the file no longer starts with the previous observations."""


def refresh_view(view: View) -> RefreshResult:
    """Read the file of `view` again. Keep the user's changes as far as they still apply."""
    if not view.is_whole:
        raise UsageError("refresh requires a whole log.", "Refresh it, then slice again.")
    old_index, paths = view.log_index, set(view.origin.real_paths)
    if (
        len(paths) > 1
        or old_index.files[0].compression
        or not pathlib.Path(path := paths.pop()).is_file()
    ):
        raise UsageError("Only a log from one existing, uncompressed file can be refreshed.")
    if (stamp := get_log_stamp(path)) and stamp == old_index.stamp:
        return RefreshResult(view, False)
    new_view, is_prefix_unchanged = _reread_file(view, path)
    new_view = replace(new_view.with_log_index(stamp=stamp), access=view.access)
    if (
        not (is_prefix_unchanged or _is_completed_capture(view, new_view))
        or len(new_view) < len(view)
        # Without spans, the previous observations cannot be verified.
        or (len(view) > 0 and not old_index.spans)
    ):
        # The user trusted only the command that the file recorded before.
        is_trusted = view.access.is_trusted and new_view.metadata.command == view.metadata.command
        new_view = new_view.with_access(is_trusted=is_trusted, capture_callbacks=None)
        if not view.is_unmodified:
            new_view = new_view.with_roles(view.metadata.roles)
        return RefreshResult(new_view, True)
    if new_view.log_index.lazy_trail.verified_prefix == old_index.lazy_trail.verified_prefix:
        if _get_read_extent(new_view) == _get_read_extent(view):
            return RefreshResult(view, False)
        new_view = new_view.with_log_index(lazy_trail=old_index.lazy_trail)
    if not view.is_unmodified:
        new_view = _copy_user_changes(view, new_view)
    return RefreshResult(new_view, False)


def get_log_stamp(path: str) -> tuple[int, ...]:
    """Return the stamps of a log and its trail, or () if either changed too recently to tell."""
    stamps = list(filter(None, map(get_file_stamp, (Path(path), get_trail_path(path)))))
    if any(abs(time.time_ns() - stamp.changed_ns) < CLOCK_TICK_NS for stamp in stamps):
        return ()
    return tuple(chain.from_iterable(stamps))


def _reread_file(view: View, path: str) -> tuple[View, bool]:
    """Return the current view of `path`, and whether it still starts with the bytes of `view`."""
    spans, display_path = view.log_index.spans, view.all_files[0].path
    name = Path(display_path).name
    content = FileContent(display_path, path, pathlib.Path(path).stat().st_size, CacheBudget())
    if detect_compression(content.read(0, PREFIX_BYTES)):
        # A writer compresses its log when it closes.
        content = CompressedFileContent(display_path, path, CacheBudget())
    reader = detect_format(content)
    try:
        if isinstance(reader, IncrementalReader):
            result = reader.read_appended(content, spans, view.log_index.lazy_trail)
        else:
            verify_spans(content, spans)
            result = reader.read(content)
    except LogChangedError:
        result = None
    if content.compression:
        # The previous blocks refer to the uncompressed file, so none can be reused.
        with open_content(path, CacheBudget()) as new_content:
            return read_content(new_content, name, reader), result is not None
    return build_file_view(result or reader.read(content), reader, content, name), bool(result)


def _copy_user_changes(source: View, target: View) -> View:
    """Return `target` with the columns, names, roles and scales that the user added to `source`."""
    old_metadata, new_metadata = source.metadata, target.metadata
    return target.with_log_index(added_columns=source.log_index.added_columns).with_metadata(
        context_names=[
            *old_metadata.context_names,
            *new_metadata.context_names[len(old_metadata.context_names) :],
        ],
        roles={**new_metadata.roles, **old_metadata.roles},
        features={**new_metadata.features, **old_metadata.features},
    )


def _is_completed_capture(old_view: View, new_view: View) -> bool:
    """Return whether a capture has finished, and rewritten its log to add the scores."""
    old_metadata, new_metadata = old_view.metadata, new_view.metadata
    # An interactive run may append the name of a policy that took over.
    is_same_run = old_metadata.command == new_metadata.command and str(
        new_metadata.policy
    ).startswith(str(old_metadata.policy))
    return bool(
        old_metadata.command and is_same_run and old_metadata.whole is False and new_metadata.whole
    )


def _get_read_extent(view: View) -> object:
    """Return a value that changes if the file grows, is compressed or gets a new header."""
    header = [(span.end, span.digest) for span in view.log_index.spans[:1]]
    return header, sum(file.nbytes for file in view.all_files), view.all_files[0].compression
