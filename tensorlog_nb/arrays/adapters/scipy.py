"""SciPy's sparse arrays and matrices."""

from typing import Any

import numpy as np

from ..spec import Array
from .base import ArrayAdapter, is_library_subclass


class ScipySparseAdapter(ArrayAdapter):
    @staticmethod
    def can_adapt(array_type: type) -> bool:
        return is_library_subclass(array_type, "scipy.sparse", "sparray", "spmatrix")

    @property
    def is_sparse(self) -> bool:
        return True

    def get_sparse_entries(self) -> tuple[Array, Any]:
        entries = self.array.tocoo(copy=True)
        entries.sum_duplicates()
        return np.array(entries.coords), entries.data
