"""Reduces a mask to what it says, so that it need not be as large as the scores.

before:  Where(Expand(causal And padding), 0, -inf), of shape (batch, 1, queries, keys)
after:   two tests: a ramp of positions, and padding of shape (batch, 1, 1, keys)
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from annc_opt.ir import Array, Copy, Node, Value, ops
from annc_opt.ir.constant import literal
from annc_opt.ir.symbolic import items, shapes
from annc_opt.ir.symbolic.known import Known, Unknowable
from annc_opt.ir.symbolic.sizes import Size
from annc_opt.passes.transformer import ramps, walking
from annc_opt.passes.transformer.ramps import Ramp
from annc_opt.passes.transformer.terms import Tensor, Terms

_MAX_TESTS = 4
T = TypeVar("T")


@dataclass(frozen=True)
class Flags:
    """A test that passes where a bool tensor is `wanted`."""

    tensor: Tensor
    wanted: bool = True


# A ramp passes where it is not negative.
Test = Flags | Ramp


@dataclass(frozen=True, eq=False)
class Choice:
    """A tensor that is `passed` where every test passes, and `failed` elsewhere."""

    tests: tuple[Test, ...]
    passed: Array
    failed: Array

    def forms(self) -> Iterator[Choice]:
        """Itself, and with its test the other way round if there is just one."""
        yield self
        if len(self.tests) == 1:
            [test] = self.tests
            opposite = (
                test.opposite if isinstance(test, Ramp) else replace(test, wanted=not test.wanted)
            )
            yield Choice((opposite,), self.failed, self.passed)


def _everywhere(number: Array) -> Choice:
    return Choice((), number, number)


class Masks:
    """Results are kept, so layers that share a mask share what is made of it."""

    def __init__(self, known: Known, terms: Terms) -> None:
        self._known = known
        self._terms = terms
        self._choices: dict[Value, Choice | None] = {}
        self._narrowed: dict[Value, Tensor] = {}

    def number(self, value: Value) -> float | None:
        """The number that fills the whole tensor."""
        choice = self.choice(value)
        return float(choice.passed) if choice and not choice.tests else None

    def choice(self, value: Value, depth: int = 0) -> Choice | None:
        """The tensor as a choice between two numbers, which a bool one always is."""
        if value not in self._choices:
            found = None
            with suppress(Unknowable, ValueError):
                found = self._work_out(value, depth + 1) if depth < walking.MAX_WALK else None
            self._choices[value] = found
            if not found and self._known.dtype(value) == "bool" and self._known.has_shape(value):
                test = Flags(self.narrowed(value, depth))
                self._choices[value] = Choice((test,), np.array(True), np.array(False))
        return self._choices[value]

    def narrowed(self, value: Value, depth: int = 0) -> Tensor:
        """A tensor that broadcasts to this one, without the axes along which that repeats."""
        if value not in self._narrowed:
            found = None
            with suppress(Unknowable):
                found = self._narrow(value, depth + 1) if depth < walking.MAX_WALK else None
            self._narrowed[value] = found or self._terms.of(value)
        return self._narrowed[value]

    def failing_unless_equal(self, columns: Size, keys: Size, mask: Value) -> Tensor:
        """A mask that hides nothing, and fits the scores only if `mask` has a column for each key.

        Exporters size one window for all layers, and the graph would broadcast a single column.
        """
        if not mask.producer or mask.producer not in self._terms.position:
            raise Unknowable
        width = self._terms.sizes((2 * columns - keys,), mask.producer)
        return Tensor(self._terms.stock("expand", literal(np.array([True])), width), (keys,))

    def _work_out(self, value: Value, depth: int) -> Choice | None:
        known, node = self._known, value.producer
        with suppress(Unknowable):
            if len(numbers := np.unique(_numbers(known.items(value)))) == 1:
                return _everywhere(numbers.reshape(()))
        if node is None:
            return None
        if fill := node.means(ops.Fill):
            return _everywhere(_numbers(items.filling(fill, known)))
        if type(node.meaning) in ramps.COMPARISONS:
            with suppress(Unknowable):
                return _where_not_negative(ramps.compared(node, known), np.array(True))
        if not node.operands:
            return None
        if type(node.meaning) in items.ON_NUMBERS:
            return self._combined(node, value, depth)
        if not walking.moves_elements(node, known) and not node.is_a(ops.Triangle):
            return None
        inner = self.choice(node.operands[0], depth)
        if inner and (triangle := node.means(ops.Triangle)) and not inner.tests:
            return _where_not_negative([ramps.of_triangle(triangle, known)], inner.passed)
        if not inner or node.is_a(ops.Expand) or not inner.tests:
            return inner
        moves = ramps.kept_axes(value, known)
        return replace(inner, tests=tuple(self._moved(test, moves, node) for test in inner.tests))

    def _moved(self, test: Test, moves: dict[int, int], node: Node) -> Test:
        if isinstance(test, Ramp):
            return test.on_axes(moves)
        return replace(test, tensor=self._on_axes(test.tensor, moves, node))

    def _on_axes(self, x: Tensor, moves: dict[int, int], node: Node) -> Tensor:
        kept = {new: x.shape[old] for old, new in moves.items() if -old <= len(x.shape)}
        shape = tuple(kept.get(axis, 1) for axis in range(min(kept, default=0), 0))
        return self._terms.reshaped(x, shape, node)

    def _combined(self, node: Node, value: Value, depth: int) -> Choice | None:
        """An elementwise op on choices is a choice, if any failing test gives the same result."""
        operands = [self.choice(each, depth) for each in node.operands]
        dtype, choices = self._known.dtype(value), [each for each in operands if each]
        if not dtype or len(choices) != len(operands) or len(choices) > 3:
            return None
        for forms in itertools.product(*(choice.forms() for choice in choices)):
            groups = _distinct([form.tests for form in forms if form.tests])
            results = []
            for failing in itertools.product((False, True), repeat=len(groups)):
                failed = list(itertools.compress(groups, failing))
                numbers = [form.failed if form.tests in failed else form.passed for form in forms]
                results.append(items.compute(node.meaning, numbers, dtype))
            passed, *others = results
            tests = tuple(_distinct([test for group in groups for test in group]))
            if all(other == passed for other in others):
                return _everywhere(passed)
            if all(other == others[0] for other in others) and len(tests) <= _MAX_TESTS:
                return Choice(tests, passed, others[0])
        return None

    def _narrow(self, value: Value, depth: int) -> Tensor | None:
        node = value.producer
        if node is None or node.graph is not value.graph or value.constant:
            return None
        if fill := node.means(ops.Fill):
            return Tensor(literal(_numbers(items.filling(fill, self._known))), ())
        if node.is_a(ops.Expand):
            return self.narrowed(node.operands[0], depth)
        if type(node.meaning) in items.ON_NUMBERS:
            parts = {each: self.narrowed(each, depth) for each in node.operands}
            if all(part.term is each for each, part in parts.items()):
                return None
            inputs = [parts[each].term if each in parts else each for each in node.inputs]
            return Tensor(Copy(node, inputs), shapes.broadcast(p.shape for p in parts.values()))
        moves = ramps.kept_axes(value, self._known)
        inner = self.narrowed(node.operands[0], depth)
        return None if inner.term is node.operands[0] else self._on_axes(inner, moves, node)


def _numbers(found: Array) -> Array:
    if found.dtype == object:
        raise Unknowable
    return found


def _distinct(found: list[T]) -> list[T]:
    return [each for position, each in enumerate(found) if each not in found[:position]]


def _where_not_negative(found: list[Ramp], number: Array) -> Choice:
    tests = tuple(ramp for ramp in found if not ramp.is_never_negative)
    return Choice(tests, number, np.zeros_like(number)) if tests else _everywhere(number)
