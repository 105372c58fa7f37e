"""Adds and drops a function's parameters and results, and a node's inputs and outputs.

TensorFlow repeats each of these lists in several attributes, which must all stay in step.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from tensorflow.core.framework.node_def_pb2 import NodeDef

from annc_opt.formats.tensorflow.analysis.graph import LOOP, Frame, Linked, Output, attr
from annc_opt.formats.tensorflow.edit.builder import RESOURCE, shape_proto, type_code
from annc_opt.ir.constant import Shape

_OUTPUT_SHAPES = ("output_shapes", "_output_shapes")
_READ_ONLY = "_read_only_resource_inputs"
# Hints about positions that TensorFlow can do without.
_HINTS = ("_handle_dtypes", "_handle_shapes", "_num_original_outputs")


def add_parameter(frame: Frame, dtype: np.dtype[Any], shape: Shape, is_handle: bool) -> Linked:
    assert frame.function
    function = frame.function
    arg = function.signature.input_arg.add(type=RESOURCE if is_handle else type_code(dtype))
    if is_handle:
        arg.handle_data.add(dtype=type_code(dtype), shape=shape_proto(shape))
    own_shape = shape_proto(() if is_handle else shape)
    function.arg_attr[len(frame.parameters)].attr["_output_shapes"].list.shape.append(own_shape)
    if "_input_shapes" in function.attr:
        function.attr["_input_shapes"].list.shape.append(own_shape)
    # Named by position alone, so that frames which differ only in their weights stay one function.
    node = Linked(NodeDef(name=f"stored_{len(frame.parameters)}", op="_Arg"))
    frame.parameters.append(node)
    frame.added.add(node)
    return node


def return_last_parameters(body: Frame, count: int) -> None:
    assert body.function
    signature = body.function.signature
    taken = {arg.name for arg in signature.output_arg}
    for arg, node in zip(signature.input_arg[-count:], body.parameters[-count:], strict=True):
        name = f"{node.name}_out"
        while name in taken:
            name += "_"
        signature.output_arg.append(arg)
        signature.output_arg[-1].name = name
        body.exit.inputs.append(Output(node))


def keep_parameters(frame: Frame, kept: Sequence[int]) -> None:
    assert frame.function
    function = frame.function
    frame.parameters = [frame.parameters[at] for at in kept]
    _keep(function.signature.input_arg, kept)
    if "_input_shapes" in function.attr:
        _keep(function.attr["_input_shapes"].list.shape, kept)
    old = type(function)(
        arg_attr=function.arg_attr, resource_arg_unique_id=function.resource_arg_unique_id
    )
    function.ClearField("arg_attr")
    function.ClearField("resource_arg_unique_id")
    for now, before in enumerate(kept):
        if before in old.arg_attr:
            function.arg_attr[now].CopyFrom(old.arg_attr[before])
        if before in old.resource_arg_unique_id:
            function.resource_arg_unique_id[now] = old.resource_arg_unique_id[before]


def keep_results(frame: Frame, kept: Sequence[int]) -> None:
    assert frame.function
    frame.exit.inputs = [frame.exit.inputs[at] for at in kept]
    _keep(frame.function.signature.output_arg, kept)


def add_inputs(
    call: Linked, inputs: Sequence[Output], types: Sequence[int], shapes: Sequence[Shape]
) -> None:
    """Pass more arguments to a call. A loop also returns them."""
    assert call.kind
    proto = _without_hints(call)
    if _READ_ONLY in proto.attr:
        positions = enumerate(types, len(call.inputs))
        proto.attr[_READ_ONLY].list.i.extend(at for at, code in positions if code == RESOURCE)
    call.inputs += inputs
    if call.kind.input_types:
        proto.attr[call.kind.input_types].list.type.extend(types)
    for name in _OUTPUT_SHAPES if call.kind is LOOP else ():
        if attr(proto, name).list.shape:
            proto.attr[name].list.shape.extend(map(shape_proto, shapes))


def keep_inputs(node: Linked, kept: Sequence[int], types: str, first_listed: int = 0) -> None:
    """Keep only these inputs. The attribute `types` lists them from position `first_listed`."""
    proto = _without_hints(node)
    node.inputs = [node.inputs[at] for at in kept]
    if types:
        _keep(proto.attr[types].list.type, [at - first_listed for at in kept[first_listed:]])
    if _READ_ONLY in proto.attr:
        read_only = set(proto.attr[_READ_ONLY].list.i)
        proto.attr[_READ_ONLY].list.i[:] = [now for now, at in enumerate(kept) if at in read_only]


def keep_outputs(node: Linked, kept: Sequence[int], types: str) -> None:
    """Keep only these outputs, which the attribute `types` lists. Consumers are not renumbered."""
    proto = _without_hints(node)
    if types:
        _keep(proto.attr[types].list.type, kept)
    for name in _OUTPUT_SHAPES:
        if name in proto.attr:
            _keep(proto.attr[name].list.shape, kept)


def _without_hints(node: Linked) -> NodeDef:
    proto = node.edit()
    proto.ClearField("experimental_type")
    for name in _HINTS:
        proto.attr.pop(name, None)
    return proto


def _keep(values: Any, kept: Sequence[int]) -> None:
    for at in sorted(set(range(len(values))).difference(kept), reverse=True):
        del values[at]
