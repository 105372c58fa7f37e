"""Writes a FunctionDef of our own, node by node."""

from __future__ import annotations

import base64
import hashlib
import re
from collections.abc import Mapping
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
# Saving a model again puts more around a function's name.
DIGEST_NAME = re.compile(r"kp[A-Z2-7]{10}")


class Body:
    """Each method adds nodes, and returns the name of a result. `terse` names them by number."""

    def __init__(self, terse: bool = False) -> None:
        self.nodes: list[NodeDef] = []
        self._terse = terse

    def add(self, kind: str, /, *inputs: str, **attrs: AttrValue) -> str:
        """The attribute T, where the op has one, is float32 unless given."""
        definition = op_def_registry.get(kind)
        if any(attr.name == "T" for attr in definition.attr):
            attrs.setdefault("T", _FLOAT)
        name = f"{'n' if self._terse else kind + '_'}{len(self.nodes)}"
        self.nodes.append(NodeDef(name=name, op=kind, input=inputs, attr=attrs))
        return f"{name}:{definition.output_arg[0].name}:0"

    def call(self, function: FunctionDef, *inputs: str) -> str:
        return self.add("PartitionedCall", *inputs, **call_attrs(function))

    def constant(self, value: Any, dtype: type[np.generic] = np.float32) -> str:
        tensor = tf.make_tensor_proto(np.asarray(value, dtype))
        return self.add("Const", dtype=AttrValue(type=tensor.dtype), value=AttrValue(tensor=tensor))

    def reshape(self, value: str, *shape: int) -> str:
        return self.add("Reshape", value, self.constant(shape, np.int64), Tshape=_INT64)

    def integer(self, value: int | str) -> str:
        return value if isinstance(value, str) else self.constant(value, np.int64)

    def vector(self, *values: int | str) -> str:
        return self.add("Pack", *map(self.integer, values), T=_INT64, N=AttrValue(i=len(values)))

    def unstack(self, vector: str, count: int) -> list[str]:
        first = self.add("Unpack", vector, T=_INT64, num=AttrValue(i=count))
        return [f"{first.removesuffix(':0')}:{position}" for position in range(count)]

    def define(self, inputs: Mapping[str, int], result: str, name: str = "") -> FunctionDef:
        """By default the name is a digest of the content, since a process shares its functions
        between all the models that it loads."""
        function = FunctionDef(
            signature={
                "input_arg": [{"name": key, "type": code} for key, code in inputs.items()],
                "output_arg": [{"name": "y", "type": _FLOAT.type}],
            },
            node_def=self.nodes,
            ret={"y": result},
        )
        if not name:
            digest = hashlib.sha256(function.SerializeToString(deterministic=True)).digest()
            name = "kp" + base64.b32encode(digest).decode()[:10]
        function.signature.name = name
        return function


def call_attrs(function: FunctionDef) -> dict[str, AttrValue]:
    """For a PartitionedCall. Inside a function, naming another as an op can break the loader."""
    signature = function.signature
    return {
        "f": AttrValue(func={"name": signature.name}),
        "Tin": AttrValue(list={"type": [arg.type for arg in signature.input_arg]}),
        "Tout": AttrValue(list={"type": [arg.type for arg in signature.output_arg]}),
    }
