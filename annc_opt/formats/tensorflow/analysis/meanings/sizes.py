"""Ops that measure, index, repeat, compare and reduce: those that sizes and masks are made with.

An attribute that lists integers is either a tuple or the input that holds them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from annc_opt.formats.tensorflow.analysis.meanings.basic import Row, meaning, row
from annc_opt.formats.tensorflow.analysis.view import Node
from annc_opt.ir import Meaning
from annc_opt.ir.graph import UNKNOWN

_OPERAND = ""
_MASKS = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")


def _taking(kind: str, *roles: str, attrs: Callable[[Node], dict[str, Any]] = lambda _: {}) -> Row:
    """For an op whose inputs are, in this order, its operands or the attributes of these names."""

    def read(node: Node) -> Meaning:
        if len(node.inputs) != len(roles):
            return UNKNOWN
        pairs = list(zip(roles, node.inputs, strict=True))
        operands = [value for role, value in pairs if role == _OPERAND]
        return Meaning(kind, operands, {**attrs(node), **{role: v for role, v in pairs if role}})

    return read


def _filled_like(number: int) -> Row:
    def read(node: Node) -> Meaning:
        dtype = node.attribute("T")
        if dtype not in ("bool", "int32", "int64", "float32") or len(node.inputs) != 1:
            return UNKNOWN
        return Meaning("fill", (), {"like": node.inputs[0], "value": np.array(number, dtype)})

    return read


def _flag(node: Node) -> Meaning:
    """A bool is no weight, so the view has no constant for it."""
    tensor = node.attribute("value") if node.attribute("dtype") == "bool" else None
    if tensor is None or tensor.tensor_shape.dim or len(tensor.bool_val) != 1:
        return UNKNOWN
    return Meaning("fill", (), {"shape": (), "value": np.array(tensor.bool_val[0])})


def _gather(node: Node) -> Meaning:
    read = _taking("gather", _OPERAND, _OPERAND, "axis")
    return UNKNOWN if node.attribute("batch_dims") else read(node)


def _band(node: Node) -> Meaning:
    """A band that is open on one side is a triangle."""
    match [each.integers for each in node.inputs[1:]]:
        case [(below,), (above,)] if (below < 0) != (above < 0):
            diagonal = above if below < 0 else -below
            return Meaning(
                "triangle", node.inputs[:1], {"diagonal": (diagonal,), "upper": above < 0}
            )
    return Meaning("like_first", node.inputs[:1])


def _cumsum(node: Node) -> Meaning:
    is_plain = not (node.attribute("exclusive") or node.attribute("reverse"))
    return _taking("cumsum" if is_plain else "like_first", _OPERAND, "axis")(node)


def _split(node: Node) -> dict[str, Any]:
    return {"count": node.attribute("num_split", 0), "sizes": None}


def _reduction(kind: str) -> Row:
    return _taking(kind, _OPERAND, "axes", attrs=lambda n: {"keeps_axes": n.attribute("keep_dims")})


_BINARY = {
    "Equal": "equal",
    "NotEqual": "not_equal",
    "Less": "less",
    "LessEqual": "less_equal",
    "Greater": "greater",
    "GreaterEqual": "greater_equal",
    "LogicalAnd": "and",
    "LogicalOr": "or",
    "Maximum": "maximum",
    "Minimum": "minimum",
    "FloorDiv": "floor_div",
    "FloorMod": "mod",
    "SquaredDifference": "squared_difference",
}
_REDUCTIONS = {"Mean": "mean", "Prod": "product", "Sum": "sum", "Max": "largest"}
ROWS: dict[str, Row] = {
    **{op: row(kind, 2) for op, kind in _BINARY.items()},
    **dict.fromkeys(("Cos", "Sin", "Exp", "Log", "Floor", "Softplus"), row("elementwise", 1)),
    **{op: _reduction(kind) for op, kind in _REDUCTIONS.items()},
    "LogicalNot": row("not", 1),
    "IsNan": row("isnan", 1),
    "Abs": row("abs", 1),
    "SelectV2": row("where", 3),
    "IdentityN": row("alias", 1),  # from a custom gradient, whose other inputs the view hides
    "StopGradient": row("identity", 1),
    "Softmax": row("softmax", 1, axis=-1),
    "Shape": lambda node: meaning("shape", node, 1, to=node.attribute("out_type")),
    "Size": lambda node: meaning("size", node, 1, to=node.attribute("out_type")),
    "Range": row("range", 3),
    "Const": _flag,
    "Fill": _taking("fill", "shape", "value"),
    "OnesLike": _filled_like(1),
    "ZerosLike": _filled_like(0),
    "Squeeze": lambda node: meaning("squeeze", node, 1, axes=node.attribute("squeeze_dims")),
    "ExpandDims": _taking("unsqueeze", _OPERAND, "axes"),
    "BroadcastTo": _taking("expand", _OPERAND, "shape"),
    "Tile": _taking("tile", _OPERAND, "times"),
    "Slice": _taking("block", _OPERAND, "starts", "counts"),
    "StridedSlice": _taking(
        "strided_slice",
        *(_OPERAND, "starts", "stops", "steps"),
        attrs=lambda node: {mask: node.attribute(f"{mask}_mask", 0) for mask in _MASKS},
    ),
    "Split": _taking("split", "axis", _OPERAND, attrs=_split),
    "SplitV": _taking("split", _OPERAND, "sizes", "axis", attrs=_split),
    "Unpack": lambda node: meaning("unstack", node, 1, axis=(node.attribute("axis"),)),
    "GatherV2": _gather,
    "MatrixBandPart": _band,
    "Cumsum": _cumsum,
}
