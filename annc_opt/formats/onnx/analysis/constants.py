"""Where each value comes from: the one analysis behind weights, biases and scales."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from onnx import AttributeProto, TensorProto, helper

from annc_opt.formats.onnx.analysis.index import Index, Node, Value
from annc_opt.formats.onnx.analysis.integers import Integers
from annc_opt.formats.onnx.analysis.shapes import Shapes
from annc_opt.formats.onnx.analysis.views import INVALID, VIEWS, Constant, Source, sequence_item
from annc_opt.formats.onnx.io.tensors import Store, stored_size
from annc_opt.formats.onnx.ops.form import DOMAIN

QUANTIZED = "it is quantized"
MAX_STEPS = 16
MAX_RANK = 32
_RANDOM_OPS = ("Bernoulli", "Dropout", "Multinomial", "Random")
_SIZED_VIEWS = ("Reshape", "Slice", "Split")
_LITERALS = {
    AttributeProto.FLOAT: TensorProto.FLOAT,
    AttributeProto.FLOATS: TensorProto.FLOAT,
    AttributeProto.INT: TensorProto.INT64,
    AttributeProto.INTS: TensorProto.INT64,
}


@dataclass(frozen=True)
class Opaque:
    """A value that looks like a weight, but that we cannot take."""

    reason: str
    is_fixed: bool = True  # the same on every run


Origin = Constant | Opaque | None


class Constants:
    """The origin of every value; None for one that depends on the inputs."""

    def __init__(self, index: Index, store: Store) -> None:
        self._store = store
        self.shapes = Shapes(index)
        # Packing can make more of them known, yet a second run must find nothing new.
        self.is_packed = any(node.proto.domain == DOMAIN for node in index.nodes)
        self._integers = Integers(self.shapes, self._constant)
        self._origins: dict[Value, Origin] = {}
        # Several values hold one source where a function with a constant is called repeatedly.
        self.holders: dict[Source, list[Value]] = defaultdict(list)
        for scope in index.scopes:
            for value in scope.values.values():
                if not value.producer:
                    self._origins[value] = self._of_stored(value)
        for node in index.in_order:
            origins = self._of_node(node)
            self._origins.update(
                (value, origin)
                for value, origin in zip(node.outputs, origins, strict=False)
                if value
            )

    def origin(self, value: Value | None) -> Origin:
        return self._origins.get(value) if value else None

    def float32(self, value: Value | None) -> Constant | None:
        constant = self._constant(value)
        return constant if constant and constant.element == TensorProto.FLOAT else None

    def name_of(self, constant: Constant) -> str:
        return self.holders[constant.source][0].name

    def is_fixed(self, value: Value | None) -> bool:
        origin = self.origin(value)
        return origin.is_fixed if isinstance(origin, Opaque) else origin is not None

    def is_private(self, value: Value) -> bool:
        """Whether this constant's one reader is all that sees the stored values behind it."""
        origin = self.origin(value)
        if not isinstance(origin, Constant) or len(self.holders[origin.source]) > 1:
            return False
        waiting = [value]
        while waiting:
            value = waiting.pop()
            if len(value.readers) > 1 or value.is_output:
                return False
            for operand in value.producer.inputs if value.producer else ():
                behind = self.origin(operand)
                if operand and isinstance(behind, Constant) and behind.source == origin.source:
                    waiting.append(operand)
        return True

    def _constant(self, value: Value | None) -> Constant | None:
        origin = self.origin(value)
        return origin if isinstance(origin, Constant) else None

    def _of_stored(self, value: Value) -> Origin:
        if value.is_input:
            reason = "callers can override its weight, which is also listed as a graph input"
            return None if value.initializer is None else Opaque(reason, is_fixed=False)
        if value.initializer is None:
            return Opaque("its weight is sparse")
        return self._of_tensor(value.initializer, value)

    def _of_tensor(self, tensor: TensorProto, value: Value) -> Origin:
        if stored_size(tensor) is None:
            return Opaque(not_float32(tensor.data_type))
        if len(tensor.dims) > MAX_RANK:
            return Opaque(f"its weight has more than {MAX_RANK} axes")
        data = self._store.blob(tensor) or value
        read = partial(Store.array, self._store, tensor)
        source = Source(data, tensor.data_type, tuple(tensor.dims), read)
        self.holders[source].append(value)
        return Constant(source, source.element, source.shape)

    def _of_node(self, node: Node) -> Sequence[Origin]:
        if node.op == "Constant" and node.result and len(node.proto.attribute) == 1:
            return [self._of_literal(node.proto.attribute[0], node.result)]
        operands = [self.origin(value) for value in node.inputs if value]
        if pieces := self._computed_pieces(node):
            reason = "its weight's sizes are only taken from a model with nothing packed yet"
            return [Opaque(reason)] * len(pieces) if self.is_packed else pieces
        if node.op == "SequenceAt" and (item := _attempt(lambda: self._sequence_item(node))):
            return item
        if node.op in _SIZED_VIEWS and None in operands and self.is_fixed(node.input(0)):
            reason = f"its weight goes through a {node.op} whose sizes depend on the inputs"
            return [Opaque(reason, is_fixed=False)] * len(node.outputs)
        if not operands or None in operands or node.inner or node.op.startswith(_RANDOM_OPS):
            return []

        opaque = [origin for origin in operands if isinstance(origin, Opaque)]
        is_fixed = all(origin.is_fixed for origin in opaque)
        if node.op.endswith("DequantizeLinear"):
            return [Opaque(QUANTIZED, is_fixed)]
        if "." in node.op:
            return []
        if opaque:
            return [min(opaque, key=lambda origin: origin.is_fixed)] * len(node.outputs)
        view = VIEWS.get(node.op) if node.input(0) else None
        if view and (results := _attempt(lambda: view(node, *map(self.origin, node.inputs)))):
            return results
        reason = f"its weight is computed by {node.op}; fold constants when you export the model"
        return [Opaque(reason)] * len(node.outputs)

    def _computed_pieces(self, node: Node) -> list[Constant]:
        """A weight cut or reshaped by sizes that are not stored, yet never vary."""
        if node.op not in _SIZED_VIEWS or not (x := self.float32(node.input(0))):
            return []
        given = node.inputs[1:]
        if all(map(self._constant, filter(None, given))):
            return []
        if (sizes := self._integers.constants(given)) is None:
            return []
        return _attempt(lambda: VIEWS[node.op](node, x, *sizes))

    def _sequence_item(self, node: Node) -> list[Constant]:
        sequence, position = node.inputs
        maker = sequence.producer if sequence else None
        if not maker or maker.op != "SplitToSequence":
            return []
        x, split, at = map(self._constant, (*maker.inputs, position))
        return [sequence_item(maker, at, x, split)] if x and split and at else []

    def _of_literal(self, literal: AttributeProto, value: Value) -> Origin:
        if literal.type == AttributeProto.TENSOR:
            return self._of_tensor(literal.t, value)
        if literal.type not in _LITERALS:
            return Opaque("its weight is sparse")
        items = helper.get_attribute_value(literal)
        tensor = helper.make_tensor("", _LITERALS[literal.type], np.shape(items), np.ravel(items))
        return self._of_tensor(tensor, value)


def not_float32(element: int) -> str:
    names = {number: name.lower() for name, number in TensorProto.DataType.items()}
    name = names.get(element, "of an unknown type").replace("double", "float64")
    return f"its weight is {name}, not float32"


def _attempt(view: Callable[[], list[Constant]]) -> list[Constant]:
    try:
        results = view()
    except INVALID:
        return []
    return results if all(map(_is_simple, results)) else []


def _is_simple(constant: Constant) -> bool:
    return len(constant.steps) <= MAX_STEPS and len(constant.shape) <= MAX_RANK
