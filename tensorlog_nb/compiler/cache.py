"""The on-disk cache of measured compiles and captured objects, and the digests that key it."""

import hashlib
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path
from xxhash import xxh3_128, xxh3_128_hexdigest

from ..errors import TensorLogError
from ..storage.atomic_output import open_atomic_output, translate_write_errors
from .process.channel import run_compiler
from .process.invocation import Invocation

MAX_BYTES = 4 << 30
PRUNE_INTERVAL_SECONDS = 24 * 3600

_PREPROCESSED_SUFFIXES = (".bc", ".ll", ".i", ".ii")
_MAKE_WORD = re.compile(r"(?:\\[ #]|\S)+")
_MAKE_ESCAPE = re.compile(r"\\([ #])|\$(\$)")


class CompileCache:
    """Files by key. It records its directory, so that Dask's workers use the same one."""

    def __init__(self) -> None:
        self.directory = user_cache_path("tensorlog_nb") / "compiles"

    def get_path(self, key: str) -> Path:
        # A key may come from a log, so it is hashed and never used as a path.
        name = compute_digest(key)
        return self.directory / name[:2] / name[2:]

    def touch_entry(self, key: str) -> bool:
        """Mark the entry as recently used, and return whether it exists."""
        try:
            os.utime(self.get_path(key))
        except OSError:
            return False
        return True

    def load(self, key: str) -> bytes | None:
        with suppress(OSError):
            return self.get_path(key).read_bytes() if self.touch_entry(key) else None
        return None

    def store(self, key: str, data: bytes) -> None:
        """Write the entry atomically, or raise `WriteError`."""
        path = self.get_path(key)
        with translate_write_errors(path):
            # Entries contain the user's code, so other users must not read them.
            self.directory.mkdir(0o700, parents=True, exist_ok=True)
            path.parent.mkdir(exist_ok=True)
        with open_atomic_output(path) as file:
            file.write(data)

    def prune(self) -> None:
        """Delete the least recently used entries beyond `MAX_BYTES`, at most once a day."""
        marker = self.directory / "pruned"
        with suppress(OSError):
            if marker.exists() and time.time() - marker.stat().st_mtime < PRUNE_INTERVAL_SECONDS:
                return
            marker.touch()
            statuses = {path: path.stat() for path in self.directory.glob("??/*")}
            total_bytes = 0
            for path in sorted(statuses, key=lambda path: -statuses[path].st_mtime):
                total_bytes += max(statuses[path].st_size, statuses[path].st_blksize)
                if total_bytes > MAX_BYTES:
                    path.unlink(missing_ok=True)


def compute_digest(*values: object) -> str:
    return xxh3_128_hexdigest(ascii(values).encode())


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()


def compute_inputs_digest(
    invocation: Invocation, scratch_directory: Path, timeout: float | None
) -> str:
    """Return a digest of the command, the compiler and each input file, or "" if any is unknown."""
    scratch_invocation = invocation.redirect_outputs(scratch_directory)
    if _has_unlisted_inputs(scratch_invocation.argv):
        return ""
    try:
        paths = [*_iter_named_files(scratch_invocation)]
        paths += _list_included_files(scratch_invocation, scratch_directory, timeout)
        contents = [(str(path), compute_file_digest(path)) for path in paths]
        binaries = [(s.st_size, s.st_mtime_ns) for s in map(Path.stat, _list_binaries(invocation))]
    except TensorLogError, OSError:
        return ""
    options = [argument.replace(str(scratch_directory), "") for argument in scratch_invocation.argv]
    command = invocation.recorded_argv, options, str(invocation.working_directory)
    return compute_digest(invocation.compiler, binaries, command, contents)


def _list_binaries(invocation: Invocation) -> list[Path]:
    """Return the compiler and its shared libraries, which a rebuild may change on their own."""
    executable = Path(invocation.argv[0]).resolve()
    library_directory = executable.parent.parent / "lib"
    libraries = (library_directory.glob(f"lib{name}*.so*") for name in ("LLVM", "clang"))
    return [executable, *sorted(path for paths in libraries for path in paths if path.exists())]


def _has_unlisted_inputs(argv: list[str]) -> bool:
    # Prebuilt modules are found by searching a directory, and a ThinLTO index names its imports.
    prefixes = ["-fprebuilt-module-path"]
    if "-thinlto-assume-merged" not in argv:
        prefixes.append("-fthinlto-index")
    return any(argument.startswith(tuple(prefixes)) for argument in argv)


def _iter_named_files(invocation: Invocation) -> Iterator[Path]:
    """Yield the sources, profiles, plugins and any other files that an argument names."""
    for argument in invocation.argv[1:]:
        names = [argument, argument.rpartition("=")[2]] if "=" in argument else [argument]
        if re.match("-fprofile(-instr)?-use", argument):
            names.append(str(Path(argument.partition("=")[2], "default.profdata")))
        yield from filter(Path.is_file, (invocation.working_directory / name for name in names))


def _list_included_files(
    invocation: Invocation, scratch_directory: Path, timeout: float | None
) -> list[Path]:
    # The preprocessor runs each time, since a new header may shadow one that was used before.
    if all(source.suffix in _PREPROCESSED_SUFFIXES for source in invocation.sources):
        return []
    rule_path = scratch_directory / "inputs.d"
    flags = ["-M", "-MF", str(rule_path), "-MT", "_", "-w", "-Qunused-arguments"]
    run_compiler(invocation.argv + flags, timeout, invocation.working_directory)
    _, *names = _MAKE_WORD.findall(os.fsdecode(rule_path.read_bytes()).replace("\\\n", " "))
    return [invocation.working_directory / _MAKE_ESCAPE.sub(r"\1\2", name) for name in names]
