"""A reshape that keeps the batch and the channels works in either layout, and moves nothing.

before:  y = Reshape(x, [N, C, H * W])
after:   y' = Reshape(x', [N, H * W, C])
"""

from __future__ import annotations

from annc_opt.ir import Node, Stock, Term, Value, ops
from annc_opt.ir.constant import literal
from annc_opt.passes.conv.channels_last.step import RANKS, Images, RegionOp, RegionRole


def one_side(node: Node, rank: int, images: Images) -> RegionOp | None:
    """A Squeeze or an Unsqueeze that makes a 1-D image of a 2-D one, or the reverse."""
    op = node.meaning
    if not isinstance(op, ops.Squeeze | ops.Unsqueeze) or not node.result:
        return None
    axes = op.axes.integers if isinstance(op.axes, Value) else op.axes
    adds = isinstance(op, ops.Unsqueeze)
    if rank != (3 if adds else 4) or axes not in ((2,), (3,), (-2,), (-1,)):
        return None
    axis = axes[0] % 4 - 1

    def build(x: Term) -> list[Term]:
        if adds:
            return [Stock("unsqueeze", [x], {"axes": (axis,)})]
        return [Stock("squeeze", [x], {"axis": axis})]

    return RegionOp([node], op.operands, [node.result], build, RegionRole.VIEW, rank=7 - rank)


def of_sides(node: Node, rank: int, images: Images) -> RegionOp | None:
    if not node.is_a(ops.Reshape) or not (y := node.result):
        return None
    x, sizes = node.operands
    channels, new_rank = images.channels(x), images.rank_of(y)
    if not (x in images and channels and new_rank in RANKS and images.are_alike(x, y, 2)):
        return None
    # A 0 stands for the input's size along that axis, and the axes move.
    if not (listed := images.sizes(sizes)) or 0 in listed[2:]:
        return None

    def build(image: Term) -> list[Term]:
        # Not a Concat, in which ONNX Runtime would turn a side into -1, and fail on an empty batch.
        longer = Stock("append", [sizes], {"values": (channels,)})
        moved = Stock("gather", [longer, literal([0, *range(2, len(listed) + 1)])], {"axis": 0})
        return [Stock("reshape", [image, moved])]

    return RegionOp([node], [x], [y], build, RegionRole.VIEW, rank=new_rank)
