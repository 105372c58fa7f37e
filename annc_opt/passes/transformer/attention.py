"""Attention that is spelled out in stock ops.

before:  softmax(mask(scale * q @ k.T)) @ v, with any reshapes and transposes between
after:   call(q, k, v, masks...), which reads the heads where the projections left them
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from annc_opt.ir import Call, Node, Replacement, Term, Value
from annc_opt.ir.symbolic import contraction, shapes, sizes
from annc_opt.ir.symbolic.contraction import Operand
from annc_opt.ir.symbolic.known import Known, Unknowable
from annc_opt.ir.symbolic.sizes import Shape
from annc_opt.ir.symbolic.strides import Strided
from annc_opt.passes.transformer import heads, leading, merge, output, scores
from annc_opt.passes.transformer.heads import Located
from annc_opt.passes.transformer.scope import Scope, numbered
from annc_opt.passes.transformer.scores import Scores
from annc_opt.passes.transformer.steps import Change, Stage
from annc_opt.passes.transformer.walking import Refusal, describe
from annc_opt.products import Fusion
from kpgemm import _ops
from kpgemm._ops.attention import MAX_STEPS, Attention, Softmax, Step
from kpgemm._ops.heads import Heads

KIND = "attention"
# ONNX's Where came in opset 9, and Range in 11.
_FIRST_OPSET = {
    **dict.fromkeys(("keep", "drop", "floor", "nan-to-zero", "empty-to-zero"), 9),
    **dict.fromkeys(("causal", "causal-end"), 11),
}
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
class _Layout:
    heads: int
    operands: tuple[Located, Located, Located]
    masks: list[Term]
    output: output.Output

    @property
    def saved_nodes(self) -> int:
        return len(self.output.values) + sum(len(each.bypassed) for each in self.operands)


def fuse(softmax: Node, scope: Scope) -> Iterator[Replacement]:
    if not (path := scores.find_path(softmax)):
        return
    scope.require_float32(path)
    known = scope.known.assuming()
    found = scores.Follower(path, softmax, known, scope.masks).follow()
    scope.require_free(softmax.name, found.nodes)
    second = _Second(path[-2], path[-1], found.stage, known)
    layout = max(
        _layouts(found, second, known, scope), key=lambda each: each.saved_nodes, default=None
    )
    if layout is None:
        raise Refusal(_NO_LAYOUT)
    q, k, v = layout.operands
    scale = checked_scale(found.scale * q.scale * k.scale)
    steps = checked_steps(found.changes, found.softmax, scope)

    yield from merge.projections([each.source for each in layout.operands], scope)
    inputs, (in_q, in_k, in_v) = numbered(
        [scope.read(each, found.nodes[0]) for each in layout.operands]
    )
    op = Attention(
        layout.heads,
        k.count,
        q.size,
        v.size,
        in_q,
        in_k,
        in_v,
        out=layout.output.order,
        scale=scale,
        steps=steps,
        softmax=found.softmax,
    )
    result = layout.output.finish(Call(softmax.name, op, (*inputs, *layout.masks)))
    skipped = (*path, *q.bypassed, *k.bypassed, *v.bypassed, *layout.output.values)
    nodes = [*found.nodes, *scope.bypass(skipped, known)]
    yield Replacement(nodes, {layout.output.values[-1]: result}, (row(softmax.name, op),))


def checked_scale(scale: float) -> float:
    if not np.finfo(np.float32).tiny <= abs(scale) <= float(np.finfo(np.float32).max):
        raise Refusal("its scale is beyond the range of float32")
    return float(np.float32(scale))


def checked_steps(changes: Sequence[Change], softmax: Softmax, scope: Scope) -> tuple[Step, ...]:
    """The steps, if the runtime takes them and the model's opset can spell them."""
    if len(changes) > MAX_STEPS:
        raise Refusal(f"its scores are changed in more than {MAX_STEPS} steps")
    with np.errstate(over="ignore"):
        steps = tuple(replace(c.step, value=float(np.float32(c.step.value))) for c in changes)
    try:
        _ops.parse(Attention(1, 1, 1, 1, Heads(), Heads(), Heads(), steps=steps).tags)
    except ValueError:
        raise Refusal("its scores meet a NaN, +inf or a factor out of range") from None
    needs = [_FIRST_OPSET.get(step.kind, 0) for step in steps]
    scope.require_opset(max([*needs, _FIRST_OPSET.get(softmax, 0)]))
    return steps


def row(name: str, op: Attention) -> Fusion:
    details = {
        "heads": op.heads,
        "kv_heads": op.kv_heads,
        "head_size": op.size,
        "steps": [step.kind for step in op.steps],
    }
    return Fusion(name, KIND, details)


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
            or node.attrs.get("alpha", 1) != 1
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
        self.shape = (*self.values.leading, stage.queries, values.size(size))
        self.axes = tuple(map(labels.index, product.labels))


def _layouts(found: Scores, second: _Second, known: Known, scope: Scope) -> Iterator[_Layout]:
    *shared, queries, keys = (found.first.labels[axis] for axis in found.start.order)
    [depth] = found.first.summed
    query = _Side(found.query, [*shared, queries, depth], found.start.leading)
    key = _Side(found.key, [*shared, keys, depth], found.start.leading)
    for count in leading.head_counts(found.start.leading, known):
        with suppress(Unknowable, StopIteration):
            q = next(
                each for each in _locate(query, count, known, scope, True) if each.count == count
            )
            ks = _locate(key, count, known, scope, True)
            vs = _locate(second.values, count, known, scope, False)
            k, v = next(pair for pair in itertools.product(ks, vs) if _agree(q, *pair))
            for each in q, k, v:
                scope.read(each, found.nodes[0])  # raises now if some size cannot be had
            masks = [
                _mask(change, count, found.nodes[0], known, scope)
                for change in found.changes
                if change.given
            ]
            lead = second.values.leading
            if leading.fold(second.weights, lead, count, known).heads != count:
                continue
            shape = (leading.fold(lead, lead, count, known).batch, count, *second.shape[-2:])
            plan = output.plan(second.result, shape, second.shape, second.axes, known, scope.terms)
            yield _Layout(count, (q, k, v), masks, plan)
            if known.same(
                found.start.leading[1:], (count,)
            ):  # the usual axes, which nothing improves on
                return


def _agree(q: Located, k: Located, v: Located) -> bool:
    return k.count == v.count and q.size == k.size


def _locate(
    side: _Side, count: int, known: Known, scope: Scope, takes_scales: bool
) -> list[Located]:
    operand = side.operand
    order = [operand.labels.index(label) for label in side.labels if label in operand.labels]
    *own, length, size = map(operand.size, side.labels)
    folded = leading.fold(tuple(own), side.leading, count, known)

    def arrange(x: Strided | None) -> Strided | None:
        x = x and x.transposed(order).reshaped((*own, length, size))
        x = x and x.expanded((*folded.expanded, length, size))
        x = x and x.reshaped((folded.batch, folded.heads, length, size))
        return x and x.expanded((folded.batch, count, length, size))

    found = heads.locate(operand.value, arrange, known, scope.terms, takes_scales=takes_scales)
    return [*found, *heads.transposed(operand.value, order, arrange, known)]


def _mask(change: Change, count: int, before: Node, known: Known, scope: Scope) -> Term:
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
