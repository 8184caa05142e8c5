"""Reusable memory for temporary arrays. Faulting in new pages costs more than filling them."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike

from ..runtime.threads import WORKER_COUNT
from .spec import Array

MAX_RETAINED_BYTES = 8 << 20

_free_buffers: deque[Array] = deque(maxlen=WORKER_COUNT)


@contextmanager
def borrow_scratch(shape: tuple[int, ...], dtype: DTypeLike) -> Iterator[Array]:
    """Yield an uninitialized array. It and its views are valid only inside the block."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        buffer = _free_buffers.pop()
    except IndexError:
        buffer = np.empty(0, np.uint8)
    if len(buffer) < nbytes:
        buffer = np.empty(nbytes, np.uint8)
    yield np.ndarray(shape, dtype, buffer)
    if len(buffer) <= MAX_RETAINED_BYTES:
        _free_buffers.append(buffer)
