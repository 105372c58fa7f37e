"""Rotary positions, which turn pairs of a head's features.

before:  x * cos + concat(-x[..., half:], x[..., :half]) * sin, after x was cut into heads
after:   call(x's projection, cos, sin)

A RotaryEmbedding op on such an x becomes the same call.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import suppress

from annc_opt.findings import Fusion
from annc_opt.ir import Call, Node, Replacement, Term, Value, ops
from annc_opt.ir.symbolic import indexing
from annc_opt.ir.symbolic.known import Known, Unknowable, fixed, from_front
from annc_opt.passes.context import Refusal
from annc_opt.passes.transformer import heads, walking
from annc_opt.passes.transformer.scope import Scope
from kpgemm.shared.ops.heads import Heads
from kpgemm.shared.ops.rotary import Rotary

KIND = "rotary"


def fuse(node: Node, scope: Scope) -> Iterator[Replacement]:
    """`node` is any addition. What does not fit is left to the host without a report."""
    products = [
        each.producer for each in node.operands if each.producer and each.producer.is_a(ops.Mul)
    ]
    if len(products) != 2 or not node.result:
        return
    for straight, turned in itertools.permutations(products):
        orders = (itertools.permutations(each.operands) for each in (straight, turned))
        for (given, cos), (swapped, sin) in itertools.product(*orders):
            with suppress(Unknowable):
                x = walking.plain(given, scope.known)
                if inner := _turning(swapped, x, scope):
                    inner += node.operands
                    yield _replace(node, node.result, (x, cos, sin), inner, scope)
                    return


def fuse_op(node: Node, scope: Scope) -> Iterator[Replacement]:
    op, known, x = node.expect(ops.Rotation), scope.known, node.operands[0]
    scope.require_free(node.name, [node])
    scope.require_float32([x, *op.tables])
    if len(shape := known.shape(x)) != 4 or not node.result:
        raise Refusal("its input is not cut into heads, and no GroupQueryAttention takes it over")
    count, size = fixed(shape[1]), fixed(shape[3])
    if not (rotated := rotated_features(op, count, size, known)):
        raise Refusal("it lacks a position for each token, or its tables do not fit its heads")
    options = heads.locate(x, lambda strided: strided, known, scope.terms, takes_scales=False)
    whole = heads.Located(x, (), Heads(order="bhld"), count, size)
    found = next((each for each in options if each.count == count), whole)
    source, place = scope.read(found, node)
    tables = [_for_each_feature(each, op, rotated, scope) for each in op.tables]
    call = Call(
        node.name, Rotary(count, size, rotated, place, op.is_interleaved), (source, *tables)
    )
    row = Fusion(node.name, KIND, {"heads": count, "head_size": size})
    yield Replacement([node, *scope.bypass(found.bypassed)], {node.result: call}, (row,))


def rotated_features(op: ops.Rotation, count: int, size: int, known: Known) -> int:
    """How many the op turns in each of `count` heads. 0 if our ops cannot stand in for it."""
    rotated = op.rotated or size
    # A single position would stand for the first of a run.
    ranks = dict.fromkeys(op.tables, 2 if op.positions else 3)
    ranks |= {op.positions: 2} if op.positions else {}
    fits = (
        op.heads in (0, count)
        and 0 < rotated <= size
        and all(known.has_shape(e) and len(known.shape(e)) == rank for e, rank in ranks.items())
        and all(2 * known.shape(table)[-1] == rotated for table in op.tables)
    )
    return rotated if fits else 0


def _for_each_feature(table: Value, op: ops.Rotation, rotated: int, scope: Scope) -> Term:
    """The op's table has a value for each pair. Layers that share a table share these ops."""
    stock = scope.terms.stock
    pairs = stock("gather", table, op.positions) if op.positions else table
    if op.is_interleaved:
        twice = stock("concat", *[stock("unsqueeze", pairs, axes=(3,))] * 2, axis=3)
        features = stock("reshape_end", twice, axes=2, sizes=(rotated,), rank=4)
    else:
        features = stock("concat", pairs, pairs, axis=2)
    return stock("unsqueeze", features, axes=(1,))


def _turning(swapped: Value, x: Value, scope: Scope) -> list[Value]:
    """The values on the way, if `swapped` is x's second half negated and then its first."""
    join = swapped.producer
    if not join or not (concat := join.means(ops.Concat)) or len(join.operands) != 2:
        return []
    known, (negated, first) = scope.known, join.operands
    *leading, size = known.shape(x)
    second = walking.scaling(negated.producer, known) if negated.producer else None
    if not second or second[1] != -1 or from_front(concat.axis, 4) != 3 or len(leading) != 3:
        return []
    half, odd = divmod(fixed(size), 2)
    is_turned = (
        not odd and _is_part(first, x, 0, half, known) and _is_part(second[0], x, half, half, known)
    )
    return [swapped, negated, second[0], first] if is_turned else []


def _is_part(value: Value, x: Value, start: int, count: int, known: Known) -> bool:
    node = value.producer
    if not node or not node.is_a(ops.Indexing) or walking.plain(node.operands[0], known) is not x:
        return False
    is_shaped = known.same(known.shape(value), (*known.shape(x)[:-1], count))
    return is_shaped and indexing.block_of(value, known).cuts.get(3) == (start, count, 1)


def _replace(
    node: Node,
    result: Value,
    operands: tuple[Value, Value, Value],
    inner: list[Value],
    scope: Scope,
) -> Replacement:
    known, (x, *tables) = scope.known, operands
    shape = known.shape(x)
    count, size = fixed(shape[1]), fixed(shape[3])
    fits = all(known.shape(each)[-1:] == (size,) for each in tables)
    if not fits or not known.same(known.shape(result), shape) or known.dtype(x) != "float32":
        raise Unknowable
    if not all(map(walking.only_reader, inner)):
        raise Unknowable
    scope.require_free(node.name, [node, *(each.producer for each in inner if each.producer)])
    options = heads.locate(x, lambda strided: strided, known, scope.terms, takes_scales=False)
    if not (found := next((each for each in options if each.count == count), None)):
        raise Unknowable
    source, place = scope.read(found, node)
    call = Call(node.name, Rotary(count, size, size, place), (source, *tables))
    row = Fusion(node.name, KIND, {"heads": count, "head_size": size})
    return Replacement([node, *scope.bypass([*found.bypassed, *inner])], {result: call}, (row,))
