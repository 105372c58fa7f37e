"""Reads the compact form, which release 0.1 wrote for models of very many small products.

There, the nodes that replace a product are in an alias: a local function that equal groups share.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from onnx import FunctionProto, ModelProto, NodeProto

from annc_opt.formats.onnx.edit import functions
from annc_opt.formats.onnx.io.protos import (
    Damage,
    all_nodes,
    assign,
    nested_graphs,
    remove,
    value_names,
    versions,
)
from annc_opt.formats.onnx.ops.form import DOMAIN
from annc_opt.names import Names

_ALIAS_DOMAIN = "kp"
_SIDE_OPS = ("Add", "Cast", "Constant", "Mul", "Reshape", "Squeeze", "Transpose")
_FLOOR_KEY = "kpgemm.floor"  # marked small weights that were to stay unpacked


def expand(model: ModelProto) -> None:
    """Replace each call of an alias by the alias's nodes."""
    remove(model.metadata_props, lambda entry: entry.key == _FLOOR_KEY)
    opset = versions(model.opset_import).get("", 0)
    aliases = {(f.domain, f.name): f for f in model.functions if _is_alias(f, opset)}
    if not aliases:
        return
    functions.require_bounded(model)
    remove(model.functions, lambda function: (function.domain, function.name) in aliases)
    names = value_names(model)

    def spelt_out(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
        for node in nodes:
            alias = aliases.get((node.domain, node.op_type))
            yield from _spell_out(node, alias, names) if alias else [node]

    unused = {domain for domain, _ in aliases}
    for outer in (model.graph.node, *(function.node for function in model.functions)):
        for nodes in reversed([outer, *(graph.node for graph in nested_graphs(outer))]):
            assign(nodes, spelt_out(nodes))
        unused -= {node.domain for node in all_nodes(outer)}
    remove(model.opset_import, lambda entry: entry.domain in unused)


def _spell_out(call: NodeProto, alias: FunctionProto, names: Names) -> Iterable[NodeProto]:
    if (len(call.input), len(call.output)) != (len(alias.input), 1):
        raise Damage(f"the packed product {call.name!r} has the wrong number of arguments")
    name = call.name or call.output[0]
    actual = dict(zip((*alias.input, *alias.output), (*call.input, *call.output), strict=True))
    arguments = {found.name: found for found in (*alias.attribute_proto, *call.attribute)}
    nodes = FunctionProto(node=alias.node).node
    for node in nodes:
        if node.output[0] not in actual:
            actual[node.output[0]] = names.fresh(f"{name}/{node.op_type}")
        assign(node.input, (actual[each] for each in node.input))
        node.output[0] = actual[node.output[0]]
        functions.bind_attributes(node, arguments)
        if node.domain == DOMAIN and (call.name or node.output != call.output):
            node.name = name
    return nodes


def _is_alias(function: FunctionProto, opset: int) -> bool:
    if not (function.domain.startswith(_ALIAS_DOMAIN) and _is_group(function.node)):
        return False
    known = set(function.input)
    for node in function.node:
        if not known.issuperset(node.input) or node.output[0] in known:
            return False
        known.add(node.output[0])
    return (
        not function.overload
        and function.output == function.node[-1].output
        and versions(function.opset_import).get("", opset) == opset
    )


def _is_group(nodes: Sequence[NodeProto]) -> bool:
    return all(map(_can_move, nodes)) and sum(node.domain == DOMAIN for node in nodes) == 1


def _can_move(node: NodeProto) -> bool:
    is_side = not (node.domain or node.name) and node.op_type in _SIDE_OPS
    return len(node.output) == 1 and (is_side or node.domain == DOMAIN)
