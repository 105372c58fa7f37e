"""The sizes that ONNX infers in one way, and that ONNX Runtime computes in another as it runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from annc_opt.ir import Node, Shape

_EXACT_SCALE_STEP = 2.0**-6  # a multiple of this, times a size, is exact in float32
_TO_THE_END = 2**31 - 1


class Doubt(NamedTuple):
    """The axes of a node's result whose inferred sizes may be wrong."""

    rank: int
    axes: Sequence[int]


EVERY_SIZE = Doubt(0, ())


def doubt_of(node: Node) -> Doubt | None:
    rule = _RULES.get(node.op)
    return rule(node) if rule and node.outputs and node.outputs[0] else None


def _image_sides(count: int) -> Doubt:
    return Doubt(count + 2, range(2, count + 2))


def _is_padded_automatically(node: Node) -> bool:
    return bool(node.attribute("auto_pad", "").startswith("SAME"))


def _pool(node: Node) -> Doubt | None:
    """The host drops a last window that starts in the padding, and pads as if undilated."""
    size: Shape = node.attribute("kernel_shape", ())
    strides = node.attribute("strides", ()) or (1,) * len(size)
    ends = node.attribute("pads", ())[len(size) :] or (0,) * len(size)
    may_miss_image = any(s + p > k for s, p, k in zip(strides, ends, size, strict=False))
    rounds_up = node.attribute("ceil_mode", 0)
    is_dilated = any(each > 1 for each in node.attribute("dilations", ()))
    if (rounds_up and may_miss_image) or (
        _is_padded_automatically(node) and (rounds_up or is_dilated)
    ):
        return _image_sides(len(size))
    return None


def _transposed_convolution(node: Node) -> Doubt | None:
    """With automatic padding, the host ignores output_padding."""
    extra = node.attribute("output_padding", ())
    return _image_sides(len(extra)) if _is_padded_automatically(node) and any(extra) else None


def _resize(node: Node) -> Doubt | None:
    """10 times 2.3 is 23 in the host's float32, and just under that in ONNX's float64."""
    has_region = len(node.inputs) > 2
    given = node.inputs[1 + has_region] if len(node.inputs) > 1 else None
    scales = node.attribute("scales") or ()
    if given and given.constant and given.constant.size <= 16:
        scales = tuple(given.constant.evaluate().ravel().tolist())
    if not (isinstance(scales, tuple) and all(isinstance(each, float) for each in scales)):
        return None
    axes = [axis for axis, scale in enumerate(scales) if scale % _EXACT_SCALE_STEP]
    if axes and node.attribute("axes", ()):
        return EVERY_SIZE
    return Doubt(len(scales), axes) if axes else None


def _slice(node: Node) -> Doubt | None:
    """With a negative step, the host takes the largest integer to mean "to the start"."""
    if len(node.inputs) < 5:
        return None
    ends, steps = ((each and each.integers) or () for each in (node.inputs[2], node.inputs[4]))
    pairs = zip(ends, steps, strict=False)
    return EVERY_SIZE if any(step < 0 and end >= _TO_THE_END for end, step in pairs) else None


_RULES = {
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), _pool),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "ConvTranspose": _transposed_convolution,
    "Slice": _slice,
}
