"""Resize and Upsample, in the nearest and linear modes."""

from __future__ import annotations

from collections.abc import Sequence

from annc_opt.formats.onnx.analysis.index import Node
from annc_opt.formats.onnx.analysis.meanings.basic import Row
from annc_opt.formats.onnx.analysis.meanings.images import known_integers
from annc_opt.formats.onnx.analysis.meanings.transformers import older_host
from annc_opt.ir import Meaning, ops
from annc_opt.ir.ops import UNKNOWN
from kpgemm.shared.ops.resize import WHOLE_MODES, Resize

_MOST = 64
_MAPPINGS = (
    "asymmetric",
    "align_corners",
    "tf_half_pixel_for_nn",
    "half_pixel",
    "pytorch_half_pixel",
)
_ROUNDINGS = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
_MODES = ("linear", "by_direction", *_ROUNDINGS)


def _resize(node: Node) -> Meaning:
    x, way = node.input(0), _way(node)
    if not (x and way and node.result):
        return UNKNOWN
    scales, mode = _scales(node), WHOLE_MODES.get(way)
    is_whole = all(1 <= scale <= _MOST and scale == int(scale) for scale in scales)
    if mode and is_whole and len(scales) > 2 and tuple(scales[:2]) == (1, 1):
        return ops.Upsample((x,), op=Resize(mode, tuple(map(int, scales[2:]))))
    mode, mapping = way
    target = node.input(3) or node.input(1 if _is_old(node) else 2)
    if not target or mode not in _MODES or mapping not in _MAPPINGS or _follows_newer_host(mode):
        return UNKNOWN
    is_scaled = target is not node.input(3)
    return ops.Resizing((x,), target=target, is_scaled=is_scaled, mode=mode, mapping=mapping)


def _is_old(node: Node) -> bool:
    return node.op == "Upsample" or node.opset < 11


def _follows_newer_host(mode: str) -> bool:
    """Releases differ on how near to a half a position must be to count as one."""
    return mode.startswith("round") and bool(older_host((1, 32), "rounding"))


def _way(node: Node) -> tuple[str, str] | None:
    """The mode and the mapping, as the tagged Resample has them."""
    mode = node.attribute("mode", "nearest")
    if mode not in ("nearest", "linear"):
        return None
    if _is_old(node):
        return "by_direction" if mode == "nearest" else mode, "asymmetric"
    if any(node.attribute(name) for name in ("antialias", "exclude_outside", "axes")):
        return None
    if node.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    rounding = node.attribute("nearest_mode", "round_prefer_floor")
    if mode == "nearest" and rounding not in _ROUNDINGS:
        return None
    mapping = node.attribute("coordinate_transformation_mode", "half_pixel")
    return rounding if mode == "nearest" else mode, mapping


def _scales(node: Node) -> Sequence[float]:
    """For every axis, or none if they depend on the input."""
    x, given = node.input(0), node.input(1 if _is_old(node) else 2)
    if x and (sizes := node.input(3)):
        wanted, shape = known_integers(sizes) or (), x.shape or ()
        if len(wanted) != len(shape) or not all(shape) or not wanted:
            return ()
        return [new / old for new, old in zip(wanted, shape, strict=True) if old]
    if given and given.constant and given.constant.size <= 4:
        return list(map(float, given.constant.evaluate().ravel()))
    listed = node.attribute("scales")
    return listed if isinstance(listed, tuple) and {*map(type, listed)} == {float} else ()


ROWS: dict[str, Row] = dict.fromkeys(("Resize", "Upsample"), _resize)
