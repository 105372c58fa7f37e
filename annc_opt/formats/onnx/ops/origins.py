"""Notes on a packed weight that let `unpack` restore its name and the order of its axes."""

from __future__ import annotations

import re

from onnx import TensorProto

from annc_opt.ir import Constant, Shape
from kpgemm._format import LAYOUTS

_WITH_LAYOUT = re.compile(rf":({'|'.join(LAYOUTS)})$")
_TRANSPOSED = re.compile(r"transposed((?: \d\d?)+)", re.ASCII)


def packed_name(weight: Constant, layout: str) -> str:
    """It lists the tensors that went into it, so that a host can refuse to override any of them."""
    names = (_WITH_LAYOUT.sub("", source.name) for source in weight.bulk_sources)
    return f"{'+'.join(names)}:{layout}"


def weight_name(packed: str) -> str:
    return packed.rpartition(":")[0] or packed


def note_axes(packed: TensorProto, weight: Constant) -> None:
    moves = []
    while weight.inputs and weight.op != "concat":
        moves += [weight] if weight.op in ("transpose", "reshape") else []
        weight = max(weight.inputs, key=lambda each: each.size)
    if [move.op for move in moves] == ["transpose"]:
        packed.doc_string = " ".join(map(str, ("transposed", *moves[0].parameters[0])))


def noted_axes(packed: TensorProto, rank: int) -> Shape:
    """The transposition that led from the weight as it was stored to the operand."""
    note = _TRANSPOSED.fullmatch(str(packed.doc_string))
    axes = tuple(map(int, note[1].split())) if note else ()
    return axes if sorted(axes) == list(range(rank)) else tuple(range(rank))
