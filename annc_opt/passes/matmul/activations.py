"""An activation, however an exporter spells it.

before:  y * 0.5 * (1 + erf(y / sqrt(2))), where y = x @ w
after:   call(x, packed w) with the activation "gelu"

The nodes after a product are evaluated symbolically, as a polynomial in x and in functions of
such polynomials. Every order and grouping of the same formula then comes out alike.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from annc_opt.ir import Meaning, Node, Value, ops
from annc_opt.passes.context import Context

MAX_NODES = 24
MAX_TERMS = 8
# Constants must match to the six digits that people write.
_TOLERANCE = 3e-6

# The number that a value holds, if it is a constant that can take part in an activation.
Scalar = Callable[[Value], float | None]


class _Unlike(Exception):
    """No activation is computed this way."""


class _Application(NamedTuple):
    function: str
    argument: _Polynomial


class _Term(NamedTuple):
    """coefficient * x**power * calls"""

    power: int
    calls: tuple[_Application, ...]
    coefficient: float


@dataclass(frozen=True, order=True)
class _Polynomial:
    terms: tuple[_Term, ...]

    @staticmethod
    def of(*terms: _Term) -> _Polynomial:
        # Terms that cancel, and huge or tiny factors, could behave otherwise in float32.
        sums: dict[tuple[int, tuple[_Application, ...]], float] = {}
        for power, calls, coefficient in terms:
            earlier = sums.get((power, calls), 0.0)
            if earlier * coefficient < 0 or len(calls) > 1 or not 1e-3 < abs(coefficient) < 1e3:
                raise _Unlike
            sums[power, calls] = earlier + coefficient
        if len(sums) > MAX_TERMS:
            raise _Unlike
        return _Polynomial(tuple(sorted(_Term(*key, total) for key, total in sums.items())))

    def __add__(self, other: _Polynomial) -> _Polynomial:
        return _Polynomial.of(*self.terms, *other.terms)

    def __mul__(self, other: _Polynomial) -> _Polynomial:
        return _Polynomial.of(
            *(
                _Term(a.power + b.power, a.calls + b.calls, a.coefficient * b.coefficient)
                for a in self.terms
                for b in other.terms
            )
        )

    def __neg__(self) -> _Polynomial:
        return self * _number(-1)

    def number(self) -> float:
        if [term[:2] for term in self.terms] != [(0, ())]:
            raise _Unlike
        return self.terms[0].coefficient

    def resembles(self, other: _Polynomial) -> bool:
        return len(self.terms) == len(other.terms) and all(
            a.power == b.power
            and math.isclose(a.coefficient, b.coefficient, rel_tol=_TOLERANCE)
            and [call.function for call in a.calls] == [call.function for call in b.calls]
            and all(p.argument.resembles(q.argument) for p, q in zip(a.calls, b.calls, strict=True))
            for a, b in zip(self.terms, other.terms, strict=True)
        )


def _number(value: float) -> _Polynomial:
    return _Polynomial.of(_Term(0, (), value))


def _call(function: str, argument: _Polynomial) -> _Polynomial:
    if function in ("erf", "tanh") and argument.terms[0].coefficient < 0:
        return -_call(function, -argument)
    return _Polynomial.of(_Term(0, (_Application(function, argument),), 1))


def _gelu(x: _Polynomial, approximation: str = "none") -> _Polynomial:
    if approximation == "none":
        step = _call("erf", x * _number(math.sqrt(0.5)))
    elif approximation == "tanh":
        step = _call("tanh", (x + x * x * x * _number(0.044715)) * _number(math.sqrt(2 / math.pi)))
    else:
        raise _Unlike
    return x * _number(0.5) * (_number(1) + step)


def _swish(x: _Polynomial, alpha: float = 1) -> _Polynomial:
    return x * _call("sigmoid", x * _number(alpha))


def _clipped(x: _Polynomial, height: float) -> _Polynomial:
    """x, limited to the range from 0 to `height`."""
    return _number(height) * _call("clip", x * _number(1 / height))


def _hard_swish(x: _Polynomial) -> _Polynomial:
    return x * _clipped(x * _number(1 / 6) + _number(0.5), 1)


def _power(x: _Polynomial, exponent: _Polynomial) -> _Polynomial:
    if exponent.number() not in (2, 3):
        raise _Unlike
    return x * x * x if exponent.number() == 3 else x * x


_X = _Polynomial.of(_Term(1, (), 1))
_KNOWN = {
    "relu": _call("relu", _X),
    "sigmoid": _call("sigmoid", _X),
    "tanh": _call("tanh", _X),
    "silu": _swish(_X),
    "gelu": _gelu(_X),
    "gelu-tanh": _gelu(_X, "tanh"),
}
# Only convolutions have these.
_KNOWN_IN_IMAGES = {
    **_KNOWN,
    "relu6": _clipped(_X, 6),
    "hard-swish": _hard_swish(_X),
    "leaky-relu": _call("leaky-relu", _X),
}
# The ops without attributes that an activation can be spelled with.
_OPS: dict[type[Meaning], Callable[..., _Polynomial]] = {
    ops.Add: lambda a, b: a + b,
    ops.Sub: lambda a, b: a + -b,
    ops.Mul: lambda a, b: a * b,
    ops.Div: lambda a, b: a * _number(1 / b.number()),
    ops.Pow: lambda a, b: _power(a, b),
    ops.Neg: lambda x: -x,
    ops.Square: lambda x: x * x,
    ops.Identity: lambda x: x,
    ops.Relu: lambda x: _call("relu", x),
    ops.Sigmoid: lambda x: _call("sigmoid", x),
    ops.Tanh: lambda x: _call("tanh", x),
    ops.Erf: lambda x: _call("erf", x),
    ops.HardSwish: _hard_swish,
    ops.Erfc: lambda x: _number(1) + -_call("erf", x),
}


class Activation(NamedTuple):
    name: str
    nodes: list[Node]  # the last gives the result


def match(x: Value, context: Context, scalar: Scalar, is_image: bool) -> Activation | None:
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
                if node.graph is not x.graph or not (node.result and context.is_free(node)):
                    return None
                nodes.append(node)
                is_enclosed = all(_only_read_by(inner, nodes) for inner in formulas)
                if is_enclosed and (name := _name_of(formula, is_image)):
                    return Activation(name, nodes)
                formulas[node.result] = formula
                waiting.append(node.result)
    except _Unlike:
        pass
    return None


def name_of_node(node: Node) -> str | None:
    """The activation that one node is by itself, whoever else reads its operand."""
    if len(node.operands) == 1:
        with suppress(_Unlike):
            formula = _evaluate(node, {node.operands[0]: _X}, lambda value: None)
            return _name_of(formula, is_image=True) if formula else None
    return None


def _name_of(formula: _Polynomial, is_image: bool) -> str | None:
    known = _KNOWN_IN_IMAGES if is_image else _KNOWN
    return next((name for name in known if formula.resembles(known[name])), None)


def _only_read_by(value: Value, nodes: list[Node]) -> bool:
    return not value.is_output and all(reader in nodes for reader in value.readers)


def _evaluate(node: Node, formulas: dict[Value, _Polynomial], scalar: Scalar) -> _Polynomial | None:
    """None while an operand is not known."""
    operands = []
    for value in node.operands:
        if value in formulas:
            operands.append(formulas[value])
        elif (number := scalar(value)) is not None:
            operands.append(_number(number))
        else:
            return None
    op = node.meaning
    match op, operands:
        case ops.Identity(is_named=True), _:
            raise _Unlike
        case ops.Gelu(approximate=approximate), [x]:
            return _gelu(x, approximate)
        case ops.Swish(alpha=alpha), [x]:
            return _swish(x, alpha)
        case ops.Clip(low=0, high=high), [x] if high > 0:
            return _clipped(x, high)
        case ops.HardSigmoid(alpha=alpha, beta=beta), [x]:
            return _clipped(x * _number(alpha) + _number(beta), 1)
        case ops.LeakyRelu(slope=slope), [x] if math.isfinite(slope) and len(formulas) == 1:
            # The formula does not hold the slope, so this op must be the whole activation.
            if not node.operands[0].sole_reader:
                raise _Unlike
            return _call("leaky-relu", x)
    if type(op) not in _OPS:
        raise _Unlike
    return _OPS[type(op)](*operands)
