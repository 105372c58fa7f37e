"""Arithmetic, and ops that only move values."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from annc_opt.formats.tensorflow.analysis.graph import Output
from annc_opt.formats.tensorflow.analysis.view import dtype_of
from annc_opt.formats.tensorflow.edit.builder import Builder, type_attr
from annc_opt.ir import Shape

Writer = Callable[..., Output]


def type_of(x: Output) -> AttrValue:
    return type_attr(dtype_of(x) or "float32")


def plain(op: str) -> Writer:
    """For an op whose only attribute is its first operand's type."""
    return lambda builder, *operands: builder.add(op, *operands, T=type_of(operands[0]))


def _reshape(builder: Builder, x: Output, shape: Output, zero_copies: bool = False) -> Output:
    assert not zero_copies, "TensorFlow takes a size of 0 as it is"
    return builder.add("Reshape", x, shape, T=type_of(x), Tshape=type_of(shape))


def _reshape_end(builder: Builder, x: Output, axes: int, sizes: Shape, rank: int | None) -> Output:
    if rank == axes:
        return _reshape(builder, x, builder.constant(list(sizes)))
    kept = _slice(builder, ROWS["shape"](builder, x), 0, 0, -axes)
    return _reshape(builder, x, _append(builder, kept, sizes))


def _slice(builder: Builder, x: Output, axis: int, start: int, stop: int | None) -> Output:
    """The other axes are masked. An ellipsis comes first where the axis counts from the end."""
    at, count = (axis, axis + 1) if axis >= 0 else (1, 1 - axis)
    begin, end = np.zeros((2, count), np.int32)
    begin[at], end[at] = start, stop or 0
    others = (1 << count) - 1 - (1 << at)
    return builder.add(
        "StridedSlice",
        x,
        *map(builder.constant, (begin, end, [1] * count)),
        T=type_of(x),
        Index=type_attr(np.int32),
        begin_mask=AttrValue(i=others),
        end_mask=AttrValue(i=others | (stop is None) << at),
        ellipsis_mask=AttrValue(i=int(axis < 0)),
    )


def _concat(builder: Builder, *parts: Output, axis: int) -> Output:
    count = AttrValue(i=len(parts))
    return builder.add("ConcatV2", *parts, builder.constant(axis), T=type_of(parts[0]), N=count)


def _append(builder: Builder, sizes: Output, values: Shape) -> Output:
    return _concat(builder, sizes, builder.constant(list(values), dtype_of(sizes)), axis=0)


ROWS: dict[str, Writer] = {
    "add": plain("AddV2"),
    "mul": plain("Mul"),
    "identity": plain("Identity"),
    "cast": lambda builder, x, to: builder.add("Cast", x, SrcT=type_of(x), DstT=type_attr(to)),
    "shape": lambda builder, x: builder.add("Shape", x, T=type_of(x), out_type=type_attr(np.int32)),
    "transpose": lambda builder, x, perm: builder.add(
        "Transpose", x, builder.constant(list(perm)), T=type_of(x)
    ),
    "squeeze": lambda builder, x, axis: builder.add(
        "Squeeze", x, T=type_of(x), squeeze_dims=AttrValue(list={"i": [axis]})
    ),
    "reshape": _reshape,
    "reshape_end": _reshape_end,
    "slice": _slice,
    "concat": _concat,
    "append": _append,
}
