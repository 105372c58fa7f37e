"""The function that a tagged call names: the op in stock TensorFlow, then the marker."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from annc_opt.formats.formulas import FORMULAS
from annc_opt.formats.tensorflow.edit.builder import type_attr
from annc_opt.formats.tensorflow.ops import conv, matmul, transformer
from annc_opt.formats.tensorflow.ops.activations import activated
from annc_opt.formats.tensorflow.ops.call import function_name, input_types, tags
from annc_opt.formats.tensorflow.ops.definition import Body
from kpgemm._ops import TaggedOp

# By kind of op. A writer takes the body, the op and the names of its inputs, and gives the result.
WRITERS: dict[str, Callable[..., str]] = {
    "matmul": matmul.write,
    "chain": matmul.write_chain,
    "conv": conv.write,
    **dict.fromkeys(FORMULAS, transformer.write),
}

_TRUE = AttrValue(b=True)


def reference_function(op: TaggedOp) -> FunctionDef:
    """Equal ops give equal functions, under the same name."""
    body, inputs = Body(), input_types(op)
    y = WRITERS[op.kind](body, op, *inputs)
    # Taking a gradient gives the call more outputs, and Grappler then drops the unused ones, maybe
    # y itself. Every gradient needs this condition, and a bool output rules out our kernel.
    y = body.add("Select", body.constant(True, np.bool_), y, y)
    # XLA inlines the call, so it is this node that shows our extension the op and its inputs.
    marker = body.add(
        "IdentityN",
        y,
        *inputs,
        T=AttrValue(list={"type": [type_attr(np.float32).type, *inputs.values()]}),
        _annc_marker=_TRUE,
        _grappler_do_not_remove=_TRUE,
        **tags(op),
    )
    function = body.define(inputs, marker, function_name(op))
    # This keeps the executor from inlining the call, but not XLA. With _noinline, XLA would take a
    # data-dependent row count in a loop or a branch for its upper bound.
    function.attr["api_implements"].s = function.signature.name.encode()
    return function


def activation_nodes(activation: str, y: str) -> list[NodeDef]:
    """An activation of `y` in stock ops, named as inside a function. The last is the result."""
    body = Body()
    activated(body, activation, y)
    return body.nodes
