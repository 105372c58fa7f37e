"""The stock ops that turn a packed weight back into a plain one.

A host that folds these ops into constants copies the weight for each of them. So there are as few
as possible, and a pause lets the host free the earlier copies. The first op always has a pause.
"""

from __future__ import annotations

import math
from functools import reduce
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np

from kpgemm import _native
from kpgemm.shared.format import Format

if TYPE_CHECKING:
    from kpgemm.shared.ops.algebra import Algebra

V = TypeVar("V")

_ROTATED = 64  # int8 multiplies each block of this many rows by a Hadamard matrix


class Same(int):
    """A size in a reshape that its axis has already.

    ONNX writes it as 0, so ops that differ in it share a body without passing it.
    """


class Pauses(Generic[V]):
    """The pauses of one weight. These do nothing, and a format that needs them has a subclass."""

    def __init__(self, ops: Algebra[V]) -> None:
        self._ops = ops

    def __call__(self, value: V) -> V:
        """A copy of a float32 value, after a pause. So give it an op's small operand."""
        return value

    def reshape(self, value: V, shape: tuple[int, ...]) -> V:
        """A pause and then a reshape, for a value of any type."""
        return self._ops.reshape_to(value, shape)


def unpacked(ops: Algebra[V], stored: Format, packed: V, pause: Pauses[V]) -> V:
    """The weight as float32, of `stored.shape`."""
    if stored.is_integer:
        return _dequantized(ops, stored, packed, pause)
    plain = _arranged(ops, stored, packed, pause)
    return plain if stored.element == "float32" else ops.widen(plain, stored.element, pause)


def _arranged(ops: Algebra[V], stored: Format, flat: V, pause: Pauses[V]) -> V:
    """Unpacks floating-point panels. For a stack, each step has one more axis in front."""
    axis, k, values = int(bool(stored.stack)), stored.k, stored.k * stored.n
    matrices = (math.prod(stored.stack),) * axis
    same = tuple(map(Same, matrices))
    # From (panels, k, width), bring the panels next to their rows or columns.
    order = (*range(axis), *(axis + e for e in ((0, 2, 1) if stored.is_left else (1, 0, 2))))
    if stored.matrix_size > values:
        flat = pause.reshape(flat, (*matrices, -1))
        flat, _ = ops.split(flat, axis, (values, stored.matrix_size - values))
    runs = stored.panel_runs()
    if len(runs) == 1:
        panels = pause.reshape(flat, (*matrices, -1, k, runs[0].width))
        return pause.reshape(ops.transpose(panels, order), stored.shape)

    rows, parts = (*matrices, -1, k), list[V]()
    pieces = ops.split(pause.reshape(flat, rows), axis, tuple(r.panels * r.width for r in runs))
    shape = rows if stored.is_left else (*same, Same(k), -1)
    for run, piece in zip(runs, pieces, strict=True):
        reshape = ops.reshape_to if parts else pause.reshape  # the later runs are a few columns
        part = ops.transpose(reshape(piece, (*same, -1, Same(k), run.width)), order)
        parts.append(reshape(part, shape))
    plain = ops.concat(*parts, axis=axis + (not stored.is_left))
    return pause.reshape(plain, stored.shape) if stored.stack else plain


def _dequantized(ops: Algebra[V], stored: Format, packed: V, pause: Pauses[V]) -> V:
    """A matrix is `count` segments of `depth` rows and `columns` columns, padding included.

    Each holds its panels, its scales' mantissas, their exponents, and a rest for the kernels.
    """
    count, depth, columns = _native.integer_segments(stored.native)
    total, size = math.prod(stored.stack) * count, stored.matrix_size // count
    parts = depth * columns, columns + depth, columns + depth
    values = pause.reshape(packed, (total, size))
    panels, mantissas, exponents, _ = ops.split(values, 1, (*parts, size - sum(parts)))
    powers = ops.apply("pow", ops.floats(2), ops.cast(exponents, "float32"))
    scales = ops.apply("mul", ops.cast(mantissas, "float32"), powers)
    of_columns, of_rows = ops.split(scales, 1, (columns, depth))
    width, group = stored.panel_width, 4 // stored.dtype.itemsize  # a group of rows lies together
    w = ops.reshape_to(panels, (total, columns // width, depth // group, width, group))
    w = ops.transpose(w, (0, 2, 4, 1, 3))

    stack, rows = stored.stack, count * depth
    if stored.precision == "int8":
        w = _rotated(ops, w, of_rows, (total, depth, columns), pause)
        outer: tuple[int, ...] = (total, 1)
        rows += -rows % _ROTATED
    else:
        outer = stack if rows == depth else (total,)
        w = ops.cast(pause.reshape(w, (*outer, depth, columns)), "float32")
        w = ops.apply("mul", w, pause.reshape(of_rows, (*outer, depth, 1)))
    w = ops.apply("mul", w, pause.reshape(of_columns, (*outer, 1, columns)))
    padded = (*stack, rows, columns)
    if (outer, rows) != (stack, depth) or stored.precision == "int8":
        w = pause.reshape(w, padded)
    return w if padded == stored.shape else ops.corner(w, stored.shape)


def _rotated(ops: Algebra[V], w: V, of_rows: V, shape: tuple[int, ...], pause: Pauses[V]) -> V:
    """Undoes int8's rotation and scales the rows. The result is (segments, blocks, 64, columns).

    A short last block, which only a matrix of one segment has, is padded with zeros: the smaller
    Hadamard matrix is a corner of the whole one.
    """
    total, depth, columns = shape
    missing = -depth % _ROTATED
    blocks = (total, (depth + missing) // _ROTATED, _ROTATED)
    if missing:
        w = ops.cast(pause.reshape(w, shape), "float32")
        w = pause.reshape(ops.pad_zeros(w, (0, 0, 0, 0, missing, 0)), (*blocks, columns))
        of_rows = ops.pad_zeros(of_rows, (0, 0, 0, missing))
    else:
        w = ops.cast(pause.reshape(w, (*blocks, columns)), "float32")
    # Sylvester's matrix of order 64 is stored as the product of two of order 8.
    eight = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 3)
    factors = (ops.floats(eight.reshape(each)) for each in ((8, 1, 8, 1), (1, 8, 1, 8)))
    hadamard = ops.reshape_to(ops.apply("mul", *factors), (_ROTATED, _ROTATED))
    return ops.matmul(ops.apply("mul", pause.reshape(of_rows, (*blocks, 1)), hadamard), w)
