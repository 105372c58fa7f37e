"""The description of a tagged matrix product, and the grammar of its tag."""

from __future__ import annotations

import re
from dataclasses import dataclass

from kpgemm._format import ACTIVATIONS, VERSION, Format

_SPEC = re.compile(
    r"v1,k=(?P<k>\d{1,10}),n=(?P<n>\d{1,10}),precision=(?P<precision>[\w-]+)"
    r"(?:,stack=(?P<stack>\d{1,10}(?:x\d{1,10})*))?(?P<transposed>,transposed)?"
    r"(?P<bias>,bias)?(?P<residual>,residual)?(?:,activation=(?P<activation>[\w-]+))?",
    re.ASCII,
)


@dataclass(frozen=True)
class Op:
    """activation(product + bias + residual), on the inputs (x, weight[, bias][, residual]).

    The product is `x @ w`, or `w @ x` for a left operand, by the rules of numpy.matmul: x has any
    rank from 1, and its batch axes broadcast against the stack. `transposed` first swaps the last
    two axes of x. The bias has shape (n,), one value for each output feature; for a left operand
    that is each output row. The residual broadcasts both ways, as in an Add.
    """

    format: Format
    transposed: bool = False
    bias: bool = False
    residual: bool = False
    activation: str | None = None

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"unknown activation {self.activation!r}")

    @property
    def format_tag(self) -> str:
        """The name of the tag whose value is the layout."""
        return "lhs_format" if self.format.is_left else "rhs_format"

    @property
    def spec(self) -> str:
        """The value of the `spec` tag, which holds everything but the layout."""
        stored = self.format
        fields = [f"v{VERSION}", f"k={stored.k}", f"n={stored.n}", f"precision={stored.precision}"]
        if stored.stack:
            fields.append("stack=" + "x".join(map(str, stored.stack)))
        fields += [flag for flag in ("transposed", "bias", "residual") if getattr(self, flag)]
        if self.activation:
            fields.append(f"activation={self.activation}")
        return ",".join(fields)

    @classmethod
    def parse(cls, layout: str, spec: str) -> Op:
        """Read the tags back; ValueError if they are damaged or of a newer version."""
        match = _SPEC.fullmatch(spec)
        if not match:
            raise ValueError(f"the tag {spec[:80]!r} is damaged, or from a newer annc-opt")
        stack = tuple(map(int, match["stack"].split("x"))) if match["stack"] else ()
        return cls(
            Format(layout, int(match["k"]), int(match["n"]), match["precision"], stack),
            transposed=bool(match["transposed"]),
            bias=bool(match["bias"]),
            residual=bool(match["residual"]),
            activation=match["activation"],
        )
