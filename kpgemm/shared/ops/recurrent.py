"""The description of a tagged LSTM or GRU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from kpgemm.shared.format import Format
from kpgemm.shared.ops.algebra import Algebra, V
from kpgemm.shared.ops.matmul import Op
from kpgemm.shared.ops.tags import TaggedOp

DIRECTIONS = ("forward", "reverse", "bidirectional")
_OPTIONAL = {
    "bias": "float32",
    "lengths": "int32",
    "initial_h": "float32",
    "initial_c": "float32",
}


class GateProduct(Op):
    """One of a recurrent layer's two products. It describes a weight, and is never a call."""

    kind: ClassVar[str] = "recurrent"
    version: ClassVar[int] = 4


@dataclass(frozen=True)
class Recurrent(TaggedOp):
    """ONNX's LSTM or GRU, with the usual activations, on x of shape (steps, batch, features).

    The cell `gru-linear` is a GRU with `linear_before_reset`. The inputs and outputs are ONNX's, in
    its order, without those that are absent. Each weight is transposed and packed.
    """

    kind: ClassVar[str] = "recurrent"
    version: ClassVar[int] = 4

    cell: str  # "lstm", "gru" or "gru-linear"
    direction: str
    features: int
    units: int
    input_precision: str = "f32"
    recurrent_precision: str = "f32"
    bias: bool = False
    lengths: bool = False
    initial_h: bool = False
    initial_c: bool = False

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    @property
    def width(self) -> int:
        """The units of all the gates."""
        return (4 if self.cell == "lstm" else 3) * self.units

    @property
    def layers(self) -> tuple[GateProduct, GateProduct]:
        """The products with x and with the state.

        A `gru` resets the state before its candidate's product, so each gate has its own matrix.
        """
        parts = 3 if self.cell == "gru" else 1
        of_x = Format("kn16", self.features, self.width, self.input_precision, (self.directions,))
        n, stack = self.width // parts, (self.directions * parts,)
        of_state = Format("kn16", self.units, n, self.recurrent_precision, stack)
        return GateProduct(of_x), GateProduct(of_state)

    @property
    def inputs(self) -> Mapping[str, str]:
        weights = {f"weight{at}": layer.format.element for at, layer in enumerate(self.layers)}
        present = {name: element for name, element in _OPTIONAL.items() if getattr(self, name)}
        return {"x": "float32", **weights, **present}

    @property
    def outputs(self) -> Sequence[str]:
        return ("y", "final_h", "final_c") if self.cell == "lstm" else ("y", "final_h")

    def body(self, ops: Algebra[V], inputs: Sequence[V]) -> V:
        named = dict(zip(self.inputs, inputs, strict=True))
        w, r = (
            ops.weight(packed, layer.format, axes=(0, 2, 1))
            for packed, layer in zip(inputs[1:], self.layers, strict=False)
        )
        if self.cell == "gru":
            r = ops.reshape_to(r, (self.directions, self.width, self.units))
        return ops.recur(self, [named["x"], w, r, *map(named.get, _OPTIONAL)])
