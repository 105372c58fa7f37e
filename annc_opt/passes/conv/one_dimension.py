"""TensorFlow writes a 1-D convolution as a 2-D one on an image of one row.

before:  Squeeze(Conv2D(ExpandDims(x, 1), w), 1)
after:   call(x, packed w) with a 1-D window
"""

from __future__ import annotations

from dataclasses import replace

from annc_opt.passes.context import Context
from annc_opt.passes.conv.layer import Layer
from kpgemm.shared.ops.window import Window

_ROWS = ((1,), (-3,))


def unwrap(layer: Layer, context: Context) -> Layer:
    before, after, window = layer.x.producer, layer.result.sole_reader, layer.window
    if not (before and after and (before.op, after.op) == ("ExpandDims", "Squeeze")):
        return layer
    (x, axis), padding = before.inputs, window.padding
    if not (x and axis and after.result and context.is_free(before) and context.is_free(after)):
        return layer
    if axis.integers not in _ROWS or after.attribute("squeeze_dims") not in _ROWS:
        return layer
    if window.size[0] != 1 or (not isinstance(padding, str) and any(padding[::2])):
        return layer
    along = (window.size[1:], window.strides[1:], window.dilations[1:])
    return replace(
        layer,
        x=x,
        window=Window(*along, padding if isinstance(padding, str) else padding[1::2]),
        nodes=(*((before,) if layer.x.sole_reader else ()), *layer.nodes, after),
        result=after.result,
        ranks=range(3, 4),
    )
