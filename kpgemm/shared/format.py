"""The description of a packed weight; docs/reference/format.md has the format."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kpgemm import _native
from kpgemm.shared.forms import StoredForm

VERSION = 1


class _Precision(NamedTuple):
    element: str
    version: int
    takes_any_layout: bool


_PRECISIONS = {name: _Precision(*row) for name, row in _native.precisions()}

# Positions are the enum values in kpgemm.h.
LAYOUTS = ("kn4", "k4m4", "kn16")
PRECISIONS = tuple(_PRECISIONS)
ACTIVATIONS = (None, "relu", "gelu", "gelu-tanh", "sigmoid", "tanh", "silu")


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
    form: StoredForm | None = None  # of an integer filter that is not stored as this one matrix
    drops_dead: bool = False  # whether it is packed from `limits.without_dead` of the weight

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS:
            raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}, not {self.layout!r}")
        if self.precision not in PRECISIONS:
            raise ValueError(
                f"precision must be one of {', '.join(PRECISIONS)}, not {self.precision!r}"
            )
        if self.layout != "kn16" and not _PRECISIONS[self.precision].takes_any_layout:
            raise ValueError(f"precision {self.precision} needs the kn16 layout")

    @property
    def matrices(self) -> Format:
        """What is really stored: the weight itself, or a matrix for each group of its form."""
        if not (form := self.form):
            return self
        k, n = self.k // form.taps, form.terms * form.width(self.n)
        return Format(self.layout, k, n, self.precision, (form.groups,))

    @property
    def native(self) -> tuple[int, int, int, int]:
        """One matrix of the stack, as the extension takes it."""
        return LAYOUTS.index(self.layout), PRECISIONS.index(self.precision), self.k, self.n

    @property
    def version(self) -> int:
        """The oldest format version that has this precision."""
        return _PRECISIONS[self.precision].version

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
        """The stored type, such as float32 or bfloat16."""
        return _PRECISIONS[self.precision].element

    @property
    def is_integer(self) -> bool:
        return self.element.startswith("int")

    @property
    def dtype(self) -> np.dtype[Any]:
        """NumPy has no bfloat16, so its bits are held as uint16."""
        return np.dtype("uint16" if self.element == "bfloat16" else self.element)

    @property
    def matrix_size(self) -> int:
        """Values in each matrix of the stack. Some precisions store more than k·n."""
        return _native.packed_values(self.native)

    @property
    def size(self) -> int:
        return math.prod(self.matrices.stack) * self.matrices.matrix_size

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def panel_runs(self) -> list[PanelRun]:
        """A floating-point matrix: the full panels, then one for each set bit of the rest."""
        runs, column = [], 0
        width = self.panel_width
        while width:
            if panels := (self.n - column) // width:
                end = column + panels * width
                runs.append(PanelRun(column * self.k, end * self.k, panels, width))
                column = end
            width //= 2
        return runs
