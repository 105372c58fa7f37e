"""Adds nodes to a frame."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.framework import op_def_registry

from annc_opt.formats.tensorflow.analysis.graph import Frame, Node, Output
from annc_opt.ir.constant import Shape

RESOURCE: int = tf.resource.as_datatype_enum


def type_code(dtype: Any) -> int:
    return int(tf.as_dtype(dtype).as_datatype_enum)


def numpy_dtype(name: str) -> np.dtype[Any]:
    """The NumPy type of this name, through TensorFlow, which adds bfloat16."""
    dtype: np.dtype[Any] = np.dtype(tf.as_dtype(name).as_numpy_dtype)
    return dtype


def type_attr(dtype: Any) -> AttrValue:
    return AttrValue(type=type_code(dtype))


def shape_proto(shape: Shape) -> Any:
    return tf.TensorShape(shape).as_proto()


def first_output(node: Node) -> Output:
    outputs = op_def_registry.get(node.op).output_arg
    return Output(node, 0, outputs[0].name if outputs else "")


def _named(text: str, known: Mapping[str, Output]) -> Output:
    """The output that a function's edge, such as "split:output:1", means."""
    name, *place = text.split(":")
    return Output(known[name].node, int(place[1]), place[0]) if place else known[name]


class Builder:
    """Adds nodes to a frame, named under `scope`. Each method returns the new node's output."""

    def __init__(
        self, frame: Frame, scope: str, device: str = "", beside: Node | None = None, mark: str = ""
    ) -> None:
        """In a TensorFlow 1 loop, a node with no input must wait for one `beside` it.

        `mark` goes before the op in each name that is made here.
        """
        self._frame = frame
        self._scope = scope
        self._mark = mark
        self.device = device
        self._beside = [beside] if beside and frame.has_flow_ops else []

    def within(self, scope: str) -> Builder:
        """A builder like this one that names its nodes under another scope."""
        other = copy.copy(self)
        other._scope = scope
        return other

    def add(self, op: str, *inputs: Output, **attrs: AttrValue) -> Output:
        """Add one node. Its attribute T, if the op has one, is float32 unless given."""
        if any(attr.name == "T" for attr in op_def_registry.get(op).attr):
            attrs.setdefault("T", type_attr(tf.float32))
        proto = NodeDef(
            name=f"{self._scope}/{self._mark}{op}", op=op, device=self.device, attr=attrs
        )
        return self._insert(proto, inputs)

    def adopt(self, protos: Iterable[NodeDef], given: Mapping[str, Output]) -> Output:
        """Add ready-made nodes, whose inputs name each other or the keys of `given`."""
        known = dict(given)
        for proto in protos:
            data = [_named(text, known) for text in proto.input if text[0] != "^"]
            result = self._insert(proto, data)
            result.node.controls += [known[text[1:]].node for text in proto.input[len(data) :]]
            known[proto.name] = result
            result.node.name = f"{self._scope}/{proto.name.rpartition('/')[2]}"
        return result

    def constant(self, value: Any, dtype: Any = np.int32) -> Output:
        tensor = tf.make_tensor_proto(value, dtype)
        return self.add("Const", dtype=AttrValue(type=tensor.dtype), value=AttrValue(tensor=tensor))

    def reshape(self, x: Output, shape: Sequence[int], dtype: Any = np.float32) -> Output:
        sizes = self.constant(list(shape), np.int64)
        return self.add("Reshape", x, sizes, T=type_attr(dtype), Tshape=type_attr(np.int64))

    def transpose(self, x: Output, order: Sequence[int]) -> Output:
        """Transpose x, unless the order is empty."""
        return self.add("Transpose", x, self.constant(list(order))) if order else x

    def _insert(self, proto: NodeDef, inputs: Iterable[Output]) -> Output:
        node = Node(proto, inputs)
        node.controls = [] if node.inputs else list(self._beside)
        self._frame.nodes.append(node)
        self._frame.added.add(node)
        return first_output(node)
