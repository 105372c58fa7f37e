"""The nodes of a tagged op; docs/internals/tensorflow-plugin.md explains them."""

from __future__ import annotations

import re
from collections.abc import Sequence

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.config_pb2 import ConfigProto

from annc_opt.formats.tensorflow.analysis.graph import attr
from kpgemm import _ops
from kpgemm._ops import TAG_NAMES, TaggedOp

# The plugin's kernel is registered for exactly these bytes.
SELECTOR: bytes = ConfigProto(
    experimental={"session_metadata": {"name": "kpgemm.v1"}}
).SerializeToString()

# In the name of each node and body that stands for a tagged op.
STEM = "kpgemm"
_PREFIX = "_annc_"
SPEC_TAG = _PREFIX + "spec"
_TRUE = AttrValue(b=True)
_FLOAT = AttrValue(type=tf.float32.as_datatype_enum)


def call_nodes(
    name: str, op: TaggedOp, inputs: Sequence[str], *, in_function: bool, device: str = ""
) -> list[NodeDef]:
    """A barrier for each data input, in order, a pivot, and the call, which is named `name`.

    `inputs` are those of the op, then any control inputs. Inside a function the
    result is `name:output:0`.
    """
    types = input_types(op)
    data, controls = inputs[: len(types)], inputs[len(types) :]

    def guarded(role: str, dtype: int, source: str) -> NodeDef:
        return barrier(f"{name}/{STEM}_{role}", dtype, [source, *controls], device)

    barriers = [guarded(*typed, source) for typed, source in zip(types.items(), data, strict=True)]
    # Inlining makes each call that waits for nothing wait for a node outside its loop, if that
    # loop is already lowered, and the graph then cannot run. Grappler drops any other control edge.
    pivot = guarded("pivot", next(iter(types.values())), data[0])
    port = ":output:0" if in_function else ""
    call = NodeDef(
        name=name,
        op="PartitionedCall",
        input=[*(each.name + port for each in barriers), f"^{pivot.name}", *controls],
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
    keep_out_of_clusters(call)
    return [*barriers, pivot, call]


def barrier(name: str, dtype: int, inputs: Sequence[str], device: str = "") -> NodeDef:
    """Without it, Grappler moves a constant input into the function, out of our reach."""
    attrs = {"T": AttrValue(type=dtype), "_grappler_do_not_remove": _TRUE}
    node = NodeDef(name=name, op="Identity", input=inputs, device=device, attr=attrs)
    keep_out_of_clusters(node)
    return node


def read_call(node: NodeDef) -> TaggedOp | None:
    """The op that a tagged call runs, or None for any other node. ValueError on damaged tags."""
    if node.op != "PartitionedCall":
        return None
    present = {tag: _text(node, _PREFIX + tag) for tag in TAG_NAMES if _PREFIX + tag in node.attr}
    if not present and attr(node, "config_proto").s != SELECTOR:
        return None
    op = _ops.parse(present)
    if sum(not source.startswith("^") for source in node.input) != len(input_types(op)):
        raise ValueError(f"the call's inputs do not match its tag {spec_of(node)!r}")
    return op


def layout_of(call: NodeDef) -> str:
    return _text(call, "_annc_rhs_format") + _text(call, "_annc_lhs_format")


def spec_of(call: NodeDef) -> str:
    return _text(call, SPEC_TAG)


def _text(node: NodeDef, key: str) -> str:
    return str(attr(node, key).s.decode(errors="replace"))


def is_selected(node: NodeDef) -> bool:
    """Whether our kernel takes it. Taking a gradient gives a call more outputs."""
    return bool(
        node.op == "PartitionedCall"
        and attr(node, "config_proto").s == SELECTOR
        and attr(node, "Tout").list.type == [_FLOAT.type]
    )


def is_barrier(node: NodeDef) -> bool:
    """Whether it is one of the Identity nodes before a call, the pivot included."""
    return bool(node.op == "Identity" and attr(node, "_grappler_do_not_remove").b)


def keep_out_of_clusters(node: NodeDef) -> None:
    """Hide a node from XLA's auto-clustering, which would copy a weight that leaves a cluster."""
    node.attr["_XlaCompile"].b = False


def function_name(op: TaggedOp) -> str:
    return re.sub(r"\W", "_", "_".join([STEM, *op.tags.values()]))


def tags(op: TaggedOp) -> dict[str, AttrValue]:
    return {_PREFIX + tag: AttrValue(s=text.encode()) for tag, text in op.tags.items()}


def input_types(op: TaggedOp) -> dict[str, int]:
    return {name: tf.as_dtype(element).as_datatype_enum for name, element in op.inputs.items()}
