"""A `torch.distributed.checkpoint` directory: `.metadata`, and a `.distcp` file per rank."""

import io
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ...arrays.slabs import iter_flat_slabs, realign_slabs
from ...arrays.spec import Array
from ...errors import DamagedLogError
from ...storage.checked_file import CheckedFile
from ...storage.failures import MalformedDataError, TruncatedDataError
from ...storage.streams import open_decompressed, read_small_file
from ...text_formatting import format_count, format_list
from ..protocols import GroupReader, ReadResult, make_group_file
from .entries import TensorEntry, count_elements, make_observation, report_corruption
from .inert_pickle import load_inert_pickle
from .shards import open_data_file
from .torch_files import read_torch_entries
from .torch_tensors import UnsupportedEntryError, get_shape, get_torch_dtype

MAX_METADATA_BYTES = 1 << 30

type _Index = tuple[int, ...]


class _ItemLocation(NamedTuple):
    """The bytes that `torch.save` wrote for one chunk or one non-tensor value."""

    relative_path: str
    offset: int
    length: int


class _Chunk(NamedTuple):
    offsets: _Index
    shape: _Index
    open_item: Callable[[], IO[bytes]]


class DistributedCheckpointFormat(GroupReader):
    name = "distributed checkpoint"
    is_log = False

    def get_group_key(self, path: str) -> str | None:
        """Return the directory of a `.distcp` or `.metadata` file."""
        if path.endswith((".distcp", f"{os.sep}.metadata")) or path == ".metadata":
            directory = Path(path).parent
            return str(directory) if any(directory.glob("*.distcp")) else None
        return None

    def read_group(self, key: str) -> ReadResult:
        directory = Path(key).absolute()
        # With use_collectives=False, each rank writes its own metadata file.
        if not (metadata_paths := sorted(directory.glob("*.metadata"))):
            raise DamagedLogError(
                f"{key} has .distcp files but no .metadata, so the checkpoint is incomplete.",
                "Saving did not finish, or the hidden file was not copied.",
            )
        with report_corruption(key, self.name):
            reader = _CheckpointReader(directory, metadata_paths)
            result = reader.read_observation()
        paths = [*metadata_paths, *directory.glob("*.distcp")]
        result.files = [
            make_group_file(self, str(directory), [str(p) for p in paths if p.is_file()])
        ]
        return result


class _CheckpointReader:
    def __init__(self, directory: Path, metadata_paths: list[Path]) -> None:
        self._directory = directory
        self._descriptions: dict[str, Any] = {}
        self._chunk_shapes: defaultdict[str, dict[_Index, _Index]] = defaultdict(dict)
        self._locations: dict[tuple[str, _Index], _ItemLocation] = {}
        self._open_file = cache(partial(open_data_file, directory))
        for path in metadata_paths:
            data = read_small_file(path, MAX_METADATA_BYTES)
            self._add_metadata(load_inert_pickle(io.BytesIO(data)).state)

    def read_observation(self) -> ReadResult:
        entries, skip_reasons = list[TensorEntry](), dict[str, str]()
        names_by_cause = defaultdict[str, list[str]](list)
        for name, description in self._descriptions.items():
            try:
                if description.type_name.endswith(".TensorStorageMetadata"):
                    entries.append(self._make_tensor_entry(name, description.state))
                else:
                    values, skipped_values = read_torch_entries(self._locate_item(name, ()), name)
                    entries += values
                    skip_reasons |= skipped_values
            except UnsupportedEntryError as error:
                skip_reasons[name] = str(error)
            except TruncatedDataError as error:
                names_by_cause[str(error)].append(name)
        result = make_observation(entries, skip_reasons)
        for cause, names in names_by_cause.items():
            count = format_count(len(names), "tensor")
            failure = TruncatedDataError(
                f"{cause}, so {count} cannot be read: {format_list(names)}"
            )
            result.problems.append(failure.to_problem(str(self._directory), 0, None, 0))
        return result

    def _add_metadata(self, metadata: dict[str, Any]) -> None:
        for name, description in metadata["state_dict_metadata"].items():
            self._descriptions[str(name)] = description
            for chunk in (description.state or {}).get("chunks", ()):
                offsets, shape = (get_shape(chunk.state[key]) for key in ("offsets", "sizes"))
                self._chunk_shapes[name][offsets] = shape
        for index, info in metadata["storage_data"].items():
            key = index.state["fqn"], get_shape(index.state.get("offset") or ())
            self._locations[key] = _ItemLocation(*(info.state[f] for f in _ItemLocation._fields))

    def _make_tensor_entry(self, name: str, description: dict[str, Any]) -> TensorEntry:
        properties, shape = description["properties"].state, get_shape(description["size"])
        dtype_node = properties["dtype"] if isinstance(properties, dict) else properties[0]
        dtype = get_torch_dtype(dtype_node)
        chunks = [
            _Chunk(offsets, chunk_shape, self._locate_item(name, offsets))
            for offsets, chunk_shape in sorted(self._chunk_shapes[name].items())
            if count_elements(name, chunk_shape)
        ]
        if sum(math.prod(chunk.shape) for chunk in chunks) != count_elements(name, shape):
            raise TruncatedDataError("the chunks in .metadata do not cover the shape")
        return TensorEntry(name, dtype, shape, partial(_read_chunks, chunks, dtype, shape))

    def _locate_item(self, name: str, offsets: _Index) -> Callable[[], IO[bytes]]:
        relative_path, offset, length = self._locations[name, offsets]
        if (file := self._open_file(relative_path)) is None:
            raise TruncatedDataError(f"{relative_path} is missing")
        if offset + length > file.content.size:
            raise TruncatedDataError(f"{relative_path} is truncated")
        return partial(_open_item, file, offset, length)


def _open_item(file: CheckedFile, offset: int, length: int) -> IO[bytes]:
    stream = file.open_stream(offset, length)
    if stream.peek(2).startswith(b"PK"):
        return stream
    with open_decompressed(stream) as (decompressed_stream, compression):
        if not compression:
            raise MalformedDataError(f"{file.content.name} has no torch.save data at byte {offset}")
        return io.BytesIO(decompressed_stream.read())


def _read_chunks(chunks: list[_Chunk], dtype: np.dtype[Any], shape: _Index) -> Iterator[Array]:
    entries = (_open_chunk(chunk, dtype) for chunk in chunks)
    row_starts = accumulate((math.prod(chunk.shape[:1]) for chunk in chunks), initial=0)
    if all(
        chunk.shape[1:] == shape[1:] and sum(chunk.offsets) == start
        for chunk, start in zip(chunks, row_starts, strict=False)
    ):
        # Chunks of consecutive rows, as FSDP writes them, need not be in memory together.
        return realign_slabs(slab for entry in entries for slab in entry.read())
    values, is_written = np.empty(shape, dtype), np.zeros(shape, bool)
    for chunk, entry in zip(chunks, entries, strict=True):
        bounds = zip(chunk.offsets, chunk.shape, strict=True)
        region = tuple(slice(start, start + length) for start, length in bounds)
        values[region], is_written[region] = entry.load_array(), True
    if not is_written.all():
        raise MalformedDataError("its chunks overlap")
    return iter_flat_slabs(values)


def _open_chunk(chunk: _Chunk, dtype: np.dtype[Any]) -> TensorEntry:
    entries, _ = read_torch_entries(chunk.open_item)
    if [(entry.dtype, entry.shape) for entry in entries] != [(dtype, chunk.shape)]:
        raise MalformedDataError(f"its chunk at {list(chunk.offsets)} does not match .metadata")
    return entries[0]
