"""Shapes with a number for every size, for estimates. A pass must never rely on one."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from annc_opt.ir import Constant, Node, Shape, Value, View, ops
from annc_opt.ir.symbolic import shapes
from annc_opt.ir.symbolic.inference import Inference
from annc_opt.ir.symbolic.known import Record
from kpgemm.shared.ops.pool import Pool
from kpgemm.shared.ops.window import Window

_MOST_SCALE = 1e6


class Image(NamedTuple):
    """The size of one image, without the batch axis."""

    sides: Shape
    channels: int

    @property
    def pixels(self) -> int:
        return math.prod(self.sides)

    @property
    def size(self) -> int:
        return self.pixels * self.channels


class Guesses(Inference):
    """Infers the shapes of one request, and guesses each size that the model leaves open.

    A free batch axis counts as one. `usual` gives the size of any other, from the tensor's rank.
    """

    def __init__(self, view: View, usual: Callable[[int], int]) -> None:
        super().__init__(view)
        self._runs_every_node = False  # numbers need no equations
        self._is_channels_first = view.format == "onnx"
        self._usual = usual
        self.channels_last: set[Value] = set()  # images that are so, against their format's rule

    def shape(self, value: Value | None) -> Shape:
        """Empty if not even the rank is known."""
        shape = self._record(value).shape if value else None
        return tuple(size for size in shape or () if isinstance(size, int))

    def image(self, value: Value, rank: int) -> Image:
        """`rank` counts only where the value has none that an image can have."""
        rank = value.rank if value.rank in (3, 4) else rank
        # Most models state these sizes, and then nothing has to be inferred.
        shape = (1, *filter(None, (value.shape or ())[1:]))
        if len(shape) != rank or value.rank != rank:
            shape = self.shape(value)
        if len(shape) != rank or min(shape) < 1:
            shape = self._usual_shape(rank)
        if self._is_channels_first and value not in self.channels_last:
            return Image(shape[2:], shape[1])
        return Image(shape[1:-1], shape[-1])

    def positions(self, value: Value | None) -> int:
        """The pixels of all the images in a batch."""
        shape = self.shape(value)
        return math.prod(shape[:1] + shape[2:] if self._is_channels_first else shape[:-1])

    def _usual_shape(self, rank: int) -> Shape:
        return (1, *[self._usual(rank)] * (rank - 1))

    def _completed(self, value: Value, shape: shapes.Partial | None, dtype: str | None) -> Record:
        """Give each size that has no number that of the op's input, or else a usual one."""
        like = self._like_input(value.producer)
        found = super()._completed(value, shape, dtype).shape
        if found is None:
            return super()._completed(value, like or None, dtype)
        if len(like) != len(found):
            like = self._usual_shape(len(found))
        sizes = [a if isinstance(a, int) else b for a, b in zip(found, like, strict=False)]
        return super()._completed(value, sizes, dtype)

    def _like_input(self, node: Node | None) -> Shape:
        """The shape of a node's input, shrunk by its strides or enlarged by its scales."""
        if node and node.is_a(ops.Range):  # it counts positions, not the batch
            return (self._usual(1),)
        if node is None or (x := data_input(node)) not in self._records:
            return ()
        sizes, first = list(self.shape(x)), 2 if self._is_channels_first else 1
        match node.meaning:
            case ops.TransposedConvolution(strides=strides):
                for axis, stride in zip(range(first, len(sizes)), strides, strict=False):
                    sizes[axis] *= max(stride, 1)
            case (
                ops.Convolution(strides=strides)
                | ops.Pooling(op=Pool(window=Window(strides=strides)))
            ):
                for axis, stride in zip(range(first, len(sizes)), strides, strict=False):
                    sizes[axis] = -(-sizes[axis] // max(stride, 1))
            case ops.Upsample(op=resize):
                for axis, scale in zip(range(first, len(sizes)), resize.scales, strict=False):
                    sizes[axis] *= scale
            case ops.Resizing(is_scaled=True, target=Value(constant=Constant() as scales)):
                factors = scales.evaluate().ravel().tolist() if scales.size == len(sizes) else []
                for axis, factor in enumerate(factors):
                    sizes[axis] = int(sizes[axis] * factor) if 0 < factor < _MOST_SCALE else 1
        return tuple(sizes)


def data_input(node: Node) -> Value | None:
    """The first input that changes from run to run, and is not a list of sizes."""
    changing = [each for each in node.inputs if each and not each.is_fixed]
    return next((each for each in changing if each.rank != 1), changing[0] if changing else None)
