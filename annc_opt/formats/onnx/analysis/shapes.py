"""The types and shapes that follow from a model's inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterable, Iterator, Sequence

import onnx
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto

from annc_opt.formats.onnx.io.protos import all_graphs, copy_of, nested_graphs, remove
from annc_opt.ir import Sizes

# For each value of one graph, by its name: the element type, and the sizes if the rank is known.
Types = dict[str, tuple[int, Sizes | None]]


def infer(
    original: ModelProto, overridable: Container[str], known: Iterable[Sequence[TensorProto]]
) -> Iterator[Types]:
    """For each graph, outer before inner. A host checks only the shapes that the model's inputs
    declare, so no other declaration counts. `known` has the weights that each graph computes."""
    model = copy_of(original)
    del model.graph.value_info[:], model.graph.output[:]
    for graph in nested_graphs(model.graph.node):
        del graph.value_info[:]
        for declared in (*graph.input, *graph.output):
            _forget_shape(declared)
    for declared in model.graph.input:
        if not declared.type.tensor_type.shape.dim:  # ONNX Runtime takes this as any shape
            _forget_shape(declared)
    model.ir_version = max(model.ir_version, 4)  # or initializers count only if they are inputs
    for graph, weights in zip(all_graphs(model.graph), known, strict=True):
        _store(graph, weights)
    remove(model.graph.initializer, lambda tensor: tensor.name in overridable)
    with contextlib.suppress(
        onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError
    ):
        model = onnx.shape_inference.infer_shapes(model)
    return map(_types, all_graphs(model.graph))


def _store(graph: GraphProto, weights: Sequence[TensorProto]) -> None:
    """ONNX cannot infer the shape of every weight that we can, so it gets them as initializers."""
    names = {weight.name for weight in weights}
    for node in graph.node:
        for position, name in enumerate(node.output):
            if name in names:
                node.output[position] = f"{name} as computed"
    remove(graph.initializer, lambda tensor: tensor.name in names)
    graph.initializer.extend(weights)


def _forget_shape(declared: ValueInfoProto) -> None:
    if declared.type.HasField("tensor_type"):
        declared.type.tensor_type.ClearField("shape")


def _types(graph: GraphProto) -> Types:
    types: Types = {}
    for declared in (*graph.output, *graph.input, *graph.value_info):
        tensor = declared.type.tensor_type
        sizes = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim)
        types[declared.name] = tensor.elem_type, sizes if tensor.HasField("shape") else None
    return types
