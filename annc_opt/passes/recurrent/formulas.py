"""What each value of a graph computes, in the few terms that a recurrent cell is made of.

Some columns of a product are the product with those columns of its weight. So a gate has the same
formula whether the graph splits the weights or the results.

Formulas are compared by identity. A value that is none of these stands for itself.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, TypeAlias

from annc_opt.ir import Constant, Graph, Meaning, Value, ops

Formula: TypeAlias = "Value | Constant | Times | Sum | Applied"

_MOST_TERMS = 4  # a gate has two products and up to two biases
_MATRICES = range(2, 3)


@dataclass(frozen=True, eq=False)
class Times:
    """A matrix times a constant one. It is always a term of a Sum."""

    operand: Formula
    weight: Constant


@dataclass(frozen=True, eq=False)
class Sum:
    terms: Sequence[Formula]


@dataclass(frozen=True, eq=False)
class Applied:
    function: Literal["sigmoid", "tanh", "one minus", "mul", "where"]
    operands: Sequence[Formula]


class Formulas:
    """Call it with a value of the graph."""

    def __init__(self, graph: Graph) -> None:
        self._found: dict[Value, Formula] = {}
        for node in (each for each in graph.nodes if not each.meaning.obstacle):
            with suppress(ValueError):  # a weight's expression has grown too large
                results = zip(node.outputs, self._results(node.meaning), strict=False)
                self._found.update((value, found) for value, found in results if value and found)

    def __call__(self, value: Value) -> Formula:
        return value.constant or self._found.get(value, value)

    def _results(self, op: Meaning) -> Iterator[Formula | None]:
        operands = [self(each) for each in op.operands]
        match op, operands:
            case ops.Identity(), [x]:
                yield x
            case ops.Tile(), [x] if set(op.times.integers or ()) == {1}:
                yield x
            case ops.MatMul(transposes=(False, flips)), [x, Constant(shape=[_, _]) as weight]:
                weight = weight.swap_last_axes() if flips else weight
                yield Sum([Times(x, weight)]) if op.ranks[0] == _MATRICES else None
            case ops.Add(), _:
                terms = [t for e in operands for t in (e.terms if isinstance(e, Sum) else [e])]
                yield Sum(terms) if len(terms) <= _MOST_TERMS else None
            case ops.Split(axis=Value(integers=[1 | -1]), sizes=()), [Sum() as whole]:
                width = _width(whole)
                if 0 < op.count <= _MOST_TERMS and width and width % op.count == 0:
                    size = width // op.count
                    yield from (_cut(whole, slice(at, at + size)) for at in range(0, width, size))
            case ops.StridedSlice(), [Sum() as whole] if _width(whole):
                yield (columns := _columns(op)) and _cut(whole, columns)
            case ops.Sigmoid(), _:
                yield Applied("sigmoid", operands)
            case ops.Tanh(), _:
                yield Applied("tanh", operands)
            case ops.Where(), _:
                yield Applied("where", operands)
            case ops.Sub(), [_, x] if op.operands[0].scalar == 1:
                yield Applied("one minus", [x])
            # Outside training, Keras 2's dropout multiplies by ones.
            case ops.Mul(), [x, Value() as ones] if self._is_ones_like(ones, x):
                yield x
            case ops.Mul(), _:
                yield Applied("mul", sorted(operands, key=_place_in_a_product))

    def _is_ones_like(self, value: Value, other: Formula) -> bool:
        fill = fill_of(value, 1)
        like = fill and shaped_like(fill)
        return bool(like and self(like) is other)


def fill_of(value: Value, number: float) -> ops.Fill | None:
    """The op that makes the value, if it repeats this number."""
    fill = value.producer.means(ops.Fill) if value.producer else None
    repeated = fill and (fill.value.scalar if isinstance(fill.value, Value) else fill.value.item())
    return fill if repeated == number else None


def shaped_like(fill: ops.Fill) -> Value | None:
    """The tensor whose shape the op takes, if there is one."""
    measuring = fill.shape.producer if isinstance(fill.shape, Value) else None
    return measuring.operands[0] if measuring and measuring.is_a(ops.ShapeOf) else fill.like


def _place_in_a_product(factor: Formula) -> int:
    """The factor that acts as a gate comes first."""
    is_gate = isinstance(factor, Applied) and factor.function in ("sigmoid", "one minus")
    return 0 if is_gate else 1


def _width(whole: Sum) -> int | None:
    """The number of columns, if the terms are products and vectors that all have that many."""
    shapes = {
        each.weight.shape[1:]
        if isinstance(each, Times)
        else each.shape
        if isinstance(each, Constant)
        else ()
        for each in whole.terms
    }
    is_matrix = any(isinstance(each, Times) for each in whole.terms)
    return shapes.pop()[0] if is_matrix and len(shapes) == 1 else None


def _columns(op: ops.StridedSlice) -> slice | None:
    """For `x[:, start:stop]`."""
    has_all_rows = op.begin_mask & op.end_mask & 1
    is_plain = has_all_rows and not (op.ellipsis_mask or op.new_axis_mask or op.shrink_axis_mask)
    match op.starts.integers, op.stops.integers, op.steps.integers:
        case [_, start], [_, stop], [1, 1] if is_plain:
            return slice(None if op.begin_mask & 2 else start, None if op.end_mask & 2 else stop)
    return None


def _cut(whole: Sum, columns: slice) -> Sum:
    def part(term: Formula) -> Formula:
        if isinstance(term, Times):
            return Times(term.operand, term.weight.slice([slice(None), columns]))
        assert isinstance(term, Constant)
        return term.slice([columns])

    return Sum([part(each) for each in whole.terms])
