"""The description of a tagged matrix product."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

from kpgemm._format import ACTIVATIONS, Format
from kpgemm._ops.tags import Fields, read_fields, write_spec


@dataclass(frozen=True)
class Op:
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
    def spec(self) -> str:
        stored = self.format
        fields: Fields = {
            "k": stored.k,
            "n": stored.n,
            "precision": stored.precision,
            "stack": "x".join(map(str, stored.stack)) or None,
            "transposed": self.transposed,
            "bias": self.bias,
            "residual": self.residual,
            "activation": self.activation,
        }
        return write_spec(self.kind, fields, self.version)

    @property
    def tags(self) -> Mapping[str, str]:
        return {_format_tag(self.format.layout): self.format.layout, "spec": self.spec}

    @property
    def inputs(self) -> Mapping[str, str]:
        addends = {name: "float32" for name in ("bias", "residual") if getattr(self, name)}
        return {"x": "float32", "weight": self.format.element, **addends}

    @classmethod
    def from_fields(cls, fields: Mapping[str, str]) -> Self:
        stack = tuple(map(int, fields["stack"].split("x"))) if "stack" in fields else ()
        return cls(
            Format(
                fields["layout"], int(fields["k"]), int(fields["n"]), fields["precision"], stack
            ),
            transposed="transposed" in fields,
            bias="bias" in fields,
            residual="residual" in fields,
            activation=fields.get("activation"),
        )

    @classmethod
    def parse(cls, layout: str, spec: str) -> Self:
        """ValueError if the tags are damaged or of a newer version."""
        return cls.from_fields(read_fields({_format_tag(layout): layout, "spec": spec}))


def _format_tag(layout: str) -> str:
    return "lhs_format" if layout == "k4m4" else "rhs_format"
