"""The contents of small tensors: the sizes, axes and scales that a graph computes for itself."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from annc_opt.ir import Array, Meaning, Value, ops
from annc_opt.ir.symbolic import indexing, sizes
from annc_opt.ir.symbolic.known import Known, Unknowable, fixed
from annc_opt.ir.symbolic.sizes import Size

ON_NUMBERS: dict[type[Meaning], Callable[..., Any]] = {
    ops.Equal: np.equal,
    ops.NotEqual: np.not_equal,
    ops.Less: np.less,
    ops.LessEqual: np.less_equal,
    ops.Greater: np.greater,
    ops.GreaterEqual: np.greater_equal,
    ops.And: np.logical_and,
    ops.Or: np.logical_or,
    ops.Not: np.logical_not,
    ops.IsNan: np.isnan,
    ops.Identity: np.asarray,
    ops.Cast: np.asarray,
    ops.Add: np.add,
    ops.Sub: np.subtract,
    ops.Mul: np.multiply,
    ops.Div: np.divide,  # the cast to an integer type then rounds towards 0, as the hosts do
    ops.FloorDiv: np.floor_divide,
    ops.Mod: lambda a, b: np.mod(a, b) if a.min() >= 0 and b.min() > 0 else _give_up(),
    ops.Pow: np.power,
    ops.Neg: np.negative,
    ops.Abs: np.abs,
    ops.Sqrt: np.sqrt,
    ops.Rsqrt: lambda x: 1 / np.sqrt(x),
    ops.Reciprocal: lambda x: 1 / x,
    ops.Maximum: np.maximum,
    ops.Minimum: np.minimum,
    ops.Where: np.where,
}


def _give_up() -> Any:
    raise Unknowable


def _divided(a: Size, b: Size) -> Size:
    return quotient if b != 0 and sizes.is_whole(quotient := sizes.ratio(a, b)) else _give_up()


def _less(a: Size, b: Size) -> bool:
    return sizes.is_natural(b - a - 1) or (False if sizes.is_natural(a - b) else _give_up())


def _equal(a: Size, b: Size) -> bool:
    differs = sizes.is_natural(a - b - 1) or sizes.is_natural(b - a - 1)
    return a == b or (False if differs else _give_up())


_ON_FORMULAS: dict[type[Meaning], Callable[..., Any]] = {
    ops.Add: operator.add,
    ops.Sub: operator.sub,
    ops.Mul: operator.mul,
    ops.Div: _divided,
    ops.FloorDiv: _divided,
    ops.Neg: lambda x: x * -1,
    ops.Abs: lambda x: x if sizes.is_natural(x) else _give_up(),
    ops.Minimum: lambda a, b: sizes.least([a, b]),
    ops.Maximum: lambda a, b: a if sizes.is_natural(a - b) else b if _less(a, b) else _give_up(),
    ops.Equal: _equal,
    ops.Less: _less,
    ops.Greater: lambda a, b: _less(b, a),
    ops.Where: lambda test, a, b: a if test else b,
}


def compute(op: Meaning, operands: list[Array], dtype: str) -> Array:
    """An op of `ON_NUMBERS` on plain numbers."""
    with np.errstate(all="ignore"):
        return np.asarray(ON_NUMBERS[type(op)](*operands)).astype(dtype)


def items_of(value: Value, shape: tuple[int, ...], dtype: str, known: Known) -> Array:
    assert value.producer
    match op := value.producer.meaning:
        case ops.ShapeOf():
            return np.array(measured(op, known), object)
        case ops.SizeOf():
            return np.array(sizes.product(known.shape(op.operands[0])), object)
        case ops.Fill():
            return np.broadcast_to(filling(op, known), shape)
        case ops.Range():
            return np.arange(*(known.integers(each)[0] for each in op.operands), dtype=dtype)
        case ops.Concat():
            return np.concatenate([known.items(each) for each in op.operands], op.axis)
        case ops.Stack():
            return np.stack([known.items(each) for each in op.operands], op.axis)
    if type(op) in ON_NUMBERS:
        return _elementwise(op, [known.items(each) for each in op.operands], dtype)
    if not op.operands:
        raise Unknowable
    return _moved(value, op, known.items(op.operands[0]), shape, known).reshape(shape)


def measured(op: ops.ShapeOf, known: Known) -> sizes.Shape:
    return known.shape(op.operands[0])[op.start : op.stop]


def filling(op: ops.Fill, known: Known) -> Array:
    """The one number that the op repeats."""
    return (known.items(op.value) if isinstance(op.value, Value) else op.value).reshape(())


def _moved(value: Value, op: Meaning, x: Array, shape: tuple[int, ...], known: Known) -> Array:
    match op:
        case ops.Reshaping():
            return x
        case ops.Expand():
            return np.broadcast_to(x, shape)
        case ops.Reduce(to="product") if x.ndim == 1:
            return np.array(sizes.product(known.sizes(op.operands[0])), object)
        case ops.Gather():
            [axis] = known.integers(op.axis)
            return np.asarray(x.take(known.integers(op.operands[1]), axis), x.dtype)
    for axis, (start, count, step) in indexing.block_of(value, known).cuts.items():
        if start is None or count is None:
            raise Unknowable
        x = x.take(fixed(start) + step * np.arange(fixed(count)), axis)
    return x


def _elementwise(op: Meaning, operands: list[Array], dtype: str) -> Array:
    if all(each.dtype != object for each in operands):
        return compute(op, operands, dtype)
    if isinstance(op, ops.Cast | ops.Identity) and dtype in ("int32", "int64"):
        return operands[0]
    if type(op) not in _ON_FORMULAS:
        raise Unknowable
    apply = np.frompyfunc(_ON_FORMULAS[type(op)], len(operands), 1)
    return np.asarray(apply(*operands), bool if isinstance(op, ops.Test) else object)
