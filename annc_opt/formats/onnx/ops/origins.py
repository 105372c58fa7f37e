"""Notes on a packed weight that let `unpack` restore its name, its type and its orientation."""

from __future__ import annotations

import re

import numpy as np
from onnx import TensorProto

from annc_opt.ir import Constant, Shape
from kpgemm.shared.format import LAYOUTS, Format

_WITH_LAYOUT = re.compile(rf":({'|'.join(LAYOUTS)})$")
_NOTE = re.compile(r"(?:transposed((?: \d\d?)+))? ?(float16)?", re.ASCII)


def packed_name(weight: Constant, layout: str) -> str:
    """It lists the tensors that went into it, so that a host can refuse to override any of them."""
    names = (_WITH_LAYOUT.sub("", source.name) for source in weight.bulk_sources)
    return f"{'+'.join(names)}:{layout}"


def weight_name(packed: str) -> str:
    return packed.rpartition(":")[0] or packed


def write_note(packed: TensorProto, weight: Constant, stored: Format) -> None:
    is_half = weight.main_source.dtype == np.float16 and not weight.is_computed
    moves, words = [], []
    while weight.inputs and weight.op != "concat":
        moves += [weight] if weight.op in ("transpose", "reshape") else []
        weight = max(weight.inputs, key=lambda each: each.size)
    if [move.op for move in moves] == ["transpose"]:
        words += ["transposed", *map(str, moves[0].parameters[0])]
    if is_half and stored.element == "float16":
        words.append("float16")
    if words:
        packed.doc_string = " ".join(words)


def read_note(packed: TensorProto, rank: int) -> tuple[Shape, str]:
    """The transposition that led from the stored weight to the operand, and that weight's type."""
    note = _NOTE.fullmatch(str(packed.doc_string))
    axes = tuple(map(int, note[1].split())) if note and note[1] else ()
    is_sound = sorted(axes) == list(range(rank))
    return axes if is_sound else tuple(range(rank)), (note and note[2]) or "float32"
