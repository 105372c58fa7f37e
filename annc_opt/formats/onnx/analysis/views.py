"""The ops that we can compute on constants, without reading any weight."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from annc_opt.formats.onnx.io.tensors import BFLOAT16, STORED_TYPES, widened
from annc_opt.ir import Constant, Node, Shape
from annc_opt.ir.constant import FLOAT32, FLOAT64, compute, concatenate, hollow

# What a view raises where its node is invalid or beyond us, and so is left to the host.
INVALID = (ValueError, TypeError, IndexError, KeyError, ZeroDivisionError, OverflowError)

_MAX_FLIPPED = 16  # PyTorch reverses the list of a Pad's sizes


def _integers(node: Node, name: str, operand: Constant | None) -> Shape:
    """Read a list that is an attribute in early opsets and an input in later ones."""
    if operand is None:
        return tuple(node.attribute(name, ()))
    if operand.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers")
    return tuple(operand.evaluate().reshape(-1).tolist())


def _sliced(x: Constant, axis: int, start: int, stop: int, stride: int = 1) -> Constant:
    key = [slice(None)] * len(x.shape)
    key[axis] = slice(start, stop, stride)
    return x.slice(key)


def _transpose(node: Node, x: Constant) -> list[Constant]:
    return [x.transpose(node.attribute("perm", tuple(reversed(range(len(x.shape))))))]


def _reshape(node: Node, x: Constant, target: Constant | None = None) -> list[Constant]:
    sizes = _integers(node, "shape", target)
    if not node.attribute("allowzero", 0):
        sizes = tuple(size or x.shape[axis] for axis, size in enumerate(sizes))
    return [x.reshape(sizes)]


def _flatten(node: Node, x: Constant) -> list[Constant]:
    return [x.reshape((math.prod(x.shape[: node.attribute("axis", 1)]), -1))]


def _squeeze(node: Node, x: Constant, axes: Constant | None = None) -> list[Constant]:
    chosen = _integers(node, "axes", axes)
    if axes and not chosen:
        return []  # Hosts disagree on what an empty list means.
    return [x.reshape(hollow(x.shape).squeeze(chosen or None).shape)]


def _unsqueeze(node: Node, x: Constant, axes: Constant | None = None) -> list[Constant]:
    return [x.reshape(np.expand_dims(hollow(x.shape), _integers(node, "axes", axes)).shape)]


def _slice(node: Node, x: Constant, *operands: Constant | None) -> list[Constant]:
    starts, stops, axes, strides = (
        _integers(node, name, operand)
        for name, operand in zip(
            ("starts", "ends", "axes", "steps"), (*operands, None, None, None, None), strict=False
        )
    )
    is_flip = (starts, strides) == ((-1,), (-1,)) and max(stops) < 0
    if any(stride < 1 for stride in strides) and not (is_flip and x.size <= _MAX_FLIPPED):
        return []  # Going backwards, ONNX clamps otherwise than NumPy.
    count = len(starts)
    for piece in zip(axes or range(count), starts, stops, strides or (1,) * count, strict=True):
        x = _sliced(x, *piece)
    return [x]


def _split(node: Node, x: Constant, split: Constant | None = None) -> list[Constant]:
    axis, count = node.attribute("axis", 0), len(node.outputs)
    sizes = _integers(node, "split", split) or (-(-x.shape[axis] // count),) * count
    stops = np.cumsum(sizes).tolist()
    return [_sliced(x, axis, stop - size, stop) for size, stop in zip(sizes, stops, strict=True)]


def sequence_item(node: Node, position: Constant, x: Constant, split: Constant) -> Constant:
    """One of the pieces that this SplitToSequence makes."""
    axis = node.attribute("axis", 0)
    [at], sizes, length = _integers(node, "", position), _integers(node, "", split), x.shape[axis]
    if not split.shape:
        start = range(0, length, sizes[0])[at]
        return _sliced(x, axis, start, start + sizes[0])
    if min(sizes) < 0 or sum(sizes) != length:
        raise ValueError("the pieces do not make the whole")
    return _sliced(x, axis, sum(sizes[:at]), sum(sizes[:at]) + sizes[at])


def _concat(node: Node, *parts: Constant) -> list[Constant]:
    whole = concatenate(parts, node.attribute("axis", 0))
    repeats_a_weight = whole.size > max(sum(source.value.size for source in whole.sources), 64)
    return [] if repeats_a_weight or len({part.dtype for part in parts}) > 1 else [whole]


def _cast(node: Node, x: Constant, like: Constant | None = None) -> list[Constant]:
    dtype = like.dtype if like else STORED_TYPES[node.attribute("to", 0)]
    if x.dtype == BFLOAT16 != dtype:
        x = x.apply(widened, shape=x.shape, dtype=FLOAT32)
    # Only where every host rounds as NumPy does.
    is_safe = (x.dtype.name, dtype.name) in (("float32", "float16"), ("int32", "int64"))
    return [x.cast(dtype)] if is_safe or dtype in (x.dtype, FLOAT32, FLOAT64) else []


def _quantize(node: Node, x: Constant, scale: Constant, zero: Constant) -> list[Constant]:
    """A model that was trained for quantization stores its weights before their rounding."""
    if (x.dtype, scale.dtype) != (FLOAT32, FLOAT32) or zero.dtype not in (np.int8, np.uint8):
        return []
    if scale.size == 1:
        scale, zero = scale.reshape(()), zero.reshape(())
    else:
        axis = range(len(x.shape))[node.attribute("axis", 1)]
        shape = (x.shape[axis], *[1] * (len(x.shape) - axis - 1))
        scale, zero = scale.reshape(shape), zero.reshape(shape)
    steps = compute("div", x, scale).apply(np.rint, shape=x.shape, dtype=FLOAT32)
    limits = np.iinfo(zero.dtype)
    shifted = compute("add", steps, zero.cast(FLOAT32))
    rounded = shifted.apply(np.clip, limits.min, limits.max, shape=x.shape, dtype=zero.dtype)
    return [] if node.attribute("block_size", 0) else [rounded]


def _arithmetic(kind: str, node: Node, *operands: Constant) -> list[Constant]:
    """The same float32 operation that the host would do."""
    count = 2 if kind in ("add", "sub", "mul", "div") else 1
    is_sound = [each.dtype for each in operands] == [FLOAT32] * count
    return [compute(kind, *operands)] if is_sound else []


# Each takes the node and its inputs, and gives its outputs: none where it is unsure.
VIEWS: dict[str, Callable[..., list[Constant]]] = {
    "Identity": lambda node, x: [x],
    "Transpose": _transpose,
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Slice": _slice,
    "Split": _split,
    "Concat": _concat,
    "Cast": _cast,
    "CastLike": _cast,
    "QuantizeLinear": _quantize,
    **{
        op: partial(_arithmetic, op.lower())
        for op in ("Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "Reciprocal")
    },
}
