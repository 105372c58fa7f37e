"""The shapes in a frozen graph, which unlike a SavedModel seldom has them noted."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from annc_opt.formats.tensorflow.analysis.graph import Frame, Linked

# Only these need more than a rank: the width of the input tells whether a convolution has groups.
_IN_NEED = ("Conv2D", "DepthwiseConv2dNative")
_LARGEST_LIST = 64


def infer(frame: Frame) -> Mapping[str, Sequence[Any]]:
    """The shape of each output of each node, by TensorFlow's own inference. Empty if that fails."""
    is_needed = any(n.op in _IN_NEED and "_output_shapes" not in n.proto.attr for n in frame.nodes)
    if frame.function or not is_needed:
        return {}
    with tf.Graph().as_default() as graph:
        try:
            tf.graph_util.import_graph_def(GraphDef(node=map(_outline, frame.nodes)), name="")
        except (ValueError, tf.errors.OpError):
            return {}
    return {op.name: [out.shape.as_proto() for out in op.outputs] for op in graph.get_operations()}


def _outline(node: Linked) -> NodeDef:
    """The node without what inference has no use for. A weight becomes a placeholder."""
    tensor = node.attr("value").tensor
    if node.op == "Const" and tf.TensorShape(tensor.tensor_shape).num_elements() > _LARGEST_LIST:
        attrs = {"dtype": {"type": tensor.dtype}, "shape": {"shape": tensor.tensor_shape}}
        return NodeDef(name=node.name, op="Placeholder", attr=attrs)
    inputs = [f"{each.node.name}:{each.position}" for each in node.inputs]
    public = {key: value for key, value in node.proto.attr.items() if not key.startswith("_")}
    return NodeDef(name=node.name, op=node.op, input=inputs, attr=public)
