"""The many ops that take a block of a tensor, as one kind of description."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from annc_opt.ir import Value, ops
from annc_opt.ir.symbolic import sizes
from annc_opt.ir.symbolic.known import Known, Unknowable, fixed, from_front
from annc_opt.ir.symbolic.sizes import Size

_END = 2**31 - 1  # exporters write "to the end" as this or more


class Cut(NamedTuple):
    """`length` elements of an axis. None stands for a number that has no formula."""

    start: Size | None
    length: Size | None
    step: int = 1


@dataclass(frozen=True)
class Block:
    cuts: dict[int, Cut]  # by axis
    # The axes of the result: each is an axis of the input, or None for a new one of size 1.
    axes: tuple[int | None, ...]


def block_of(value: Value, known: Known) -> Block:
    """Which part of its producer's first operand a value is. Unknowable for any other op."""
    node = value.producer
    if not (node and (op := node.means(ops.Indexing))):
        raise Unknowable
    shape = known.shape(op.operands[0])
    every = tuple(range(len(shape)))
    if isinstance(op, ops.StridedSlice):
        return _strided(op, shape, known)
    if isinstance(op, ops.Slice):
        return Block(_sliced(op, shape, known), every)
    if isinstance(op, ops.CountedSlice):
        starts, counts = known.sizes(op.starts), known.sizes(op.counts)
        cuts = [
            Cut(start, size - start if count == -1 else count if sizes.is_natural(count) else None)
            for size, start, count in zip(shape, starts, counts, strict=True)
        ]
        return Block(dict(enumerate(cuts)), every)

    assert isinstance(op, ops.Split | ops.Gather | ops.Unstack)
    [axis] = known.integers(op.axis)
    axis, position = from_front(axis, len(shape)), list(node.outputs).index(value)
    if isinstance(op, ops.Split):
        counts = _split_sizes(op, shape[axis], known)
        return Block({axis: Cut(sizes.total(counts[:position]), counts[position])}, every)
    if isinstance(op, ops.Gather):
        if known.shape(op.operands[1]):
            raise Unknowable
        [position] = known.integers(op.operands[1])
    return Block({axis: _one(position, shape[axis])}, every[:axis] + every[axis + 1 :])


def _one(position: Size, size: Size) -> Cut:
    if isinstance(position, int):
        return Cut(size + position if position < 0 else position, 1)
    return Cut(None, 1)


def _between(start: Size | None, stop: Size | None, step: int, size: Size) -> Cut:
    """As in Python, but a step backwards is not followed: the hosts clamp it differently."""
    if step <= 0:
        return Cut(None, None)
    if isinstance(size, int) and isinstance(start, int | None) and isinstance(stop, int | None):
        taken = range(size)[start:stop:step]
        return Cut(taken.start, len(taken), step)
    if stop is None or (isinstance(stop, int) and stop >= _END):
        stop = size
    start = start or 0
    if step != 1 or not (sizes.is_natural(start) and sizes.is_natural(stop)):
        return Cut(None, None)
    count = sizes.least([stop, size]) - start
    return Cut(start, count) if sizes.is_natural(count) else Cut(None, None)


def _sliced(op: ops.Slice, shape: sizes.Shape, known: Known) -> dict[int, Cut]:
    starts, stops = known.sizes(op.starts), known.sizes(op.stops)
    axes = known.integers(op.axes or tuple(range(len(starts))))
    steps = known.integers(op.steps or [1] * len(starts))
    return {
        from_front(axis, len(shape)): _between(start, stop, step, shape[axis])
        for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True)
    }


def _strided(op: ops.StridedSlice, shape: sizes.Shape, known: Known) -> Block:
    starts, stops = known.sizes(op.starts), known.sizes(op.stops)
    steps = known.integers(op.steps)

    def is_a(mask: int, entry: int) -> bool:
        return bool(mask >> entry & 1)

    named = sum(
        not (is_a(op.ellipsis_mask, i) or is_a(op.new_axis_mask, i)) for i in range(len(steps))
    )
    cuts: dict[int, Cut] = {}
    axes: list[int | None] = []
    remaining = iter(range(len(shape)))
    for entry, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        if is_a(op.ellipsis_mask, entry):
            axes += itertools.islice(remaining, len(shape) - named)
        elif is_a(op.new_axis_mask, entry):
            axes.append(None)
        elif (axis := next(remaining, None)) is None:
            raise Unknowable
        elif is_a(op.shrink_axis_mask, entry):
            cuts[axis] = Cut(None, 1) if is_a(op.begin_mask, entry) else _one(start, shape[axis])
        else:
            first, last = (
                None if is_a(op.begin_mask, entry) else start,
                None if is_a(op.end_mask, entry) else stop,
            )
            cuts[axis] = _between(first, last, step, shape[axis])
            axes.append(axis)
    return Block(cuts, (*axes, *remaining))


def _split_sizes(op: ops.Split, size: Size, known: Known) -> sizes.Shape:
    if op.sizes:
        given = known.sizes(op.sizes)
        rest = size - sizes.total(given) - 1
        if not all(each == -1 or sizes.is_natural(each) for each in given):
            raise Unknowable
        return tuple(rest if each == -1 else each for each in given)
    count = op.count
    most = known.equations.quotient(size, count) or -(-fixed(size) // count)
    return (*[most] * (count - 1), size - most * (count - 1))
