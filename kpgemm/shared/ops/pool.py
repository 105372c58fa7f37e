"""The description of a tagged pool."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from kpgemm.shared.ops.algebra import Algebra, V
from kpgemm.shared.ops.tags import Fields, TaggedOp
from kpgemm.shared.ops.window import Window


@dataclass(frozen=True)
class Pool(TaggedOp):
    """The "max" or the "average" of each window of a channels-last image, the only input.

    With no window it is the whole image, whose axes remain with size 1. With `ceil`, a last window
    may hang over the padding, if it starts before the padding does. So may the only window, if the
    image is too short for it by less than a stride; with `whole_windows`, as in TensorFlow, such an
    image gives no output. A window that holds a NaN gives NaN.

    An average divides by the taps in the image. With `counts_padding` it also counts those in the
    padding, and refuses an image that is too short. With `counts_window` it counts every tap.
    """

    kind: ClassVar[str] = "pool"

    mode: str
    window: Window | None
    ceil: bool = False
    counts_padding: bool = False
    counts_window: bool = False
    whole_windows: bool = False

    @property
    def version(self) -> int:
        return 4 if self.counts_window or self.whole_windows else 3

    @property
    def fields(self) -> Fields:
        if not self.window:
            return {"mode": self.mode, "global": True}
        return {"mode": self.mode} | self.window.fields | super().fields | {"window": None}

    def body(self, ops: Algebra[V], inputs: Sequence[V]) -> V:
        (x,) = inputs
        if self.window:
            rank = self.window.rank + 2
            return ops.from_host_order(ops.pool(self, ops.to_host_order(x, rank)), rank)
        # The image has one axis or two. With one, both of these are the same axis.
        for axis in (1, -2):
            x = ops.reduce("max" if self.mode == "max" else "mean", x, axis)
        return x

    @classmethod
    def from_fields(cls, fields: Mapping[str, str], /, **given: Any) -> Self:
        window = None if "global" in fields else Window.from_fields(fields)
        return super().from_fields(fields, window=window)
