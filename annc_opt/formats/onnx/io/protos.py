"""Small helpers on ONNX's own messages, which we edit in place so that nothing unknown is lost."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableSequence
from typing import Any, TypeVar, cast

import onnx.defs
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    TensorProto,
    helper,
    numpy_helper,
)

from annc_opt.names import Names

T = TypeVar("T")

_ATTRIBUTE_TYPES = {
    int: AttributeProto.INT,
    float: AttributeProto.FLOAT,
    str: AttributeProto.STRING,
    tuple: AttributeProto.INTS,
}


class Damage(Exception):
    """Why a model cannot be used. Whoever knows the file's name turns it into a ModelError."""


def domain_of(item: NodeProto | OperatorSetIdProto) -> str:
    return "" if item.domain == "ai.onnx" else item.domain


def op_of(node: NodeProto) -> str:
    """The op type, after its domain unless that is ONNX's own."""
    return f"{node.domain}.{node.op_type}" if domain_of(node) else node.op_type


def versions(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in imports}


def last_change(node: NodeProto, opset: int) -> int:
    """The opset in which the node's op last changed, or `opset` itself if ONNX cannot say."""
    if opset > onnx.defs.onnx_opset_version():
        return opset
    try:
        return int(onnx.defs.get_schema(node.op_type, opset, domain_of(node)).since_version)
    except (onnx.defs.SchemaError, TypeError):
        return opset


def attribute(node: NodeProto, name: str, default: T) -> T:
    """Read an attribute. Unless `default` is None it must have that type; a tuple holds ints."""
    for found in node.attribute:
        if found.name == name:
            if default is not None and found.type != _ATTRIBUTE_TYPES[type(default)]:
                raise Damage(f"the attribute {name} of a {node.op_type} node has the wrong type")
            return cast(T, _plain(helper.get_attribute_value(found)))
    return default


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, TensorProto) and value.data_location != TensorProto.EXTERNAL:
        try:
            return numpy_helper.to_array(value)
        except (ValueError, TypeError, KeyError):
            raise Damage("a tensor in an attribute does not match its type or shape") from None
    return tuple(map(_plain, value)) if isinstance(value, list) else value


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for found in node.attribute:
        if found.HasField("g"):
            yield found.g
        yield from found.graphs


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """These nodes and those nested in them."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def nested_graphs(nodes: Iterable[NodeProto]) -> Iterator[GraphProto]:
    for node in all_nodes(nodes):
        yield from subgraphs(node)


def all_graphs(graph: GraphProto) -> list[GraphProto]:
    return [graph, *nested_graphs(graph.node)]


def defined_names(graph: GraphProto) -> Iterator[str]:
    yield from (value.name for value in graph.input)
    yield from (tensor.name for tensor in graph.initializer)
    yield from (tensor.values.name for tensor in graph.sparse_initializer)
    yield from (name for node in graph.node for name in node.output if name)


def rename_reads(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Make the graph's nodes, and the graphs inside them, read these values under other names."""
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        for inner in subgraphs(node):
            hidden = set(defined_names(inner))
            outer = {old: new for old, new in names.items() if old not in hidden}
            rename_reads(inner, outer)
            for output in inner.output:
                output.name = outer.get(output.name, output.name)


def assign(field: MutableSequence[T], items: Iterable[T]) -> None:
    """Replace a repeated field's content, with items that may come from it."""
    items = list(items)
    del field[:]
    field.extend(items)


def remove(field: Any, unwanted: Callable[[Any], bool]) -> None:
    """Remove messages from a repeated field in place, without copying those that stay."""
    if count := sum(map(unwanted, field)):
        field.sort(key=unwanted)
        del field[len(field) - count :]


def copy_of(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def value_names(model: ModelProto) -> Names:
    return Names(
        name
        for graph in all_graphs(model.graph)
        for name in (*defined_names(graph), *(info.name for info in graph.value_info))
    )


def node_names(model: ModelProto) -> Names:
    return Names(node.name for node in all_nodes(model.graph.node))
