"""Writes a FunctionDef of our own, node by node."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.framework import op_def_registry

from annc_opt.formats.tensorflow.edit.builder import type_attr

_FLOAT = type_attr(np.float32)
_INT64 = type_attr(np.int64)


class Body:
    """Each method adds nodes, and returns the name of a result."""

    def __init__(self) -> None:
        self.nodes: list[NodeDef] = []

    def add(self, kind: str, /, *inputs: str, **attrs: AttrValue) -> str:
        """The attribute T, where the op has one, is float32 unless given."""
        definition = op_def_registry.get(kind)
        if any(attr.name == "T" for attr in definition.attr):
            attrs.setdefault("T", _FLOAT)
        name = f"{kind}_{len(self.nodes)}"
        self.nodes.append(NodeDef(name=name, op=kind, input=inputs, attr=attrs))
        return f"{name}:{definition.output_arg[0].name}:0"

    def constant(self, value: Any, dtype: type[np.generic] = np.float32) -> str:
        tensor = tf.make_tensor_proto(np.asarray(value, dtype))
        return self.add("Const", dtype=AttrValue(type=tensor.dtype), value=AttrValue(tensor=tensor))

    def reshape(self, value: str, *shape: int) -> str:
        return self.add("Reshape", value, self.constant(shape, np.int64), Tshape=_INT64)

    def transpose(self, value: str, *axes: int) -> str:
        return self.add("Transpose", value, self.constant(axes, np.int32))

    def slice(self, value: str, begin: Sequence[int], size: Sequence[int]) -> str:
        bounds = (self.constant(each, np.int64) for each in (begin, size))
        return self.add("Slice", value, *bounds, Index=_INT64)

    def define(self, inputs: Mapping[str, int], result: str, name: str) -> FunctionDef:
        return FunctionDef(
            signature={
                "name": name,
                "input_arg": [{"name": key, "type": code} for key, code in inputs.items()],
                "output_arg": [{"name": "y", "type": _FLOAT.type}],
            },
            node_def=self.nodes,
            ret={"y": result},
        )
