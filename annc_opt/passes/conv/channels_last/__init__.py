"""The ONNX ops that can join a channels-last region. In each pattern, x' is x channels-last."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from annc_opt.ir import Node, Value
from annc_opt.passes.conv.channels_last import axes, batch_norm, edges, elementwise, pools, resize
from annc_opt.passes.conv.channels_last.step import RegionOp

# A rule gets a node, the rank of its images, and the rank of each value that is channels-last.
Rule = Callable[[Node, int, Mapping[Value, int]], RegionOp | None]

_RULES: dict[str, tuple[Rule, ...]] = {
    **dict.fromkeys(elementwise.OPS, (elementwise.match,)),
    **dict.fromkeys(pools.OPS, (pools.match,)),
    **dict.fromkeys(axes.REDUCTIONS, (pools.reduction, axes.along_axes)),
    **dict.fromkeys(("Resize", "Upsample"), (resize.match,)),
    "BatchNormalization": (batch_norm.match,),
    "Concat": (axes.concat,),
    "Split": (axes.split,),
    "Slice": (axes.along_axes,),
    "Pad": (axes.pad,),
    "Transpose": (edges.transpose,),
    "Shape": (edges.shape,),
}


def match(node: Node, ranks: Mapping[Value, int]) -> RegionOp | None:
    """How this node would run channels-last, if it reads a value that already is."""
    found = {ranks[value] for value in node.inputs if value and value in ranks}
    if len(found) != 1:
        return None
    (rank,) = found
    steps = (rule(node, rank, ranks) for rule in _RULES.get(node.op, ()))
    return next(filter(None, steps), None)
