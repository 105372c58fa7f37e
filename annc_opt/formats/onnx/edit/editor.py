"""Puts new nodes in the place of old ones, and removes what is no longer read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from onnx import GraphProto, NodeProto, TensorProto

from annc_opt import ir
from annc_opt.formats.onnx.analysis.index import Graph, Index
from annc_opt.formats.onnx.io.protos import all_nodes, assign, remove, subgraphs, value_names
from annc_opt.ir.walks import ordered
from annc_opt.names import Names


class Editor:
    """Collects changes, so that applying them all takes one pass."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self.names = value_names(index.model)
        self._node_names = Names(node.name for node in index.nodes)
        # Serialized graphs, to be merged in: a message of its own takes kilobytes however small.
        self._added: dict[ir.Node, bytes] = defaultdict(bytes)
        self._initializers = bytearray()

    def names_under(self, scope: str) -> Callable[[str], str]:
        return lambda hint: self.names.fresh(f"{scope}/{hint}")

    def add_initializer(self, tensor: TensorProto) -> str:
        """Adds it to the main graph, where every subgraph can read it."""
        self._initializers += GraphProto(initializer=[tensor]).SerializeToString()
        return tensor.name

    def insert(self, beside: ir.Node, nodes: Sequence[NodeProto]) -> None:
        # ONNX Runtime 1.18 names some fused nodes after their neighbours, and refuses namesakes.
        for node in nodes:
            node.name = node.name or self._node_names.fresh(node.output[0])
        self._added[beside] += GraphProto(node=nodes).SerializeToString()

    def apply(
        self, dead: Collection[ir.Node], unread: Iterable[ir.Value], replaced: Collection[ir.Value]
    ) -> None:
        """New nodes now give the `replaced` values, under their old names."""
        gone = {value for node in dead for value in node.outputs if value and value not in replaced}
        gone.update(value for value in unread if value.is_fixed and not value.producer)
        for scope in reversed(self._index.scopes):
            self._rebuild(scope, dead, replaced)
            _forget(scope, gone)
        self._index.model.graph.MergeFromString(bytes(self._initializers))

    def _rebuild(
        self, scope: Graph, dead: Collection[ir.Node], replaced: Collection[ir.Value]
    ) -> None:
        graph = scope.proto
        del graph.node[:]
        for node in scope.nodes:
            if node not in dead:
                graph.node.append(node.proto)
                for position, value in enumerate(node.outputs):
                    if value and value in replaced:
                        graph.node[-1].output[position] = self.names.fresh(value.name)
            graph.MergeFromString(self._added.pop(node, b""))
        _sort(graph)


def _forget(scope: Graph, gone: Collection[ir.Value]) -> None:
    graph = scope.proto
    remove(graph.initializer, lambda tensor: scope.values[tensor.name] in gone)
    remove(graph.sparse_initializer, lambda pair: scope.values[pair.values.name] in gone)
    remove(graph.value_info, lambda declared: scope.find(declared.name) in gone)
    # From IR 4 on, an initializer that stayed among the inputs could be overridden.
    remove(graph.input, lambda declared: not scope.values[declared.name].is_input)


def _sort(graph: GraphProto) -> None:
    """A new node that serves several old ones may need a value that is made further down."""
    makers = {name: at for at, node in enumerate(graph.node) for name in node.output if name}

    def needs(at: int) -> Iterator[int]:
        for node in all_nodes([graph.node[at]]):
            results = (output.name for inner in subgraphs(node) for output in inner.output)
            found = (makers.get(name, at) for name in (*node.input, *results))
            yield from (maker for maker in found if maker != at)

    positions = range(len(graph.node))
    if any(maker > at for at in positions for maker in needs(at)):
        assign(graph.node, [graph.node[at] for at in ordered(positions, needs)])
