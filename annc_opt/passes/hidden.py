"""Weights in an op that the view cannot see into. Nothing is replaced, and the report says why."""

from __future__ import annotations

from annc_opt.findings import Skip
from annc_opt.ir import Node, ops

KIND = "hidden"
_SMALLEST_WEIGHT = 256  # values; smaller tables are more likely an op's settings


def finding(node: Node) -> Skip | None:
    """The report's row, if the node is opaque and holds weights."""
    if not (op := node.means(ops.Opaque)):
        return None
    matrices = (each for each in op.sources if len(each.shape) > 1)
    has_weights = any(e.dtype.kind in "fV" and e.value.size >= _SMALLEST_WEIGHT for e in matrices)
    if not (has_weights or op.is_program):
        return None
    reason = f"its weights are inside {node.op}, which we cannot see into; {op.advice}"
    return Skip(node.name, reason, KIND, node.site)
