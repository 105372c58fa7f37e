"""Elementwise ops in a row become one call, which reads and writes memory once.

before:  y = leaky_relu((a + b + c) / 3)
after:   y = formula(a, b, c, 3)
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from annc_opt.ir import Call, Meaning, Node, Term, Value, View, ops
from annc_opt.ir.walks import ordered
from annc_opt.passes.context import Context
from annc_opt.passes.matmul import activations
from kpgemm.shared.ops.formula import Formula, Step

_ARITHMETIC: dict[type[Meaning], str] = {
    ops.Add: "add",
    ops.Sub: "sub",
    ops.Mul: "mul",
    ops.Div: "div",
}
# The hosts compute these several times slower than memory can deliver the values.
SLOW_IN_HOSTS = ("sin", "prelu")


@dataclass(frozen=True, eq=False, slots=True)
class Apply:
    """A step whose result stays inside a formula."""

    function: str
    operands: Sequence[Expression]
    numbers: tuple[float, ...] = ()  # as in a Step


Expression = Term | Apply


class Pointwise(NamedTuple):
    """Nodes that one step of a formula can stand for."""

    nodes: Sequence[Node]  # the last gives the result
    function: str
    operands: Sequence[Value]
    numbers: tuple[float, ...] = ()  # as in a Step

    def on(self, operand: Callable[[Value], Expression]) -> Apply:
        return Apply(self.function, [operand(each) for each in self.operands], self.numbers)


def of_node(node: Node, view: View) -> Pointwise | None:
    match node.meaning:
        case op if type(op) in _ARITHMETIC:
            return Pointwise([node], _ARITHMETIC[type(op)], op.operands)
        case ops.Square(operands=[x]):
            return Pointwise([node], "mul", [x, x])
        case ops.Pow(operands=[x, power]) if number_in(power) == 2:
            return Pointwise([node], "mul", [x, x])
        case ops.LeakyRelu(operands=operands, slope=slope):
            return Pointwise([node], "leaky-relu", operands, (slope,))
    inputs = list(filter(None, node.inputs))
    if (node.op, len(inputs)) in (("Sin", 1), ("PRelu", 2)):
        return Pointwise([node], node.op.lower(), inputs)
    name = activations.name_of_node(node)
    if not name and (bounds := bounds_of(node)):
        return Pointwise([node], "clip", node.operands, bounds)
    return Pointwise([node], name, node.operands) if name and name not in view.lacks else None


def bounds_of(node: Node) -> tuple[float, float] | None:
    """Those of a Clip that has both, in order."""
    op = node.means(ops.Clip)
    return (op.low, op.high) if op and -math.inf < op.low <= op.high < math.inf else None


def spelled_activation(x: Value, rank: int, view: View, context: Context) -> Pointwise | None:
    """An activation of several nodes that alone reads this image."""
    found = activations.match(
        x, context, lambda value: number_in(value, most_axes=rank), is_image=True
    )
    if not found or len(found.nodes) == 1 or found.name in (*view.lacks, "leaky-relu"):
        return None
    return Pointwise(found.nodes, found.name, [x])


def number_in(value: Value, most_axes: int = 1) -> float | None:
    """The number in a constant of one element."""
    constant = value.constant
    if not constant or constant.size != 1 or constant.dtype.kind not in "fiu":
        return None
    return float(constant.evaluate().item()) if len(constant.shape) <= most_axes else None


def call(name: str, result: Apply) -> Call:
    parts: list[Expression] = ordered(
        [result], lambda each: each.operands if isinstance(each, Apply) else ()
    )
    inputs = [each for each in parts if not isinstance(each, Apply)]
    applied = [each for each in parts if isinstance(each, Apply)]
    numbers = {each: at for at, each in enumerate([*inputs, *applied])}
    steps = (Step(e.function, tuple(numbers[x] for x in e.operands), e.numbers) for e in applied)
    return Call(name, Formula(len(inputs), tuple(steps)), inputs)
