"""Compiler options: expanding response files, and removing the options that write files."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ...storage.streams import read_small_file

MAX_RESPONSE_BYTES = 1 << 30
PASSTHROUGH_OPTIONS = ("-Xclang", "-mllvm", "-Xpreprocessor", "-Xlinker")

# The lookahead excludes other options that start with -o.
OUTPUT_OPTION = re.compile(r"(?:--output=?|--?o=|-o(?!bj|pt-|ptimize-|paque-|ffload-|rder_))(.*)")
# These take an output path, either joined or as the next argument.
_PATH_OPTION = re.compile(
    r"(?:-M[FJTQ]|--?serialize-diagnostic(?:s|-file)|--?dependency-file|-index-store-path"
    r"|-gen-cdb-fragment-path|-dumpdir|-opt-record-(?:file|passes|format)"
    r"|-header-include-file|-dependency-dot|-stack-usage-file|-diagnostic-log-file"
    r"|--?Map|-map$|--out-implib|--reproduce|--why-extract|--print-archive-stats"
    r"|--thinlto-cache-dir)(.*)"
)
_SIDE_OUTPUT_OPTION = re.compile(
    r"-M[MDPVG]*|--write-(user-)?dependencies|-Wp,-M.*|--?save-(temps|stats).*|-ftime-trace(=.*)?"
    r"|-f(save-optimization-record|optimization-record-|module-output|proc-stat-report).*"
    r"|-(fthin-link-bitcode|fmodules-cache-path|stats-file|fcrash-diagnostics-dir)=.*"
    r"|--?pass-remarks-(output|filter|format)=.*"
)
# Removing these would change the object, so they are redirected.
_REDIRECTED_OPTION = re.compile(r"(-split-dwarf-output|-coverage-notes-file)(=.*)?")
_RESPONSE_FILE = re.compile(r"(?:@|--config=)(.+)")


def expand_response_files(options: Sequence[str], working_directory: Path) -> list[str]:
    """Return `options` with each response file and configuration file replaced by its content."""
    options = list(options)
    while "--config" in options[:-1]:
        index = options.index("--config")
        options[index : index + 2] = ["=".join(options[index : index + 2])]
    return [inner for option in options for inner in _expand_argument(option, working_directory)]


def remove_output_options(options: Iterable[str], scratch_directory: Path) -> Iterator[str]:
    """Yield `options` without -o, changed to write nothing outside `scratch_directory`."""
    remaining_options = split_linker_options(options)
    for argument in remaining_options:
        prefix = [argument] if argument in PASSTHROUGH_OPTIONS else []
        option = next(remaining_options, "") if prefix else argument
        if argument == "-Xpreprocessor" and option in ("-MD", "-MMD"):
            # The preprocessor's form of these options takes a path.
            option = "-MF"
        path_match = OUTPUT_OPTION.fullmatch(option) or _PATH_OPTION.fullmatch(option)
        redirect_match = _REDIRECTED_OPTION.fullmatch(option)
        if argument == "-mllvm" or not (path_match or redirect_match):
            if not _SIDE_OUTPUT_OPTION.fullmatch(option):
                yield from [*prefix, option]
            continue
        is_joined = redirect_match[2] if redirect_match else path_match and path_match[1]
        for _ in range(0 if is_joined else 1 + len(prefix)):
            next(remaining_options, None)
        if redirect_match:
            path = str(scratch_directory / redirect_match[1].lstrip("-"))
            if is_joined:
                yield from [*prefix, f"{redirect_match[1]}={path}"]
            else:
                yield from [*prefix, option, *prefix, path]


def split_linker_options(options: Iterable[str]) -> Iterator[str]:
    """Yield `options` with -Wl,a,b spelled as -Xlinker a -Xlinker b."""
    for option in options:
        if option.startswith("-Wl,"):
            for linker_option in filter(None, option.split(",")[1:]):
                yield from ("-Xlinker", linker_option)
        else:
            yield option


def _expand_argument(argument: str, working_directory: Path) -> list[str]:
    match = _RESPONSE_FILE.fullmatch(argument)
    if not (match and (path := working_directory / match[1]).is_file()):
        return [argument]
    text = os.fsdecode(read_small_file(path, MAX_RESPONSE_BYTES))
    if not argument.startswith("@"):
        text = re.sub(r"(?m)^\s*#.*|\\\r?\n", "", text).replace("<CFGDIR>", str(path.parent))
    return expand_response_files(shlex.split(text), working_directory)
