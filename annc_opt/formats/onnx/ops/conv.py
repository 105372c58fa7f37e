"""Tagged convolutions, pools and resizes in stock ops.

ONNX has these ops only channels-first, so each body transposes on the way in and out. Without our
library, ONNX Runtime inlines the bodies and cancels the transposes between them.
"""

from __future__ import annotations

from typing import Any

from onnx import NodeProto

from annc_opt.formats.onnx.ops import weights
from annc_opt.formats.onnx.ops.builder import Builder
from annc_opt.formats.onnx.ops.pauses import Pauses
from annc_opt.ir import Constant
from kpgemm._ops.conv import Conv
from kpgemm._ops.pool import Pool
from kpgemm._ops.resize import Resize
from kpgemm._ops.window import Window


def write_conv(body: Builder, op: Conv, x: str, packed: str, *others: str) -> None:
    pause = Pauses(body)
    stored = body.reshape(pause(weights.unpacked(body, op.format, packed, pause)), op.filter_shape)
    convolve(body, op, x, body.transpose(pause(stored), _filter_axes(op)), *others)


def plain_filter(op: Conv, matrix: Constant) -> Constant:
    """The filter as ONNX stores it."""
    return matrix.reshape(op.filter_shape).transpose(_filter_axes(op))


def convolve(body: Builder, op: Conv, x: str, plain: str, *others: str) -> NodeProto:
    """What the op computes, from its filter in ONNX's order. Returns the Conv."""
    rank = op.window.rank + 2
    count = op.bias + op.residual
    addends, parts = others[:count], others[count:]
    x = body.add("Concat", x, *parts, axis=rank - 1) if parts else x
    x = x if op.reads_channels_first else _first(body, x, rank)
    bias = addends[: op.bias]
    y = body.add("Conv", x, plain, *bias, group=op.groups, **_window_attributes(op.window))
    node = body.nodes[-1]
    if op.residual:
        residual = addends[-1]
        y = body.add(
            "Add", y, residual if op.writes_channels_first else _first(body, residual, rank)
        )
    y = _activated(body, op, y)
    if not op.writes_channels_first:
        _last(body, y, rank)
    return node


def write_pool(body: Builder, op: Pool, x: str) -> None:
    if op.window is None:
        _pool_whole_image(body, op, x)
        return
    rank, attributes = op.window.rank + 2, _window_attributes(op.window)
    # Older opsets lack these attributes, and their models never need them.
    if max(op.window.dilations) == 1:
        del attributes["dilations"]
    attributes |= {"ceil_mode": 1} if op.ceil else {}
    attributes |= {"count_include_pad": 1} if op.counts_padding or op.counts_window else {}
    _last(body, body.add(f"{op.mode.title()}Pool", _first(body, x, rank), **attributes), rank)


def write_resize(body: Builder, op: Resize, x: str) -> None:
    rank, scales = len(op.scales) + 2, [1.0, 1.0, *map(float, op.scales)]
    x = _first(body, x, rank)
    if body.opset < 9:
        y = body.add("Upsample", x, scales=scales)
    elif body.opset < 11:
        y = body.add("Upsample" if body.opset == 9 else "Resize", x, body.floats(scales))
    else:
        mapping = "align_corners" if op.mode == "linear-corners" else "half_pixel"
        attributes = {"mode": "linear", "coordinate_transformation_mode": mapping}
        if op.mode == "nearest":
            attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        region = "" if body.opset >= 13 else body.floats([])
        y = body.add("Resize", x, region, body.floats(scales), **attributes)
    _last(body, y, rank)


def _filter_axes(op: Conv) -> tuple[int, ...]:
    """The transposition from the order in which a filter is packed to ONNX's."""
    rank = op.window.rank
    return (rank + 1, rank, *range(rank))


def _pool_whole_image(body: Builder, op: Pool, x: str) -> None:
    """The image has one axis or two. With one, both of these are the same axis."""
    reduction = "ReduceMax" if op.mode == "max" else "ReduceMean"
    for axis in (1, -2):
        if body.opset >= 18:
            x = body.add(reduction, x, body.integers((axis,)))
        else:
            x = body.add(reduction, x, axes=[axis])


def _activated(body: Builder, op: Conv, y: str) -> str:
    match op.activation:
        case None:
            return y
        case "relu6" if body.opset < 11:
            return body.add("Clip", y, min=0.0, max=6.0)
        case "relu6":
            return body.add("Clip", y, body.floats(0), body.floats(6))
        case "hard-swish":
            return body.add("Mul", y, body.add("HardSigmoid", y, alpha=1 / 6, beta=0.5))
        case "leaky-relu":
            return body.add("LeakyRelu", y, alpha=op.slope)
        case _:
            return body.activation(op.activation, y)


def _window_attributes(window: Window) -> dict[str, Any]:
    sizes = {"kernel_shape": window.size, "strides": window.strides, "dilations": window.dilations}
    if isinstance(window.padding, str):
        return {**sizes, "auto_pad": window.padding.upper().replace("-", "_")}
    return {**sizes, "pads": window.padding}


def _first(body: Builder, x: str, rank: int) -> str:
    return body.transpose(x, (0, rank - 1, *range(1, rank - 1)))


def _last(body: Builder, x: str, rank: int) -> str:
    return body.transpose(x, (0, *range(2, rank), 1))
