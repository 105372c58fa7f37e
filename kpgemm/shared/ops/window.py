"""A window that slides over an image, as convolutions and pools have it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from kpgemm.shared.ops.tags import Fields, Spelt, read_sizes, write_sizes

SAME_PADDINGS = ("same-upper", "same-lower")


@dataclass(frozen=True)
class Window(Spelt):
    """Each tuple has an entry for each of the image's one or two axes.

    `padding` lists the zeros before each axis and then those after each. Or it is one of
    SAME_PADDINGS: just enough for ceil(size / stride) outputs, with an odd one at the end (upper)
    or at the start (lower).
    """

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: tuple[int, ...] | str

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def extents(self) -> tuple[int, ...]:
        """The inputs from the first tap to the last, along each axis."""
        return tuple((s - 1) * d + 1 for s, d in zip(self.size, self.dilations, strict=True))

    def pads(self, input_sizes: Sequence[int]) -> tuple[int, ...]:
        """The padding as numbers, for an image of these sizes."""
        if not isinstance(self.padding, str):
            return self.padding
        totals = [
            max(extent - (size % stride or stride), 0)
            for size, extent, stride in zip(input_sizes, self.extents, self.strides, strict=True)
        ]
        halves = [total // 2 for total in totals], [total - total // 2 for total in totals]
        before, after = halves if self.padding == "same-upper" else halves[::-1]
        return (*before, *after)

    def output_sizes(self, input_sizes: Sequence[int]) -> tuple[int, ...]:
        pads = self.pads(input_sizes)
        return tuple(
            (pads[axis] + size + pads[self.rank + axis] - self.extents[axis]) // self.strides[axis]
            + 1
            for axis, size in enumerate(input_sizes)
        )

    @property
    def fields(self) -> Fields:
        padding = self.padding if isinstance(self.padding, str) else write_sizes(self.padding)
        return super().fields | {"padding": padding}

    @classmethod
    def from_fields(cls, fields: Mapping[str, str], /, **given: Any) -> Self:
        text = fields["padding"]
        return super().from_fields(
            fields, padding=text if text in SAME_PADDINGS else read_sizes(text)
        )
