"""A Resize that enlarges an image by whole numbers, in one of the three common ways."""

from __future__ import annotations

from collections.abc import Sequence

from annc_opt.formats.onnx.analysis.index import Node
from annc_opt.formats.onnx.analysis.meanings.basic import Row
from annc_opt.formats.onnx.analysis.meanings.images import known_integers
from annc_opt.ir import Meaning, ops
from annc_opt.ir.ops import UNKNOWN
from kpgemm.shared.ops.resize import Resize

_MOST = 64
_CENTRED = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
# By the mode, how coordinates map, and how they round: the same on whole scales.
_MODES: dict[tuple[str, str, str | None], str] = {
    ("nearest", "asymmetric", "floor"): "nearest",
    **{("nearest", way, "round_prefer_floor"): "nearest" for way in _CENTRED},
    **{("nearest", way, "round_prefer_ceil"): "nearest" for way in _CENTRED},
    **{("linear", way, None): "linear" for way in _CENTRED},
    ("linear", "align_corners", None): "linear-corners",
}


def _upsample(node: Node) -> Meaning:
    x, scales, mode = node.input(0), _scales(node), _mode(node)
    if not (x and mode and node.result) or len(scales) < 3 or tuple(scales[:2]) != (1, 1):
        return UNKNOWN
    if not all(1 <= scale <= _MOST and scale == int(scale) for scale in scales):
        return UNKNOWN
    return ops.Upsample((x,), op=Resize(mode, tuple(map(int, scales[2:]))))


def _mode(node: Node) -> str | None:
    mode = node.attribute("mode", "nearest")
    if node.op == "Upsample" or node.opset < 11:
        return "nearest" if mode == "nearest" else None
    if any(node.attribute(name) for name in ("antialias", "exclude_outside", "axes")):
        return None
    if node.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    rounding = node.attribute("nearest_mode", "round_prefer_floor") if mode == "nearest" else None
    mapping = node.attribute("coordinate_transformation_mode", "half_pixel")
    return _MODES.get((mode, mapping, rounding))


def _scales(node: Node) -> Sequence[float]:
    """For every axis, or none if they depend on the input."""
    x, given = node.input(0), node.input(1 if node.op == "Upsample" or node.opset < 11 else 2)
    if x and (sizes := node.input(3)):
        wanted, shape = known_integers(sizes) or (), x.shape or ()
        if len(wanted) != len(shape) or not all(shape):
            return ()
        return [new / old for new, old in zip(wanted, shape, strict=True) if old]
    if given and given.constant and given.constant.size <= 4:
        return list(map(float, given.constant.evaluate().ravel()))
    listed = node.attribute("scales")
    return listed if isinstance(listed, tuple) and {*map(type, listed)} == {float} else ()


ROWS: dict[str, Row] = dict.fromkeys(("Resize", "Upsample"), _upsample)
