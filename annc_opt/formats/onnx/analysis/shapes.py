"""The types and shapes that follow from a model's inputs."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from annc_opt.formats.onnx.analysis.doubts import Doubt
from annc_opt.formats.onnx.io.protos import (
    all_graphs,
    assign,
    copy_of,
    nested_graphs,
    remove,
    value_names,
)
from annc_opt.ir import Sizes

# For each value of one graph, by its name: the element type, and the sizes if the rank is known.
Types = dict[str, tuple[int, Sizes | None]]


def infer(
    original: ModelProto,
    overridable: Container[str],
    known: Iterable[Sequence[TensorProto]],
    doubts: Mapping[str, Doubt],
) -> Iterator[Types]:
    """For each graph, outer before inner. A host checks only the shapes that the model's inputs
    declare, so no other declaration counts. `known` has the weights that each graph computes,
    and `doubts` the values whose sizes ONNX may get wrong."""
    model = copy_of(original)
    del model.graph.value_info[:], model.graph.output[:]
    for graph in nested_graphs(model.graph.node):
        del graph.value_info[:]
        for declared in (*graph.input, *graph.output):
            _forget_shape(declared)
    for declared in model.graph.input:
        if not declared.type.tensor_type.shape.dim:  # ONNX Runtime takes this as any shape
            _forget_shape(declared)
        for axis in declared.type.tensor_type.shape.dim:
            if axis.dim_value < 0:  # and this as any size, while ONNX would compute with it
                axis.Clear()
    model.ir_version = max(model.ir_version, 4)  # or initializers count only if they are inputs
    for graph, weights in zip(all_graphs(model.graph), known, strict=True):
        _store(graph, weights)
    _hide(model, doubts)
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


def _hide(model: ModelProto, doubts: Mapping[str, Doubt]) -> None:
    """Keep ONNX from inferring these sizes, or anything that follows from them."""
    names = value_names(model)

    def hiding(node: NodeProto, doubt: Doubt) -> Iterator[NodeProto]:
        # Joining a tensor of unknown sizes along an axis hides that axis alone.
        shape, axes = ([None] * doubt.rank, doubt.axes) if doubt.axes else (None, [0])
        unknown = helper.make_tensor_value_info(names.fresh("unknown"), TensorProto.FLOAT, shape)
        model.graph.input.append(unknown)
        steps = [*(names.fresh(node.output[0]) for _ in axes), node.output[0]]
        node.output[0] = steps[0]
        for axis, (before, after) in zip(axes, itertools.pairwise(steps), strict=True):
            yield helper.make_node("Concat", [before, unknown.name], [after], axis=axis)

    for graph in reversed(all_graphs(model.graph)) if doubts else ():
        nodes = []
        for node in graph.node:
            doubt = doubts.get(node.output[0]) if node.output else None
            nodes += [node, *(hiding(node, doubt) if doubt else ())]
        assign(graph.node, nodes)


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
