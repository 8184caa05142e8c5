"""The file that a rank writes, and the backup of an earlier run's log."""

import os
import warnings
from pathlib import Path

from ...core.index_columns import STEP
from ...core.trail import OriginEvent, Recorder
from ...core.view import View
from ...errors import TensorLogError, TensorLogWarning, UsageError, WriteError
from ...formats.trail import get_trail_path, is_trail, is_trail_closed, remove_trail
from ...formats.watch_files import BACKUP_SUFFIX, find_rank_paths, get_rank_path
from ...io.loading import open_view
from ...io.saving import check_log_overwrite
from ...storage.file_status import is_locked
from ..appending import check_appendable


def get_own_path(path: Path, rank: int, world_size: int) -> Path:
    return path if world_size == 1 else get_rank_path(path, rank)


def check_log_path(path: Path, *, resume: bool) -> None:
    """Raise if the log cannot be written, so that a wrong path fails before the training."""
    check_appendable(path)
    if not (path.exists() or os.access(path.parent, os.W_OK)):
        raise WriteError(f"Cannot write {path}: its directory does not exist or is read-only.")
    if resume:
        open_resumed_log(path)


def open_resumed_log(path: Path) -> View | None:
    """Return the log that `resume=True` appends to, or None if it has no observation yet."""
    if not (path.is_file() and path.stat().st_size and len(view := _open_quietly(path))):
        return None
    if is_locked(path):
        raise WriteError(f"Cannot resume {path}: another writer still has it open.")
    modules = view.metadata.modules
    if (
        len(modules) > 1
        or modules[0].details.recorder != Recorder.WATCH
        or STEP not in view.features
    ):
        raise UsageError(
            f"Cannot resume {path}: it was not written by this version of tl.watch.",
            "Pass another path.",
        )
    if view.problems and not view.problems[0].truncated:
        raise view.problems[0].to_error("Resuming would discard the rest. Pass another path.")
    return view


def rotate_earlier_logs(path: Path, rank: int, world_size: int, *, resume: bool) -> None:
    """Back up or remove this rank's earlier log, unless it is resumed.

    Rank 0 does the same for the files of a run with another world size, which `tl.load(path)`
    would otherwise mix into this run or open in its place.
    """
    own_path = get_own_path(path, rank, world_size)
    earlier_paths = set() if resume else {own_path}
    if rank == 0:
        current_paths = {get_own_path(path, other, world_size) for other in range(world_size)}
        earlier_paths |= {path, *find_rank_paths(path).values()} - current_paths
    for earlier_path in filter(Path.is_file, earlier_paths):
        check_log_overwrite(earlier_path)
        if resume or _is_backup_required(earlier_path):
            backup_path = earlier_path.with_name(earlier_path.name + BACKUP_SUFFIX)
            check_log_overwrite(backup_path)
            remove_trail(backup_path)
            earlier_path.replace(backup_path)
            if is_trail(trail_path := get_trail_path(earlier_path)):
                trail_path.replace(get_trail_path(backup_path))
        elif earlier_path != own_path:
            earlier_path.unlink()
            remove_trail(earlier_path)


def _open_quietly(path: Path) -> View:
    """Open a log that may be truncated, as that of a killed run is."""
    with warnings.catch_warnings(action="ignore", category=TensorLogWarning):
        return open_view(path)


def _is_backup_required(path: Path) -> bool:
    """Return whether `path` is a log of `tl.watch` that was not closed or contains a NaN."""
    try:
        view = _open_quietly(path)
        if Recorder.WATCH not in view.recorders:
            return False
        origins = (event for event in view.events if isinstance(event, OriginEvent))
        return not is_trail_closed(get_trail_path(path)) or any(o.nan_count for o in origins)
    except TensorLogError:
        return bool(path.stat().st_size)
