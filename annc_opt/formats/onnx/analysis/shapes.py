"""The shapes that follow from the model's inputs."""

from __future__ import annotations

from functools import cached_property

import onnx
from onnx import GraphProto, ValueInfoProto

from annc_opt.formats.onnx.analysis.index import Index, Scope, Value
from annc_opt.formats.onnx.io.protos import copy_of, nested_graphs, remove, subgraphs

Sizes = tuple[int | None, ...]


class Shapes:
    """Inferred on first use. A host checks only the inputs, so no other declared shape counts."""

    def __init__(self, index: Index) -> None:
        self._index = index

    def sizes(self, value: Value) -> Sizes | None:
        return self._sizes.get(value)

    def rank(self, value: Value) -> int | None:
        sizes = self.sizes(value)
        return None if sizes is None else len(sizes)

    @cached_property
    def _sizes(self) -> dict[Value, Sizes]:
        model = copy_of(self._index.model)
        del model.graph.value_info[:], model.graph.output[:]
        for graph in nested_graphs(model.graph.node):
            del graph.value_info[:]
            for declared in (*graph.input, *graph.output):
                _forget_shape(declared)
        for declared in model.graph.input:
            if not declared.type.tensor_type.shape.dim:  # ONNX Runtime takes this as any shape
                _forget_shape(declared)
        values = self._index.main.values
        remove(model.graph.initializer, lambda tensor: values[tensor.name].is_input)

        found: dict[Value, Sizes] = {}
        try:
            inferred = onnx.shape_inference.infer_shapes(model)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            return found
        _collect(self._index.main, inferred.graph, found)
        return found


def _forget_shape(declared: ValueInfoProto) -> None:
    if declared.type.HasField("tensor_type"):
        declared.type.tensor_type.ClearField("shape")


def _collect(scope: Scope, graph: GraphProto, found: dict[Value, Sizes]) -> None:
    for declared in (*graph.input, *graph.value_info, *graph.output):
        if declared.name in scope.values and declared.type.tensor_type.HasField("shape"):
            found[scope.values[declared.name]] = tuple(
                axis.dim_value if axis.dim_value > 0 else None
                for axis in declared.type.tensor_type.shape.dim
            )
    for node, proto in zip(scope.nodes, graph.node, strict=True):
        for inner, body in zip(node.inner, subgraphs(proto), strict=True):
            _collect(inner, body, found)
