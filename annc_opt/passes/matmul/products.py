"""A product with one constant operand.

before:  matmul(x, w)    matmul(w, x)    alpha * matmul(x, w) + beta * c
after:   call(x, packed w)
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from annc_opt.findings import Skip
from annc_opt.ir import Constant, Node, Value, View, ops
from annc_opt.ir.constant import ARITHMETIC, last_axes_swapped, type_name
from annc_opt.passes.context import Context, Refusal
from annc_opt.passes.matmul import einsum, scales
from annc_opt.passes.matmul.einsum import UNKNOWN_RANK
from annc_opt.passes.matmul.fused import Fold
from annc_opt.passes.matmul.linear import Linear
from kpgemm.shared import packing
from kpgemm.shared.format import ACTIVATIONS
from kpgemm.shared.ops.matmul import Op


def recognize(node: Node, view: View, context: Context) -> Linear | Skip:
    """A matmul, an einsum or an earlier tagged product, with none of its neighbours."""
    try:
        if node.meaning.obstacle:
            raise Refusal(node.meaning.obstacle)
        linear = _tagged(node) if node.is_a(ops.TaggedCall) else _stock(node, view)
        if linear.is_left and linear.exact != "f32" and context.precision != "f32-fast":
            raise Refusal("a left operand is packed as float32, which would double its size")
    except Refusal as refusal:
        return Skip(node.name, str(refusal), site=node.site)
    except ValueError:
        return Skip(node.name, "its weight is computed in too many steps", site=node.site)
    reason = context.excluded(node.name, *linear.weights)
    return Skip(node.name, reason, site=node.site) if reason else linear


def _stock(node: Node, view: View) -> Linear:
    if not node.is_a(ops.Multiplying) or node.result is None:
        raise Refusal("it is not a matrix product")
    side, weight = _constant_side(node.operands[0], node.operands[1])
    check_weight(weight, view)
    linear = Linear(
        name=node.name,
        weights=(weight.main_source.name,),
        nodes=(node,),
        result=node.result,
        weight=weight,
        features=None,
        ranks=range(0),
        is_left=side == 0,
        folded=folds_behind(weight),
        x=node.operands[1 - side],
        x_ranks=range(0),
    )
    if op := node.means(ops.MatMul):
        return _with_ending(_matmul(linear, op, view), op)
    return einsum.lower(linear, node.expect(ops.Einsum), view)


def _constant_side(a: Value, b: Value) -> tuple[int, Constant]:
    if a.is_fixed and b.is_fixed:
        raise Refusal("both operands are constant, so the host computes it once, at load")
    side = int(b.is_fixed or (not a.is_fixed and b.why_not_constant is not None))
    operand = (a, b)[side]
    if (weight := operand.constant) is None:
        raise Refusal(operand.why_not_constant or "neither operand is constant")
    return side, weight


def check_weight(weight: Constant, view: View) -> None:
    """Raises a Refusal unless a constant of this type and size can be packed."""
    if weight.dtype != np.float32:
        raise Refusal(f"its weight is {type_name(weight.dtype)}, not float32")
    if not (weight.size and weight.shape and weight.sources):
        raise Refusal("its weight is empty or a scalar")
    if weight.is_quantized and not view.takes_quantized:
        raise Refusal("it is quantized")


def _matmul(linear: Linear, op: ops.MatMul, view: View) -> Linear:
    side = int(not linear.is_left)
    flips = op.transposes
    weight, x_ranks, transposed = linear.weight, op.ranks[1 - side], flips[1 - side]
    if len(weight.shape) not in op.ranks[side]:
        raise Refusal("its weight is not a matrix")
    is_vector = len(weight.shape) == 1
    must_move = transposed and "batched transposed operand" in view.lacks
    needs_rank = must_move or (is_vector and linear.is_left)
    if len(x_ranks) > 1 and (must_move or is_vector or (linear.is_left and 1 in x_ranks)):
        rank = None if needs_rank and view.has_new_shapes else linear.x.rank
        x_ranks = range(rank, rank + 1) if rank else x_ranks
    if needs_rank and len(x_ranks) > 1:
        raise Refusal(UNKNOWN_RANK)
    if must_move and x_ranks.start != 2:
        linear, transposed = replace(linear, x_order=last_axes_swapped(x_ranks.start)), False

    linear = replace(linear, x_ranks=x_ranks, transposed=transposed)
    if is_vector and linear.is_left:
        dropped = max(x_ranks.start - 2, 0)
        return replace(linear, weight=weight.reshape((1, -1)), dropped_axis=dropped)
    if is_vector:
        ranks = range(x_ranks.start - 1, x_ranks.stop - 1)
        return replace(linear, weight=weight.reshape((-1, 1)), split=(), features=(), ranks=ranks)
    return _with_output_axes(
        replace(linear, weight=weight.swap_last_axes() if flips[side] else weight)
    )


def _with_output_axes(linear: Linear) -> Linear:
    """By the rules of numpy.matmul, where a vector for x leaves the output one axis short."""
    x, rank = linear.x_ranks, len(linear.weight.shape)
    least, most = (rank - 1 if each == 1 else max(each, rank) for each in (x[0], x[-1]))
    features = (linear.n,) if not linear.is_left else None if 1 in x else (linear.n, 1)
    return replace(linear, features=features, ranks=range(least, most + 1))


def _with_ending(linear: Linear, op: ops.MatMul) -> Linear:
    """What the node itself does after it multiplies."""
    alpha, beta = op.alpha, op.beta
    addend = op.operands[2] if beta and len(op.operands) > 2 else None
    is_vector = linear.split is not None or linear.dropped_axis is not None
    if alpha != 1 or (addend and (beta != 1 or is_vector)):
        linear = replace(linear, alpha=alpha, addend=addend, beta=beta)
    elif addend and scales.is_bias(addend, linear):
        linear = replace(linear, bias=addend)
    else:
        linear = replace(linear, residual=addend)
    if activation := op.activation:
        if linear.is_open and activation.kind in ACTIVATIONS:
            return replace(linear, activation=activation.kind)
        return replace(linear, last=activation)
    return linear


def _tagged(node: Node) -> Linear:
    call = node.expect(ops.TaggedCall)
    op = call.op
    if not isinstance(op, Op) or node.result is None:
        raise Refusal("it is not a matrix product")
    (x, packed, *addends), stored = node.operands, op.format
    flat = packed.constant
    if flat is None or (flat.shape, flat.dtype.itemsize) != ((stored.size,), stored.dtype.itemsize):
        raise Refusal("its packed weight is not a constant that matches its tag")
    linear = Linear(
        name=node.name,
        weights=call.weights,
        nodes=(node,),
        result=node.result,
        weight=flat.apply(packing.unpack, stored, shape=stored.shape, dtype=np.float32),
        features=None,
        ranks=range(0),
        is_left=stored.is_left,
        packed_in=stored.precision,
        bias=addends[0] if op.bias else None,
        residual=addends[-1] if op.residual else None,
        activation=op.activation,
        x=x,
        x_ranks=call.ranks,
        transposed=op.transposed,
    )
    return _with_output_axes(linear)


def folds_behind(weight: Constant) -> tuple[Fold, ...]:
    """What the graph computed on the way from the stored tensors to the operand."""
    folds = []
    if any(step.op == "cast" and not step.is_exact_cast for step in weight.steps()):
        folds.append(Fold("cast", True))
    while weight.inputs:
        whole, *others = sorted(weight.inputs, key=lambda each: -each.size)
        if weight.op in ("mul", "div") and others[0].size < whole.size:
            folds.append(scales.describe(others[0]))
        elif weight.op in ARITHMETIC or any(each.is_computed for each in others):
            folds.append(Fold("arithmetic on the weight", True))
        weight = whole
    return tuple(folds)
