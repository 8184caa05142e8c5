"""The signatures and suffixes of unsupported formats, for error messages."""

import re

from ..errors import NotALogError

UNSUPPORTED_SUFFIXES = frozenset(
    f".{suffix}"
    for suffixes in (
        "npy safetensors pt pth ckpt pkl pickle joblib h5 hdf5 hdf keras mat nc zarr gguf",
        "onnx tflite pb pbtxt msgpack arrow feather ipc orc avro pq db sqlite sqlite3 duckdb",
        "json jsonl ndjson yaml yml toml xml xls xlsx xlsm ods doc docx pdf md tex html htm",
        "zip tar tgz tbz2 txz 7z rar lz4 lzma br png jpg jpeg gif svg webp bmp tif tiff",
        "ipynb py bc ll",
    )
    for suffix in suffixes.split()
)

_RAW_DATA_SUFFIXES = ".bin", ".raw", ".dat", ".arrow", ".feather", ".msgpack"

_SUPPORTED_FORMATS_ADVICE = (
    "A log is what a compiler writes for -training-log, a file of tensors such as .npy, .npz, "
    ".safetensors or .pt, or a dump of TensorFlow or Arm NN."
)
_EXTRACT_ADVICE = "Extract the log and load it; gzip, xz, bzip2 and zstd files load directly."

# Each entry has a pattern, a description and advice.
_UNRELATED_SIGNATURES = [
    (rb"\x7fELF|[\xce\xcf]\xfa\xed\xfe|MZ|\x64\x86", "an object file or a program", ""),
    (rb"BC\xc0\xde|\xde\xc0\x17\x0b", "LLVM bitcode", ""),
    (rb"; ModuleID|source_filename =", "LLVM IR", ""),
    (rb"!<(arch|thin)>", "a static library", ""),
    (rb"--- !", "a YAML file of optimization remarks", "Add it to a log: log.with_remarks(path)."),
    (rb'\{"tensorlog_trail"', "the trail file of a log", "Load the log next to it."),
    (rb"PK\x05\x06", "an empty archive", ""),
    (
        rb"(\xef\xbb\xbf)?(context|observation): ",
        "a text dump of a log",
        "Load the binary log that it was printed from.",
    ),
    (
        rb"\xff\xfe|\xfe\xff",
        "UTF-16 text",
        "PowerShell's > re-encodes what it saves; copy the log as a binary file.",
    ),
    (rb'\s*[\[{]\s*["\[{]', "JSON that does not begin with a list of features", ""),
]
_DATA_SIGNATURES = [
    (rb"PK\x03\x04", "a zip archive", _EXTRACT_ADVICE),
    (rb".{257}ustar", "a tar archive", _EXTRACT_ADVICE),
    (rb"\x1f\x8b|\xfd7zXZ|BZh|\x28\xb5\x2f\xfd", "compressed twice", _EXTRACT_ADVICE),
    (rb"\x80[\x02-\x05][\x95}\]c(]", "a pickle", "Loading it could run code, so it is not loaded."),
    (rb"\x89HDF", "an HDF5 file", "Read it with h5py, and pass the arrays to tl.tensor."),
    (rb"version https://git-lfs", "a Git LFS pointer", "Fetch the log with git lfs pull."),
    (
        rb'\{\s*"(context|observation|outcome)"',
        "a part of a log without its header",
        "The first line of the original, which lists the features, must come first.",
    ),
]


class UnrelatedFileError(NotALogError):
    """The file does not appear to contain tensors, so a directory load loses nothing by it."""


def make_not_a_log_error(name: str, head: bytes) -> NotALogError:
    """Return an error that describes the file `name`, which starts with `head`."""
    for signatures, error_type in (
        (_DATA_SIGNATURES, NotALogError),
        (_UNRELATED_SIGNATURES, UnrelatedFileError),
    ):
        for pattern, description, advice in signatures:
            if re.match(pattern, head, re.DOTALL):
                message = f"{name} is {description}, not a tensor log."
                return error_type(message, advice or _SUPPORTED_FORMATS_ADVICE)
    is_data = name.lower().endswith(_RAW_DATA_SUFFIXES)
    error_type = NotALogError if is_data else UnrelatedFileError
    # `head` may end inside a multibyte character.
    if not re.search("[\0-\x08\x0e-\x1a\ufffd]", head.decode(errors="replace").rstrip("\ufffd")):
        return error_type(f"{name} is text, not a tensor log.", _SUPPORTED_FORMATS_ADVICE)
    return error_type(
        f"{name} is not a tensor log: it begins with {head[:12]!r}.",
        "If it contains a tensor's raw bytes, specify the dtype and shape: "
        f"tl.tensor(np.fromfile({name!r}, np.float32).reshape(1, -1))",
    )
