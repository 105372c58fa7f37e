"""Estimates how much of a model's arithmetic KPGEMM takes, from shapes and without running it.

It counts the multiply-adds of products, convolutions and attention, each node once, for one
request. Unlike the passes, it guesses where a size is not known.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from annc_opt.ir import Node, Value, View, ops
from annc_opt.ir.symbolic import contraction, shapes
from annc_opt.ir.symbolic.inference import Inference
from annc_opt.ir.symbolic.known import Known, Record, Unknowable
from annc_opt.passes import hidden
from kpgemm._ops.matmul import Op
from kpgemm._ops.pool import Pool
from kpgemm._ops.window import Window

# The size of each free axis of an input, after the batch.
LENGTH = 128
_COUNTED = (ops.Multiplying, ops.Convolution, ops.HostAttention, ops.TaggedCall)

Shape = tuple[int, ...]


def share(view: View, taken: Collection[Node]) -> float | None:
    """The part of the work that lies in these nodes or in earlier calls; None if we cannot tell."""
    nodes = [node for node in view.nodes if node.is_a(*_COUNTED)]
    ours = [node for node in nodes if node.is_a(ops.TaggedCall) or node in taken]
    if view.hidden or any(map(hidden.finding, view.nodes)):
        return None
    if len(ours) in (0, len(nodes)):
        return float(bool(ours))
    if any(
        node.is_a(ops.TaggedCall) and node.expect(ops.TaggedCall).op.kind != "matmul"
        for node in ours
    ):
        return None  # no shape is inferred behind such a call
    request = _Request(view)
    work = {node: request.work(node) for node in nodes}
    total = sum(work.values())
    return round(sum(map(work.__getitem__, ours)) / total, 4) if total else None


class _Request(Inference):
    """The shapes of one request, with a number for every size."""

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._runs_every_node = False  # numbers need no equations
        self._is_channels_first = view.format == "onnx"

    def work(self, node: Node) -> int:
        known, x = self.of(node.graph), _data_input(node)
        if x is None:  # the host computes it once, while it loads the model
            return 0
        weights = [self._shape(each) for each in node.inputs if each and each.is_fixed]
        size = sum(math.prod(shape) for shape in weights if len(shape) > 1)
        if node.is_a(
            ops.Convolution
        ):  # a transposed one steps over its input, any other over its output
            sides = (self._shape(each) for each in (x, node.outputs[0]) if each)
            return size * min(map(self._positions, sides))
        shape = self._shape(x)
        rows = math.prod(shape[:-1])
        if (call := node.means(ops.TaggedCall)) and isinstance(call.op, Op):
            stored = call.op.format
            return int(max(math.prod(shape), stored.k) * stored.n)
        if node.is_a(ops.HostAttention):
            return rows * size + 2 * math.prod(shape) * math.prod(shape[-2:-1])
        try:
            return _contracted(node, known)
        except Unknowable:
            return rows * size or math.prod(shape) * math.prod(self._shape(node.outputs[0])[-1:])

    def _positions(self, image: Shape) -> int:
        return math.prod(image[:1] + image[2:] if self._is_channels_first else image[:-1])

    def _shape(self, value: Value | None) -> Shape:
        shape = self._record(value).shape if value else None
        return tuple(size for size in shape or () if isinstance(size, int))

    def _completed(self, value: Value, shape: shapes.Partial | None, dtype: str | None) -> Record:
        """Give each size that has no number that of the op's input, or else a usual one."""
        like = self._like_input(value.producer)
        found = super()._completed(value, shape, dtype).shape
        if found is None:
            return super()._completed(value, like or None, dtype)
        if len(like) != len(found):
            like = (1, *[LENGTH] * len(found))
        sizes = [a if isinstance(a, int) else b for a, b in zip(found, like, strict=False)]
        return super()._completed(value, sizes, dtype)

    def _like_input(self, node: Node | None) -> Shape:
        """The shape of a node's input, shrunk by its strides or enlarged by its scales."""
        if node is None or (x := _data_input(node)) not in self._records:
            return ()
        sizes, first = list(self._shape(x)), 2 if self._is_channels_first else 1
        match node.meaning:
            case (
                ops.Convolution(strides=strides)
                | ops.Pooling(op=Pool(window=Window(strides=strides)))
            ):
                for axis, stride in zip(range(first, len(sizes)), strides, strict=False):
                    sizes[axis] = -(-sizes[axis] // max(stride, 1))
            case ops.Upsample(op=resize):
                for axis, scale in zip(range(first, len(sizes)), resize.scales, strict=False):
                    sizes[axis] *= scale
        return tuple(sizes)


def _data_input(node: Node) -> Value | None:
    """The first input that changes from run to run, and is not a list of sizes."""
    changing = [each for each in node.inputs if each and not each.is_fixed]
    return next((each for each in changing if each.rank != 1), changing[0] if changing else None)


def _contracted(node: Node, known: Known) -> int:
    found = contraction.contraction(node, known)
    labels = {label for operand in found.operands for label in operand.labels}
    sizes = ([operand.size(label) for operand in found.operands] for label in labels)
    return math.prod(max(size for size in pair if isinstance(size, int)) for pair in sizes)
