"""What each ONNX op means in the view's terms. Each family of ops has a module with a table."""

from __future__ import annotations

from dataclasses import replace

from annc_opt.formats.onnx.analysis.index import Node
from annc_opt.formats.onnx.analysis.meanings import (
    basic,
    blocks,
    checked,
    images,
    opaque,
    products,
    recurrent,
    sizes,
    transformers,
    upsampling,
)
from annc_opt.formats.onnx.io.protos import last_change
from annc_opt.formats.onnx.ops import form
from annc_opt.ir import Meaning

_NEWEST_OPSET = 29  # that we have read the definitions of
_ROWS = {
    **basic.ROWS,
    **blocks.ROWS,
    **products.ROWS,
    **recurrent.ROWS,
    **sizes.ROWS,
    **transformers.ROWS,
    **images.ROWS,
    **upsampling.ROWS,
}
# A local function that holds one of these is inlined, so that passes can see into it.
WORTH_INLINING = frozenset(
    (*products.ROWS, *recurrent.ROWS, *transformers.WORTH_INLINING, "Conv", "ConvTranspose")
)


def meaning_of(node: Node) -> Meaning:
    if node.proto.domain == form.DOMAIN:
        return products.tagged_call(node)
    meaning = _ROWS.get(node.op, opaque.other)(node)
    obstacle = None if meaning.obstacle else _obstacle(node)
    return replace(meaning, obstacle=obstacle) if obstacle else meaning


def _obstacle(node: Node) -> str | None:
    opset = node.opset
    if opset < form.MIN_OPSET:
        return f"the model's opset is {opset}; {form.MIN_OPSET} or later is needed"
    if opset > _NEWEST_OPSET and last_change(node.proto, opset) > _NEWEST_OPSET:
        return f"{node.op} may mean something new in opset {opset}; upgrade annc-opt and onnx"
    if node.graph.index.model.training_info:
        return "the model has a training graph, which may update its weights"
    return checked.unchecked_attribute(node)
