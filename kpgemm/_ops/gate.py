"""The step between the products of a gated feed-forward layer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

from kpgemm._ops.tags import Fields, write_spec


@dataclass(frozen=True)
class Gate:
    """activation(a) * b, where the one input is a and b joined along the last axis.

    Each has `size` columns. With `swapped`, b comes first.
    """

    kind: ClassVar[str] = "gate"
    version: ClassVar[int] = 3

    size: int
    activation: str | None
    swapped: bool = False

    @property
    def tags(self) -> Mapping[str, str]:
        fields: Fields = {"size": self.size, "swapped": self.swapped, "activation": self.activation}
        return {"spec": write_spec(self.kind, fields)}

    @property
    def inputs(self) -> Mapping[str, str]:
        return {"x": "float32"}

    @classmethod
    def from_fields(cls, fields: Mapping[str, str]) -> Self:
        return cls(int(fields["size"]), fields.get("activation"), "swapped" in fields)
