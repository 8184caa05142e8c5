"""Verify a trail against its log on load, and parse it on first use."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from google_crc32c import extend

from ...core.trail import LazyTrail, Recorder, Trail
from ...errors import DamagedLogError, NotALogError
from ...storage.content import FileContent, cache_during_indexing, compute_digest
from ...storage.file_status import is_locked
from ...storage.readahead import ReadaheadBuffer
from ...storage.streams import remove_compression_suffix
from ..protocols import ReadResult
from . import END_LINE, MAX_BYTES, UNFINISHED_WARNING, get_trail_path, is_trail
from .records import PARSE_ERRORS, find_last_seal, parse_header, parse_records


class _IndexedLog(NamedTuple):
    content: FileContent
    iter_bytes: Callable[[int], Iterator[bytes]]
    """Yields the bytes from an offset. From offset 0, the first piece is the header line."""
    nbytes: int
    row_count: int
    verified_prefix: tuple[int, int] = (0, 0)


def attach_trail(
    result: ReadResult, content: FileContent, verified_prefix: tuple[int, int]
) -> None:
    """Attach the trail file of an LLVM log to `result`, or a warning if it does not match."""

    def iter_bytes(offset: int) -> Iterator[bytes]:
        buffer = ReadaheadBuffer(content)
        for span in result.spans:
            if span.end > offset:
                data = buffer.reread(span.start, span.end - span.start, span.digest)
                yield data[max(0, offset - span.start) :]

    row_count = sum(map(len, result.blocks))
    log = _IndexedLog(content, iter_bytes, result.spans[-1].end, row_count, verified_prefix)
    result.lazy_trail = _load_sidecar_trail(log, result.warnings)


def attach_trails(
    result: ReadResult, members: Mapping[int, tuple[FileContent, bytes, bytes]]
) -> None:
    """Attach the trails of a bundle. `members` maps a file number to (content, header, body)."""
    context_bounds, trails = [*result.context_starts, sum(map(len, result.blocks))], []
    file_bounds = [context_bounds[context] for context in (*result.file_starts, -1)]
    for number, (content, header, body) in members.items():
        first_row, end_row = file_bounds[number : number + 2]
        iter_bytes = partial(_iter_header_or_body, header, body)
        log = _IndexedLog(content, iter_bytes, len(header) + len(body), end_row - first_row)
        trails.append((first_row, _load_sidecar_trail(log, result.warnings)))
    result.lazy_trail = LazyTrail.concatenate(trails)


def read_embedded_trail(text: str, path: str, row_count: int) -> LazyTrail:
    """Return the trail `text` from the stored metadata of the file at `path`."""
    data = text.encode(errors="replace")
    try:
        recorders = parse_header(data)[1]
    except NotALogError as error:
        raise DamagedLogError(f"Cannot read the source locations in {path}: {error}") from None
    return LazyTrail(recorders, partial(_parse_trail, partial(bytes, data), Path(path), row_count))


def _iter_header_or_body(header: bytes, body: bytes, offset: int) -> Iterator[bytes]:
    yield body if offset else header


def _load_sidecar_trail(log: _IndexedLog, warnings: dict[str, str]) -> LazyTrail:
    log_paths = [log.content.path]
    if log.content.compression:
        log_paths.append(remove_compression_suffix(log.content.path))
    if log.row_count and (path := next(filter(is_trail, map(get_trail_path, log_paths)), None)):
        try:
            return _verify_trail(path, log, warnings)
        except (NotALogError, OSError) as error:
            warnings["Locations and times were left out"] = f"{path.name}: {error}"
    return LazyTrail()


def _verify_trail(path: Path, log: _IndexedLog, warnings: dict[str, str]) -> LazyTrail:
    if (size := path.stat().st_size) > MAX_BYTES:
        raise NotALogError(f"the file exceeds the limit of {MAX_BYTES >> 30} GiB.")
    content = FileContent(str(path), str(path), size, log.content.budget)
    with cache_during_indexing(content):
        data, body_start = content.read(0, size), len(next(log.iter_bytes(0)))
    version, recorders = parse_header(data)
    seal = find_last_seal(data, log.nbytes - body_start)
    if not seal or _compute_checksum(log, body_start, seal.log_length) != seal.log_checksum:
        raise NotALogError("it belongs to another log, or to an earlier log at this path.")
    data = data[: seal.start]
    # Version 1 has no end line.
    is_open = version > 1 and Recorder.WATCH in recorders and not data.endswith(END_LINE)
    if is_open and not is_locked(log.content.path):
        warnings[UNFINISHED_WARNING] = "It was killed, or the recording stopped after an error."
    reread = partial(content.reread, 0, seal.start, compute_digest(data))
    parse = partial(_parse_trail, reread, path, log.row_count)
    return LazyTrail(recorders, parse, (seal.log_length, seal.log_checksum))


def _compute_checksum(log: _IndexedLog, body_start: int, length: int) -> int:
    """Return the CRC32C of the first `length` bytes after the log's header line."""
    offset, checksum = log.verified_prefix if log.verified_prefix[0] <= length else (0, 0)
    for piece in log.iter_bytes(body_start + offset):
        checksum = extend(checksum, piece[: max(0, length - offset)])
        offset += len(piece)
    return checksum


def _parse_trail(read: Callable[[], bytes], path: Path, row_count: int) -> Trail:
    data = read()
    try:
        trail = parse_records(data, str(path.parent))[0]
        if all(0 <= event.row < row_count for event in trail.events):
            return trail
    except PARSE_ERRORS:
        pass
    raise DamagedLogError(f"{path} is corrupt.", "Remove it, and load the log again.")
