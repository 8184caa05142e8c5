"""The runs that measure each layer in isolation, and the output with one layer restored."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from ...arrays.spec import Array
from ...inference.models.runner import ModelInputs, ModelRunner
from ...runtime.progress import ProgressBar
from ..alignment import NameMap
from .activations import Activations, Overrides, record_activations
from .layer_graph import LayerGraph
from .layer_pairing import LayerMatcher, LayerPair, iter_layouts, validate_name_map
from .metrics import PaddingMask, compute_affine_fit_sqnr, compute_sqnr

MAX_PAIRING_ROUNDS = 3
# A pair with a local SQNR below this is paired again, and is checked for compensation.
MIN_CONFIRMED_DB = 20
MIN_COMPENSATION_DB = 6
MIN_AFFINE_FIT_DB = 60


class IsolationExperiment:
    """Construction runs both models, pairs their layers and measures the local errors."""

    def __init__(
        self,
        runners: tuple[ModelRunner, ModelRunner],
        inputs: ModelInputs,
        mask: PaddingMask,
        name_map: NameMap | None,
        progress: ProgressBar,
    ) -> None:
        self.runners, self._inputs, self._progress, self._run_count = runners, inputs, progress, 0
        self.mask = mask
        self.reference, self.other = self._run(0, {}), self._run(1, {})
        validate_name_map(name_map, self.reference, self.other)
        self.optimized_outputs = runners[1].run_optimized(inputs) or self.other.outputs
        self.output_pairs = _pair_outputs(self.reference.outputs, self.other.outputs)
        self.pairs = LayerMatcher(self.reference, self.other, name_map).find_pairs()
        self._isolate_layers()
        # Overrides repair the values after a fault, so more layers may now pair by value.
        for _ in range(MAX_PAIRING_ROUNDS - 1):
            confirmed_pairs = [
                pair for pair in self.pairs if self.local_sqnrs[pair.name] >= MIN_CONFIRMED_DB
            ]
            pairs = LayerMatcher(self.reference, self.isolated, name_map).find_pairs(
                confirmed_pairs
            )
            if pairs == self.pairs:
                break
            self.pairs = pairs
            self._isolate_layers()
        self.folded = self._find_folded_layers()
        self.compensated = self.folded | self._find_compensated_layers()
        if self.compensated:
            self.pairs = [pair for pair in self.pairs if pair.name not in self.compensated]
            self._isolate_layers()

    def compute_output_sqnr(self, outputs: Mapping[str, Array]) -> float:
        """Return the lowest SQNR of the other model's `outputs`, or NaN if none is paired."""
        sqnrs = (
            self._compute_sqnr(pair, self.reference.outputs[pair.name], outputs[pair.other_name])
            for pair in self.output_pairs
        )
        return min(sqnrs, default=math.nan)

    def compute_restored_sqnrs(self, pairs: Sequence[LayerPair]) -> dict[str, float]:
        """Return the output SQNR with each of `pairs`, in turn, computed by the reference."""
        if not (pairs and self.output_pairs):
            return {}
        # One run gives what every reference layer computes from the other model's input.
        overrides = {
            pair.name: partial(_read_other_output, self.other, pair) for pair in self.pairs
        }
        restored_run = self._run(0, overrides, [pair.name for pair in pairs])
        return {
            pair.name: self.compute_output_sqnr(
                self._run(1, _make_overrides(restored_run, [pair]), []).outputs
            )
            for pair in pairs
        }

    def _isolate_layers(self) -> None:
        """Run the other model with every paired output replaced by the reference's."""
        self.isolated = self._run(1, _make_overrides(self.reference, self.pairs))
        self.local_sqnrs = self._measure(self.isolated, self.pairs)

    def _find_folded_layers(self) -> set[str]:
        """Return the normalizations whose scale and offset were moved into the next weights.

        `_find_compensated_layers` misses one if the next layer is faulty too.
        """
        graph, folded_names = LayerGraph(self.reference.layers), set[str]()
        for pair in self.pairs:
            is_doubtful = self.local_sqnrs[pair.name] < MIN_CONFIRMED_DB
            if not is_doubtful or graph.is_in_weighted_chain(graph.layers[pair.name]):
                continue
            next_layers = graph.find_next_paired_layers(pair.name, self.local_sqnrs)
            if next_layers and all(
                graph.is_in_weighted_chain(layer)
                and self.local_sqnrs[layer.name] < MIN_CONFIRMED_DB
                for layer in next_layers
            ):
                sides = self.reference[pair.name], _read_other_output(self.isolated, pair)
                if compute_affine_fit_sqnr(*sides) >= MIN_AFFINE_FIT_DB:
                    folded_names.add(pair.name)
        return folded_names

    def _find_compensated_layers(self) -> set[str]:
        """Return the layers whose difference is undone by the next layer, as in SmoothQuant.

        Overriding a faulty layer helps the next one, but overriding such a layer harms it.
        """
        unconfirmed_pairs = {
            pair.name: pair for pair in self.pairs if self.local_sqnrs[pair.name] < MIN_CONFIRMED_DB
        }
        graph = LayerGraph(self.reference.layers)
        next_names = {
            name: [
                layer.name
                for layer in graph.find_next_paired_layers(name, self.local_sqnrs)
                if layer.name in unconfirmed_pairs
            ]
            for name in unconfirmed_pairs
        }
        if not any(next_names.values()):
            return set()
        confirmed_pairs = [pair for pair in self.pairs if pair.name not in unconfirmed_pairs]
        names = [pair.other_name for pair in unconfirmed_pairs.values()]
        run = self._run(1, _make_overrides(self.reference, confirmed_pairs), names)
        sqnrs = self._measure(run, unconfirmed_pairs.values())
        improved_names = {
            name
            for name in unconfirmed_pairs
            if sqnrs[name] > self.local_sqnrs[name] + MIN_COMPENSATION_DB
        }
        return {
            name
            for name in unconfirmed_pairs.keys() - improved_names
            if improved_names.intersection(next_names[name])
        }

    def _measure(self, run: Activations, pairs: Iterable[LayerPair]) -> dict[str, float]:
        """Return the SQNR of each pair in `run`, or NaN if overrides changed the control flow."""
        return {
            pair.name: self._compute_sqnr(pair, self.reference[pair.name], run[pair.other_name])
            if pair.other_name in run.shapes
            else math.nan
            for pair in pairs
        }

    def _compute_sqnr(self, pair: LayerPair, expected: Array, actual: Array) -> float:
        if actual.shape != pair.other_shape:
            return math.nan
        sides = expected, pair.to_reference_layout(actual)
        return compute_sqnr(*map(self.mask.zero_padding, sides))

    def _run(
        self, side: int, overrides: Overrides, names: Sequence[str] | None = None
    ) -> Activations:
        activations = record_activations(self.runners[side], self._inputs, overrides, names)
        self._run_count += 1
        self._progress.update(self._run_count)
        return activations


def _make_overrides(source: Activations, pairs: Iterable[LayerPair]) -> Overrides:
    """Return overrides for the other model, with the values of a run of the reference."""
    return {
        pair.other_name: partial(_read_reference, source, pair)
        for pair in pairs
        if source.shapes.get(pair.name) == pair.shape
    }


def _read_reference(source: Activations, pair: LayerPair) -> Array:
    return pair.to_other_layout(source[pair.name])


def _read_other_output(source: Activations, pair: LayerPair) -> Array:
    return pair.to_reference_layout(source[pair.other_name])


def _pair_outputs(
    outputs: Mapping[str, Array], other_outputs: Mapping[str, Array]
) -> list[LayerPair]:
    """Pair outputs by name, and the rest in order if they have the same size."""
    pairs, unused_names = [], [name for name in other_outputs if name not in outputs]
    for name, values in outputs.items():
        for other_name in [name] if name in other_outputs else unused_names:
            other = other_outputs[other_name]
            options = {
                pair: compute_sqnr(values, pair.to_reference_layout(other))
                for axes in iter_layouts(values.shape, other.shape)
                if (pair := LayerPair(name, other_name, values.shape, other.shape, axes))
            }
            if options:
                pairs.append(max(options, key=options.__getitem__))
                unused_names = [candidate for candidate in unused_names if candidate != other_name]
                break
    return pairs
