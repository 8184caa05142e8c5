"""`log.vocab()`: the bucket edges with which ml-compiler-opt normalizes features."""

from collections.abc import Iterable
from dataclasses import dataclass
from os import PathLike
from typing import Any, NamedTuple

import numpy as np

from ...arrays.extent import Extent
from ...arrays.result import TabularResult
from ...arrays.spec import Array
from ...core.advisors import get_roles
from ...core.catalog import FeatureMapping, Key
from ...core.view import View
from ...errors import UsageError, validate_integer
from ...formats.buckets import read_buckets, write_buckets
from ...query.ranges import cast_bounds
from ...stats.cells import fold_columns
from ...stats.distinct import find_distinct_neighbors
from ...stats.quantiles import MAX_QUANTILES, compute_distributions, find_quantile_neighbors
from ...storage.streams import expand_user_path
from ...text_formatting import truncate_text


@dataclass(frozen=True, repr=False, eq=False)
class Vocabulary(TabularResult, FeatureMapping[Array]):
    """The bucket edges of each feature that has a finite value, as `log.vocab()` returns.

    >>> tl.load(tl.sample("inline")).vocab(3)["callee_users"].tolist()
    [2.0, 4.0, 8.0]
    """

    log: View
    entries: dict[str, Array]
    extents: dict[str, Extent]
    """The extent of every requested feature."""
    unique: bool
    is_partial: bool
    """Whether the features were selected by name."""

    def save(self, path: str | PathLike[str]) -> None:
        """Write a `FEATURE.buckets` file for each feature into the directory `path`.

        They replace all older .buckets files there, or only their own if the features were selected
        by name. If `path` ends in .html, a report is written instead.

        >>> log = tl.load(tl.sample("inline"))
        >>> log.vocab().save("vocab")
        >>> log.check_vocab("vocab").missing
        []
        """
        if expand_user_path(path).suffix.lower() in (".html", ".htm"):
            super().save(path)
        else:
            write_buckets(self.entries, path, self.extents if self.is_partial else None)

    def to_records(self) -> list[dict[str, Any]]:
        """Return a dict for each feature: `name`, `edges`, `nan`, `inf` and `wasted`.

        >>> tl.load(tl.sample()).vocab(5, features="progress").to_records()[0]["wasted"]
        0
        """
        return [
            {"name": name, "nan": self.extents[name].nan, "inf": self.extents[name].inf}
            | {"wasted": count_wasted_edges(edges), "edges": edges.tolist()}
            for name, edges in self.entries.items()
        ]


def build_vocabulary(
    view: View, buckets: int, features: Iterable[str] | None, *, skip_masked: bool, unique: bool
) -> Vocabulary:
    validate_integer("buckets", buckets, 2, MAX_QUANTILES)
    keys = {name: view.get_key(name) for name in _resolve_feature_names(view, features)}
    view = view if skip_masked else include_masked_cells(view)
    distributions_by_key = compute_distributions(view, keys.values())
    value_counts = {
        key: distribution.value_counts for key, distribution in distributions_by_key.items()
    }
    neighbors = (find_distinct_neighbors if unique else find_quantile_neighbors)(
        view, value_counts, np.linspace(0, 1, buckets)
    )
    edges = {name: _interpolate(*neighbors[key]) for name, key in keys.items() if key in neighbors}
    extents = {name: distributions_by_key[key].summary.extent for name, key in keys.items()}
    return Vocabulary(view, edges, extents, unique, features is not None)


def _resolve_feature_names(view: View, features: Any) -> list[str]:
    if features is None:
        return get_bucketed_features(view)
    is_collection = isinstance(features, Iterable) and not isinstance(features, str)
    names = list(features) if is_collection else [features]
    if not all(isinstance(name, str) for name in names):
        raise UsageError(
            f"features must be a name or a list of names, not {truncate_text(repr(features))}.",
            "To set the number of edges, pass buckets=N.",
        )
    return names


def get_bucketed_features(view: View) -> list[str]:
    """Return the features for which ml-compiler-opt builds a vocabulary."""
    unbucketed_names = {
        name for advisor in get_roles(view).advisors for name in advisor.unbucketed_features
    }
    return [
        name
        for name, spec in view.features.items()
        if not (name in unbucketed_names or spec.is_text)
    ]


def include_masked_cells(view: View) -> View:
    return view.with_roles({"mask": None})


def count_wasted_edges(edges: Array) -> int:
    """Count the edges that are duplicates or NaN, and so separate no values."""
    return len(edges) - len(np.unique(edges[~np.isnan(edges)]))


def _interpolate(low: Array, high: Array, fraction: Array) -> Array:
    """Interpolate exactly as NumPy does, except where `high - low` would overflow."""
    with np.errstate(over="ignore", invalid="ignore"):
        gap = (high - low).astype(np.float64)
        edges = np.where(fraction < 0.5, low + gap * fraction, high - gap * (1 - fraction))
    overflows = (gap < 0) | np.isinf(gap)
    return np.asarray(np.where(overflows, low * (1 - fraction) + high * fraction, edges))


class FeatureFit(NamedTuple):
    """How the values of one feature fit its edges."""

    name: str
    edges: int
    wasted: int
    values: int
    below: int
    above: int
    """`below` and `above` count the values outside the first and last edges."""
    nan: int


@dataclass(frozen=True, repr=False, eq=False)
class VocabularyFit(TabularResult):
    """How a vocabulary fits a log, as returned by `log.check_vocab`.

    >>> log = tl.load(tl.sample("inline"))
    >>> fit = log.check_vocab(log[:10].vocab(features="callee_users"))
    >>> fit.features[0].above > 0, "threshold" in fit.missing
    (True, True)
    """

    log: View
    directory: str
    features: list[FeatureFit]
    missing: list[str]
    """Features that training reads, but which have no file."""
    unused: list[str]
    """Files for which the log has no feature."""

    def to_records(self) -> list[dict[str, Any]]:
        """Return a dict for each of the `features`.

        >>> log = tl.load(tl.sample())
        >>> log.check_vocab(log.vocab(10)).to_records()[0]["edges"]
        10
        """
        return [feature._asdict() for feature in self.features]

    def to_dict(self) -> dict[str, Any]:
        """Return the records as `features`, with the `missing` and `unused` names.

        >>> log = tl.load(tl.sample())
        >>> log.check_vocab(log.vocab(10)).to_dict()["unused"]
        []
        """
        return {"features": self.to_records(), "missing": self.missing, "unused": self.unused}


def check_vocabulary(
    view: View, vocabulary: str | PathLike[str] | Vocabulary, *, skip_masked: bool
) -> VocabularyFit:
    edges, directory = (
        (vocabulary, "")
        if isinstance(vocabulary, Vocabulary)
        else (read_buckets(vocabulary), vocabulary)
    )
    view = view if skip_masked else include_masked_cells(view)
    keys = {name: key for name, key in view.keys_by_name.items() if name in edges}
    bounds = {
        key: _get_edge_bounds(edges[name], view.specs[key].dtype) for name, key in keys.items()
    }

    def count_values(key: Key, values: Array) -> Array:
        flags = values < bounds[key][0], values > bounds[key][1], values != values
        return np.array([values.size, *map(np.count_nonzero, flags)])

    counts = fold_columns(view, dict.fromkeys(bounds, np.zeros(4, np.int64)), count_values, np.add)
    feature_fits = [
        FeatureFit(name, len(edges[name]), count_wasted_edges(edges[name]), *counts[key].tolist())
        for name, key in keys.items()
    ]
    untrained_names = {
        name for advisor in get_roles(view).advisors for name in advisor.untrained_features
    }
    outputs = {name for module in view.modules for name in module.details.policy_outputs}
    # A model reads neither its own outputs nor the columns that the user added.
    exempt_names = {*edges, *untrained_names, *outputs, *view.added_keys}
    missing_names = [name for name in get_bucketed_features(view) if name not in exempt_names]
    unused_names = [name for name in edges if name not in keys]
    return VocabularyFit(view, str(directory), feature_fits, missing_names, unused_names)


def _get_edge_bounds(edges: Array, dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """Return the first and last edge in `dtype`. With none, every value is outside."""
    numbers = edges[~np.isnan(edges)].tolist()
    return cast_bounds(dtype, min(numbers, default=np.inf), max(numbers, default=np.inf))
