"""The description of a tagged matrix product."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from kpgemm.shared.format import ACTIVATIONS, Format
from kpgemm.shared.ops.algebra import Algebra, V
from kpgemm.shared.ops.tags import Fields, TaggedOp, read_sizes, write_sizes


@dataclass(frozen=True)
class Op(TaggedOp):
    """activation(product + bias + residual), on the inputs (x, weight[, bias][, residual]).

    The product is `x @ w`, or `w @ x` for a left operand, by the rules of numpy.matmul: x has any
    rank from 1, and its batch axes broadcast against the stack. `transposed` first swaps the last
    two axes of x. The bias has shape (n,), one value for each output feature; for a left operand
    that is each output row. The residual broadcasts both ways, as in an Add.
    """

    kind: ClassVar[str] = "matmul"

    format: Format
    transposed: bool = False
    bias: bool = False
    residual: bool = False
    activation: str | None = None

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"unknown activation {self.activation!r}")

    @property
    def version(self) -> int:
        return self.format.version

    @property
    def fields(self) -> Fields:
        stored = self.format
        sizes: Fields = {"k": stored.k, "n": stored.n, "precision": stored.precision}
        return sizes | {"stack": write_sizes(stored.stack)} | super().fields | {"format": None}

    @property
    def tags(self) -> Mapping[str, str]:
        side = "lhs_format" if self.format.is_left else "rhs_format"
        return {side: self.format.layout, "spec": self.spec}

    @property
    def inputs(self) -> Mapping[str, str]:
        addends = {name: "float32" for name in ("bias", "residual") if getattr(self, name)}
        return {"x": "float32", "weight": self.format.element, **addends}

    def body(self, ops: Algebra[V], inputs: Sequence[V]) -> V:
        x, packed, *addends = inputs
        y = ops.product(self, x, ops.weight(packed, self.format))
        if self.bias and self.format.is_left:  # we tag this only where x is no vector
            y = ops.apply("add", y, ops.reshape_to(addends[0], (-1, 1)))
        elif self.bias:
            y = ops.add_bias(y, addends[0])
        if self.residual:
            y = ops.apply("add", y, addends[-1])
        return ops.activate(self.activation, y)

    @classmethod
    def from_fields(cls, fields: Mapping[str, str], /, **given: Any) -> Self:
        k, n, stack = int(fields["k"]), int(fields["n"]), read_sizes(fields.get("stack"))
        stored = Format(fields["layout"], k, n, fields["precision"], stack)
        return super().from_fields(fields, format=stored)
