"""The descriptions of the two tagged resizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from kpgemm.shared.ops.algebra import Algebra, V
from kpgemm.shared.ops.tags import TaggedOp

_CENTRED = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
# The mode of a Resize that does, on whole factors, what this mode and mapping of a Resample do.
WHOLE_MODES = {
    **{(mode, "asymmetric"): "nearest" for mode in ("floor", "by_direction")},
    **{(f"round_prefer_{way}", each): "nearest" for way in ("floor", "ceil") for each in _CENTRED},
    ("floor", "tf_half_pixel_for_nn"): "nearest",
    **{("linear", mapping): "linear" for mapping in _CENTRED},
    ("linear", "align_corners"): "linear-corners",
}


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


@dataclass(frozen=True)
class Resample(TaggedOp):
    """Resizes a channels-last image with so many `axes` to any size, on (x, like[, scales]).

    `like` is an empty tensor of the same rank, whose last sizes are the result's sides. So the
    result's shape follows from shapes alone. `scales` has one for each channels-first axis, as in
    ONNX. Without them, an axis is scaled by the ratio of its sizes.

    `mapping` is ONNX's coordinate_transformation_mode. `mode` is "linear", or a nearest_mode, or
    "by_direction", which rounds down where an axis grows and up where it shrinks.
    """

    kind: ClassVar[str] = "resample"
    version: ClassVar[int] = 4

    axes: int
    mode: str
    mapping: str
    scaled: bool = False

    @property
    def inputs(self) -> Mapping[str, str]:
        return dict.fromkeys(["x", "like", *["scales"] * self.scaled], "float32")

    def body(self, ops: Algebra[V], inputs: Sequence[V]) -> V:
        x, rank = ops.to_host_order(inputs[0], self.axes + 2), self.axes + 2
        return ops.from_host_order(ops.resample(self, x, inputs[-1]), rank)
