"""Tensors that a log stores as statistics, as `tl.watch` writes them.

The tensor `fc` is stored as the features `fc.rms`, `fc.mean` and so on, and its gradient is the
tensor `fc.grad`. They are recognized by name alone, so they survive every format.
"""

from typing import NamedTuple

import numpy as np

from ..arrays.spec import Array
from ..core.index_columns import LOSS, STEP, has_scalar_feature
from ..core.scalar_table import find_positions_with, read_scalar_table
from ..core.trail import Recorder
from ..core.view import View, cache_per_view

GRADIENT_SUFFIX = ".grad"
CLASH_SUFFIX = "()"
"""Appended to a statistic's feature name if a module, parameter or buffer has that name."""


class TensorStatistics(NamedTuple):
    """The statistics of one tensor. As in NumPy, NaN and infinity propagate to the first four."""

    rms: float
    mean: float
    min: float
    max: float
    nans: int
    infs: int


STATISTIC_SUFFIXES = ("rms", "mean", "min", "max", "nans", "infs")
"""The stored names of the fields of `TensorStatistics`."""


class TensorGroups(NamedTuple):
    """Indices into `get_summarized_tensors`, each list in the order of the forward pass."""

    outputs: list[int]
    """Includes the inputs of the model."""
    output_gradients: list[int]
    parameter_gradients: list[int]
    state: list[int]
    """Parameters and buffers."""


def get_statistic_names(tensor: str) -> list[str]:
    return [f"{tensor}.{suffix}" for suffix in STATISTIC_SUFFIXES]


@cache_per_view
def get_features_by_tensor(view: View) -> dict[str, list[str]]:
    """Return the names of the six features of each summarized tensor, in execution order."""
    specs, features_by_tensor = view.specs, {}
    for feature in view.features:
        tensor, dot, suffix = feature.rpartition(".")
        if dot and suffix.removesuffix(CLASH_SUFFIX) == "rms":
            names = [
                name + CLASH_SUFFIX if name + CLASH_SUFFIX in specs else name
                for name in get_statistic_names(tensor)
            ]
            if all(has_scalar_feature(view, name) for name in names):
                features_by_tensor[tensor] = names
    return features_by_tensor


@cache_per_view
def get_summarized_tensors(view: View) -> list[str]:
    return list(get_features_by_tensor(view))


@cache_per_view
def get_statistic_features(view: View) -> frozenset[str]:
    return frozenset(name for names in get_features_by_tensor(view).values() for name in names)


def get_plain_features(view: View) -> list[str]:
    """Return the features that are not statistics of a tensor."""
    statistic_features = get_statistic_features(view)
    return [name for name in view.features if name not in statistic_features]


@cache_per_view
def group_tensors(view: View) -> TensorGroups:
    numbers = {name: number for number, name in enumerate(get_summarized_tensors(view))}
    details = [module.details for module in view.modules] if numbers else []
    state = {name for entry in details for name in (*entry.parameters, *entry.buffers)}
    gradients = {n.removesuffix(GRADIENT_SUFFIX): n for n in numbers if n.endswith(GRADIENT_SUFFIX)}
    outputs = [name for name in numbers if not (name in state or name.endswith(GRADIENT_SUFFIX))]
    output_gradients = [gradients.pop(name) for name in outputs if name in gradients]
    order_by_module: dict[str, int] = {}
    for name in outputs:
        order_by_module.setdefault(name.partition(":")[0], numbers[name])

    def get_forward_order(name: str) -> int:
        """Return the order of the innermost enclosing module that has an output."""
        while name and name not in order_by_module:
            name = name.rpartition(".")[0]
        return order_by_module.get(name, -1)

    groups = (
        outputs,
        output_gradients,
        sorted(gradients.values(), key=get_forward_order),
        sorted(filter(state.__contains__, numbers), key=get_forward_order),
    )
    return TensorGroups(*([numbers[name] for name in group] for group in groups))


@cache_per_view
def find_sampled_positions(view: View) -> Array:
    """Return the positions of the observations that have statistics."""
    return find_positions_with(view, get_feature_names(view, "rms"))


def get_feature_names(view: View, statistic: str) -> list[str]:
    """Return the feature that stores `statistic` for each summarized tensor."""
    index = STATISTIC_SUFFIXES.index(statistic)
    return [names[index] for names in get_features_by_tensor(view).values()]


def read_statistic_table(view: View, statistic: str, tensors: list[int] | None = None) -> Array:
    """Return a masked matrix with a row per tensor and a column per sampled position."""
    names = get_feature_names(view, statistic)
    names = names if tensors is None else [names[number] for number in tensors]
    positions = find_sampled_positions(view)
    is_watch_log = all(m.details.recorder == Recorder.WATCH for m in view.metadata.modules)
    if not (is_watch_log and statistic in ("nans", "infs")):
        return read_scalar_table(view[positions], names)
    # tl.watch's counts are zero wherever the RMS is finite, which saves two passes over the file.
    rms = read_rms_table(view)[slice(None) if tensors is None else tensors]
    columns = np.flatnonzero(~np.isfinite(np.ma.filled(rms, 0)).all(0))
    counts: Array = np.ma.MaskedArray(np.zeros(rms.shape), np.ma.getmaskarray(rms).copy())
    counts[:, columns] = read_scalar_table(view[positions[columns]], names)
    return counts


@cache_per_view
def read_rms_table(view: View) -> Array:
    return read_statistic_table(view, "rms")


@cache_per_view
def read_losses(view: View) -> Array | None:
    """Return the loss at each position, masked where missing, or None unless a training log."""
    is_training_log = has_scalar_feature(view, STEP, "iu") or get_summarized_tensors(view)
    if not (is_training_log and has_scalar_feature(view, LOSS, "f")):
        return None
    return np.ma.asarray(view.get_column(LOSS), np.float64).reshape(len(view))
