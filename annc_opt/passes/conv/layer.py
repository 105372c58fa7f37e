"""A convolution that can be packed, and the call that replaces it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from annc_opt.findings import Product
from annc_opt.ir import Call, Packed, Shape, Term, Value
from annc_opt.passes.matmul.fused import Fused
from kpgemm.shared.format import Format
from kpgemm.shared.ops.conv import Conv
from kpgemm.shared.ops.window import Window

KIND = "convolution"
_PANEL = 16


@dataclass(frozen=True, kw_only=True, slots=True)
class Layer(Fused):
    """Its weight is the filter as a matrix: a row for each position and channel of the window."""

    x: Value
    window: Window
    channels: int
    groups: int
    is_channels_first: bool  # as the graph has its images
    slope: float = 0.0  # of a leaky ReLU
    bounds: tuple[float, float] = (0.0, 0.0)  # of a clip
    sides: Shape = ()  # a guess at those of its output, or of a transposed layer's input
    # How the filter is stored if a lossy precision is asked for, or why it stays float32.
    lossy: Mapping[str, Format | str] = field(default_factory=dict, compare=False)
    # Set where the graph is channels-first, but the layer has taken in a transpose on that side.
    x_is_last: bool = False
    result_is_last: bool = False
    # How the call reads and writes, which its region decides.
    parts: tuple[tuple[Value, int], ...] = ()  # that x is joined from, and their channels
    reads_channels_first: bool = False
    writes_channels_first: bool = False

    @property
    def rank(self) -> int:
        return self.window.rank + 2

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.channels > 1

    @property
    def op(self) -> Conv:
        """In float32."""
        return Conv(
            window=self.window,
            channels=self.channels,
            filters=self.n,
            groups=self.groups,
            reads_channels_first=self.reads_channels_first,
            writes_channels_first=self.writes_channels_first,
            bias=self.bias is not None,
            residual=self.residual is not None,
            activation=self.activation,
            slope=self.slope,
            low=self.bounds[0],
            high=self.bounds[1],
            parts=tuple(count for _, count in self.parts),
        )

    def takes_residual(self) -> bool:
        """The call is fast only on a residual of its own shape, and needs one of its own rank."""
        add = self.result.sole_reader
        if self.residual or add is None:
            return False
        (other,) = (each for each in add.operands if each is not self.result)
        if other.shape is None or len(other.shape) != self.rank or other.is_fixed:
            return False
        own = self.result.shape or (None,) * self.rank
        return all((a == 1) == (b == 1) for a, b in zip(own[1:], other.shape[1:], strict=False))

    def in_precision(self, precision: str) -> Conv:
        """The op that runs if this precision is asked for."""
        stored = self.lossy.get(precision)
        return self.op.stored_as(stored) if isinstance(stored, Format) else self.op

    def describe(self) -> Product:
        return replace(
            Fused.describe(self),
            kind=KIND,
            panel=_PANEL,
            unavailable={mode: each for mode, each in self.lossy.items() if isinstance(each, str)},
            op=self.op,
            sides=self.sides,
            formats={mode: each for mode, each in self.lossy.items() if isinstance(each, Format)},
        )

    def call(self, product: Product, x: Sequence[Term], residual: Term | None) -> Term:
        """`product` is what `describe` returned, and `x` the image or its parts.

        The residual is laid out like the result.
        """

        def op(stored: Format) -> Conv:
            return self.op.stored_as(stored)

        operands = (x[0], Packed(self.weight, product), self.flat_bias(), residual, *x[1:])
        return Call(self.name, op, tuple(filter(None, operands)), self.ranks)
