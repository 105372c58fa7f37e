"""Replaces nodes, and removes the constants that this leaves unread."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from onnx import GraphProto, TensorProto

from annc_opt.formats.onnx.analysis.constants import Constants
from annc_opt.formats.onnx.analysis.index import Index, Node, Scope, Value
from annc_opt.formats.onnx.io.protos import remove, value_names
from annc_opt.formats.onnx.ops.builder import Builder


class Editor:
    """Collects changes, so that applying them all takes one pass."""

    def __init__(self, index: Index, constants: Constants) -> None:
        self._index = index
        self._constants = constants
        self.names = value_names(index.model)
        # Serialized graphs, to be merged in: a message of its own takes kilobytes however small.
        self._replacements: dict[Node, bytes] = {}
        self._initializers = bytearray()
        self._read_changes: Counter[Value] = Counter()
        self._gone: set[Value] = set()

    def builder(self, node: Node) -> Builder:
        return Builder(self._index.opset, lambda hint: self.names.fresh(f"{node.name}/{hint}"))

    def add_initializer(self, tensor: TensorProto) -> str:
        """Adds it to the main graph, where every subgraph can read it."""
        self._initializers += GraphProto(initializer=[tensor]).SerializeToString()
        return tensor.name

    def replace(self, nodes: Sequence[Node], builder: Builder) -> None:
        """The new nodes go where the last old one was, and give its result."""
        *inner, last = nodes
        for node in inner:
            self._remove(node)
        self._read_changes.subtract(filter(None, last.inputs))
        added = GraphProto(node=builder.finish(last.proto.output[0]))
        self._replacements[last] = added.SerializeToString()
        for name in (name for node in builder.nodes for name in node.input):
            if value := last.scope.find(name):
                self._read_changes[value] += 1

    def apply(self) -> None:
        waiting = list(self._read_changes)
        while waiting:
            value = waiting.pop()
            if value in self._gone or self._is_read(value) or not self._constants.is_fixed(value):
                continue
            if not (node := value.producer):
                self._gone.add(value)
            elif not any(map(self._is_read, filter(None, node.outputs))):
                self._remove(node)
                waiting += filter(None, node.inputs)
        for scope in reversed(self._index.scopes):
            self._rebuild(scope)
        self._index.model.graph.MergeFromString(bytes(self._initializers))

    def is_gone(self, value: Value) -> bool:
        return value in self._gone

    def is_replaced(self, node: Node) -> bool:
        return node in self._replacements

    def _is_read(self, value: Value) -> bool:
        return value.is_output or len(value.readers) + self._read_changes[value] > 0

    def _remove(self, node: Node) -> None:
        self._replacements[node] = b""
        self._gone.update(filter(None, node.outputs))
        self._read_changes.subtract(filter(None, node.inputs))

    def _rebuild(self, scope: Scope) -> None:
        graph = scope.graph
        del graph.node[:]
        for node in scope.nodes:
            if node in self._replacements:
                graph.MergeFromString(self._replacements[node])
            else:
                graph.node.append(node.proto)
        remove(graph.initializer, lambda tensor: scope.values[tensor.name] in self._gone)
        remove(graph.sparse_initializer, lambda pair: scope.values[pair.values.name] in self._gone)
        remove(graph.value_info, lambda declared: scope.find(declared.name) in self._gone)
        # From IR 4 on, an initializer that stayed among the inputs could be overridden.
        remove(graph.input, lambda declared: not scope.values[declared.name].is_input)
