"""The description of a tagged resize."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

from kpgemm._ops.tags import write_spec
from kpgemm._ops.window import read_sizes, write_sizes


@dataclass(frozen=True)
class Resize:
    """Enlarges a channels-last image, the only input, by a whole factor along each of its axes.

    "nearest" repeats each pixel. "linear" interpolates between the pixels' centres, and
    "linear-corners" so that the first and the last pixels stay in place.
    """

    kind: ClassVar[str] = "resize"
    version: ClassVar[int] = 3

    mode: str
    scales: tuple[int, ...]

    @property
    def tags(self) -> Mapping[str, str]:
        fields = {"mode": self.mode, "scales": write_sizes(self.scales)}
        return {"spec": write_spec(self.kind, fields)}

    @property
    def inputs(self) -> Mapping[str, str]:
        return {"x": "float32"}

    @classmethod
    def from_fields(cls, fields: Mapping[str, str]) -> Self:
        return cls(fields["mode"], read_sizes(fields["scales"]))
