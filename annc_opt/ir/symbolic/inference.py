"""Works out the shapes of a model's values, one graph at a time.

Every free axis of an input is its own unknown. Names that a file gives to axes count for nothing,
because no host checks that two axes with one name are equally long.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from annc_opt.ir import Array, Graph, Node, Value, View, ops
from annc_opt.ir.symbolic import items, shapes, sizes
from annc_opt.ir.symbolic.equations import Equations
from annc_opt.ir.symbolic.known import Known, Record, Unknowable
from annc_opt.ir.symbolic.sizes import Size

_MAX_ITEMS = 32
_MAX_RANK = 16
_MAX_COMPLEXITY = 100
_MAX_FACTOR = 2**63
_OF_ONE_TYPE = (ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Concat, ops.Multiplying)
_INDEX_TYPES = ("int32", "int64")
# What a rule raises on a node that its host would reject.
_MALFORMED = (ArithmeticError, IndexError, TypeError, ValueError)

T = TypeVar("T")


class Inference:
    def __init__(self, view: View) -> None:
        # TensorFlow runs only the nodes that a caller needs, so one that would fail proves nothing.
        self._runs_every_node = view.format == "onnx"
        self._known: dict[Graph, Known] = {}
        self._records: dict[Value, Record] = {}
        self._numbers: dict[Value, int] = {}

    def of(self, graph: Graph) -> Known:
        if graph not in self._known:
            self._known[graph] = known = Known(self._record, Equations())
            needed = _needed(graph) if self._runs_every_node else set()
            # Late nodes teach equations that settle the sizes of early ones, so go round twice.
            for is_last in (False, True) if needed else (True,):
                for node in graph.nodes:
                    require = known.equations.learn if node in needed else _ignore
                    for value in filter(None, node.outputs):
                        self._records[value] = self._infer(value, known, require, is_last)
        return self._known[graph]

    def _record(self, value: Value) -> Record:
        if value not in self._records and value.producer:
            self.of(value.graph)
        if value not in self._records:
            self._records[value] = _of_constant(value) or self._completed(value, None, value.dtype)
        return self._records[value]

    def _infer(self, value: Value, known: Known, require: shapes.Require, is_last: bool) -> Record:
        if record := _of_constant(value):
            return record
        node = value.producer
        assert node
        shape = _attempt(lambda: shapes.shape_of(value, known, require))
        if shape is not None and is_last:
            shape = [_if_whole(size, known) for size in shape]
        record = self._completed(value, shape, _dtype(value, known))
        if (
            is_last
            and node.is_a(ops.Reshape)
            and record.shape
            and known.has_shape(node.operands[0])
        ):
            require(sizes.product(known.shape(node.operands[0])), sizes.product(record.shape))
        small, dtype = _small(record.shape), record.dtype
        if small is None or dtype is None:
            return record
        found = _attempt(lambda: items.items_of(value, small, dtype, known))
        if found is None or found.shape != small or not _are_simple(found):
            return record
        return Record(record.shape, dtype, found)

    def _completed(self, value: Value, shape: shapes.Partial | None, dtype: str | None) -> Record:
        """With an unknown of its own for each size and each index that has no formula."""
        if shape is None:
            shape = value.shape
        elif None in shape and value.shape is not None and len(value.shape) == len(shape):
            shape = [b if a is None else a for a, b in zip(shape, value.shape, strict=True)]
        if shape is None or len(shape) > _MAX_RANK:
            return Record(None, dtype)
        number = self._numbers.setdefault(value, len(self._numbers))

        def unknown(*key: int) -> Size:
            return sizes.of(sizes.FreeSize((number, *key)))

        whole = tuple(
            size if size is not None and _is_simple(size) else unknown(axis)
            for axis, size in enumerate(shape)
        )
        if dtype not in _INDEX_TYPES or (small := _small(whole)) is None:
            return Record(whole, dtype)
        # An unknown is never negative, and an index may be.
        entries = [unknown(entry, 0) - unknown(entry, 1) for entry in range(math.prod(small))]
        return Record(whole, dtype, np.array(entries, object).reshape(small))


def _if_whole(size: Size | None, known: Known) -> Size | None:
    """A quotient that no equation has settled is of more use as an unknown of its own."""
    return None if size is None else known.equations.quotient(size, 1)


def _ignore(a: Size, b: Size) -> None:
    pass


def _attempt(rule: Callable[[], T]) -> T | None:
    try:
        return rule()
    except (Unknowable, *_MALFORMED):
        return None


def _needed(graph: Graph) -> set[Node]:
    """The nodes that the graph's outputs come from."""
    needed: set[Node] = set()
    for node in reversed(graph.nodes):
        values = filter(None, node.outputs)
        if any(value.is_output or not needed.isdisjoint(value.readers) for value in values):
            needed.add(node)
    return needed


def _small(shape: sizes.Shape | None) -> tuple[int, ...] | None:
    numbers = tuple(size for size in shape or () if isinstance(size, int))
    return numbers if numbers == shape and 0 <= math.prod(numbers) <= _MAX_ITEMS else None


def _is_simple(size: Size) -> bool:
    return sizes.complexity(size) <= _MAX_COMPLEXITY and abs(sizes.split(size)[0]) <= _MAX_FACTOR


def _are_simple(found: Array) -> bool:
    return found.dtype != object or all(map(_is_simple, found.flat))


def _of_constant(value: Value) -> Record | None:
    if (constant := value.constant) is None:
        return None
    is_read = constant.size <= _MAX_ITEMS and constant.dtype.kind in "biuf"
    return Record(constant.shape, constant.dtype.name, constant.evaluate() if is_read else None)


def _dtype(value: Value, known: Known) -> str | None:
    node = value.producer
    assert node
    match op := node.meaning:
        case ops.Test():
            return "bool"
        case ops.Cast() | ops.ShapeOf() | ops.SizeOf():
            return op.to or None
        case ops.TaggedCall():
            return "float32"
        case ops.Fill():
            return known.dtype(op.value) if isinstance(op.value, Value) else str(op.value.dtype)
        case ops.Where():
            return known.dtype(op.operands[1])
    if not op.operands or (node.is_a(ops.Dropout, ops.Embedding) and value is not node.outputs[0]):
        return value.dtype
    alike = op.operands if node.is_a(*_OF_ONE_TYPE) else op.operands[:1]
    return next(filter(None, map(known.dtype, alike)), None)
