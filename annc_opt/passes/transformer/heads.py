"""Finds where the heads of a query, key or value lie in the tensor that they were cut from.

before:  x -> Split, Reshape, Transpose, Expand, times a number... -> (batch, heads, length, size)
after:   x, and a `Heads` that tells the fused op how to read it in place
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from annc_opt.ir import Node, Value
from annc_opt.ir.symbolic import sizes
from annc_opt.ir.symbolic.known import Known, Unknowable
from annc_opt.ir.symbolic.sizes import Shape
from annc_opt.ir.symbolic.strides import Strided
from annc_opt.passes.transformer import walking
from annc_opt.passes.transformer.terms import Tensor, Terms
from kpgemm.shared.ops.heads import Heads

# Turns an operand into (batch, heads, length, size).
Arrange = Callable[[Strided], Strided | None]


@dataclass(frozen=True)
class Located:
    source: Value
    shape: Shape  # that the source must be given, after `order`; empty if it has it
    heads: Heads
    count: int  # of distinct heads, which is fewer if the graph repeats them
    size: int
    scale: float = 1.0
    bypassed: tuple[Value, ...] = ()  # between the source and the operand
    order: tuple[int, ...] = ()  # a transposition that the host must do first

    def tensor(self, source: Tensor, terms: Terms, before: Node) -> Tensor:
        first = self.bypassed[0].producer if self.bypassed else None
        source = terms.transposed(source, self.order)
        return terms.reshaped(source, self.shape, first or before) if self.shape else source


def locate(
    operand: Value, arrange: Arrange, known: Known, terms: Terms, *, takes_scales: bool
) -> Iterator[Located]:
    """Every tensor that the operand can be read from, the earliest first."""
    chain, factors = _chain(operand, known, takes_scales)
    for first, source in enumerate(chain):
        x: Strided | None = Strided.whole(known.shape(source), known.equations)
        scale, later = 1.0, tuple(chain[first + 1 :])
        for value in later:
            scale *= factors.get(value, 1.0)
            x = x if x is None or value in factors else walking.moved(x, value, known)
        arranged = arrange(x) if x else None
        if arranged and (found := _within(source, known.shape(source), arranged, known)):
            found = replace(found, scale=scale, bypassed=later)
            if not later or _can_be_written(found, terms):
                yield found


def transposed(
    operand: Value, order: Sequence[int], arrange: Arrange, known: Known
) -> list[Located]:
    """The last resort, as for keys that are stored with their length last."""
    shape = known.shape(operand)
    x = Strided.whole(tuple(shape[axis] for axis in order), known.equations)
    arranged = arrange(x.transposed([order.index(axis) for axis in range(len(order))]))
    found = _within(operand, x.shape, arranged, known) if arranged else None
    return [replace(found, order=tuple(order))] if found else []


def _chain(
    operand: Value, known: Known, takes_scales: bool
) -> tuple[list[Value], dict[Value, float]]:
    """The values that lead to the operand, and the factors of those that only scale."""
    chain, factors = [operand], {}
    while (
        (node := chain[0].producer)
        and node.graph is operand.graph
        and len(chain) < walking.MAX_WALK
    ):
        if takes_scales and (scaled := walking.scaling(node, known)):
            earlier, factors[chain[0]] = scaled
        elif walking.moves_elements(node, known) and known.has_shape(node.operands[0]):
            earlier = node.operands[0]
        else:
            break
        chain.insert(0, earlier)
    return chain, factors


def _can_be_written(found: Located, terms: Terms) -> bool:
    first = found.bypassed[0].producer
    assert first
    try:
        found.tensor(terms.of(found.source), terms, first)
    except Unknowable:
        return False
    return True


def _within(source: Value, stored: Shape, x: Strided, known: Known) -> Located | None:
    """The source as one of the layouts that the ops read, if the strides are those of one."""
    x, _ = x.without_repeats(1)
    batch, count, length, size = map(known.equations.simplify, x.shape)
    total = sizes.product(stored)
    width = known.equations.quotient(total, batch * length)
    step, start = x.stride(1), x.offset
    if not (isinstance(count, int) and isinstance(size, int) and isinstance(width, int)):
        return None

    def has_strides(of_batch: sizes.Size, of_length: sizes.Size) -> bool:
        wanted = {0: of_batch, 2: of_length, 3: 1}
        found = {axis: x.stride(axis) for axis in wanted if x.shape[axis] != 1}
        return all(s is not None and known.equations.same(s, wanted[a]) for a, s in found.items())

    step = size if count == 1 else step
    if isinstance(step, int) and isinstance(start, int) and step >= size:
        fits = start >= 0 and start + (count - 1) * step + size <= width
        step = 0 if step == size else step
        if fits and has_strides(length * width, width):
            return Located(
                source, (batch, length, width), Heads(0, "blw", start, step), count, size
            )
        if fits and has_strides(width, batch * width):
            return Located(
                source, (length, batch, width), Heads(0, "lbw", start, step), count, size
            )
    if x.is_in_order and start == 0 and width == count * size:
        shape: Shape = (batch, count, length, size)
        # The op checks these sizes itself, so it needs no reshape to sizes that are assumed equal.
        shape = () if known.same(shape, stored) else shape
        return Located(source, shape, Heads(0, "bhld"), count, size)
    return None
