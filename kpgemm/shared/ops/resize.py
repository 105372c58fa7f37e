"""The description of a tagged resize."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from kpgemm.shared.ops.algebra import Algebra, V
from kpgemm.shared.ops.tags import TaggedOp


@dataclass(frozen=True)
class Resize(TaggedOp):
    """Enlarges a channels-last image, the only input, by a whole factor along each of its axes.

    "nearest" repeats each pixel. "linear" interpolates between the pixels' centres, and
    "linear-corners" so that the first and the last pixels stay in place.
    """

    kind: ClassVar[str] = "resize"
    version: ClassVar[int] = 3

    mode: str
    scales: tuple[int, ...]

    def body(self, ops: Algebra[V], inputs: Sequence[V]) -> V:
        rank = len(self.scales) + 2
        return ops.from_host_order(ops.resize(self, ops.to_host_order(inputs[0], rank)), rank)
