"""The structure of a recorded model, as far as the pairing of layers needs it."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator

from ...inference.models.runner import Layer, LayerKind

_FUSIBLE_KINDS = {LayerKind.BIAS, LayerKind.BATCH_NORM, LayerKind.RELU, LayerKind.IDENTITY}


class LayerGraph:
    """A chain is a sequence such as Conv, BatchNorm, ReLU, which a converter may fuse."""

    def __init__(self, layers: dict[str, Layer]) -> None:
        self.layers = layers
        self._consumers = defaultdict[str, list[Layer]](list)
        for layer in layers.values():
            for name in layer.inputs:
                self._consumers[name].append(layer)
        self._successors = {
            name: consumers[0]
            for name, consumers in self._consumers.items()
            if len(consumers) == len(consumers[0].inputs) == 1
            if consumers[0].kind in _FUSIBLE_KINDS
        }
        self._predecessors = {
            successor.name: layers[name] for name, successor in self._successors.items()
        }

    def iter_successors(self, layer: Layer) -> Iterator[Layer]:
        """Yield the layers that follow `layer` in its chain."""
        while layer.name in self._successors:
            yield (layer := self._successors[layer.name])

    def iter_predecessors(self, layer: Layer) -> Iterator[Layer]:
        """Yield the layers that precede `layer` in its chain, nearest first."""
        while layer.name in self._predecessors:
            yield (layer := self._predecessors[layer.name])

    def find_batch_norm(self, layer: Layer) -> Layer | None:
        """Return the BatchNorm that follows `layer` in its chain."""
        successors = self.iter_successors(layer)
        return next((norm for norm in successors if norm.kind is LayerKind.BATCH_NORM), None)

    def is_in_weighted_chain(self, layer: Layer) -> bool:
        chain = layer, *self.iter_predecessors(layer)
        return any(member.kind is LayerKind.WEIGHTED for member in chain)

    def find_unpaired_weighted_layers(self, paired_names: Container[str]) -> list[Layer]:
        """Return the weighted layers whose chains contain no layer of `paired_names`."""
        return [
            layer
            for layer in self.layers.values()
            if layer.kind is LayerKind.WEIGHTED
            if not any(
                member.name in paired_names for member in (layer, *self.iter_successors(layer))
            )
        ]

    def is_inside_paired_module(self, layer: Layer, paired_names: Container[str]) -> bool:
        """Return whether `layer` is attributed to the module of the next `paired_names` layer.

        A converter does this if it folds part of an activation into a convolution.
        """
        module = layer.scopes[1:2]
        return bool(module) and any(
            next_layer.scopes[1:2] == module and not self.is_in_weighted_chain(next_layer)
            for next_layer in self.find_next_paired_layers(layer.name, paired_names)
        )

    def find_sole_source(self, layer: Layer) -> Layer | None:
        """Return the only input of `layer`, if no other layer reads it."""
        is_sole = len(layer.inputs) == 1 and len(self._consumers[layer.inputs[0]]) == 1
        return self.layers[layer.inputs[0]] if is_sole else None

    def find_next_paired_layers(self, name: str, paired_names: Container[str]) -> list[Layer]:
        """Return the nearest paired layers downstream of layer `name`."""
        reached_layers = self._walk(name, lambda name: self._consumers.get(name, []), paired_names)
        return [layer for layer in reached_layers if layer.name in paired_names]

    def find_unpaired_ancestors(self, name: str, paired_names: Container[str]) -> list[Layer]:
        """Return the layers between layer `name` and the nearest paired layers upstream."""
        reached_layers = self._walk(
            name,
            lambda name: [self.layers[source] for source in self.layers[name].inputs],
            paired_names,
        )
        return [layer for layer in reached_layers if layer.name not in paired_names]

    def _walk(
        self, start: str, get_neighbors: Callable[[str], list[Layer]], stops: Container[str]
    ) -> list[Layer]:
        reached_layers, pending = dict[str, Layer](), [start]
        while pending:
            for layer in get_neighbors(pending.pop()):
                if layer.name not in reached_layers and layer.name not in stops:
                    pending.append(layer.name)
                reached_layers[layer.name] = layer
        return list(reached_layers.values())
