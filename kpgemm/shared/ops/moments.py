"""The statistics of group and instance normalization."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from kpgemm.shared.ops.algebra import Algebra, V
from kpgemm.shared.ops.tags import TaggedOp

MOST_CHANNELS = 1 << 24


@dataclass(frozen=True)
class Moments(TaggedOp):
    """The mean and the variance of each group of neighbouring channels of a channels-last image.

    The result has one pixel for each image, with twice the channels: for each channel its group's
    mean, and then for each its group's variance.
    """

    kind: ClassVar[str] = "moments"
    version: ClassVar[int] = 4

    channels: int
    groups: int

    def body(self, ops: Algebra[V], inputs: Sequence[V]) -> V:
        mean = self._averaged(ops, inputs[0])
        distances = ops.apply("sub", inputs[0], mean)
        variance = self._averaged(ops, ops.apply("mul", distances, distances))
        return ops.concat(mean, variance, axis=-1)

    def _averaged(self, ops: Algebra[V], x: V) -> V:
        # The image has one axis or two. With one, both of these are the same axis.
        for axis in (1, -2):
            x = ops.reduce("mean", x, axis)
        if (width := self.channels // self.groups) == 1:
            return x
        grouped = ops.reshape_end(x, 1, (self.groups, width), None)
        repeated = ops.apply("mul", ops.reduce("mean", grouped, -1), ops.floats(np.ones(width)))
        return ops.reshape_end(repeated, 2, (self.channels,), None)
