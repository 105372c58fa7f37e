"""How much of a layer's rounding error reaches the outputs, judged from the graph alone.

The factors apply to the error's variance. They are those of a network with random weights and
batch normalization, which is more sensitive than most trained ones.
"""

from __future__ import annotations

from annc_opt.ir import Graph, Node, Value, ops
from kpgemm.shared.ops.pool import Pool

_THROUGH_LAYER = 1.25
_THROUGH_SUM = 0.75  # of two branches
_THROUGH_AVERAGE = 1 / 50  # of a whole image
_MOST = 16


def exposures(graph: Graph) -> dict[Value, float]:
    """For each value, the factor along its worst path to an output of the graph."""
    found: dict[Value, float] = {}
    passed: dict[Node, float] = {}
    for node in reversed(graph.nodes):
        outputs = list(filter(None, node.outputs))
        for value in outputs:
            paths = (passed.get(reader, 1) for reader in value.readers)
            found[value] = max([float(value.is_output), *paths])
        passed[node] = min(_MOST, _through(node) * max(map(found.__getitem__, outputs), default=0))
    return found


def _through(node: Node) -> float:
    match node.meaning:
        case ops.Convolution():
            return _THROUGH_LAYER
        case ops.Add() if not any(each.is_fixed for each in node.operands):
            return _THROUGH_SUM
        case ops.Pooling(op=Pool(mode="average", window=None)):
            return _THROUGH_AVERAGE
        case ops.Reduce(to="mean", axes=(_, _)):
            return _THROUGH_AVERAGE
        case ops.ShapeOf() | ops.SizeOf():
            return 0
    return 1
