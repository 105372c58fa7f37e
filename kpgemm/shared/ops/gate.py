"""The step between the products of a gated feed-forward layer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from kpgemm.shared.ops.algebra import Algebra, V
from kpgemm.shared.ops.tags import Fields, TaggedOp


@dataclass(frozen=True)
class Gate(TaggedOp):
    """activation(a) * b, where the one input is a and b joined along the last axis.

    Each has `size` columns. With `swapped`, b comes first.
    """

    kind: ClassVar[str] = "gate"
    version: ClassVar[int] = 3

    size: int
    activation: str | None
    swapped: bool = False

    @property
    def fields(self) -> Fields:
        return {"size": self.size, "swapped": self.swapped, "activation": self.activation}

    def body(self, ops: Algebra[V], inputs: Sequence[V]) -> V:
        a, b = (ops.slice(inputs[0], -1, start, start + self.size) for start in (0, self.size))
        if self.swapped:
            a, b = b, a
        return ops.apply("mul", ops.activate(self.activation, a), b)
