"""Lets a task reuse its freed memory, without changing a setting of the allocator.

Dask starts its workers with a fixed `MALLOC_TRIM_THRESHOLD_`. glibc then maps fresh pages for every
array over 128 KiB, unless the heap has a free range that fits, and the page faults triple the time
of a read. It never trims a free range that lies below a live block.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

# Small enough to be allocated on the heap.
BLOCK_BYTES = 120 << 10
# The temporary arrays of one chunk fit. Pages that are never written use no memory.
RESERVED_BYTES = 48 << 20


@contextmanager
def reserve_heap() -> Iterator[None]:
    """Keep a free range of `RESERVED_BYTES` in this thread's heap until the block ends."""
    blocks = [np.empty(BLOCK_BYTES, np.uint8) for _ in range(RESERVED_BYTES // BLOCK_BYTES)]
    del blocks[:-1]
    yield
