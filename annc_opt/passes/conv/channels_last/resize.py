"""Resizing becomes a tagged call. The host's is slow channels-last.

before:  y = Resize(x, scales=[1, 1, 2, 2])      y = Resize(x, sizes=[N, C, h, w])
after:   y' = resize(x')                         y' = resample(x', empty(0, 0, h, w))
"""

from __future__ import annotations

from annc_opt.ir import Call, Copy, Node, Stock, Term, Value, ops
from annc_opt.ir.constant import literal
from annc_opt.passes.conv.channels_last.step import (
    Images,
    RegionOp,
    RegionRole,
    to_first,
    transposed,
)
from kpgemm.shared.ops.resize import Resample

_LEAST_CHANNELS = 4


def match(node: Node, rank: int, images: Images) -> RegionOp | None:
    if not node.result or not node.operands or node.operands[0] not in images:
        return None
    if upsample := node.means(ops.Upsample):
        if len((op := upsample.op).scales) != rank - 2:
            return None
        return RegionOp(
            [node],
            node.operands,
            [node.result],
            lambda x: [Call(node.name, op, [x])],
            RegionRole.WINDOW,
        )
    resizing = node.means(ops.Resizing)
    if not resizing or not _changes_only_sides(resizing, rank, images):
        return None
    resample = Resample(rank - 2, resizing.mode, resizing.mapping, resizing.is_scaled)

    def build(x: Term) -> list[Term]:
        scales = [resizing.target] * resizing.is_scaled
        return [Call(node.name, resample, [x, _empty_result(node, x, rank), *scales])]

    # On a mask of a few channels our vectors are nearly empty, so that alone prolongs no region.
    is_narrow = 0 < images.channels(node.operands[0]) < _LEAST_CHANNELS
    role = RegionRole.CARRIED if is_narrow else RegionRole.WINDOW
    return RegionOp([node], node.operands, [node.result], build, role)


def _changes_only_sides(op: ops.Resizing, rank: int, images: Images) -> bool:
    (x,) = op.operands
    if op.is_scaled:
        return _first_scales(op.target) == [1, 1]
    sizes = images.sizes(op.target)
    return len(sizes) == rank and images.starts_with(x, sizes[:2])


def _first_scales(scales: Value) -> list[float]:
    """Exporters join computed scales to the constant ones of the batch and the channels."""
    if scales.producer and scales.producer.is_a(ops.Concat):
        scales = scales.producer.operands[0]
    constant = scales.constant
    return constant.evaluate().ravel()[:2].tolist() if constant and constant.size <= 4 else []


def _empty_result(node: Node, x: Term, rank: int) -> Term:
    """A tensor without values that has the result's sides."""
    op = node.expect(ops.Resizing)
    if op.is_scaled:
        # Releases of the host round a scaled size differently, so it resizes an empty batch itself.
        empty = transposed(Stock("slice", [x], {"axis": 0, "start": 0, "stop": 0}), to_first(rank))
        return Copy(node, [empty, *node.inputs[1:]])
    sizes = Stock("mul", [op.target, literal([0, 0, *[1] * (rank - 2)])])
    return Stock("onnx", [sizes], {"op": "ConstantOfShape"})
