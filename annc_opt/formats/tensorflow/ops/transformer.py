"""The bodies of attention, norms, gates and rotary positions in stock TensorFlow."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from annc_opt.formats.formulas import FORMULAS, Elementwise
from annc_opt.formats.tensorflow.edit.builder import type_attr
from annc_opt.formats.tensorflow.ops.activations import activated
from annc_opt.formats.tensorflow.ops.definition import Body
from kpgemm._ops import TaggedOp

_INT32 = type_attr(np.int32)
_TRUE = AttrValue(b=True)
_RENAMED = {"add": "AddV2", "div": "RealDiv", "where": "SelectV2", "is_nan": "IsNan"}


def write(body: Body, op: TaggedOp, *inputs: str) -> str:
    return FORMULAS[op.kind](_Algebra(body), op, *inputs)


class _Algebra:
    def __init__(self, body: Body) -> None:
        self._body = body

    def floats(self, values: float | Sequence[float]) -> str:
        return self._body.constant(values)

    def apply(self, function: Elementwise, *operands: str) -> str:
        return self._body.add(_RENAMED.get(function, function.title()), *operands)

    def activate(self, activation: str | None, x: str) -> str:
        return activated(self._body, activation, x)

    def transpose(self, x: str, axes: tuple[int, ...]) -> str:
        return self._body.transpose(x, *axes)

    def columns(self, x: str, start: int, stop: int) -> str:
        bounds = map(self._integers, ([0, start], [0, stop], [1, 1]))
        return self._body.add(
            "StridedSlice", x, *bounds, Index=_INT32, ellipsis_mask=AttrValue(i=1)
        )

    def join(self, parts: Sequence[str], axis: int) -> str:
        return self._body.add("ConcatV2", *parts, self._integers(axis), N=AttrValue(i=len(parts)))

    def gather(self, x: str, indices: Sequence[int], axis: int) -> str:
        types = {"Tparams": type_attr(np.float32), "Tindices": _INT32, "Taxis": _INT32}
        return self._body.add("GatherV2", x, self._integers(indices), self._integers(axis), **types)

    def matmul(self, a: str, b: str) -> str:
        return self._body.add("BatchMatMulV2", a, b)

    def mean(self, x: str) -> str:
        return self._body.add("Mean", x, self._integers(-1), keep_dims=_TRUE)

    def reshape_features(self, x: str, sizes: tuple[int, ...]) -> str:
        shape = [self._size(x, 0), self._size(x, 1), *map(self._integers, sizes)]
        packed = self._body.add("Pack", *shape, T=_INT32, N=AttrValue(i=len(shape)))
        return self._body.add("Reshape", x, packed)

    def softmax(self, scores: str) -> str:
        return self._body.add("Softmax", scores)

    def all(self, condition: str) -> str:
        return self._body.add("All", condition, self._integers(-1), keep_dims=_TRUE)

    def later_keys(self, scores: str, *, from_end: bool) -> str:
        body, zero, one = self._body, self._integers(0), self._integers(1)
        queries, keys = self._size(scores, 2), self._size(scores, 3)
        last_seen = body.add("Range", zero, queries, one)
        if from_end:
            ahead = body.add("Sub", keys, queries, T=_INT32)
            last_seen = body.add("AddV2", last_seen, ahead, T=_INT32)
        column = body.add("ExpandDims", last_seen, one, T=_INT32)
        return body.add("Less", column, body.add("Range", zero, keys, one), T=_INT32)

    def _integers(self, values: int | Sequence[int]) -> str:
        return self._body.constant(values, np.int32)

    def _size(self, x: str, axis: int) -> str:
        return self._body.add(
            "StridedSlice",
            self._body.add("Shape", x),
            *map(self._integers, ([axis], [axis + 1], [1])),
            T=_INT32,
            Index=_INT32,
            shrink_axis_mask=AttrValue(i=1),
        )
