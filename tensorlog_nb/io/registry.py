"""The list of formats, and format detection by content, path and suffix."""

from collections.abc import Sequence
from difflib import get_close_matches
from operator import attrgetter
from pathlib import PurePath
from typing import Any, NamedTuple

from ..errors import UsageError
from ..formats.armnn import ArmNnFormat
from ..formats.bridge import BridgeFormat
from ..formats.checkpoints.gguf import GgufFormat
from ..formats.checkpoints.litert_weights import LiteRtFormat
from ..formats.checkpoints.numpy_files import NpyFormat, NpzArchiveFormat
from ..formats.checkpoints.onnx_weights import OnnxFormat
from ..formats.checkpoints.safetensors import SafetensorsFormat
from ..formats.checkpoints.shards import ShardedFormat
from ..formats.checkpoints.torch_distributed import DistributedCheckpointFormat
from ..formats.checkpoints.torch_files import TorchFormat
from ..formats.llvm import LLVM
from ..formats.manifest import ManifestSelector
from ..formats.protocols import (
    HEAD_BYTES,
    BlockMerger,
    BundleReader,
    FileReader,
    FileSelector,
    FileWriter,
    GroupReader,
)
from ..formats.tables.csv import CsvFormat, TsvFormat
from ..formats.tables.npz import NpzFormat
from ..formats.tables.parquet import ParquetFormat
from ..formats.tfdbg import TfdbgFormat, TfdbgV1Format
from ..formats.trace import TraceFormat
from ..formats.unsupported_formats import UNSUPPORTED_SUFFIXES, make_not_a_log_error
from ..formats.watch_files import WatchFileSelector
from ..storage.compression import COMPRESSIONS
from ..storage.content import Content
from ..storage.streams import remove_compression_suffix

# If two formats accept the same file, the more specific one must come first.
FORMATS: Sequence[Any] = (
    LLVM,
    SafetensorsFormat(),
    BridgeFormat(),
    TraceFormat(),
    TfdbgFormat(),
    TfdbgV1Format(),
    ParquetFormat(),
    NpzFormat(),
    NpzArchiveFormat(),
    NpyFormat(),
    TorchFormat(),
    GgufFormat(),
    LiteRtFormat(),
    OnnxFormat(),
    ShardedFormat(),
    DistributedCheckpointFormat(),
    ArmNnFormat(),
    CsvFormat(),
    TsvFormat(),
    ManifestSelector(),
    WatchFileSelector(),
)
FILE_READERS = [entry for entry in FORMATS if isinstance(entry, FileReader)]
FILE_READERS.sort(key=attrgetter("probe_bytes"))
BUNDLE_READERS = {entry.name: entry for entry in FORMATS if isinstance(entry, BundleReader)}
GROUP_READERS = [entry for entry in FORMATS if isinstance(entry, GroupReader)]
FILE_SELECTORS = [entry for entry in FORMATS if isinstance(entry, FileSelector)]
BLOCK_MERGERS = [entry for entry in FORMATS if isinstance(entry, BlockMerger)]
FILE_WRITERS = [entry for entry in FORMATS if isinstance(entry, FileWriter)]
_WRITERS_BY_SUFFIX = {suffix: writer for writer in FILE_WRITERS for suffix in writer.suffixes}


class FileGroup(NamedTuple):
    """Files that form one log."""

    reader: GroupReader
    key: str


def detect_format(content: Content) -> FileReader:
    """Return the reader that accepts the first bytes of `content`, or raise `NotALogError`."""
    head = content.read(0, HEAD_BYTES)
    for reader in FILE_READERS:
        is_long_probe = reader.probe_bytes > HEAD_BYTES and b"\0" not in head
        if reader.can_read(content.read(0, reader.probe_bytes) if is_long_probe else head):
            return reader
    raise make_not_a_log_error(content.name, head)


def detect_group(path: str) -> FileGroup | None:
    """Return the group that `path` belongs to, or None if it belongs to no group."""
    for reader in GROUP_READERS:
        if key := reader.get_group_key(path):
            return FileGroup(reader, key)
    return None


def get_format_by_suffix(path: str) -> FileWriter:
    """Return the writer for the suffix of `path`. The default is LLVM's format."""
    suffix = PurePath(remove_compression_suffix(path)).suffix.lower()
    if writer := _WRITERS_BY_SUFFIX.get(suffix):
        return writer
    if suffix in UNSUPPORTED_SUFFIXES:
        suffixes = ", ".join(writer.suffixes[0] for writer in FILE_WRITERS if writer is not LLVM)
        raise UsageError(
            f"A log cannot be saved as {suffix}.", f"Use .log for LLVM's format, or {suffixes}."
        )
    # A misspelled suffix would otherwise select LLVM's format, without compression.
    candidates = [*_WRITERS_BY_SUFFIX, ".html", *(entry.suffix for entry in COMPRESSIONS)]
    candidates.remove(".log")
    if matches := get_close_matches(suffix, candidates, 1, cutoff=0.75):
        raise UsageError(
            f"Unknown suffix {suffix!r} in {path}.",
            f"Did you mean {matches[0]}? For LLVM's format, use .log.",
        )
    return LLVM
