"""Ops that measure, index, repeat, compare and reduce: those that sizes and masks are made with."""

from __future__ import annotations

from functools import partial

import numpy as np

from annc_opt.formats.tensorflow.analysis.meanings.basic import Row, on_inputs, row
from annc_opt.formats.tensorflow.analysis.view import Node
from annc_opt.ir import Meaning, ops
from annc_opt.ir.ops import UNKNOWN

_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def _with_inputs_as_attributes(node: Node) -> Meaning:
    count, keeps_axes = node.attribute("num_split", 0), bool(node.attribute("keep_dims"))
    match node.op, node.inputs:
        case "Fill", [shape, value]:
            return ops.Fill(shape=shape, value=value)
        case "ExpandDims", [x, axes]:
            return ops.Unsqueeze((x,), axes=axes)
        case "BroadcastTo", [x, shape]:
            return ops.Expand((x,), shape=shape)
        case "Tile", [x, times]:
            return ops.Tile((x,), times=times)
        case "Slice", [x, starts, counts]:
            return ops.CountedSlice((x,), starts=starts, counts=counts)
        case "StridedSlice", [x, starts, stops, steps]:
            masks = {name: node.attribute(name, 0) for name in _MASKS}
            return ops.StridedSlice((x,), starts=starts, stops=stops, steps=steps, **masks)
        case "Split", [axis, x]:
            return ops.Split((x,), axis=axis, count=count)
        case "SplitV", [x, sizes, axis]:
            return ops.Split((x,), axis=axis, count=count, sizes=sizes)
        case "GatherV2", [x, positions, axis] if not node.attribute("batch_dims"):
            return ops.Gather((x, positions), axis=axis)
        case "Cumsum", [x, axis]:
            is_plain = not (node.attribute("exclusive") or node.attribute("reverse"))
            return ops.CumSum((x,), axis=axis) if is_plain else ops.SameShape((x,))
        case "ReverseV2", [x, _]:
            return ops.SameShape((x,))
        case "Mean", [x, axes]:
            return ops.Reduce((x,), to="mean", axes=axes, keeps_axes=keeps_axes)
        case "Prod", [x, axes]:
            return ops.Reduce((x,), to="product", axes=axes, keeps_axes=keeps_axes)
        case "Sum" | "Max", [x, axes]:
            return ops.Reduce((x,), to="other", axes=axes, keeps_axes=keeps_axes)
    return UNKNOWN


def _filled_like(number: int, node: Node) -> Meaning:
    dtype = node.attribute("T")
    if dtype not in ("bool", "int32", "int64", "float32") or len(node.inputs) != 1:
        return UNKNOWN
    return ops.Fill(like=node.inputs[0], value=np.array(number, dtype))


def _flag(node: Node) -> Meaning:
    """A bool is no weight, so the view has no constant for it."""
    tensor = node.attribute("value") if node.attribute("dtype") == "bool" else None
    if tensor is None or tensor.tensor_shape.dim or len(tensor.bool_val) != 1:
        return UNKNOWN
    return ops.Fill(value=np.array(tensor.bool_val[0]))


def _band(node: Node) -> Meaning:
    """A band that is open on one side is a triangle."""
    match [each.integers for each in node.inputs[1:]]:
        case [(below,), (above,)] if (below < 0) != (above < 0):
            diagonal = above if below < 0 else -below
            return ops.Triangle(node.inputs[:1], diagonal=(diagonal,), upper=above < 0)
    return ops.SameShape(node.inputs[:1])


# TensorFlow has the same names for these.
_BINARY = (
    *(ops.Equal, ops.NotEqual, ops.Less, ops.LessEqual, ops.Greater, ops.GreaterEqual),
    *(ops.Maximum, ops.Minimum, ops.FloorDiv, ops.SquaredDifference),
)
_TAKE_ATTRIBUTES_AS_INPUTS = (
    *("Fill", "ExpandDims", "BroadcastTo", "Tile", "Slice", "StridedSlice", "Split", "SplitV"),
    *("GatherV2", "Cumsum", "ReverseV2", "Mean", "Prod", "Sum", "Max"),
)
ROWS: dict[str, Row] = {
    **{kind.__name__: row(2, kind()) for kind in _BINARY},
    **dict.fromkeys(("Cos", "Sin", "Exp", "Log", "Floor", "Softplus"), row(1, ops.Elementwise())),
    **dict.fromkeys(_TAKE_ATTRIBUTES_AS_INPUTS, _with_inputs_as_attributes),
    "LogicalAnd": row(2, ops.And()),
    "LogicalOr": row(2, ops.Or()),
    "LogicalNot": row(1, ops.Not()),
    "FloorMod": row(2, ops.Mod()),
    "IsNan": row(1, ops.IsNan()),
    "Abs": row(1, ops.Abs()),
    "SelectV2": row(3, ops.Where()),
    "IdentityN": row(1, ops.Alias()),  # the view hides its other inputs
    "StopGradient": row(1, ops.Identity()),
    "Softmax": row(1, ops.Softmax(axis=-1)),
    "Shape": lambda node: on_inputs(node, 1, ops.ShapeOf(to=node.attribute("out_type"))),
    "Size": lambda node: on_inputs(node, 1, ops.SizeOf(to=node.attribute("out_type"))),
    "Range": row(3, ops.Range()),
    "Const": _flag,
    "OnesLike": partial(_filled_like, 1),
    "ZerosLike": partial(_filled_like, 0),
    "Squeeze": lambda n: on_inputs(n, 1, ops.Squeeze(axes=n.attribute("squeeze_dims", ()))),
    "Unpack": lambda node: on_inputs(node, 1, ops.Unstack(axis=(node.attribute("axis"),))),
    "MatrixBandPart": _band,
}
