"""The ONNX ops that can join a channels-last region. In each pattern, x' is x channels-last."""

from __future__ import annotations

from collections.abc import Callable

from annc_opt.ir import Node
from annc_opt.passes.conv.channels_last import (
    axes,
    edges,
    elementwise,
    norms,
    pools,
    reshapes,
    resize,
)
from annc_opt.passes.conv.channels_last.step import Images, RegionOp

# A rule gets a node, and the rank of the images that it reads.
Rule = Callable[[Node, int, Images], RegionOp | None]

_RULES: dict[str, tuple[Rule, ...]] = {
    **dict.fromkeys(elementwise.OPS, (elementwise.match,)),
    **dict.fromkeys(pools.OPS, (pools.match,)),
    **dict.fromkeys(axes.REDUCTIONS, (norms.spelled_moments, pools.reduction, axes.along_axes)),
    **dict.fromkeys(("Resize", "Upsample"), (resize.match,)),
    **dict.fromkeys(("InstanceNormalization", "GroupNormalization"), (norms.group_norm,)),
    **dict.fromkeys(("Squeeze", "Unsqueeze"), (reshapes.one_side,)),
    "Reshape": (norms.reshaped_group_norm, reshapes.of_sides),
    "BatchNormalization": (norms.batch_norm,),
    "Concat": (axes.concat,),
    "Split": (axes.split,),
    "Slice": (axes.along_axes,),
    "Pad": (axes.pad,),
    "Transpose": (edges.transpose,),
    "Shape": (edges.shape,),
}


def match(node: Node, images: Images) -> RegionOp | None:
    """How this node would run channels-last, if it reads such an image or can make one."""
    found = {images.ranks[value] for value in node.inputs if value and value in images}
    if not found:
        return edges.entry(node, images) or edges.filled(node, images)
    if len(found) != 1:
        return None
    (rank,) = found
    steps = (rule(node, rank, images) for rule in _RULES.get(node.op, ()))
    return next(filter(None, steps), None)
