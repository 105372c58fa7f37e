"""Small dense layers in a row, whose time goes on the calls as much as on the arithmetic.

before:  call(call(call(x, w0, b0), w1, b1), w2, b2)
after:   chain(x, w0, b0, w1, b1, w2, b2)

Only `all` uses this rule, since it needs format version 3.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from annc_opt.findings import Product
from annc_opt.ir import Call, Packed, Replacement, Term, Value
from annc_opt.passes.matmul.linear import Linear
from kpgemm.shared.format import Format
from kpgemm.shared.ops.chain import MOST_LAYERS, Chain
from kpgemm.shared.ops.matmul import Op

# Six such weights stay in L2, and a block of rows this wide stays near L1.
_MOST_WEIGHTS, _MOST_WIDTH = 40_000, 512


def runs(linears: Sequence[Linear]) -> Iterator[list[Linear]]:
    """Each product in one run. Those of a longer run are small, and each feeds only the next."""
    found: list[list[Linear]] = []
    ending_in: dict[Value, list[Linear]] = {}
    for linear in linears:
        is_fed = _is_small(linear) and linear.x.sole_reader is linear.nodes[0]
        run = ending_in.pop(linear.x, []) if is_fed else []
        if not 0 < len(run) < MOST_LAYERS or run[-1].n != linear.k:
            found.append(run := [])
        run.append(linear)
        if _is_small(linear):
            ending_in[linear.result] = run
    return iter(found)


def replacement(run: Sequence[Linear]) -> Replacement:
    products = [linear.describe() for linear in run]
    nodes = [node for linear in run for node in linear.nodes]
    if len(run) == 1:
        return Replacement(nodes, {run[0].result: run[0].term(products[0])}, products)
    operands: list[Term | None] = [run[0].x]
    for linear, product in zip(run, products, strict=True):
        operands += Packed(linear.weight, product), linear.flat_bias()
    call = Call(run[0].name, partial(_op, products), list(filter(None, operands)), run[0].x_ranks)
    return Replacement(nodes, {run[-1].result: call}, products)


def _is_small(linear: Linear) -> bool:
    """And plain: its call alone gives its result."""
    has_more = linear.residual or linear.reshapes or linear.split is not None or linear.y_order
    has_ending = linear.alpha != 1 or linear.addend or linear.last
    is_plain = linear.takes_rows and not (has_more or has_ending)
    return (
        is_plain and linear.weight.size <= _MOST_WEIGHTS and max(linear.k, linear.n) <= _MOST_WIDTH
    )


def _op(products: Sequence[Product], *formats: Format) -> Chain:
    layers = zip(formats, products, strict=True)
    return Chain(tuple(Op(stored, bias=p.bias, activation=p.activation) for stored, p in layers))
