"""A constant as a stored tensor and the steps that lead from it, and the ops that add steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from annc_opt.formats.onnx.analysis.index import Node
from annc_opt.formats.onnx.io.protos import attribute
from annc_opt.formats.onnx.io.tensors import FLOAT_TYPES, STORED_TYPES

Array = NDArray[Any]
Shape = tuple[int, ...]
# What a view raises where its node is invalid or beyond us, and so is left to the host.
INVALID = (ValueError, TypeError, IndexError, ZeroDivisionError, OverflowError)


@dataclass(frozen=True, slots=True)
class Source:
    """A stored tensor. Those that hold the same bytes in the same way compare equal."""

    data: Hashable
    element: int
    shape: Shape
    read: Callable[[], Array] = field(compare=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, slots=True)
class Step:
    kind: str
    argument: Any
    apply: Callable[[Array], Array] = field(compare=False)


@dataclass(frozen=True, slots=True)
class Constant:
    """Equal constants have equal values."""

    source: Source
    element: int
    shape: Shape
    steps: tuple[Step, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self) -> Array:
        values = self.source.read()
        with np.errstate(all="ignore"):
            for step in self.steps:
                values = step.apply(values)
        return values

    def then(self, step: Step, element: int | None = None) -> Constant:
        """A step that keeps the shape."""
        return replace(self, element=element or self.element, steps=(*self.steps, step))

    def viewed(self, step: Step) -> Constant:
        """A step that only picks or moves values. ValueError if it does not fit the shape."""
        shape = step.apply(np.broadcast_to(False, self.shape)).shape
        return replace(self.then(step), shape=shape)

    def transposed(self, axes: Shape) -> Constant:
        if sorted(axes) != list(range(len(self.shape))):
            raise ValueError("not a permutation")
        if self.steps and self.steps[-1].kind == "transpose":
            earlier = self.steps[-1].argument
            shape = tuple(self.shape[axis] for axis in np.argsort(earlier))
            before = replace(self, shape=shape, steps=self.steps[:-1])
            return before.transposed(tuple(earlier[axis] for axis in axes))
        if list(axes) == sorted(axes):
            return self
        return self.viewed(Step("transpose", axes, lambda values: values.transpose(axes)))

    def reshaped(self, shape: Shape) -> Constant:
        shape = np.broadcast_to(False, self.shape).reshape(shape).shape
        if shape == self.shape:
            return self
        return self.viewed(Step("reshape", shape, lambda values: values.reshape(shape)))

    def sliced(self, axis: int, start: int, stop: int, stride: int = 1) -> Constant:
        key = [slice(None)] * len(self.shape)
        key[axis] = slice(start, stop, stride)
        return self.viewed(Step("slice", repr(key), lambda values: values[tuple(key)]))


def _integers(node: Node, name: str, operand: Constant | None) -> Shape:
    """A list that is an attribute in early opsets and an input in later ones."""
    if operand is None:
        return attribute(node.proto, name, ())
    if operand.element in FLOAT_TYPES:
        raise TypeError(f"{name} must be integers")
    return tuple(operand.read().reshape(-1).tolist())


def _transpose(node: Node, x: Constant) -> list[Constant]:
    return [x.transposed(attribute(node.proto, "perm", tuple(reversed(range(len(x.shape))))))]


def _reshape(node: Node, x: Constant, target: Constant | None = None) -> list[Constant]:
    sizes = _integers(node, "shape", target)
    if not attribute(node.proto, "allowzero", 0):
        sizes = tuple(size or x.shape[axis] for axis, size in enumerate(sizes))
    return [x.reshaped(sizes)]


def _flatten(node: Node, x: Constant) -> list[Constant]:
    return [x.reshaped((math.prod(x.shape[: attribute(node.proto, "axis", 1)]), -1))]


def _squeeze(node: Node, x: Constant, axes: Constant | None = None) -> list[Constant]:
    chosen = _integers(node, "axes", axes)
    if axes and not chosen:
        return []  # Hosts disagree on what an empty list means.
    return [x.reshaped(np.broadcast_to(False, x.shape).squeeze(chosen or None).shape)]


def _unsqueeze(node: Node, x: Constant, axes: Constant | None = None) -> list[Constant]:
    expanded = np.expand_dims(np.broadcast_to(False, x.shape), _integers(node, "axes", axes))
    return [x.reshaped(expanded.shape)]


def _slice(node: Node, x: Constant, *operands: Constant | None) -> list[Constant]:
    starts, stops, axes, strides = (
        _integers(node, name, operand)
        for name, operand in zip(
            ("starts", "ends", "axes", "steps"), (*operands, None, None, None, None), strict=False
        )
    )
    if any(stride < 1 for stride in strides):
        return []  # Going backwards, ONNX clamps otherwise than NumPy.
    count = len(starts)
    for piece in zip(axes or range(count), starts, stops, strides or (1,) * count, strict=True):
        x = x.sliced(*piece)
    return [x]


def _split(node: Node, x: Constant, split: Constant | None = None) -> list[Constant]:
    axis, count = attribute(node.proto, "axis", 0), len(node.outputs)
    sizes = _integers(node, "split", split) or (-(-x.shape[axis] // count),) * count
    stops = np.cumsum(sizes).tolist()
    return [x.sliced(axis, stop - size, stop) for size, stop in zip(sizes, stops, strict=True)]


def sequence_item(node: Node, position: Constant, x: Constant, split: Constant) -> Constant:
    """One of the pieces that this SplitToSequence makes."""
    axis = attribute(node.proto, "axis", 0)
    [at], sizes, length = _integers(node, "", position), _integers(node, "", split), x.shape[axis]
    if not split.shape:
        start = range(0, length, sizes[0])[at]
        return x.sliced(axis, start, start + sizes[0])
    if min(sizes) < 0 or sum(sizes) != length:
        raise ValueError("the pieces do not make the whole")
    return x.sliced(axis, sum(sizes[:at]), sum(sizes[:at]) + sizes[at])


def _cast(node: Node, x: Constant, like: Constant | None = None) -> list[Constant]:
    element = like.element if like else attribute(node.proto, "to", 0)
    if element == x.element:
        return [x]
    # Only where every host rounds as NumPy does.
    narrows = x.element == TensorProto.FLOAT and element == TensorProto.FLOAT16
    widens = x.element == TensorProto.INT32 and element == TensorProto.INT64
    if not (narrows or widens or element in (TensorProto.FLOAT, TensorProto.DOUBLE)):
        return []
    dtype = STORED_TYPES[element]
    return [x.then(Step("cast", element, lambda values: values.astype(dtype)), element)]


def _scale(node: Node, x: Constant, factor: Constant) -> list[Constant]:
    """The same float32 operation that the host would do."""
    if node.op == "Mul" and factor.size > x.size:
        x, factor = factor, x
    if (
        {x.element, factor.element} != {TensorProto.FLOAT}
        or np.broadcast_shapes(x.shape, factor.shape) != x.shape
        or any(step.kind == "scale" for step in factor.steps)
    ):
        return []
    operate = np.multiply if node.op == "Mul" else np.divide
    return [x.then(Step("scale", (node.op, factor), lambda values: operate(values, factor.read())))]


def _sqrt(node: Node, x: Constant) -> list[Constant]:
    return [x.then(Step("sqrt", None, np.sqrt))] if x.element == TensorProto.FLOAT else []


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
    "Cast": _cast,
    "CastLike": _cast,
    "Mul": _scale,
    "Div": _scale,
    "Sqrt": _sqrt,
}
