"""Upsampling by whole numbers becomes a tagged call. The host's is slow channels-last.

before:  y = Resize(x, scales=[1, 1, 2, 2])
after:   y' = resize(x')
"""

from __future__ import annotations

from collections.abc import Mapping

from annc_opt.ir import Call, Node, Value
from annc_opt.passes.conv.channels_last.step import Role, Step
from kpgemm._ops.resize import Resize


def match(node: Node, rank: int, ranks: Mapping[Value, int]) -> Step | None:
    if node.kind != "upsample" or len(node.attrs["scales"]) != rank - 2 or not node.result:
        return None
    op = Resize(**node.attrs)
    return Step(
        [node], node.operands, [node.result], lambda x: [Call(node.name, op, [x])], Role.WINDOW
    )
