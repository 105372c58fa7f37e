"""Rotary positions: each head's features are turned in pairs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from kpgemm.shared.ops.algebra import Algebra, V
from kpgemm.shared.ops.heads import Heads
from kpgemm.shared.ops.tags import Fields, TaggedOp


@dataclass(frozen=True)
class Rotary(TaggedOp):
    """x * cos + turned(x) * sin on the inputs (x, cos, sin), as (batch, heads, length, size).

    Only the first `rotated` features of a head change. Of those, turned(x) is the second half
    negated and then the first, or with `interleaved` (-x1, x0, -x3, x2, ...). cos and sin have a
    rank from 1 to 4, end in `rotated` values, and broadcast to (batch, heads, length, rotated).
    """

    kind: ClassVar[str] = "rotary"
    version: ClassVar[int] = 3

    heads: int
    size: int
    rotated: int
    x: Heads = field(default_factory=Heads)
    interleaved: bool = False

    @property
    def fields(self) -> Fields:
        return super().fields | {"x": self.x.write(self.size)}

    @property
    def inputs(self) -> Mapping[str, str]:
        return dict.fromkeys(["x", "cosines", "sines"], "float32")

    def body(self, ops: Algebra[V], inputs: Sequence[V]) -> V:
        _, cosines, sines = inputs
        x = self.x.view(ops, inputs, self.heads, self.size)
        half = self.rotated // 2
        if self.interleaved:
            partners = ops.gather(x, ops.integers([i ^ 1 for i in range(self.rotated)]), 3)
            signs = [-1.0, 1.0] * half
        else:
            halves = ops.slice(x, -1, half, self.rotated), ops.slice(x, -1, 0, half)
            partners = ops.concat(*halves, axis=3)
            signs = [-1.0] * half + [1.0] * half
        turned = ops.apply("mul", partners, ops.apply("mul", sines, ops.floats(signs)))
        if self.rotated == self.size:
            return ops.apply("add", ops.apply("mul", x, cosines), turned)
        y = ops.apply("add", ops.apply("mul", ops.slice(x, -1, 0, self.rotated), cosines), turned)
        return ops.concat(y, ops.slice(x, -1, self.rotated, self.size), axis=3)

    @classmethod
    def from_fields(cls, fields: Mapping[str, str], /, **given: Any) -> Self:
        return super().from_fields(fields, x=Heads.read(fields["x"], int(fields["size"])))
