"""The ops that networks.py uses, in ONNX and in TensorFlow, with the same seeded weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


def floats(name: str, shape: Sequence[int | str] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)


class Weights:
    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def normal(self, shape: Sequence[int], scale: float) -> np.ndarray:
        return self._random.standard_normal(shape, np.float32) * np.float32(scale)


class OnnxBuilder(Weights):
    """Emits what PyTorch's exporter does at opset 17."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        name = f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [name], name, **attributes))
        return name

    def constant(self, value: Any) -> str:
        name = f"constant_{len(self.initializers)}"
        array = np.float32(value) if isinstance(value, float) else value
        self.initializers.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def dense(self, x: str, k: int, n: int, activation: str | None = None) -> str:
        w, bias = self.normal((k, n), k**-0.5), self.normal((n,), 0.1)
        y = self.op("Gemm", x, w.T, bias, transB=1)
        return self.op(activation.capitalize(), y) if activation else y

    def embed(self, ids: str, rows: int, width: int) -> str:
        return self.op("Gather", self.normal((rows, width), 0.1), ids)

    def sum(self, x: str, axis: int, keep: bool = False) -> str:
        return self.op("ReduceSum", x, [axis], keepdims=int(keep))

    def concat(self, parts: Sequence[str]) -> str:
        return self.op("Concat", *parts, axis=1)

    def transpose(self, x: str, order: Sequence[int]) -> str:
        return self.op("Transpose", x, perm=order)

    def scale(self, x: str, factor: float) -> str:
        return self.mul(x, factor)

    def save(self, inputs: list[onnx.ValueInfoProto], output: str, path: Path) -> None:
        outputs = [floats(output, None)]
        graph = helper.make_graph(self.nodes, "graph", inputs, outputs, self.initializers)
        opsets = [helper.make_opsetid("", 17)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)

    def __getattr__(self, name: str) -> Any:
        kind = "MatMul" if name == "matmul" else name.capitalize()
        return lambda *inputs: self.op(kind, *inputs)


class TensorFlowBuilder(Weights):
    """Emits what Keras does. Variables are made on the first trace and reused on later ones."""

    def __init__(self, tf: Any, variables: list[Any]) -> None:
        super().__init__()
        self.tf, self.variables, self.used = tf, variables, 0
        self.add, self.sub, self.mul = tf.add, tf.subtract, tf.multiply
        self.scale, self.matmul, self.sigmoid = tf.multiply, tf.matmul, tf.sigmoid
        self.reshape, self.transpose = tf.reshape, tf.transpose

    def variable(self, shape: Sequence[int], scale: float) -> Any:
        if self.used == len(self.variables):
            with self.tf.init_scope():
                self.variables.append(self.tf.Variable(self.normal(shape, scale)))
        self.used += 1
        return self.variables[self.used - 1]

    def dense(self, x: Any, k: int, n: int, activation: str | None = None) -> Any:
        y = self.tf.matmul(x, self.variable((k, n), k**-0.5))
        y = self.tf.nn.bias_add(y, self.variable((n,), 0.1))
        return getattr(self.tf.nn, activation)(y) if activation else y

    def embed(self, ids: Any, rows: int, width: int) -> Any:
        return self.tf.gather(self.variable((rows, width), 0.1), ids)

    def sum(self, x: Any, axis: int, keep: bool = False) -> Any:
        return self.tf.reduce_sum(x, axis, keepdims=keep)

    def concat(self, parts: Sequence[Any]) -> Any:
        return self.tf.concat(parts, axis=1)
