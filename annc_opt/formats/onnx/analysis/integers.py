"""Sizes that a graph computes as it runs, but that come out the same on every run."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from onnx import TensorProto

from annc_opt.formats.onnx.analysis.index import Node, Value
from annc_opt.formats.onnx.analysis.views import INVALID, VIEWS
from annc_opt.ir.constant import Array, Constant, literal

MAX_DEPTH = 64
_MAX_COUNT = 64
_MAX_MAGNITUDE = 2**31  # under which nothing overflows or rounds
_MOVES = ("Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_ARITHMETIC: dict[str, Callable[[Array, Array], Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": lambda a, b: np.trunc(a / b),
}


class Integers:
    """Computes sizes as floats, so that NaN can stand for one that varies, like the batch's."""

    def __init__(self) -> None:
        self._known: dict[Value, Array | None] = {}

    def constants(
        self, values: Sequence[Value | None], depth: int = 0
    ) -> list[Constant | None] | None:
        """The values of these optional inputs, or None if one is present but unknown."""
        found = [self._constant(value, depth) for value in values]
        is_known = all(each or not value for value, each in zip(values, found, strict=True))
        return found if is_known else None

    def _constant(self, value: Value | None, depth: int) -> Constant | None:
        if value and value.constant:
            return value.constant
        values = self._of(value, depth)
        if values is None or np.isnan(values).any():
            return None
        return literal(values.astype(np.int64))

    def _of(self, value: Value | None, depth: int) -> Array | None:
        if value is None or depth > MAX_DEPTH:
            return None
        if value not in self._known:
            try:
                with np.errstate(all="ignore"):
                    values = self._compute(value, depth + 1)
            except INVALID:
                values = None
            self._known[value] = None
            if values is not None and np.size(values) <= _MAX_COUNT:
                self._known[value] = np.where(np.abs(values) < _MAX_MAGNITUDE, values, np.nan)
        return self._known[value]

    def _compute(self, value: Value, depth: int) -> Array | None:
        if stored := value.constant:
            is_small = stored.dtype in (np.int32, np.int64) and stored.size <= _MAX_COUNT
            return stored.evaluate().astype(float) if is_small else None
        node = value.producer
        if node is None or not (first := node.input(0)):
            return None
        if node.op == "Shape":
            return self._shape(node, first)
        if node.op == "ConstantOfShape":
            return self._filled(node, first, depth)
        if node.op in _ARITHMETIC or node.op == "Concat":
            operands = [a for each in node.inputs if (a := self._of(each, depth)) is not None]
            if len(operands) < len(node.inputs):
                return None
            if node.op == "Concat":
                return np.concatenate(operands, node.attribute("axis", 0))
            return _ARITHMETIC[node.op](*operands)
        if node.op in (*_MOVES, "Gather", "Cast") and (x := self._of(first, depth)) is not None:
            return self._picked(node, x, depth)
        return None

    def _shape(self, node: Node, x: Value) -> Array | None:
        if (sizes := x.shape) is None:
            return None
        start, end = node.attribute("start", 0), node.attribute("end", len(sizes))
        return np.array(sizes, float)[start:end]

    def _filled(self, node: Node, shape: Value, depth: int) -> Array | None:
        sizes, fill = self._of(shape, depth), node.attribute("value")
        if (
            sizes is None
            or fill is None
            or fill.dtype != np.int64
            or not sizes.prod() <= _MAX_COUNT
        ):
            return None
        return np.full(sizes.astype(int), fill.item(), float)

    def _picked(self, node: Node, x: Array, depth: int) -> Array | None:
        if node.op == "Cast":
            return x if node.attribute("to", 0) == TensorProto.INT64 else None
        if (others := self.constants(node.inputs[1:], depth)) is None:
            return None
        if node.op != "Gather":
            return VIEWS[node.op](node, literal(x), *others)[0].evaluate()
        [indices] = filter(None, others)
        if indices.size > _MAX_COUNT:
            return None
        return np.asarray(np.take(x, indices.evaluate(), node.attribute("axis", 0)))
