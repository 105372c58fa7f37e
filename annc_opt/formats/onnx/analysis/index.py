"""The view of an ONNX model: who makes and who reads each value, across nested graphs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import CycleError
from typing import TYPE_CHECKING, Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from annc_opt import ir
from annc_opt.formats.onnx.analysis import shapes
from annc_opt.formats.onnx.analysis.doubts import doubt_of
from annc_opt.formats.onnx.io import protos
from annc_opt.formats.onnx.io.protos import Damage, node_names, op_of, subgraphs, versions
from annc_opt.formats.onnx.io.tensors import element_name, element_named
from annc_opt.ir import Constant, Meaning, Sizes
from annc_opt.ir.constant import type_name
from annc_opt.ir.ops import UNKNOWN
from annc_opt.ir.walks import ordered

MAX_NESTING = 24  # protobuf parsers give up at about 32
_MAX_SCALES = 16


@dataclass(frozen=True)
class Blocked:
    """A value that looks like a weight, but that we cannot take."""

    reason: str
    is_fixed: bool = True  # the same on every run


# None for a value that depends on the inputs.
Origin = Constant | Blocked | None


@dataclass(eq=False, repr=False, slots=True)
class Value(ir.Value):
    name: str
    graph: Graph
    producer: Node | None = None
    initializer: TensorProto | None = None
    is_input: bool = False  # whoever runs the graph gives it, or may override it
    is_output: bool = False
    readers: list[Node] = field(default_factory=list)
    origin: Origin = None  # set by `constants.trace`

    if TYPE_CHECKING:  # it gives this format's own nodes

        @property
        def sole_reader(self) -> Node | None: ...

    @property
    def constant(self) -> Constant | None:
        return self.origin if isinstance(self.origin, Constant) else None

    @property
    def is_fixed(self) -> bool:
        return self.origin.is_fixed if isinstance(self.origin, Blocked) else bool(self.origin)

    @property
    def why_not_constant(self) -> str | None:
        return self.origin.reason if isinstance(self.origin, Blocked) else None

    @property
    def dtype(self) -> str | None:
        if self.constant:
            return type_name(self.constant.dtype)
        element, _ = self.graph.index.type_of(self)
        return element_name(element) if element else None

    @property
    def shape(self) -> Sizes | None:
        return self.constant.shape if self.constant else self.graph.index.type_of(self)[1]


@dataclass(eq=False, repr=False, slots=True)
class Node(ir.Node):
    proto: NodeProto
    graph: Graph
    op: str
    name: str = ""  # unique in the model
    inputs: tuple[Value | None, ...] = ()
    outputs: tuple[Value | None, ...] = ()
    inner: tuple[Graph, ...] = ()
    _meaning: Meaning | None = None

    if TYPE_CHECKING:  # it gives this format's own values

        @property
        def result(self) -> Value | None: ...

    @property
    def meaning(self) -> Meaning:
        if self._meaning is None:
            self._meaning = self.graph.index.meaning_of(self)
        return self._meaning

    @property
    def opset(self) -> int:
        return self.graph.index.opset

    def attribute(self, name: str, default: Any = None) -> Any:
        return protos.attribute(self.proto, name, default)

    def input(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None


@dataclass(eq=False, repr=False, slots=True)
class Graph(ir.Graph):
    index: Index
    proto: GraphProto
    parent: Graph | None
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

    def __init__(
        self, model: ModelProto, meaning_of: Callable[[Node], Meaning] = lambda node: UNKNOWN
    ) -> None:
        self.model = model
        self.meaning_of = meaning_of
        self.opset = versions(model.opset_import).get("", 1)
        self.function_names = {f"{each.domain}.{each.name}" for each in model.functions}
        self.scopes: list[Graph] = []  # outer before inner
        self.nodes: list[Node] = []  # as they stand in the file
        self.main = self._add_scope(model.graph, None, 0)
        self._name_nodes()
        try:
            self.in_order = ordered(self.nodes, _needs)
        except CycleError as error:
            raise Damage(f"the graph has a cycle through {error.args[0].name!r}") from None
        for scope in self.scopes:
            scope.nodes = []
        for node in self.in_order:
            node.graph.nodes.append(node)

    def type_of(self, value: Value) -> tuple[int, Sizes | None]:
        return self._types[value.graph].get(value.name, (TensorProto.UNDEFINED, None))

    @cached_property
    def _types(self) -> dict[Graph, shapes.Types]:
        overridable = {name for name, value in self.main.values.items() if value.is_input}
        known = ([*_computed_weights(scope), *_scales(scope)] for scope in self.scopes)
        doubts = {node.proto.output[0]: doubt for node in self.nodes if (doubt := doubt_of(node))}
        types = shapes.infer(self.model, overridable, known, doubts)
        return dict(zip(self.scopes, types, strict=True))

    def _add_scope(self, graph: GraphProto, owner: Node | None, depth: int) -> Graph:
        if depth > MAX_NESTING:
            raise Damage(f"its graphs are nested more than {MAX_NESTING} deep")
        scope = Graph(self, graph, owner.graph if owner else None)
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

    def _define_values(self, scope: Graph, owner: Node | None) -> None:
        graph = scope.proto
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


def _scales(scope: Graph) -> list[TensorProto]:
    """The graph holds no floats itself, and ONNX needs these to infer what a Resize gives."""
    return [
        numpy_helper.from_array(scales.evaluate(), value.name)
        for value in scope.values.values()
        if (scales := value.constant) and scales.dtype == "float32" and scales.size <= _MAX_SCALES
        if len(scales.shape) == 1 and any(e.op in ("Resize", "Upsample") for e in value.readers)
    ]


def _computed_weights(scope: Graph) -> list[TensorProto]:
    """With their types and shapes, but no data."""
    return [
        TensorProto(
            name=value.name,
            data_type=element_named(weight.dtype.name),
            dims=weight.shape,
            data_location=TensorProto.EXTERNAL,
        )
        for value in scope.values.values()
        if (weight := value.constant) and value.producer and value.producer.op != "Constant"
        if weight.dtype.kind == "f" and len(weight.shape) > 1
    ]


def _needs(node: Node) -> Iterator[Node]:
    values = [*node.inputs, *(value for scope in node.inner for value in scope.outputs)]
    yield from (value.producer for value in values if value and value.producer)
    yield from (inner for scope in node.inner for inner in scope.nodes)
