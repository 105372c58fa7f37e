"""The description of a tagged matrix product, and the grammar of its tag."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from kpgemm._format import ACTIVATIONS, SIZELESS_VERSION, VERSION, Format

SIZELESS_PREFIX = f"v{SIZELESS_VERSION},"

_MAX_VALUES = 1 << 59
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
        return _sized((*stored.stack, stored.k, stored.n), self.sizeless_spec)

    @property
    def sizeless_spec(self) -> str:
        """For an op with one more input, of shape (0, *stack, k, n)."""
        fields = [f"precision={self.format.precision}"]
        fields += [flag for flag in ("transposed", "bias", "residual") if getattr(self, flag)]
        if self.activation:
            fields.append(f"activation={self.activation}")
        return SIZELESS_PREFIX + ",".join(fields)

    @classmethod
    def parse_sizeless(cls, layout: str, spec: str, shape: Sequence[int]) -> Op:
        """`shape` is that of the last input."""
        if len(shape) >= 3 and shape[0] == 0 and math.prod(shape[1:]) <= _MAX_VALUES:
            op = cls.parse(layout, _sized(shape[1:], spec))
            if op.sizeless_spec == spec:
                return op
        raise ValueError(f"the tag {spec[:80]!r} or its sizes are damaged")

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


def _sized(sizes: Sequence[int], sizeless_spec: str) -> str:
    *stack, k, n = sizes
    precision, *flags = sizeless_spec.removeprefix(SIZELESS_PREFIX).split(",")
    stacked = ["stack=" + "x".join(map(str, stack))] if stack else []
    return ",".join([f"v{VERSION}", f"k={k}", f"n={n}", precision, *stacked, *flags])
