"""The stock ops that turn a packed weight back into a plain one."""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from annc_opt.formats.tensorflow.edit.builder import type_attr
from annc_opt.formats.tensorflow.ops.definition import Body
from kpgemm._format import Format


def widened(body: Body, stored: Format, packed: str) -> str:
    if stored.element == "float32":
        return packed
    source = type_attr(tf.as_dtype(stored.element))
    return body.add("Cast", packed, SrcT=source, DstT=type_attr(np.float32))


def unpacked(body: Body, stored: Format, packed: str) -> str:
    """The weight as float32 (*stack, k, n), which for a left operand is its transpose."""
    matrices = math.prod(stored.stack)
    weight = body.reshape(widened(body, stored, packed), matrices, stored.matrix_size)
    columns = []
    for run in stored.panel_runs():
        panels = body.slice(weight, [0, run.start], [matrices, run.stop - run.start])
        panels = body.reshape(panels, matrices, run.panels, stored.k, run.width)
        panels = body.transpose(panels, 0, 2, 1, 3)
        columns.append(body.reshape(panels, matrices, stored.k, run.panels * run.width))
    return body.reshape(_joined(body, columns or [weight]), *stored.stack, stored.k, stored.n)


def _joined(body: Body, columns: list[str]) -> str:
    if len(columns) == 1:
        return columns[0]
    return body.add("ConcatV2", *columns, body.constant(2, np.int32), N=AttrValue(i=len(columns)))
