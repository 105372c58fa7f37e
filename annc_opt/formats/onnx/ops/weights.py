"""The stock ops that turn a packed weight back into a plain one."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping

import numpy as np
from onnx import TensorProto

from annc_opt.formats.onnx.ops.builder import Builder, Integers
from annc_opt.formats.onnx.ops.pauses import Pauses
from kpgemm import _integers
from kpgemm._format import Format
from kpgemm._integers import Segments

Shape = tuple[int, ...]


def unpacked(body: Builder, stored: Format, packed: str, pause: Pauses | None = None) -> str:
    """The weight as float32, of `stored.shape`. A caller that goes on to move it passes `pause`.

    Each op here copies the weight. Pauses keep about two float32 copies alive at a time.
    """
    pause = pause or Pauses(body)
    if stored.is_integer:
        return _dequantized(body, stored, packed, pause)
    panels = Panels([stored])
    return panels.add(body, packed, panels.sizes(stored), pause)


def _dequantized(body: Builder, stored: Format, packed: str, pause: Pauses) -> str:
    shape = _integers.segments(stored)
    total, depth, columns = shape[:3]
    values = body.reshape(packed, (total, shape.size))
    panels, mantissas, exponents, _ = body.split(values, 1, shape.parts, 4)
    powers = body.add("Pow", body.floats(2), _as_float(body, exponents))
    scales = body.add("Mul", _as_float(body, mantissas), powers)
    of_columns, of_rows = body.split(scales, 1, (columns, depth), 2)
    w = body.transpose(body.reshape(panels, shape.panels_shape), (0, 2, 4, 1, 3))

    *stack, rows, _ = _integers.padded_shape(stored)
    if stored.precision == "int8":
        w = _rotated(body, w, of_rows, shape, pause)
        outer = [total, 1]
        rows += -rows % _integers.ROTATED
    else:
        outer = stack if rows == depth else [total]
        w = _as_float(body, pause.reshape(w, (*outer, depth, columns)))
        w = body.add("Mul", pause(w), body.reshape(of_rows, (*outer, depth, 1)))
    w = body.add("Mul", pause(w), body.reshape(of_columns, (*outer, 1, columns)))
    padded = (*stack, rows, columns)
    if (outer, rows) != (stack, depth) or stored.precision == "int8":
        w = body.reshape(pause(w), padded)
    return w if padded == stored.shape else body.corner(pause(w), stored.shape)


def _rotated(body: Builder, w: str, of_rows: str, shape: Segments, pause: Pauses) -> str:
    """Undoes int8's rotation and scales the rows. The result is (segments, blocks, 64, columns).

    A short last block, which only a matrix of one segment has, is padded with zeros: the smaller
    Hadamard matrix is a corner of the whole one.
    """
    total, depth, columns = shape[:3]
    side = _integers.ROTATED
    missing = -depth % side
    blocks = (total, (depth + missing) // side, side)
    if missing:
        w = _as_float(body, pause.reshape(w, (total, depth, columns)))
        w = body.reshape(pause(body.pad(w, (0, 0, 0, 0, missing, 0))), (*blocks, columns))
        of_rows = body.pad(of_rows, (0, 0, 0, missing))
    else:
        w = _as_float(body, pause.reshape(w, (*blocks, columns)))
    hadamard = body.reshape(
        body.add("Mul", *map(body.floats, _integers.hadamard_factors())), (side, side)
    )
    return body.add(
        "MatMul", body.add("Mul", body.reshape(of_rows, (*blocks, 1)), hadamard), pause(w)
    )


def _as_float(body: Builder, values: str) -> str:
    return body.add("Cast", values, to=TensorProto.FLOAT)


class Panels:
    """One run of ops that unpacks floating-point panels in any of these formats."""

    def __init__(self, formats: Collection[Format]) -> None:
        self._widths = sorted({r.width for f in formats for r in f.panel_runs()}, reverse=True)
        (self._element,) = {stored.element for stored in formats}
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

    def add(self, body: Builder, packed: str, sizes: Mapping[str, Integers], pause: Pauses) -> str:
        """If any weight is a stack, each step has one more axis in front, for the matrices."""
        axis, same = int(self._is_stacked), (0,) * self._is_stacked
        # From (panels, k, width), bring the panels next to their rows or columns.
        order = (*same, *(axis + each for each in ((0, 2, 1) if self._is_left else (1, 0, 2))))
        # Halves are moved before they are widened, which is small enough to need few pauses.
        is_wide = self._element == "float32"
        wait: Callable[[str], str] = pause if is_wide else _at_once
        flat = body.reshape(packed, sizes["matrices"]) if "matrices" in sizes else packed
        if "tail" in sizes:
            flat, _ = body.split(flat, axis, sizes["tail"], 2)
        if "panels" in sizes:
            plain = body.transpose(wait(body.reshape(flat, sizes["panels"])), order)
        else:
            # Cut into rows of k values, a run hands k on to its Reshape, where 0 keeps a size.
            rows, parts = body.reshape(flat, sizes["rows"]), list[str]()
            runs = body.split(rows, axis, sizes["runs"], len(self._widths))
            shape = sizes["rows"] if self._is_left else (*same, 0, -1)
            for width, run in zip(self._widths, runs, strict=True):
                later = _at_once if parts else wait  # the first run has all but a few columns
                part = later(body.reshape(later(run), (*same, -1, 0, width)))
                part = body.transpose(part, order)
                parts.append(later((body if parts else pause).reshape(part, shape)))
            plain = body.add("Concat", *parts, axis=axis + (not self._is_left))
        plain = body.reshape(wait(plain), sizes["shape"]) if "shape" in sizes else plain
        if self._element == "bfloat16":
            bits = body.add("Cast", plain, to=TensorProto.INT32)
            return body.add("Gather", pause(_bfloat16_table(body)), bits)
        return plain if is_wide else _as_float(body, plain)


def _at_once(value: str) -> str:
    return value


def _bfloat16_table(body: Builder) -> str:
    """The value of every bit pattern, as first + step * fraction for each sign and exponent."""
    first = (np.arange(256, dtype=np.uint32) << 23).view(np.float32)
    step = np.ldexp(1.0, np.maximum(np.arange(256), 1) - 134)
    step[255] = np.finfo(np.float32).min  # overflows against infinity, which makes the NaNs
    firsts, steps = (body.floats(np.concatenate([half, -half])[:, None]) for half in (first, step))
    table = body.add("Add", firsts, body.add("Mul", steps, body.floats(np.arange(128))))
    return body.reshape(table, (-1,))
