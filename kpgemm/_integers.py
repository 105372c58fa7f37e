"""The parts of an integer weight, for the stock ops that unpack it."""

from __future__ import annotations

import math
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kpgemm import _native
from kpgemm._format import Format

ROTATED = 64  # int8 multiplies each block of this many rows by a Hadamard matrix
PANEL = 16


class Segments(NamedTuple):
    """Each holds its panels, its scales' mantissas, their exponents, and a rest for kernels."""

    total: int  # in the whole stack
    depth: int  # of each, with padding
    columns: int
    size: int
    group: int  # the values of k that lie together in a panel

    @property
    def parts(self) -> tuple[int, int, int, int]:
        panels, scales = self.depth * self.columns, self.columns + self.depth
        return panels, scales, scales, self.size - panels - 2 * scales

    @property
    def panels_shape(self) -> tuple[int, ...]:
        """Its axes in the order 0, 2, 4, 1, 3 give (total, depth, columns)."""
        return self.total, self.columns // PANEL, self.depth // self.group, PANEL, self.group


def segments(stored: Format) -> Segments:
    count, depth, columns = _native.integer_segments(stored.native)
    size, group = stored.matrix_size // count, 4 // stored.dtype.itemsize
    return Segments(math.prod(stored.stack) * count, depth, columns, size, group)


def padded_shape(stored: Format) -> tuple[int, ...]:
    count, depth, columns = _native.integer_segments(stored.native)
    return *stored.stack, count * depth, columns


def hadamard_factors() -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Two small arrays whose product, reshaped, is Sylvester's matrix of order 64."""
    eight = np.asarray(reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 3), np.float32)
    return eight.reshape(8, 1, 8, 1), eight.reshape(1, 8, 1, 8)
