"""A packed matrix, and the ways into and out of one."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kpgemm import _native
from kpgemm.shared import limits, packing
from kpgemm.shared.arrays import aligned_empty, as_float32
from kpgemm.shared.format import ACTIVATIONS, Format
from kpgemm.shared.ops.matmul import Op
from kpgemm.shared.ops.tags import compiled


class _Ops(dict[tuple[bool, str | None], "_native.OpHandle"]):
    """A weight's products, by whether there is a bias and by activation. Each is parsed once."""

    def __init__(self, format: Format) -> None:
        self._format = format

    def __missing__(self, key: tuple[bool, str | None]) -> _native.OpHandle:
        bias, activation = key
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {ACTIVATIONS}, not {activation!r}")
        op = self[key] = compiled(Op(self._format, bias=bias, activation=activation).tags)
        return op


class PackedMatrix:
    """A weight in one of KPGEMM's layouts. `pack_rhs` and `pack_lhs` make one."""

    __slots__ = ("_data", "_format", "_is_left", "_ops")
    # Makes `array @ packed` come to __rmatmul__.
    __array_ufunc__ = None

    def __init__(self, data: NDArray[Any], format: Format) -> None:
        self._data = data
        self._format = format
        self._is_left = format.is_left
        self._ops = _Ops(format)

    @property
    def data(self) -> NDArray[Any]:
        """The flat packed values."""
        return self._data

    @property
    def shape(self) -> tuple[int, ...]:
        """The plain matrix's shape."""
        return self._format.shape

    @property
    def layout(self) -> str:
        return self._format.layout

    @property
    def precision(self) -> str:
        return self._format.precision

    def __repr__(self) -> str:
        return (
            f"PackedMatrix(shape={self.shape}, layout={self.layout!r}, "
            f"precision={self.precision!r})"
        )

    def __reduce__(self) -> tuple[object, ...]:
        stored = self._format
        return _restore, (self._data, stored.layout, stored.k, stored.n, stored.precision)

    def __matmul__(self, x: ArrayLike) -> NDArray[np.float32]:
        return matmul(self, x)

    def __rmatmul__(self, x: ArrayLike) -> NDArray[np.float32]:
        return matmul(x, self)


def _restore(data: NDArray[Any], layout: str, k: int, n: int, precision: str) -> PackedMatrix:
    aligned = aligned_empty(data.size, data.dtype)
    aligned[:] = data
    return PackedMatrix(aligned, Format(layout, k, n, precision))


def pack_rhs(w: ArrayLike, panel: int = 4, precision: str = "f32") -> PackedMatrix:
    """Pack the (k, n) right operand of `x @ w`. Lossy precisions always use 16-wide panels.

    A weight that the precision would hold badly stays float32, as it does in annc-opt.
    """
    if panel not in (4, 16):
        raise ValueError(f"panel must be 4 or 16, not {panel!r}")
    w = _as_matrix(w)
    k, n = w.shape
    format = Format("kn4" if panel == 4 and precision == "f32" else "kn16", k, n, precision)
    data = packing.pack(w, format)  # which raises for a weight that overflows
    if reason := limits.objection(w, precision):
        warnings.warn(f"kept in f32, not {precision}: {reason}", RuntimeWarning, stacklevel=2)
        return pack_rhs(w, panel)
    return PackedMatrix(data, format)


def pack_lhs(w: ArrayLike) -> PackedMatrix:
    """Pack the (m, k) left operand of `w @ x`."""
    w = _as_matrix(w)
    rows, k = w.shape
    format = Format("k4m4", k, rows)
    return PackedMatrix(packing.pack(w, format), format)


def unpack(packed: PackedMatrix) -> NDArray[np.float32]:
    """The plain matrix: bit for bit the one packed, unless the precision rounded it."""
    if not isinstance(packed, PackedMatrix):
        raise TypeError("unpack takes the result of pack_rhs or pack_lhs")
    return packing.unpack(packed._data, packed._format)


def _as_matrix(w: ArrayLike) -> NDArray[np.float32]:
    matrix = as_float32(w, "the weight")
    if matrix.ndim != 2:
        raise ValueError(f"the weight must be 2-D, not of shape {matrix.shape}")
    return matrix


def matmul(
    a: ArrayLike | PackedMatrix,
    b: ArrayLike | PackedMatrix,
    bias: ArrayLike | None = None,
    activation: str | None = None,
    out: NDArray[np.float32] | None = None,
    threads: int | None = None,
) -> NDArray[np.float32]:
    """activation(a @ b + bias), where `b` comes from `pack_rhs` or `a` from `pack_lhs`.

    The other operand has any rank from 1, as in numpy.matmul. The bias holds one value for each
    output feature: each column of a right weight, each row of a left one.
    """
    if type(b) is PackedMatrix and not b._is_left:
        x, packed = a, b
    elif type(a) is PackedMatrix and a._is_left:
        x, packed = b, a
    else:
        raise TypeError("matmul takes (x, pack_rhs(w)) or (pack_lhs(w), x)")
    op = packed._ops[bias is not None, activation]
    if threads is None:
        threads = 0
    elif type(threads) is not int or threads < 1:
        threads = _thread_count(threads)
    try:
        if type(x) is np.ndarray and bias is None:
            return _native.run(op, out, threads, x, packed._data)
        if type(x) is np.ndarray and type(bias) is np.ndarray:
            return _native.run(op, out, threads, x, packed._data, bias)
    except (ValueError, TypeError, BufferError):
        pass  # An array needs a copy, or else the slow way finds the fault again.
    return _matmul_with_copies(packed, x, bias, op, out, threads)


def _thread_count(threads: object) -> int:
    if not isinstance(threads, int | np.integer) or threads < 1:
        raise ValueError(f"threads must be a positive integer, not {threads!r}")
    return int(threads)


def _matmul_with_copies(
    packed: PackedMatrix,
    x: ArrayLike | PackedMatrix,
    bias: ArrayLike | None,
    op: _native.OpHandle,
    out: NDArray[np.float32] | None,
    threads: int,
) -> NDArray[np.float32]:
    """For arrays that are strided, unaligned, of another type, or overlapping."""
    if isinstance(x, PackedMatrix):
        raise TypeError("only one operand may be packed")
    x = as_float32(x, "the input", dense=True)
    if bias is not None:
        bias = as_float32(bias, "the bias", dense=True)
        n = packed._format.n
        if bias.shape not in ((n,), (n, 1) if packed._is_left else (1, n)):
            raise ValueError(f"the bias must have shape ({n},), not {bias.shape}")
        bias = bias.reshape(n)
    if out is not None and (not isinstance(out, np.ndarray) or out.dtype != np.float32):
        raise TypeError("out must be a float32 array")
    y = _native.run(op, None, threads, x, packed._data, *(() if bias is None else (bias,)))
    if out is None:
        return y
    if out.shape != y.shape:
        raise ValueError(f"out must have shape {y.shape}, not {out.shape}")
    out[...] = y
    return out
