"""ml-compiler-opt's vocabulary: a `FEATURE.buckets` file with one bucket edge per line."""

from collections.abc import Container, Mapping
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from urllib.parse import quote, unquote

import numpy as np

from ..arrays.spec import Array
from ..errors import LogNotFoundError, NotALogError, UsageError
from ..storage.atomic_output import open_atomic_output, translate_write_errors
from ..storage.streams import expand_user_path, read_small_file

SUFFIX = ".buckets"
MAX_BYTES = 16 << 20


def write_buckets(
    edges: Mapping[str, Array], destination: str | PathLike[str], replaced: Container[str] | None
) -> None:
    """Write `edges`, and remove older files of the `replaced` features (None means all)."""
    directory = expand_user_path(destination)
    if "\0" in str(directory):
        raise UsageError(f"The path {str(directory)!r} contains a NUL character.")
    # Percent-encoding keeps each file inside the directory.
    edges_by_file_name = {
        quote(name, " :", errors="surrogatepass") + SUFFIX: values for name, values in edges.items()
    }
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        # No file is replaced until all are written.
        with ExitStack() as outputs:
            for file_name, values in edges_by_file_name.items():
                with outputs.enter_context(open_atomic_output(directory / file_name)) as file:
                    file.write("".join(f"{edge}\n" for edge in values.tolist()).encode())
        for name, path in _find_bucket_files(directory).items():
            if path.name not in edges_by_file_name and (replaced is None or name in replaced):
                path.unlink()


def read_buckets(directory: str | PathLike[str]) -> dict[str, Array]:
    edges_by_name = {}
    for name, path in _find_bucket_files(expand_user_path(directory)).items():
        try:
            edges = np.array(read_small_file(path, MAX_BYTES).split(), np.float64)
        except ValueError:
            raise NotALogError(f"{path} does not contain one number per line.") from None
        numbers = edges[~np.isnan(edges)]
        if not len(edges) or (numbers[1:] < numbers[:-1]).any():
            raise NotALogError(f"{path} is {'not sorted' if len(edges) else 'empty'}.")
        edges_by_name[name] = edges
    if not edges_by_name:
        raise LogNotFoundError(f"{directory} is not a directory of {SUFFIX} files.")
    return edges_by_name


def _find_bucket_files(directory: Path) -> dict[str, Path]:
    paths = sorted(directory.glob(f"*{SUFFIX}"))
    return {unquote(path.name.removesuffix(SUFFIX)): path for path in paths}
