"""Constant scales and shifts of a product's input, such as a normalization before it.

before:  (x * scale + shift) @ w
after:   x @ (scale * w) + shift @ w
"""

from __future__ import annotations

import contextlib
from dataclasses import replace

import numpy as np

from annc_opt.ir import Node, Value, View, ops
from annc_opt.ir.constant import FLOAT64, compute, vector_times_matrix
from annc_opt.ir.ops import ANY_RANK
from annc_opt.passes.context import Context
from annc_opt.passes.matmul import scales
from annc_opt.passes.matmul.epilogue import MAX_STEPS, bias_values, passes_through
from annc_opt.passes.matmul.fused import Fold
from annc_opt.passes.matmul.linear import Linear
from annc_opt.passes.matmul.scales import Affine

# A folded shift cancels after the sum instead of before it, which costs accuracy if it is large.
_MAX_SHIFT = 4.0


def fold(linear: Linear, view: View, context: Context) -> Linear:
    if not linear.takes_rows or (linear.bias and not bias_values(linear)):
        return linear
    x, nodes, before = linear.x, linear.nodes, Affine()
    for _ in range(MAX_STEPS):
        maker = x.producer
        if not (maker and x.sole_reader is nodes[0] and context.is_free(maker)):
            break
        variable = [each for each in maker.operands if not each.constant]
        if len(variable) != 1:
            break
        try:
            before = _step(maker, variable[0], linear.k).then(before)
        except ValueError:
            break
        x, nodes = variable[0], (maker, *nodes)
    # ONNX Runtime runs a layer normalization as one op only while it has its scale.
    if before.scale and not (view.format == "onnx" and _is_divided_by_deviation(x)):
        with contextlib.suppress(ValueError):
            return _folded(replace(linear, x=x, nodes=nodes), before)
    return linear


def _step(node: Node, x: Value, k: int) -> Affine:
    if passes_through(node):
        return Affine()
    step = scales.affine(node, x, (k,), ANY_RANK)
    may_widen = any(each.constant and each.constant.size > 1 for each in node.operands)
    if may_widen and not node.is_a(ops.BatchNorm) and (x.shape or [None])[-1] != k:
        raise ValueError("the constants may be what gives x its k features")
    return step


def _folded(linear: Linear, before: Affine) -> Linear:
    assert before.scale
    weight, folds = scales.scaler(linear.weight, -2)(before.scale), before.folds()
    if not before.shift:
        return replace(linear, weight=weight, folded=linear.folded + folds)
    is_accurate = np.abs(before.shift.evaluate()).max() <= _MAX_SHIFT
    bias = vector_times_matrix(before.shift, linear.weight)
    if not (is_accurate and np.isfinite(bias.evaluate()).all()):
        raise ValueError("the shift is too large")
    if earlier := bias_values(linear):
        bias = compute("add", earlier.cast(FLOAT64), bias)
    if folds[0].what != "batch normalization":
        folds += (Fold("constant offset", True),)
    return replace(linear, weight=weight, bias=bias, folded=linear.folded + folds)


def _is_divided_by_deviation(x: Value) -> bool:
    maker = x.producer
    if maker and maker.is_a(ops.Cast):
        maker = maker.operands[0].producer
    factors = maker.operands if maker and maker.is_a(ops.Div, ops.Mul) else ()
    return any(e.producer and e.producer.is_a(ops.Sqrt, ops.Reciprocal, ops.Div) for e in factors)
