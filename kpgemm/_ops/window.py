"""A window that slides over an image, as convolutions and pools have it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from kpgemm._ops.tags import Fields

SAME_PADDINGS = ("same-upper", "same-lower")


def write_sizes(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


def read_sizes(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split("x")))


@dataclass(frozen=True)
class Window:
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
        return {
            "size": write_sizes(self.size),
            "strides": write_sizes(self.strides),
            "dilations": write_sizes(self.dilations),
            "padding": self.padding if isinstance(self.padding, str) else write_sizes(self.padding),
        }

    @classmethod
    def from_fields(cls, fields: Mapping[str, str]) -> Self:
        size, strides, dilations = (read_sizes(fields[k]) for k in ("size", "strides", "dilations"))
        padding = fields["padding"]
        return cls(
            size, strides, dilations, padding if padding in SAME_PADDINGS else read_sizes(padding)
        )
