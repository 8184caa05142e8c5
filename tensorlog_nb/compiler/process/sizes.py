"""Sizes in an object file. ELF is parsed here; Mach-O and COFF are passed to LLVM's tools."""

import re
import struct
import subprocess
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...core.advisors.advisor import OUTLINED_CONTEXT
from ...errors import CaptureError
from .invocation import Invocation

type _FunctionSize = tuple[Sequence[str], int]
"""All symbol names of one function, and its size."""

_SHF_WRITE, _SHF_ALLOC, _SHF_EXECINSTR = 0x1, 0x2, 0x4
_BITCODE_MAGIC = b"BC\xc0\xde", b"\xde\xc0\x17\x0b"
# The headers of ELF for ARM, AArch64 and RISC-V, of Mach-O for ARM, and of COFF for ARM64.
_OUTLINING_TARGET = re.compile(
    rb"\x7fELF.{14}\0?[\x28\xb7\xf3]|[\xce\xcf]\xfa\xed\xfe\x0c|\x64\xaa", re.DOTALL
)
_DISASSEMBLY_LINE = re.compile(
    r"^(?:[0-9a-f]+ <(.*)>:| *[0-9a-f]+:((?: [0-9a-f]+)+) *\t(\w*))", re.MULTILINE
)


def measure_text_size(path: Path, invocation: Invocation) -> int:
    """Return the first column of llvm-size, on which ml-compiler-opt trains."""
    if not _is_elf(path):
        return int(_run_llvm_tool("llvm-size", invocation, path, "-B").splitlines()[1].split()[0])
    try:
        return sum(size for flags, size in _read_section_headers(path) if _is_text(flags))
    except struct.error:
        raise CaptureError(f"Cannot read {path}: its section table is truncated.") from None


def measure_function_sizes(
    path: Path, invocation: Invocation, *, aliases: bool = True
) -> dict[str, int]:
    """Return the size of each function by its IR name. Local functions of one name are summed.

    Without `aliases`, a function with several symbols, such as a C++ destructor, appears once.
    """
    sizes = Counter[str]()
    is_elf = _is_elf(path)
    for symbols, size in _read_symbol_sizes(path) if is_elf else _disassemble(path, invocation):
        names = map(to_function_name, symbols if aliases else [min(symbols)])
        sizes.update(dict.fromkeys(names, size))
    return dict(sizes)


def to_function_name(symbol: str) -> str:
    """Return the context that a symbol's code is counted in."""
    if symbol.startswith("OUTLINED_FUNCTION_"):
        # Their number and numbering differ between runs, so they are compared as one context.
        return OUTLINED_CONTEXT
    # The machine function splitter and basic block sections add these suffixes after allocation.
    return re.sub(r"\.(cold|eh|__part\.\d+)$", "", symbol)


def can_outline(invocation: Invocation) -> bool:
    """Return whether the machine outliner may have run on the output of `invocation`."""
    with invocation.output.open("rb") as file:
        is_default = _OUTLINING_TARGET.match(file.read(20))
    return bool(is_default) or any(
        re.search(r"-moutline$|-enable-machine-outliner", option) for option in invocation.options
    )


def _read_symbol_sizes(path: Path) -> list[_FunctionSize]:
    names_by_extent = defaultdict[tuple[Any, int, int], list[str]](list)
    with _open_elf(path) as elf:
        for table in elf.iter_sections("SHT_SYMTAB"):
            for symbol in table.iter_symbols():
                kind, size = symbol["st_info"]["type"], symbol["st_size"]
                is_split_part = (
                    kind == "STT_NOTYPE" and to_function_name(symbol.name) != symbol.name
                )
                if kind == "STT_FUNC" or is_split_part:
                    extent = symbol["st_shndx"], symbol["st_value"], size
                    names_by_extent[extent].append(symbol.name)
    return [(names, size) for (_, _, size), names in names_by_extent.items()]


def _read_section_headers(path: Path) -> list[tuple[int, int]]:
    """Return the flags and the size of each ELF section.

    pyelftools would add a third to the time of a small compile.
    """
    with path.open("rb") as file:
        header = file.read(64)
        order, word = ">" if header[5:6] == b"\2" else "<", "Q" if header[4:5] == b"\2" else "I"
        offset, count = struct.unpack_from(f"{order}24x3{word}12xH", header)[2:]
        if not offset:
            return []
        entry = struct.Struct(f"{order}8x4{word}8x2{word}")
        file.seek(offset)
        table = file.read()
    # From 65,280 sections on, their count is the size of the first.
    count = count or entry.unpack_from(table)[3]
    entries = (entry.unpack_from(table, index * entry.size) for index in range(count))
    return [(flags, size) for flags, _, _, size, _, _ in entries]


def _is_text(flags: int) -> bool:
    return bool(flags & _SHF_ALLOC and (flags & _SHF_EXECINSTR or not flags & _SHF_WRITE))


def _is_elf(path: Path) -> bool:
    with path.open("rb") as file:
        magic = file.read(4)
    if magic in _BITCODE_MAGIC:
        raise CaptureError(
            f"{path} is bitcode, which contains no machine code to measure.",
            "Remove -flto and -emit-llvm, or capture the link command.",
        )
    return magic == b"\x7fELF"


@contextmanager
def _open_elf(path: Path) -> Iterator[Any]:
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    try:
        with path.open("rb") as file:
            yield ELFFile(file)
    except ELFError as error:
        raise CaptureError(f"Cannot read {path}: {error}.") from None


def _disassemble(path: Path, invocation: Invocation) -> list[_FunctionSize]:
    """Sum each function's instructions, without trailing padding, where symbols have no size."""
    options = "--disassemble", "-z", "--show-all-symbols"
    listing = _run_llvm_tool("llvm-objdump", invocation, path, *options)
    has_underscore = re.search(r"file format (mach-o|coff-i386)", listing, re.IGNORECASE)
    sizes, names, byte_count = dict[tuple[str, ...], int](), list[str](), 0
    for symbol, encoding, mnemonic in _DISASSEMBLY_LINE.findall(listing):
        if not symbol:
            byte_count += len(encoding.replace(" ", "")) // 2
            if names and not mnemonic.startswith("nop"):
                sizes[tuple(names)] = byte_count
        elif not symbol.startswith(("$", ".")):
            name = symbol.removeprefix("_") if has_underscore else symbol
            names, byte_count = [name] if byte_count else [*names, name], 0
    return list(sizes.items())


def _run_llvm_tool(name: str, invocation: Invocation, path: Path, *options: str) -> str:
    if not (executable := invocation.find_llvm_tool(name)):
        raise CaptureError(
            f"{path} is not an ELF object file, so measuring its size requires {name}.",
            f"Install {name} beside {invocation.program}, or on PATH.",
        )
    result = subprocess.run(
        [executable, *options, path], capture_output=True, encoding="utf-8", errors="replace"
    )
    if result.returncode or result.stderr or not result.stdout:
        raise CaptureError(f"Cannot measure the size of {path}: it is not an object file.")
    return result.stdout
