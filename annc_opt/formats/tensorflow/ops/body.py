"""The function that a tagged call names: the op in stock TensorFlow, then the marker."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef

from annc_opt.formats.tensorflow.analysis.graph import Output
from annc_opt.formats.tensorflow.edit.builder import type_code
from annc_opt.formats.tensorflow.ops import loop
from annc_opt.formats.tensorflow.ops.call import function_name, input_types, tags
from annc_opt.formats.tensorflow.ops.function import FunctionWriter
from kpgemm.shared.ops import TaggedOp
from kpgemm.shared.ops.recurrent import Recurrent

_FLOAT = type_code(np.float32)


class _BodyWriter(FunctionWriter):
    def recur(self, op: Recurrent, inputs: Mapping[str, Output]) -> Output:
        return loop.write(self, op, inputs, loop.function_names(self.name))


def functions(op: TaggedOp) -> dict[str, FunctionDef]:
    """The op's function, and those that it calls."""
    name = function_name(op)
    called = loop.functions(op, loop.function_names(name)) if isinstance(op, Recurrent) else {}
    return {name: reference_function(op), **called}


def reference_function(op: TaggedOp) -> FunctionDef:
    """Equal ops give equal functions, under the same name."""
    name, types = function_name(op), input_types(op)
    ops = _BodyWriter(name, types)
    inputs = list(ops.parameters.values())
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
    function = ops.finish({"y": marker})
    # This keeps the executor from inlining the call, but not XLA. With _noinline, XLA would take a
    # data-dependent row count in a loop or a branch for its upper bound.
    function.attr["api_implements"].s = name.encode()
    return function
