"""Chooses the batch and the heads of a spelled-out attention, and with them how the op reads its
operands and masks and writes its result."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from annc_opt.ir import Node, Term, Value
from annc_opt.ir.symbolic import contraction, shapes, sizes
from annc_opt.ir.symbolic.contraction import Operand
from annc_opt.ir.symbolic.known import Known, Unknowable
from annc_opt.ir.symbolic.sizes import Shape
from annc_opt.ir.symbolic.strides import Strided
from annc_opt.passes.context import Refusal
from annc_opt.passes.transformer import heads, leading, output
from annc_opt.passes.transformer.heads import Located
from annc_opt.passes.transformer.scope import Scope
from annc_opt.passes.transformer.scores import Scores
from annc_opt.passes.transformer.steps import ScoreChange, Stage
from annc_opt.passes.transformer.walking import describe

_NO_LAYOUT = (
    "its batch and heads cannot be proved to line up across queries, keys, values and masks"
)


@dataclass(frozen=True)
class _Side:
    """An operand of one of the two products."""

    operand: Operand
    labels: Sequence[Hashable]  # of the leading axes, then of its length and of its size
    leading: Shape  # of the product


@dataclass(frozen=True)
class Layout:
    heads: int
    operands: tuple[Located, Located, Located]
    masks: list[Term]
    output: output.OutputLayout

    @property
    def saved_nodes(self) -> int:
        return len(self.output.values) + sum(len(each.bypassed) for each in self.operands)


def best_layout(found: Scores, weights: Value, result: Value, known: Known, scope: Scope) -> Layout:
    """`weights` and `result` are the second product's."""
    second, layouts = _Second(weights, result, found.stage, known), []
    for count in leading.head_counts(found.start.leading, known):
        with suppress(Unknowable):
            layouts.append(_layout(found, second, count, known, scope))
            if known.same(found.start.leading[1:], (count,)):
                break  # these are the usual axes, which nothing improves on
    if not layouts:
        raise Refusal(_NO_LAYOUT)
    return max(layouts, key=lambda each: each.saved_nodes)


class _Second:
    """The product of the probabilities with the values."""

    def __init__(self, weights: Value, result: Value, stage: Stage, known: Known) -> None:
        node = result.producer
        assert node
        product = contraction.contraction(node, known)
        mine, values = product.operands[:: 1 if product.operands[0].value is weights else -1]
        if (
            mine.value is values.value
            or not contraction.only_multiplies(node)
            or contraction.factor(node) != 1
        ):
            raise Refusal(f"{describe(node)} does more than weigh the values")
        *shared, queries, keys = (mine.labels[axis] for axis in stage.order)
        own = [label for label in values.labels if label not in mine.labels]
        if product.summed != (keys,) or keys not in values.labels:
            raise Refusal("its softmax is not over the axis that the values are summed along")
        if not own or queries in values.labels:
            raise Refusal(f"{describe(node)} does more than weigh the values")
        *extra, size = own
        pairs = zip(
            shapes.padded(stage.leading, len(extra) + len(shared)), (*extra, *shared), strict=True
        )
        lead = tuple(sizes.broadcast([mine, values.size(label)]) for mine, label in pairs)
        labels = [*extra, *shared, queries, size]
        self.result = result
        self.weights = shapes.padded(stage.leading, len(lead))
        self.values = _Side(values, [*extra, *shared, keys, size], lead)
        self.shape = (*self.values.leading, stage.rows, values.size(size))
        self.axes = tuple(map(labels.index, product.labels))


def _layout(found: Scores, second: _Second, count: int, known: Known, scope: Scope) -> Layout:
    """For this number of heads. Raises Unknowable if they do not line up."""
    *shared, queries, keys = (found.first.labels[axis] for axis in found.start.order)
    [depth], first = found.first.summed, found.nodes[0]
    query = _Side(found.query, [*shared, queries, depth], found.start.leading)
    key = _Side(found.key, [*shared, keys, depth], found.start.leading)
    options = itertools.product(
        [q for q in _locate(query, count, known, scope, takes_scales=True) if q.count == count][:1],
        _locate(key, count, known, scope, takes_scales=True),
        _locate(second.values, count, known, scope, takes_scales=False),
    )
    operands = next(
        ((q, k, v) for q, k, v in options if (k.count, k.size) == (v.count, q.size)), None
    )
    lead = second.values.leading
    if not operands or leading.fold(second.weights, lead, count, known).heads != count:
        raise Unknowable
    for each in operands:
        scope.read(each, first)  # raises now if some size cannot be had
    masks = [_mask(change, count, first, known, scope) for change in found.changes if change.given]
    shape = (leading.fold(lead, lead, count, known).batch, count, *second.shape[-2:])
    plan = output.plan(second.result, shape, second.shape, second.axes, known, scope.terms)
    return Layout(count, operands, masks, plan)


def _locate(
    side: _Side, count: int, known: Known, scope: Scope, takes_scales: bool
) -> list[Located]:
    operand = side.operand
    order = [operand.labels.index(label) for label in side.labels if label in operand.labels]
    *own, length, size = map(operand.size, side.labels)
    for mine, size_of_all in zip(own[1:], side.leading[1:], strict=True):
        leading.assume_heads(mine, size_of_all, known)
    folded = leading.fold(tuple(own), side.leading, count, known)

    def arrange(x: Strided | None) -> Strided | None:
        x = x and x.transposed(order).reshaped((*own, length, size))
        x = x and x.expanded((*folded.expanded, length, size))
        x = x and x.reshaped((folded.batch, folded.heads, length, size))
        return x and x.expanded((folded.batch, count, length, size))

    found = heads.locate(operand.value, arrange, known, scope.terms, takes_scales=takes_scales)
    return [*found, *heads.transposed(operand.value, order, arrange, known)]


def _mask(change: ScoreChange, count: int, before: Node, known: Known, scope: Scope) -> Term:
    """The step's input, with axes that broadcast to (batch, heads, queries, keys)."""
    assert change.given
    terms, stage = scope.terms, change.stage
    x = terms.transposed(change.given, stage.order)
    *own, queries, keys = map(known.equations.simplify, shapes.padded(x.shape, len(stage.order)))
    folded = leading.fold(tuple(own), stage.leading, count, known)
    if not known.same(folded.expanded, own):
        x = terms.expanded(x, (*folded.expanded, queries, keys), before)
    wanted = (folded.batch, folded.heads, queries, keys)
    is_ready = known.same(shapes.padded(x.shape, 4), wanted)
    return x.term if is_ready else terms.reshaped(x, wanted, before).term
