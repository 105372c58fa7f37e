"""Where each value comes from: the one analysis behind weights, biases and scales."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial

import numpy as np
from onnx import AttributeProto, TensorProto, helper

from annc_opt.formats.onnx.analysis.index import Blocked, Index, Node, Origin, Value
from annc_opt.formats.onnx.analysis.integers import Integers
from annc_opt.formats.onnx.analysis.views import INVALID, VIEWS, sequence_item
from annc_opt.formats.onnx.io.tensors import STORED_TYPES, Store, element_name, stored_size
from annc_opt.ir.constant import Constant, Source

QUANTIZED = "it is quantized"
MAX_RANK = 32
_RANDOM_OPS = ("Bernoulli", "Dropout", "Multinomial", "Random")
_SIZED_VIEWS = ("Reshape", "Slice", "Split")
_FLOAT_TYPES = {element for element, dtype in STORED_TYPES.items() if dtype.kind not in "iub"}
_LITERALS = {
    AttributeProto.FLOAT: TensorProto.FLOAT,
    AttributeProto.FLOATS: TensorProto.FLOAT,
    AttributeProto.INT: TensorProto.INT64,
    AttributeProto.INTS: TensorProto.INT64,
}

# The values that hold each stored tensor: several, where a function with a constant was inlined
# more than once.
Holders = Mapping[Source, Sequence[Value]]


def trace(index: Index, store: Store, has_new_shapes: bool) -> Holders:
    """Set the origin of every value. `has_new_shapes` is as in the view."""
    tracer = _Tracer(store, has_new_shapes)
    for scope in index.scopes:
        for value in scope.values.values():
            if not value.producer:
                value.origin = tracer.of_stored(value)
    for node in index.in_order:
        for output, origin in zip(node.outputs, tracer.of_node(node), strict=False):
            if output:
                output.origin = origin
    return tracer.holders


class _Tracer:
    def __init__(self, store: Store, has_new_shapes: bool) -> None:
        self._store = store
        self._has_new_shapes = has_new_shapes
        self._integers = Integers()
        self._sources: dict[Hashable, Source] = {}
        self.holders: dict[Source, list[Value]] = defaultdict(list)

    def of_stored(self, value: Value) -> Origin:
        if value.is_input:
            reason = "callers can override its weight, which is also listed as a graph input"
            return None if value.initializer is None else Blocked(reason, is_fixed=False)
        if value.initializer is None:
            return Blocked("its weight is sparse")
        return self._of_tensor(value.initializer, value)

    def of_node(self, node: Node) -> Sequence[Origin]:
        if node.op == "Constant" and len(node.proto.attribute) == 1:
            return [self._of_literal(node.proto.attribute[0], out) for out in node.outputs if out]
        operands = [value.origin for value in node.inputs if value]
        if pieces := self._computed_pieces(node):
            reason = "its weight's sizes are only taken from a model with nothing packed yet"
            return [Blocked(reason)] * len(pieces) if self._has_new_shapes else pieces
        if node.op == "SequenceAt" and (item := _attempt(lambda: _sequence_item(node))):
            return item
        first = node.input(0)
        if node.op in _SIZED_VIEWS and None in operands and first and first.is_fixed:
            reason = f"its weight goes through a {node.op} whose sizes depend on the inputs"
            return [Blocked(reason, is_fixed=False)] * len(node.outputs)
        if not operands or None in operands or node.inner or node.op.startswith(_RANDOM_OPS):
            return []

        opaque = [origin for origin in operands if isinstance(origin, Blocked)]
        is_fixed = all(origin.is_fixed for origin in opaque)
        if node.op.endswith("DequantizeLinear"):
            return [Blocked(QUANTIZED, is_fixed)]
        if "." in node.op:
            return []
        if opaque:
            return [min(opaque, key=lambda origin: origin.is_fixed)] * len(node.outputs)
        view, given = VIEWS.get(node.op), (value and value.constant for value in node.inputs)
        if view and first and (results := _attempt(lambda: view(node, *given))):
            return results
        reason = f"its weight is computed by {node.op}; fold constants when you export the model"
        return [Blocked(reason)] * len(node.outputs)

    def _of_tensor(self, tensor: TensorProto, value: Value) -> Origin:
        if value.is_output and tensor.data_type in _FLOAT_TYPES:
            # An output keeps its name, so nothing could refuse an override of it.
            return Blocked("callers can override its weight, which is also a graph output")
        if stored_size(tensor) is None:
            return Blocked(f"its weight is {element_name(tensor.data_type)}, not float32")
        if len(tensor.dims) > MAX_RANK:
            return Blocked(f"its weight has more than {MAX_RANK} axes")
        shape, dtype = tuple(tensor.dims), STORED_TYPES[tensor.data_type]
        source = Source(value.name, shape, dtype, partial(Store.array, self._store, tensor))
        if blob := self._store.blob(tensor):
            source = self._sources.setdefault((blob, shape, dtype), source)
        self.holders[source].append(value)
        return source.value

    def _of_literal(self, literal: AttributeProto, value: Value) -> Origin:
        if literal.type == AttributeProto.TENSOR:
            return self._of_tensor(literal.t, value)
        if literal.type not in _LITERALS:
            return Blocked("its weight is sparse")
        items = helper.get_attribute_value(literal)
        tensor = helper.make_tensor("", _LITERALS[literal.type], np.shape(items), np.ravel(items))
        return self._of_tensor(tensor, value)

    def _computed_pieces(self, node: Node) -> list[Constant]:
        """Cut or reshape a weight by sizes that the graph computes, if those never vary."""
        first, given = node.input(0), node.inputs[1:]
        x = first.constant if first and node.op in _SIZED_VIEWS else None
        if not x or x.dtype.kind != "f" or all(value.constant for value in given if value):
            return []
        if (sizes := self._integers.constants(given)) is None:
            return []
        return _attempt(lambda: VIEWS[node.op](node, x, *sizes))


def _sequence_item(node: Node) -> list[Constant]:
    sequence, position = node.inputs
    maker = sequence.producer if sequence else None
    if not maker or maker.op != "SplitToSequence":
        return []
    x, split, at = (value and value.constant for value in (*maker.inputs, position))
    return [sequence_item(maker, at, x, split)] if x and split and at else []


def _attempt(view: Callable[[], list[Constant]]) -> list[Constant]:
    try:
        results = view()
    except (*INVALID, AttributeError):  # the last, for an input that must not be left out
        return []
    return results if all(len(each.shape) <= MAX_RANK for each in results) else []
