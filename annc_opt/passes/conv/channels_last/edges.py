"""At a region's edge, a transpose merges with the conversion, and a shape needs none.

before:  y = Transpose(x, [0, 2, 3, 1])          n = Shape(x)
after:   y = x'                                  n = Gather(Shape(x'), [0, 3, 1, 2])
"""

from __future__ import annotations

from annc_opt.ir import Copy, Node, Shape, Stock, Term, Value, ops
from annc_opt.ir.constant import literal
from annc_opt.passes.conv import formulas
from annc_opt.passes.conv.channels_last.step import (
    RANKS,
    Images,
    RegionOp,
    RegionRole,
    to_first,
    to_last,
    transposed,
)


def transpose(node: Node, rank: int, images: Images) -> RegionOp | None:
    if not (order := _order(node, rank)) or not node.result:
        return None
    merged = [to_first(rank)[axis] for axis in order]
    # The host may run an activation that is spelled out node by node.
    step = formulas.spelled_activation(node.result, rank, images.view, images.context)
    nodes = [node, *(step.nodes if step else ())]

    def build(image: Term) -> list[Term]:
        y = transposed(image, merged)
        return [formulas.call(nodes[-1].name, step.on(lambda _: y)) if step else y]

    result = nodes[-1].result or node.result
    return RegionOp(nodes, node.operands, [result], build, RegionRole.EXIT)


def shape(node: Node, rank: int, images: Images) -> RegionOp | None:
    x, axes = (
        node.inputs[0],
        to_first(rank)[node.attribute("start", 0) : node.attribute("end", rank)],
    )
    if not (x and axes and node.result):
        return None

    # A join may never be made, so its sides are read off its first part.
    join = x.producer.means(ops.Concat) if x.producer else None
    is_join = join and join.axis in (1, 1 - rank) and join.operands[0] in images
    channels = images.channels(x) if is_join else 0

    def build(image: Term) -> list[Term]:
        sizes = Stock("shape", [image])
        if channels:
            pixels = Stock("slice", [sizes], {"axis": 0, "start": 0, "stop": -1})
            sizes = Stock("append", [pixels], {"values": (channels,)})
        return [Stock("gather", [sizes, literal(axes)], {"axis": 0})]

    measured = join.operands[0] if join and channels else x
    return RegionOp([node], [measured], [node.result], build, RegionRole.QUERY)


def entry(node: Node, images: Images) -> RegionOp | None:
    """A transpose that puts a tensor's channels first."""
    op = node.means(ops.Transpose)
    if not (op and node.result and (rank := len(op.perm)) in RANKS) or op.perm != to_first(rank):
        return None
    (x,) = op.operands
    if x.is_fixed or (x.dtype or images.shapes.of(x.graph).dtype(x)) != "float32":
        return None
    return RegionOp([node], [], [node.result], lambda: [x], RegionRole.ENTRY, rank=rank)


def filled(node: Node, images: Images) -> RegionOp | None:
    """One number in the shape of an image, as zeros_like gives."""
    op = node.means(ops.Fill)
    query = op.shape.producer if op and isinstance(op.shape, Value) else None
    asked = query.means(ops.ShapeOf) if query else None
    if not (op and asked and node.result) or (x := asked.operands[0]) not in images:
        return None
    is_whole = asked.start == 0 and (asked.stop or 0) >= images.ranks[x]
    if not is_whole or op.value.dtype != "float32":
        return None
    return RegionOp(
        [node], [x], [node.result], lambda image: [Copy(node, [Stock("shape", [image])])]
    )


def entering(value: Value, rank: int) -> Term:
    """The channels-last form of a value from outside. It is an old value if that costs nothing."""
    if value.producer and (order := _order(value.producer, rank)):
        return transposed(value.producer.operands[0], [order[axis] for axis in to_last(rank)])
    return transposed(value, to_last(rank))


def _order(node: Node, rank: int) -> Shape | None:
    order = op.perm if (op := node.means(ops.Transpose)) else ()
    return order if sorted(order) == list(range(rank)) else None
