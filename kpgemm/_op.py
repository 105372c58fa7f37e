"""The description of a packed weight and of a tagged op; docs/layouts.md has the format."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

# Version 2 adds only the op that takes its sizes as an input. Every other op is of version 1.
VERSION, SIZELESS_VERSION = 1, 2
SIZELESS_PREFIX = f"v{SIZELESS_VERSION},"

# Positions are the enum values in kpgemm.h.
LAYOUTS = ("kn4", "k4m4", "kn16")
PRECISIONS = ("f32", "f32-fast", "f16-weights", "bf16-weights", "bf16")
ACTIVATIONS = (None, "relu", "gelu", "gelu-tanh", "sigmoid", "tanh", "silu")

_MAX_VALUES = 1 << 59
_ELEMENTS = {"f16-weights": "float16", "bf16-weights": "bfloat16", "bf16": "bfloat16"}
_SPEC = re.compile(
    r"v1,k=(?P<k>\d{1,10}),n=(?P<n>\d{1,10}),precision=(?P<precision>[\w-]+)"
    r"(?:,stack=(?P<stack>\d{1,10}(?:x\d{1,10})*))?(?P<transposed>,transposed)?"
    r"(?P<bias>,bias)?(?P<residual>,residual)?(?:,activation=(?P<activation>[\w-]+))?",
    re.ASCII,
)


class PanelRun(NamedTuple):
    """Neighbouring panels of one width: values [start, stop) are shaped (panels, k, width)."""

    start: int
    stop: int
    panels: int
    width: int


@dataclass(frozen=True)
class Format:
    """How a weight is stored. A right operand is (*stack, k, n), a left one (*stack, n, k)."""

    layout: str
    k: int
    n: int
    precision: str = "f32"
    stack: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS:
            raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}, not {self.layout!r}")
        if self.precision not in PRECISIONS:
            raise ValueError(
                f"precision must be one of {', '.join(PRECISIONS)}, not {self.precision!r}"
            )
        if self.precision != "f32" and self.layout != "kn16":
            raise ValueError(f"precision {self.precision} needs the kn16 layout")

    @property
    def is_left(self) -> bool:
        return self.layout == "k4m4"

    @property
    def panel_width(self) -> int:
        return 16 if self.layout == "kn16" else 4

    @property
    def shape(self) -> tuple[int, ...]:
        """The plain weight's shape."""
        return (*self.stack, self.n, self.k) if self.is_left else (*self.stack, self.k, self.n)

    @property
    def element(self) -> str:
        """The stored type: float32, float16 or bfloat16."""
        return _ELEMENTS.get(self.precision, "float32")

    @property
    def dtype(self) -> np.dtype[Any]:
        """NumPy has no bfloat16, so its bits are held as uint16."""
        return np.dtype("uint16" if self.element == "bfloat16" else self.element)

    @property
    def matrix_size(self) -> int:
        """Values in each matrix of the stack. f32-fast ends with n column terms and a norm."""
        return self.k * self.n + (self.n + 1 if self.precision == "f32-fast" else 0)

    @property
    def size(self) -> int:
        return math.prod(self.stack) * self.matrix_size

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def panel_runs(self) -> list[PanelRun]:
        """One matrix from left to right: the full panels, then one for each set bit of the rest."""
        runs, column = [], 0
        width = self.panel_width
        while width:
            if panels := (self.n - column) // width:
                end = column + panels * width
                runs.append(PanelRun(column * self.k, end * self.k, panels, width))
                column = end
            width //= 2
        return runs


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
