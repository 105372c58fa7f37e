"""Inlines aliases: functions that hold a tagged call and the stock nodes around it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.framework import op_def_registry

from annc_opt.formats.tensorflow.analysis.dataflow import MAX_STEPS
from annc_opt.formats.tensorflow.analysis.graph import GraphError, attr
from annc_opt.formats.tensorflow.io.model_files import MAX_PROTO_BYTES
from annc_opt.formats.tensorflow.legacy.protos import (
    NodeOwner,
    is_selected,
    library_of,
    producer,
    scopes,
    split_inputs,
)
from annc_opt.formats.tensorflow.ops.call import STEM

_SIDE_OPS = frozenset(
    {"ConcatV2", "Const", "Identity", "Reshape", "Shape", "StridedSlice", "Transpose"}
)
_ALIAS_NAME = re.compile(r"kp[A-Z2-7]{10}")  # saving a model again adds a prefix and a suffix
_MAX_GROUP = 64
# These describe one place in the graph, and stay with the group's last node.
_LOCAL_ATTRS = ("_output_shapes", "_class")
_EMPTY_ATTRS = ("config", "executor_type")


def inline(graph: GraphDef) -> None:
    """Replace each call of an alias by its nodes, also after TensorFlow has saved it again."""
    aliases = _aliases(graph)
    calls = [
        (
            scope,
            [(node, aliases[name]) for node in scope.nodes if (name := _callee(node)) in aliases],
        )
        for scope in (scopes(graph) if aliases else ())
    ]
    uses = Counter(alias.signature.name for _, found in calls for _, alias in found)
    if (
        sum(count * len(aliases[name].node_def) for name, count in uses.items()) > MAX_STEPS
        or sum(count * aliases[name].ByteSize() for name, count in uses.items()) > MAX_PROTO_BYTES
    ):
        raise GraphError(f"its packed products expand to over {MAX_STEPS:,} nodes or 2 GB")
    for scope, found in calls:
        for node, alias in found:
            scope.nodes.extend(_spell_out(scope, node, alias))
        if found:
            scope.respell(node for node, _ in found)


def _spell_out(scope: NodeOwner, call: NodeDef, alias: FunctionDef) -> list[NodeDef]:
    """Turn `call` into the alias's last node, and return the others."""
    data, controls = split_inputs(call)
    if len(data) != len(alias.signature.input_arg):
        raise GraphError(f"the packed product {call.name!r} has the wrong number of inputs")
    texts = {arg.name: text for arg, text in zip(alias.signature.input_arg, data, strict=True)}
    [result] = map(producer, alias.ret.values())
    nodes = {}
    for at, inner in enumerate(alias.node_def):
        node = nodes[inner.name] = _bare(inner)
        hint = f"{call.name}/{STEM}" if is_selected(inner) else f"{call.name}/{STEM}_{at}"
        node.name = call.name if inner.name == result else scope.names.fresh(hint)
        texts[inner.name] = scope.output(node)
    for inner in alias.node_def:
        sources, waited_for = (list(map(producer, part)) for part in split_inputs(inner))
        nodes[inner.name].input.extend(texts[name] for name in sources)
        nodes[inner.name].input.extend(f"^{producer(texts[name])}" for name in waited_for)
        if not nodes.keys() & sources:
            nodes[inner.name].input.extend(controls)
    last = nodes.pop(result)
    for key in () if is_selected(last) else call.attr.keys() & _LOCAL_ATTRS:
        last.attr[key].CopyFrom(call.attr[key])
    call.CopyFrom(last)
    return list(nodes.values())


def _aliases(graph: GraphDef) -> dict[str, FunctionDef]:
    return {name: function for name, function in library_of(graph).items() if _is_alias(function)}


def _is_alias(function: FunctionDef) -> bool:
    nodes = function.node_def
    if not (_ALIAS_NAME.search(function.signature.name) and _is_group(nodes)):
        return False
    names = {node.name for node in nodes}
    known = names | {arg.name for arg in function.signature.input_arg}
    return (
        len(known) == len(nodes) + len(function.signature.input_arg)
        and known.issuperset(NodeOwner(nodes, function).references())
        and [producer(text) in names for text in function.ret.values()] == [True]
    )


def _is_group(nodes: Sequence[NodeDef]) -> bool:
    return (
        len(nodes) <= _MAX_GROUP
        and sum(map(is_selected, nodes)) == 1
        and all(map(_can_move, nodes))
    )


def _can_move(node: NodeDef) -> bool:
    """Whether it is a node that an alias may hold, with as many inputs as its op takes."""
    if node.op not in _SIDE_OPS and not is_selected(node):
        return False
    count = len(op_def_registry.get(node.op).input_arg)
    if node.op == "ConcatV2":
        count += attr(node, "N").i - 1
    elif is_selected(node):
        count = len(attr(node, "Tin").list.type)
    return len(split_inputs(node)[0]) == count


def _callee(node: NodeDef) -> str:
    """The function that a node may call. A call that a gradient gave more outputs has none."""
    is_call = node.op == "PartitionedCall" and len(attr(node, "Tout").list.type) == 1
    return str(attr(node, "f").func.name if is_call else node.op)


def _bare(node: NodeDef) -> NodeDef:
    """A copy of a node without its name, its inputs and what else ties it to one place."""
    bare = NodeDef(op=node.op, device=node.device)
    for key, value in node.attr.items():
        if key not in _LOCAL_ATTRS and (key not in _EMPTY_ATTRS or value.s):
            bare.attr[key].CopyFrom(value)
    return bare
