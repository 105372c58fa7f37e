"""Normalizations become formulas, on statistics that one call gathers where they are not constant.

before:  y = InstanceNormalization(x, gamma, beta)
after:   mean, variance = moments(x')
         y' = (x' - mean) * (gamma / sqrt(variance + epsilon)) + beta
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from annc_opt.ir import Call, Node, Stock, Term, Value, ops
from annc_opt.ir.constant import FLOAT32, compute, literal
from annc_opt.passes.conv import formulas
from annc_opt.passes.conv.channels_last import pools
from annc_opt.passes.conv.channels_last.step import Images, Inlined, RegionOp, RegionRole
from annc_opt.passes.conv.formulas import Apply, Expression
from kpgemm.shared.ops.moments import MOST_CHANNELS, Moments


def batch_norm(node: Node, rank: int, images: Images) -> RegionOp | None:
    """One that no filter could absorb, as before a convolution's activation."""
    if not (op := node.means(ops.BatchNorm)) or op.obstacle or not node.result:
        return None
    x, *others = node.operands
    statistics = [each.constant for each in others if each.constant]
    if len(statistics) != 4 or {(each.shape, each.dtype) for each in statistics} != {
        ((statistics[0].size,), FLOAT32)
    }:
        return None
    gamma, beta, mean, variance = statistics
    epsilon = literal(np.float32(op.epsilon))
    scale = compute("div", gamma, compute("sqrt", compute("add", variance, epsilon)))
    shift = compute("sub", beta, compute("mul", mean, scale))

    def express(image: Expression) -> Apply:
        return Apply("add", [Apply("mul", [image, scale]), shift])

    return RegionOp([node], [x], [node.result], None, inlined=Inlined(express, 2))


def group_norm(node: Node, rank: int, images: Images) -> RegionOp | None:
    """As one op. Instance normalization has a group for each channel."""
    if not (op := node.means(ops.GroupNorm)) or not (channels := _length(op)):
        return None
    return _normalized([node], op.operands[0], op, Moments(channels, op.groups or channels), images)


def reshaped_group_norm(node: Node, rank: int, images: Images) -> RegionOp | None:
    """PyTorch's spelling: Reshape(InstanceNormalization(Reshape(x, [0, groups, -1])), Shape(x))."""
    norm = node.result.sole_reader if node.result and node.is_a(ops.Reshape) else None
    op = norm.means(ops.GroupNorm) if norm else None
    back = norm.result.sole_reader if norm and norm.result else None
    if not (norm and op and back and back.is_a(ops.Reshape)) or op.groups:
        return None
    if op.operands[0] is not node.result or back.operands[0] is not norm.result:
        return None
    x = node.operands[0]
    if not (images.are_alike(x, node.result, 1) and images.are_alike(x, back.result, rank)):
        return None
    if images.rank_of(back.result) != rank:
        return None
    return _normalized([node, norm, back], x, op, Moments(images.channels(x), _length(op)), images)


def spelled_moments(node: Node, rank: int, images: Images) -> RegionOp | None:
    """m = mean(x) and mean((x - m)²), both over the whole image."""
    if not _is_mean(node, rank) or not (mean := node.result):
        return None
    x = node.operands[0]
    if not 0 < (channels := images.channels(x)) <= MOST_CHANNELS:
        return None
    differences = (e for e in mean.readers if e.is_a(ops.Sub) and [*e.operands] == [x, mean])
    for distance in filter(None, (each.result for each in differences)):
        for square in distance.readers:
            step = formulas.of_node(square, images.view)
            if not step or (step.function, [*step.operands]) != ("mul", [distance] * 2):
                continue
            last = square.result.sole_reader if square.result else None
            if last and last.result and _is_mean(last, rank) and images.are_free(square, last):
                return RegionOp(
                    [node, square, last],
                    [x],
                    [mean, last.result],
                    lambda image: _moments(node.name, Moments(channels, channels), image),
                    RegionRole.WINDOW,
                )
    return None


def _is_mean(node: Node, rank: int) -> bool:
    op = node.means(ops.Reduce)
    return bool(op and op.to == "mean" and op.keeps_axes and pools.covers_image(node, rank))


def _length(op: ops.GroupNorm) -> int:
    """Of the scale and of the bias, or 0 unless both are known to be such vectors."""
    scale, bias = (each.shape for each in op.operands[1:])
    return scale[0] or 0 if scale and scale == bias and len(scale) == 1 else 0


def _normalized(
    nodes: Sequence[Node], x: Value, op: ops.GroupNorm, moments: Moments, images: Images
) -> RegionOp | None:
    channels, groups, result = moments.channels, moments.groups, nodes[-1].result
    if not (result and x in images and images.are_free(*nodes)):
        return None
    if not 0 < groups <= channels <= MOST_CHANNELS or channels % groups:
        return None
    _, scale, bias = op.operands
    has_bias = not bias.constant or bool(bias.constant.evaluate().any())

    def for_each_channel(vector: Value) -> Term:
        if (repeats := channels // _length(op)) == 1:
            return vector
        return Stock("gather", [vector, literal(np.arange(channels) // repeats)], {"axis": 0})

    def express(image: Term) -> Apply:
        mean, variance = _moments(f"{nodes[0].name}/moments", moments, image)
        spread = Stock("sqrt", [Stock("add", [variance, literal(np.float32(op.epsilon))])])
        factor = Stock("div", [for_each_channel(scale), spread])
        y = Apply("mul", [Apply("sub", [image, mean]), factor])
        return Apply("add", [y, for_each_channel(bias)]) if has_bias else y

    inlined = Inlined(express, 3, needs_whole_inputs=True)
    return RegionOp(nodes, [x], [result], None, RegionRole.WINDOW, inlined)


def _moments(name: str, op: Moments, image: Term) -> list[Term]:
    both = Call(name, op, [image])
    halves = ({"start": at, "stop": at + op.channels} for at in (0, op.channels))
    return [Stock("slice", [both], {"axis": -1, **half}) for half in halves]
