"""The contents of small tensors: the sizes, axes and scales that a graph computes for itself."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from annc_opt.ir import Array, Node, Value
from annc_opt.ir.symbolic import indexing, sizes
from annc_opt.ir.symbolic.known import Known, Unknowable, fixed
from annc_opt.ir.symbolic.sizes import Size

# Ops that keep their operand's elements in the same order.
RESHAPES = ("identity", "reshape", "flatten", "squeeze", "unsqueeze")
TESTS: dict[str, Callable[..., Any]] = {
    "equal": np.equal,
    "not_equal": np.not_equal,
    "less": np.less,
    "less_equal": np.less_equal,
    "greater": np.greater,
    "greater_equal": np.greater_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "isnan": np.isnan,
}
ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **TESTS,
    "identity": np.asarray,
    "cast": np.asarray,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,  # the cast to an integer type then rounds towards 0, as the hosts do
    "floor_div": np.floor_divide,
    "mod": lambda a, b: np.mod(a, b) if a.min() >= 0 and b.min() > 0 else _give_up(),
    "pow": np.power,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "where": np.where,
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


_ON_FORMULAS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divided,
    "floor_div": _divided,
    "neg": lambda x: x * -1,
    "abs": lambda x: x if sizes.is_natural(x) else _give_up(),
    "minimum": lambda a, b: sizes.least([a, b]),
    "maximum": lambda a, b: a if sizes.is_natural(a - b) else b if _less(a, b) else _give_up(),
    "equal": _equal,
    "less": _less,
    "greater": lambda a, b: _less(b, a),
    "where": lambda test, a, b: a if test else b,
}


def compute(node: Node, operands: list[Array], dtype: str) -> Array:
    """An op of `ON_NUMBERS` on plain numbers."""
    with np.errstate(all="ignore"):
        return np.asarray(ON_NUMBERS[node.kind](*operands)).astype(dtype)


def items_of(value: Value, shape: tuple[int, ...], dtype: str, known: Known) -> Array:
    node = value.producer
    assert node
    if node.kind == "shape":
        return np.array(measured(node, known), object)
    if node.kind == "size":
        return np.array(sizes.product(known.shape(node.operands[0])), object)
    if node.kind == "fill":
        return np.broadcast_to(filling(node, known), shape)
    if node.kind == "range":
        return np.arange(*(known.integers(each)[0] for each in node.operands), dtype=dtype)
    if node.kind in ("concat", "stack"):
        join = np.concatenate if node.kind == "concat" else np.stack
        return join([known.items(each) for each in node.operands], node.attrs["axis"])
    if node.kind in ON_NUMBERS:
        return _elementwise(node, [known.items(each) for each in node.operands], dtype)
    if not node.operands:
        raise Unknowable
    return _moved(value, node, known.items(node.operands[0]), shape, known).reshape(shape)


def measured(node: Node, known: Known) -> sizes.Shape:
    """What a `shape` op gives."""
    return known.shape(node.operands[0])[node.attrs.get("start") : node.attrs.get("stop")]


def filling(node: Node, known: Known) -> Array:
    """The one number that a `fill` op repeats."""
    given = node.attrs["value"]
    return (known.items(given) if isinstance(given, Value) else np.asarray(given)).reshape(())


def _moved(value: Value, node: Node, x: Array, shape: tuple[int, ...], known: Known) -> Array:
    if node.kind in RESHAPES:
        return x
    if node.kind == "expand":
        return np.broadcast_to(x, shape)
    if node.kind == "product" and x.ndim == 1:
        return np.array(sizes.product(known.sizes(node.operands[0])), object)
    if node.kind == "gather":
        [axis] = known.integers(node.attrs["axis"])
        return np.asarray(x.take(known.integers(node.operands[1]), axis), x.dtype)
    if node.kind not in indexing.KINDS:
        raise Unknowable
    for axis, (start, count, step) in indexing.block_of(value, known).cuts.items():
        if start is None or count is None:
            raise Unknowable
        x = x.take(fixed(start) + step * np.arange(fixed(count)), axis)
    return x


def _elementwise(node: Node, operands: list[Array], dtype: str) -> Array:
    if all(each.dtype != object for each in operands):
        return compute(node, operands, dtype)
    if node.kind in ("cast", "identity") and dtype in ("int32", "int64"):
        return operands[0]
    if node.kind not in _ON_FORMULAS:
        raise Unknowable
    apply = np.frompyfunc(_ON_FORMULAS[node.kind], len(operands), 1)
    return np.asarray(apply(*operands), bool if node.kind in TESTS else object)
