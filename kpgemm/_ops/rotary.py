"""Rotary positions: each head's features are turned in pairs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Self

from kpgemm._ops.heads import Heads
from kpgemm._ops.tags import Fields, write_spec


@dataclass(frozen=True)
class Rotary:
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
    def tags(self) -> Mapping[str, str]:
        fields: Fields = {
            "heads": self.heads,
            "size": self.size,
            "rotated": self.rotated,
            "x": self.x.write(self.size),
            "interleaved": self.interleaved,
        }
        return {"spec": write_spec(self.kind, fields)}

    @property
    def inputs(self) -> Mapping[str, str]:
        return dict.fromkeys(["x", "cosines", "sines"], "float32")

    @classmethod
    def from_fields(cls, fields: Mapping[str, str]) -> Self:
        heads, size, rotated = (int(fields[key]) for key in ("heads", "size", "rotated"))
        return cls(heads, size, rotated, Heads.read(fields["x"], size), "interleaved" in fields)
