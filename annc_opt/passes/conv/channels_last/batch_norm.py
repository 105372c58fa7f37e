"""A batch normalization that no filter could absorb, as before a convolution's activation.

before:  y = BatchNormalization(x, gamma, beta, mean, variance)
after:   y' = x' * scale + shift                 each of shape (C,)
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from annc_opt.ir import Node, Stock, Term, Value, ops
from annc_opt.ir.constant import FLOAT32, compute, literal
from annc_opt.passes.conv.channels_last.step import RegionOp


def match(node: Node, rank: int, ranks: Mapping[Value, int]) -> RegionOp | None:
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

    def build(image: Term) -> list[Term]:
        return [Stock("add", [Stock("mul", [image, scale]), shift])]

    return RegionOp([node], [x], [node.result], build)
