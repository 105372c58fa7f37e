"""Recognizes activations by their algebra, so that any way of writing one is found.

Each node that depends on the product z alone is expanded to a polynomial in z and in functions of
such polynomials. An activation is a node whose polynomial is a known one.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from annc_opt.formats.tensorflow.analysis.graph import Node, Output

_MAX_NODES = 24
_MAX_TERMS = 8
_FUNCTIONS = ("Relu", "Sigmoid", "Tanh", "Erf")


@dataclass(frozen=True)
class _Polynomial:
    """The coefficient of each product of factors. A factor is "z" or a text like "Erf(…)"."""

    terms: Mapping[tuple[str, ...], float]

    def __add__(self, other: _Polynomial) -> _Polynomial:
        return _collected([*self.terms.items(), *other.terms.items()])

    def __mul__(self, other: _Polynomial) -> _Polynomial:
        pairs = itertools.product(self.terms.items(), other.terms.items())
        return _collected([(tuple(sorted(f + g)), a * b) for (f, a), (g, b) in pairs])

    def __str__(self) -> str:
        """To six digits, which is what float32 constants agree to."""
        return " + ".join(f"{a:.5e} {' '.join(f)}" for f, a in sorted(self.terms.items()))

    def inside(self, function: str) -> _Polynomial:
        if function in ("Erf", "Tanh") and all(a < 0 for a in self.terms.values()) and self.terms:
            return _number(-1) * (_number(-1) * self).inside(function)
        return _Polynomial({(f"{function}({self})",): 1.0})


def _collected(terms: Sequence[tuple[tuple[str, ...], float]]) -> _Polynomial:
    total: defaultdict[tuple[str, ...], float] = defaultdict(float)
    for factors, coefficient in terms:
        total[factors] += coefficient
    # A term that cancels stays: z - z is not 0 where z is infinite.
    return _Polynomial(total)


def _number(value: float) -> _Polynomial:
    return _Polynomial({(): value})


def _gated(gate: _Polynomial) -> _Polynomial:
    return _number(0.5) * _Z * (_number(1) + gate)


_Z = _Polynomial({("z",): 1.0})
_CUBIC = _number(math.sqrt(2 / math.pi)) * (_Z + _number(0.044715) * _Z * _Z * _Z)
_KNOWN = {
    str(_Z.inside("Relu")): "relu",
    str(_Z.inside("Sigmoid")): "sigmoid",
    str(_Z.inside("Tanh")): "tanh",
    str(_Z * _Z.inside("Sigmoid")): "silu",
    str(_gated((_number(math.sqrt(0.5)) * _Z).inside("Erf"))): "gelu",
    str(_gated(_CUBIC.inside("Tanh"))): "gelu-tanh",
}


def find_activation(
    z: Node, consumers: Mapping[Node, Sequence[Node]], may_fuse: Callable[[Node], bool]
) -> tuple[str, list[Node]] | None:
    """An activation of z and its nodes, the result last. Nothing else reads z or the others."""
    known = {z: _Z}
    region = [z]
    found = None
    for member in region:
        for node in consumers[member][:_MAX_NODES]:
            if node in known or len(region) > _MAX_NODES or not may_fuse(node):
                continue
            polynomial = _expand(node, [_operand(each, known) for each in node.inputs])
            if polynomial is None or len(polynomial.terms) > _MAX_TERMS:
                continue
            known[node] = polynomial
            region.append(node)
            name = _KNOWN.get(str(polynomial))
            if name and (nodes := _enclosed(region, consumers)):
                found = name, nodes
    return found


def _operand(output: Output, known: Mapping[Node, _Polynomial]) -> _Polynomial | None:
    if output.node in known:
        return known[output.node]
    constant = output.constant
    if constant is None or constant.shape or constant.sources:
        return None
    return _number(float(constant.evaluate()))


def _expand(node: Node, operands: Sequence[Any]) -> _Polynomial | None:
    if not all(operands) or any(len(str(each)) > 1000 for each in operands):
        return None
    result: _Polynomial | None = None
    match node.op, operands:
        case "Add" | "AddV2", [a, b]:
            result = a + b
        case "Sub", [a, b]:
            result = a + _number(-1) * b
        case "Mul", [a, b]:
            result = a * b
        case "RealDiv", [a, b] if list(b.terms) == [()] and b.terms[()]:
            result = a * _number(1 / b.terms[()])
        case "Neg", [a]:
            result = _number(-1) * a
        case "Square", [a]:
            result = a * a
        case "Pow", [a, b] if b.terms in ({(): 2}, {(): 3}):
            result = a * a if b.terms[()] == 2 else a * a * a
        case "Erfc", [a]:
            result = _number(1) + _number(-1) * a.inside("Erf")
        case function, [a] if function in _FUNCTIONS:
            result = a.inside(function)
    return result


def _enclosed(region: Sequence[Node], consumers: Mapping[Node, Sequence[Node]]) -> list[Node]:
    """The nodes from z to the last of the region, if only the last is used outside them."""
    needed = {region[-1]}
    for node in reversed(region[1:]):
        if node in needed:
            needed.update(each.node for each in node.inputs)
    nodes = [node for node in region if node in needed]
    inside = set(nodes)
    is_private = all(inside.issuperset(consumers[node]) for node in nodes[:-1])
    return nodes[1:] if is_private else []
