"""The function that a tagged call names: the op in stock TensorFlow, then the marker."""

from __future__ import annotations

import numpy as np
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from annc_opt.formats.tensorflow.analysis.graph import Frame, Linked, Output
from annc_opt.formats.tensorflow.edit.builder import type_code
from annc_opt.formats.tensorflow.ops.algebra import TensorFlowAlgebra
from annc_opt.formats.tensorflow.ops.call import function_name, input_types, tags
from kpgemm.shared.ops import TaggedOp

_FLOAT = type_code(np.float32)


def reference_function(op: TaggedOp) -> FunctionDef:
    """Equal ops give equal functions, under the same name."""
    name, types = function_name(op), input_types(op)
    frame = Frame(None, [], Linked(NodeDef()))
    ops = TensorFlowAlgebra(frame, name)
    inputs = [
        Output(Linked(NodeDef(name=key, op="_Arg", attr={"T": AttrValue(type=code)})))
        for key, code in types.items()
    ]
    y = op.body(ops, inputs)
    # Taking a gradient gives the call more outputs, and Grappler then drops the unused ones, maybe
    # y itself. Every gradient needs this condition, and a bool output rules out our kernel.
    y = ops.add("Select", ops.constant(True, np.bool_), y, y)
    # XLA inlines the call, so it is this node that shows our extension the op and its inputs.
    marker = ops.add(
        "IdentityN",
        y,
        *inputs,
        T=AttrValue(list={"type": [_FLOAT, *types.values()]}),
        _annc_marker=True,
        _grappler_do_not_remove=True,
        **tags(op),
    )
    for position, node in enumerate(frame.nodes):
        node.name = node.proto.name = f"{node.op}_{position}"
        node.proto.input.extend(map(_edge, node.inputs))
    return FunctionDef(
        signature={
            "name": name,
            "input_arg": [{"name": key, "type": code} for key, code in types.items()],
            "output_arg": [{"name": "y", "type": _FLOAT}],
        },
        node_def=[node.proto for node in frame.nodes],
        ret={"y": _edge(marker)},
        # This keeps the executor from inlining the call, but not XLA. With _noinline, XLA would
        # take a data-dependent row count in a loop or a branch for its upper bound.
        attr={"api_implements": AttrValue(s=name.encode())},
    )


def _edge(output: Output) -> str:
    node, position, port = output
    return f"{node.name}:{port}:{position}" if port else node.name
