"""Writes stock nodes that are valid in a given opset."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, TensorProto, helper, numpy_helper

from annc_opt.ir import Shape
from kpgemm._ops.matmul import Op

# Integers are given outright, or by the name of an attribute of the enclosing function.
Integers = Shape | str


class Builder:
    def __init__(
        self, opset: int, fresh_name: Callable[[str], str], has_large_weights: bool = False
    ) -> None:
        self.opset = opset
        self.has_large_weights = has_large_weights  # whether unpacking them needs pauses
        self.nodes: list[NodeProto] = []
        self._fresh_name = fresh_name

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.add_node(op_type, inputs, 1, **attributes).output[0]

    def nested(self) -> Builder:
        """For a subgraph, whose names must differ from ours."""
        return Builder(self.opset, self._fresh_name)

    def finish(self, output: str) -> list[NodeProto]:
        """The nodes, with the last one's result named `output`."""
        self.nodes[-1].output[0] = output
        return self.nodes

    def floats(self, values: Any) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(values, np.float32)))

    def integers(self, values: Integers) -> str:
        if isinstance(values, str):
            result = self.add("Constant")
            self._refer("value", AttributeProto.TENSOR, values)
        else:
            result = self.add("Constant", value=self.integer_tensor(values))
        return result if self.opset >= 9 else self.add("Cast", result, to=TensorProto.INT64)

    def integer_tensor(self, values: Shape) -> TensorProto:
        """Before opset 9 a Constant holds only floats."""
        element = TensorProto.INT64 if self.opset >= 9 else TensorProto.DOUBLE
        return helper.make_tensor("", element, [len(values)], values)

    @property
    def axes_are_inputs(self) -> bool:
        return self.opset >= 13

    def reshape(self, x: str, shape: Integers) -> str:
        return self.add("Reshape", x, self.integers(shape))

    def transpose(self, x: str, axes: Shape) -> str:
        return x if list(axes) == sorted(axes) else self.add("Transpose", x, perm=axes)

    def squeeze(self, x: str, axis: int) -> str:
        if self.axes_are_inputs:
            return self.add("Squeeze", x, self.integers((axis,)))
        return self.add("Squeeze", x, axes=[axis])

    def pad(self, x: str, pads: Shape) -> str:
        """With zeros. `pads` holds the amounts before each axis, and then those after."""
        if self.opset >= 11:
            return self.add("Pad", x, self.integers(pads))
        return self.add("Pad", x, pads=pads)

    def corner(self, x: str, shape: Shape) -> str:
        """The part of x that starts at its first value and has this shape."""
        starts = (0,) * len(shape)
        if self.opset >= 10:
            return self.add("Slice", x, self.integers(starts), self.integers(shape))
        return self.add("Slice", x, starts=starts, ends=shape)

    def split(self, x: str, axis: int, sizes: Integers, count: int) -> list[str]:
        if self.axes_are_inputs:
            node = self.add_node("Split", (x, self.integers(sizes)), count, axis=axis)
        elif isinstance(sizes, str):
            node = self.add_node("Split", (x,), count, axis=axis)
            self._refer("split", AttributeProto.INTS, sizes)
        else:
            node = self.add_node("Split", (x,), count, axis=axis, split=sizes)
        return list(node.output)

    def product(self, op: Op, x: str, weight: str, *addends: str) -> NodeProto:
        """What a tagged op computes, from its plain weight. Returns the MatMul.

        We only tag a transposed x of rank 2, and a left operand's bias where x is no vector.
        """
        if op.transposed:
            x = self.transpose(x, (1, 0))
        matmul = self.add_node("MatMul", (weight, x) if op.format.is_left else (x, weight), 1)
        y = matmul.output[0]
        if op.bias and op.format.is_left:
            addends = (self.reshape(addends[0], (-1, 1)), *addends[1:])
        for addend in addends:
            y = self.add("Add", y, addend)
        if op.activation:
            self.activation(op.activation, y)
        return matmul

    def activation(self, name: str, x: str) -> str:
        """Spelt as PyTorch exports it, which ONNX Runtime knows how to fuse."""
        if name == "silu":
            return self.add("Mul", x, self.add("Sigmoid", x))
        if not name.startswith("gelu"):
            return self.add(name.capitalize(), x)
        if self.opset >= 20:
            return self.add("Gelu", x, approximate="none" if name == "gelu" else "tanh")
        if name == "gelu":
            step = self.add("Erf", self.add("Div", x, self.floats(math.sqrt(2))))
            gated = self.add("Mul", x, self.add("Add", step, self.floats(1)))
            return self.add("Mul", gated, self.floats(0.5))
        cubic = self.add("Mul", self.add("Pow", x, self.floats(3)), self.floats(0.044715))
        inner = self.add("Mul", self.add("Add", x, cubic), self.floats(math.sqrt(2 / math.pi)))
        gate = self.add("Add", self.add("Tanh", inner), self.floats(1))
        return self.add("Mul", self.add("Mul", x, self.floats(0.5)), gate)

    def add_node(
        self, op_type: str, inputs: tuple[str, ...], outputs: int, **attributes: Any
    ) -> NodeProto:
        names = [self._fresh_name(op_type) for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, names, **attributes))
        return self.nodes[-1]

    def _refer(self, name: str, kind: AttributeProto.AttributeType, parameter: str) -> None:
        self.nodes[-1].attribute.add(name=name, type=kind, ref_attr_name=parameter)
