"""Convolutions, pools, norms and padding, and the activations that convolutional networks add."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from annc_opt.formats.onnx.analysis.constants import QUANTIZED
from annc_opt.formats.onnx.analysis.index import Node, Value
from annc_opt.formats.onnx.analysis.integers import Integers
from annc_opt.formats.onnx.analysis.meanings.basic import Row, on_inputs, row
from annc_opt.ir import Meaning, Shape, ops
from annc_opt.ir.ops import UNKNOWN
from kpgemm.shared.ops.pool import Pool
from kpgemm.shared.ops.window import Window

_AUTOMATIC: dict[str, Shape | str] = {
    "SAME_UPPER": "same-upper",
    "SAME_LOWER": "same-lower",
    "VALID": (),
}
# From here on, an average does not count the part of its window that lies past the padding.
_CLIPPED_AVERAGE_OPSET = 19
_GROUP_NORM_OPSET = 21
_HOST_FUSED = ("com.microsoft.FusedConv", "com.microsoft.NhwcConv", "com.microsoft.nchwc.Conv")


def _geometry(node: Node) -> ops.Convolution | None:
    """The window's attributes, which pools have too."""
    automatic, pads = node.attribute("auto_pad", "") or "NOTSET", node.attribute("pads", ())
    if automatic != "NOTSET" and (automatic not in _AUTOMATIC or any(pads)):
        return None
    return ops.Convolution(
        size=node.attribute("kernel_shape", ()),
        strides=node.attribute("strides", ()),
        dilations=node.attribute("dilations", ()),
        padding=_AUTOMATIC.get(automatic, pads),
        is_channels_first=True,
    )


def _conv(node: Node) -> Meaning:
    geometry, groups = _geometry(node), node.attribute("group", 1)
    if not (geometry and node.input(0) and node.input(1)) or len(node.inputs) > 3 or groups < 1:
        return _left_alone("its inputs or attributes are not those of a convolution", node)
    return replace(geometry, operands=tuple(filter(None, node.inputs)), groups=groups)


def _transposed(node: Node) -> Meaning:
    if (plain := _conv(node)).obstacle:
        return plain
    sizes = {name: node.attribute(name, ()) for name in ("output_padding", "output_shape")}
    return ops.TransposedConvolution(**vars(plain), **sizes)


def _left_alone(reason: str, node: Node) -> Meaning:
    return ops.Convolution(obstacle=reason, is_channels_first=True)


def _pool(mode: str, node: Node) -> Meaning:
    """Only a pool whose result all versions of ONNX Runtime agree on has a meaning."""
    if not (given := _geometry(node)):
        return UNKNOWN
    rank = len(given.size)
    strides, dilations = given.strides or (1,) * rank, given.dilations or (1,) * rank
    window = Window(given.size, strides, dilations, given.padding or (0, 0) * rank)
    is_automatic = isinstance(window.padding, str)
    if rank not in (1, 2) or {len(strides), len(dilations)} != {rank} or min(strides) < 1:
        return UNKNOWN
    ceil = bool(node.attribute("ceil_mode", 0))
    counts_padding = bool(node.attribute("count_include_pad", 0))
    ends = (0,) * rank if isinstance(window.padding, str) else window.padding[rank:]
    # A dilated window can miss a padded image altogether.
    if len(ends) != rank or (max(dilations) > 1 and (any(window.padding) or mode == "average")):
        return UNKNOWN
    may_miss_image = any(s + p > e for s, p, e in zip(strides, ends, window.extents, strict=True))
    if ((ceil or is_automatic) and may_miss_image) or (ceil and (counts_padding or is_automatic)):
        return UNKNOWN
    op = Pool(mode, window, ceil, counts_padding)
    if counts_padding and _may_overhang(window, node.input(0)):
        counts_window = node.opset < _CLIPPED_AVERAGE_OPSET
        if any(window.padding) and not counts_window:
            return UNKNOWN
        op = Pool(mode, window, counts_window=counts_window)
    return on_inputs(node, 1, ops.Pooling(op=op))


def _may_overhang(window: Window, image: Value | None) -> bool:
    """Whether the padded image can be smaller than the window, and still give an output."""
    sides = (image.shape or ())[2:] if image else ()
    smallest = [side or 1 for side in sides] if len(sides) == window.rank else [1] * window.rank
    pairs = zip(window.output_sizes(smallest), window.strides, strict=True)
    return any(outputs < 1 and stride > 1 for outputs, stride in pairs)


def _pad(node: Node) -> Meaning:
    x, pads = node.input(0), node.attribute("pads", ()) or known_integers(node.input(1))
    if x and pads and node.input(3):
        pads = _on_all_axes(pads, known_integers(node.input(3)), x.rank)
    if not (x and pads and node.result):
        return UNKNOWN
    value = _number(node.input(2), node.attribute("value", 0.0))
    is_zero = value == 0 and node.attribute("mode", "constant") == "constant"
    return ops.Pad((x,), pads=pads, is_zero=is_zero)


def _on_all_axes(pads: Shape, axes: Shape | None, rank: int | None) -> Shape | None:
    if not (axes and rank) or len(pads) != 2 * len(axes) or max(map(abs, axes)) >= rank:
        return None
    places = [side + axis % rank for side in (0, rank) for axis in axes]
    given = dict(zip(places, pads, strict=True))
    return tuple(given.get(place, 0) for place in range(2 * rank))


def _instance_norm(node: Node) -> Meaning:
    return on_inputs(node, 3, ops.GroupNorm(groups=None, epsilon=node.attribute("epsilon", 1e-5)))


def _group_norm(node: Node) -> Meaning:
    """Before opset 21, the op had a scale for each group."""
    groups, epsilon = node.attribute("num_groups", 0), node.attribute("epsilon", 1e-5)
    if node.opset < _GROUP_NORM_OPSET or groups < 1 or node.attribute("stash_type", 1) != 1:
        return UNKNOWN
    return on_inputs(node, 3, ops.GroupNorm(groups=groups, epsilon=epsilon))


def _clip(node: Node) -> Meaning:
    low = _number(node.input(1), node.attribute("min", -math.inf))
    high = _number(node.input(2), node.attribute("max", math.inf))
    x = node.input(0)
    if x is None or low is None or high is None or not node.result:
        return UNKNOWN
    return ops.Clip((x,), low=low, high=high)


def _prelu(node: Node) -> Meaning:
    """With one slope for all channels, it is a leaky ReLU."""
    x, slopes = node.input(0), node.input(1)
    if not (x and slopes and node.result) or (slope := _number(slopes, 0.0)) is None:
        return UNKNOWN
    return ops.LeakyRelu((x,), slope=slope)


def known_integers(value: Value | None) -> Shape | None:
    """Those of a list that is stored, or that the graph computes alike on every run."""
    (constant,) = Integers().constants([value]) or [None]
    if constant is None or constant.dtype.kind != "i" or constant.size > 16:
        return None
    return tuple(constant.evaluate().ravel().tolist())


def _number(value: Value | None, default: float) -> float | None:
    if value is None:
        return default
    constant = value.constant
    is_number = constant and constant.size == 1 and constant.dtype.kind == "f"
    return float(constant.evaluate().item()) if constant and is_number else None


ROWS: dict[str, Row] = {
    "Conv": _conv,
    "ConvTranspose": _transposed,
    "DeformConv": partial(_left_alone, "it is deformable"),
    **dict.fromkeys(("ConvInteger", "QLinearConv"), partial(_left_alone, QUANTIZED)),
    **dict.fromkeys(
        _HOST_FUSED, partial(_left_alone, "ONNX Runtime's optimizer has rewritten it already")
    ),
    "MaxPool": partial(_pool, "max"),
    "AveragePool": partial(_pool, "average"),
    "GlobalMaxPool": row(1, ops.Pooling(op=Pool("max", None))),
    "GlobalAveragePool": row(1, ops.Pooling(op=Pool("average", None))),
    "InstanceNormalization": _instance_norm,
    "GroupNormalization": _group_norm,
    "Pad": _pad,
    "Clip": _clip,
    "HardSigmoid": lambda n: on_inputs(
        n, 1, ops.HardSigmoid(alpha=n.attribute("alpha", 0.2), beta=n.attribute("beta", 0.5))
    ),
    "HardSwish": row(1, ops.HardSwish()),
    "LeakyRelu": lambda n: on_inputs(n, 1, ops.LeakyRelu(slope=n.attribute("alpha", 0.01))),
    "PRelu": _prelu,
}
