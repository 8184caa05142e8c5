"""Demangling of C++ and Rust symbols, with limits that protect the process from hostile names."""

import math
import re
from collections import Counter
from functools import lru_cache

from .text_formatting import truncate_text

# The demangler recurses on the C stack, so a longer name could overflow it.
MAX_MANGLED_LENGTH = 4096
# Each back-reference can double the output, and the demangler aborts when allocation fails.
MAX_EXPANSION = 1 << 26

_RUST_REFERENCE = re.compile(r"B[0-9A-Za-z]{0,3}_")
_ITANIUM_REFERENCE = re.compile(r"[ST][0-9A-Z]{0,3}_")


@lru_cache(maxsize=4096)
def demangle_symbol(name: str) -> str:
    """Return the source-level form of a C++ or Rust symbol, or any other `name` unchanged."""
    if not name.startswith(("_Z", "__Z", "_R", "?")):
        return name
    if len(name) > MAX_MANGLED_LENGTH or not name.isprintable():
        return name
    if len(name) * _estimate_expansion(name) > MAX_EXPANSION:
        return name
    from pycxxfilt import demangle

    try:
        return truncate_text(demangle(name) or name, 16 * MAX_MANGLED_LENGTH)
    except ValueError:
        return name


def format_context_name(name: str) -> str:
    return demangle_symbol(name) or "(unnamed)"


def _estimate_expansion(mangled: str) -> int:
    """Return an upper bound on the factor by which back-references lengthen `mangled`."""
    if mangled.startswith("?"):
        # MSVC's references are single digits, scoped to one template or function type.
        scope_count = 1 + len(re.findall(r"\?\$|[PQ$][68]", mangled))
        return int((1 + -(-len(re.findall(r"\d", mangled)) // scope_count)) ** scope_count)
    pattern = _RUST_REFERENCE if mangled.startswith("_R") else _ITANIUM_REFERENCE
    return math.prod(count + 1 for count in Counter(pattern.findall(mangled)).values())
