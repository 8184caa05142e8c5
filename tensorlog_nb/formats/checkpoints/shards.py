"""A checkpoint that was saved as several files, with or without an index."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path, PurePath

from ...errors import DamagedLogError, NotALogError, Problem, TensorLogError
from ...storage.checked_file import CheckedFile
from ...storage.content import CacheBudget, FileContent, open_content
from ...storage.discovery import make_natural_sort_key
from ...storage.failures import MalformedDataError, TruncatedDataError
from ...storage.file_status import FileStamp, get_file_stamp
from ...storage.streams import read_small_file, remove_compression_suffix
from ...text_formatting import format_list
from ..protocols import HEAD_BYTES, GroupReader, ReadResult, make_group_file, read_verified
from ..unsupported_formats import make_not_a_log_error
from .entries import TensorBlock, TensorEntry, make_observation
from .gguf import GgufFormat
from .safetensors import SafetensorsFormat
from .torch_files import TorchFormat

MAX_INDEX_BYTES = 100 << 20

# A variant such as fp16 is inserted at a different position by each library and version.
_INDEX_NAME = re.compile(r".+\.(safetensors|bin)(\.\w+)?\.index(\.\w+)?\.json")
_NUMBERED_NAME = re.compile(
    r"(?P<stem>.*)-\d+-of-(?P<count>\d{1,6})(?P<suffix>(\.\w+)?\.(safetensors|bin|gguf))"
)


class ShardedFormat(GroupReader):
    name = "sharded checkpoint"
    is_log = False

    def get_group_key(self, path: str) -> str | None:
        """Return the path of the index, or without one that of a shard numbered 0."""
        if ".safetensors" not in path and ".bin" not in path and ".gguf" not in path:
            return None
        directory, name = os.path.split(remove_compression_suffix(path))
        if _INDEX_NAME.fullmatch(name):
            return path
        for index_name in _iter_index_names(name):
            if name in _list_shard_names(index := Path(directory, index_name)):
                return str(index)
        match = _NUMBERED_NAME.fullmatch(name)
        if match and (not name.endswith(".bin") or "pytorch_model" in match["stem"]):
            return str(Path(directory, f"{match['stem']}-0-of-{match['count']}{match['suffix']}"))
        return None

    def read_group(self, key: str) -> ReadResult:
        directory, name = Path(key).parent, Path(key).name
        siblings = {remove_compression_suffix(path.name): path for path in directory.iterdir()}
        if match := _NUMBERED_NAME.fullmatch(name):
            title, expected_count = match["stem"] + match["suffix"], int(match["count"])
            weight_map, index_paths = dict[str, str](), []
            paths = {n: p for n, p in sorted(siblings.items()) if self.get_group_key(str(p)) == key}
        else:
            if not (weight_map := _read_weight_map(Path(key))):
                raise DamagedLogError(f"{key} is not a shard index: it has no valid weight_map.")
            names = sorted(set(weight_map.values()))
            title, expected_count = re.sub(r"\.index|\.json$", "", name), len(names)
            paths = {n: path for n in names if (path := siblings.get(n, directory / n)).is_file()}
            index_paths = [Path(key)]
        shards = {shard_name: _read_shard(str(path)) for shard_name, path in paths.items()}
        entries, errors = _select_entries(shards, weight_map)
        if len(shards) < expected_count:
            cause = f"only {len(shards)} of its {expected_count} shards exist"
            errors.insert(0, TruncatedDataError(cause))
        result = make_observation(entries)
        for shard in shards.values():
            result.problems += shard.problems
            result.warnings |= shard.warnings
            result.skipped += shard.skipped
        result.problems += [
            error.to_problem(str(directory / title), 0, None, 0) for error in errors
        ]
        member_paths = list(map(str, [*index_paths, *paths.values()]))
        result.files = [make_group_file(self, str(directory / title), member_paths)]
        return result


def open_data_file(directory: Path, relative_path: str) -> CheckedFile | None:
    """Return the raw bytes of a file that a checkpoint refers to, or None if it does not exist."""
    if not _is_contained_path(relative_path):
        raise MalformedDataError(f"it refers to {relative_path!r}, outside its directory")
    if not (path := (directory / relative_path).absolute()).is_file():
        return None
    return CheckedFile(FileContent(str(path), str(path), path.stat().st_size, CacheBudget(0)))


def _is_contained_path(relative_path: str) -> bool:
    """Return whether a path that a file names stays inside that file's directory."""
    path = PurePath(relative_path)
    return not (path.anchor or ".." in path.parts or "\0" in relative_path)


def _iter_index_names(shard_name: str) -> Iterator[str]:
    """Yield the names of the indexes that could list this shard."""
    base, _, suffix = re.sub(r"-\d+-of-\d+", "", shard_name).rpartition(".")
    stem, _, variant = base.rpartition(".")
    yield f"{base}.{suffix}.index.json"
    if stem:
        yield f"{stem}.{suffix}.index.{variant}.json"
        yield f"{stem}.{suffix}.{variant}.index.json"
    yield "model.safetensors.index.json"


def _list_shard_names(index: Path) -> frozenset[str]:
    stamp = get_file_stamp(index)
    return _list_cached_shard_names(index, stamp) if stamp else frozenset()


@lru_cache(maxsize=8)
def _list_cached_shard_names(index: Path, stamp: FileStamp) -> frozenset[str]:
    # Each shard looks up the index, which can be several megabytes.
    return frozenset(_read_weight_map(index).values())


def _read_weight_map(index: Path) -> dict[str, str]:
    """Return the shard name of each tensor, or {} if the index is invalid."""
    try:
        weight_map = json.loads(read_small_file(index, MAX_INDEX_BYTES))["weight_map"]
        return weight_map if all(map(_is_contained_path, set(weight_map.values()))) else {}
    except TensorLogError, ValueError, LookupError, TypeError, AttributeError, RecursionError:
        return {}


def _read_shard(path: str) -> ReadResult:
    """Return an unreadable shard as a problem, so that the other shards still load."""
    try:
        with open_content(path, CacheBudget(0)) as content:
            head = content.read(0, HEAD_BYTES)
            for shard_format in SafetensorsFormat(), TorchFormat(), GgufFormat():
                if shard_format.can_read(head):
                    return read_verified(shard_format, content)
        raise make_not_a_log_error(path, head)
    except (NotALogError, DamagedLogError) as error:
        return ReadResult(problems=[Problem(path, 0, None, error.message.rstrip("."), 0, False)])


def _select_entries(
    shards: Mapping[str, ReadResult], weight_map: Mapping[str, str]
) -> tuple[list[TensorEntry], list[MalformedDataError]]:
    """Return one entry per tensor name, from the shard that `weight_map` assigns it to."""
    entries, duplicates = dict[str, TensorEntry](), list[str]()
    for shard_name, shard in shards.items():
        blocks = (block for block in shard.blocks if isinstance(block, TensorBlock))
        for entry in (entry for block in blocks for entry in block.entries):
            is_assigned = weight_map.get(entry.name, shard_name) == shard_name
            if is_assigned and entries.setdefault(entry.name, entry) is not entry:
                duplicates.append(entry.name)
    # A shard that is absent or has a problem explains its own missing tensors.
    missing_names = [
        name
        for name, shard_name in weight_map.items()
        if name not in entries and shard_name in shards and not shards[shard_name].problems
    ]
    causes = {
        "weight_map lists tensors that cannot be read from their shard": missing_names,
        "several shards contain these tensors, and only the first is read": duplicates,
    }
    errors = [
        MalformedDataError(f"{cause}: {format_list(names)}")
        for cause, names in causes.items()
        if names
    ]
    return [entries[name] for name in sorted(entries, key=make_natural_sort_key)], errors
