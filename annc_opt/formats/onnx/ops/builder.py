"""Collects new ONNX nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import NodeProto, TensorProto, helper, numpy_helper

from annc_opt.formats.onnx.io.tensors import element_named


class Builder:
    def __init__(self, opset: int, fresh_name: Callable[[str], str]) -> None:
        self.opset = opset
        self.nodes: list[NodeProto] = []
        self._fresh_name = fresh_name

    def add(self, op_type: str, /, *inputs: str, **attributes: Any) -> str:
        return self.add_node(op_type, inputs, 1, **attributes).output[0]

    def add_node(
        self, op_type: str, inputs: Sequence[str], outputs: int, /, **attributes: Any
    ) -> NodeProto:
        names = [self._fresh_name(op_type) for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, names, **attributes))
        return self.nodes[-1]

    def constant(self, values: ArrayLike, dtype: DTypeLike) -> str:
        array = np.asarray(values, dtype)
        if self.opset < 9 and array.dtype.kind != "f":  # a Constant then holds only floats
            floats = self.constant(array, np.float64)
            return self.add("Cast", floats, to=element_named(array.dtype.name))
        if array.dtype == np.int64:  # as a list, small numbers take a byte each
            listed = helper.make_tensor("", TensorProto.INT64, array.shape, array.ravel().tolist())
            return self.add("Constant", value=listed)
        return self.add("Constant", value=numpy_helper.from_array(array))

    def nested(self) -> Builder:
        """For a subgraph, whose names must differ from ours."""
        return Builder(self.opset, self._fresh_name)

    def finish(self, *outputs: str) -> list[NodeProto]:
        """The nodes, with these names for the last one's results."""
        self.nodes[-1].output[: len(outputs)] = outputs
        return self.nodes
