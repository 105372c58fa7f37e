"""How much of a layer's rounding error reaches the outputs, judged without running the model.

The factors apply to the error's variance. They are those of a network with random weights and
batch normalization, which is more sensitive than most trained ones.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from annc_opt.ir import Graph, Node, Value, ops
from annc_opt.ir.walks import reached
from annc_opt.passes.conv.layer import Layer
from kpgemm.shared.ops.pool import Pool

_THROUGH_LAYER = 1.25
_THROUGH_SUM = 0.75  # of two branches
_THROUGH_MAXIMUM = 2  # which picks the values whose error is upwards
# An average over the whole image keeps a smooth signal and removes most of the error. It removes
# most of a rough signal too, and keeps the error that the weights' rounding gives every pixel.
_THROUGH_SMOOTH_AVERAGE, _THROUGH_ROUGH_AVERAGE = 1 / 50, 3
_MOST = 16
_LEAST_SMOOTHNESS = 1.3  # random filters have 1, and trained ones 2 to 3
_ROUNDING_OPS = ("Ceil", "Floor", "Round")


def exposures(graph: Graph, is_smooth: bool) -> dict[Value, float]:
    """For each value, the factor along its worst path to an output of the graph."""
    through_average = _THROUGH_SMOOTH_AVERAGE if is_smooth else _THROUGH_ROUGH_AVERAGE
    found: dict[Value, float] = {}
    passed: dict[Node, float] = {}
    for node in reversed(graph.nodes):
        outputs = list(filter(None, node.outputs))
        for value in outputs:
            paths = (passed.get(reader, 1) for reader in value.readers)
            found[value] = max([float(value.is_output), *paths])
        through = through_average if _is_average(node) else _through(node)
        passed[node] = min(_MOST, through * max(map(found.__getitem__, outputs), default=0))
    return found


def are_smooth(layers: Iterable[Layer]) -> bool:
    """Whether most of their windows respond more to a flat image than to noise."""
    ratios = []
    for layer in (each for each in layers if math.prod(each.window.size) > 1):
        taps = layer.weight.evaluate().reshape(math.prod(layer.window.size), -1).astype(np.float64)
        with np.errstate(all="ignore"):
            ratios.append((taps.sum(axis=0) ** 2).sum() > _LEAST_SMOOTHNESS * (taps**2).sum())
    return 2 * sum(ratios) > len(ratios)


def rounded_later(graph: Graph) -> set[Value]:
    """The values from which the model computes whole numbers, such as a voice's durations."""

    def sources(value: Value) -> Iterable[Value]:
        maker = value.producer
        return filter(None, maker.inputs) if maker and _through(maker) else ()

    rounding = (node for node in graph.nodes if node.op in _ROUNDING_OPS)
    return set(reached((value for node in rounding for value in node.inputs if value), sources))


def _through(node: Node) -> float:
    match node.meaning:
        case ops.Convolution():
            return _THROUGH_LAYER
        case ops.Add() if not any(each.is_fixed for each in node.operands):
            return _THROUGH_SUM
        case ops.Pooling(op=Pool(mode="max")):
            return _THROUGH_MAXIMUM
        case ops.ShapeOf() | ops.SizeOf():
            return 0
    return 1


def _is_average(node: Node) -> bool:
    match node.meaning:
        case ops.Pooling(op=Pool(mode="average", window=None)):
            return True
        case ops.Reduce(to="mean", axes=(_, _) | Value(integers=(_, _))):
            return True
    return False
