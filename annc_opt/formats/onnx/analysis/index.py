"""Who makes and who reads each value, across nested graphs."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from annc_opt.formats.onnx.io.protos import Damage, node_names, op_of, subgraphs, versions

MAX_NESTING = 24  # protobuf parsers give up at about 32


@dataclass(eq=False, repr=False, slots=True)
class Value:
    name: str
    scope: Scope
    producer: Node | None = None
    initializer: TensorProto | None = None
    is_input: bool = False  # whoever runs the graph gives it, or may override it
    is_output: bool = False
    readers: list[Node] = field(default_factory=list)  # once for each input that it is

    @property
    def sole_reader(self) -> Node | None:
        """The one node that sees this value, if that is in the same graph."""
        if len(self.readers) == 1 and not self.is_output and self.readers[0].scope is self.scope:
            return self.readers[0]
        return None


@dataclass(eq=False, repr=False, slots=True)
class Node:
    proto: NodeProto
    scope: Scope
    op: str
    name: str = ""  # unique in the model
    inputs: tuple[Value | None, ...] = ()
    outputs: tuple[Value | None, ...] = ()
    inner: tuple[Scope, ...] = ()

    def input(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def result(self) -> Value | None:
        """The output, if there is just one."""
        return self.outputs[0] if self.outputs and not any(self.outputs[1:]) else None


@dataclass(eq=False, repr=False, slots=True)
class Scope:
    graph: GraphProto
    parent: Scope | None
    nodes: list[Node] = field(default_factory=list)
    values: dict[str, Value] = field(default_factory=dict)
    outputs: list[Value] = field(default_factory=list)

    def find(self, name: str) -> Value | None:
        return self.values.get(name) or (self.parent.find(name) if self.parent else None)

    def lookup(self, name: str) -> Value:
        if value := self.find(name):
            return value
        raise Damage(f"the graph reads {name!r}, which nothing defines")

    def define(self, name: str) -> Value:
        if name in self.values:
            raise Damage(f"the graph defines {name!r} twice")
        return self.values.setdefault(name, Value(name, self))


class Index:
    """A checked view of a model. It goes stale when the model is edited."""

    def __init__(self, model: ModelProto) -> None:
        self.model = model
        self.opset = versions(model.opset_import).get("", 1)
        self.scopes: list[Scope] = []  # outer before inner
        self.nodes: list[Node] = []  # as they stand in the file
        self.main = self._add_scope(model.graph, None, 0)
        self._name_nodes()
        try:
            sorter = TopologicalSorter({node: _needs(node) for node in self.nodes})
            self.in_order = list(sorter.static_order())
        except CycleError as error:
            raise Damage(f"the graph has a cycle through {error.args[1][0].name!r}") from None

    def _add_scope(self, graph: GraphProto, owner: Node | None, depth: int) -> Scope:
        if depth > MAX_NESTING:
            raise Damage(f"its graphs are nested more than {MAX_NESTING} deep")
        scope = Scope(graph, owner.scope if owner else None)
        self.scopes.append(scope)
        self._define_values(scope, owner)
        for node in scope.nodes:
            self.nodes.append(node)
            node.inputs = tuple(scope.lookup(name) if name else None for name in node.proto.input)
            for value in filter(None, node.inputs):
                value.readers.append(node)
            node.inner = tuple(
                self._add_scope(body, node, depth + 1) for body in subgraphs(node.proto)
            )
        scope.outputs = [scope.lookup(output.name) for output in graph.output]
        for value in scope.outputs:
            value.is_output = True
        return scope

    def _define_values(self, scope: Scope, owner: Node | None) -> None:
        graph = scope.graph
        for tensor in graph.initializer:
            scope.define(tensor.name).initializer = tensor
        for sparse in graph.sparse_initializer:
            scope.define(sparse.values.name)
        for position, declared in enumerate(graph.input):
            # Before IR 4 every initializer is listed as an input, and is constant all the same.
            if declared.name not in scope.values:
                scope.define(declared.name).is_input = True
            elif self.model.ir_version >= 4 or position < self._arguments_given(owner):
                scope.values[declared.name].is_input = True
        for proto in graph.node:
            node = Node(proto, scope, sys.intern(op_of(proto)))
            node.outputs = tuple(scope.define(name) if name else None for name in proto.output)
            for value in filter(None, node.outputs):
                value.producer = node
            scope.nodes.append(node)

    def _arguments_given(self, owner: Node | None) -> int:
        if owner is None or owner.op == "If":
            return 0
        takes_lengths = owner.op == "Scan" and self.opset < 9
        return len(owner.proto.input) - takes_lengths

    def _name_nodes(self) -> None:
        names, seen = node_names(self.model), {""}
        for node in self.nodes:
            name = node.proto.name
            if name in seen:
                name = names.fresh(name or next(filter(None, node.proto.output), node.op))
            seen.add(name)
            node.name = name


def _needs(node: Node) -> Iterator[Node]:
    values = [*node.inputs, *(value for scope in node.inner for value in scope.outputs)]
    yield from (value.producer for value in values if value and value.producer)
    yield from (inner for scope in node.inner for inner in scope.nodes)
