"""A matrix product that can be packed, and the expression that replaces it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from annc_opt.findings import Product
from annc_opt.ir import Call, Copy, Packed, Shape, Stock, Term, Value, ops
from annc_opt.ir.constant import literal
from annc_opt.ir.ops import ANY_RANK
from annc_opt.passes.matmul.fused import Fused, reshape_end
from kpgemm.shared.ops.matmul import Op


@dataclass(frozen=True, kw_only=True, slots=True)
class Linear(Fused):
    """Stock ops do whatever the call cannot, in the order of these fields."""

    x: Value
    x_order: Shape = ()  # a transposition of x
    merged_axes: int = 1  # the last axes of x that make up k
    x_ranks: range  # that x may have by then
    transposed: bool = False  # the call itself swaps the last two axes of x
    split: Shape | None = None  # the last axes of the output, where they are not just (n,)
    y_order: Shape = ()  # a transposition of the output
    dropped_axis: int | None = None  # a vector on the left is packed as a matrix of one row
    # These are not folded, so that the weight keeps its bits.
    alpha: float = 1.0
    addend: Value | None = None
    beta: float = 1.0
    last: Stock | None = None  # an activation that the node itself held, without its operand

    @property
    def is_open(self) -> bool:
        """Whether the call's output is the node's, so that what follows can join the call."""
        moves = self.y_order or self.dropped_axis is not None
        return not (moves or self.alpha != 1 or self.addend or self.last or self.activation)

    @property
    def takes_rows(self) -> bool:
        """Whether it is x @ w with one matrix, and the last axis of x is k."""
        moves = self.is_left or self.transposed or self.x_order or self.merged_axes > 1
        return not moves and len(self.weight.shape) == 2

    def takes_reshape(self) -> bool:
        return self.residual is None

    def takes_residual(self) -> bool:
        if self.residual or self.split is not None:
            return False
        if not self.reshapes:
            return True
        # The residual has the reshaped form, so x must be able to take that form instead.
        reshape, *others = self.reshapes
        zero_copies = reshape.expect(ops.Reshape).zero_copies
        may_copy_sizes = zero_copies and 0 in (reshape.operands[1].integers or [0])
        is_plain = not (self.is_left or self.transposed or len(self.weight.shape) > 2)
        return is_plain and self.features == (self.n,) and not (others or may_copy_sizes)

    def term(self, product: Product) -> Term:
        """The expression that gives `result`. `product` is what `describe` returned."""
        x, ranks, reshapes = self._operand(), self.x_ranks, self.reshapes
        if self.residual and reshapes:
            sizes = Stock("slice", reshapes[0].operands[1:], {"axis": 0, "start": 0, "stop": -1})
            shape = Stock("append", (sizes,), {"values": (self.k,)})
            x = Stock(
                "reshape", (x, shape), {"zero_copies": reshapes[0].expect(ops.Reshape).zero_copies}
            )
            ranks, reshapes = ANY_RANK, ()

        operands = (x, Packed(self.weight, product), self.flat_bias(), self.residual)
        op = partial(
            Op,
            transposed=self.transposed,
            bias=product.bias,
            residual=product.residual,
            activation=product.activation,
        )
        y = self._finished(Call(self.name, op, tuple(filter(None, operands)), ranks))
        for reshape in reshapes:
            y = Copy(reshape, (y, *reshape.inputs[1:]))
        return y

    def _operand(self) -> Term:
        x = _transposed(self.x, self.x_order)
        if self.merged_axes > 1:
            x = reshape_end(x, self.merged_axes, (self.k,), self._rank(self.merged_axes - 1))
        return x

    def _finished(self, y: Term) -> Term:
        if self.split is not None:
            y = reshape_end(y, 1, self.split, self._rank(0))
        y = _transposed(y, self.y_order)
        if self.dropped_axis is not None:
            y = Stock("squeeze", (y,), {"axis": self.dropped_axis})
        y = _times(y, self.alpha)
        if self.addend:
            y = Stock("add", (y, _times(self.addend, self.beta)))
        return replace(self.last, operands=(y,)) if self.last else y

    def _rank(self, extra: int) -> int | None:
        """The rank of the call's x plus `extra`, if that is certain."""
        return self.x_ranks.start + extra if len(self.x_ranks) == 1 else None


def _transposed(term: Term, order: Shape) -> Term:
    return Stock("transpose", (term,), {"perm": order}) if order else term


def _times(term: Term, factor: float) -> Term:
    return term if factor == 1 else Stock("mul", (term, literal(np.float32(factor))))
