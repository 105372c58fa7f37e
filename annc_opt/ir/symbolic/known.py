"""What is known of each value of one graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from annc_opt.ir import Array, Value
from annc_opt.ir.symbolic.equations import Equations
from annc_opt.ir.symbolic.sizes import Shape, Size


class Unknowable(Exception):
    """A rule needs something that is not known."""


@dataclass(frozen=True, slots=True)
class Record:
    shape: Shape | None
    dtype: str | None
    items: Array | None = None  # of a small tensor; objects where some are formulas


class Known:
    def __init__(self, record: Callable[[Value], Record], equations: Equations) -> None:
        self._record = record
        self.equations = equations

    def assuming(self) -> Known:
        """A copy that can learn more equations without changing this one."""
        return Known(self._record, Equations(self.equations))

    def dtype(self, value: Value) -> str | None:
        return self._record(value).dtype

    def recorded_shape(self, value: Value) -> Shape | None:
        """As it was worked out, without what the equations have shown since."""
        return self._record(value).shape

    def has_shape(self, value: Value) -> bool:
        return self._record(value).shape is not None

    def shape(self, value: Value) -> Shape:
        if (shape := self._record(value).shape) is None:
            raise Unknowable
        return tuple(map(self.equations.simplify, shape))

    def items(self, value: Value) -> Array:
        record = self._record(value)
        if record.items is None:
            raise Unknowable
        if record.items.dtype != object:
            return record.items
        items = [self.equations.simplify(item) for item in record.items.flat]
        is_fixed = all(isinstance(item, int) for item in items)
        return np.array(items, record.dtype if is_fixed else object).reshape(record.items.shape)

    def sizes(self, given: Value | Sequence[int]) -> Shape:
        """The entries of a list of integers, which an op may take as an input or an attribute."""
        if not isinstance(given, Value):
            return tuple(given)
        items = self.items(given)
        if items.dtype.kind not in "iuO":
            raise Unknowable
        return tuple(items.ravel().tolist())

    def integers(self, given: Value | Sequence[int]) -> tuple[int, ...]:
        return tuple(map(fixed, self.sizes(given)))

    def scalar(self, value: Value | None) -> float | None:
        """The number in a tensor of one element, if that never changes."""
        try:
            items = self.items(value) if value else None
        except Unknowable:
            return None
        is_number = items is not None and items.size == 1 and items.dtype != object
        return float(items.item()) if items is not None and is_number else None

    def same(self, a: Sequence[Size], b: Sequence[Size]) -> bool:
        return len(a) == len(b) and all(map(self.equations.same, a, b))


def fixed(size: Size) -> int:
    if not isinstance(size, int):
        raise Unknowable
    return size


def from_front(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Unknowable
    return axis % rank
