"""The view of a TensorFlow model. Each frame is one graph, with the nodes that serve requests."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.python.framework import op_def_registry

from annc_opt import ir
from annc_opt.formats.tensorflow.analysis.constants import Blocked, sources_of
from annc_opt.formats.tensorflow.analysis.dataflow import tagged_op
from annc_opt.formats.tensorflow.analysis.graph import LOOP, Frame, Linked, Output, Role
from annc_opt.formats.tensorflow.analysis.shapes import infer
from annc_opt.formats.tensorflow.ops.call import is_barrier
from annc_opt.ir import Constant, Meaning, Sizes
from annc_opt.ir.constant import Source

MAX_OUTPUTS = 1 << 16


@dataclass(eq=False, repr=False, slots=True)
class Value(ir.Value):
    output: Output
    graph: Graph
    producer: Node | None
    readers: list[Node] = field(default_factory=list)
    is_output: bool = (
        False  # also where a node waits for its producer, or reads it on another device
    )

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.output.node.name}:{position_of(self.output)}"

    @property
    def constant(self) -> Constant | None:
        return self.output.constant

    @property
    def sources(self) -> Sequence[Source]:
        return sources_of(self.output.value)

    @property
    def is_fixed(self) -> bool:
        return self.constant is not None

    @property
    def why_not_constant(self) -> str | None:
        value = self.output.operand
        if isinstance(value, Constant):
            return value.obstacle
        return value.reason if isinstance(value, Blocked) else None

    @property
    def dtype(self) -> str | None:
        return self.constant.dtype.name if self.constant else dtype_of(self.output)

    @property
    def shape(self) -> Sizes | None:
        """As TensorFlow noted it when it wrote the graph."""
        if self.constant:
            return self.constant.shape
        node, position = self.output.node, position_of(self.output)
        shapes = node.attr("_output_shapes").list.shape
        shapes = shapes or self.graph.inferred_shapes.get(node.name, ())
        if node.op == "Placeholder" and node.attr("shape").shape.dim:
            shapes = [node.attr("shape").shape]
        return _sizes(shapes[position]) if position < len(shapes) else None


@dataclass(eq=False, repr=False, slots=True)
class Node(ir.Node):
    linked: Linked
    graph: Graph
    name: str
    op: str
    inputs: tuple[Value, ...] = ()
    outputs: list[Value | None] = field(default_factory=list)  # the first, and those that are read
    barriers: Sequence[Linked] = ()  # those before a tagged call, which the view leaves out
    _meaning: Meaning | None = None

    @property
    def meaning(self) -> Meaning:
        if self._meaning is None:
            self._meaning = self.graph.meaning_of(self)
        return self._meaning

    @property
    def site(self) -> Hashable:
        return self.graph.frame.name, self.name

    def attribute(self, name: str, default: Any = None) -> Any:
        """One that the node leaves out has the op's own default, if there is one."""
        value = _attr(self.linked, name)
        return _plain(value) if value.WhichOneof("value") else default


class Graph(ir.Graph):
    def __init__(
        self, frame: Frame, meaning_of: Callable[[Node], Meaning], siblings: Mapping[Frame, Graph]
    ) -> None:
        self.frame = frame
        self.meaning_of = meaning_of
        self.siblings = siblings  # all of the model's graphs, once they are made
        self.values: dict[Output, Value] = {}
        consumers = frame.consumers()
        present = [node for node in frame.nodes if node.role is not Role.IDLE]
        barriers = {node: _barriers(node, consumers) for node in present if tagged_op(node)}
        hidden = {barrier for each in barriers.values() for barrier in each}
        self._nodes = {
            node: Node(node, self, node.name, node.op, barriers=barriers.get(node, ()))
            for node in present
            if node not in hidden
        }
        self.nodes: list[Node] = [n for n in self._nodes.values() if n.linked.role is Role.SERVING]
        for node in self._nodes.values():
            self._link(node, consumers)
        for output in frame.exit.inputs:
            self.value_of(output).is_output = True
        for node in self._nodes.values():
            if not (node.outputs and node.outputs[0]):
                self.value_of(Output(node.linked))
        for awaited in (each for node in (*present, frame.exit) for each in node.controls):
            # A loop is only removed if it has no effects, and then nothing needs to wait for it.
            if awaited.kind is LOOP and not frame.has_flow_ops:
                continue
            for value in filter(
                None, self._nodes[awaited].outputs if awaited in self._nodes else ()
            ):
                value.is_output = True

    @cached_property
    def inferred_shapes(self) -> Mapping[str, Sequence[Any]]:
        return infer(self.frame)

    def _link(self, node: Node, consumers: Mapping[Linked, Sequence[Linked]]) -> None:
        given = node.linked.inputs
        given = given[: gradient_only_inputs(node.linked, consumers).start]
        outputs = (each.node.inputs[0] if each.node in node.barriers else each for each in given)
        node.inputs = tuple(map(self.value_of, outputs))
        for value in node.inputs:
            value.readers.append(node)
            is_moved = value.output.node.proto.device != node.linked.proto.device
            value.is_output |= is_moved and not (value.constant or node.barriers or _is_call(value))

    def value_of(self, output: Output) -> Value:
        if output not in self.values:
            producer = self._nodes.get(output.node)
            self.values[output] = value = Value(output, self, producer)
            if producer and (position := position_of(output)) < MAX_OUTPUTS:
                producer.outputs += [None] * (position + 1 - len(producer.outputs))
                producer.outputs[position] = value
        return self.values[output]


def gradient_only_inputs(node: Linked, consumers: Mapping[Linked, Sequence[Linked]]) -> range:
    """tf.custom_gradient hands the function's inputs to an IdentityN, after its results."""
    if node.op != "IdentityN" or "_gradient_op_type" not in node.proto.attr:
        return range(len(node.inputs), len(node.inputs))
    read = [e.position for reader in consumers[node] for e in reader.inputs if e.node is node]
    return range(max(read, default=0) + 1, len(node.inputs))


def position_of(output: Output) -> int:
    """Among all of its node's outputs. Inside a function, an edge counts within a named port."""
    if not output.port or output.node.callees or not (op := op_def_registry.get(output.node.op)):
        return output.position
    ports = [port for port, _ in output_types(output.node, op)]
    return output.position + (ports.index(output.port) if output.port in ports else 0)


def dtype_of(output: Output) -> str | None:
    op = op_def_registry.get(output.node.op)
    types, position = output_types(output.node, op) if op else [], position_of(output)
    return type_name(types[position][1]) if position < len(types) else None


def output_types(node: Linked, op: Any) -> list[tuple[str, int]]:
    """The port and the type of each output. `op` is TensorFlow's definition of the node's op."""
    found = []
    for arg in op.output_arg:
        count = min(_attr(node, arg.number_attr).i, MAX_OUTPUTS) if arg.number_attr else 1
        single = [arg.type or _attr(node, arg.type_attr).type] * count
        types = _attr(node, arg.type_list_attr).list.type if arg.type_list_attr else single
        found += [(arg.name, code) for code in types]
    return found


def type_name(code: int) -> str | None:
    try:
        return str(tf.as_dtype(code).base_dtype.name)
    except TypeError:
        return None


def _barriers(call: Linked, consumers: Mapping[Linked, Sequence[Linked]]) -> list[Linked]:
    return [
        node
        for node in call.predecessors
        if is_barrier(node.proto) and node.inputs and set(consumers[node]) == {call}
    ]


def _is_call(value: Value) -> bool:
    """A tagged call names its device even where the product did not."""
    return bool(value.producer and value.producer.barriers)


def _attr(node: Linked, name: str) -> AttrValue:
    op = None if name in node.proto.attr else op_def_registry.get(node.op)
    defaults = (each.default_value for each in (op.attr if op else ()) if each.name == name)
    return next(defaults, node.attr(name))


def _plain(value: AttrValue) -> Any:
    def one(field: str, item: Any) -> Any:
        readers: dict[str, Callable[[Any], Any]] = {
            "s": lambda text: text.decode(errors="replace"),
            "type": type_name,
            "shape": _sizes,
        }
        return readers[field](item) if field in readers else item

    if (field := value.WhichOneof("value")) != "list":
        return one(field, getattr(value, field))
    return tuple(one(each.name, item) for each, items in value.list.ListFields() for item in items)


def _sizes(shape: Any) -> Sizes | None:
    return None if shape.unknown_rank else tuple(d.size if d.size >= 0 else None for d in shape.dim)
