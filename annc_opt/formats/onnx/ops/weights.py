"""The stock ops that turn a packed weight back into a plain one."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

import numpy as np
from onnx import TensorProto

from annc_opt.formats.onnx.ops.builder import Builder, Integers
from kpgemm import _integers
from kpgemm._format import Format

Shape = tuple[int, ...]


def unpacked(body: Builder, stored: Format, packed: str) -> str:
    """The weight as float32, of `stored.shape`."""
    if stored.is_integer:
        return _dequantized(body, stored, packed)
    panels = Panels([stored])
    return panels.add(body, widened(body, packed, stored.element), panels.sizes(stored))


def _dequantized(body: Builder, stored: Format, packed: str) -> str:
    shape = _integers.segments(stored)
    total, depth, columns = shape[:3]
    values = body.reshape(body.add("Cast", packed, to=TensorProto.FLOAT), (total, shape.size))
    panels, mantissas, exponents, _ = body.split(values, 1, shape.parts, 4)
    scales = body.add("Mul", mantissas, body.add("Pow", body.floats(2), exponents))
    of_columns, of_rows = body.split(scales, 1, (columns, depth), 2)
    w = body.transpose(body.reshape(panels, shape.panels_shape), (0, 2, 4, 1, 3))
    w = body.reshape(w, (total, depth, columns))
    w = body.add("Mul", w, body.reshape(of_columns, (total, 1, columns)))
    if stored.precision == "int8":
        w = _rotated(body, w, total, depth, columns)
    padded = _integers.padded_shape(stored)
    w = body.reshape(body.add("Mul", w, body.reshape(of_rows, (total, depth, 1))), padded)
    if padded != stored.shape:
        for axis in (len(padded) - 2, len(padded) - 1):
            w, _ = body.split(w, axis, (stored.shape[axis], padded[axis] - stored.shape[axis]), 2)
    return w


def _rotated(body: Builder, w: str, total: int, depth: int, columns: int) -> str:
    """A short last block is padded with zeros: the smaller Hadamard matrix is a corner of this."""
    side = _integers.ROTATED
    if missing := -depth % side:
        w = body.pad(w, (0, 0, 0, 0, missing, 0))
    hadamard = body.add("Mul", *map(body.floats, _integers.hadamard_factors()))
    w = body.add(
        "MatMul", body.reshape(hadamard, (side, side)), body.reshape(w, (-1, side, columns))
    )
    w = body.reshape(w, (total, depth + missing, columns))
    return body.split(w, 1, (depth, missing), 2)[0] if missing else w


class Panels:
    """One run of ops that unpacks floating-point panels in any of these formats."""

    def __init__(self, formats: Collection[Format]) -> None:
        self._widths = sorted({r.width for f in formats for r in f.panel_runs()}, reverse=True)
        self._has_tail = any(stored.matrix_size > stored.k * stored.n for stored in formats)
        self._is_stacked = any(stored.stack for stored in formats)
        self._is_left = any(stored.is_left for stored in formats)

    def sizes(self, stored: Format) -> dict[str, Shape]:
        """What the ops need to know of one weight. A width that it lacks is an empty run."""
        matrices, values = (math.prod(stored.stack),) * self._is_stacked, stored.k * stored.n
        sizes: dict[str, Shape] = {}
        if self._has_tail:
            sizes["tail"] = (values, stored.matrix_size - values)
        if self._has_tail and self._is_stacked:
            sizes["matrices"] = (*matrices, -1)
        if len(self._widths) == 1:
            sizes["panels"] = (*matrices, -1, stored.k, *self._widths)
        else:
            columns = {run.width: run.panels * run.width for run in stored.panel_runs()}
            sizes["rows"] = (*matrices, -1, stored.k)
            sizes["runs"] = tuple(columns.get(width, 0) for width in self._widths)
        if len(self._widths) == 1 or self._is_stacked:
            sizes["shape"] = stored.shape
        return sizes

    def add(self, body: Builder, flat: str, sizes: Mapping[str, Integers]) -> str:
        """If any weight is a stack, each step has one more axis in front, for the matrices."""
        axis, same = int(self._is_stacked), (0,) * self._is_stacked
        # From (panels, k, width), bring the panels next to their rows or columns.
        order = (*same, *(axis + each for each in ((0, 2, 1) if self._is_left else (1, 0, 2))))
        if "matrices" in sizes:
            flat = body.reshape(flat, sizes["matrices"])
        if "tail" in sizes:
            flat, _ = body.split(flat, axis, sizes["tail"], 2)
        if "panels" in sizes:
            plain = body.transpose(body.reshape(flat, sizes["panels"]), order)
        else:
            # Cut into rows of k values, a run hands k on to its Reshape, where 0 keeps a size.
            rows, parts = body.reshape(flat, sizes["rows"]), []
            runs = body.split(rows, axis, sizes["runs"], len(self._widths))
            for width, run in zip(self._widths, runs, strict=True):
                part = body.transpose(body.reshape(run, (*same, -1, 0, width)), order)
                parts.append(body.reshape(part, sizes["rows"] if self._is_left else (*same, 0, -1)))
            plain = body.add("Concat", *parts, axis=axis + (not self._is_left))
        return body.reshape(plain, sizes["shape"]) if "shape" in sizes else plain


def widened(body: Builder, packed: str, element: str) -> str:
    if element == "float32":
        return packed
    if element == "float16":
        return body.add("Cast", packed, to=TensorProto.FLOAT)
    return body.add("Gather", _bfloat16_table(body), body.add("Cast", packed, to=TensorProto.INT32))


def _bfloat16_table(body: Builder) -> str:
    """The value of every bit pattern, as first + step * fraction for each sign and exponent."""
    first = (np.arange(256, dtype=np.uint32) << 23).view(np.float32)
    step = np.ldexp(1.0, np.maximum(np.arange(256), 1) - 134)
    step[255] = np.finfo(np.float32).min  # overflows against infinity, which makes the NaNs
    firsts, steps = (body.floats(np.concatenate([half, -half])[:, None]) for half in (first, step))
    table = body.add("Add", firsts, body.add("Mul", steps, body.floats(np.arange(128))))
    return body.reshape(table, (-1,))
