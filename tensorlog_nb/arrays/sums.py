"""Sums of flat float64 arrays that use BLAS, start no threads and release the GIL."""

import numpy as np

from .spec import Array

# `vecdot` releases the GIL only for more than 500 rows, which a slab has at this length.
ROW_LENGTH = 256
# BLAS computes a dot product up to this length on the calling thread. It keeps the GIL, since
# exchanging that would take longer.
MAX_DIRECT_LENGTH = 4096

_ONES = np.ones(MAX_DIRECT_LENGTH)


def compute_sum(values: Array) -> float:
    if len(values) <= MAX_DIRECT_LENGTH:
        return float(np.vecdot(values, _ONES[: len(values)]))
    rows, remainder = _split_rows(values)
    return compute_sum(np.vecdot(rows, _ONES[:ROW_LENGTH])) + compute_sum(remainder)


def compute_dot_product(first: Array, second: Array) -> float:
    if len(first) <= MAX_DIRECT_LENGTH:
        return float(np.vecdot(first, second))
    (rows, remainder), (other_rows, other_remainder) = _split_rows(first), _split_rows(second)
    aligned_product = compute_sum(np.vecdot(rows, other_rows))
    return aligned_product + compute_dot_product(remainder, other_remainder)


def _split_rows(values: Array) -> tuple[Array, Array]:
    """Return a matrix of the complete rows of `ROW_LENGTH`, and the remaining values."""
    aligned_length = len(values) - len(values) % ROW_LENGTH
    return values[:aligned_length].reshape(-1, ROW_LENGTH), values[aligned_length:]
