"""The graph form of a tagged op, format version 1; docs/tensorflow-plugin.md explains it."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.config_pb2 import ConfigProto
from tensorflow.python.framework import op_def_registry

from kpgemm._op import Format, Op

# The plugin's kernel is registered for exactly these bytes.
SELECTOR: bytes = ConfigProto(
    experimental={"session_metadata": {"name": "kpgemm.v1"}}
).SerializeToString()

_SPEC_TAG = "_annc_spec"
_FORMAT_TAGS = ("_annc_rhs_format", "_annc_lhs_format")
_TRUE = AttrValue(b=True)
_FLOAT = AttrValue(type=tf.float32.as_datatype_enum)
_INT64 = AttrValue(type=tf.int64.as_datatype_enum)


def reference_function(op: Op) -> FunctionDef:
    """The op in stock TensorFlow. Equal ops give equal functions, under the same name.

    x may be a vector only where the weight is one right operand and x is not transposed.
    """
    inputs = _input_types(op)
    body = _Body()
    y = _product(body, op, _unpacked(body, op.format))
    if op.bias:
        bias = body.reshape("bias", op.format.n, 1) if op.format.is_left else "bias"
        y = body.add("AddV2", y, bias)
    if op.residual:
        y = body.add("AddV2", y, "residual")
    y = _activated(body, op.activation, y)
    # Taking a gradient gives the call more outputs, and Grappler then drops the unused ones, maybe
    # y itself. Every gradient needs this condition, and a bool output rules out our kernel.
    y = body.add("Select", body.constant(True, np.bool_), y, y)
    # XLA inlines the call, so it is this node that shows our extension the op and its inputs.
    marker = body.add(
        "IdentityN",
        y,
        *inputs,
        T=AttrValue(list={"type": [_FLOAT.type, *inputs.values()]}),
        _annc_marker=_TRUE,
        _grappler_do_not_remove=_TRUE,
        **_tags(op),
    )
    return FunctionDef(
        signature={
            "name": _function_name(op),
            "input_arg": [{"name": name, "type": dtype} for name, dtype in inputs.items()],
            "output_arg": [{"name": "y", "type": _FLOAT.type}],
        },
        # This keeps the executor from inlining the call, but not XLA. With _noinline, XLA would
        # take a data-dependent row count in a loop or a branch for its upper bound.
        attr={"api_implements": AttrValue(s=_function_name(op).encode())},
        node_def=body.nodes,
        ret={"y": marker},
    )


def call_nodes(
    name: str, op: Op, inputs: Sequence[str], *, in_function: bool, device: str = ""
) -> list[NodeDef]:
    """A barrier for each data input, in order, a pivot, and the call, which is named `name`.

    `inputs` are (x, weight[, bias][, residual]), then any control inputs. Inside a function the
    result is `name:output:0`.
    """
    types = _input_types(op)
    data, controls = inputs[: len(types)], inputs[len(types) :]

    def barrier(role: str, dtype: int, source: str) -> NodeDef:
        return NodeDef(
            name=f"{name}/kpgemm_{role}",
            op="Identity",
            input=[source, *controls],
            device=device,
            attr={"T": AttrValue(type=dtype), "_grappler_do_not_remove": _TRUE},
        )

    # Without a barrier, Grappler moves a constant input into the function, out of our reach.
    barriers = [barrier(*typed, source) for typed, source in zip(types.items(), data, strict=True)]
    # Inlining makes each call that waits for nothing wait for a node outside its loop, if that
    # loop is already lowered, and the graph then cannot run. Grappler drops any other control edge.
    pivot = barrier("pivot", _FLOAT.type, data[0])
    port = ":output:0" if in_function else ""
    call = NodeDef(
        name=name,
        op="PartitionedCall",
        input=[*(each.name + port for each in barriers), f"^{pivot.name}", *controls],
        # Grappler logs an error where a call to an `api_implements` function has no device.
        device=device or "/device:CPU:0",
        attr={
            "f": AttrValue(func={"name": _function_name(op)}),
            "Tin": AttrValue(list={"type": list(types.values())}),
            "Tout": AttrValue(list={"type": [_FLOAT.type]}),
            "config": AttrValue(s=b""),
            "config_proto": AttrValue(s=SELECTOR),
            "executor_type": AttrValue(s=b""),
            **_tags(op),
        },
    )
    nodes = [*barriers, pivot, call]
    for node in nodes:
        keep_out_of_clusters(node)
    return nodes


def read_call(node: NodeDef) -> Op | None:
    """The op that a tagged call runs, or None for any other node. ValueError on damaged tags."""
    if node.op != "PartitionedCall":
        return None
    text = {
        key: node.attr[key].s.decode(errors="replace")
        for key in (*_FORMAT_TAGS, _SPEC_TAG)
        if key in node.attr
    }
    selected = "config_proto" in node.attr and node.attr["config_proto"].s == SELECTOR
    if not text and not selected:
        return None
    layouts = [text[key] for key in _FORMAT_TAGS if key in text]
    if len(layouts) != 1:
        raise ValueError("a tagged call needs exactly one of rhs_format and lhs_format")
    op = Op.parse(layouts[0], text.get(_SPEC_TAG, ""))
    if _tags(op).keys() != text.keys():
        raise ValueError(f"the layout {op.format.layout} needs the tag {op.format_tag}")
    if sum(not source.startswith("^") for source in node.input) != len(_input_types(op)):
        raise ValueError(f"the call's inputs do not match its tag {op.spec!r}")
    return op


def activation_nodes(activation: str, y: str) -> list[NodeDef]:
    """An activation of `y` in stock ops, named as inside a function. The last is the result."""
    body = _Body()
    _activated(body, activation, y)
    return body.nodes


def keep_out_of_clusters(node: NodeDef) -> None:
    """Hide a node from XLA's auto-clustering, which would copy a weight that leaves a cluster."""
    node.attr["_XlaCompile"].b = False


def _function_name(op: Op) -> str:
    return re.sub(r"\W", "_", f"kpgemm_{op.format.layout}_{op.spec}")


def _tags(op: Op) -> dict[str, AttrValue]:
    return {
        f"_annc_{op.format_tag}": AttrValue(s=op.format.layout.encode()),
        _SPEC_TAG: AttrValue(s=op.spec.encode()),
    }


def _input_types(op: Op) -> dict[str, int]:
    optional = [name for name in ("bias", "residual") if getattr(op, name)]
    return {
        "x": _FLOAT.type,
        "weight": tf.as_dtype(op.format.element).as_datatype_enum,
        **dict.fromkeys(optional, _FLOAT.type),
    }


class _Body:
    """The nodes of a function. Each method adds one and returns the name of its first output."""

    def __init__(self) -> None:
        self.nodes: list[NodeDef] = []

    def add(self, kind: str, *inputs: str, **attrs: AttrValue) -> str:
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


def _unpacked(body: _Body, stored: Format) -> str:
    """The weight as float32 (*stack, k, n), which for a left operand is its transpose."""
    weight, matrices = "weight", math.prod(stored.stack)
    if stored.element != "float32":
        narrow = AttrValue(type=tf.as_dtype(stored.element).as_datatype_enum)
        weight = body.add("Cast", weight, SrcT=narrow, DstT=_FLOAT)
    weight = body.reshape(weight, matrices, stored.matrix_size)
    columns = []
    for run in stored.panel_runs():
        begin = body.constant([0, run.start], np.int64)
        size = body.constant([matrices, run.stop - run.start], np.int64)
        panels = body.add("Slice", weight, begin, size, Index=_INT64)
        panels = body.reshape(panels, matrices, run.panels, stored.k, run.width)
        panels = body.add("Transpose", panels, body.constant([0, 2, 1, 3], np.int32))
        columns.append(body.reshape(panels, matrices, stored.k, run.panels * run.width))
    if len(columns) > 1:
        axis = body.constant(2, np.int32)
        columns = [body.add("ConcatV2", *columns, axis, N=AttrValue(i=len(columns)))]
    return body.reshape(columns[0] if columns else weight, *stored.stack, stored.k, stored.n)


def _product(body: _Body, op: Op, weight: str) -> str:
    transposed = AttrValue(b=op.transposed)
    if op.format.is_left:
        return body.add("BatchMatMulV2", weight, "x", adj_x=_TRUE, adj_y=transposed)
    if op.format.stack or op.transposed:
        return body.add("BatchMatMulV2", "x", weight, adj_x=transposed)
    # Unlike BatchMatMul, this takes a vector, and runs a whole batch as one product.
    return body.add("Einsum", "x", weight, equation=AttrValue(s=b"...k,kn->...n"), N=AttrValue(i=2))


def _activated(body: _Body, activation: str | None, y: str) -> str:
    def scaled(value: str, factor: float) -> str:
        return body.add("Mul", value, body.constant(factor))

    def gated(gate: str) -> str:
        return body.add("Mul", scaled(y, 0.5), body.add("AddV2", gate, body.constant(1)))

    match activation:
        case None:
            return y
        case "gelu":
            return gated(body.add("Erf", scaled(y, math.sqrt(0.5))))
        case "gelu-tanh":
            cube = body.add("Mul", body.add("Square", y), y)
            inner = body.add("AddV2", y, scaled(cube, 0.044715))
            return gated(body.add("Tanh", scaled(inner, math.sqrt(2 / math.pi))))
        case "silu":
            return body.add("Mul", y, body.add("Sigmoid", y))
        case _:
            return body.add({"relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh"}[activation], y)
