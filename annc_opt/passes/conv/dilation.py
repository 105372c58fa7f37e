"""TensorFlow writes a dilated convolution as a plain one on interleaved parts of the image.

before:  BatchToSpaceND(conv(SpaceToBatchND(x, d, pads), w), d, crops)
after:   call(x, packed w) with dilation d and padding pads - crops
"""

from __future__ import annotations

from dataclasses import replace

from annc_opt.passes.context import Context
from annc_opt.passes.conv import padding
from annc_opt.passes.conv.layer import Layer


def unwrap(layer: Layer, context: Context) -> Layer:
    before, after, window = layer.x.producer, layer.result.sole_reader, layer.window
    if not (before and after and (before.op, after.op) == ("SpaceToBatchND", "BatchToSpaceND")):
        return layer
    if not (after.result and context.is_free(before) and context.is_free(after)):
        return layer
    # Without the runtime, TensorFlow would have no fast kernel for dilated groups.
    if layer.groups > 1 or {*window.strides, *window.dilations} != {1} or any(window.padding):
        return layer
    x = before.inputs[0]
    blocks, pads, same_blocks, crops = (
        (each and each.integers) or () for each in (*before.inputs[1:], *after.inputs[1:])
    )
    if not x or blocks != same_blocks or len(blocks) != window.rank:
        return layer
    if not all(1 <= block <= padding.MOST for block in blocks):
        return layer
    if {len(pads), len(crops)} != {2 * window.rank} or min(*pads, *crops) < 0:
        return layer
    left = [pad - crop for pad, crop in zip(pads, crops, strict=True)]
    dilated = replace(
        layer,
        x=x,
        window=replace(window, dilations=blocks),
        nodes=(*((before,) if layer.x.sole_reader else ()), *layer.nodes, after),
        result=after.result,
    )
    return padding.widened(dilated, [*left[::2], *left[1::2]]) or layer
