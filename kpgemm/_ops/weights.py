"""The stock ops that turn a packed weight back into a plain one.

A host that folds these ops into constants copies the weight for each of them. So there are as few
as possible, and a pause between two of them lets the host free the earlier copies.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import TYPE_CHECKING, Generic, TypeVar

from kpgemm import _integers
from kpgemm._format import Format
from kpgemm._integers import Segments

if TYPE_CHECKING:
    from kpgemm._ops.algebra import Algebra

V = TypeVar("V")


class Same(int):
    """A size in a reshape that its axis has already.

    ONNX writes it as 0, so ops that differ in it share a body without passing it.
    """


class Pauses(Generic[V]):
    """The pauses of one weight. These do nothing, and a format that needs them has a subclass."""

    def __init__(self, ops: Algebra[V]) -> None:
        self._ops = ops

    def __call__(self, value: V) -> V:
        """The same float32 value, after a pause."""
        return value

    def reshape(self, value: V, shape: tuple[int, ...]) -> V:
        """A pause and then a reshape, for a value of any type."""
        return self._ops.reshape_to(value, shape)


def unpacked(ops: Algebra[V], stored: Format, packed: V, pause: Pauses[V]) -> V:
    """The weight as float32, of `stored.shape`."""
    if stored.is_integer:
        return _dequantized(ops, stored, packed, pause)
    plain = (ops.panels or Panels([stored])).arranged(ops, stored, packed, pause)
    return plain if stored.element == "float32" else ops.widen(plain, stored.element, pause)


class Panels:
    """Unpacks floating-point panels. All of the formats get the same ops, with other sizes."""

    def __init__(self, formats: Collection[Format]) -> None:
        self._widths = sorted({r.width for f in formats for r in f.panel_runs()}, reverse=True)
        self._has_tail = any(stored.matrix_size > stored.k * stored.n for stored in formats)
        self._is_stacked = any(stored.stack for stored in formats)

    def arranged(self, ops: Algebra[V], stored: Format, flat: V, pause: Pauses[V]) -> V:
        """If any weight is a stack, each step has one more axis in front, for the matrices."""
        axis, k, values = int(self._is_stacked), stored.k, stored.k * stored.n
        matrices = (math.prod(stored.stack),) * axis
        same = tuple(map(Same, matrices))
        # From (panels, k, width), bring the panels next to their rows or columns.
        order = (*range(axis), *(axis + e for e in ((0, 2, 1) if stored.is_left else (1, 0, 2))))
        # Halves are moved before they are widened, which is small enough to need few pauses.
        at_once = Pauses(ops)
        wait = pause if stored.element == "float32" else at_once
        if self._has_tail:
            flat = ops.reshape_to(flat, (*matrices, -1)) if self._is_stacked else flat
            flat, _ = ops.split(flat, axis, (values, stored.matrix_size - values))
        if len(self._widths) == 1:
            panels = ops.reshape_to(flat, (*matrices, -1, k, *self._widths))
            return ops.reshape_to(wait(ops.transpose(wait(panels), order)), stored.shape)

        # A width that this weight lacks is an empty run.
        columns = {run.width: run.panels * run.width for run in stored.panel_runs()}
        sizes = tuple(columns.get(width, 0) for width in self._widths)
        rows, parts = (*matrices, -1, k), list[V]()
        runs = ops.split(ops.reshape_to(flat, rows), axis, sizes)
        shape = rows if stored.is_left else (*same, Same(k), -1)
        for width, run in zip(self._widths, runs, strict=True):
            later = at_once if parts else wait  # the first run has all but a few columns
            part = later(ops.reshape_to(later(run), (*same, -1, Same(k), width)))
            part = ops.transpose(part, order)
            parts.append(later((at_once if parts else pause).reshape(part, shape)))
        plain = ops.concat(*parts, axis=axis + (not stored.is_left))
        return ops.reshape_to(wait(plain), stored.shape) if self._is_stacked else plain


def _dequantized(ops: Algebra[V], stored: Format, packed: V, pause: Pauses[V]) -> V:
    shape = _integers.segments(stored)
    total, depth, columns = shape[:3]
    packed = ops.cast(packed, "float32") if ops.widens_integers_first else packed
    values = ops.reshape_to(packed, (total, shape.size))
    panels, mantissas, exponents, _ = ops.split(values, 1, shape.parts)
    powers = ops.apply("pow", ops.floats(2), _as_float(ops, exponents))
    scales = ops.apply("mul", _as_float(ops, mantissas), powers)
    of_columns, of_rows = ops.split(scales, 1, (columns, depth))
    w = ops.transpose(ops.reshape_to(panels, shape.panels_shape), (0, 2, 4, 1, 3))

    *stack, rows, _ = _integers.padded_shape(stored)
    if stored.precision == "int8":
        w = _rotated(ops, w, of_rows, shape, pause)
        outer = [total, 1]
        rows += -rows % _integers.ROTATED
    else:
        outer = stack if rows == depth else [total]
        w = _as_float(ops, pause.reshape(w, (*outer, depth, columns)))
        w = ops.apply("mul", pause(w), ops.reshape_to(of_rows, (*outer, depth, 1)))
    w = ops.apply("mul", pause(w), ops.reshape_to(of_columns, (*outer, 1, columns)))
    padded = (*stack, rows, columns)
    if (outer, rows) != (stack, depth) or stored.precision == "int8":
        w = ops.reshape_to(pause(w), padded)
    return w if padded == stored.shape else ops.corner(pause(w), stored.shape)


def _rotated(ops: Algebra[V], w: V, of_rows: V, shape: Segments, pause: Pauses[V]) -> V:
    """Undoes int8's rotation and scales the rows. The result is (segments, blocks, 64, columns).

    A short last block, which only a matrix of one segment has, is padded with zeros: the smaller
    Hadamard matrix is a corner of the whole one.
    """
    total, depth, columns = shape[:3]
    side = _integers.ROTATED
    missing = -depth % side
    blocks = (total, (depth + missing) // side, side)
    if missing:
        w = _as_float(ops, pause.reshape(w, (total, depth, columns)))
        w = ops.reshape_to(pause(ops.pad_zeros(w, (0, 0, 0, 0, missing, 0))), (*blocks, columns))
        of_rows = ops.pad_zeros(of_rows, (0, 0, 0, missing))
    else:
        w = _as_float(ops, pause.reshape(w, (*blocks, columns)))
    hadamard = ops.apply("mul", *map(ops.floats, _integers.hadamard_factors()))
    hadamard = ops.reshape_to(hadamard, (side, side))
    return ops.matmul(ops.apply("mul", ops.reshape_to(of_rows, (*blocks, 1)), hadamard), pause(w))


def _as_float(ops: Algebra[V], integers: V) -> V:
    return integers if ops.widens_integers_first else ops.cast(integers, "float32")
