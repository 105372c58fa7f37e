"""A node that scales and shifts each feature by constants, as batch normalization does.

before:  (x @ w + b) * scale + shift
after:   x @ (w * scale) + (b * scale + shift)
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from annc_opt.ir import Array, Constant, Node, Shape, Value, ops
from annc_opt.ir.constant import FLOAT64, compute, literal
from annc_opt.passes.matmul.fused import Fold, Fused

_LARGEST = float(np.finfo(np.float32).max)
# Below this a weight nears float32's subnormal numbers, which hold fewer digits.
_FAINT = 2.0**-110
_TINY_SCALE = 2.0**-30
# Adding and then subtracting a large number is a way to round, so such shifts must stay apart.
_LARGE_SHIFT = 2.0**12


class Affine(NamedTuple):
    """y * scale + shift, in float64. Its functions raise ValueError for what cannot be folded."""

    scale: Constant | None = None
    shift: Constant | None = None

    def then(self, later: Affine) -> Affine:
        scale, shift = self
        if later.scale:
            scale = compute("mul", scale, later.scale) if scale else later.scale
            shift = shift and compute("mul", shift, later.scale)
            if shift and not np.abs(shift.evaluate()).max() <= _LARGEST:
                raise ValueError("the shift would overflow")
        if shift and later.shift:
            before, shift = np.abs(shift.evaluate()), compute("add", shift, later.shift)
            if np.any(before > _LARGE_SHIFT * np.maximum(np.abs(shift.evaluate()), 1)):
                raise ValueError("the shifts cancel")
        return Affine(scale, shift or later.shift)

    def folds(self) -> tuple[Fold, ...]:
        scale, shift = self
        if scale and shift and any(step.op in ("rsqrt", "sqrt") for step in scale.steps()):
            return (Fold("batch normalization", True),)
        is_summed = shift and any(step.op in ("add", "sub") for step in shift.steps())
        offset = (Fold("constant offset", True),) if is_summed else ()
        return (describe(scale), *offset) if scale else offset


def affine(node: Node, y: Value, features: Shape, ranks: range) -> Affine:
    """What the node does to y, with flat terms. `features` and `ranks` describe y as in Fused."""
    others = [each.constant for each in node.operands if each is not y]
    constants = [each.cast(FLOAT64) for each in others if each and each.dtype.kind == "f"]
    if not node.result or len(constants) != len(node.operands) - 1:
        raise ValueError("not all other operands are constant")
    match node.meaning, node.operands[0] is y, constants:
        case ops.Add(), _, [c]:
            step = Affine(shift=c)
        case ops.Sub(), True, [c]:
            step = Affine(shift=compute("neg", c))
        case ops.Sub(), False, [c]:
            step = Affine(literal(-1.0), c)
        case ops.Mul(), _, [c]:
            step = Affine(c)
        case ops.Div(), True, [c]:
            step = Affine(compute("reciprocal", c))
        case ops.BatchNorm() as op, True, [_, _, _, _]:
            step = _batch_norm(op, ranks.start if len(ranks) == 1 else y.rank, *constants)
        case _:
            raise ValueError("not a constant scale or shift")
    return Affine(*(term and _flattened(term, y, features, ranks) for term in step))


def is_bias(value: Value, fused: Fused) -> bool:
    """Whether this is a constant with one value for each feature, that the result can take."""
    constant = value.constant
    if not constant or constant.size != fused.n or fused.features is None:
        return False
    return _fits(constant.shape, fused.result, fused.features, fused.ranks)


def keeps_rank(shape: Shape, y: Value, ranks: range) -> bool:
    """Whether an operand of this shape adds no axis to y."""
    return len(shape) <= ranks.start or (len(ranks) > 1 and len(shape) <= (y.rank or 0))


def scaler(weight: Constant, axis: int) -> Callable[[Constant], Constant]:
    """A function that scales the weight along one of its last two axes.

    It raises ValueError if the weight would leave float32's range, which the product may not do.
    """
    largest: list[Array] = []

    def scaled(scale: Constant) -> Constant:
        if not largest:
            values = np.moveaxis(weight.evaluate(), axis, 0)
            others = tuple(range(1, values.ndim))
            largest.append(np.maximum(values.max(others), -values.min(others)))
        factors = np.abs(scale.evaluate())
        with np.errstate(all="ignore"):
            after = np.where(np.isfinite(largest[0]), largest[0], 1) * factors
        is_faint = (after > 0) & (after < _FAINT)
        is_lost = (is_faint & (factors < _TINY_SCALE)).any() or 0 < after.max() < _FAINT
        if is_lost or not after.max() <= _LARGEST:
            raise ValueError("the scaled weight is out of range")
        return compute("mul", weight, scale.reshape((-1, 1) if axis == -2 else (-1,)))

    return scaled


def describe(scale: Constant) -> Fold:
    """Only powers of two scale without rounding."""
    fractions, _ = np.frexp(scale.evaluate())
    return Fold("constant scale", not np.isin(np.abs(fractions), (0, 0.5)).all())


def _batch_norm(op: ops.BatchNorm, rank: int | None, *parameters: Constant) -> Affine:
    axis = op.axis
    if axis >= 0 and (rank or 0) <= axis:
        raise ValueError("the axis of the features is unknown")
    shape = (-1, *[1] * (-axis - 1 if axis < 0 else (rank or 0) - axis - 1))
    gamma, beta, mean, variance = (each.reshape(shape) for each in parameters)
    spread = compute("rsqrt", compute("add", variance, literal(float(op.epsilon))))
    scale = compute("mul", gamma, spread)
    return Affine(scale, compute("sub", beta, compute("mul", mean, scale)))


def _fits(shape: Shape, y: Value, features: Shape, ranks: range) -> bool:
    """Whether an operand of this shape varies along nothing but the features, and adds no axis."""
    padded = (*[1] * len(shape), *features)[len(features) :]
    is_aligned = all(size in (1, full) for size, full in zip(shape, padded, strict=True))
    return is_aligned and keeps_rank(shape, y, ranks)


def _flattened(term: Constant, y: Value, features: Shape, ranks: range) -> Constant:
    if not _fits(term.shape, y, features, ranks):
        raise ValueError("not one number for each feature")
    if term.size < math.prod(features):
        term = term.reshape(term.shape[-len(features) :]).broadcast(features)
    return term.reshape((-1,))
