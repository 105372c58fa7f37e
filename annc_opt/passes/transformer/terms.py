"""Writes the stock ops around a fused one. Equal requests share one expression."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from annc_opt.ir import Constant, Graph, Node, Stock, Term, Value, ops
from annc_opt.ir.constant import literal
from annc_opt.ir.symbolic import shapes, sizes
from annc_opt.ir.symbolic.known import Known, Unknowable
from annc_opt.ir.symbolic.sizes import Formula, Shape, Size
from kpgemm.shared.ops.algebra import StockKind

_FOLDED = (
    ops.Multiplying,
    ops.Elementwise,
    ops.Reshape,
    ops.Convolution,
    ops.BatchNorm,
    ops.BiasGelu,
)


@dataclass(frozen=True)
class Tensor:
    term: Term
    shape: Shape


def integers(*values: int) -> Term:
    return literal(np.array(values, np.int64))


class Terms:
    """A size is read at run time from the first tensor that has it, which is mostly an input.

    `before` is the first node whose results may not be used for that, as it is being replaced.
    """

    def __init__(self, graph: Graph, known: Known, bypassed: Container[Value]) -> None:
        self._graph = graph
        self._known = known
        self._bypassed = bypassed
        self._written: dict[Hashable, Stock] = {}
        self.position = {node: position for position, node in enumerate(graph.nodes)}

    def stock(self, kind: StockKind, *operands: Term, **attrs: Any) -> Stock:
        key = kind, operands, tuple(attrs.items())
        return self._written.setdefault(key, Stock(kind, operands, attrs))

    def of(self, value: Value) -> Tensor:
        return Tensor(value, self._known.shape(value))

    def transposed(self, x: Tensor, order: Sequence[int]) -> Tensor:
        """x gets leading axes of size 1 if the order names more than it has."""
        if list(order) == sorted(order):
            return x
        x = self._with_ones(x, shapes.padded(x.shape, len(order))) or x
        term = self.stock("transpose", x.term, perm=tuple(order))
        return Tensor(term, tuple(x.shape[axis] for axis in order))

    def reshaped(self, x: Tensor, shape: Shape, before: Node) -> Tensor:
        if found := self._with_ones(x, shape):
            return found
        kept = 0
        while kept < min(len(shape), len(x.shape)) and shape[kept] == x.shape[kept]:
            kept += 1
        if all(isinstance(size, int) for size in shape[kept:]):
            rank = len(x.shape)
            term = self.stock(
                "reshape_end", x.term, axes=rank - kept, sizes=shape[kept:], rank=rank
            )
            return Tensor(term, shape)
        is_inferred = sum(not isinstance(size, int) for size in shape) == 1
        parts = [
            None if is_inferred and not isinstance(size, int) else self._size(size, before, x)
            for size in shape
        ]
        if parts.count(None) > 1:
            raise Unknowable
        wanted = self._joined([integers(-1) if part is None else part for part in parts])
        return Tensor(self.stock("reshape", x.term, wanted, zero_copies=False), shape)

    def expanded(self, x: Tensor, shape: Shape, before: Node) -> Tensor:
        if shapes.padded(x.shape, len(shape)) == shape:
            return x
        return Tensor(self.stock("expand", x.term, self.sizes(shape, before, x)), shape)

    def sizes(self, shape: Shape, before: Node, near: Tensor | None = None) -> Term:
        """The shape as a list of int64."""
        parts = [self._size(size, before, near) for size in shape]
        if None in parts:
            raise Unknowable
        return self._joined([part for part in parts if part is not None] or [integers()])

    def _joined(self, parts: list[Term]) -> Term:
        numbers = [
            part.evaluate().item() for part in parts if isinstance(part, Constant) and part.size
        ]
        if len(numbers) == len(parts):
            return integers(*numbers)
        return parts[0] if len(parts) == 1 else self.stock("concat", *parts, axis=0)

    def _with_ones(self, x: Tensor, shape: Shape) -> Tensor | None:
        """If the shape is x's with some axes of size 1 added."""
        remaining, added = list(x.shape), []
        for axis, size in enumerate(shape):
            if remaining and self._known.equations.same(remaining[0], size):
                remaining.pop(0)
            else:
                added.append(axis)
        if remaining or any(shape[axis] != 1 for axis in added):
            return None
        return Tensor(
            self.stock("unsqueeze", x.term, axes=tuple(added)) if added else x.term, shape
        )

    def _size(self, size: Size, before: Node, near: Tensor | None) -> Term | None:
        if isinstance(size, int):
            return integers(size)
        earlier = itertools.takewhile(
            lambda holder: holder[0] < self.position[before], self._holders.get(size, ())
        )
        holders = [(value, axis) for _, value, axis in earlier if value not in self._bypassed]
        if lasting := next((each for each in holders if _is_sure_to_stay(each[0])), None):
            return self._axis_of(*lasting)
        if near and size in near.shape:
            return self._axis_of(near.term, near.shape.index(size))
        computed = self._computed(size, before, near)
        return self._axis_of(*holders[0]) if holders and not computed else computed

    def _computed(self, size: Formula, before: Node, near: Tensor | None) -> Term | None:
        """A size that no tensor has, from the sizes in its formula."""
        atom = sizes.atom_of(size)
        join: Callable[[Term, Term], Term]
        if isinstance(atom, sizes.Sum | sizes.Broadcast):
            parts = sorted(atom.parts, key=hash)
            join = partial(self.stock, "add") if isinstance(atom, sizes.Sum) else self._broadcast
        elif not atom and sizes.is_whole(size):
            powers = sorted(size.powers, key=hash)
            parts = [sizes.of(each) for each, exponent in powers for _ in range(exponent)]
            parts += [int(size.factor)] * (size.factor != 1)
            join = partial(self.stock, "mul")
        else:
            return None
        found = list(filter(None, (self._size(part, before, near) for part in parts)))
        return reduce(join, found) if len(found) == len(parts) else None

    def _broadcast(self, a: Term, b: Term) -> Term:
        """b if a is 1, else a, in ops that every opset has."""
        is_one = self.stock("cast", self.stock("equal", a, integers(1)), to="int64")
        return self.stock("add", a, self.stock("mul", is_one, self.stock("add", b, integers(-1))))

    def _axis_of(self, x: Term, axis: int) -> Term:
        return self.stock("slice", self.stock("long_shape", x), axis=0, start=axis, stop=axis + 1)

    @cached_property
    def _holders(self) -> dict[Size, list[tuple[int, Value, int]]]:
        """For each size, in order: the position of a node that gives it, the value and the axis."""
        holders: dict[Size, list[tuple[int, Value, int]]] = {}
        nodes = self._graph.nodes
        read = dict.fromkeys(value for node in nodes for value in node.inputs if value)
        given = [(-1, value) for value in read if value.producer not in self.position]
        made = [(self.position[node], value) for node in nodes for value in node.outputs if value]
        for position, value in (*given, *made):
            # Not the simplified shape: an empty cache need not have the batch size of the rest.
            for axis, size in enumerate(self._known.recorded_shape(value) or ()):
                holders.setdefault(size, []).append((position, value, axis))
        return holders


def _is_sure_to_stay(value: Value) -> bool:
    """Reading a value that a later pass folds into a call would keep the old product alive too."""
    may_be_folded = value.producer and value.producer.is_a(*_FOLDED)
    return not may_be_folded or any(node.is_a(ops.ShapeOf) for node in value.readers)
