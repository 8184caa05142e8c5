"""Files from `torch.save`, in the zip or the legacy format. PyTorch does not unpickle them."""

import io
import re
from collections.abc import Callable
from functools import partial
from typing import IO, Any

from ...arrays.trees import flatten_tree
from ...errors import UsageError
from ...storage.checked_file import CheckedFile
from ...storage.content import MEMORY_BYTES, Content
from ...storage.failures import MalformedDataError, TruncatedDataError, check_size
from ...text_formatting import truncate_text
from ..protocols import FileReader, ReadResult
from .entries import TensorEntry, make_read_result, report_corruption
from .inert_pickle import PickledObject, decode_value, load_inert_pickle
from .torch_tensors import (
    TensorStorage,
    UnsupportedEntryError,
    get_shard_description,
    make_tensor_entry,
    unwrap_tensor,
)
from .zip_archive import ZipArchive

_ARCHIVE_START = re.compile(rb"PK\x03\x04.{26}[^/]*/data\.pkl", re.DOTALL)
_LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"


class TorchFormat(FileReader):
    name = "PyTorch file"
    is_log = False

    def can_read(self, head: bytes) -> bool:
        is_legacy = head[:1] == b"\x80" and _LEGACY_MAGIC in head[:24]
        return is_legacy or bool(_ARCHIVE_START.match(head))

    def read(self, content: Content) -> ReadResult:
        with report_corruption(content.name, self.name, content):
            entries, skip_reasons = read_torch_entries(CheckedFile(content).open_stream)
        return make_read_result(content, entries, skip_reasons)


def read_torch_entries(
    open_file: Callable[[], IO[bytes]], root_name: str = ""
) -> tuple[list[TensorEntry], dict[str, str]]:
    """Return the entries of a file, and by name the reason why each other value was skipped."""
    is_zip = open_file().read(2) == b"PK"
    root = _load_zip_file(open_file) if is_zip else _load_legacy_file(open_file)
    entries, skip_reasons = list[TensorEntry](), dict[str, str]()
    for path, leaf in flatten_tree(root, root_name, _resolve_node).items():
        name = path or "tensor"
        try:
            if isinstance(leaf, PickledObject):
                entries.append(make_tensor_entry(name, leaf))
                if description := get_shard_description(leaf):
                    skip_reasons[f"the other shards of {name}"] = description
            elif (entry := TensorEntry.from_array(name, leaf)).spec:
                entries.append(entry)
            else:
                skip_reasons[name] = f"unsupported type {type(leaf).__name__}"
        except (UnsupportedEntryError, UsageError) as error:
            skip_reasons[name] = truncate_text(str(error).rstrip("."), 200)
    return entries, skip_reasons


def _resolve_node(node: Any) -> Any:
    """Return the plain container or value that a pickled object stands for, if there is one."""
    if not isinstance(node, PickledObject):
        return node
    match node.type_name, node.args, node.state:
        case "collections.OrderedDict", [list(pairs)], _:
            return dict(pairs)
        case "collections.OrderedDict" | "collections.defaultdict", tuple(), _:
            return node.items
        case _ if node.items or node.elements:
            return node.items or node.elements
        case "argparse.Namespace" | "types.SimpleNamespace", _, dict(state):
            return state
        case _, _, {"_parameters": _, "_buffers": _, "_modules": _}:
            return _get_module_children(node.state)
    return decode_value(unwrap_tensor(node))


def _get_module_children(state: dict[str, Any]) -> dict[str, Any]:
    """Return the parameters, buffers, submodules and other tensors of a pickled `nn.Module`."""
    children: dict[str, Any] = {}
    for key, value in state.items():
        if key in ("_parameters", "_buffers", "_modules"):
            children |= value.items if isinstance(value, PickledObject) else value
        elif isinstance(value, PickledObject) and value.type_name.startswith("torch."):
            children[key] = value
    return children


def _load_zip_file(open_file: Callable[[], IO[bytes]]) -> Any:
    archive = ZipArchive(open_file)
    members = {m.filename.partition("/")[2]: m for m in archive.zip_file.infolist()}

    def read_member(name: str) -> bytes:
        check_size(name, members[name].file_size)
        return archive.open_unverified_member(members[name]).read(members[name].file_size)

    def load_storage(persistent_id: Any) -> TensorStorage:
        _, storage_type, key, _, _ = persistent_id
        if (member := members.get(f"data/{key}")) is None:
            raise MalformedDataError(f"the storage {truncate_text(str(key))!r} is missing")
        open_at = partial(archive.open_unverified_member, member)
        # In a large file this would read a page per tensor, so it waits for the tensor's read.
        if archive.zip_file.start_dir <= MEMORY_BYTES:
            open_at(0)
        return TensorStorage(storage_type.type_name, member.file_size, open_at, is_big_endian)

    if "data.pkl" not in members:
        raise MalformedDataError("it has no data.pkl member")
    is_big_endian = "byteorder" in members and read_member("byteorder") == b"big"
    return load_inert_pickle(io.BytesIO(read_member("data.pkl")), load_storage)


def _load_legacy_file(open_file: Callable[[], IO[bytes]]) -> Any:
    """Read the format of PyTorch before 1.6: five pickles, then each storage with its length."""
    stream, storages, offsets = open_file(), dict[str, TensorStorage](), dict[str, int]()

    def load_storage(persistent_id: Any) -> Any:
        if persistent_id[0] == "module":
            return persistent_id[1]
        _, storage_type, key, _, count, view = persistent_id
        if view is not None:
            raise MalformedDataError("storage views from PyTorch 0.3 are not supported")
        storage = TensorStorage(
            storage_type.type_name, 0, partial(_open_at, open_file, offsets, key)
        )
        storage.nbytes = count * storage.dtype.itemsize
        return storages.setdefault(key, storage)

    *_, root, keys = (load_inert_pickle(stream, load_storage) for _ in range(5))
    if storages.keys() != set(keys):
        raise MalformedDataError("its list of storages does not match its tensors")
    position = stream.tell()
    for key in keys:
        offsets[key] = position + 8
        position += 8 + storages[key].nbytes
    if position > (file_size := stream.seek(0, io.SEEK_END)):
        raise TruncatedDataError(f"it has {file_size:,} bytes, expected {position:,}")
    return root


def _open_at(
    open_file: Callable[[], IO[bytes]], offsets: dict[str, int], key: str, offset: int
) -> IO[bytes]:
    stream = open_file()
    stream.seek(offsets[key] + offset)
    return stream
