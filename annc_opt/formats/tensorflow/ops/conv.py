"""A tagged convolution in stock TensorFlow, whose images are channels-last already."""

from __future__ import annotations

import numpy as np
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from annc_opt.formats.tensorflow.ops import weights
from annc_opt.formats.tensorflow.ops.activations import activated
from annc_opt.formats.tensorflow.ops.definition import Body
from kpgemm._ops.conv import Conv

_ROW_AXIS = 1


def write(body: Body, op: Conv, x: str, packed: str, *addends: str) -> str:
    return convolve(body, op, x, weights.unpacked(body, op.format, packed), *addends)


def convolve(body: Body, op: Conv, x: str, matrix: str, *addends: str) -> str:
    """What the op computes, from its filter as a plain matrix."""
    window = op.window
    is_channels_first = op.reads_channels_first or op.writes_channels_first
    if is_channels_first or op.parts or window.padding == "same-lower":
        raise ValueError("TensorFlow has no such convolution")
    if not isinstance(window.padding, str) and any(window.padding):
        pads = zip(window.padding[: window.rank], window.padding[window.rank :], strict=True)
        x = body.add("Pad", x, body.constant([(0, 0), *pads, (0, 0)], np.int32))
    if window.rank == 1:
        x = body.add("ExpandDims", x, body.constant(_ROW_AXIS, np.int32))
    y = body.add(
        "DepthwiseConv2dNative" if _is_depthwise(op) else "Conv2D",
        x,
        body.reshape(matrix, *_filter_shape(op)),
        # The depthwise kernel wants equal strides, and a stride does nothing to a single row.
        strides=_integers(1, window.strides[0], window.strides[-1], 1),
        dilations=_integers(1, *(1, *window.dilations)[-2:], 1),
        padding=AttrValue(s=b"SAME" if isinstance(window.padding, str) else b"VALID"),
    )
    if window.rank == 1:
        y = body.add("Squeeze", y, squeeze_dims=_integers(_ROW_AXIS))
    for addend in addends:
        y = body.add("AddV2", y, addend)
    return _activated(body, op, y)


def _filter_shape(op: Conv) -> tuple[int, ...]:
    """As the stock op takes it. A 1-D convolution is a 2-D one on an image of one row."""
    size = (1, *op.window.size)[-2:]
    if _is_depthwise(op):
        return (*size, op.channels, op.filters // op.channels)
    return (*size, op.channels // op.groups, op.filters)


def _is_depthwise(op: Conv) -> bool:
    """Whether TensorFlow's depthwise kernel can run it. That ignores dilations."""
    is_plain = len(set(op.window.strides)) == 1 and max(op.window.dilations) == 1
    return op.groups == op.channels > 1 and is_plain


def _activated(body: Body, op: Conv, y: str) -> str:
    match op.activation:
        case "relu6":
            return body.add("Relu6", y)
        case "hard-swish":
            gate = body.add("Relu6", body.add("AddV2", y, body.constant(3)))
            return body.add("Mul", y, body.add("Mul", gate, body.constant(1 / 6)))
        case "leaky-relu":
            return body.add("LeakyRelu", y, alpha=AttrValue(f=op.slope))
        case _:
            return activated(body, op.activation, y)


def _integers(*values: int) -> AttrValue:
    return AttrValue(list={"i": values})
