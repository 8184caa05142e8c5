"""Pairing of the layers of two models: by name, then by value, and then by order and shape."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import batched, product, takewhile
from typing import NamedTuple

import numpy as np

from ...arrays.spec import Array
from ...errors import UsageError
from ...inference.models.runner import Layer, LayerKind
from ..alignment import NameMap, map_name, remove_wrappers
from .activations import Activations
from .layer_graph import LayerGraph
from .metrics import compute_sqnr

SAMPLE_SIZE = 1024
# Values are evidence for a pair from this SQNR on, and overrule structure by this margin.
MIN_VALUE_DB, MIN_MARGIN_DB = 10, 3
MAX_TIE_DB = 0.1
MAX_MATRIX_ROWS = 512
MAX_PREFIX_DEPTH = 3

type Axes = tuple[int, ...]

_TRANSPOSITIONS: dict[int, list[Axes]] = {
    3: [(0, 2, 1), (1, 0, 2)],
    4: [(0, 3, 1, 2), (0, 2, 3, 1), (0, 2, 1, 3)],
    5: [(0, 4, 1, 2, 3), (0, 2, 3, 4, 1)],
}


class LayerPair(NamedTuple):
    """The other's tensor corresponds to the reference's after `.transpose(axes).reshape(shape)`."""

    name: str
    other_name: str
    shape: tuple[int, ...]
    other_shape: tuple[int, ...]
    axes: Axes

    def to_reference_layout(self, values: Array) -> Array:
        return values.transpose(self.axes).reshape(self.shape)

    def to_other_layout(self, values: Array) -> Array:
        transposed_shape = [self.other_shape[axis] for axis in self.axes]
        return values.reshape(transposed_shape).transpose(np.argsort(self.axes).tolist())


def iter_layouts(shape: tuple[int, ...], other_shape: tuple[int, ...]) -> Iterator[Axes]:
    """Yield the transpositions that may map `other_shape` to `shape`, most likely first."""
    identity = tuple(range(len(other_shape)))
    if other_shape == shape:
        yield identity
    for axes in _TRANSPOSITIONS.get(len(other_shape), ()):
        if tuple(other_shape[axis] for axis in axes) == shape:
            yield axes
    if other_shape != shape and math.prod(other_shape) == math.prod(shape):
        yield identity


class LayerMatcher:
    """Finds pairs from one run of each model. `other` may be a run with overridden inputs."""

    def __init__(
        self, reference: Activations, other: Activations, name_map: NameMap | None
    ) -> None:
        self._reference, self._other, self._name_map = reference, other, name_map
        self._graph, self._other_graph = LayerGraph(reference.layers), LayerGraph(other.layers)
        self._samples: dict[tuple[bool, str, Axes], Array] = {}
        self._pairs: dict[str, LayerPair] = {}
        self._other_names: set[str] = set()
        self._layout_counts = Counter[Axes]()

    def find_pairs(self, confirmed_pairs: Iterable[LayerPair] = ()) -> list[LayerPair]:
        """Return `confirmed_pairs` and any others, in the reference's order."""
        for pair in confirmed_pairs:
            self._add_pair(pair)
        self._pair_by_name()
        self._pair_by_value()
        self._pair_by_order()
        return [self._pairs[name] for name in self._reference.layers if name in self._pairs]

    def _pair_by_name(self) -> None:
        layers_by_scope = _index_scopes(self._reference.layers.values(), None)
        other_by_scope = _index_scopes(self._other.layers.values(), self._name_map)
        prefix, other_prefix = _infer_prefixes(layers_by_scope, other_by_scope)

        def find_paired_layer(layer: Layer) -> Layer | None:
            for scope in map(remove_wrappers, layer.scopes):
                # The output of a module is the last tensor that is computed in its scope.
                if layers_by_scope[scope][-1] is not layer:
                    continue
                is_prefixed = scope.startswith(prefix)
                other_scope = other_prefix + scope.removeprefix(prefix) if is_prefixed else scope
                if other_layer := self._find_scope_output(
                    layer, other_by_scope.get(other_scope, [])
                ):
                    return other_layer
            return None

        for layer in self._reference.layers.values():
            if layer.name in self._pairs or not (other_layer := find_paired_layer(layer)):
                continue
            # If a folded BatchNorm module also applies an activation, only its output can pair.
            norm = self._graph.find_batch_norm(layer)
            if norm and not self._other_graph.find_batch_norm(other_layer):
                norm_partner = find_paired_layer(norm)
                if norm_partner and norm_partner.kind in (LayerKind.OTHER, LayerKind.RELU):
                    continue
            self._add_fused_pair(layer, other_layer)

    def _find_scope_output(self, layer: Layer, candidates: Sequence[Layer]) -> Layer | None:
        size = self._reference.get_size(layer.name)
        # A scope may also contain the padding or the transposition before a fused convolution.
        is_named_alike = any(candidate.name == layer.name for candidate in candidates)
        needs_weights = layer.kind is LayerKind.WEIGHTED and not is_named_alike
        if needs_weights and not any(map(self._other_graph.is_in_weighted_chain, candidates)):
            return None
        matching = (
            other for other in reversed(candidates) if self._other.get_size(other.name) == size
        )
        return next(matching, None)

    def _add_fused_pair(self, layer: Layer, other_layer: Layer) -> None:
        """Pair two layers, or the ends of their chains if one side has fused what follows."""
        successors = list(self._graph.iter_successors(layer))
        other_successors = list(self._other_graph.iter_successors(other_layer))
        options = [
            option
            for first, second in product(
                _list_fusion_ends(layer, successors, other_successors),
                _list_fusion_ends(other_layer, other_successors, successors),
            )
            if (option := self._select_layout(first.name, second.name))
        ]
        # Signs show whether a ReLU was applied, even where an earlier fault ruins the values.
        default = max(reversed(options), key=lambda option: self._has_same_signs(option[1]))
        best_option = max(options, key=lambda option: option[0])
        is_overruled = best_option[0] >= max(MIN_VALUE_DB, default[0] + MIN_MARGIN_DB)
        self._add_pair((best_option if is_overruled else default)[1])

    def _pair_by_value(self) -> None:
        """Pair the remaining layers whose values are closer to each other than to any others."""
        sizes = defaultdict[int, tuple[list[Layer], list[Layer]]](lambda: ([], []))
        for side, activations in enumerate((self._reference, self._other)):
            for layer in activations.layers.values():
                sizes[activations.get_size(layer.name)][side].append(layer)
        for layers, other_layers in sizes.values():
            if all(layer.name in self._pairs for layer in layers):
                continue
            if all(other.name in self._other_names for other in other_layers):
                continue
            shapes = dict.fromkeys(self._reference.shapes[layer.name] for layer in layers)
            columns = [
                (other, axes)
                for other in other_layers
                if not _is_followed_by_bias(self._other_graph, other)
                for axes in dict.fromkeys(
                    axes
                    for shape in shapes
                    for axes in iter_layouts(shape, self._other.shapes[other.name])
                )
            ]
            layers = [
                layer
                for layer in layers
                if not (_is_followed_by_bias(self._graph, layer) or self._is_copy_of_paired(layer))
            ]
            if layers and columns:
                self._pair_mutual_best(layers, columns)

    def _is_copy_of_paired(self, layer: Layer) -> bool:
        """Such a copy, as from dropout, could pair upstream of its source and take its error."""
        is_copy = layer.kind is LayerKind.IDENTITY and layer.name not in self._pairs
        return is_copy and any(name in self._pairs for name in layer.inputs)

    def _pair_mutual_best(self, layers: list[Layer], columns: list[tuple[Layer, Axes]]) -> None:
        other_samples = np.array(
            [self._get_sample(other.name, axes, is_other=True) for other, axes in columns]
        )
        is_other_weighted = [self._other_graph.is_in_weighted_chain(other) for other, _ in columns]
        column_maxima, candidates = np.full(len(columns), -np.inf), []
        # The complete matrix would need memory that is quadratic in the number of layers.
        for batch in batched(layers, MAX_MATRIX_ROWS, strict=False):
            samples = np.array([self._get_sample(layer.name) for layer in batch])
            sqnrs = _compute_pairwise_sqnr(samples, other_samples)
            is_weighted = [self._graph.is_in_weighted_chain(layer) for layer in batch]
            # A reshaped copy of an overridden tensor must not take the place of the layer itself.
            sqnrs[np.outer(is_weighted, np.logical_not(is_other_weighted))] = -np.inf
            np.maximum(column_maxima, sqnrs.max(axis=0), out=column_maxima)
            limits = np.maximum(sqnrs.max(axis=1, keepdims=True) - MAX_TIE_DB, MIN_VALUE_DB)
            candidates += [
                (batch[row], column, sqnrs[row, column])
                for row, column in np.argwhere(sqnrs >= limits).tolist()
            ]
        for layer, column, sqnr in candidates:
            if sqnr >= column_maxima[column] - MAX_TIE_DB:
                other, axes = columns[column]
                self._add_pair(self._make_pair(layer.name, other.name, axes))

    def _pair_by_order(self) -> None:
        """Pair the remaining weighted layers where the sequences of their sizes agree."""
        layers = self._graph.find_unpaired_weighted_layers(self._pairs)
        other_layers = [
            other
            for other in self._other_graph.find_unpaired_weighted_layers(self._other_names)
            if not self._other_graph.is_inside_paired_module(other, self._other_names)
        ]
        # An embedding reads no layer. If it was constant-folded, it must not pair with a product.
        keys = [(self._reference.get_size(layer.name), not layer.inputs) for layer in layers]
        other_keys = [
            (self._other.get_size(other.name), not other.inputs) for other in other_layers
        ]
        matcher = SequenceMatcher(None, keys, other_keys, autojunk=False)
        for start, other_start, count in matcher.get_matching_blocks():
            for offset in range(count):
                self._add_fused_pair(layers[start + offset], other_layers[other_start + offset])

    def _select_layout(self, name: str, other_name: str) -> tuple[float, LayerPair] | None:
        """Return the pair with the best layout and its SQNR, or None if the sizes differ."""
        layouts = iter_layouts(self._reference.shapes[name], self._other.shapes[other_name])
        options = [
            (
                compute_sqnr(
                    self._get_sample(name), self._get_sample(other_name, axes, is_other=True)
                ),
                self._make_pair(name, other_name, axes),
            )
            for axes in layouts
        ]
        if not options:
            return None
        best_option = max(options, key=lambda option: option[0])
        if best_option[0] >= MIN_VALUE_DB:
            return best_option
        # Without evidence from the values, assume the layout of most other layers.
        return max(options, key=lambda option: self._layout_counts[option[1].axes])

    def _has_same_signs(self, pair: LayerPair) -> bool:
        other_sample = self._get_sample(pair.other_name, pair.axes, is_other=True)
        return bool((self._get_sample(pair.name).min() < 0) == (other_sample.min() < 0))

    def _make_pair(self, name: str, other_name: str, axes: Axes) -> LayerPair:
        shapes = self._reference.shapes[name], self._other.shapes[other_name]
        return LayerPair(name, other_name, *shapes, axes)

    def _add_pair(self, pair: LayerPair) -> None:
        if pair.name not in self._pairs and pair.other_name not in self._other_names:
            self._pairs[pair.name] = pair
            self._other_names.add(pair.other_name)
            self._layout_counts[pair.axes] += 1

    def _get_sample(self, name: str, axes: Axes = (), *, is_other: bool = False) -> Array:
        if (key := (is_other, name, axes)) not in self._samples:
            values = self._other[name].transpose(axes) if is_other else self._reference[name]
            sample = values.flat[_get_sample_indices(values.size)].astype(np.float64)
            self._samples[key] = np.where(np.abs(sample) < 1e30, sample, 0)
        return self._samples[key]


@lru_cache(maxsize=256)
def _get_sample_indices(size: int) -> Array:
    if size <= SAMPLE_SIZE:
        return np.arange(size)
    return np.random.default_rng(0).integers(size, size=SAMPLE_SIZE)


def _compute_pairwise_sqnr(samples: Array, other_samples: Array) -> Array:
    """Return the SQNR of each row of `other_samples` against each of `samples`, up to 120 dB."""
    signals = np.square(samples).sum(axis=1, keepdims=True)
    noises = signals + np.square(other_samples).sum(axis=1) - 2 * samples @ other_samples.T
    with np.errstate(all="ignore"):
        sqnrs = 10 * np.log10(signals / np.maximum(noises, signals * 1e-12))
    return np.asarray(np.where(signals > 0, sqnrs, -np.inf))


def _is_followed_by_bias(graph: LayerGraph, layer: Layer) -> bool:
    successor = next(graph.iter_successors(layer), None)
    return bool(layer.kind is LayerKind.WEIGHTED and successor and successor.kind is LayerKind.BIAS)


def _list_fusion_ends(
    layer: Layer, successors: Sequence[Layer], other_successors: Sequence[Layer]
) -> list[Layer]:
    """Return `layer`, and the successors that the other side has no separate layer for."""
    other_kinds = {successor.kind for successor in other_successors}
    operations = (successor for successor in successors if successor.kind is not LayerKind.IDENTITY)
    return [layer, *takewhile(lambda successor: successor.kind not in other_kinds, operations)]


def validate_name_map(name_map: NameMap | None, reference: Activations, other: Activations) -> None:
    """Raise unless each entry of a mapping names a layer or a module of both models."""
    if not (isinstance(name_map, Mapping) and name_map):
        return
    scopes, other_scopes = (
        {scope.partition("#")[0] for layer in side.layers.values() for scope in layer.scopes}
        for side in (reference, other)
    )
    scopes = set(map(remove_wrappers, scopes))
    for other_name, name in name_map.items():
        if other_name not in other_scopes:
            raise UsageError(f"name_map has the key {other_name!r}, which is no layer of other.")
        if name is not None and remove_wrappers(str(name)) not in scopes:
            raise UsageError(f"name_map has the value {name!r}, which is no layer of reference.")


def _index_scopes(layers: Iterable[Layer], name_map: NameMap | None) -> dict[str, list[Layer]]:
    """Return the layers of each scope in order. A scope that `name_map` renames has priority."""
    index, renamed_index = defaultdict[str, list[Layer]](list), defaultdict[str, list[Layer]](list)
    for layer in layers:
        for scope in layer.scopes:
            path, separator, call = scope.partition("#")
            target = map_name(path, name_map)
            table = index if target == path else renamed_index
            table[remove_wrappers(target) + separator + call].append(layer)
    return {**index, **renamed_index}


def _infer_prefixes(scopes: Iterable[str], other_scopes: Iterable[str]) -> tuple[str, str]:
    """Return the prefixes, such as "model.", without which the two sides share the most scopes."""

    def list_prefixes(names: set[str]) -> list[str]:
        counts = Counter(
            ".".join(parts[:depth]) + "."
            for parts in (name.split(".") for name in names)
            for depth in range(1, min(MAX_PREFIX_DEPTH + 1, len(parts)))
        )
        return ["", *(prefix for prefix, _ in counts.most_common(MAX_PREFIX_DEPTH))]

    first, second = (
        {
            prefix: {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
            for prefix in list_prefixes(names)
        }
        for names in (set(scopes), set(other_scopes))
    )
    return max(product(first, second), key=lambda pair: len(first[pair[0]] & second[pair[1]]))
