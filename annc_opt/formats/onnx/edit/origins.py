"""Notes on a packed weight that let `unpack` restore its name and the order of its axes."""

from __future__ import annotations

import re

from onnx import TensorProto

from annc_opt.formats.onnx.analysis.views import Constant, Shape

_TRANSPOSED = re.compile(r"transposed((?: \d\d?)+)", re.ASCII)


def packed_name(weight: str, layout: str) -> str:
    return f"{weight}:{layout}"


def weight_name(packed: str) -> str:
    return packed.rpartition(":")[0] or packed


def note_axes(packed: TensorProto, weight: Constant) -> None:
    moves = [step for step in weight.steps if step.kind in ("transpose", "reshape")]
    if [step.kind for step in moves] == ["transpose"]:
        packed.doc_string = " ".join(map(str, ("transposed", *moves[0].argument)))


def noted_axes(packed: TensorProto, rank: int) -> Shape:
    """The transposition that led from the weight as it was stored to the operand."""
    note = _TRANSPOSED.fullmatch(str(packed.doc_string))
    axes = tuple(map(int, note[1].split())) if note else ()
    return axes if sorted(axes) == list(range(rank)) else tuple(range(rank))
