"""`log.describe()`: the statistics of every column."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from ..arrays.result import TabularResult
from ..core.catalog import FeatureMapping, Key
from ..core.view import View
from ..errors import UsageError
from ..stats.quantiles import MAX_QUANTILES, compute_distributions, compute_quantiles


@dataclass(frozen=True, repr=False, eq=False)
class Description(TabularResult, FeatureMapping[dict[str, Any]]):
    """For each name: `count`, `nan`, `inf`, `mean`, `std`, `min`, keys like `50%`, and `max`.

    `count` includes NaNs and infinities. The other statistics cover the finite values, or are None.

    >>> tl.load(tl.sample()).describe()["use_def_density"]["nan"]
    87
    """

    log: View
    entries: dict[str, dict[str, Any]]

    def __getitem__(self, name: str) -> dict[str, Any]:
        key = self.log.keys_by_name.get(name)
        return super().__getitem__(name if key is None else self.log.names_by_key[key])

    def to_records(self) -> list[dict[str, Any]]:
        return [{"name": name, **statistics} for name, statistics in self.entries.items()]


def describe(view: View, quantile_levels: Sequence[float]) -> Description:
    if not all(0 <= level <= 1 for level in quantile_levels):
        raise UsageError(f"quantiles must be between 0 and 1, got {list(quantile_levels)}.")
    if len(quantile_levels) > MAX_QUANTILES:
        raise UsageError(
            f"{len(quantile_levels):,} quantiles exceed the limit of {MAX_QUANTILES:,}."
        )
    statistics: dict[str, dict[str, Any]] = {}
    # The value counts of all of a checkpoint's tensors would be about as large as the file.
    for keys in view.group_keys(view.names_by_key):
        statistics |= _compute_statistics(view, keys, quantile_levels)
    return Description(view, statistics)


def _compute_statistics(
    view: View, keys: list[Key], quantile_levels: Sequence[float]
) -> dict[str, dict[str, Any]]:
    names, distributions_by_key = view.names_by_key, compute_distributions(view, keys)
    quantile_values = compute_quantiles(
        view,
        {key: distribution.value_counts for key, distribution in distributions_by_key.items()},
        quantile_levels,
    )
    labels = [f"{100 * level:g}%" for level in quantile_levels]
    statistics = {}
    for key, (summary, _) in distributions_by_key.items():
        low, high = (
            None if bound is None else bound.item() for bound in (summary.min, summary.max)
        )
        statistics[names[key]] = {
            "count": summary.total,
            "nan": summary.nan,
            "inf": summary.extent.inf,
            "mean": summary.mean,
            "std": summary.std,
            "min": low,
            **dict(zip_longest(labels, quantile_values.get(key, []))),
            "max": high,
        }
    return statistics
