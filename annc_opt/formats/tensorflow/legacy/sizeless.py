"""Reads format version 2, where a call takes its sizes as an input and not in its tag.

That input is an empty tensor of shape (0, *stack, k, n).
"""

from __future__ import annotations

import math
from typing import cast

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from annc_opt.formats.tensorflow.analysis.graph import attr
from annc_opt.formats.tensorflow.edit.origin import ORIGIN_ATTR, Origin
from annc_opt.formats.tensorflow.legacy.protos import (
    NodeOwner,
    is_selected,
    library_of,
    producer,
    scopes,
    split_inputs,
)
from annc_opt.formats.tensorflow.ops import body, call
from kpgemm.shared import ops as tagged
from kpgemm.shared.ops.matmul import Op

VERSION = 2
_PREFIX = f"v{VERSION},"
_MAX_VALUES = 1 << 59


def is_sizeless(node: NodeDef) -> bool:
    return is_selected(node) and call.tags_on(node).get("spec", "").startswith(_PREFIX)


def tag_sizes(graph: GraphDef) -> None:
    """Move the sizes into the tags. A call whose sizes are damaged stays, to be refused later."""
    ops = set()
    for scope in scopes(graph):
        spare = []
        for node in filter(is_sizeless, scope.nodes):
            if found := _take_sizes(scope, node):
                ops.add(found[0])
                spare.append(found[1])
        for names in zip(*spare, strict=True):  # the barriers, and then the constants
            scope.remove(set(names).difference(scope.references()))
    named = {call.function_name(op): op for op in ops}
    missing = sorted(named.keys() - library_of(graph))
    graph.library.function.extend(body.reference_function(named[name]) for name in missing)


def _take_sizes(scope: NodeOwner, node: NodeDef) -> tuple[Op, tuple[str, str]] | None:
    """Turn one call into version 1. Return its op, and the two nodes that gave its sizes."""
    data, controls = split_inputs(node)
    barrier = scope.named.get(producer(data[-1])) if data else None
    if not (barrier and call.is_barrier(barrier) and barrier.input):
        return None
    sizes = scope.named.get(producer(barrier.input[0]))
    if not (sizes and sizes.op == "Const"):
        return None
    shape = [dim.size for dim in attr(sizes, "value").tensor.tensor_shape.dim]
    try:
        op = _parse(call.tags_on(node), shape)
    except ValueError:
        return None
    node.input[:] = [*data[:-1], *controls]
    del node.attr["Tin"].list.type[-1:]
    node.MergeFrom(NodeDef(attr=call.tags(op)))
    node.attr["f"].func.name = call.function_name(op)
    node.attr[ORIGIN_ATTR].s = (
        attr(sizes, ORIGIN_ATTR).s or Origin("MatMul", list(op.format.shape)).text
    )
    return op, (barrier.name, sizes.name)


def _parse(tags: dict[str, str], shape: list[int]) -> Op:
    spec = tags["spec"]
    empty, *stack, k, n = shape
    precision, *flags = spec.removeprefix(_PREFIX).split(",")
    if empty or math.prod(shape[1:]) > _MAX_VALUES or "stack" in spec:
        raise ValueError("the sizes are damaged")
    stacked = ["stack=" + "x".join(map(str, stack))] if stack else []
    sized = ",".join(["v1", f"k={k}", f"n={n}", precision, *stacked, *flags])
    return cast(Op, tagged.parse(tags | {"spec": sized}))
