"""Ops that measure, index, repeat, compare and reduce: those that sizes and masks are made with."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from annc_opt.formats.onnx.analysis.index import Node, Value
from annc_opt.formats.onnx.analysis.meanings.basic import Row, on_first, on_inputs, row
from annc_opt.ir import Meaning, ops
from annc_opt.ir.ops import UNKNOWN


def _listed(node: Node, name: str, position: int) -> ops.Integers:
    """Later opsets take as an input what earlier ones have as an attribute."""
    return node.input(position) or tuple(node.attribute(name, ()))


def _with_second(make: Callable[[Value], Meaning]) -> Row:
    """For an op whose second input is an attribute that it cannot do without."""
    return lambda node: on_first(node, make(second)) if (second := node.input(1)) else UNKNOWN


def _shape(node: Node) -> Meaning:
    start, stop = node.attribute("start", 0), node.attribute("end", 2**63 - 1)
    return on_inputs(node, 1, ops.ShapeOf(start=start, stop=stop))


def _slice(node: Node) -> Meaning:
    names = ("starts", "ends", "axes", "steps")
    starts, stops, axes, steps = (_listed(node, name, at) for at, name in enumerate(names, 1))
    return on_first(node, ops.Slice(starts=starts, stops=stops, axes=axes, steps=steps))


def _split(node: Node) -> Meaning:
    axis, sizes = (node.attribute("axis", 0),), _listed(node, "split", 1)
    return on_first(node, ops.Split(axis=axis, sizes=sizes, count=len(node.outputs)))


def _fill(node: Node) -> Meaning:
    value = node.attribute("value") if node.proto.attribute else np.zeros(1, np.float32)
    shape = node.input(0)
    return (
        ops.Fill(shape=shape, value=value) if shape and isinstance(value, np.ndarray) else UNKNOWN
    )


def _triangle(node: Node) -> Meaning:
    upper = bool(node.attribute("upper", 1))
    return on_first(node, ops.Triangle(diagonal=node.input(1) or (0,), upper=upper))


def _cumsum(node: Node) -> Meaning:
    axis = node.input(1)
    is_plain = not (node.attribute("exclusive", 0) or node.attribute("reverse", 0))
    return on_first(node, ops.CumSum(axis=axis) if axis and is_plain else ops.SameShape())


def _reduction(to: Literal["mean", "product", "other"], node: Node) -> Meaning:
    axes, keeps_axes = _listed(node, "axes", 1) or None, bool(node.attribute("keepdims", 1))
    if axes is None and node.attribute("noop_with_empty_axes", 0):
        return UNKNOWN
    return on_first(node, ops.Reduce(to=to, axes=axes, keeps_axes=keeps_axes))


def _of_any_count(on_two: Meaning, node: Node) -> Meaning:
    """Only the op on two operands has a kind of its own."""
    count = len(node.inputs)
    return on_inputs(node, count, on_two if count == 2 else ops.Elementwise())


_BINARY = {
    "Equal": ops.Equal(),
    "Less": ops.Less(),
    "LessOrEqual": ops.LessEqual(),
    "Greater": ops.Greater(),
    "GreaterOrEqual": ops.GreaterEqual(),
    "And": ops.And(),
    "Or": ops.Or(),
    "Mod": ops.Mod(),
    "Xor": ops.NotEqual(),
    "GatherElements": ops.GatherElements(),
}
_SAME_SHAPE = ("Cos", "Sin", "Exp", "Log", "Floor", "Ceil", "Sign", "Softplus", "Elu", "Selu")
_SAME_SHAPE_AS_FIRST = ("ScatterND", "ScatterElements", "LogSoftmax")
ROWS: dict[str, Row] = {
    **{name: row(2, op) for name, op in _BINARY.items()},
    **dict.fromkeys(_SAME_SHAPE, row(1, ops.Elementwise())),
    **dict.fromkeys(_SAME_SHAPE_AS_FIRST, partial(on_first, op=ops.SameShape())),
    **dict.fromkeys(("ReduceSum", "ReduceMax", "ReduceL2"), partial(_reduction, "other")),
    "ReduceMean": partial(_reduction, "mean"),
    "ReduceProd": partial(_reduction, "product"),
    "Not": row(1, ops.Not()),
    "IsNaN": row(1, ops.IsNan()),
    "Abs": row(1, ops.Abs()),
    "Max": partial(_of_any_count, ops.Maximum()),
    "Min": partial(_of_any_count, ops.Minimum()),
    "Where": row(3, ops.Where()),
    "Shape": _shape,
    "Size": row(1, ops.SizeOf()),
    "Range": row(3, ops.Range()),
    "ConstantOfShape": _fill,
    "Flatten": lambda n: on_inputs(n, 1, ops.Flatten(axis=n.attribute("axis", 1))),
    "Squeeze": lambda n: on_first(n, ops.Squeeze(axes=_listed(n, "axes", 1))),
    "Unsqueeze": lambda n: on_first(n, ops.Unsqueeze(axes=_listed(n, "axes", 1))),
    "Expand": _with_second(lambda shape: ops.Expand(shape=shape)),
    "Tile": _with_second(lambda times: ops.Tile(times=times)),
    "Slice": _slice,
    "Split": _split,
    "Gather": lambda n: on_inputs(n, 2, ops.Gather(axis=(n.attribute("axis", 0),))),
    "GatherND": lambda n: on_inputs(n, 2, ops.GatherNd(batch_axes=n.attribute("batch_dims", 0))),
    "Trilu": _triangle,
    "com.microsoft.Trilu": _triangle,
    "CumSum": _cumsum,
}
