"""Arithmetic, activations, normalization by constants, and ops that only move values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from annc_opt.formats.onnx.analysis.index import Node
from annc_opt.formats.onnx.io.tensors import element_name
from annc_opt.ir import Meaning, ops
from annc_opt.ir.ops import UNKNOWN

Row = Callable[[Node], Meaning]


def on_inputs(node: Node, count: int, op: Meaning) -> Meaning:
    """The op with the node's inputs as operands. Unknown unless it has `count`, and one output."""
    operands = tuple(filter(None, node.inputs))
    is_sound = len(operands) == len(node.inputs) == count and len(node.outputs) == 1 and node.result
    return replace(op, operands=operands) if is_sound else UNKNOWN


def on_first(node: Node, op: Meaning) -> Meaning:
    """For an op whose other inputs, if any, are among its attributes."""
    x = node.input(0)
    return replace(op, operands=(x,)) if x and node.outputs else UNKNOWN


def row(count: int, op: Meaning) -> Row:
    return partial(on_inputs, count=count, op=op)


def _transpose(node: Node) -> Meaning:
    x, perm = node.input(0), node.attribute("perm", ())
    if not perm and x and x.rank:
        perm = tuple(reversed(range(x.rank)))
    is_sound = perm and sorted(perm) == list(range(len(perm)))
    return on_inputs(node, 1, ops.Transpose(perm=perm)) if is_sound else UNKNOWN


def _gelu_after_sum(approximate: str, node: Node) -> Meaning:
    """The second input, which FastGelu may leave out, is a bias."""
    if node.input(1):
        return on_inputs(node, 2, ops.BiasGelu(approximate=approximate))
    return on_inputs(node, 1, ops.Gelu(approximate=approximate))


def _batch_norm(node: Node) -> Meaning:
    if node.attribute("training_mode", 0) or not node.attribute("spatial", 1):
        return UNKNOWN
    return on_inputs(node, 5, ops.BatchNorm(axis=1, epsilon=node.attribute("epsilon", 1e-5)))


# ONNX has the same names for these.
_UNARY = (ops.Neg, ops.Sqrt, ops.Reciprocal, ops.Erf, ops.Relu, ops.Sigmoid, ops.Tanh, ops.Identity)
_BINARY = (ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Pow)
ROWS: dict[str, Row] = {
    **{kind.__name__: row(1, kind()) for kind in _UNARY},
    **{kind.__name__: row(2, kind()) for kind in _BINARY},
    "Gelu": lambda n: on_inputs(n, 1, ops.Gelu(approximate=n.attribute("approximate", "none"))),
    "Swish": lambda n: on_inputs(n, 1, ops.Swish(alpha=n.attribute("alpha", 1.0))),
    "com.microsoft.Gelu": row(1, ops.Gelu()),
    "com.microsoft.FastGelu": partial(_gelu_after_sum, "tanh"),
    "com.microsoft.BiasGelu": partial(_gelu_after_sum, "none"),
    "com.microsoft.QuickGelu": lambda n: on_inputs(
        n, 1, ops.Swish(alpha=n.attribute("alpha", 1.702))
    ),
    "Cast": lambda n: on_inputs(n, 1, ops.Cast(to=element_name(n.attribute("to", 0)))),
    "Reshape": lambda n: on_inputs(n, 2, ops.Reshape(zero_copies=not n.attribute("allowzero", 0))),
    "Transpose": _transpose,
    "Concat": lambda n: on_inputs(n, len(n.inputs) or 1, ops.Concat(axis=n.attribute("axis", 1))),
    "BatchNormalization": _batch_norm,
}
