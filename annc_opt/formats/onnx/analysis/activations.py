"""Recognizes an activation however an exporter spells it.

The nodes after a product are evaluated symbolically, as a polynomial in x and in functions of
such polynomials. Every order and grouping of the same formula then comes out alike.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from annc_opt.formats.onnx.analysis.index import Node, Value
from annc_opt.formats.onnx.io.protos import attribute

MAX_NODES = 16
MAX_TERMS = 4
# Constants must match to within a few float32 roundings.
TOLERANCE = 5e-7


class _Unlike(Exception):
    """No activation is computed this way."""


class _Call(NamedTuple):
    function: str
    argument: _Formula


class _Term(NamedTuple):
    """coefficient * x**power * calls"""

    power: int
    calls: tuple[_Call, ...]
    coefficient: float


@dataclass(frozen=True, order=True)
class _Formula:
    terms: tuple[_Term, ...]

    @staticmethod
    def of(*terms: _Term) -> _Formula:
        # Terms that cancel, and huge or tiny factors, could behave otherwise in float32.
        if (
            len({term[:2] for term in terms}) < len(terms)
            or len(terms) > MAX_TERMS
            or not all(1e-3 < abs(t.coefficient) < 1e3 and len(t.calls) < 2 for t in terms)
        ):
            raise _Unlike
        return _Formula(tuple(sorted(terms)))

    def __add__(self, other: _Formula) -> _Formula:
        return _Formula.of(*self.terms, *other.terms)

    def __mul__(self, other: _Formula) -> _Formula:
        return _Formula.of(
            *(
                _Term(a.power + b.power, a.calls + b.calls, a.coefficient * b.coefficient)
                for a in self.terms
                for b in other.terms
            )
        )

    def __neg__(self) -> _Formula:
        return self * _number(-1)

    def number(self) -> float:
        if [term[:2] for term in self.terms] != [(0, ())]:
            raise _Unlike
        return self.terms[0].coefficient

    def resembles(self, other: _Formula) -> bool:
        return len(self.terms) == len(other.terms) and all(
            a.power == b.power
            and math.isclose(a.coefficient, b.coefficient, rel_tol=TOLERANCE)
            and [call.function for call in a.calls] == [call.function for call in b.calls]
            and all(p.argument.resembles(q.argument) for p, q in zip(a.calls, b.calls, strict=True))
            for a, b in zip(self.terms, other.terms, strict=True)
        )


def _number(value: float) -> _Formula:
    return _Formula.of(_Term(0, (), value))


def _call(function: str, argument: _Formula) -> _Formula:
    if function in ("erf", "tanh") and argument.terms[0].coefficient < 0:
        return -_call(function, -argument)
    return _Formula.of(_Term(0, (_Call(function, argument),), 1))


def _gelu(x: _Formula, approximation: str = "none") -> _Formula:
    if approximation == "none":
        step = _call("erf", x * _number(math.sqrt(0.5)))
    elif approximation == "tanh":
        step = _call("tanh", (x + x * x * x * _number(0.044715)) * _number(math.sqrt(2 / math.pi)))
    else:
        raise _Unlike
    return x * _number(0.5) * (_number(1) + step)


def _swish(x: _Formula, alpha: float = 1) -> _Formula:
    return x * _call("sigmoid", x * _number(alpha))


def _power(x: _Formula, exponent: _Formula) -> _Formula:
    if exponent.number() not in (2, 3):
        raise _Unlike
    return x * x * x if exponent.number() == 3 else x * x


_X = _Formula.of(_Term(1, (), 1))
_KNOWN = {
    "relu": _call("relu", _X),
    "sigmoid": _call("sigmoid", _X),
    "tanh": _call("tanh", _X),
    "silu": _swish(_X),
    "gelu": _gelu(_X),
    "gelu-tanh": _gelu(_X, "tanh"),
}
# By op and number of inputs.
_OPS: dict[tuple[str, int], Callable[..., _Formula]] = {
    ("Add", 2): lambda node, a, b: a + b,
    ("Sub", 2): lambda node, a, b: a + -b,
    ("Mul", 2): lambda node, a, b: a * b,
    ("Div", 2): lambda node, a, b: a * _number(1 / b.number()),
    ("Pow", 2): lambda node, a, b: _power(a, b),
    ("Neg", 1): lambda node, x: -x,
    ("Identity", 1): lambda node, x: x,
    ("Relu", 1): lambda node, x: _call("relu", x),
    ("Sigmoid", 1): lambda node, x: _call("sigmoid", x),
    ("Tanh", 1): lambda node, x: _call("tanh", x),
    ("Erf", 1): lambda node, x: _call("erf", x),
    ("Gelu", 1): lambda node, x: _gelu(x, attribute(node, "approximate", "none")),
    ("Swish", 1): lambda node, x: _swish(x, attribute(node, "alpha", 1.0)),
    ("com.microsoft.Gelu", 1): lambda node, x: _gelu(x),
    ("com.microsoft.FastGelu", 1): lambda node, x: _gelu(x, "tanh"),
    ("com.microsoft.QuickGelu", 1): lambda node, x: _swish(x, attribute(node, "alpha", 1.702)),
}


class Activation(NamedTuple):
    name: str
    nodes: list[Node]  # the last gives the result


def match(x: Value, scalar: Callable[[Value], float | None]) -> Activation | None:
    """The activation that alone reads x, if nothing else sees any value inside it."""
    formulas, nodes = {x: _X}, list[Node]()
    waiting = deque([x])
    try:
        while waiting:
            value = waiting.popleft()
            if value.is_output or len(value.readers) > MAX_NODES or len(nodes) > MAX_NODES:
                return None
            for node in value.readers:
                if node in nodes or not (formula := _evaluate(node, formulas, scalar)):
                    continue
                if node.scope is not x.scope or not node.result:
                    return None
                nodes.append(node)
                if all(_only_read_by(inner, nodes) for inner in formulas):
                    for name, known in _KNOWN.items():
                        if formula.resembles(known):
                            return Activation(name, nodes)
                formulas[node.result] = formula
                waiting.append(node.result)
    except _Unlike:
        pass
    return None


def _only_read_by(value: Value, nodes: list[Node]) -> bool:
    return not value.is_output and all(reader in nodes for reader in value.readers)


def _evaluate(
    node: Node, formulas: dict[Value, _Formula], scalar: Callable[[Value], float | None]
) -> _Formula | None:
    """None while an input is not known."""
    if (node.op, len(node.inputs)) not in _OPS:
        raise _Unlike
    operands = []
    for value in node.inputs:
        if value in formulas:
            operands.append(formulas[value])
        elif value and (number := scalar(value)) is not None:
            operands.append(_number(number))
        else:
            return None
    return _OPS[node.op, len(operands)](node.proto, *operands)
