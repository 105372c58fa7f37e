"""Weights in an op that the view cannot see into. Nothing is replaced, and the report says why."""

from __future__ import annotations

from annc_opt.ir import Node
from annc_opt.products import Skip

KIND = "hidden"
_SMALLEST_WEIGHT = 256  # values; smaller tables are more likely an op's settings


def finding(node: Node) -> Skip | None:
    """For a node of the kind "opaque"."""
    matrices = (each for each in node.attrs["sources"] if len(each.shape) > 1)
    has_weights = any(e.dtype.kind in "fV" and e.value.size >= _SMALLEST_WEIGHT for e in matrices)
    if not (has_weights or node.attrs.get("is_program")):
        return None
    reason = f"its weights are inside {node.op}, which we cannot see into; {node.attrs['advice']}"
    return Skip(node.name, reason, KIND, node.site)
