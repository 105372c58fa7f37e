"""The description of a tagged pool."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

from kpgemm._ops.tags import Fields, write_spec
from kpgemm._ops.window import Window


@dataclass(frozen=True)
class Pool:
    """The "max" or the "average" of each window of a channels-last image, the only input.

    With no window it is the whole image, whose axes remain with size 1. With `ceil`, a last window
    may hang over the padding, if it starts before the padding does. An average divides by the taps
    in the image, and with `counts_padding` also by those in the padding. A window that holds a NaN
    gives NaN.
    """

    kind: ClassVar[str] = "pool"
    version: ClassVar[int] = 3

    mode: str
    window: Window | None
    ceil: bool = False
    counts_padding: bool = False

    @property
    def tags(self) -> Mapping[str, str]:
        fields: Fields = {"global": True}
        if self.window:
            fields = {
                **self.window.fields,
                "ceil": self.ceil,
                "counts-padding": self.counts_padding,
            }
        return {"spec": write_spec(self.kind, {"mode": self.mode, **fields})}

    @property
    def inputs(self) -> Mapping[str, str]:
        return {"x": "float32"}

    @classmethod
    def from_fields(cls, fields: Mapping[str, str]) -> Self:
        window = None if "global" in fields else Window.from_fields(fields)
        return cls(fields["mode"], window, "ceil" in fields, "counts-padding" in fields)
