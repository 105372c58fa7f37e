"""Where the heads of a query, key or value lie in a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self, cast

from kpgemm.shared.ops.algebra import Algebra, V

# b is the batch, l the length, h the heads, d a head's size, and w a width that holds the heads.
Order = Literal["blw", "lbw", "bhld"]


@dataclass(frozen=True)
class Heads:
    """A view of input number `input` as (batch, heads, length, size).

    In the orders with a width, head h is the `size` columns from `start + h * step`, and other
    columns are ignored. A step of 0 stands for the size, and `bhld` takes neither number.
    """

    input: int = 0
    order: Order = "blw"
    start: int = 0
    step: int = 0

    def write(self, size: int) -> str:
        """The value of a tag's field."""
        place = () if self.order == "bhld" else (self.start, self.step or size)
        return ":".join(map(str, (self.order, self.input, *place)))

    @classmethod
    def read(cls, text: str, size: int) -> Self:
        order, *numbers = text.split(":")
        index, start, step = (*map(int, numbers), 0, 0)[:3]
        return cls(index, cast(Order, order), start, 0 if step == size else step)

    def view(self, ops: Algebra[V], inputs: Sequence[V], count: int, size: int) -> V:
        """The stock ops that give `count` heads as (batch, heads, length, size)."""
        x = inputs[self.input]
        if self.order == "bhld":
            return x
        if self.step in (0, size):
            x = ops.slice(x, -1, self.start, self.start + count * size)
        else:
            starts = range(self.start, self.start + count * self.step, self.step)
            x = ops.concat(*(ops.slice(x, -1, start, start + size) for start in starts), axis=2)
        x = ops.reshape_end(x, 1, (count, size), rank=3)
        return ops.transpose(x, (0, 2, 1, 3) if self.order == "blw" else (1, 2, 0, 3))
