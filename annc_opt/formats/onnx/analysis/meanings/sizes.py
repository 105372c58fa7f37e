"""Ops that measure, index, repeat, compare and reduce: those that sizes and masks are made with.

An attribute that lists integers is either a tuple or the input that holds them.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from annc_opt.formats.onnx.analysis.index import Node, Value
from annc_opt.formats.onnx.analysis.meanings.basic import Row, meaning, row
from annc_opt.ir import Meaning
from annc_opt.ir.graph import UNKNOWN


def on_first(kind: str, node: Node, **attrs: Any) -> Meaning:
    """For an op whose other inputs, if any, are among the attributes."""
    x = node.input(0)
    return Meaning(kind, (x,), attrs) if x and node.outputs else UNKNOWN


def _listed(node: Node, name: str, position: int) -> Value | tuple[int, ...] | None:
    """Later opsets take as an input what earlier ones have as an attribute."""
    return node.input(position) or node.attribute(name, ()) or None


def _shape(node: Node) -> Meaning:
    start, stop = node.attribute("start", 0), node.attribute("end", sys.maxsize)
    return meaning("shape", node, 1, start=start, stop=stop, to="int64")


def _slice(node: Node) -> Meaning:
    names = {"starts": "starts", "stops": "ends", "axes": "axes", "steps": "steps"}
    attrs = {key: _listed(node, name, 1 + at) for at, (key, name) in enumerate(names.items())}
    return on_first("slice", node, **attrs)


def _split(node: Node) -> Meaning:
    return on_first(
        "split",
        node,
        axis=(node.attribute("axis", 0),),
        sizes=_listed(node, "split", 1),
        count=len(node.outputs),
    )


def _fill(node: Node) -> Meaning:
    value = node.attribute("value") if node.proto.attribute else np.zeros(1, np.float32)
    is_read = isinstance(value, np.ndarray) and node.input(0)
    return Meaning("fill", (), {"shape": node.input(0), "value": value}) if is_read else UNKNOWN


def _triangle(node: Node) -> Meaning:
    return on_first(
        "triangle", node, diagonal=node.input(1) or (0,), upper=node.attribute("upper", 1)
    )


def _cumsum(node: Node) -> Meaning:
    is_plain = not (node.attribute("exclusive", 0) or node.attribute("reverse", 0))
    return on_first("cumsum" if is_plain else "like_first", node, axis=node.input(1))


def _reduction(kind: str) -> Row:
    def read(node: Node) -> Meaning:
        axes = _listed(node, "axes", 1)
        if axes is None and node.attribute("noop_with_empty_axes", 0):
            return UNKNOWN
        return on_first(kind, node, axes=axes, keeps_axes=node.attribute("keepdims", 1))

    return read


def _of_any_count(kind: str) -> Row:
    """Only the op on two operands has a kind of its own."""
    return lambda node: meaning(
        kind if len(node.inputs) == 2 else "elementwise", node, len(node.inputs)
    )


_BINARY = {
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "And": "and",
    "Or": "or",
    "Mod": "mod",
    "Xor": "not_equal",
    "PRelu": "elementwise",
}
_SAME_SHAPE = ("Cos", "Sin", "Exp", "Log", "Floor", "Ceil", "Sign", "Softplus", "Elu", "Selu")
_SAME_SHAPE_AS_FIRST = ("ScatterND", "ScatterElements", "LogSoftmax")
_REDUCTIONS = {"Mean": "mean", "Prod": "product", "Sum": "sum", "Max": "largest", "L2": "reduce"}
ROWS: dict[str, Row] = {
    **{op: row(kind, 2) for op, kind in _BINARY.items()},
    **{op: row(op.lower(), 1) for op in ("Not", "IsNaN", "Abs")},
    **dict.fromkeys(_SAME_SHAPE, row("elementwise", 1)),
    **dict.fromkeys(_SAME_SHAPE_AS_FIRST, lambda node: on_first("like_first", node)),
    **{f"Reduce{op}": _reduction(kind) for op, kind in _REDUCTIONS.items()},
    "Max": _of_any_count("maximum"),
    "Min": _of_any_count("minimum"),
    "Where": row("where", 3),
    "Shape": _shape,
    "Size": lambda node: meaning("size", node, 1, to="int64"),
    "Range": row("range", 3),
    "ConstantOfShape": _fill,
    "Flatten": row("flatten", 1, axis=1),
    "Squeeze": lambda node: on_first("squeeze", node, axes=_listed(node, "axes", 1)),
    "Unsqueeze": lambda node: on_first("unsqueeze", node, axes=_listed(node, "axes", 1)),
    "Expand": lambda node: on_first("expand", node, shape=node.input(1)),
    "Tile": lambda node: on_first("tile", node, times=node.input(1)),
    "Slice": _slice,
    "Split": _split,
    "Gather": lambda node: meaning("gather", node, 2, axis=(node.attribute("axis", 0),)),
    "GatherElements": row("gather_elements", 2),
    "GatherND": lambda n: meaning("gather_nd", n, 2, batch_axes=n.attribute("batch_dims", 0)),
    "Trilu": _triangle,
    "com.microsoft.Trilu": _triangle,
    "CumSum": _cumsum,
}
