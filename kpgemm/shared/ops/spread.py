"""What turns a 1×1 convolution into a transposed one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from kpgemm.shared.ops.tags import Fields, read_sizes, write_sizes
from kpgemm.shared.ops.window import Window


@dataclass(frozen=True)
class Spread:
    """Along each axis, the product of input i and tap t adds to output i * stride + t * dilation.

    That image grows by `output_padding` at the end of each axis, and then loses the window's
    padding, which is given as numbers.
    """

    window: Window
    output_padding: tuple[int, ...]

    @property
    def taps(self) -> int:
        return math.prod(self.window.size)

    @property
    def pointwise(self) -> Window:
        """The window of the convolution that makes the products."""
        ones = (1,) * self.window.rank
        return Window(ones, ones, ones, (0, 0) * self.window.rank)

    @property
    def crops(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """What is cut off the start of each axis, and what off the end."""
        padding, rank = self.window.padding, self.window.rank
        assert not isinstance(padding, str)
        return padding[:rank], padding[rank:]

    def output_sizes(self, input_sizes: Sequence[int]) -> tuple[int, ...]:
        window = self.window
        axes = (input_sizes, window.strides, window.extents, self.output_padding, *self.crops)
        return tuple(
            (size - 1) * stride + extent + added - before - after
            for size, stride, extent, added, before, after in zip(*axes, strict=True)
        )

    def on_one_row(self) -> Spread:
        """A 1-D spread as a 2-D one."""
        line, ((before,), (after,)) = self.window, self.crops
        plane = Window(
            (1, *line.size), (1, *line.strides), (1, *line.dilations), (0, before, 0, after)
        )
        return Spread(plane, (0, *self.output_padding))

    def fields(self, products: int) -> Fields:
        """Those of a layer with so many products for each pixel. A tag has the transposed layer's
        own window and filters, in the places of the 1×1 layer's."""
        own: Fields = {"transposed": True, "output-padding": write_sizes(self.output_padding)}
        return self.window.fields | {"filters": products // self.taps} | own

    @classmethod
    def from_fields(cls, fields: Mapping[str, str]) -> Self:
        return cls(Window.from_fields(fields), read_sizes(fields["output-padding"]))
