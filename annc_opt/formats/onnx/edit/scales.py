"""Keeps the axes that a Mul or Div by one value adds beside a packed product.

Up to 1.22, ONNX Runtime merges such a scale into a neighbouring MatMul and drops those axes. A
packed product's stock body is a MatMul even where the original was a Gemm or an Einsum.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from annc_opt.findings import Product
from annc_opt.ir import Copy, Node, Replacement, Stock, Term, Value, ops
from annc_opt.ir.change import Change
from annc_opt.ir.constant import literal
from annc_opt.ir.walks import reached

_FIRST_MERGING_OPSET = 9
_SCALES = ("Mul", "Div")
# The host may remove these, which makes neighbours of the nodes on either side.
_REMOVABLE = ("Cast", "Dropout", "Identity", "Reshape", "Transpose", *_SCALES)


def keep_added_axes(change: Change, opset: int) -> Change:
    """Gives the scaled operand those axes first, so that merging loses nothing."""
    if opset < _FIRST_MERGING_OPSET:
        return change
    taken = {node for each in change.replacements for node in each.nodes}
    products = [
        node
        for each in change.replacements
        if any(isinstance(finding, Product) for finding in each.findings)
        for node in each.nodes
    ]
    near = dict.fromkeys((*reached(products, _makers), *reached(products, _readers)))
    guards = (_guarded(node) for node in near if node.op in _SCALES and node not in taken)
    return replace(change, replacements=[*change.replacements, *filter(None, guards)])


def _guarded(node: Node) -> Replacement | None:
    if not node.is_a(ops.Mul, ops.Div) or not node.result:
        return None
    position = int(node.operands[0].is_fixed)
    x, scale = node.operands[position], node.operands[1 - position]
    rank = _rank_of_one_value(scale)
    if x.is_fixed or rank < 2 or rank <= (x.rank or 0):
        return None
    operands: list[Term] = [scale]
    operands.insert(position, Stock("expand", (x, literal(np.ones(rank, np.int64)))))
    return Replacement((node,), {node.result: Copy(node, operands)}, ())


def _makers(node: Node) -> Iterable[Node]:
    makers = (value.producer for value in node.inputs if value and not value.is_fixed)
    return (maker for maker in makers if maker and maker.op in _REMOVABLE)


def _readers(node: Node) -> Iterable[Node]:
    readers = (reader for value in node.outputs if value for reader in value.readers)
    return (reader for reader in readers if reader.op in _REMOVABLE)


def _rank_of_one_value(value: Value) -> int:
    """The rank of a constant that has one element, and zero for any other value."""
    shape = value.shape if value.is_fixed else None
    return len(shape) if shape and set(shape) == {1} else 0
