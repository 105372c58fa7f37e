"""TensorFlow writes a dilated convolution as a plain one on interleaved parts of the image.

before:  BatchToSpaceND(conv(SpaceToBatchND(x, d, pads), w), d, crops)
after:   call(x, packed w) with dilation d and padding pads - crops
"""

from __future__ import annotations

from dataclasses import replace

from annc_opt.ir import Node
from annc_opt.ir.symbolic.inference import Inference
from annc_opt.ir.symbolic.known import Unknowable, fixed
from annc_opt.passes.context import Context
from annc_opt.passes.conv import padding
from annc_opt.passes.conv.layer import Layer


def unwrap(layer: Layer, context: Context, shapes: Inference) -> Layer:
    before, after, window = layer.x.producer, layer.result.sole_reader, layer.window
    if not (before and after and (before.op, after.op) == ("SpaceToBatchND", "BatchToSpaceND")):
        return layer
    if not (after.result and context.is_free(before) and context.is_free(after)):
        return layer
    # Without the runtime, TensorFlow would have no fast kernel for dilated groups.
    if layer.groups > 1 or {*window.strides, *window.dilations} != {1} or any(window.padding):
        return layer
    if {len(before.inputs), len(after.inputs)} != {3}:
        return layer
    x = before.inputs[0]
    blocks, same_blocks = (
        (each and each.integers) or () for each in (before.inputs[1], after.inputs[1])
    )
    if not x or blocks != same_blocks or len(blocks) != window.rank:
        return layer
    if not all(1 <= block <= padding.MOST for block in blocks):
        return layer
    left = _padding_left(before, after, shapes)
    if len(left) != 2 * window.rank:
        return layer
    dilated = replace(
        layer,
        x=x,
        window=replace(window, dilations=blocks),
        nodes=(*((before,) if layer.x.sole_reader else ()), *layer.nodes, after),
        result=after.result,
    )
    return padding.widened(dilated, [*left[::2], *left[1::2]]) or layer


def _padding_left(before: Node, after: Node, shapes: Inference) -> list[int]:
    """The pads less the crops. On an image of any size both are computed, but this is fixed."""
    given = [each for each in (before.inputs[2], after.inputs[2]) if each]
    try:
        pads, crops = (each.integers or shapes.of(before.graph).sizes(each) for each in given)
        if any(isinstance(amount, int) and amount < 0 for amount in (*pads, *crops)):
            return []
        return [fixed(pad - crop) for pad, crop in zip(pads, crops, strict=True)]
    except (Unknowable, ValueError):
        return []
