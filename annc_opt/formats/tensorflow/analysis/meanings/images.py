"""Convolutions, pools, resizing and padding, and the activations of convolutional networks."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from annc_opt.formats.tensorflow.analysis.meanings.basic import Row, on_inputs, row
from annc_opt.formats.tensorflow.analysis.view import Node
from annc_opt.ir import Meaning, Shape, ops
from annc_opt.ir.ops import UNKNOWN
from kpgemm.shared.ops.pool import Pool
from kpgemm.shared.ops.window import Window

_THREE_AXES = ("Conv3D", "Conv3DBackpropInputV2")
_OTHER_OPS = ("Conv", "DepthwiseConv2dNativeBackpropInput")
_NAMED_OPS = "only Conv2D, DepthwiseConv2dNative and Conv2DBackpropInput are packed"
_HOST_FUSED = ("_FusedConv2D", "_FusedDepthwiseConv2dNative", "FusedPadConv2D")


def _conv(is_depthwise: bool, node: Node, inputs: int = 2) -> Meaning:
    if node.attribute("data_format") != "NHWC":
        return _left_alone("its images are channels-first", node)
    strides, dilations = (_spatial(node.attribute(key, ()), 1) for key in ("strides", "dilations"))
    paddings: dict[str, Shape | str] = {
        "SAME": "same-upper",
        "VALID": (0, 0, 0, 0),
        "EXPLICIT": _explicit(node.attribute("explicit_paddings", ())),
    }
    padding = paddings.get(node.attribute("padding"))
    if not (strides and dilations and padding) or len(node.inputs) != inputs:
        return _left_alone("its inputs or attributes are not those of a convolution", node)
    if is_depthwise and (max(dilations) > 1 or strides[0] != strides[1]):
        return _left_alone("TensorFlow's kernels differ on such a depthwise convolution", node)
    return ops.Convolution(
        node.inputs,
        strides=strides,
        dilations=dilations,
        padding=padding,
        is_depthwise=is_depthwise,
    )


def _transposed(node: Node) -> Meaning:
    if (plain := _conv(False, node, inputs=3)).obstacle:
        return plain
    shape, weights, x = node.inputs
    reordered = replace(plain, operands=(x, weights))
    return ops.TransposedConvolution(**vars(reordered), output_shape=shape)


def _spatial(values: Shape, neutral: int) -> Shape:
    """The entries for height and width, if those for the batch and the channels do nothing."""
    return values[1:3] if len(values) == 4 and values[0] == values[3] == neutral else ()


def _explicit(pads: Shape) -> Shape:
    before, after = _spatial(pads[::2], 0), _spatial(pads[1::2], 0)
    return before and after and (*before, *after)


def _left_alone(reason: str, node: Node) -> Meaning:
    return ops.Convolution(obstacle=reason)


def _pool(mode: str, node: Node) -> Meaning:
    size, strides = (_spatial(node.attribute(key, ()), 1) for key in ("ksize", "strides"))
    paddings: dict[str, Shape | str] = {"SAME": "same-upper", "VALID": (0, 0, 0, 0)}
    padding = paddings.get(node.attribute("padding"))
    if not (size and strides and padding) or node.attribute("data_format") != "NHWC":
        return UNKNOWN
    op = Pool(mode, Window(size, strides, (1, 1), padding), whole_windows=True)
    return on_inputs(node, 1, ops.Pooling(op=op, is_channels_first=False))


def _resize(mode: str, centred: str, node: Node) -> Meaning:
    """`centred` is the mapping that half_pixel_centers stands for."""
    corners, centres = node.attribute("align_corners"), node.attribute("half_pixel_centers")
    if len(node.inputs) != 2 or (corners and (centres or mode != "linear")):
        return UNKNOWN
    x, sides = node.inputs
    if x.dtype != "float32":  # the result may then be of another type
        return UNKNOWN
    mapping = "align_corners" if corners else centred if centres else "asymmetric"
    return ops.Resizing(
        (x,), target=sides, is_scaled=False, mode=mode, mapping=mapping, is_channels_first=False
    )


def _pad(node: Node) -> Meaning:
    pads = node.inputs[1].integers if len(node.inputs) > 1 else None
    if not pads:
        return UNKNOWN
    values = [each.constant for each in node.inputs[2:]]
    is_zero = all(each and each.size == 1 and not each.evaluate().any() for each in values)
    return ops.Pad(node.inputs[:1], pads=(*pads[::2], *pads[1::2]), is_zero=is_zero)


ROWS: dict[str, Row] = {
    "Conv2D": partial(_conv, False),
    "DepthwiseConv2dNative": partial(_conv, True),
    "Conv2DBackpropInput": _transposed,
    **dict.fromkeys(_THREE_AXES, partial(_left_alone, "only 1-D and 2-D convolutions are packed")),
    **dict.fromkeys(_OTHER_OPS, partial(_left_alone, _NAMED_OPS)),
    "QuantizedConv2D": partial(_left_alone, "it is quantized"),
    **dict.fromkeys(_HOST_FUSED, partial(_left_alone, "TensorFlow has fused it with other work")),
    **dict.fromkeys(("Pad", "PadV2"), _pad),
    "MaxPool": partial(_pool, "max"),
    "AvgPool": partial(_pool, "average"),
    "ResizeBilinear": partial(_resize, "linear", "half_pixel"),
    "ResizeNearestNeighbor": partial(_resize, "floor", "tf_half_pixel_for_nn"),
    "Relu6": row(1, ops.Clip(low=0.0, high=6.0)),
    "LeakyRelu": lambda node: on_inputs(node, 1, ops.LeakyRelu(slope=node.attribute("alpha"))),
}
