"""Format version 2: a call that takes its sizes as an input, so that all shapes share one body.

The input is an empty tensor of shape (0, *stack, k, n). Everything else here reads version 1.
"""

from __future__ import annotations

import functools
from collections import Counter
from contextlib import suppress

import numpy as np
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from annc_opt.formats.tensorflow.analysis.graph import attr
from annc_opt.formats.tensorflow.edit.builder import shape_proto, type_attr
from annc_opt.formats.tensorflow.edit.origin import ORIGIN_ATTR, Origin
from annc_opt.formats.tensorflow.io.protos import (
    Scope,
    add_functions,
    producer,
    scopes,
    split_inputs,
)
from annc_opt.formats.tensorflow.legacy.aliases import MANY_USES
from annc_opt.formats.tensorflow.ops import body, call
from kpgemm._ops.matmul import Op

_FLOAT = type_attr(np.float32)


def pass_sizes(graph: GraphDef) -> None:
    """For each op that is too rare to be worth a body of its own."""
    calls = [
        (scope, node, op)
        for scope in scopes(graph)
        for node in scope.nodes
        if (op := _sized_op(node)) and op.format.size
    ]
    uses = Counter(op for _, _, op in calls)
    general = functools.cache(body.general_functions)
    functions = {op: general(body.sizeless(op)) for op, count in uses.items() if count < MANY_USES}
    for scope, node, op in calls:
        if op in functions:
            _give_sizes(scope, node, op)
            node.attr["f"].func.name = functions[op][0].signature.name
    add_functions(graph, (function for each in functions.values() for function in each))


def tag_sizes(graph: GraphDef) -> None:
    """Undo `pass_sizes`. A call whose sizes are not plain to see stays, and is refused later."""
    ops = set()
    for scope in scopes(graph):
        spare = []
        for node in filter(call.is_sizeless, scope.nodes):
            if found := _take_sizes(scope, node):
                ops.add(found[0])
                spare.append(found[1])
        for names in zip(*spare, strict=True):  # the barriers, and then the constants
            scope.remove(set(names).difference(scope.references()))
    add_functions(graph, map(body.reference_function, ops))


def is_used(graph: GraphDef) -> bool:
    return any(call.is_sizeless(node) for scope in scopes(graph) for node in scope.nodes)


def _sized_op(node: NodeDef) -> Op | None:
    """Of a sound call; the analysis reports the others."""
    with suppress(ValueError):
        return call.read_call(node) if call.is_selected(node) else None
    return None


def _give_sizes(scope: Scope, node: NodeDef, op: Op) -> None:
    stored, (data, controls) = op.format, split_inputs(node)
    shape = shape_proto((0, *stored.stack, stored.k, stored.n))
    empty = AttrValue(tensor={"dtype": _FLOAT.type, "tensor_shape": shape})
    sizes = NodeDef(
        name=scope.names.fresh(f"{node.name}/{call.STEM}_shape"),
        op="Const",
        input=[f"^{producer(data[0])}"] * scope.has_loops,
        attr={"dtype": _FLOAT, "value": empty},
    )
    if (origin := attr(node, ORIGIN_ATTR).s) not in (b"", _usual_origin(op)):
        sizes.attr[ORIGIN_ATTR].s = origin
    node.attr.pop(ORIGIN_ATTR, None)
    name = scope.names.fresh(f"{node.name}/{call.STEM}_sizes")
    barrier = call.barrier(name, _FLOAT.type, [scope.output(sizes)])
    node.input[:] = [*data, scope.output(barrier), *controls]
    node.attr["Tin"].list.type.append(_FLOAT.type)
    node.attr[call.SPEC_TAG].s = op.sizeless_spec.encode()
    scope.nodes.extend([sizes, barrier])


def _take_sizes(scope: Scope, node: NodeDef) -> tuple[Op, tuple[str, str]] | None:
    """Returns the op, with the names of the nodes that gave its sizes."""
    data, controls = split_inputs(node)
    barrier = scope.named.get(producer(data[-1])) if data else None
    if not (barrier and call.is_barrier(barrier) and barrier.input):
        return None
    sizes = scope.named.get(producer(barrier.input[0]))
    if not (sizes and sizes.op == "Const"):
        return None
    shape = [dim.size for dim in attr(sizes, "value").tensor.tensor_shape.dim]
    try:
        op = Op.parse_sizeless(call.layout_of(node), call.spec_of(node), shape)
    except ValueError:
        return None
    node.input[:] = [*data[:-1], *controls]
    del node.attr["Tin"].list.type[-1:]
    node.attr[call.SPEC_TAG].s = op.spec.encode()
    node.attr["f"].func.name = call.function_name(op)
    node.attr[ORIGIN_ATTR].s = attr(sizes, ORIGIN_ATTR).s or _usual_origin(op)
    return op, (barrier.name, sizes.name)


def _usual_origin(op: Op) -> bytes:
    return Origin("MatMul", list(op.format.shape)).text
