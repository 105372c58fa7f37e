"""Small helpers for editing a GraphDef directly, before it is analysed."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.types_pb2 import DT_FLOAT
from tensorflow.python.framework import op_def_registry

from annc_opt.formats.tensorflow.analysis.graph import attr
from annc_opt.formats.tensorflow.ops.call import SELECTOR
from annc_opt.names import Names


@dataclass
class NodeOwner:
    """The main graph, or a function."""

    nodes: Any
    function: FunctionDef | None = None

    @cached_property
    def named(self) -> dict[str, NodeDef]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def names(self) -> Names:
        arguments = self.function.signature.input_arg if self.function else ()
        return Names([*self.named, *(arg.name for arg in arguments)])

    def references(self) -> Iterator[str]:
        """The name of the node at the start of each edge."""
        yield from (producer(text) for node in self.nodes for text in node.input)
        if self.function:
            yield from map(producer, self.function.ret.values())
            yield from self.function.control_ret.values()

    def output(self, node: NodeDef) -> str:
        """How this scope names the first output of a stock op."""
        if not self.function:
            return str(node.name)
        return f"{node.name}:{op_def_registry.get(node.op).output_arg[0].name}:0"

    def respell(self, changed: Iterable[NodeDef]) -> None:
        """Update the edges from nodes whose op has changed, as an edge names the op's output."""
        if not self.function:
            return
        outputs = {node.name: self.output(node) for node in changed}
        for node in self.nodes:
            node.input[:] = [outputs.get(text.partition(":")[0], text) for text in node.input]
        for key, text in list(self.function.ret.items()):
            self.function.ret[key] = outputs.get(producer(text), text)

    def remove(self, names: Collection[str]) -> None:
        """Remove nodes in place, since building the list anew would copy the weights in it."""
        if count := sum(node.name in names for node in self.nodes):
            self.nodes.sort(key=lambda node: node.name in names)
            del self.nodes[-count:]


def scopes(graph: GraphDef) -> list[NodeOwner]:
    return [
        NodeOwner(graph.node),
        *(NodeOwner(each.node_def, each) for each in graph.library.function),
    ]


def producer(text: str) -> str:
    return text.removeprefix("^").partition(":")[0]


def split_inputs(node: NodeDef) -> tuple[list[str], list[str]]:
    """A node's data inputs, and its control inputs."""
    data = [text for text in node.input if not text.startswith("^")]
    return data, [text for text in node.input if text.startswith("^")]


def library_of(graph: GraphDef) -> dict[str, FunctionDef]:
    return {function.signature.name: function for function in graph.library.function}


def is_selected(node: NodeDef) -> bool:
    """Whether our kernel takes it. Taking a gradient gives a call more outputs."""
    return bool(
        node.op == "PartitionedCall"
        and attr(node, "config_proto").s == SELECTOR
        and attr(node, "Tout").list.type == [DT_FLOAT]
    )
