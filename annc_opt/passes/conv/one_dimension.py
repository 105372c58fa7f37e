"""TensorFlow writes a 1-D convolution as a 2-D one on an image of one row.

before:  Squeeze(Conv2D(ExpandDims(x, 1), w), 1)
after:   call(x, packed w) with a 1-D window

Converters to ONNX keep that, and may leave a transpose on either side of the convolution.
"""

from __future__ import annotations

from dataclasses import replace

from annc_opt.ir import Node, Value, ops
from annc_opt.passes.context import Context
from annc_opt.passes.conv import transposes
from annc_opt.passes.conv.layer import Layer
from kpgemm.shared.ops.window import Window


def unwrap(layer: Layer, context: Context) -> Layer:
    window, padding = layer.window, layer.window.padding
    if window.rank != 2 or window.size[0] != 1:
        return layer
    if not isinstance(padding, str) and any(padding[::2]):
        return layer
    wide = transposes.before(layer, context) or layer
    wide = transposes.after(wide, context) or wide
    before, after = wide.x.producer, wide.result.sole_reader
    if not (before and after and after.result and context.is_free(before)):
        return layer
    if not (before.is_a(ops.Unsqueeze) and after.is_a(ops.Squeeze) and context.is_free(after)):
        return layer
    is_first = layer.is_channels_first
    if not _is_at_rows(before, is_first and not wide.x_is_last):
        return layer
    if not _is_at_rows(after, is_first and not wide.result_is_last):
        return layer
    along = (window.size[1:], window.strides[1:], window.dilations[1:])
    return replace(
        wide,
        x=before.operands[0],
        window=Window(*along, padding if isinstance(padding, str) else padding[1::2]),
        nodes=(*((before,) if wide.x.sole_reader else ()), *wide.nodes, after),
        result=after.result,
        features=wide.features and wide.features[:2],
        ranks=range(3, 4),
    )


def _is_at_rows(node: Node, is_channels_first: bool) -> bool:
    """Whether the node adds or drops only the first axis of a 2-D image."""
    op, row = node.meaning, 2 if is_channels_first else 1
    assert isinstance(op, ops.Squeeze | ops.Unsqueeze)
    axes = op.axes.integers if isinstance(op.axes, Value) else op.axes
    return axes in ((row,), (row - 4,))
