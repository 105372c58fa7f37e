"""What each TensorFlow op means in the view's terms. Each family of ops has its own table."""

from __future__ import annotations

from dataclasses import replace

from annc_opt.formats.tensorflow.analysis.dataflow import accelerator
from annc_opt.formats.tensorflow.analysis.graph import LOOP, Role
from annc_opt.formats.tensorflow.analysis.meanings import basic, images, loops, products, sizes
from annc_opt.formats.tensorflow.analysis.view import Node
from annc_opt.ir import Meaning, ops

_ROWS = {
    **basic.ROWS,
    **products.ROWS,
    **sizes.ROWS,
    **images.ROWS,
}


def meaning_of(node: Node) -> Meaning:
    row = None if node.linked.callees else _ROWS.get(node.op)
    meaning = (loops.scan if node.linked.kind is LOOP else row or products.other)(node)
    if meaning.obstacle or isinstance(meaning, ops.TaggedCall):
        return meaning
    if node.linked.role is not Role.SERVING:
        return replace(meaning, obstacle="it only saves or restores variables")
    device = accelerator(node.graph.frame, node.linked)
    return replace(meaning, obstacle=f"it is placed on a {device}") if device else meaning


def rounds_activations(node: Node) -> bool:
    """Whether the node quantizes something other than a weight."""
    if not (node.op.startswith(("FakeQuant", "Quantize", "UniformQuantize")) and node.inputs):
        return False
    return not (node.inputs[0].is_fixed or node.inputs[0].why_not_constant)
