"""What each rule in this folder returns: an op's work, restated for channels-last images."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from annc_opt.ir import Node, Shape, Stock, Term, Value, View
from annc_opt.ir.symbolic.inference import Inference
from annc_opt.ir.symbolic.known import Unknowable
from annc_opt.ir.symbolic.sizes import Size
from annc_opt.passes.context import Context
from annc_opt.passes.conv.formulas import Apply

RANKS = (3, 4)  # of a batch of images


class RegionRole(Enum):
    WINDOW = auto()  # one of our kernels, which is faster channels-last
    CARRIED = auto()  # the host's op or a formula, which work in either layout
    VIEW = auto()  # only gives its image another shape
    ENTRY = auto()  # its image is an old value that is channels-last already
    EXIT = auto()  # gives the old result itself, and so saves a conversion
    QUERY = auto()  # gives the old result itself, and reads only the shape


class Inlined(NamedTuple):
    """An op as part of a formula. `express` takes each input, as a term or as an `Apply`."""

    express: Callable[..., Apply]
    steps: int = 1  # at most
    needs_whole_inputs: bool = False  # so that they must be terms


@dataclass(frozen=True, eq=False)
class RegionOp:
    """`build` takes the channels-last form of each input, and gives that of each output.

    An op without one is always part of a formula.
    """

    nodes: Sequence[Node]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    build: Callable[..., Sequence[Term]] | None
    role: RegionRole = RegionRole.CARRIED
    inlined: Inlined | None = None
    rank: int | None = None  # of its outputs, where that is not its inputs'


@dataclass(frozen=True)
class Images:
    """The values of a graph that can be had channels-last, and what rules may ask about any."""

    view: View
    context: Context
    shapes: Inference
    ranks: dict[Value, int] = field(default_factory=dict)

    def __contains__(self, value: Value) -> bool:
        return value in self.ranks

    def are_free(self, *nodes: Node) -> bool:
        return all(map(self.context.is_free, nodes))

    def rank_of(self, value: Value | None) -> int | None:
        if value is None:
            return None
        return self.ranks.get(value) or value.rank or len(self._shape(value)) or None

    def channels(self, value: Value) -> int:
        """0 if they are not known. The format's own inference stops at computed sizes."""
        if value.shape and len(value.shape) > 1 and (count := value.shape[1]):
            return count
        shape = self.shapes.of(value.graph).recorded_shape(value) or ()
        return shape[1] if len(shape) > 1 and isinstance(shape[1], int) else 0

    def sizes(self, value: Value) -> Sequence[Size]:
        """The entries of a list of sizes, or none if not even their number is known."""
        with suppress(Unknowable):
            return self.shapes.of(value.graph).sizes(value)
        return ()

    def starts_with(self, value: Value, sizes: Sequence[Size]) -> bool:
        """Whether these are proved to be the first sizes of the value's shape."""
        return self.shapes.of(value.graph).same(self._shape(value)[: len(sizes)], sizes)

    def are_alike(self, a: Value, b: Value | None, axes: int) -> bool:
        """Whether both are proved to have the same sizes along so many first axes."""
        sizes = self._shape(b)[:axes] if b else ()
        return len(sizes) == axes and self.starts_with(a, sizes)

    def _shape(self, value: Value) -> Sequence[Size]:
        known = self.shapes.of(value.graph)
        return known.shape(value) if known.has_shape(value) else ()


def to_last(rank: int) -> Shape:
    """For each channels-last axis, the channels-first axis that it is."""
    return (0, *range(2, rank), 1)


def to_first(rank: int) -> Shape:
    """For each channels-first axis, the channels-last axis that it is."""
    return (0, rank - 1, *range(1, rank - 1))


def moved(axes: Sequence[int] | None, rank: int) -> Shape | None:
    """Where these channels-first axes lie channels-last. None unless they are known and valid."""
    if not axes or not all(-rank <= axis < rank for axis in axes):
        return None
    return tuple(to_first(rank)[axis] for axis in axes)


def transposed(x: Term, order: Sequence[int]) -> Term:
    return x if list(order) == sorted(order) else Stock("transpose", [x], {"perm": tuple(order)})
