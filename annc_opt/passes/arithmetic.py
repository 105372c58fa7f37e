"""Estimates how much of a model's arithmetic KPGEMM takes, from shapes and without running it.

It counts the multiply-adds of products, convolutions and attention, each node once, for one
request. Unlike the passes, it guesses where a size is not known.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from annc_opt.ir import Node, View, ops
from annc_opt.ir.symbolic import contraction
from annc_opt.ir.symbolic.known import Known, Unknowable
from annc_opt.passes import hidden
from annc_opt.passes.guesses import Guesses, data_input
from kpgemm.shared.ops.matmul import Op

# The size of each free axis of an input, after the batch.
_LENGTH = 128
_COUNTED = (
    ops.Multiplying,
    ops.Convolution,
    ops.HostAttention,
    ops.CachingAttention,
    ops.Recurrence,
    ops.TaggedCall,
)


def share(view: View, taken: Collection[Node]) -> float | None:
    """The part of the work that lies in these nodes or in earlier calls; None if we cannot tell."""
    nodes = [node for node in view.nodes if node.is_a(*_COUNTED)]
    ours = [node for node in nodes if node.is_a(ops.TaggedCall) or node in taken]
    if view.hidden or any(map(hidden.finding, view.nodes)):
        return None
    if len(ours) in (0, len(nodes)):
        return float(bool(ours))
    if any((call := node.means(ops.TaggedCall)) and not isinstance(call.op, Op) for node in ours):
        return None  # no shape is inferred behind such a call
    sizes = Guesses(view, lambda rank: _LENGTH)
    work = {node: _work(node, sizes) for node in nodes}
    total = sum(work.values())
    return round(sum(map(work.__getitem__, ours)) / total, 4) if total else None


def _work(node: Node, sizes: Guesses) -> int:
    known, x = sizes.of(node.graph), data_input(node)
    if x is None:  # the host computes it once, while it loads the model
        return 0
    weights = [sizes.shape(each) for each in node.inputs if each and each.is_fixed]
    size = sum(math.prod(shape) for shape in weights if len(shape) > 1)
    if node.is_a(ops.Convolution):
        # A transposed one steps over its input, and any other over its output.
        return size * min(sizes.positions(each) for each in (x, node.outputs[0]) if each)
    shape = sizes.shape(x)
    rows = math.prod(shape[:-1])
    if (call := node.means(ops.TaggedCall)) and isinstance(call.op, Op):
        stored = call.op.format
        return int(max(math.prod(shape), stored.k) * stored.n)
    if product := node.means(ops.QuantizedMatMul):
        return rows * product.k * product.n
    if layer := node.means(ops.Recurrence):
        return rows * sum(math.prod(sizes.shape(weight)) for weight in layer.operands[1:3])
    attending = 2 * math.prod(shape) * math.prod(shape[-2:-1])
    if cached := node.means(ops.CachingAttention):  # its constants are tables, not weights
        all_heads = cached.heads + 2 * cached.kv_heads * (len(cached.parts) == 1)
        return attending * cached.heads // max(all_heads, 1)
    if node.is_a(ops.HostAttention):
        return rows * size + attending
    try:
        return _contracted(node, known)
    except Unknowable:
        return rows * size or math.prod(shape) * math.prod(sizes.shape(node.outputs[0])[-1:])


def _contracted(node: Node, known: Known) -> int:
    found = contraction.contraction(node, known)
    labels = {label for operand in found.operands for label in operand.labels}
    sizes = ([operand.size(label) for operand in found.operands] for label in labels)
    return math.prod(max(size for size in pair if isinstance(size, int)) for pair in sizes)
