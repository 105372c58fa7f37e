"""Keeps ONNX Runtime from holding every step of every weight's unpacking in memory at once.

Without our library, it folds the unpacking ops into constants while it loads the model. It frees
their results only between rounds of optimization, and a round folds all that it can. So an op that
is to wait reads a 1 which becomes constant only in a later round:

    one = Shape(If(one) { Dropout([1]) } else { Dropout([1, 1]) })

One round inlines the If, since its condition is constant, but never folds a Dropout. Only the next
round knows the shape. If both branches have one shape, nothing waits. Nothing is left to run.

The weights take turns, and each is unpacked within one round. If all of them went step by step
together, glibc could not reuse one step's freed blocks for the next, and would keep them all.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

from onnx import GraphProto, TensorProto, helper

from annc_opt.formats.onnx.ops.algebra import OnnxAlgebra
from kpgemm.shared.ops.weights import Pauses

# The rounds that a call's weights wait. A large part of the model goes step by step instead.
Turn = int | Literal["stepwise", "at once"]

# The host stops after ten rounds, and the ops that read a weight need one for their own fusions.
_MOST_PAUSES = 7
# For smaller weights, on average, the pauses would take about as much memory as they save.
_LEAST_WEIGHT_SIZE = 1 << 14
_LARGE_PART = 1 / 4
_FIRST_OPSET_WITH_UNLIKE_BRANCHES = 11


def turns(sizes: Sequence[Sequence[int]]) -> list[Turn]:
    """Give each call a turn, by the sizes of its weights. The largest go first."""
    totals = [sum(each) for each in sizes]
    whole, before = sum(totals), 0
    result: list[Turn] = ["at once"] * len(sizes)
    if whole > _LEAST_WEIGHT_SIZE * sum(map(len, sizes)):
        for call in sorted(filter(totals.__getitem__, range(len(sizes))), key=lambda c: -totals[c]):
            is_part = totals[call] <= _LARGE_PART * whole
            result[call] = (_MOST_PAUSES + 1) * before // whole if is_part else "stepwise"
            before += totals[call]
    return result


class PausingAlgebra(OnnxAlgebra):
    """Writes the body of a call that has this turn."""

    def __init__(self, opset: int, fresh_name: Callable[[str], str], turn: Turn) -> None:
        super().__init__(opset, fresh_name)
        self._turn = turn

    def pauses(self) -> Pauses[str]:
        if isinstance(self._turn, int):
            # Every turn has the same nodes, so that calls which differ in it share a body.
            waits = [False] * (_MOST_PAUSES - self._turn) + [True] * self._turn
            return _RoundPauses(self, [waits])
        return _RoundPauses(self, [[True]] * _MOST_PAUSES if self._turn == "stepwise" else [])


class _RoundPauses(Pauses[str]):
    """`plan` has a list for each pause, which says for each of its Ifs whether that one waits."""

    def __init__(self, body: OnnxAlgebra, plan: list[list[bool]]) -> None:
        self._body = body
        self._plan = plan
        self._one = ""

    def __call__(self, value: str) -> str:
        return self._times_one(value, "float32")

    def reshape(self, value: str, shape: tuple[int, ...]) -> str:
        return self._body.reshape(value, self._times_one(self._body.target_shape(shape), "int64"))

    def _times_one(self, value: str, dtype: str) -> str:
        if not self._plan:
            return value
        for waits in self._plan.pop():
            self._one = self._passed_on(self._one or self._body.floats([1]), waits)
        return self._body.apply("mul", value, self._body.cast(self._one, dtype))

    def _passed_on(self, one: str, waits: bool) -> str:
        body = self._body
        if body.opset >= _FIRST_OPSET_WITH_UNLIKE_BRANCHES:
            return body.shape(self._if(one, self._branch("Dropout", 1 + waits)))
        # Here the 1 is the If's own result: an Identity is folded at once, and a Dropout is removed
        # in the next round. Newer opsets cannot do this, since some hosts keep their Dropout.
        return self._if(body.apply("mul", one, body.floats(waits)), self._branch("Identity"))

    def _if(self, condition: str, otherwise: GraphProto) -> str:
        branches = {"then_branch": self._branch("Dropout"), "else_branch": otherwise}
        return self._body.add("If", self._body.cast(condition, "bool"), **branches)

    def _branch(self, op_type: str, size: int = 1) -> GraphProto:
        inner = self._body.nested()
        result = inner.add(op_type, self._body.floats([1] * size))
        output = helper.make_tensor_value_info(result, TensorProto.FLOAT, None)
        return helper.make_graph(inner.nodes, "pause", [], [output])
