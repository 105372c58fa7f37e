"""Writes the float32 values that a quantized model's integers stand for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto

from annc_opt.formats.onnx.analysis.index import Node, Value
from annc_opt.formats.onnx.ops.algebra import OnnxAlgebra
from annc_opt.formats.onnx.widen import calibration
from annc_opt.ir import Constant, Shape
from annc_opt.names import Names

_INTEGERS = ("int8", "uint8", "int16", "uint16", "int32")
_LARGEST = float(np.finfo(np.float32).max)


class Unsupported(Exception):
    """The node stays as it is, and so do the integers that it reads."""


class Grid(NamedTuple):
    """An integer q stands for (q - zero) * scale."""

    scale: Value | None
    zero: Value | None

    def is_like(self, other: Grid) -> bool:
        pairs = zip(self, other, strict=True)
        return all(a is b or _number(a) == _number(b) is not None for a, b in pairs)


class Twin(NamedTuple):
    """A float32 value that equals an integer one, apart from the rounding."""

    name: str
    grid: Grid


class Reals(OnnxAlgebra):
    """Collects the nodes that take the place of one node. The dictionaries are the whole model's.

    `steps` holds the scale of the grid that each new Clip stands for, by the Clip's result.
    """

    def __init__(
        self, node: Node, names: Names, twins: dict[Value, Twin], steps: dict[str, float]
    ) -> None:
        super().__init__(node.opset, lambda hint: names.fresh(f"{node.name}/{hint}"))
        self.node, self.twins, self._steps = node, twins, steps

    def operand(self, at: int) -> Value:
        if (value := self.node.input(at)) is None:
            raise Unsupported
        return value

    def names(self, *positions: int) -> list[str]:
        """Those of the node's inputs, where an absent one is empty."""
        return [value.name if (value := self.node.input(at)) else "" for at in positions]

    def grid(self, scale: int, zero: int | None = None) -> Grid:
        """From the node's inputs. The zero point follows the scale unless its place is given."""
        return Grid(self.operand(scale), self.node.input(scale + 1 if zero is None else zero))

    def real(self, q: Value | None, grid: Grid, *axes: int) -> str:
        """A constant may have a scale for each position along these of its axes."""
        if q is None or (q.why_not_constant and not q.producer):
            raise Unsupported  # such as a weight that callers can override
        if (twin := self.twins.get(q)) and twin.grid.is_like(grid):
            return twin.name
        return self.dequantized(q.name, q, grid, axes)

    def real_at(self, at: int, *axes: int) -> str:
        """For an input that its scale and its zero point follow."""
        return self.real(self.operand(at), self.grid(at + 1), *axes)

    def dequantized(self, name: str, like: Value, grid: Grid, axes: Sequence[int] = ()) -> str:
        """`name` holds integers of the type of `like`."""
        scale, zero = grid
        if (zero or like).dtype not in _INTEGERS or _constant(scale).dtype != np.float32:
            raise Unsupported
        y = self.cast(name, "float32")
        if zero and _constant(zero).evaluate().any():
            y = self.apply("sub", y, self.cast(self._spread(zero, like, axes), "float32"))
        y = self.apply("mul", y, self._spread(scale, like, axes))
        # A mask's -3.4e38 can round to -inf. Integer ops never see that, but 0 * -inf is NaN.
        limits = np.iinfo((zero or like).dtype)
        reach = float(_constant(scale).evaluate().max(initial=0)) * (limits.max - limits.min)
        return self.clip(y, -_LARGEST, _LARGEST) if reach >= _LARGEST else y

    def float_op(self, op_type: str, *inputs: str, outputs: int = 1, **changes: Any) -> NodeProto:
        """With the name and the attributes of the node, less those that are changed to None."""
        given = list(inputs)
        while not given[-1]:
            given.pop()
        node = self.add_node(op_type, given, outputs, name=self.node.name, **changes)
        node.attribute.extend(e for e in self.node.proto.attribute if e.name not in changes)
        return node

    def clip_to(self, x: str, grid: Grid, dtype: str | None) -> None:
        """Give the node's result, x rounded to the grid, a twin that is at most clipped."""
        if len(self.node.outputs) != 1 or not (result := self.node.outputs[0]):
            raise Unsupported
        step, zero = _number(grid.scale), _number(grid.zero)
        is_float32 = _constant(grid.scale).dtype == np.float32
        if (
            dtype not in _INTEGERS
            or zero is None
            or not (is_float32 and step and 0 < step < math.inf)
        ):
            raise Unsupported
        limits = np.iinfo(dtype)
        low, high = (
            np.clip((end - zero) * step, -_LARGEST, _LARGEST) for end in (limits.min, limits.max)
        )
        if not calibration.is_only_measured(self.node, low):
            x = self.clip(x, float(low), float(high))
            self._steps[x] = step
        self.twins[result] = Twin(x, grid)

    def requantize(self, y: str, grid: Grid) -> None:
        """End an op that gives integers. Those are only computed if something still reads them."""
        scale, zero = grid
        if not (scale and zero and self.node.result):
            raise Unsupported
        self.clip_to(y, grid, zero.dtype)
        self.add("QuantizeLinear", y, scale.name, zero.name)
        self.finish(self.node.result.name)

    def _spread(self, numbers: Value | None, over: Value, axes: Sequence[int]) -> str:
        """The scales or the zero points, in a shape that broadcasts along the right axes."""
        stored = _constant(numbers)
        shape = () if stored.size == 1 else _along(_constant(over).shape, axes)
        if numbers is None or math.prod(shape) != stored.size:
            raise Unsupported
        return numbers.name if shape == stored.shape else self.reshape_to(numbers.name, shape)


def _along(shape: Shape, axes: Sequence[int]) -> Shape:
    if not all(-len(shape) <= axis < len(shape) for axis in axes):
        raise Unsupported
    kept = {axis % len(shape) for axis in axes}
    first = min(kept, default=len(shape))
    return tuple(shape[axis] if axis in kept else 1 for axis in range(first, len(shape)))


def _constant(value: Value | None) -> Constant:
    if value is None or value.constant is None:
        raise Unsupported
    return value.constant


def _number(value: Value | None) -> float | None:
    """That of a constant of one element. An absent zero point is 0."""
    if value is None:
        return 0
    stored = value.constant
    is_number = stored and stored.size == 1 and stored.dtype.kind in "fiu"
    return float(stored.evaluate().item()) if stored and is_number else None
