"""Puts new nodes into a model, and removes those that then do nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnx import GraphProto, ModelProto, NodeProto

from annc_opt.formats.onnx.analysis.index import Graph, Index, Node
from annc_opt.formats.onnx.io.protos import (
    all_graphs,
    assign,
    defined_names,
    nested_graphs,
    op_of,
    remove,
    rename_reads,
    subgraphs,
)
from annc_opt.names import Names


def splice(index: Index, new: Mapping[Node | Graph, Sequence[NodeProto]]) -> None:
    """A node's entry takes its place, and a graph's comes before all of its nodes."""
    names = Names(node.name for node in index.nodes)
    for proto in (each for nodes in new.values() for each in nodes if not each.name):
        proto.name = names.fresh(proto.output[0])
    for scope in reversed(index.scopes):  # inner ones first, since assigning copies them
        nodes = (proto for node in scope.nodes for proto in new.get(node, [node.proto]))
        assign(scope.proto.node, [*new.get(scope, ()), *nodes])


def tidy(model: ModelProto) -> None:
    """Remove each Identity that can go, and whatever nothing reads. The nodes must be in order."""
    for graph in all_graphs(model.graph):
        _bypass_identities(graph)
    _prune(model.graph, lists_constants=model.ir_version < 4)


def _bypass_identities(graph: GraphProto) -> None:
    hidden = {name for inner in nested_graphs(graph.node) for name in defined_names(inner)}
    sources: dict[str, str] = {}
    for node in graph.node:
        is_copy = op_of(node) == "Identity" and len(node.input) == len(node.output) == 1
        if is_copy and node.input[0] not in hidden:
            sources[node.output[0]] = sources.get(node.input[0], node.input[0])
    rename_reads(graph, sources)


def _prune(graph: GraphProto, lists_constants: bool) -> set[str]:
    """Return the names that the graph reads. Before IR 4, its inputs list its constants too."""
    read = {output.name for output in graph.output}
    for node in reversed(graph.node):
        if not read.isdisjoint(node.output):
            read.update(filter(None, node.input))
            for inner in subgraphs(node):
                read |= _prune(inner, lists_constants)
    remove(graph.node, lambda node: read.isdisjoint(node.output))
    unread = {tensor.name for tensor in graph.initializer} - read
    if not lists_constants:
        unread -= {declared.name for declared in graph.input}
    for field in (graph.initializer, graph.input):
        remove(field, lambda each: each.name in unread)
    remove(graph.value_info, lambda declared: declared.name not in read)
    return read.difference(defined_names(graph))
