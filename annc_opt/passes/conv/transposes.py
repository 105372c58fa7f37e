"""A network whose channels come last has transposes around each of its ONNX convolutions.

before:  relu(transpose(conv(transpose(pad(x)), w)) + residual)
after:   call(x, packed w, residual)

A layer takes such a transpose in where that lets it reach a neighbour on the other side. Its region
deals with the others.
"""

from __future__ import annotations

from dataclasses import replace

from annc_opt.ir import Node, Shape, ops
from annc_opt.passes.context import Context
from annc_opt.passes.conv.channels_last.step import to_first, to_last
from annc_opt.passes.conv.layer import Layer


def before(layer: Layer, context: Context) -> Layer | None:
    node = layer.x.producer
    if layer.x_is_last or not (node and _is_transpose(node, to_first(layer.rank), layer, context)):
        return None
    taken = (node,) if layer.x.sole_reader else ()
    return replace(layer, x=node.operands[0], x_is_last=True, nodes=(*taken, *layer.nodes))


def after(layer: Layer, context: Context) -> Layer | None:
    node = layer.result.sole_reader
    if layer.result_is_last or layer.residual or layer.activation:
        return None
    if not (node and node.result and _is_transpose(node, to_last(layer.rank), layer, context)):
        return None
    nodes = (*layer.nodes, node)
    return replace(layer, result=node.result, result_is_last=True, features=(layer.n,), nodes=nodes)


def puts_channels_last(node: Node) -> bool:
    op = node.means(ops.Transpose)
    return bool(op and tuple(op.perm) == to_last(len(op.perm)))


def _is_transpose(node: Node, order: Shape, layer: Layer, context: Context) -> bool:
    op, is_near = node.means(ops.Transpose), node.graph is layer.result.graph
    fits = layer.is_channels_first and is_near and context.is_free(node)
    return bool(op and tuple(op.perm) == order and fits)
