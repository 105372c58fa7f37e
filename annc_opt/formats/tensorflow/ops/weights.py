"""The stock ops that turn a packed weight back into a plain one."""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from annc_opt.formats.tensorflow.edit.builder import type_attr
from annc_opt.formats.tensorflow.ops.definition import Body
from kpgemm import _integers
from kpgemm._format import Format


def widened(body: Body, stored: Format, packed: str) -> str:
    if stored.element == "float32":
        return packed
    source = type_attr(tf.as_dtype(stored.element))
    return body.add("Cast", packed, SrcT=source, DstT=type_attr(np.float32))


def unpacked(body: Body, stored: Format, packed: str) -> str:
    """The weight as float32 (*stack, k, n), which for a left operand is its transpose."""
    if stored.is_integer:
        return _dequantized(body, stored, packed)
    matrices = math.prod(stored.stack)
    weight = body.reshape(widened(body, stored, packed), matrices, stored.matrix_size)
    columns = []
    for run in stored.panel_runs():
        panels = body.slice(weight, [0, run.start], [matrices, run.stop - run.start])
        panels = body.reshape(panels, matrices, run.panels, stored.k, run.width)
        panels = body.transpose(panels, 0, 2, 1, 3)
        columns.append(body.reshape(panels, matrices, stored.k, run.panels * run.width))
    return body.reshape(_joined(body, columns or [weight]), *stored.stack, stored.k, stored.n)


def _dequantized(body: Body, stored: Format, packed: str) -> str:
    shape = _integers.segments(stored)
    total, depth, columns = shape[:3]
    values = body.reshape(widened(body, stored, packed), total, shape.size)
    panels, scales, _, _ = shape.parts

    def scales_from(start: int, count: int) -> str:
        mantissas = body.slice(values, [0, panels + start], [total, count])
        exponents = body.slice(values, [0, panels + scales + start], [total, count])
        return body.add("Mul", mantissas, body.add("Pow", body.constant(2), exponents))

    w = body.reshape(body.slice(values, [0, 0], [total, panels]), *shape.panels_shape)
    w = body.reshape(body.transpose(w, 0, 2, 4, 1, 3), total, depth, columns)
    w = body.add("Mul", w, body.reshape(scales_from(0, columns), total, 1, columns))
    if stored.precision == "int8":
        w = _rotated(body, w, total, depth, columns)
    w = body.add("Mul", w, body.reshape(scales_from(columns, depth), total, depth, 1))
    w = body.reshape(w, *_integers.padded_shape(stored))
    return body.slice(w, [0] * len(stored.shape), stored.shape)


def _rotated(body: Body, w: str, total: int, depth: int, columns: int) -> str:
    """A short last block is padded with zeros: the smaller Hadamard matrix is a corner of this."""
    side = _integers.ROTATED
    whole = depth + -depth % side
    w = body.add("Pad", w, body.constant([[0, 0], [0, whole - depth], [0, 0]], np.int32))
    hadamard = body.add("Mul", *map(body.constant, _integers.hadamard_factors()))
    blocks = body.reshape(w, total * whole // side, side, columns)
    w = body.add("BatchMatMulV2", body.reshape(hadamard, side, side), blocks)
    return body.slice(body.reshape(w, total, whole, columns), [0, 0, 0], [total, depth, columns])


def _joined(body: Body, columns: list[str]) -> str:
    if len(columns) == 1:
        return columns[0]
    return body.add("ConcatV2", *columns, body.constant(2, np.int32), N=AttrValue(i=len(columns)))
