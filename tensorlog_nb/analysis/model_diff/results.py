"""The results of `tl.diff_models`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...arrays.spec import Array
from ...core.skipped import SkippedData
from ...errors import validate_integer
from ...inference.models.runner import QUANTIZED
from ..diff.results import Diff, TensorDiff

# Rounding alone keeps a layer's local SQNR, and a model's output SQNR, above these values.
_ROUNDING_DB = {"float64": 80, "float32": 80, "float16": 40, "bfloat16": 20, QUANTIZED: 20}
# A suspect's restoration removes at least this much of the output's error.
MIN_RESTORATION_DB = 6
MIN_OUTLIER_GAP_DB = 10


def get_precision_sqnr(precision: str) -> float:
    """Return the SQNR below which rounding to `precision` no longer explains an error."""
    return _ROUNDING_DB.get(precision, _ROUNDING_DB[QUANTIZED])


class ChannelError(NamedTuple):
    channel: int
    error_fraction: float
    """The channel's fraction of the layer's squared local error."""
    sqnr: float


@dataclass(repr=False, eq=False, kw_only=True)
class LayerDiff(TensorDiff):
    """One layer of a `ModelDiff`. The inherited attributes describe its cumulative error.

    `local_sqnr` is its SQNR when it receives the reference's input. `restored_sqnr` is the SQNR of
    the model's output when the reference computes this one layer, or None if that was not measured.

    >>> import torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    >>> tl.diff_models(model, model, torch.ones(1, 4))["0"].local_sqnr
    inf
    """

    type_name: str
    module_path: str
    """If the reference is a graph, the PyTorch module that this layer was exported from."""
    fused: Sequence[str]
    """The reference's layers after this one that the other model has fused into it."""
    unpaired_ancestors: Sequence[str]
    """The reference's unpaired layers before this one, whose error `local_sqnr` includes."""
    local_sqnr: float
    restored_sqnr: float | None
    channel_axis: int
    read_local: Callable[[], Array]

    @property
    def worst_channels(self) -> list[ChannelError]:
        """The channels with a finite local error, largest first."""
        expected, actual = self.operands[0].read_array(), self.read_local()
        if not expected.ndim or not math.isfinite(self.local_sqnr):
            return []
        with np.errstate(all="ignore"):
            signal, noise = (
                np.moveaxis(
                    np.nan_to_num(np.ma.filled(values, 0), posinf=0, neginf=0) ** 2,
                    self.channel_axis,
                    0,
                )
                .reshape(expected.shape[self.channel_axis], -1)
                .sum(axis=1)
                for values in (expected.astype(np.float64), actual.astype(np.float64) - expected)
            )
            sqnrs, fractions = 10 * np.log10(signal / noise), noise / noise.sum()
        return [
            ChannelError(channel, float(fractions[channel]), float(sqnrs[channel]))
            for channel in np.argsort(-noise, kind="stable").tolist()
            if noise[channel]
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return this layer's row of `ModelDiff.to_records`.

        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4))
        >>> tl.diff_models(model, model, torch.ones(1, 4))["0"].to_dict()["type"]
        'Linear'
        """
        return {
            "name": self.name,
            "other_name": self.sides.names[self.name],
            "type": self.type_name,
            "module_path": self.module_path,
            "fused": list(self.fused),
            "local_sqnr": self.local_sqnr,
            "restored_sqnr": self.restored_sqnr,
        } | super().to_dict()


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ModelDiff(Diff):
    """The result of `tl.diff_models`: a `LayerDiff` for each paired layer, in execution order.

    `outputs` is a `Diff` of the models' outputs, and `output_sqnr` the lowest SQNR in it.

    >>> import torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    >>> diff = tl.diff_models(model, model, torch.ones(1, 4))
    >>> diff.suspect, diff.output_sqnr, diff.paired_fraction
    (None, inf, 1.0)
    """

    entries: dict[str, LayerDiff]  # type: ignore[assignment]
    model_names: tuple[str, str]
    outputs: Diff
    output_sqnr: float
    layerwise_output_sqnr: float
    """The same when the layers run one by one, without fused or compiled kernels."""
    output_rounding_sqnr: float
    """The output SQNR below which rounding to the layers' dtypes no longer explains the error."""
    paired_fraction: float
    """The fraction of the reference's layers that are paired, alone or fused."""
    limitations: Sequence[SkippedData]

    @cached_property
    def is_ordered(self) -> bool:
        """Always True, since the layers are in execution order."""
        return True

    @cached_property
    def ranked_layers(self) -> list[LayerDiff]:
        """The layers with a local error, worst first."""
        layers = (layer for layer in self.entries.values() if layer.local_sqnr < math.inf)
        return sorted(layers, key=lambda layer: layer.local_sqnr)

    @cached_property
    def is_degraded(self) -> bool:
        """Whether the output's error is larger than rounding to the layers' dtypes explains."""
        return self.output_sqnr < self.output_rounding_sqnr

    @cached_property
    def divergent_layers(self) -> list[LayerDiff]:
        """The layers whose local SQNR is below the limit for rounding, worst first."""
        return [layer for layer in self.ranked_layers if layer.local_sqnr < layer.rounding_sqnr]

    @cached_property
    def suspect(self) -> str | None:
        """The name of `dominant_layer`, unless an unpaired layer before it may be the cause."""
        layer = self.dominant_layer
        return None if layer is None or layer.unpaired_ancestors else layer.name

    @cached_property
    def dominant_layer(self) -> LayerDiff | None:
        """The layer that is far worse than all others and causes most of the output's error."""
        if not self.ranked_layers:
            return None
        worst_layer, *other_layers = self.ranked_layers
        if worst_layer.local_sqnr >= worst_layer.rounding_sqnr or worst_layer.restored_sqnr is None:
            return None
        is_outlier = (
            not other_layers
            or other_layers[0].local_sqnr > worst_layer.local_sqnr + MIN_OUTLIER_GAP_DB
        )
        is_cause = worst_layer.restored_sqnr > self.layerwise_output_sqnr + MIN_RESTORATION_DB
        return worst_layer if is_outlier and is_cause else None

    @property
    def matches(self) -> bool:
        """Whether nothing was skipped, and every layer and output is within the tolerance."""
        return super().matches and self.outputs.matches

    @cached_property
    def skipped(self) -> list[SkippedData]:
        """The outputs and layers that were not paired, or could not be isolated."""
        layers = (SkippedData("layer", *item) for item in self.unpaired.items())
        return [*self.limitations, *self.outputs.skipped, *layers]

    def rank_layers(self, count: int = 10) -> list[dict[str, Any]]:
        """Return the records of the `count` layers with the largest local error, worst first.

        >>> import torch
        >>> model, other = (torch.nn.Sequential(torch.nn.Linear(4, 4)) for _ in range(2))
        >>> tl.diff_models(model, other, torch.ones(1, 4)).rank_layers(1)[0]["name"]
        '0'
        """
        validate_integer("count", count, 0)
        return [layer.to_dict() for layer in self.ranked_layers[:count]]

    def to_dict(self) -> dict[str, Any]:
        """Return the verdict and the records, as `tensorlog diff-models --json` prints them.

        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4))
        >>> tl.diff_models(model, model, torch.ones(1, 4)).to_dict()["matches"]
        True
        """
        return {
            "matches": self.matches,
            "suspect": self.suspect,
            "is_degraded": self.is_degraded,
            "output_sqnr": self.output_sqnr,
            "paired_fraction": self.paired_fraction,
            "outputs": self.outputs.to_records(),
            "tensors": self.to_records(),
            "unpaired": self.unpaired,
        }
