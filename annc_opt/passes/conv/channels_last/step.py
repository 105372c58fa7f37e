"""What each rule in this folder returns: an op's work, restated for channels-last images."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from annc_opt.ir import Node, Shape, Stock, Term, Value


class RegionRole(Enum):
    WINDOW = auto()  # one of our kernels, which is faster channels-last
    CARRIED = auto()  # the host's op, which works in either layout
    EXIT = auto()  # gives the old result itself, and so saves a conversion
    QUERY = auto()  # gives the old result itself, and reads only the shape


@dataclass(frozen=True, eq=False)
class RegionOp:
    """`build` takes the channels-last form of each input, and gives that of each output."""

    nodes: Sequence[Node]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    build: Callable[..., Sequence[Term]]
    role: RegionRole = RegionRole.CARRIED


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
