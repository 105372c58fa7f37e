"""Finds how much of the rearranging after attention the fused op can do as it writes.

before:  (batch, heads, queries, size) -> Transpose -> Reshape
after:   the op writes (batch, queries, heads * size)
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from annc_opt.ir import Term, Value, ops
from annc_opt.ir.symbolic.known import Known, Unknowable
from annc_opt.ir.symbolic.sizes import Shape
from annc_opt.ir.symbolic.strides import Strided
from annc_opt.passes.transformer import walking
from annc_opt.passes.transformer.terms import Tensor, Terms
from kpgemm.shared.ops.heads import Order

# How each layout stores the axes (batch, heads, queries, size).
_STORED: dict[Order, tuple[int, ...]] = {
    "blw": (0, 2, 1, 3),
    "bhld": (0, 1, 2, 3),
    "lbw": (2, 0, 1, 3),
}


@dataclass(frozen=True)
class OutputLayout:
    order: Order
    values: tuple[Value, ...]  # from attention's own result to the one that is replaced
    finish: Callable[[Term], Term]  # turns the op's output into the last of them


def plan(
    result: Value, sizes: Shape, shape: Shape, axes: tuple[int, ...], known: Known, terms: Terms
) -> OutputLayout:
    """`sizes` are (batch, heads, queries, size). Reshaped to `shape` and then transposed by `axes`,
    they are `result`."""
    chain = _chain(result)
    options = [
        (length, order)
        for order in _STORED
        for length in _in_order(chain, _written(order, sizes, known).reshaped(shape), axes, known)
    ]
    for length, order in sorted(options, key=lambda option: -option[0]):
        values = tuple(chain[:length])
        with suppress(Unknowable):
            return _output(order, values, sizes, known.shape(values[-1]), (), terms)
    return _output("bhld", (result,), sizes, shape, axes, terms)


def _output(
    order: Order,
    values: tuple[Value, ...],
    sizes: Shape,
    shape: Shape,
    axes: tuple[int, ...],
    terms: Terms,
) -> OutputLayout:
    first, second, *rest = (sizes[axis] for axis in _STORED[order])
    written = sizes if order == "bhld" else (first, second, rest[0] * rest[1])
    before = values[0].producer
    assert before

    def finish(term: Term) -> Term:
        return terms.transposed(terms.reshaped(Tensor(term, written), shape, before), axes).term

    finish(values[0])  # raises now if some size cannot be had
    return OutputLayout(order, values, finish)


def _written(order: Order, sizes: Shape, known: Known) -> Strided:
    stored = _STORED[order]
    whole = Strided.whole(tuple(sizes[axis] for axis in stored), known.equations)
    return whole.transposed([stored.index(axis) for axis in range(4)])


def _chain(result: Value) -> list[Value]:
    chain = [result]
    while len(chain) < walking.MAX_WALK and (node := walking.only_reader(chain[-1])):
        if not node.is_a(ops.Reshaping, ops.Transpose) or not node.result or node.meaning.obstacle:
            break
        chain.append(node.result)
    return chain


def _in_order(
    chain: list[Value], x: Strided | None, axes: tuple[int, ...], known: Known
) -> Iterator[int]:
    """The lengths of chain that leave the elements in the order in which they were written."""
    x = x and x.transposed(axes)
    for length, value in enumerate(chain, 1):
        x = walking.moved(x, value, known) if x and length > 1 else x
        if x and x.is_in_order:
            yield length
