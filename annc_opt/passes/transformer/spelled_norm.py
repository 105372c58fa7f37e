"""Recognizes LayerNorm and RMSNorm in the arithmetic that spells them out.

The search starts at the square root. What comes after it is multiplied out, so that
`(x - mean) / root * g + b` and `x * (g / root) + (b - mean * (g / root))` come out alike.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from annc_opt.ir import Node, Value, ops
from annc_opt.ir.symbolic import shapes
from annc_opt.ir.symbolic.known import Known
from annc_opt.ir.walks import reached
from annc_opt.passes.context import Refusal
from annc_opt.passes.transformer import walking
from annc_opt.passes.transformer.walking import describe

# A sum of products: the factors of each, with its coefficient. A factor is one of the three names
# below, or a value from outside the norm.
Polynomial = dict[frozenset[str | Value], float]
_X, _MEAN, _INVERSE = "x", "mean", "1 / root"
_MAX_DEPTH = 8


@dataclass
class Parts:
    x: Value
    epsilon: float
    centered: bool
    result: Value
    nodes: list[Node] = field(default_factory=list)
    scale: Value | None = None
    bias: Value | None = None


class _Unlike(Exception):
    """No norm is computed this way."""


def recognize(root: Node, known: Known) -> Parts | None:
    """`root` is a square root, its reciprocal, or a power."""
    try:
        return _Reader(root, known).parts()
    except _Unlike:
        return None


class _Reader:
    def __init__(self, root: Node, known: Known) -> None:
        self._known = known
        power = self._number(root, 0.5, -0.5) if root.is_a(ops.Pow) else None
        self._is_inverse = root.is_a(ops.Rsqrt) or power == -0.5
        total = walking.made_by(root.operands[0], known, ops.Add)
        if not (total and root.result and (found := walking.with_number(total, known))):
            raise _Unlike
        self._start = root.result
        variance, self._epsilon = found
        self._x, self._centered = self._of_variance(variance)

    def parts(self) -> Parts:
        """The longest run of nodes that is a norm, and whose inner values nothing else reads."""
        found, values = [], [self._start]
        for value in values:
            if parts := self._ending_at(value):
                found.append(parts)
            readers = (node for node in value.readers if node.graph is value.graph)
            values += [
                node.result
                for node in readers
                if self._is_arithmetic(node)
                and node.result
                and node.result not in values
                and len(values) < 16
            ]
        if not found:
            raise _Unlike
        for parts in reversed(found):
            if not (outsider := self._outside_reader(parts)):
                return parts
        raise Refusal(outsider)

    def _is_arithmetic(self, node: Node) -> bool:
        return node.is_a(
            ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Neg, ops.Reciprocal
        ) or walking.is_no_op(node, self._known)

    def _number(self, node: Node, *allowed: float) -> float:
        found = walking.with_number(node, self._known)
        if not found or found[1] not in allowed:
            raise _Unlike
        return found[1]

    def _plain(self, value: Value) -> Value:
        return walking.plain(value, self._known)

    def _mean_of(self, value: Value) -> Value | None:
        """What the value is the mean of, over the last axis."""
        node = self._plain(value).producer
        if not (node and (op := node.means(ops.Reduce)) and op.to == "mean" and op.keeps_axes):
            return None
        last = len(self._known.shape(op.operands[0])) - 1
        is_last = shapes.reduced_axes(op, self._known) == {last}
        return self._plain(op.operands[0]) if is_last else None

    def _less_its_mean(self, node: Node | None) -> Value | None:
        """The x of x - mean(x)."""
        x = self._plain(node.operands[0]) if node else None
        return x if node and self._mean_of(node.operands[1]) is x else None

    def _root_of_square(self, value: Value | None) -> Value | None:
        node = value and walking.made_by(value, self._known, ops.Square, ops.Pow, ops.Mul)
        if not node:
            return None
        if node.is_a(ops.Pow):
            self._number(node, 2)
        x = self._plain(node.operands[0])
        return None if node.is_a(ops.Mul) and self._plain(node.operands[1]) is not x else x

    def _of_variance(self, variance: Value) -> tuple[Value, bool]:
        """x, and whether the variance is taken about its mean."""
        known = self._known
        if floor := walking.made_by(variance, known, ops.Maximum):
            self._number(floor, 0)
            variance = next(each for each in floor.operands if known.scalar(each) is None)
        if difference := walking.made_by(variance, known, ops.Sub):
            # mean(d * d) - mean(d) ** 2, where d is x or x less its mean
            d = self._root_of_square(self._mean_of(difference.operands[0]))
            mean = self._root_of_square(difference.operands[1])
            if not (d and mean and self._mean_of(mean) is d):
                raise _Unlike
            return self._less_its_mean(walking.made_by(d, known, ops.Sub)) or d, True
        if not (squares := self._mean_of(variance)):
            raise _Unlike
        if x := self._less_its_mean(walking.made_by(squares, known, ops.SquaredDifference)):
            return x, True
        if not (d := self._root_of_square(squares)):
            raise _Unlike
        x = self._less_its_mean(walking.made_by(d, known, ops.Sub))
        return x or d, x is not None

    def _ending_at(self, result: Value) -> Parts | None:
        try:
            terms = self._expand(result, _MAX_DEPTH)
        except _Unlike:
            return None
        main = [factors for factors in terms if _X in factors]
        scales = [each for factors in main for each in factors if isinstance(each, Value)]
        biases = [
            each
            for factors in terms
            if len(factors) == 1
            for each in factors
            if isinstance(each, Value)
        ]
        scales, biases = scales[:1], biases[:1]
        wanted: Polynomial = {frozenset([_X, _INVERSE, *scales]): 1}
        wanted |= {frozenset([_MEAN, _INVERSE, *scales]): -1} if self._centered else {}
        wanted |= {frozenset(biases): 1} if biases else {}
        if terms != wanted:
            return None
        parts = Parts(self._x, self._epsilon, self._centered, result)
        parts.scale, parts.bias = next(iter(scales), None), next(iter(biases), None)
        parts.nodes = self._nodes_between(result, {self._x, *scales, *biases})
        return parts

    def _expand(self, value: Value, depth: int) -> Polynomial:
        value, known = self._plain(value), self._known
        node = value.producer
        if value is self._x:
            return {frozenset([_X]): 1}
        if value is self._start and self._is_inverse:
            return {frozenset([_INVERSE]): 1}
        if self._mean_of(value) is self._x:
            return {frozenset([_MEAN]): 1}
        if self._is_per_feature(value):
            return {frozenset([value]): 1}
        if (number := known.scalar(value)) is not None and len(known.shape(value)) <= len(
            known.shape(self._x)
        ):
            return {frozenset(): number}
        if not (node and depth and self._is_arithmetic(node)):
            raise _Unlike
        if node.is_a(ops.Div, ops.Reciprocal):
            *above, below = node.operands
            if self._plain(below) is not self._start or self._is_inverse:
                raise _Unlike
            top = self._expand(above[0], depth - 1) if above else {frozenset(): 1.0}
            return _times(top, {frozenset([_INVERSE]): 1})
        a, *others = (self._expand(each, depth - 1) for each in node.operands)
        if node.is_a(ops.Mul, ops.Neg):
            return _times(a, others[0] if others else {frozenset(): -1})
        return _plus(a, _times(others[0], {frozenset(): 1 if node.is_a(ops.Add) else -1}))

    def _is_per_feature(self, value: Value) -> bool:
        """Whether it is a scale or a bias: fixed or given, with one number for each feature."""
        shape, whole = self._known.shape(value), self._known.shape(self._x)
        is_vector = bool(shape) and shapes.padded(shape, len(whole)) == shapes.padded(
            whole[-1:], len(whole)
        )
        return is_vector and (value.is_fixed or len(shape) < len(whole) or not value.producer)

    def _nodes_between(self, result: Value, given: set[Value]) -> list[Node]:
        def inner_operands(value: Value) -> Iterator[Value]:
            for each in value.producer.operands if value.producer else ():
                if not (each in given or each.is_fixed) and self._known.scalar(each) is None:
                    yield each

        return [value.producer for value in reached([result], inner_operands) if value.producer]

    def _outside_reader(self, parts: Parts) -> str | None:
        for value in (each for node in parts.nodes for each in node.outputs if each):
            if value is parts.result or self._plain(value) is self._x:
                continue
            if value.is_output:
                return "a value inside it is also an output"
            for reader in walking.data_readers(value):
                if reader not in parts.nodes:
                    return f"{describe(reader)} also reads a value inside it"
        return None


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    result: Polynomial = {}
    for factors, coefficient in a.items():
        if any(factors & others for others in b) or len(a) * len(b) > 4:
            raise _Unlike
        result = _plus(result, {factors | others: coefficient * c for others, c in b.items()})
    return result


def _plus(a: Polynomial, b: Polynomial) -> Polynomial:
    if a.keys() & b.keys():  # terms that cancel would not do so in float32
        raise _Unlike
    return a | b
