"""Splitting arrays into slabs, so that a pass over a large array uses bounded memory."""

from collections.abc import Iterable, Iterator

import numpy as np

from .spec import Array

# A slab and its float64 copy fit in the CPU cache.
SLAB_ELEMENTS = 1 << 18
# The work that one thread takes at a time.
TASK_ELEMENTS = 1 << 22
FLAT_SLAB_ELEMENTS = 1 << 20


def iter_slabs(values: Array, max_size: int = SLAB_ELEMENTS) -> Iterator[Array]:
    """Yield views that cover `values` in row-major order, each of at most `max_size` elements."""
    if values.size <= max_size:
        yield values
    elif step := max_size * len(values) // values.size:
        yield from (values[start : start + step] for start in range(0, len(values), step))
    else:
        for row in values:
            yield from iter_slabs(row, max_size)


def iter_flat_slabs(values: Array) -> Iterator[Array]:
    """Yield `values` in row-major order, as 1-D slabs of `FLAT_SLAB_ELEMENTS` and a remainder.

    Unlike those of `iter_slabs`, the boundaries do not depend on the shape.
    """
    flat = values.reshape(-1) if values.flags.c_contiguous else values.flat
    for start in range(0, values.size, FLAT_SLAB_ELEMENTS):
        yield flat[start : start + FLAT_SLAB_ELEMENTS]


def realign_slabs(parts: Iterable[Array]) -> Iterator[Array]:
    """Yield the concatenation of the 1-D `parts`, with the boundaries of `iter_flat_slabs`."""
    remainder: Array | None = None
    for part in parts:
        if remainder is not None and len(remainder):
            part = np.concatenate([remainder, part])
        aligned_size = len(part) - len(part) % FLAT_SLAB_ELEMENTS
        yield from iter_flat_slabs(part[:aligned_size])
        remainder = part[aligned_size:]
    if remainder is not None and len(remainder):
        yield remainder
