"""LayerNorm and RMSNorm over the last axis, with the residual sum before them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

from kpgemm._ops.tags import Fields, read_float, write_float, write_spec

_FLAGS = ("centered", "residual", "scale", "bias")


@dataclass(frozen=True)
class Norm:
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
    def tags(self) -> Mapping[str, str]:
        fields: Fields = {
            "size": self.size,
            "epsilon": write_float(self.epsilon),
            **{flag: getattr(self, flag) for flag in _FLAGS},
        }
        return {"spec": write_spec(self.kind, fields)}

    @property
    def inputs(self) -> Mapping[str, str]:
        return dict.fromkeys(
            ["x", *(name for name in _FLAGS[1:] if getattr(self, name))], "float32"
        )

    @classmethod
    def from_fields(cls, fields: Mapping[str, str]) -> Self:
        flags = (flag in fields for flag in _FLAGS)
        return cls(int(fields["size"]), read_float(fields["epsilon"]), *flags)
