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
    "mask": "bool",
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

    With `keras`, it is the loop of a Keras layer. The weights and the bias are as Keras has them,
    each state is (batch, units), and the mask is (steps, batch, 1). The only output is a stack of
    each step's output and then the final states, since TensorFlow drops outputs that are not read.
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
    keras: bool = False
    # Only Keras's form has these.
    last: bool = False  # it gives only the last step's output
    mask: str | None = None  # what a step that the mask hides gives: "zeros" or "previous"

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
        # A lone matrix is then stored as a dense layer's is, so the two can share it.
        whole = () if self.keras else (self.directions,)
        of_x = Format("kn16", self.features, self.width, self.input_precision, whole)
        stack = (self.directions * parts,) if parts > 1 else whole
        of_state = Format("kn16", self.units, self.width // parts, self.recurrent_precision, stack)
        return GateProduct(of_x), GateProduct(of_state)

    @property
    def inputs(self) -> Mapping[str, str]:
        weights = {f"weight{at}": layer.format.element for at, layer in enumerate(self.layers)}
        present = {name: element for name, element in _OPTIONAL.items() if getattr(self, name)}
        return {"x": "float32", **weights, **present}

    @property
    def outputs(self) -> Sequence[str]:
        if self.keras:
            return ("y",)
        return ("y", "final_h", "final_c") if self.cell == "lstm" else ("y", "final_h")

    def body(self, ops: Algebra[V], inputs: Sequence[V]) -> V:
        w, r = (
            ops.weight(packed, layer.format, axes=() if self.keras else (0, 2, 1))
            for packed, layer in zip(inputs[1:], self.layers, strict=False)
        )
        if self.cell == "gru" and self.keras:
            r = ops.reshape_to(ops.transpose(r, (1, 0, 2)), (self.units, self.width))
        elif self.cell == "gru":
            r = ops.reshape_to(r, (self.directions, self.width, self.units))
        return ops.recur(self, dict(zip(self.inputs, [inputs[0], w, r, *inputs[3:]], strict=True)))
