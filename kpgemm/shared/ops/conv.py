"""The description of a tagged convolution."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kpgemm import _native
from kpgemm.shared import packing
from kpgemm.shared.format import ACTIVATIONS, Format
from kpgemm.shared.forms import StoredForm
from kpgemm.shared.ops.algebra import Algebra, V
from kpgemm.shared.ops.spread import Spread
from kpgemm.shared.ops.tags import Fields, TaggedOp, read_float, write_float
from kpgemm.shared.ops.window import Window

CONV_ACTIVATIONS = (*ACTIVATIONS, "relu6", "hard-swish", "leaky-relu", "clip")


class Tiling(NamedTuple):
    """How one thread runs a layer. The sizes are those of its largest block."""

    form: str  # as in the trace, after "conv-"
    images: int
    rows: int  # of the output, like the columns
    columns: int
    channels: int  # in one step, like the filters
    filters: int
    held_filters: int  # whose sums stay in the buffer
    buffer_bytes: int  # in use
    bytes_moved: int
    multiplications: int  # that are really done
    work: int  # its time in multiply-adds: those, the idle lanes, and Winograd's transforms


@dataclass(frozen=True)
class Conv(TaggedOp):
    """activation(convolution + bias + residual), on the inputs (x, filter[, bias][, residual]).

    x is (batch, *image, channels) and the output (batch, *image, filters), unless a flag puts the
    channels before the image. The bias has shape (filters,). The residual is laid out like the
    output, and broadcasts both ways, as in an Add. `slope` belongs to "leaky-relu", and `low`
    and `high` to "clip".

    With `parts`, x is two to five channels-last tensors joined along their channels, of which they
    have so many each. The first is the input x, and the others follow the rest of the inputs.

    With `spread`, it is a transposed convolution. `window` and `filters` then describe the 1×1
    layer that multiplies each pixel by every tap, and `transposed` makes one from its own sizes.
    """

    kind: ClassVar[str] = "conv"

    window: Window
    channels: int
    filters: int
    groups: int = 1
    precision: str = "f32"
    # The form that an integer filter is stored for, if it is not one matrix.
    form: str | None = field(default=None, kw_only=True)
    reads_channels_first: bool = False
    writes_channels_first: bool = False
    bias: bool = False
    residual: bool = False
    activation: str | None = None
    slope: float = 0.0
    low: float = field(default=0.0, kw_only=True)
    high: float = field(default=0.0, kw_only=True)
    parts: tuple[int, ...] = ()
    spread: Spread | None = None

    def __post_init__(self) -> None:
        if self.activation not in CONV_ACTIVATIONS:
            raise ValueError(f"unknown activation {self.activation!r}")
        # The tag holds a float32, and an op equals the one that is read back from its tag.
        for name in ("slope", "low", "high"):
            object.__setattr__(self, name, read_float(write_float(getattr(self, name))))

    @classmethod
    def transposed(cls, spread: Spread, channels: int, filters: int, **others: Any) -> Self:
        """Its stored filters are in the order (group, *taps, output channel)."""
        return cls(spread.pointwise, channels, filters * spread.taps, spread=spread, **others)

    @property
    def output_channels(self) -> int:
        return self.filters // self.spread.taps if self.spread else self.filters

    @property
    def version(self) -> int:
        is_lossy_window = self.precision != "f32" and not self.is_product
        is_new = self.spread or self.form or is_lossy_window or self.activation == "clip"
        return 4 if is_new else 3

    @property
    def is_product(self) -> bool:
        """Whether it is a matrix product of some of the pixels."""
        size = self.window.size
        return self.groups == 1 and max(size) == 1 and not any(self.window.pads(size))

    @property
    def filter_shape(self) -> tuple[int, ...]:
        return (*self.window.size, self.channels // self.groups, self.filters)

    @property
    def format(self) -> Format:
        """The plain filter is a matrix with one column for each filter."""
        taps = math.prod(self.window.size)
        form = StoredForm(self.form, taps, self.groups) if self.form else None
        k = taps * (self.channels // self.groups)
        stored = Format("kn16", k, self.filters, self.precision, form=form)
        return replace(stored, drops_dead=True) if stored.is_integer else stored

    def stored_as(self, stored: Format) -> Self:
        """The same layer, with the precision and the form of this filter."""
        form = stored.form.name if stored.form else None
        return replace(self, precision=stored.precision, form=form)

    def input_shape(self, images: int, sides: Sequence[int]) -> tuple[int, ...]:
        """The shape of x, or of its first part."""
        channels = self.parts[0] if self.parts else self.channels
        if self.reads_channels_first:
            return (images, channels, *sides)
        return (images, *sides, channels)

    def pack(self, weights: NDArray[Any]) -> NDArray[Any]:
        if weights.shape != self.filter_shape:
            raise ValueError(f"the filter has shape {weights.shape}, not {self.filter_shape}")
        return packing.pack(weights.reshape(self.format.shape), self.format)

    def unpack(self, flat: NDArray[Any]) -> NDArray[np.float32]:
        return packing.unpack(flat, self.format).reshape(self.filter_shape)

    def tiling(
        self, x_shape: Sequence[int], buffer_bytes: int | None = None, lanes: int | None = None
    ) -> Tiling:
        """The tiling for a buffer of this size; by default, this CPU's L2 cache.

        `x_shape` is that of the first input. If no tiling fits, the smallest is given. ValueError
        if the op cannot take such an input.

        With `lanes`, the form is that of a CPU whose vectors hold so many floats. Then `form`,
        `multiplications` and `work` are the same on every machine.
        """
        if buffer_bytes is None:
            buffer_bytes = _native.cache_sizes()[1]
        form, *sizes = _native.conv_tiling(self.spec, tuple(x_shape), buffer_bytes, lanes or 0)
        return Tiling(form.removeprefix("conv-"), *map(round, sizes))

    @property
    def fields(self) -> Fields:
        slope = write_float(self.slope) if self.activation == "leaky-relu" else None
        own = self.window.fields | super().fields | {"window": None, "slope": slope, "spread": None}
        own |= {} if self.activation == "clip" else {"low": None, "high": None}
        return own | self.spread.fields(self.filters) if self.spread else own

    @property
    def inputs(self) -> Mapping[str, str]:
        addends = {name: "float32" for name in ("bias", "residual") if getattr(self, name)}
        others = {f"x{i}": "float32" for i in range(1, len(self.parts))}
        return {"x": "float32", "weight": self.format.element, **addends, **others}

    def body(self, ops: Algebra[V], inputs: Sequence[V]) -> V:
        x, packed, *others = inputs
        rank, count = self.window.rank + 2, self.bias + self.residual
        addends, parts = others[:count], others[count:]
        x = ops.concat(x, *parts, axis=rank - 1) if parts else x
        x = ops.to_host_order(x, rank, self.reads_channels_first)
        convolve = ops.convolve_transposed if self.spread else ops.convolve
        y = convolve(self, x, packed, addends[0] if self.bias else None)
        if self.residual:
            residual = ops.to_host_order(addends[-1], rank, self.writes_channels_first)
            y = ops.apply("add", y, residual)
        if self.activation == "leaky-relu":
            y = ops.leaky_relu(y, self.slope)
        elif self.activation == "clip":
            y = ops.clip(y, self.low, self.high)
        else:
            y = ops.activate(self.activation, y)
        return ops.from_host_order(y, rank, self.writes_channels_first)

    @classmethod
    def from_fields(cls, fields: Mapping[str, str], /, **given: Any) -> Self:
        if "transposed" not in fields:
            return super().from_fields(fields, window=Window.from_fields(fields))
        spread = Spread.from_fields(fields)
        filters = int(fields["filters"]) * spread.taps
        return super().from_fields(fields, window=spread.pointwise, filters=filters, spread=spread)
