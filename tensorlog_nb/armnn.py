"""Arm NN's two text formats for a tensor."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from typing import Any

import numpy as np

from .arrays.slabs import iter_slabs
from .arrays.summary import is_real
from .arrays.tensor import Tensor, to_tensor
from .errors import UsageError
from .storage.atomic_output import open_atomic_output
from .text_formatting import escape_unprintable


@dataclass(frozen=True)
class TensorPrinter:
    """Prints `binding: 1 2 3 `, and writes the file form to `path` if there is one.

    Call it with any array. With `dequantize`, integers are shown as the real numbers that they
    represent, which are `(stored - offset) * scale`. `tl.load` reads both forms.

    >>> tl.TensorPrinter("out", scale=0.5, offset=1, dequantize=True)([1, 4])  # doctest: +ELLIPSIS
    out: 0.000000 1.500000...
    """

    binding: str
    _: KW_ONLY
    scale: float = 1.0
    offset: int = 0
    path: str | PathLike[str] | None = None
    dequantize: bool = False

    def __call__(self, values: Any) -> None:
        tensor = to_tensor(values)
        if self.dequantize and tensor.array.dtype.kind in "iu":
            tensor = tensor.dequantize(self.scale, self.offset)
        for text in format_console_text(self.binding, tensor):
            print(text, end="")
        if self.path:
            with open_atomic_output(self.path, tensor.origin.real_paths) as file:
                file.writelines(
                    text.encode() for text in _format_tensor_text(self.binding, tensor, "g")
                )


def format_console_text(binding: str, values: Tensor) -> Iterator[str]:
    yield from _format_tensor_text(binding, values, "f")
    yield "\n"


def _format_tensor_text(binding: str, values: Tensor, float_style: str) -> Iterator[str]:
    if not is_real(values.array.dtype) or np.ma.is_masked(values.array):
        raise UsageError("Arm NN's text supports only real numbers, with none masked or missing.")
    style = f"%{float_style} " if values.array.dtype.kind == "f" else "%d "
    yield f"{escape_unprintable(binding)}: "
    for slab in iter_slabs(values.array):
        yield style * slab.size % tuple(slab.ravel().tolist())
