"""Upsampling by whole numbers becomes a tagged call. The host's is slow channels-last.

before:  y = Resize(x, scales=[1, 1, 2, 2])
after:   y' = resize(x')
"""

from __future__ import annotations

from collections.abc import Mapping

from annc_opt.ir import Call, Node, Value, ops
from annc_opt.passes.conv.channels_last.step import RegionOp, RegionRole


def match(node: Node, rank: int, ranks: Mapping[Value, int]) -> RegionOp | None:
    upsample = node.means(ops.Upsample)
    if not upsample or len((op := upsample.op).scales) != rank - 2 or not node.result:
        return None
    return RegionOp(
        [node],
        node.operands,
        [node.result],
        lambda x: [Call(node.name, op, [x])],
        RegionRole.WINDOW,
    )
