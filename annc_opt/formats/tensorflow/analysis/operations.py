"""What each op makes of constant inputs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto

from annc_opt.formats.tensorflow.analysis.constants import Blocked, Handle, Value
from annc_opt.formats.tensorflow.analysis.graph import GraphError, Linked
from annc_opt.ir.constant import Array, Constant, Source, compute, concatenate, literal

QUANTIZED = "its weight is quantized"

_MAX_LITERAL_SIZE = 64
_MAX_REPEATS = 4096
_IDENTITY_OPS = frozenset(
    {"Enter", "Exit", "Identity", "NextIteration", "PreventGradient", "Snapshot", "StopGradient"}
)
_MAX_PARTS = 4096
_UNARY = ("Neg", "Square", "Sqrt", "Rsqrt", "Reciprocal")
_BINARY = {"Add": "add", "AddV2": "add", "Sub": "sub", "Mul": "mul", "RealDiv": "div"}


def numeric_dtype(code: int) -> np.dtype[Any] | None:
    """The NumPy type, or None for strings, resources and other types that no weight has."""
    try:
        dtype = tf.as_dtype(code)
    except TypeError:
        return None
    return np.dtype(dtype.as_numpy_dtype) if dtype.is_floating or dtype.is_integer else None


def stored_constant(node: Linked) -> Constant | None:
    """The value of a Const node. Scalars and short lists of integers are never weights."""
    tensor = node.attr("value").tensor
    dtype = numeric_dtype(tensor.dtype)
    if dtype is None:
        return None
    shape = tuple(dim.size for dim in tensor.tensor_shape.dim)
    size, stored = math.prod(shape), len(tensor.tensor_content)
    if min(shape, default=0) < 0 or stored not in (0, size * dtype.itemsize):
        raise GraphError(f"the constant {node.name!r} does not hold what its shape says")

    def read() -> Array:
        return _values(node.name, tensor, shape, dtype)

    if not shape or (dtype.kind in "iu" and size <= _MAX_LITERAL_SIZE):
        return literal(read())
    source = Source(node.name, shape, dtype, read)
    listed = len(tensor.float_val) + len(tensor.half_val) + len(tensor.double_val)
    if not stored and size - listed > _MAX_REPEATS:
        source.obstacle = (
            f"its weight {node.name} is one repeated value, which packing would spell out"
        )
    return source.value


def evaluate(node: Linked) -> Sequence[Value]:
    """The outputs of an op that calls no function and is no source."""
    op = node.op
    if op in ("RefIdentity", "RefEnter", "RefExit", "RefNextIteration", "RefSwitch"):
        operands = [each.value for each in node.inputs]
    else:
        operands = [each.operand for each in node.inputs]
    if not any(operands):
        return ()
    first = operands[0]
    if op in ("Switch", "RefSwitch", "_SwitchN"):
        return [first] * min(max(node.attr("num_outs").i, 2), _MAX_PARTS)
    if op.removeprefix("Ref") in _IDENTITY_OPS:
        return [first]
    if op == "IdentityN":
        return operands
    if op == "ReadVariableOp":
        return [first.source.value if isinstance(first, Handle) else first]
    if not all(isinstance(each, Constant | Blocked) for each in operands):
        return ()
    return _folded(node, operands)


def _folded(node: Linked, operands: Sequence[Value]) -> Sequence[Value]:
    constants = [each for each in operands if isinstance(each, Constant)]
    if len(constants) < len(operands):
        return [next(each for each in operands if isinstance(each, Blocked))]
    if node.op == "PlaceholderWithDefault":
        return [Blocked(f"callers can override its weight through {node.name}")]
    has_weights = any(each.sources for each in constants)
    from_integers = node.op == "Cast" and constants[0].dtype.kind in "iu"
    if "quant" in node.op.lower() or (from_integers and constants[0].shape):
        return [Blocked(QUANTIZED)]
    try:
        return _apply(node, constants)
    except (ValueError, IndexError, TypeError, OverflowError):
        reason = f"its weight is computed by {node.name} ({node.op}) on every run"
        return [Blocked(reason)] if has_weights else ()


def _apply(node: Linked, operands: Sequence[Constant]) -> list[Constant]:
    """Compute an op on constants. Raises if the op is unknown, or TensorFlow would refuse it."""
    match node.op, operands:
        case "Reshape", [x, shape]:
            return [x.reshape(_integers(shape))]
        case "Transpose" | "ConjugateTranspose", [x, order]:
            return [x.transpose(_integers(order))]
        case "EnsureShape", [x] if tf.TensorShape(node.attr("shape").shape).is_compatible_with(
            x.shape
        ):
            return [x]
        case "ExpandDims", [x, axis]:
            return [_expanded(x, *_integers(axis))]
        case "Squeeze", [x]:
            axes = tuple(node.attr("squeeze_dims").list.i) or None
            return [x.reshape(np.broadcast_to(0, x.shape).squeeze(axes).shape)]
        case "Cast", [x] if not node.attr("Truncate").b:
            dtype = tf.as_dtype(node.attr("DstT").type)
            if dtype.is_floating and dtype.size > 1:
                return [x.cast(np.dtype(dtype.as_numpy_dtype))]
        case "ConcatV2", [*parts, axis]:
            return [concatenate(parts, *_integers(axis))]
        case "Pack", parts:
            along = node.attr("axis").i
            return [concatenate([_expanded(part, along) for part in parts], along)]
        case "Split", [axis, x] if 0 < (count := node.attr("num_split").i) <= _MAX_PARTS:
            [along] = _integers(axis)
            return _split(x, along, [x.shape[along] // count] * count)
        case "SplitV", [x, sizes, axis]:
            [along], lengths = _integers(axis), _integers(sizes)
            rest = x.shape[along] - sum(lengths) - 1
            return _split(x, along, [rest if size == -1 else size for size in lengths])
        case "Unpack", [x] if x.shape[along := node.attr("axis").i] <= _MAX_PARTS:
            shape = np.delete(x.shape, along).tolist()
            return [part.reshape(shape) for part in _split(x, along, [1] * x.shape[along])]
        case "Slice", [x, begin, sizes]:
            bounds = zip(_integers(begin), _integers(sizes), strict=True)
            return [x.slice([slice(at, None if size < 0 else at + size) for at, size in bounds])]
        case "StridedSlice", [x, *bounds]:
            return [_strided_slice(node, x, *map(_integers, bounds))]
        case op, [_] if op in _UNARY:
            return [compute(op.lower(), *operands)]
        case op, [_, _] if op in _BINARY:
            return [compute(_BINARY[op], *operands)]
    raise ValueError(node.op)


def _values(name: str, tensor: TensorProto, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    if content := tensor.tensor_content:
        return np.frombuffer(content, dtype).reshape(shape)
    try:
        return np.asarray(tf.make_ndarray(tensor))
    except (ValueError, TypeError) as error:
        raise GraphError(f"the constant {name!r} does not hold what its shape says") from error


def _integers(value: Constant) -> list[int]:
    if value.sources or value.dtype.kind not in "iu":
        raise ValueError("not a literal list of integers")
    return [int(each) for each in value.evaluate().flat]


def _expanded(x: Constant, axis: int) -> Constant:
    return x.reshape(np.expand_dims(np.broadcast_to(0, x.shape), axis).shape)


def _split(x: Constant, axis: int, sizes: Sequence[int]) -> list[Constant]:
    if sum(sizes) != x.shape[axis]:
        raise ValueError("the parts do not add up")
    before = [slice(None)] * (axis % len(x.shape))
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x.slice([*before, slice(*edge)]) for edge in edges]


def _strided_slice(
    node: Linked, x: Constant, begin: Sequence[int], end: Sequence[int], strides: Sequence[int]
) -> Constant:
    def masked(name: str, position: int) -> bool:
        return bool(node.attr(f"{name}_mask").i >> position & 1)

    index: list[Any] = []
    for at, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        if masked("ellipsis", at):
            index.append(...)
        elif masked("new_axis", at):
            index.append(None)
        elif masked("shrink_axis", at):
            index.append(start)
        else:
            first, last = masked("begin", at), masked("end", at)
            index.append(slice(None if first else start, None if last else stop, step))
    shape = np.broadcast_to(0, x.shape)[tuple(index)].shape
    ranges = [slice(i, i + 1 or None) if isinstance(i, int) else i for i in index if i is not None]
    if ... in ranges:
        at = ranges.index(...)
        ranges[at : at + 1] = [slice(None)] * (len(x.shape) - len(ranges) + 1)
    whole = math.prod(shape) == x.size and min(strides, default=1) > 0
    return (x if whole else x.slice(ranges)).reshape(shape)
