"""Keeps ONNX Runtime from holding every step of a weight's unpacking in memory at once.

Without our library, it folds the unpacking ops into constants while it loads the model. It frees
their results only between rounds of optimization, and a round folds all that it can. A pause is an
identity that takes one round to remove, so the op after it is folded a round later:

    w, turn = If(turn) { Dropout(w), Dropout(1) }      # both branches are the same

One round inlines the If, since its condition is constant, but never folds a Dropout. The next round
removes the Dropouts, which gives the following pause its constant condition. Nothing is copied, and
nothing is left to run.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from onnx import GraphProto, TensorProto, helper

from kpgemm.shared.ops.weights import Pauses

if TYPE_CHECKING:
    from annc_opt.formats.onnx.ops.algebra import OnnxAlgebra

# The host stops after ten rounds, and the ops that read a weight need one for their own fusions.
_MOST_PAUSES = 8
# For smaller weights, on average, the pauses would take about as much memory as they save.
LEAST_WEIGHT_SIZE = 1 << 14


class RoundPauses(Pauses[str]):
    """Each of these pauses takes one round."""

    def __init__(self, body: OnnxAlgebra) -> None:
        self._body = body
        self._left = _MOST_PAUSES
        self._turn = ""

    def __call__(self, value: str) -> str:
        if not self._left:
            return value
        self._left -= 1
        body = self._body
        turn = self._turn or body.floats(1)
        branches = {side: self._branch(value, turn) for side in ("then_branch", "else_branch")}
        condition = body.cast(turn, "bool")
        value, self._turn = body.add_node("If", (condition,), 2, **branches).output
        return value

    def reshape(self, value: str, shape: tuple[int, ...]) -> str:
        """It is the sizes that wait, since Dropout takes only floats."""
        body = self._body
        sizes = body.target_shape(shape)
        if self._left:
            one = body.cast(self(body.floats(1)), "int64")
            sizes = body.add("Mul", sizes, one)
        return body.add("Reshape", value, sizes)

    def _branch(self, *values: str) -> GraphProto:
        inner = self._body.nested()
        results = [inner.add("Dropout", value) for value in values]
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in results]
        return helper.make_graph(inner.nodes, "pause", [], outputs)
