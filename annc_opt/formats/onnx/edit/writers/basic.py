"""Arithmetic, and ops that only move values."""

from __future__ import annotations

from collections.abc import Callable

from annc_opt.formats.onnx.io.tensors import element_named
from annc_opt.formats.onnx.ops.builder import Builder
from annc_opt.ir import Shape

Writer = Callable[..., str]
_END = 2**31 - 1
_PLAIN = ("Add", "Mul", "Relu", "Sigmoid", "Tanh", "Concat", "Expand", "Shape")


def plain(op_type: str) -> Writer:
    """For an op whose attributes have the same names as in the view."""
    return lambda builder, *operands, **attrs: builder.add(op_type, *operands, **attrs)


def _reshape(builder: Builder, x: str, shape: str, zero_copies: bool = True) -> str:
    if zero_copies or builder.opset < 14:
        return builder.add("Reshape", x, shape)
    return builder.add("Reshape", x, shape, allowzero=1)


def _reshape_end(builder: Builder, x: str, axes: int, sizes: Shape, rank: int | None) -> str:
    if rank is not None:
        return builder.reshape(x, (*[0] * (rank - axes), *sizes))
    kept = _slice(builder, builder.add("Shape", x), 0, 0, -axes)
    return builder.add("Reshape", x, _append(builder, kept, sizes))


def _slice(builder: Builder, x: str, axis: int, start: int, stop: int | None) -> str:
    stop = _END if stop is None else stop
    if builder.opset < 10:
        return builder.add("Slice", x, starts=[start], ends=[stop], axes=[axis])
    return builder.add("Slice", x, *(builder.integers((each,)) for each in (start, stop, axis)))


def _append(builder: Builder, sizes: str, values: Shape) -> str:
    return builder.add("Concat", sizes, builder.integers(values), axis=0) if values else sizes


ROWS: dict[str, Writer] = {
    **{op.lower(): plain(op) for op in _PLAIN},
    "onnx": lambda builder, *operands, op, **attrs: builder.add(op, *operands, **attrs),
    "cast": lambda builder, x, to: builder.add("Cast", x, to=element_named(to)),
    "transpose": lambda builder, x, perm: builder.transpose(x, perm),
    "squeeze": lambda builder, x, axis: builder.squeeze(x, axis),
    "reshape": _reshape,
    "reshape_end": _reshape_end,
    "slice": _slice,
    "append": _append,
}
