"""The results of `tl.diff`."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

from ...arrays.result import Displayable, TabularResult
from ...arrays.tensor import Tensor
from ...core.catalog import FeatureMapping
from ...core.skipped import SkippedData
from ...core.view import View
from ...frontend import load_frontend
from ...stats.layers import get_statistic_features
from ..alignment import has_execution_order
from ..coverage import Verdict, find_unread_data
from .error_statistics import ElementLocation, ErrorStatistics, Tolerance, compute_differences
from .operands import AlignedViews, Operand
from .rearrangement import Rearrangement
from .suspect import TensorSqnr, find_first_drop, find_outlier


@dataclass(repr=False, eq=False)
class TensorDiff(Displayable, Verdict):
    """One tensor of a `Diff`. It displays both sides and their difference on one color scale.

    `reference`, `other` and `difference` are from the `observation` with the worst error.

    >>> tensor = tl.diff({"x": [1.0, 2.0]}, {"x": [1.0, 2.5]})["x"]
    >>> tensor.to_dict()["max_abs"], tensor.difference.tolist()
    (0.5, [0.0, 0.5])
    """

    name: str
    sides: AlignedViews
    first_observation: int
    rounding_sqnr: float
    errors: ErrorStatistics = field(default_factory=ErrorStatistics)
    saturated: int | None = None
    is_unscaled: bool = False
    """Whether one side appears to be quantized but has no scale."""
    rearrangement: Rearrangement | None = None
    unpaired_reason: str = ""

    @property
    def worst(self) -> ElementLocation | None:
        """The first mismatched NaN or infinity, or else the largest error."""
        return self.errors.first_non_finite or self.errors.max_abs_location

    @property
    def observation(self) -> int:
        """The position in the reference of the observation with the worst error."""
        return self.worst.observation if self.worst else self.first_observation

    @property
    def operands(self) -> tuple[Operand, Operand]:
        """Both sides in that observation."""
        return self.sides.get_operands(self.name, self.observation)

    @property
    def reference(self) -> Tensor:
        """The reference's values, dequantized if they have a scale."""
        return Tensor(self.operands[0].read_array(), self.name)

    @property
    def other(self) -> Tensor:
        """The other side's values, dequantized if they have a scale."""
        return Tensor(self.operands[1].read_array(), self.sides.names[self.name])

    @property
    def difference(self) -> Tensor:
        """`other - reference`."""
        return Tensor(compute_differences(self.reference.array, self.other.array), "difference")

    @property
    def skipped(self) -> list[SkippedData]:
        """The files and observations in which this tensor was not compared."""
        skipped_data = _find_skipped_data(
            (self.sides.reference, self.sides.other), len(self.sides.positions)
        )
        if self.unpaired_reason:
            skipped_data.append(SkippedData("tensor", self.name, self.unpaired_reason))
        return skipped_data

    def to_dict(self) -> dict[str, Any]:
        """Return this tensor's row of `Diff.to_records`.

        >>> tl.diff([1, 2], [1, 5])["tensor"].to_dict()["max_abs_at"]
        (1,)
        """
        errors = self.errors
        metrics: dict[str, Any] = {
            "max_abs": errors.max_abs,
            "max_rel": errors.max_rel if errors.signal or not errors.noise else math.inf,
            "cosine": errors.cosine,
            "sqnr": errors.sqnr,
        }
        if errors.non_finite and not errors.noise:
            # The metrics of the finite values alone would report a perfect match.
            metrics = dict.fromkeys(metrics, math.nan)
        record = {"name": self.name, **metrics, "mismatched": errors.mismatched}
        record |= {"count": errors.count, "non_finite": errors.non_finite}
        record["saturated"] = self.saturated and self.saturated / errors.count
        locations = {"max_abs": errors.max_abs_location, "max_rel": errors.max_rel_location}
        for metric, location in locations.items():
            record[f"{metric}_at"] = location and location.tensor_index
            record[f"{metric}_observation"] = location and location.observation
        return record


@dataclass(frozen=True, repr=False, eq=False)
class Diff(TabularResult, Verdict, FeatureMapping[TensorDiff]):
    """The result of `tl.diff`: a `TensorDiff` for each name, in the reference's order.

    `unpaired` has the reason for each tensor that was not compared in every observation.

    >>> diff = tl.diff({"a": [1.0], "b": [2.0], "c": [3.0]}, {"a": [1.0], "b": [9.0]})
    >>> diff.suspect, diff.matches, diff.unpaired
    ('b', False, {'c': 'only in the reference'})
    """

    logs: tuple[View, View]
    paired: int
    """The number of observations that were compared."""
    tolerance: Tolerance
    entries: dict[str, TensorDiff]
    unpaired: dict[str, str]

    @cached_property
    def summaries(self) -> frozenset[str]:
        """The entries that are summary statistics from `tl.watch`, such as `fc.mean`."""
        return get_statistic_features(self.logs[0]).intersection(self.entries)

    @cached_property
    def layers(self) -> dict[str, TensorDiff]:
        """The entries without the summaries, unless only summaries are mismatched."""
        layers = {name: tensor for name, tensor in self.items() if name not in self.summaries}
        is_mismatched = any(tensor.errors.mismatched for tensor in layers.values())
        return layers if is_mismatched else self.entries

    @cached_property
    def is_ordered(self) -> bool:
        """Whether the tensors are in execution order, unlike weights or sorted keys."""
        return bool(get_statistic_features(self.logs[0])) or has_execution_order(list(self))

    @cached_property
    def suspect(self) -> str | None:
        """The name of the tensor that the evidence singles out as the cause, or None."""
        tensors = list(self.layers.values())
        fused_names = {
            first.name for first, second in pairwise(tensors) if _is_fused(first, second)
        }
        # A mean near 0 can have any SQNR, so a summary counts only for a NaN or an infinity.
        candidates = [
            TensorSqnr(
                tensor.name,
                -math.inf if errors.non_finite else errors.sqnr,
                tensor.rounding_sqnr,
                errors.mismatched > 0,
            )
            for tensor in tensors
            if (errors := tensor.errors).count and not tensor.is_unscaled
            if errors.non_finite or tensor.name not in self.summaries
            if not (self.is_ordered and tensor.name in fused_names)
        ]
        return find_first_drop(candidates) if self.is_ordered else find_outlier(candidates)

    @property
    def matches(self) -> bool:
        """Whether nothing was skipped, and every value is within the tolerance."""
        return not (self.skipped or any(tensor.errors.mismatched for tensor in self.values()))

    @cached_property
    def skipped(self) -> list[SkippedData]:
        """The files, observations and tensors that were not compared."""
        skipped_data = _find_skipped_data(self.logs, self.paired)
        return skipped_data + [SkippedData("tensor", *item) for item in self.unpaired.items()]

    def to_records(self) -> list[dict[str, Any]]:
        """Return a dict for each tensor, with `name`, `max_abs`, `sqnr`, `mismatched` and more.

        >>> round(tl.diff([3.0, 4.0], [3.0, 4.05]).to_records()[0]["sqnr"])
        40
        """
        return [tensor.to_dict() for tensor in self.values()]

    def to_dict(self) -> dict[str, Any]:
        """Return the verdict and the records, as `tensorlog diff --json` prints them.

        >>> tl.diff([1], [1]).to_dict()["matches"]
        True
        """
        counts = {"reference": len(self.logs[0]), "other": len(self.logs[1])}
        return {
            "matches": self.matches,
            "suspect": self.suspect,
            "observations": counts | {"paired": self.paired},
            "tensors": self.to_records(),
            "unpaired": self.unpaired,
            "rearrangements": {
                name: str(tensor.rearrangement)
                for name, tensor in self.items()
                if tensor.rearrangement
            },
        }

    def plot(self, ax: Any = None) -> Any:
        """Plot the SQNR of each tensor on Matplotlib's `ax` or on new axes, and return the axes.

        >>> axes = tl.diff({"a": [1.0], "b": [2.0]}, {"a": [1.001], "b": [3.0]}).plot()
        """
        return load_frontend().plot_result(self, ax)


def _is_fused(tensor: TensorDiff, successor: TensorDiff) -> bool:
    """Return whether only the other side repeats `tensor` in `successor`, as after fusion."""
    first, second = tensor.errors, successor.errors
    is_repeated = (first.count, first.other_signal) == (second.count, second.other_signal)
    is_finite = not first.non_finite
    return is_finite and is_repeated and first.signal != second.signal and bool(first.other_signal)


def _find_skipped_data(views: tuple[View, View], paired_count: int) -> list[SkippedData]:
    skipped_data = find_unread_data(*views)
    for side, view in zip(("reference", "other"), views, strict=True):
        if count := len(view) - paired_count:
            reason = f"{count:,} of its {len(view):,} observations are unpaired"
            skipped_data.append(SkippedData("observations", side, reason))
    return skipped_data
