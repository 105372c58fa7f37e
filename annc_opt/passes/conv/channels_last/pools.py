"""Pools become tagged calls, since the host has them only channels-first.

before:  y = MaxPool(x), AveragePool(x), GlobalAveragePool(x) or ReduceMean(x, axes=[2, 3])
after:   y' = pool(x')
"""

from __future__ import annotations

from collections.abc import Mapping

from annc_opt.ir import Call, Node, Stock, Term, Value, ops
from annc_opt.passes.conv.channels_last.step import RegionOp, RegionRole, moved
from kpgemm.shared.ops.pool import Pool
from kpgemm.shared.ops.tags import compiled

OPS = ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
_REDUCTIONS = {"ReduceMean": "average", "ReduceMax": "max"}


def match(node: Node, rank: int, ranks: Mapping[Value, int]) -> RegionOp | None:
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


def reduction(node: Node, rank: int, ranks: Mapping[Value, int]) -> RegionOp | None:
    """A mean or a maximum over the whole image."""
    x, listed = (*node.inputs, None)[:2]
    axes = moved(listed.integers if listed else node.attribute("axes", ()), rank) or ()
    if node.op not in _REDUCTIONS or sorted(axes) != list(range(1, rank - 1)):
        return None
    if x is None or node.result is None:
        return None
    keeps_axes = node.attribute("keepdims", 1)

    def build(image: Term) -> list[Term]:
        y = _call(node, Pool(_REDUCTIONS[node.op], None), image, rank)
        for _ in () if keeps_axes else axes:
            y = Stock("squeeze", [y], {"axis": 1})
        return [y]

    return RegionOp(
        [node], [x], [node.result], build, RegionRole.WINDOW if keeps_axes else RegionRole.EXIT
    )


def _call(node: Node, op: Pool, x: Term, rank: int) -> Term:
    return Call(node.name, op, [x], range(rank, rank + 1))
