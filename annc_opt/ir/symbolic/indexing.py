"""The many ops that take a block of a tensor, as one kind of description."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from annc_opt.ir import Node, Value
from annc_opt.ir.symbolic import sizes
from annc_opt.ir.symbolic.known import Known, Unknowable, fixed, from_front
from annc_opt.ir.symbolic.sizes import Size

KINDS = ("slice", "strided_slice", "block", "split", "unstack", "gather")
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
    """Which part of its producer's first operand a value is."""
    node = value.producer
    assert node
    shape = known.shape(node.operands[0])
    every = tuple(range(len(shape)))
    if node.kind == "strided_slice":
        return _strided(node, shape, known)
    if node.kind == "slice":
        return Block(_sliced(node, shape, known), every)
    if node.kind == "block":
        starts, counts = known.sizes(node.attrs["starts"]), known.sizes(node.attrs["counts"])
        cuts = [
            Cut(start, size - start if count == -1 else count if sizes.is_natural(count) else None)
            for size, start, count in zip(shape, starts, counts, strict=True)
        ]
        return Block(dict(enumerate(cuts)), every)

    [axis] = known.integers(node.attrs["axis"])
    axis, position = from_front(axis, len(shape)), list(node.outputs).index(value)
    if node.kind == "split":
        counts = _split_sizes(node, shape[axis], known)
        return Block({axis: Cut(sizes.total(counts[:position]), counts[position])}, every)
    if node.kind == "gather":
        if known.shape(node.operands[1]):
            raise Unknowable
        [position] = known.integers(node.operands[1])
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


def _sliced(node: Node, shape: sizes.Shape, known: Known) -> dict[int, Cut]:
    starts, stops = known.sizes(node.attrs["starts"]), known.sizes(node.attrs["stops"])
    axes = known.integers(node.attrs["axes"] or range(len(starts)))
    steps = known.integers(node.attrs["steps"] or [1] * len(starts))
    return {
        from_front(axis, len(shape)): _between(start, stop, step, shape[axis])
        for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True)
    }


def _strided(node: Node, shape: sizes.Shape, known: Known) -> Block:
    """TensorFlow's form of `x[...]`: bit i of each mask says what entry i of the index is."""
    starts, stops = known.sizes(node.attrs["starts"]), known.sizes(node.attrs["stops"])
    steps = known.integers(node.attrs["steps"])

    def is_a(mask: str, entry: int) -> bool:
        return bool(node.attrs[mask] >> entry & 1)

    named = sum(not (is_a("ellipsis", i) or is_a("new_axis", i)) for i in range(len(steps)))
    cuts: dict[int, Cut] = {}
    axes: list[int | None] = []
    remaining = iter(range(len(shape)))
    for entry, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        if is_a("ellipsis", entry):
            axes += itertools.islice(remaining, len(shape) - named)
        elif is_a("new_axis", entry):
            axes.append(None)
        elif (axis := next(remaining, None)) is None:
            raise Unknowable
        elif is_a("shrink_axis", entry):
            cuts[axis] = Cut(None, 1) if is_a("begin", entry) else _one(start, shape[axis])
        else:
            first, last = (
                None if is_a("begin", entry) else start,
                None if is_a("end", entry) else stop,
            )
            cuts[axis] = _between(first, last, step, shape[axis])
            axes.append(axis)
    return Block(cuts, (*axes, *remaining))


def _split_sizes(node: Node, size: Size, known: Known) -> sizes.Shape:
    if node.attrs["sizes"]:
        given = known.sizes(node.attrs["sizes"])
        rest = size - sizes.total(given) - 1
        if not all(each == -1 or sizes.is_natural(each) for each in given):
            raise Unknowable
        return tuple(rest if each == -1 else each for each in given)
    count = node.attrs["count"]
    most = known.equations.quotient(size, count) or -(-fixed(size) // count)
    return (*[most] * (count - 1), size - most * (count - 1))
