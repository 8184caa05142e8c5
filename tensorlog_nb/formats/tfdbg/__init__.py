"""TensorFlow debugger v2 dumps: a set of six TFRecord files for each host."""

from pathlib import Path

from ...errors import NotALogError
from ...storage.streams import remove_compression_suffix
from ..protocols import GroupReader, ReadResult

PREFIX = "tfdbg_events."


class TfdbgFormat(GroupReader):
    name = "TensorFlow debugger dump"

    def get_group_key(self, path: str) -> str | None:
        """Return the directory and the run id that all hosts share, or else the file set's stem."""
        if PREFIX not in path or not Path(path).name.startswith(PREFIX):
            return None
        from .reader import read_host_start

        stem = _get_stem(path)
        run_id = read_host_start(stem).run_id
        return f"{Path(stem).with_name(PREFIX)}{run_id.encode().hex()}" if run_id else stem

    def read_group(self, key: str) -> ReadResult:
        from .reader import TfdbgReader, read_host_start

        paths = {_get_stem(str(path)): str(path) for path in Path(key).parent.glob(f"{PREFIX}*")}
        stems = sorted(stem for stem, path in paths.items() if self.get_group_key(path) == key)
        return TfdbgReader(sorted(stems, key=read_host_start), self.name).result


def _get_stem(path: str) -> str:
    """Return the path prefix that the files of one host share."""
    return remove_compression_suffix(path).rpartition(".")[0]


class TfdbgV1Format(GroupReader):
    """Detects a v1 dump, in order to report that it is unsupported."""

    name = "TensorFlow debugger v1 dump"
    is_log = False

    def get_group_key(self, path: str) -> str | None:
        directory, marker, _ = path.partition("/_tfdbg_device_")
        return directory if marker else None

    def read_group(self, key: str) -> ReadResult:
        raise NotALogError(
            f"{key} is a TensorFlow debugger v1 dump, and only v2 dumps can be read.",
            "Create one with tf.debugging.experimental.enable_dump_debug_info.",
        )
