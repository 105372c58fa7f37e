"""Leaves as few of a dequantized model's Clips as have the same effect.

before:  Clip(MaxPool(Clip(Relu(x), -9, 9)), 0, 9)
after:   MaxPool(Clip(x, 0, 9))

A Clip goes if its input cannot pass its bounds by more than the step that it was rounded to.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping

from onnx import NodeProto

from annc_opt.formats.onnx.analysis.index import Graph, Index, Node, Value
from annc_opt.formats.onnx.io.protos import value_names
from annc_opt.formats.onnx.ops.algebra import OnnxAlgebra
from annc_opt.formats.onnx.widen.splicing import splice
from annc_opt.ir import Meaning, ops

Range = tuple[float, float]

_ANY: Range = (-math.inf, math.inf)
_MOST_READ = 1 << 16  # values of a constant, to find its range
_MOVES = (
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity", "Expand", "Tile"),
    *("Slice", "Split", "Gather", "GatherElements", "DepthToSpace", "SpaceToDepth"),
)
# Each has its extremes where its operands have theirs.
_MONOTONIC: dict[type[Meaning], Callable[..., float]] = {
    ops.Add: operator.add,
    ops.Sub: operator.sub,
    ops.Mul: operator.mul,
    ops.Neg: operator.neg,
    ops.Relu: lambda x: max(x, 0),
    ops.Sigmoid: lambda x: (1 + math.tanh(x / 2)) / 2,
    ops.Tanh: math.tanh,
    ops.Erf: math.erf,
}


def only_moves(node: Node) -> bool:
    """Whether each of its results is a value of its first input, or lies between two of those."""
    match node.op:
        case "MaxPool":
            return node.result is not None  # and gives no indices
        case "Pad":
            return bool(node.attribute("mode", "constant") != "constant")
        case "Resize":
            crops = node.attribute("coordinate_transformation_mode", "") == "tf_crop_and_resize"
            return not crops and node.attribute("mode", "") != "cubic"
    return node.op in _MOVES


def simplify(index: Index, steps: Mapping[str, float]) -> None:
    """`steps` has the result of each Clip that stands for a rounding, with its step."""
    names, ranges = value_names(index.model), dict[Value, Range]()
    new: dict[Node | Graph, list[NodeProto]] = {}
    for node in index.in_order:
        found = _range_of(node, ranges)
        ranges.update(dict.fromkeys(filter(None, node.outputs), found))
        if not (node.result and (x := node.input(0)) and node.result.name in steps):
            continue
        while x.sole_reader and x.producer and _is_clamp(x.producer):
            x = x.producer.input(0) or x
        (least, most), step = ranges.get(x, _ANY), steps[node.result.name]
        builder = OnnxAlgebra(index.opset, lambda hint: names.fresh(f"clip/{hint}"))
        if found[0] - step <= least and most <= found[1] + step:
            builder.apply("identity", x.name)
        elif (merging := _merging_heads(x, node.result)) and merging.result:
            moved = builder.add_node("Transpose", [x.name], 1)
            moved.attribute.extend(merging.proto.attribute)
            builder.clip(moved.output[0], *found)
            new[merging] = builder.finish(merging.result.name)
            continue
        else:
            builder.clip(x.name, *found)
        new[node] = builder.finish(node.result.name)
    splice(index, new)


def _merging_heads(x: Value, clipped: Value) -> Node | None:
    """The Transpose after an attention's last product. The fused op does it, if the Clip waits."""
    reader = clipped.sole_reader
    is_product = x.producer and x.producer.is_a(ops.MatMul)
    return reader if is_product and reader and reader.is_a(ops.Transpose) else None


def _is_clamp(node: Node) -> bool:
    clip = node.means(ops.Clip)
    return node.is_a(ops.Relu) or (clip is not None and clip.low <= clip.high)


def _range_of(node: Node, ranges: Mapping[Value, Range]) -> Range:
    def of(value: Value | None) -> Range:
        stored = value.constant if value else None
        if stored and stored.dtype.kind == "f" and 0 < stored.size <= _MOST_READ:
            numbers = stored.evaluate()
            return (
                _ANY if math.isnan(numbers.min()) else (float(numbers.min()), float(numbers.max()))
            )
        return ranges.get(value, _ANY) if value else _ANY

    def at_corners(function: Callable[..., float]) -> Range:
        results = [function(*corner) for corner in itertools.product(*map(of, node.inputs[:arity]))]
        return _ANY if any(map(math.isnan, results)) else (min(results), max(results))

    arity = len(node.operands)
    match op := node.meaning:
        case ops.Clip(low=low, high=high) if low <= high:
            return at_corners(lambda x: min(max(x, low), high))
        case ops.HardSigmoid(alpha=alpha, beta=beta):
            return at_corners(lambda x: min(max(alpha * x + beta, 0), 1))
        case ops.LeakyRelu(slope=slope) if slope > 0:
            return at_corners(lambda x: x if x > 0 else slope * x)
        case ops.Div() if of(node.input(1))[0] > 0:
            return at_corners(operator.truediv)
        case ops.Softmax():
            return 0, 1
        case ops.Concat():
            lows, highs = zip(*map(of, node.inputs), strict=True)
            return min(lows), max(highs)
    if type(op) in _MONOTONIC:
        return at_corners(_MONOTONIC[type(op)])
    return of(node.input(0)) if only_moves(node) else _ANY
