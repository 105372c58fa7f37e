"""A note on each tagged call of how its weight was stored before, for `unpack` to restore it."""

from __future__ import annotations

import json
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from annc_opt.formats.tensorflow.analysis.graph import GraphError, Linked
from annc_opt.formats.tensorflow.edit.builder import numpy_dtype
from annc_opt.ir.constant import FLOAT32, Array, Constant, Source

ORIGIN_ATTR = "_annc_origin"
_STOCK_OPS = ("MatMul", "BatchMatMulV2", "Einsum")
_DTYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Origin:
    """How a weight was stored before it was packed. Its JSON form is part of format version 1."""

    op: str  # the stock op that the call stands for
    shape: list[int]
    dtype: str = "float32"
    # From the stored tensor to the product's operand: [Reshape or Transpose, its integers].
    views: tuple[tuple[str, list[int]], ...] = ()
    copy: bool = False  # whether the model holds the same tensor in another form

    @classmethod
    def of(cls, weight: Constant, x_ranks: range, copy: bool) -> Origin:
        is_plain = x_ranks == range(2, 3) and len(weight.shape) == 2
        stock_op = "MatMul" if is_plain else "BatchMatMulV2" if x_ranks.start > 1 else "Einsum"
        steps = view_steps(weight)
        base = steps[0].inputs[0] if steps else weight
        views = tuple((s.op.title(), list(s.parameters[0])) for s in steps if s.op != "cast")
        return cls(stock_op, list(base.shape), base.dtype.name, views, copy)

    @classmethod
    def read(cls, call: Linked, op: Any, layer: int = 0) -> Origin:
        name = _attr_name(layer)
        if name not in call.proto.attr:
            takes_vectors = not (
                op.format.is_left or op.format.stack or getattr(op, "transposed", 0)
            )
            return cls("Einsum" if takes_vectors else "BatchMatMulV2", list(op.format.shape))
        try:
            origin = cls(**json.loads(call.attr(name).s))
            known = origin.op in _STOCK_OPS and origin.dtype in _DTYPES
            if known and origin.operand().shape == op.format.shape:
                return origin
        except (ValueError, TypeError, KeyError, RecursionError):
            pass
        raise GraphError(f"{call.name!r}: the attribute {name} is damaged")

    def write(self, call: Linked, layer: int) -> None:
        call.proto.attr[_attr_name(layer)].s = self.text

    @property
    def text(self) -> bytes:
        given = {f.name: v for f in fields(self) if (v := getattr(self, f.name)) != f.default}
        return json.dumps(given, separators=(",", ":")).encode()

    @property
    def stored_type(self) -> np.dtype[Any]:
        return numpy_dtype(self.dtype)

    def operand(self) -> Constant:
        """The steps from the stored tensor to the operand, applied to a stand-in with no data."""
        value = Source("", tuple(self.shape), self.stored_type, lambda: np.empty(0)).value
        value = value.reshape(self.shape).cast(FLOAT32)
        for op, integers in self.views:
            value = {"Reshape": value.reshape, "Transpose": value.transpose}[op](integers)
        return value

    def restore(self, operand: Array) -> Array:
        """The stored tensor that gives this operand."""
        for step in reversed(view_steps(self.operand())):
            before = step.inputs[0]
            if step.op == "transpose":
                operand = operand.transpose(np.argsort(step.parameters[0]))
            else:
                operand = operand.reshape(before.shape).astype(before.dtype, copy=False)
        return operand


def view_steps(weight: Constant) -> list[Constant]:
    """The last steps of an expression that can be undone exactly, in the order they are done."""
    steps = []
    while weight.op in ("reshape", "transpose") or (
        weight.is_exact_cast and weight.dtype == FLOAT32
    ):
        steps.append(weight)
        weight = weight.inputs[0]
    return steps[::-1]


def _attr_name(layer: int) -> str:
    """A chain's call has one for each of its layers."""
    return f"{ORIGIN_ATTR}_{layer}" if layer else ORIGIN_ATTR
