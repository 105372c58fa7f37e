"""Adds nodes to a frame."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.framework import op_def_registry

from annc_opt.formats.tensorflow.analysis.graph import Frame, Linked, Output
from annc_opt.formats.tensorflow.analysis.view import dtype_of
from annc_opt.ir import Sizes

RESOURCE: int = tf.resource.as_datatype_enum


def type_code(dtype: Any) -> int:
    return int(tf.as_dtype(dtype).as_datatype_enum)


def numpy_dtype(name: str) -> np.dtype[Any]:
    """The NumPy type of this name, through TensorFlow, which adds bfloat16."""
    dtype: np.dtype[Any] = np.dtype(tf.as_dtype(name).as_numpy_dtype)
    return dtype


def type_attr(dtype: Any) -> AttrValue:
    return AttrValue(type=type_code(dtype))


def shape_proto(shape: Sizes) -> Any:
    return tf.TensorShape(shape).as_proto()


class Builder:
    """Adds nodes to a frame, named under `scope`. Each method returns the new node's output."""

    def __init__(
        self,
        frame: Frame,
        scope: str,
        device: str = "",
        beside: Linked | None = None,
        mark: str = "",
    ) -> None:
        """In a TensorFlow 1 loop, a node with no input must wait for one `beside` it.

        `mark` goes before the op in each name that is made here.
        """
        self._frame = frame
        self._scope = scope
        self._mark = mark
        self.device = device
        self._beside = [beside] if beside and frame.has_flow_ops else []

    def add(self, op: str, /, *inputs: Output, **attrs: Any) -> Output:
        """Add one node. The attributes that only describe its inputs may be left out."""
        given = {name: _attr_value(value) for name, value in attrs.items()}
        name = f"{self._scope}/{self._mark}{op}"
        attr = _describing(op, inputs) | given
        return self._insert(NodeDef(name=name, op=op, device=self.device, attr=attr), inputs)

    def adopt(self, protos: Iterable[NodeDef], given: Mapping[str, Output], scope: str) -> Output:
        """Add ready-made nodes under a scope. Their inputs name each other or keys of `given`."""
        known = dict(given)
        for proto in protos:
            data = [known[text] for text in proto.input if text[0] != "^"]
            result = self._insert(proto, data)
            result.node.controls += [known[text[1:]].node for text in proto.input[len(data) :]]
            known[proto.name] = result
            result.node.name = f"{scope}/{proto.name.rpartition('/')[2]}"
        return result

    def constant(self, values: Any, dtype: Any) -> Output:
        tensor = tf.make_tensor_proto(values, dtype)
        return self.add("Const", dtype=AttrValue(type=tensor.dtype), value=AttrValue(tensor=tensor))

    def _insert(self, proto: NodeDef, inputs: Iterable[Output]) -> Output:
        node = Linked(proto, inputs)
        node.controls = [] if node.inputs else list(self._beside)
        self._frame.nodes.append(node)
        self._frame.added.add(node)
        outputs = op_def_registry.get(node.op).output_arg
        return Output(node, 0, outputs[0].name if outputs else "")


def _attr_value(value: Any) -> AttrValue:
    if isinstance(value, AttrValue):
        return value
    if isinstance(value, tuple | list):
        return AttrValue(list={"i": value})
    fields: Mapping[type, str] = {bool: "b", int: "i", float: "f", str: "s"}
    return AttrValue(**{fields[type(value)]: value.encode() if isinstance(value, str) else value})


def _describing(op: str, inputs: Sequence[Output]) -> dict[str, AttrValue]:
    """The attributes that give the types and the number of an op's inputs."""
    definition, attrs = op_def_registry.get(op), dict[str, AttrValue]()
    defaults = {each.name: each.default_value for each in definition.attr if each.name != "T"}
    for arg in definition.input_arg:
        count = 1
        if arg.number_attr:  # No op that we write has a second list of inputs.
            count = len(inputs) - sum(not each.number_attr for each in definition.input_arg)
            attrs[arg.number_attr] = AttrValue(i=count)
        if arg.type_attr and inputs and arg.type_attr not in attrs:
            attrs[arg.type_attr] = type_attr(dtype_of(inputs[0]) or "float32")
        inputs = inputs[count:]
    return {name: value for name, value in attrs.items() if value != defaults.get(name)}
