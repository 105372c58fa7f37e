"""Arithmetic, activations, normalization by constants, and ops that only move values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from annc_opt.formats.tensorflow.analysis.view import Node
from annc_opt.ir import Meaning, ops
from annc_opt.ir.ops import UNKNOWN

Row = Callable[[Node], Meaning]


def on_inputs(node: Node, count: int, op: Meaning) -> Meaning:
    """The op with the node's inputs as operands. Unknown unless it has `count` of them."""
    return replace(op, operands=node.inputs) if len(node.inputs) == count else UNKNOWN


def row(count: int, op: Meaning) -> Row:
    return partial(on_inputs, count=count, op=op)


def _identity(node: Node) -> Meaning:
    """In a main graph, an Identity is how a tensor gets a name to be fetched by."""
    return on_inputs(node, 1, ops.Identity(is_named=node.graph.frame.function is None))


def _bias_add(node: Node) -> Meaning:
    is_last = node.attribute("data_format") == "NHWC"
    return on_inputs(node, 2, ops.Add(is_bias=True)) if is_last else UNKNOWN


def _cast(node: Node) -> Meaning:
    is_exact = not node.attribute("Truncate")
    return on_inputs(node, 1, ops.Cast(to=node.attribute("DstT"))) if is_exact else UNKNOWN


def _transpose(node: Node) -> Meaning:
    perm = node.inputs[1].integers if len(node.inputs) == 2 else None
    if perm is None or sorted(perm) != list(range(len(perm))):
        return UNKNOWN
    return ops.Transpose(node.inputs[:1], perm=perm)


def _concat(node: Node) -> Meaning:
    axis = node.inputs[-1].integers if len(node.inputs) > 1 else None
    return ops.Concat(node.inputs[:-1], axis=axis[0]) if axis else UNKNOWN


def _batch_norm(node: Node) -> Meaning:
    if node.attribute("is_training"):
        return UNKNOWN
    axis = -1 if str(node.attribute("data_format")).endswith("C") else 1
    return on_inputs(node, 5, ops.BatchNorm(axis=axis, epsilon=node.attribute("epsilon")))


# TensorFlow has the same names for these.
_UNARY = (
    *(ops.Neg, ops.Square, ops.Sqrt, ops.Rsqrt, ops.Reciprocal),
    *(ops.Erf, ops.Erfc, ops.Relu, ops.Sigmoid, ops.Tanh),
)
ROWS: dict[str, Row] = {
    **{kind.__name__: row(1, kind()) for kind in _UNARY},
    **{kind.__name__: row(2, kind()) for kind in (ops.Sub, ops.Mul, ops.Pow)},
    **dict.fromkeys(("Add", "AddV2", "AddN"), row(2, ops.Add())),
    "RealDiv": row(2, ops.Div()),
    "BiasAdd": _bias_add,
    "Identity": _identity,
    "Cast": _cast,
    "Reshape": row(2, ops.Reshape()),
    "Transpose": _transpose,
    "ConcatV2": _concat,
    "Pack": lambda node: ops.Stack(node.inputs, axis=node.attribute("axis")),
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), _batch_norm),
}
