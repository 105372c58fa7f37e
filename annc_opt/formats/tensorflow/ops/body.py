"""The function that a tagged call names: the op in stock TensorFlow."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from annc_opt.formats.tensorflow.edit.builder import type_attr
from annc_opt.formats.tensorflow.ops.call import function_name, input_types, tags
from annc_opt.formats.tensorflow.ops.definition import Body
from kpgemm._format import Format
from kpgemm._ops.matmul import Op

_TRUE = AttrValue(b=True)
_FLOAT = type_attr(np.float32)
_INT32 = type_attr(np.int32)
_INT64 = type_attr(np.int64)


def reference_function(op: Op) -> FunctionDef:
    """Equal ops give equal functions, under the same name.

    x may be a vector only where the weight is one right operand and x is not transposed.
    """
    body = Body()
    y = _activated(body, op.activation, _linear(body, op, _unpacked(body, op.format), op.format.n))
    return _marked(body, input_types(op), tags(op), y, function_name(op))


def activation_nodes(activation: str, y: str) -> list[NodeDef]:
    """An activation of `y` in stock ops, named as inside a function. The last is the result."""
    body = Body()
    _activated(body, activation, y)
    return body.nodes


def _linear(body: Body, op: Op, weight: str, features: int) -> str:
    y = _product(body, op, weight)
    if op.bias:
        bias = body.reshape("bias", features, 1) if op.format.is_left else "bias"
        y = body.add("AddV2", y, bias)
    return body.add("AddV2", y, "residual") if op.residual else y


def _marked(
    body: Body, inputs: Mapping[str, int], marks: Mapping[str, AttrValue], y: str, name: str = ""
) -> FunctionDef:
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
        **marks,
    )
    function = body.define(inputs, marker, name)
    # This keeps the executor from inlining the call, but not XLA. With _noinline, XLA would take a
    # data-dependent row count in a loop or a branch for its upper bound.
    function.attr["api_implements"].s = function.signature.name.encode()
    return function


def _widened(body: Body, stored: Format) -> str:
    if stored.element == "float32":
        return "weight"
    return body.add("Cast", "weight", SrcT=type_attr(tf.as_dtype(stored.element)), DstT=_FLOAT)


def _unpacked(body: Body, stored: Format) -> str:
    """The weight as float32 (*stack, k, n), which for a left operand is its transpose."""
    matrices = math.prod(stored.stack)
    weight = body.reshape(_widened(body, stored), matrices, stored.matrix_size)
    columns = []
    for run in stored.panel_runs():
        begin = body.constant([0, run.start], np.int64)
        size = body.constant([matrices, run.stop - run.start], np.int64)
        panels = body.add("Slice", weight, begin, size, Index=_INT64)
        panels = body.reshape(panels, matrices, run.panels, stored.k, run.width)
        panels = body.add("Transpose", panels, body.constant([0, 2, 1, 3], np.int32))
        columns.append(body.reshape(panels, matrices, stored.k, run.panels * run.width))
    return body.reshape(_joined(body, columns or [weight]), *stored.stack, stored.k, stored.n)


def _joined(body: Body, columns: list[str]) -> str:
    if len(columns) == 1:
        return columns[0]
    return body.add("ConcatV2", *columns, body.constant(2, np.int32), N=AttrValue(i=len(columns)))


def _product(body: Body, op: Op, weight: str) -> str:
    transposed = AttrValue(b=op.transposed)
    if op.format.is_left:
        return body.add("BatchMatMulV2", weight, "x", adj_x=_TRUE, adj_y=transposed)
    if op.format.stack or op.transposed:
        return body.add("BatchMatMulV2", "x", weight, adj_x=transposed)
    # Unlike BatchMatMul, this takes a vector, and runs a whole batch as one product.
    return body.add("Einsum", "x", weight, equation=AttrValue(s=b"...k,kn->...n"), N=AttrValue(i=2))


def _activated(body: Body, activation: str | None, y: str) -> str:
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
