"""How large each image is likely to be, also where the model leaves that open."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from annc_opt.ir import Graph, Node, Shape, Value, ops
from annc_opt.passes.conv.layer import Layer
from kpgemm._ops.window import Window

# What we assume of a signal, and of an image, whose size nothing in the model gives.
_USUAL = {1: (1024,), 2: (224, 224)}
_USUAL_CHANNELS = 64


class Image(NamedTuple):
    """One of a batch."""

    sides: Shape
    channels: int

    @property
    def pixels(self) -> int:
        return math.prod(self.sides)

    @property
    def size(self) -> int:
        return self.pixels * self.channels


class Estimates:
    """Carries the usual size of an input through the graph's strides and scales."""

    def __init__(self, graph: Graph, layers: Sequence[Layer]) -> None:
        self._is_channels_first = layers[0].is_channels_first
        self._images: dict[Value, Image] = {}
        endings = {layer.result.producer: layer for layer in layers}
        for node in graph.nodes:
            if layer := endings.get(node):
                sides = _slid(layer.window, self.of(layer.x, layer.rank).sides)
                self._images[layer.result] = Image(sides, layer.n)
            elif image := self._passed_on(node):
                for value in filter(None, node.outputs):
                    self._images[value] = self._corrected(image, value)

    def of(self, value: Value, rank: int) -> Image:
        image = self._images.get(value)
        if image and len(image.sides) == rank - 2:
            return image
        return self._corrected(Image(_USUAL[rank - 2], _USUAL_CHANNELS), value)

    def _passed_on(self, node: Node) -> Image | None:
        given = [self._images[value] for value in node.inputs if value in self._images]
        if not given:
            return None
        sides, channels = max(given, key=lambda image: image.size)
        if node.is_a(ops.Concat):
            channels = sum(image.channels for image in given)
        elif pooling := node.means(ops.Pooling):
            window = pooling.op.window
            sides = (
                _slid(window, sides) if window and window.rank == len(sides) else (1,) * len(sides)
            )
        elif (upsample := node.means(ops.Upsample)) and len(upsample.op.scales) == len(sides):
            sides = tuple(a * b for a, b in zip(sides, upsample.op.scales, strict=True))
        return Image(sides, channels)

    def _corrected(self, image: Image, value: Value) -> Image:
        """The guess, with every size that is known put in."""
        shape = value.shape
        if shape is None or len(shape) != len(image.sides) + 2:
            return image
        channels, *known = shape[1:] if self._is_channels_first else (shape[-1], *shape[1:-1])
        sides = tuple(a or b for a, b in zip(known, image.sides, strict=True))
        return Image(sides, channels or image.channels)


def _slid(window: Window, sides: Shape) -> Shape:
    return tuple(max(side, 1) for side in window.output_sizes(sides))
