"""Tensors that only count positions, from which causal masks and sliding windows are made."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from annc_opt.ir import Meaning, Node, Value, ops
from annc_opt.ir.symbolic import items, sizes
from annc_opt.ir.symbolic.known import Known, Unknowable, from_front
from annc_opt.ir.symbolic.sizes import Size
from annc_opt.ir.symbolic.strides import Strided
from annc_opt.passes.transformer import walking

# For each comparison of a with b: (sign, margin), such that it means sign * (a - b) >= margin.
COMPARISONS: dict[type[Meaning], tuple[int, int]] = {
    ops.GreaterEqual: (1, 0),
    ops.Greater: (1, 1),
    ops.LessEqual: (-1, 0),
    ops.Less: (-1, 1),
}
_EXACT_TYPES = ("int32", "int64", "float32")
_MAX_DEPTH = 12


class Slope(NamedTuple):
    step: int
    length: Size  # if this is 1 when the graph runs, broadcasting repeats position 0


@dataclass(frozen=True)
class Ramp:
    """offset + the sum of step * position over some axes, which are counted from the end."""

    offset: Size
    slopes: Mapping[int, Slope] = field(default_factory=dict)

    def plus(self, other: Ramp, sign: int = 1) -> Ramp:
        if self.slopes.keys() & other.slopes.keys():
            raise Unknowable
        added = {axis: Slope(sign * step, length) for axis, (step, length) in other.slopes.items()}
        return Ramp(self.offset + sign * other.offset, {**self.slopes, **added})

    def on_axes(self, moves: Mapping[int, int]) -> Ramp:
        return Ramp(self.offset, {moves[axis]: slope for axis, slope in self.slopes.items()})

    @property
    def opposite(self) -> Ramp:
        """The ramp that is negative exactly where this one is not."""
        return Ramp(-1).plus(self, -1)

    @property
    def is_never_negative(self) -> bool:
        return sizes.is_natural(self.offset) and all(s.step > 0 for s in self.slopes.values())


def along(axis: int, length: Size, offset: Size = 0) -> Ramp:
    return Ramp(offset, {} if length == 1 else {axis: Slope(1, length)})


def kept_axes(value: Value, known: Known) -> dict[int, int]:
    """Where each axis that is not 1 goes, if the producer changes nothing else."""
    node = value.producer
    assert node
    if not node.is_a(ops.Reshaping, ops.Slice, ops.StridedSlice):
        raise Unknowable
    old, new = (
        {axis - len(shape): size for axis, size in enumerate(shape) if size != 1}
        for shape in map(known.shape, (node.operands[0], value))
    )
    whole = Strided.whole(known.shape(node.operands[0]), known.equations)
    if not known.same([*old.values()], [*new.values()]) or not walking.moved(whole, value, known):
        raise Unknowable
    return dict(zip(old, new, strict=True))


def compared(node: Node, known: Known) -> list[Ramp]:
    """The ramps that are all 0 or more where a comparison holds. |x| <= y needs two."""
    sign, margin = COMPARISONS[type(node.meaning)]
    larger, smaller = node.operands[::sign]
    absolute = walking.made_by(smaller, known, ops.Abs)
    room = Ramp(-margin).plus(_ramp(larger, known, _MAX_DEPTH))
    inner = _ramp(absolute.operands[0] if absolute else smaller, known, _MAX_DEPTH)
    return [room.plus(inner, -1), *([room.plus(inner)] if absolute else [])]


def of_triangle(op: ops.Triangle, known: Known) -> Ramp:
    """The ramp that is 0 or more where a `triangle` op keeps its operand."""
    *_, rows, columns = known.shape(op.operands[0])
    [diagonal] = known.sizes(op.diagonal)
    lower = along(-2, rows, diagonal).plus(along(-1, columns), -1)
    return Ramp(0).plus(lower, -1) if op.upper else lower


def _ramp(value: Value, known: Known, depth: int) -> Ramp:
    shape, node = known.shape(value), value.producer
    if known.dtype(value) not in _EXACT_TYPES or not depth:
        raise Unknowable
    if sizes.product(shape) == 1:
        return Ramp(_whole_number(value, known))
    if node is None:
        raise Unknowable
    if node.is_a(ops.Range) and _whole_number(node.operands[2], known) == 1:
        return along(-1, shape[0], _whole_number(node.operands[0], known))
    if node.is_a(ops.CumSum) and _is_ones(node.operands[0], known):
        axis = from_front(known.integers(node.expect(ops.CumSum).axis)[0], len(shape))
        return along(axis - len(shape), shape[axis], 1)
    if node.is_a(ops.Add, ops.Sub):
        a, b = (_ramp(each, known, depth - 1) for each in node.operands)
        return a.plus(b, 1 if node.is_a(ops.Add) else -1)
    if node.is_a(ops.Cast, ops.Expand):
        return _ramp(node.operands[0], known, depth - 1)
    moves = kept_axes(value, known)
    return _ramp(node.operands[0], known, depth - 1).on_axes(moves)


def _whole_number(value: Value, known: Known) -> Size:
    number = known.scalar(value)
    return int(number) if number is not None and number.is_integer() else known.sizes(value)[0]


def _is_ones(value: Value, known: Known) -> bool:
    node = walking.made_by(value, known, ops.Fill)
    return bool(node and items.filling(node.expect(ops.Fill), known) == 1)
