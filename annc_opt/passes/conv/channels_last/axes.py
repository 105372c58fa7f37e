"""Joins, splits, slices, pads and reductions run in any layout, once their axes are renumbered.

before:  y = Concat(a, b, axis=1)
after:   y' = Concat(a', b', axis=3)
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from annc_opt.ir import Copy, Node, Part, Term, ops
from annc_opt.ir.constant import literal
from annc_opt.passes.conv.channels_last.step import Images, RegionOp, moved, to_last

REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2")


def concat(node: Node, rank: int, images: Images) -> RegionOp | None:
    parts = list(filter(None, node.inputs))
    axis = moved([node.attribute("axis", rank)], rank)
    if not axis or not node.result:
        return None
    return RegionOp(
        [node], parts, [node.result], lambda *terms: [Copy(node, terms, {"axis": axis[0]})]
    )


def split(node: Node, rank: int, images: Images) -> RegionOp | None:
    axis = moved([node.attribute("axis", 0)], rank)
    return _on_first_input(node, images, node.inputs[1:], axis=axis[0]) if axis else None


def along_axes(node: Node, rank: int, images: Images) -> RegionOp | None:
    """A Slice or a reduction. Its axes are an attribute in old opsets, and an input in new ones."""
    if not node.attribute("keepdims", 1):
        return None
    if axes := moved(node.attribute("axes", ()), rank):
        return _on_first_input(node, images, [], axes=axes)
    rest: list[Term | None] = list(node.inputs[1:])
    at = 2 if node.op == "Slice" else 0
    old = node.inputs[at + 1] if at < len(rest) else None
    if not (old and old.constant and (axes := moved(old.integers, rank))):
        return None
    rest[at] = literal(axes).cast(old.constant.dtype)
    return _on_first_input(node, images, rest)


def pad(node: Node, rank: int, images: Images) -> RegionOp | None:
    if not (op := node.means(ops.Pad)) or len(op.pads) != 2 * rank:
        return None
    pads = [op.pads[side + axis] for side in (0, rank) for axis in to_last(rank)]
    if node.attribute("pads", ()):
        return _on_first_input(node, images, [], pads=tuple(pads))
    return _on_first_input(node, images, [literal(pads), *node.inputs[2:3]])


def _on_first_input(
    node: Node, images: Images, rest: Sequence[Term | None], **attrs: Any
) -> RegionOp | None:
    x, outputs = node.inputs[0], list(filter(None, node.outputs))
    if x is None or x not in images or len(outputs) < len(node.outputs):
        return None

    def build(image: Term) -> list[Term]:
        whole = Copy(node, [image, *rest], attrs)
        return [whole, *(Part(whole, position) for position in range(1, len(outputs)))]

    return RegionOp([node], [x], outputs, build)
