"""Follows how axes are split, merged, permuted, sliced and repeated.

All of these only change which element of a source tensor is found at each index. So any chain of
them is described by strides into that source, and two spellings of one move get equal strides.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from annc_opt.ir.symbolic.equations import Equations
from annc_opt.ir.symbolic.sizes import Shape, Size, product


class Run(NamedTuple):
    """`size` elements that lie `stride` apart in the source. A stride of 0 repeats one element."""

    size: Size
    stride: Size


# An axis that was merged from several keeps their runs, outermost first. One of size 1 has none.
Axis = tuple[Run, ...]


@dataclass(frozen=True)
class Strided:
    """A tensor as a selection from a source. A move that has no such form gives None."""

    equations: Equations
    axes: tuple[Axis, ...]
    offset: Size = 0

    @staticmethod
    def whole(shape: Shape, equations: Equations) -> Strided:
        shape = tuple(map(equations.simplify, shape))
        runs = [Run(size, product(shape[axis + 1 :])) for axis, size in enumerate(shape)]
        return Strided(equations, tuple(() if run.size == 1 else (run,) for run in runs))

    @property
    def shape(self) -> Shape:
        return tuple(product(run.size for run in axis) for axis in self.axes)

    @property
    def is_in_order(self) -> bool:
        """Whether its elements follow each other in the source as they do here."""
        runs = self._joined(run for axis in self.axes for run in axis)
        return not runs or (len(runs) == 1 and runs[0].stride == 1)

    def stride(self, axis: int) -> Size | None:
        """The step along an axis, if that is even. It is 0 for an axis of size 1."""
        runs = self._joined(self.axes[axis])
        return None if len(runs) > 1 else runs[0].stride if runs else 0

    def transposed(self, order: Sequence[int]) -> Strided:
        return replace(self, axes=tuple(self.axes[axis] for axis in order))

    def reshaped(self, shape: Shape) -> Strided | None:
        runs = self._joined(run for axis in self.axes for run in axis)
        axes = []
        for size in map(self.equations.simplify, reversed(shape)):
            if (axis := self._take(runs, size)) is None:
                return None
            axes.append(axis)
        return None if runs else replace(self, axes=tuple(reversed(axes)))

    def sliced(self, axis: int, start: int, count: int, step: int) -> Strided | None:
        if (stride := self.stride(axis)) is None:
            return None
        moved = self._with(axis, () if count == 1 else (Run(count, stride * step),))
        return replace(moved, offset=self.offset + start * stride)

    def repeated(self, axis: int, times: Size) -> Strided:
        """With the whole axis laid end to end so many times."""
        return self if times == 1 else self._with(axis, (Run(times, 0), *self.axes[axis]))

    def expanded(self, shape: Shape) -> Strided | None:
        """Broadcast to a shape. An axis that may or may not have size 1 gives None."""
        x = replace(self, axes=((),) * (len(shape) - len(self.axes)) + self.axes)
        for axis, (size, wanted) in enumerate(zip(x.shape, shape, strict=True)):
            if size == 1:
                x = x.repeated(axis, wanted)
            elif not self.equations.same(size, wanted):
                return None
        return x

    def without_repeats(self, axis: int) -> tuple[Strided, Size]:
        """Undoes the repeating of each element along the axis, and says how often that was."""
        runs = self._joined(self.axes[axis])
        if runs and runs[-1].stride == 0:
            return self._with(axis, tuple(runs[:-1])), runs[-1].size
        return self, 1

    def _with(self, axis: int, runs: Axis) -> Strided:
        return replace(self, axes=(*self.axes[:axis], runs, *self.axes[axis + 1 :]))

    def _joined(self, runs: Iterable[Run]) -> list[Run]:
        """With each run that carries on where the next one ends made one with it."""
        joined: list[Run] = []
        for run in runs:
            if joined and self.equations.same(joined[-1].stride, run.size * run.stride):
                joined[-1] = Run(joined[-1].size * run.size, run.stride)
            else:
                joined.append(run)
        return joined

    def _take(self, runs: list[Run], size: Size) -> Axis | None:
        """Removes an axis of this size from the inner end of the runs."""
        taken: list[Run] = []
        while size != 1:
            if not runs:
                return None
            run = runs.pop()
            if (wanted := self.equations.quotient(size, run.size)) is not None:
                taken.append(run)
                size = wanted
            elif (left := self.equations.quotient(run.size, size)) is not None:
                taken.append(Run(size, run.stride))
                runs.append(Run(left, run.stride * size))
                size = 1
            else:
                return None
        return tuple(reversed(taken))
