"""The bodies of attention, norms, gates and rotary positions in stock ONNX."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import TensorProto, helper

from annc_opt.formats.formulas import FORMULAS, Elementwise
from annc_opt.formats.onnx.ops.builder import Builder
from kpgemm._ops import TaggedOp
from kpgemm._ops.norm import Norm


def write(body: Builder, op: TaggedOp, *inputs: str) -> str:
    """A boolean mask, a floor or a softmax that gives zeros needs opset 9, and a causal step 11."""
    if isinstance(op, Norm) and op.centered and op.scale and body.opset >= 17:
        x = body.add("Add", *inputs[:2]) if op.residual else inputs[0]
        return body.add("LayerNormalization", x, *inputs[1 + op.residual :], epsilon=op.epsilon)
    return FORMULAS[op.kind](_Algebra(body), op, *inputs)


class _Algebra:
    def __init__(self, body: Builder) -> None:
        self._body = body

    def floats(self, values: float | Sequence[float]) -> str:
        return self._body.floats(values)

    def apply(self, function: Elementwise, *operands: str) -> str:
        if function == "square":  # ONNX Runtime fuses a norm that is spelt with Pow.
            return self._body.add("Pow", *operands, self.floats(2))
        return self._body.add("IsNaN" if function == "is_nan" else function.title(), *operands)

    def activate(self, activation: str | None, x: str) -> str:
        return self._body.activation(activation, x) if activation else x

    def transpose(self, x: str, axes: tuple[int, ...]) -> str:
        return self._body.transpose(x, axes)

    def columns(self, x: str, start: int, stop: int) -> str:
        if self._body.opset < 10:
            return self._body.add("Slice", x, starts=[start], ends=[stop], axes=[-1])
        return self._body.add("Slice", x, *(self._body.integers((n,)) for n in (start, stop, -1)))

    def join(self, parts: Sequence[str], axis: int) -> str:
        return self._body.add("Concat", *parts, axis=axis)

    def gather(self, x: str, indices: Sequence[int], axis: int) -> str:
        return self._body.add("Gather", x, self._body.integers(tuple(indices)), axis=axis)

    def matmul(self, a: str, b: str) -> str:
        return self._body.add("MatMul", a, b)

    def mean(self, x: str) -> str:
        return self._reduce("ReduceMean", x)

    def reshape_features(self, x: str, sizes: tuple[int, ...]) -> str:
        return self._body.reshape(x, (0, 0, *sizes))

    def softmax(self, scores: str) -> str:
        return self._body.add("Softmax", scores, axis=3)

    def all(self, condition: str) -> str:
        least = self._reduce("ReduceMin", self._body.add("Cast", condition, to=TensorProto.FLOAT))
        return self._body.add("Cast", least, to=TensorProto.BOOL)

    def later_keys(self, scores: str, *, from_end: bool) -> str:
        body = self._body
        zero, one, two, three = (body.add("Constant", value=_scalar(n)) for n in range(4))
        shape = body.add("Shape", scores)
        queries, keys = body.add("Gather", shape, two), body.add("Gather", shape, three)
        last_seen = body.add("Range", zero, queries, one)
        if from_end:
            last_seen = body.add("Add", last_seen, body.add("Sub", keys, queries))
        return body.add(
            "Less", body.reshape(last_seen, (-1, 1)), body.add("Range", zero, keys, one)
        )

    def _reduce(self, op_type: str, x: str) -> str:
        if self._body.opset < 18:
            return self._body.add(op_type, x, axes=[-1])
        return self._body.add(op_type, x, self._body.integers((-1,)))


def _scalar(value: int) -> TensorProto:
    return helper.make_tensor("", TensorProto.INT64, [], [value])
