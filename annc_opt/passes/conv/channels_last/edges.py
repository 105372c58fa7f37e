"""At a region's edge, a transpose merges with the conversion, and a shape needs none.

before:  y = Transpose(x, [0, 2, 3, 1])          n = Shape(x)
after:   y = x'                                  n = Gather(Shape(x'), [0, 3, 1, 2])
"""

from __future__ import annotations

from collections.abc import Mapping

from annc_opt.ir import Node, Shape, Stock, Term, Value, ops
from annc_opt.ir.constant import literal
from annc_opt.passes.conv.channels_last.step import (
    RegionOp,
    RegionRole,
    to_first,
    to_last,
    transposed,
)


def transpose(node: Node, rank: int, ranks: Mapping[Value, int]) -> RegionOp | None:
    if not (order := _order(node, rank)) or not node.result:
        return None
    merged = [to_first(rank)[axis] for axis in order]
    return RegionOp(
        [node], node.operands, [node.result], lambda x: [transposed(x, merged)], RegionRole.EXIT
    )


def shape(node: Node, rank: int, ranks: Mapping[Value, int]) -> RegionOp | None:
    x, axes = (
        node.inputs[0],
        to_first(rank)[node.attribute("start", 0) : node.attribute("end", rank)],
    )
    if not (x and axes and node.result):
        return None

    def build(image: Term) -> list[Term]:
        return [Stock("gather", [Stock("shape", [image]), literal(axes)], {"axis": 0})]

    return RegionOp([node], [x], [node.result], build, RegionRole.QUERY)


def entering(value: Value, rank: int) -> Term:
    """The channels-last form of a value from outside. It is an old value if that costs nothing."""
    if value.producer and (order := _order(value.producer, rank)):
        return transposed(value.producer.operands[0], [order[axis] for axis in to_last(rank)])
    return transposed(value, to_last(rank))


def _order(node: Node, rank: int) -> Shape | None:
    order = op.perm if (op := node.means(ops.Transpose)) else ()
    return order if sorted(order) == list(range(rank)) else None
