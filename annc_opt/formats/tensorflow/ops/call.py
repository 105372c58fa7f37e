"""The nodes of a tagged op; docs/internals/hosts.md#tensorflow explains them."""

from __future__ import annotations

import re
from collections.abc import Sequence

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.config_pb2 import ConfigProto

from annc_opt.formats.tensorflow.analysis.graph import attr
from kpgemm.shared import ops
from kpgemm.shared.ops import TAG_NAMES, TaggedOp

# The plugin's kernel is registered for exactly these bytes.
SELECTOR: bytes = ConfigProto(
    experimental={"session_metadata": {"name": "kpgemm.v1"}}
).SerializeToString()

# In the name of each node and body that stands for a tagged op.
STEM = "kpgemm"
# Raise it in a release that changes any op's body: one graph may import models of two releases,
# and TensorFlow refuses two different functions of one name.
_BODY_REVISION = 2
_PREFIX = "_annc_"
_TRUE = AttrValue(b=True)
_FLOAT = AttrValue(type=tf.float32.as_datatype_enum)


def call_nodes(name: str, op: TaggedOp, inputs: Sequence[str], device: str = "") -> list[NodeDef]:
    """A barrier for each of the op's inputs, a pivot, and the call, which is named `name`."""
    types = input_types(op)

    def barrier(role: str, dtype: int, source: str) -> NodeDef:
        """Without it, Grappler moves a constant input into the function, out of our reach."""
        attrs = {"T": AttrValue(type=dtype), "_grappler_do_not_remove": _TRUE}
        own_name = f"{name}/{STEM}_{role}"
        return NodeDef(name=own_name, op="Identity", input=[source], device=device, attr=attrs)

    barriers = [barrier(*typed, each) for typed, each in zip(types.items(), inputs, strict=True)]
    # Inlining makes each call that waits for nothing wait for a node outside its loop, if that
    # loop is already lowered, and the graph then cannot run. Grappler drops any other control edge.
    pivot = barrier("pivot", next(iter(types.values())), inputs[0])
    call = NodeDef(
        name=name,
        op="PartitionedCall",
        input=[*(each.name for each in barriers), f"^{pivot.name}"],
        # Grappler logs an error where a call to an `api_implements` function has no device.
        device=device or "/device:CPU:0",
        attr={
            "f": AttrValue(func={"name": function_name(op)}),
            "Tin": AttrValue(list={"type": list(types.values())}),
            "Tout": AttrValue(list={"type": [_FLOAT.type]}),
            "config": AttrValue(s=b""),
            "config_proto": AttrValue(s=SELECTOR),
            "executor_type": AttrValue(s=b""),
            **tags(op),
        },
    )
    nodes = [*barriers, pivot, call]
    for node in nodes:
        keep_out_of_clusters(node)
    return nodes


def read_call(node: NodeDef) -> TaggedOp | None:
    """The op that a tagged call runs, or None for any other node. ValueError on damaged tags."""
    if node.op != "PartitionedCall":
        return None
    present = tags_on(node)
    if not present and attr(node, "config_proto").s != SELECTOR:
        return None
    op = ops.parse(present)
    if sum(not source.startswith("^") for source in node.input) != len(input_types(op)):
        raise ValueError(f"the call's inputs do not match its tag {present['spec']!r}")
    return op


def tags_on(node: NodeDef) -> dict[str, str]:
    present = (tag for tag in TAG_NAMES if _PREFIX + tag in node.attr)
    return {tag: node.attr[_PREFIX + tag].s.decode(errors="replace") for tag in present}


def is_barrier(node: NodeDef) -> bool:
    """Whether it is one of the Identity nodes before a call, the pivot included."""
    return bool(node.op == "Identity" and attr(node, "_grappler_do_not_remove").b)


def keep_out_of_clusters(node: NodeDef) -> None:
    """Hide a node from XLA's auto-clustering, which would copy a weight that leaves a cluster."""
    node.attr["_XlaCompile"].b = False


def function_name(op: TaggedOp) -> str:
    return re.sub(r"\W", "_", "_".join([f"{STEM}{_BODY_REVISION}", *op.tags.values()]))


def tags(op: TaggedOp) -> dict[str, AttrValue]:
    return {_PREFIX + tag: AttrValue(s=text.encode()) for tag, text in op.tags.items()}


def input_types(op: TaggedOp) -> dict[str, int]:
    return {name: tf.as_dtype(element).as_datatype_enum for name, element in op.inputs.items()}
