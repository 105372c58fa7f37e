"""What an optimized model remembers for a later run: the plain weights, for `unpack` to put back,
and the size of those that were left alone."""

from __future__ import annotations

import re

from onnx import ModelProto, TensorProto

from annc_opt.formats.onnx.analysis.views import Constant, Shape
from annc_opt.formats.onnx.io.protos import remove

_FLOOR_KEY = "kpgemm.floor"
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


def note_floor(model: ModelProto, floor: int) -> None:
    remove(model.metadata_props, lambda entry: entry.key == _FLOOR_KEY)
    if floor:
        model.metadata_props.add(key=_FLOOR_KEY, value=str(floor))


def noted_floor(model: ModelProto) -> int:
    notes = (str(entry.value) for entry in model.metadata_props if entry.key == _FLOOR_KEY)
    return next((int(note) for note in notes if re.fullmatch("[0-9]{1,9}", note)), 0)
