"""The interface through which `tl.diff_models` observes and overrides a model's layers."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...arrays.spec import Array

type ModelInputs = tuple[Any, ...] | Mapping[str, Any]


class LayerKind(Enum):
    """The classes of operations that exporters and quantizers fuse or split."""

    WEIGHTED = auto()
    """A convolution, a linear layer or an embedding."""
    BIAS = auto()
    BATCH_NORM = auto()
    RELU = auto()
    IDENTITY = auto()
    """Its output has its input's values in order, as for a reshape or an `nn.Identity`."""
    OTHER = auto()


class QuantizationGrid(NamedTuple):
    """The real values `(q - zero_point) * scale`, for the integers `q` from `low` to `high`."""

    scale: float
    zero_point: int
    low: int
    high: int

    @classmethod
    def from_dtype(cls, scale: float, zero_point: int, dtype: Any) -> QuantizationGrid:
        limits = np.iinfo(dtype)
        return cls(float(scale), int(zero_point), int(limits.min), int(limits.max))

    @property
    def bounds(self) -> tuple[float, float]:
        return (self.low - self.zero_point) * self.scale, (self.high - self.zero_point) * self.scale

    def quantize(self, values: Array) -> Array:
        """Return the nearest integers, as floats."""
        steps = np.rint(np.nan_to_num(values) / np.float32(self.scale)) + self.zero_point
        return np.asarray(steps.clip(self.low, self.high))

    def dequantize(self, integers: Array) -> Array:
        return np.asarray((integers.astype(np.float32) - self.zero_point) * np.float32(self.scale))

    def refit(self, values: Array) -> QuantizationGrid:
        """Return a grid that spans `values` if that halves their rounding error, or else `self`.

        A wrong scale would otherwise clip an override, and the next layer would seem wrong too.
        """
        finite = np.nan_to_num(values, posinf=0, neginf=0)
        low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
        # Kernels require a zero point of 0 for more than 8 bits.
        if is_symmetric := self.high - self.low > 255:
            low = -(high := max(high, -low))
        if not (scale := float(np.float32((high - low) / (self.high - self.low)))):
            return self
        zero_point = 0 if is_symmetric else self.low - round(low / scale)
        fitted_grid = self._replace(scale=scale, zero_point=zero_point)
        current_error, fitted_error = (
            np.linalg.norm(grid.dequantize(grid.quantize(finite)) - finite)
            for grid in (self, fitted_grid)
        )
        return fitted_grid if 2 * fitted_error < current_error else self


class Layer(NamedTuple):
    """An intermediate floating-point tensor, and the operation that computes it."""

    name: str
    """Unique in its model, and the same in every run."""
    type_name: str
    kind: LayerKind
    scopes: Sequence[str]
    """The tensor names and module paths that may identify it, most specific first."""
    inputs: Sequence[str]
    """The names of the layers that it reads."""
    precision: str
    """A floating-point dtype's name, or "quantized"."""
    grid: QuantizationGrid | None = None
    """The grid of its output, if that is quantized per tensor."""
    module_path: str = ""
    """For a node of a graph, the PyTorch module that it was exported from, if that is known."""


QUANTIZED = "quantized"
INPUT_TYPE = "input"
"""The type name of a layer that is only the input of a model or a module."""

type LayerHook = Callable[[Layer, Array], Array | None]
"""Receives a layer's dequantized output, and may return the values that later layers read.

The array is never modified afterwards.
"""


class ModelRunner(Protocol):
    name: str
    input_names: list[str]
    is_channels_last: bool
    limitation: str
    """Why some of the model's computation cannot be isolated, or an empty string."""

    def run(self, inputs: ModelInputs, hook: LayerHook) -> dict[str, Array]:
        """Run the model, call `hook` for each layer in order, and return the outputs by name."""

    def run_optimized(self, inputs: ModelInputs) -> dict[str, Array] | None:
        """Return the outputs of the fused or compiled kernels, if `run` uses different ones."""
