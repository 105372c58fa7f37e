"""Arithmetic, activations, normalization by constants, and ops that only move values."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from annc_opt.formats.onnx.analysis.index import Node
from annc_opt.formats.onnx.io.tensors import element_name
from annc_opt.ir import Meaning
from annc_opt.ir.graph import UNKNOWN

Row = Callable[[Node], Meaning]


def meaning(kind: str, node: Node, count: int, **attrs: Any) -> Meaning:
    """For an op whose operands are its inputs. Unknown unless it has `count`, and one output."""
    operands = tuple(filter(None, node.inputs))
    if not (len(operands) == len(node.inputs) == count and len(node.outputs) == 1 and node.result):
        return UNKNOWN
    return Meaning(kind, operands, attrs) if attrs else Meaning(kind, operands)


def row(kind: str, count: int, **attrs: Any) -> Row:
    """The op's attributes have the same names as in the view. `attrs` holds their defaults."""

    def read(node: Node) -> Meaning:
        given = {name: node.attribute(name, default) for name, default in attrs.items()}
        return meaning(kind, node, count, **given)

    return read


def _transpose(node: Node) -> Meaning:
    x, perm = node.input(0), node.attribute("perm", ())
    if not perm and x and x.rank:
        perm = tuple(reversed(range(x.rank)))
    is_sound = perm and sorted(perm) == list(range(len(perm)))
    return meaning("transpose", node, 1, perm=perm) if is_sound else UNKNOWN


def _gelu_after_sum(approximate: str, node: Node) -> Meaning:
    """The second input, which FastGelu may leave out, is a bias."""
    count = 2 if node.input(1) else 1
    return meaning("bias_gelu" if count == 2 else "gelu", node, count, approximate=approximate)


def _batch_norm(node: Node) -> Meaning:
    if node.attribute("training_mode", 0) or not node.attribute("spatial", 1):
        return UNKNOWN
    return meaning("batch_norm", node, 5, axis=1, epsilon=node.attribute("epsilon", 1e-5))


_UNARY = ("Neg", "Sqrt", "Reciprocal", "Erf", "Relu", "Sigmoid", "Tanh", "Identity")
ROWS: dict[str, Row] = {
    **{op: row(op.lower(), 1) for op in _UNARY},
    **{op: row(op.lower(), 2) for op in ("Add", "Sub", "Mul", "Div", "Pow")},
    "Gelu": row("gelu", 1, approximate="none"),
    "Swish": row("swish", 1, alpha=1.0),
    "com.microsoft.Gelu": lambda node: meaning("gelu", node, 1, approximate="none"),
    "com.microsoft.FastGelu": partial(_gelu_after_sum, "tanh"),
    "com.microsoft.BiasGelu": partial(_gelu_after_sum, "none"),
    "com.microsoft.QuickGelu": row("swish", 1, alpha=1.702),
    "Cast": lambda node: meaning("cast", node, 1, to=element_name(node.attribute("to", 0))),
    "Reshape": lambda node: meaning(
        "reshape", node, 2, zero_copies=not node.attribute("allowzero", 0)
    ),
    "Transpose": _transpose,
    "Concat": lambda node: meaning(
        "concat", node, max(len(node.inputs), 1), axis=node.attribute("axis", 1)
    ),
    "BatchNormalization": _batch_norm,
}
