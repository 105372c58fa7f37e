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
    may hang over the padding, if it starts before the padding does. So may the only window, if the
    image is too short for it by less than a stride. A window that holds a NaN gives NaN.

    An average divides by the taps in the image. With `counts_padding` it also counts those in the
    padding, and refuses an image that is too short. With `counts_window` it counts every tap.
    """

    kind: ClassVar[str] = "pool"

    mode: str
    window: Window | None
    ceil: bool = False
    counts_padding: bool = False
    counts_window: bool = False

    @property
    def version(self) -> int:
        return 4 if self.counts_window else 3

    @property
    def tags(self) -> Mapping[str, str]:
        fields: Fields = {"global": True}
        if self.window:
            fields = {
                **self.window.fields,
                "ceil": self.ceil,
                "counts-padding": self.counts_padding,
                "counts-window": self.counts_window,
            }
        return {"spec": write_spec(self.kind, {"mode": self.mode, **fields}, self.version)}

    @property
    def inputs(self) -> Mapping[str, str]:
        return {"x": "float32"}

    @classmethod
    def from_fields(cls, fields: Mapping[str, str]) -> Self:
        window = None if "global" in fields else Window.from_fields(fields)
        flags = (name in fields for name in ("ceil", "counts-padding", "counts-window"))
        return cls(fields["mode"], window, *flags)
