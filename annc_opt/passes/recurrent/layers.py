"""An LSTM or a GRU that is one node, and the call that any recurrent layer becomes.

before:  y, h, c = lstm(x, w, r, bias, lengths, h0, c0)
after:   y, h, c = call(x, packed w, packed r, bias, lengths, h0, c0)
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from annc_opt import cost
from annc_opt.findings import Product
from annc_opt.ir import (
    Call,
    Constant,
    Node,
    Packed,
    Part,
    Replacement,
    Term,
    Value,
    View,
    ops,
)
from annc_opt.passes.context import Context, Refusal
from annc_opt.passes.matmul.fused import exact_precision
from annc_opt.passes.matmul.products import check_weight, folds_behind
from kpgemm.shared.format import Format
from kpgemm.shared.ops.recurrent import Recurrent

_MOST_SIZE = 2**24  # of the features and of the units, in a tag
TOO_MANY_STEPS = "its weight is computed in too many steps"


def replacement(node: Node, layer: ops.Recurrence, view: View, context: Context) -> Replacement:
    if layer.obstacle:
        raise Refusal(layer.obstacle)
    x, *weights = layer.operands[:3]
    w, r = (_constant(each, view) for each in weights)
    if reason := context.excluded(node.name, w.main_source.name, r.main_source.name):
        raise Refusal(reason)
    outputs = {at: v for at, v in enumerate(node.outputs) if v and (v.readers or v.is_output)}
    if not outputs:
        raise Refusal("nothing reads its results")

    op = _op(layer, w, r)
    if _would_lose(op, x, view, context):
        raise Refusal("it is so small that the host runs it faster in float32")
    operands = [*filter(None, (x, layer.bias, layer.lengths, layer.initial_h, layer.initial_c))]
    tagged, rows = call(node, op, (w, r), operands, view)
    results: dict[Value, Term] = {value: Part(tagged, at) for at, value in outputs.items()}
    return Replacement([node], results, rows)


def call(
    node: Node, op: Recurrent, weights: Sequence[Constant], operands: Sequence[Term], view: View
) -> tuple[Call, list[Product]]:
    """The call and its rows in the report. `operands` are the op's inputs other than `weights`."""
    for weight in weights:
        check_weight(weight, view)
    if max(op.features, op.units) > _MOST_SIZE:
        raise Refusal(f"it has over {_MOST_SIZE:,} features or units")
    names = node.name, f"{node.name}[1]"
    formats = (each.format for each in op.layers)
    packed = [_packed(node, *each) for each in zip(names, weights, formats, strict=True)]
    tagged = Call(node.name, partial(_stored_as, op), (operands[0], *packed, *operands[1:]))
    return tagged, [each.product for each in packed]


def _constant(weight: Value, view: View) -> Constant:
    if weight.constant is None:
        raise Refusal(weight.why_not_constant or "its weights are not constant")
    check_weight(weight.constant, view)
    return weight.constant


def _op(layer: ops.Recurrence, w: Constant, r: Constant) -> Recurrent:
    op = Recurrent(
        layer.cell,
        layer.direction,
        w.shape[-1],
        layer.units,
        bias=bool(layer.bias),
        lengths=bool(layer.lengths),
        initial_h=bool(layer.initial_h),
        initial_c=bool(layer.initial_c),
    )
    shapes = [(op.directions, op.width, depth) for depth in (op.features, op.units)]
    if [w.shape, r.shape] != shapes:
        raise Refusal("its weights do not match each other, its size or its direction")
    return op


def _would_lose(op: Recurrent, x: Value, view: View, context: Context) -> bool:
    if not (op.cell == "gru" and context.has_every_pass and context.precision == "f32"):
        return False
    shape = None if view.has_new_shapes else x.shape
    steps, batch = shape[:2] if shape and len(shape) == 3 else (None, None)
    return cost.onnxruntime_wins_gru(op.units, steps, batch)


def _packed(node: Node, name: str, weight: Constant, stored: Format) -> Packed:
    """`weight` has a row for each unit of each gate, and `stored` a column."""
    try:
        rows = weight.reshape((*stored.stack, stored.n, stored.k))
        operand = rows.swap_last_axes()
    except ValueError:
        raise Refusal(TOO_MANY_STEPS) from None
    folds = folds_behind(weight)
    product = Product(
        name,
        (weight.main_source.name,),
        False,
        stored.shape,
        (operand.evaluate,),
        folded=tuple(dict.fromkeys(fold.what for fold in folds)),
        folding_rounds=any(fold.rounds for fold in folds),
        kind=Recurrent.kind,
        panel=stored.panel_width,
        exact=exact_precision(weight),
        within=node.name,
    )
    return Packed(operand, product)


def _stored_as(op: Recurrent, w: Format, r: Format) -> Recurrent:
    return replace(op, input_precision=w.precision, recurrent_precision=r.precision)
