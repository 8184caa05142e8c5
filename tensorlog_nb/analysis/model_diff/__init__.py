"""`tl.diff_models`: the layers that cause the error of a quantized or exported model."""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from ...arrays.slabs import iter_flat_slabs
from ...arrays.spec import Array, FeatureInfo
from ...core.skipped import SkippedData
from ...formats.checkpoints.entries import TensorEntry
from ...inference.models import create_runner
from ...inference.models.runner import INPUT_TYPE, Layer, LayerKind, ModelInputs, ModelRunner
from ...runtime.progress import ProgressBar
from ..alignment import NameMap
from ..diff import Diff, Tolerance, diff_inputs
from ..diff.accumulation import compare_operands
from ..diff.inputs import build_memory_view
from ..diff.operands import AlignedViews
from .activations import Activations
from .isolation import IsolationExperiment
from .layer_graph import LayerGraph
from .layer_pairing import LayerPair
from .metrics import PaddingMask
from .results import LayerDiff, ModelDiff, get_precision_sqnr

__all__ = ["LayerDiff", "ModelDiff", "diff_models"]

MASK_INPUT = "attention_mask"
RESTORED_LAYER_COUNT = 3
MAX_KERNEL_LOSS_DB = 3


def diff_models(
    reference: Any, other: Any, inputs: Any, mask: Any, name_map: NameMap | None
) -> ModelDiff:
    runners = create_runner(reference, "reference"), create_runner(other, "other")
    if not isinstance(inputs, Mapping):
        inputs = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    padding = PaddingMask(_find_default_mask(runners, inputs) if mask is None else mask)
    with ProgressBar("Running the models", None, unit="run") as progress:
        experiment = IsolationExperiment(runners, inputs, padding, name_map, progress)
        if mask is not None:
            outputs = experiment.reference.outputs.values()
            shapes = *experiment.reference.shapes.values(), *(values.shape for values in outputs)
            padding.validate_shapes(shapes)
        local_sqnrs = experiment.local_sqnrs
        inexact_pairs = [pair for pair in experiment.pairs if local_sqnrs[pair.name] < math.inf]
        inexact_pairs.sort(key=lambda pair: local_sqnrs[pair.name])
        restored_sqnrs = experiment.compute_restored_sqnrs(inexact_pairs[:RESTORED_LAYER_COUNT])
    builder = _ResultBuilder(experiment)
    sides = builder.build_views()
    unpaired_reasons, paired_fraction = builder.find_unpaired_layers()
    layers = builder.build_layers(
        sides, restored_sqnrs, unpaired_reasons.keys() - experiment.folded
    )
    limitations = [
        SkippedData("layer", runner.name, runner.limitation)
        for runner in runners
        if runner.limitation
    ]
    limitations += [
        SkippedData("layer", name, "not isolated, since the control flow depends on the values")
        for name, layer in layers.items()
        if math.isnan(layer.local_sqnr)
    ]
    output_sqnr, layerwise_sqnr = map(
        experiment.compute_output_sqnr, (experiment.optimized_outputs, experiment.other.outputs)
    )
    if output_sqnr < min(layerwise_sqnr - MAX_KERNEL_LOSS_DB, get_precision_sqnr("float32")):
        reason = (
            "its fused or compiled kernels cannot be isolated, and lower the output's SQNR "
            f"from {layerwise_sqnr:.1f} to {output_sqnr:.1f} dB"
        )
        limitations.append(SkippedData("layer", runners[1].name, reason))
    return ModelDiff(
        (sides.reference, sides.other),
        1,
        Tolerance(),
        entries=layers,
        unpaired=unpaired_reasons,
        model_names=(runners[0].name, runners[1].name),
        outputs=builder.diff_outputs(),
        output_sqnr=output_sqnr,
        layerwise_output_sqnr=layerwise_sqnr,
        output_rounding_sqnr=builder.get_output_rounding_sqnr(),
        paired_fraction=paired_fraction,
        limitations=limitations,
    )


def _find_default_mask(runners: Sequence[ModelRunner], inputs: ModelInputs) -> Any:
    for runner in runners:
        named_inputs = (
            inputs
            if isinstance(inputs, Mapping)
            else dict(zip(runner.input_names, inputs, strict=False))
        )
        if getattr(named_inputs.get(MASK_INPUT), "ndim", None) == 2:
            return named_inputs[MASK_INPUT]
    return None


class _ResultBuilder:
    def __init__(self, experiment: IsolationExperiment) -> None:
        self._experiment = experiment
        self._graph = LayerGraph(experiment.reference.layers)
        self._other_graph = LayerGraph(experiment.other.layers)
        self._names = {pair.name for pair in experiment.pairs}
        self._other_names = {pair.other_name for pair in experiment.pairs}
        self._groups = {pair: self._find_fused_group(pair) for pair in experiment.pairs}

    def build_views(self) -> AlignedViews:
        """Return the cumulative outputs of the paired layers, in the reference's layout."""
        experiment, views = self._experiment, []
        for side, activations in enumerate((experiment.reference, experiment.other)):
            entries, infos = [], {}
            for pair, group in self._groups.items():
                layer = activations.layers[pair.other_name if side else pair.name]
                name = layer.name if side else group[0].name
                read = self._make_reader(activations, pair, is_other=bool(side))
                dtype = activations.dtypes[layer.name]
                entries.append(TensorEntry(name, dtype, pair.shape, partial(_iter_slabs, read)))
                if layer.precision != dtype.name:
                    infos[name] = FeatureInfo(layer.precision)
            views.append(build_memory_view(entries, infos))
        names = {group[0].name: pair.other_name for pair, group in self._groups.items()}
        return AlignedViews(views[0], views[1], np.arange(1), np.arange(1), names)

    def build_layers(
        self, sides: AlignedViews, restored_sqnrs: Mapping[str, float], unpaired: Container[str]
    ) -> dict[str, LayerDiff]:
        experiment, layers = self._experiment, {}
        for pair, (layer, *fused_layers) in self._groups.items():
            operands = sides.get_operands(layer.name, 0)
            is_channels_first = len(pair.shape) > 3 or "Conv1d" in layer.type_name
            ancestors = self._graph.find_unpaired_ancestors(pair.name, self._names)
            layers[layer.name] = LayerDiff(
                layer.name,
                sides,
                0,
                self._get_rounding_sqnr(pair),
                compare_operands(*operands, sides.positions, sides.positions, Tolerance())[0],
                self._count_saturated_values(pair),
                type_name=layer.type_name,
                module_path=layer.module_path,
                fused=[
                    member.name for member in fused_layers if member.kind is not LayerKind.IDENTITY
                ],
                unpaired_ancestors=[member.name for member in ancestors if member.name in unpaired],
                local_sqnr=experiment.local_sqnrs[pair.name],
                restored_sqnr=restored_sqnrs.get(pair.name),
                channel_axis=1
                if is_channels_first and not experiment.runners[0].is_channels_last
                else -1,
                read_local=self._make_reader(experiment.isolated, pair, is_other=True),
            )
        return layers

    def find_unpaired_layers(self) -> tuple[dict[str, str], float]:
        """Return the reason for each unpaired layer, and the fraction of layers that are paired."""
        covered_names = {layer.name for group in self._groups.values() for layer in group}
        names = [
            name
            for name, layer in self._graph.layers.items()
            if layer.kind is not LayerKind.IDENTITY and layer.type_name != INPUT_TYPE
        ]
        unpaired_reasons = {
            name: "differs, but the next layer compensates for it"
            if name in self._experiment.compensated
            else "no counterpart; its error counts toward the next paired layer"
            for name in names
            if name not in covered_names
        }
        paired_fraction = 1 - len(unpaired_reasons) / len(names) if names else 0
        fused_layers = {
            layer.name
            for pair, group in self._groups.items()
            if group[0].kind is LayerKind.WEIGHTED
            for layer in self._find_hidden_weighted_layers(pair)
        }
        for layer in self._other_graph.find_unpaired_weighted_layers(
            self._other_names | fused_layers
        ):
            unpaired_reasons.setdefault(layer.name, "only in the other model")
        return unpaired_reasons, paired_fraction

    def diff_outputs(self) -> Diff:
        experiment = self._experiment
        outputs, other_outputs = experiment.reference.outputs, dict(experiment.optimized_outputs)
        paired_outputs = {
            pair.name: pair.to_reference_layout(other_outputs.pop(pair.other_name))
            for pair in experiment.output_pairs
        }
        first, second = (
            {name: experiment.mask.apply(values) for name, values in side.items()}
            for side in (outputs, paired_outputs | other_outputs)
        )
        return diff_inputs(first, second, Tolerance())

    def get_output_rounding_sqnr(self) -> float:
        layers = *self._graph.layers.values(), *self._other_graph.layers.values()
        precisions = {layer.precision for layer in layers} or {"float32"}
        return min(map(get_precision_sqnr, precisions))

    def _find_fused_group(self, pair: LayerPair) -> list[Layer]:
        """Return the reference's layers that `pair` covers. The first one names the pair."""
        layer = self._graph.layers[pair.name]
        predecessors = list(self._graph.iter_predecessors(layer))
        # A converter may also fold an activation other than ReLU into the layer before it.
        source = None if predecessors else self._graph.find_sole_source(layer)
        if source and layer.kind is LayerKind.OTHER and self._find_hidden_weighted_layers(pair):
            predecessors = [source, *self._graph.iter_predecessors(source)]
        unpaired_layers = takewhile(
            lambda member: member.name not in self._names and member.type_name != INPUT_TYPE,
            predecessors,
        )
        return [*reversed(list(unpaired_layers)), layer]

    def _find_hidden_weighted_layers(self, pair: LayerPair) -> list[Layer]:
        """Return the other model's unpaired weighted layers whose error `pair` includes."""
        graph = self._other_graph
        if graph.is_in_weighted_chain(graph.layers[pair.other_name]):
            return []
        ancestors = graph.find_unpaired_ancestors(pair.other_name, self._other_names)
        return [layer for layer in ancestors if layer.kind is LayerKind.WEIGHTED]

    def _get_rounding_sqnr(self, pair: LayerPair) -> float:
        sides = (
            (self._graph, pair.name, self._names),
            (self._other_graph, pair.other_name, self._other_names),
        )
        return min(
            get_precision_sqnr(layer.precision)
            for graph, name, paired_names in sides
            for layer in (graph.layers[name], *graph.find_unpaired_ancestors(name, paired_names))
        )

    def _count_saturated_values(self, pair: LayerPair) -> int | None:
        """Count the reference's values that lie outside the other layer's quantized range."""
        if (grid := self._other_graph.layers[pair.other_name].grid) is None:
            return None
        values = self._experiment.mask.zero_padding(self._experiment.reference[pair.name])
        low, high = grid.bounds
        return int(
            np.count_nonzero((values < low - grid.scale / 2) | (values > high + grid.scale / 2))
        )

    def _make_reader(
        self, activations: Activations, pair: LayerPair, *, is_other: bool
    ) -> Callable[[], Array]:
        return partial(_read_layer, activations, pair, self._experiment.mask, is_other=is_other)


def _read_layer(
    activations: Activations, pair: LayerPair, mask: PaddingMask, *, is_other: bool
) -> Array:
    if is_other:
        return mask.apply(pair.to_reference_layout(activations[pair.other_name]))
    return mask.apply(activations[pair.name])


def _iter_slabs(read: Callable[[], Array]) -> Iterator[Array]:
    return iter_flat_slabs(read().ravel())
