"""The activations that convolutions have beside those of products.

before:  clip(y, 0, 6)    y * clip(y + 3, 0, 6) / 6    leaky_relu(y), where y = conv(x, w)
after:   call(x, packed w) with the activation "relu6", "hard-swish" or "leaky-relu"
"""

from __future__ import annotations

import math
from typing import NamedTuple

from annc_opt.ir import Node, Value, ops
from annc_opt.passes.context import Context
from annc_opt.passes.matmul import activations
from annc_opt.passes.matmul.activations import Activation, Scalar

_MAX_NODES = 6
_TOLERANCE = 3e-6  # 1/6 as people write it, to six digits


def single_op(x: Value, context: Context, scalar: Scalar) -> Activation | None:
    node = x.sole_reader
    if not (node and context.is_free(node) and node.operands and node.operands[0] is x):
        return None
    match node.meaning:
        case ops.Clip(low=0, high=6):
            return Activation("relu6", [node])
        case ops.LeakyRelu(slope=slope) if math.isfinite(slope):
            return Activation("leaky-relu", [node])
        case ops.HardSwish():
            return Activation("hard-swish", [node])
    return None


class _Gate(NamedTuple):
    """slope * x + offset. Once that is clipped to [0, 1], it has a height, and may be times x."""

    slope: float = 1.0
    offset: float = 0.0
    height: float | None = None
    is_times_x: bool = False

    def is_hard_swish(self) -> bool:
        pairs = zip((self.slope, self.offset, self.height or 0), (1 / 6, 0.5, 1), strict=True)
        return self.is_times_x and all(math.isclose(a, b, rel_tol=_TOLERANCE) for a, b in pairs)


def spelt_out_hard_swish(x: Value, context: Context, scalar: Scalar) -> Activation | None:
    """One reader of x starts a chain that makes the gate, and the other multiplies by it."""
    if x.is_output or len(x.readers) != 2:
        return None
    for first in x.readers:
        node: Node | None = first
        value, gate, nodes = x, _Gate(), list[Node]()
        while node and node.result and node.graph is x.graph and len(nodes) < _MAX_NODES:
            after = _follow(gate, node, value, x, scalar) if context.is_free(node) else None
            if after is None:
                break
            nodes.append(node)
            if after.is_hard_swish():
                return Activation("hard-swish", nodes)
            gate, value, node = after, node.result, node.result.sole_reader
    return None


def _follow(gate: _Gate, node: Node, value: Value, x: Value, scalar: Scalar) -> _Gate | None:
    """What the node makes of `value`, which holds `gate`."""
    slope, offset, height, is_times_x = gate
    other = next((each for each in node.operands if each is not value), None)
    number = scalar(other) if other else None
    if node.is_a(ops.Mul) and other is x and height and not is_times_x:
        return gate._replace(is_times_x=True)
    if number and (node.is_a(ops.Mul) or (node.is_a(ops.Div) and node.operands[0] is value)):
        factor = number if node.is_a(ops.Mul) else 1 / number
        if height is None:
            return _Gate(slope * factor, offset * factor)
        return gate._replace(height=height * factor)
    if height is not None:
        return None
    match node.meaning:
        case ops.Add() if number:
            return _Gate(slope, offset + number)
        case ops.Clip(low=0, high=high) if high > 0:
            return _Gate(slope / high, offset / high, high)
        case ops.HardSigmoid(alpha=alpha, beta=beta):
            return _Gate(slope * alpha, offset * alpha + beta, 1.0)
    return None


RULES = (activations.match, single_op, spelt_out_hard_swish)
