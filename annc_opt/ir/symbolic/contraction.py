"""A matrix product or an einsum, as labelled axes."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from annc_opt.ir import Node, Value, ops
from annc_opt.ir.symbolic import sizes
from annc_opt.ir.symbolic.known import Known, Unknowable
from annc_opt.ir.symbolic.sizes import Shape, Size

Labels = tuple[Hashable, ...]


def only_multiplies(node: Node) -> bool:
    """Whether it adds nothing to the product, and applies no activation."""
    return len(node.operands) == 2 and not ((op := node.means(ops.MatMul)) and op.activation)


def factor(node: Node) -> float:
    """What it scales the product by."""
    return op.alpha if (op := node.means(ops.MatMul)) else 1.0


@dataclass(frozen=True)
class Operand:
    value: Value
    labels: Labels
    shape: Shape

    def size(self, label: Hashable) -> Size:
        return self.shape[self.labels.index(label)] if label in self.labels else 1


@dataclass(frozen=True)
class Contraction:
    operands: tuple[Operand, Operand]
    labels: Labels  # of the result

    @property
    def summed(self) -> Labels:
        found = (label for each in self.operands for label in each.labels)
        return tuple(dict.fromkeys(label for label in found if label not in self.labels))

    @property
    def shape(self) -> Shape:
        return tuple(
            sizes.broadcast(each.size(label) for each in self.operands) for label in self.labels
        )


def contraction(node: Node, known: Known) -> Contraction:
    values = node.operands[:2]
    if len(values) != 2 or node.meaning.obstacle:
        raise Unknowable
    shapes = [known.shape(value) for value in values]
    if op := node.means(ops.MatMul):
        *labels, result = _of_matmul(op, *map(len, shapes))
    else:
        *labels, result = _of_einsum(node.expect(ops.Einsum), *map(len, shapes))
    a, b = map(Operand, values, labels, shapes)
    for each in a, b:
        if not len(set(each.labels)) == len(each.labels) == len(each.shape):
            raise Unknowable
    return Contraction((a, b), result)


def _leading(count: int) -> Labels:
    """Axes that broadcast are matched up from the right."""
    return tuple(range(-count, 0))


def _of_matmul(op: ops.MatMul, a: int, b: int) -> tuple[Labels, Labels, Labels]:
    left = ("k", "m") if op.transposes[0] else ("m", "k")
    right = ("n", "k") if op.transposes[1] else ("k", "n")
    result = (*_leading(max(a, b) - 2), *["m"] * (a > 1), *["n"] * (b > 1))
    return (
        (*_leading(a - 2), *left) if a > 1 else ("k",),
        (*_leading(b - 2), *right) if b > 1 else ("k",),
        result,
    )


def _of_einsum(op: ops.Einsum, a: int, b: int) -> tuple[Labels, Labels, Labels]:
    given, arrow, result = op.equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != 2 or not arrow:
        raise Unknowable
    spans = [rank - len(term.replace("...", "")) for term, rank in zip(terms, (a, b), strict=True)]

    def expanded(term: str, span: int) -> Labels:
        before, dots, after = term.partition("...")
        return (*before, *_leading(span if dots else 0), *after)

    return expanded(terms[0], spans[0]), expanded(terms[1], spans[1]), expanded(result, max(spans))
