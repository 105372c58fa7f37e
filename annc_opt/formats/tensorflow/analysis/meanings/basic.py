"""Arithmetic, activations, normalization by constants, and ops that only move values."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from annc_opt.formats.tensorflow.analysis.view import Node
from annc_opt.ir import Meaning
from annc_opt.ir.graph import UNKNOWN

Row = Callable[[Node], Meaning]


def meaning(kind: str, node: Node, count: int, **attrs: Any) -> Meaning:
    """For an op whose operands are its inputs. Unknown unless it has `count` of them."""
    if len(node.inputs) != count:
        return UNKNOWN
    return Meaning(kind, node.inputs, attrs) if attrs else Meaning(kind, node.inputs)


def row(kind: str, count: int, **attrs: Any) -> Row:
    return partial(meaning, kind, count=count, **attrs)


def _identity(node: Node) -> Meaning:
    """In a main graph, an Identity is how a tensor gets a name to be fetched by."""
    return meaning("identity", node, 1, is_named=node.graph.frame.function is None)


def _bias_add(node: Node) -> Meaning:
    is_last = node.attribute("data_format") == "NHWC"
    return meaning("add", node, 2, is_bias=True) if is_last else UNKNOWN


def _cast(node: Node) -> Meaning:
    is_exact = not node.attribute("Truncate")
    return meaning("cast", node, 1, to=node.attribute("DstT")) if is_exact else UNKNOWN


def _transpose(node: Node) -> Meaning:
    perm = node.inputs[1].integers if len(node.inputs) == 2 else None
    if perm is None or sorted(perm) != list(range(len(perm))):
        return UNKNOWN
    return Meaning("transpose", node.inputs[:1], {"perm": perm})


def _concat(node: Node) -> Meaning:
    axis = node.inputs[-1].integers if len(node.inputs) > 1 else None
    return Meaning("concat", node.inputs[:-1], {"axis": axis[0]}) if axis else UNKNOWN


def _batch_norm(node: Node) -> Meaning:
    if node.attribute("is_training"):
        return UNKNOWN
    axis = -1 if str(node.attribute("data_format")).endswith("C") else 1
    return meaning("batch_norm", node, 5, axis=axis, epsilon=node.attribute("epsilon"))


_UNARY = ("Neg", "Square", "Sqrt", "Rsqrt", "Reciprocal", "Erf", "Erfc", "Relu", "Sigmoid", "Tanh")
ROWS: dict[str, Row] = {
    **{op: row(op.lower(), 1) for op in _UNARY},
    **{op: row(op.lower(), 2) for op in ("Sub", "Mul", "Pow")},
    **dict.fromkeys(("Add", "AddV2", "AddN"), row("add", 2)),
    "RealDiv": row("div", 2),
    "BiasAdd": _bias_add,
    "Identity": _identity,
    "Cast": _cast,
    "Reshape": row("reshape", 2, zero_copies=False),
    "Transpose": _transpose,
    "ConcatV2": _concat,
    "Pack": lambda node: Meaning("stack", node.inputs, {"axis": node.attribute("axis")}),
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), _batch_norm),
}
