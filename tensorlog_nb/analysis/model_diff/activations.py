"""The layer outputs of one run of a model, held in memory up to a limit and then on disk."""

import math
import os
import tempfile
import weakref
from collections.abc import Callable, Container, Mapping
from functools import cached_property
from typing import IO, Any

import numpy as np

from ...arrays.spec import Array
from ...inference.models.runner import Layer, ModelInputs, ModelRunner
from ...storage.atomic_output import translate_write_errors

MAX_MEMORY_BYTES = 96 << 20

type Overrides = Mapping[str, Callable[[], Array]]


class Activations:
    def __init__(self) -> None:
        self.layers: dict[str, Layer] = {}
        """In execution order."""
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, np.dtype[Any]] = {}
        self.outputs: dict[str, Array] = {}
        self._values: dict[str, Array | int] = {}
        """Each layer's array, or its offset in the temporary file."""
        self._memory_bytes = 0

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_file"}
        return state | {"_values": {name: self[name] for name in self._values}}

    def __getitem__(self, name: str) -> Array:
        if not isinstance(offset := self._values[name], int):
            return offset
        values = np.empty(self.shapes[name], self.dtypes[name])
        buffer = values.reshape(-1).view(np.uint8).data
        while buffer:
            # A positioned read leaves the file offset alone, so threads can share the file.
            count = os.preadv(self._file.fileno(), [buffer], offset)
            buffer, offset = buffer[count:], offset + count
        return values

    def get_size(self, name: str) -> int:
        return math.prod(self.shapes[name])

    def add(self, layer: Layer, values: Array) -> None:
        self.layers[layer.name], self.shapes[layer.name] = layer, values.shape
        self.dtypes[layer.name] = values.dtype
        if self._memory_bytes + values.nbytes <= MAX_MEMORY_BYTES:
            self._memory_bytes += values.nbytes
            self._values[layer.name] = values
            return
        next_step = "Use a smaller batch, or set TMPDIR."
        with translate_write_errors("layer outputs to the temporary directory", next_step):
            self._values[layer.name] = self._file.tell()
            self._file.write(np.ascontiguousarray(values).data)
            self._file.flush()

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file


def record_activations(
    runner: ModelRunner,
    inputs: ModelInputs,
    overrides: Overrides,
    names: Container[str] | None = None,
) -> Activations:
    """Run a model, and record what each layer in `names` computed before any override."""
    activations = Activations()

    def record_layer(layer: Layer, values: Array) -> Array | None:
        if names is None or layer.name in names:
            activations.add(layer, values)
        if layer.name not in overrides:
            return None
        # Data-dependent shapes can change once an earlier layer is overridden.
        override = overrides[layer.name]()
        return override if override.shape == values.shape else None

    activations.outputs = runner.run(inputs, record_layer)
    return activations
