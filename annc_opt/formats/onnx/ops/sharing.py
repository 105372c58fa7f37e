"""Merges function bodies that differ only in their constants and attributes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

from onnx import AttributeProto, NodeProto

Key = TypeVar("Key")


def outline(nodes: Sequence[NodeProto]) -> Hashable:
    """Equal for bodies that can be merged: they have the same nodes, edges and types."""
    return tuple(
        (node.op_type, *node.input, *node.output, *map(_outline_of, node.attribute))
        for node in nodes
    )


def merge(
    bodies: Mapping[Key, list[NodeProto]],
) -> tuple[list[NodeProto], dict[Key, list[AttributeProto]]]:
    """One body that takes the differing values as attributes, and those that each caller passes."""
    shared = next(iter(bodies.values()))
    parameters: dict[tuple[bytes, ...], str] = {}  # values that vary together are passed once
    arguments: dict[Key, list[AttributeProto]] = {key: [] for key in bodies}
    for nodes in zip(*bodies.values(), strict=True):
        for versions in zip(*(node.attribute for node in nodes), strict=True):
            values = tuple(each.SerializeToString() for each in versions)
            if len(set(values)) == 1:
                continue
            if values not in parameters:
                parameters[values] = f"a{len(parameters)}"
                for passed, value in zip(arguments.values(), values, strict=True):
                    passed.append(AttributeProto.FromString(value))
                    passed[-1].name = parameters[values]
            own = versions[0]
            own.CopyFrom(
                AttributeProto(name=own.name, type=own.type, ref_attr_name=parameters[values])
            )
    return shared, arguments


def _outline_of(attribute: AttributeProto) -> Hashable:
    element = attribute.i if attribute.name == "to" else attribute.t.data_type
    return attribute.name, attribute.type, element, attribute.g.SerializeToString()
