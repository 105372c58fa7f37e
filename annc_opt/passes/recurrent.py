"""fuse_recurrent: an LSTM or a GRU with constant weights becomes one tagged call.

before:  y, h, c = lstm(x, w, r, bias, lengths, h0, c0)
after:   y, h, c = call(x, packed w, packed r, bias, lengths, h0, c0)

Each weight has a precision and a row in the report of its own, like a layer of a chain.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from annc_opt import cost
from annc_opt.findings import Product, Skip
from annc_opt.ir import (
    Call,
    Constant,
    Node,
    Packed,
    Part,
    Replacement,
    Stock,
    Term,
    Value,
    View,
    ops,
)
from annc_opt.passes.context import Context, Refusal
from annc_opt.passes.matmul.products import check_weight, folds_behind
from kpgemm.shared.format import Format
from kpgemm.shared.ops.recurrent import Recurrent

_MOST_SIZE = 2**24  # of the features and of the units, in a tag


def find(view: View, context: Context) -> Iterator[Replacement | Skip]:
    for node in view.nodes:
        if (layer := node.means(ops.Recurrence)) and not context.is_claimed(node):
            try:
                yield _replacement(node, layer, view, context)
            except Refusal as refusal:
                yield Skip(node.name, str(refusal), Recurrent.kind, node.site)


def _replacement(node: Node, layer: ops.Recurrence, view: View, context: Context) -> Replacement:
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
    names = node.name, f"{node.name}[1]"
    formats = (each.format for each in op.layers)
    packed = [_packed(node, *each) for each in zip(names, (w, r), formats, strict=True)]
    # Calls compute in float32, whatever the model's type is.
    is_half = w.dtype == np.float16
    first, *others = (
        _cast(each, "float32") if is_half and each is not layer.lengths else each
        for each in (x, layer.bias, layer.lengths, layer.initial_h, layer.initial_c)
        if each
    )
    call = Call(node.name, partial(_stored_as, op), (first, *packed, *others))
    results: dict[Value, Term] = {
        value: _cast(Part(call, at), "float16") if is_half else Part(call, at)
        for at, value in outputs.items()
    }
    return Replacement([node], results, [each.product for each in packed])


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
    if [w.shape, r.shape] != shapes or w.dtype != r.dtype:
        raise Refusal("its weights do not match each other, its size or its direction")
    if max(op.features, op.units) > _MOST_SIZE:
        raise Refusal(f"it has over {_MOST_SIZE:,} features or units")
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
        rows = weight.cast(np.float32).reshape((*stored.stack, stored.n, stored.k))
        operand = rows.swap_last_axes()
    except ValueError:
        raise Refusal("its weight is computed in too many steps") from None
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
        exact="f16-weights" if weight.dtype == np.float16 else "f32",
        within=node.name,
    )
    return Packed(operand, product)


def _stored_as(op: Recurrent, w: Format, r: Format) -> Recurrent:
    return replace(op, input_precision=w.precision, recurrent_precision=r.precision)


def _cast(term: Term, to: str) -> Term:
    return Stock("cast", (term,), {"to": to})
