"""Read a pass's remarks from the YAML file of -fsave-optimization-record."""

import re
from os import PathLike

import yaml

from ..errors import DamagedLogError, NotALogError
from ..runtime.progress import ProgressBar
from ..storage.streams import read_small_file

MAX_BYTES = 2 << 30
MAX_REMARK_BYTES = 1 << 20
MAX_DEPTH = 8
REMARK_FLAGS = "-fsave-optimization-record -foptimization-record-passes=inline-ml"

_DOCUMENT_START = re.compile(rb"^(?=--- )", re.MULTILINE)
_NESTING: dict[type, int] = {yaml.MappingStartEvent: 1, yaml.MappingEndEvent: -1}
_NESTING |= {yaml.SequenceStartEvent: 1, yaml.SequenceEndEvent: -1}


def read_remarks(
    path: str | PathLike[str], pass_name: str = "inline-ml", remark_name: str = ""
) -> list[dict[str, str]]:
    """Return each remark as a flat mapping of Name, Function, File, Line and its arguments."""
    data = read_small_file(path, MAX_BYTES).lstrip()
    if data and not data.startswith(b"--- "):
        kind = "in LLVM's bitstream format" if data.startswith(b"RMRK") else "not a remarks file"
        raise NotALogError(f"{path} is {kind}.", f"Clang writes YAML with {REMARK_FLAGS}.")
    documents, remarks = _DOCUMENT_START.split(data), list[dict[str, str]]()
    for key, value in {"Pass": pass_name, "Name": remark_name}.items():
        if value:
            pattern = re.compile(rf"""\n{key}: +['"]?{value}(?![\w-])""".encode())
            documents = list(filter(pattern.search, documents))
    with ProgressBar("Reading remarks", len(documents)) as progress:
        for document in documents:
            try:
                remarks.append(_parse_remark(document))
            except yaml.YAMLError, ValueError:
                raise DamagedLogError(f"{path}: remark {len(remarks):,} is corrupt.") from None
            progress.update(len(remarks))
    return remarks


def _parse_remark(document: bytes) -> dict[str, str]:
    """Parse one document from YAML events, so that no alias expands and no tag runs."""
    if len(document) > MAX_REMARK_BYTES:
        raise ValueError
    fields: dict[str, str] = {}
    key, depth = None, 0
    for event in iter(yaml.CBaseLoader(document).get_event, None):
        if type(event) is not yaml.ScalarEvent:
            key = None
            depth += _NESTING.get(type(event), 0)
            if depth > MAX_DEPTH:
                raise ValueError
        elif key is None:
            key = event.value
        else:
            fields.setdefault(key, event.value)
            key = None
    return fields
