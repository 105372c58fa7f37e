"""Pools become tagged calls, since the host has them only channels-first.

before:  y = MaxPool(x), AveragePool(x), GlobalAveragePool(x) or ReduceMean(x, axes=[2, 3])
after:   y' = pool(x')
"""

from __future__ import annotations

from annc_opt.ir import Call, Node, Stock, Term, ops
from annc_opt.passes.conv.channels_last.step import Images, RegionOp, RegionRole, moved
from kpgemm.shared.ops.pool import Pool
from kpgemm.shared.ops.tags import compiled

OPS = ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
_REDUCTIONS = {"ReduceMean": "average", "ReduceMax": "max"}


def match(node: Node, rank: int, images: Images) -> RegionOp | None:
    if not node.is_a(ops.Pooling) or not node.result:
        return None
    op = node.expect(ops.Pooling).op
    if op.window and op.window.rank != rank - 2:
        return None
    try:
        compiled(op.tags)
    except ValueError:
        return None
    return RegionOp(
        [node],
        node.operands,
        [node.result],
        lambda x: [_call(node, op, x, rank)],
        RegionRole.WINDOW,
    )


def reduction(node: Node, rank: int, images: Images) -> RegionOp | None:
    """A mean or a maximum over the whole image."""
    x = node.inputs[0]
    if node.op not in _REDUCTIONS or not (x and node.result and covers_image(node, rank)):
        return None
    keeps_axes = node.attribute("keepdims", 1)

    def build(image: Term) -> list[Term]:
        y = _call(node, Pool(_REDUCTIONS[node.op], None), image, rank)
        for _ in range(0 if keeps_axes else rank - 2):
            y = Stock("squeeze", [y], {"axis": 1})
        return [y]

    return RegionOp(
        [node], [x], [node.result], build, RegionRole.WINDOW if keeps_axes else RegionRole.EXIT
    )


def covers_image(node: Node, rank: int) -> bool:
    """Whether a reduction is over all the pixels, and nothing else."""
    listed = (*node.inputs, None)[1]
    axes = moved(listed.integers if listed else node.attribute("axes", ()), rank) or ()
    return sorted(axes) == list(range(1, rank - 1))


def _call(node: Node, op: Pool, x: Term, rank: int) -> Term:
    return Call(node.name, op, [x], range(rank, rank + 1))
