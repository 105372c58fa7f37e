"""LayerNorm and RMSNorm over the last axis, with the residual sum before them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from kpgemm.shared.ops.algebra import Algebra, V
from kpgemm.shared.ops.tags import TaggedOp


@dataclass(frozen=True)
class Norm(TaggedOp):
    """d / sqrt(mean(d * d) + epsilon) * scale + bias, on (x[, residual][, scale][, bias]).

    d is x + residual, less its mean if `centered` (LayerNorm; RMSNorm is not). Every input ends in
    `size` values. The other axes of x and the residual broadcast; scale and bias have no others.
    """

    kind: ClassVar[str] = "norm"
    version: ClassVar[int] = 3

    size: int
    epsilon: float
    centered: bool = True
    residual: bool = False
    scale: bool = True
    bias: bool = False

    @property
    def inputs(self) -> Mapping[str, str]:
        others = (name for name in ("residual", "scale", "bias") if getattr(self, name))
        return dict.fromkeys(["x", *others], "float32")

    def body(self, ops: Algebra[V], inputs: Sequence[V]) -> V:
        x, *others = inputs
        if self.residual:
            x = ops.apply("add", x, others.pop(0))
        if self.centered and self.scale and (whole := ops.layer_norm(x, self.epsilon, *others)):
            return whole
        if self.centered:
            x = ops.apply("sub", x, ops.reduce("mean", x, -1))
        variance = ops.reduce("mean", ops.apply("square", x), -1)
        spread = ops.apply("sqrt", ops.apply("add", variance, ops.floats(self.epsilon)))
        y = ops.apply("div", x, spread)
        if self.scale:
            y = ops.apply("mul", y, others[0])
        return ops.apply("add", y, others[-1]) if self.bias else y
