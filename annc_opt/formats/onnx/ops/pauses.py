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

from onnx import GraphProto, TensorProto, helper

from annc_opt.formats.onnx.ops.builder import Builder, Integers

# The host stops after ten rounds, and the ops that read a weight need one for their own fusions.
_MOST_PAUSES = 8
# For smaller weights, on average, the pauses would take about as much memory as they save.
LEAST_WEIGHT_SIZE = 1 << 14


class Pauses:
    """Those of one weight. Calling it on a float32 value gives the same value, a round later."""

    def __init__(self, body: Builder) -> None:
        self._body = body
        self._left = _MOST_PAUSES if body.has_large_weights else 0
        self._turn = ""

    def __call__(self, value: str) -> str:
        if not self._left:
            return value
        self._left -= 1
        body = self._body
        turn = self._turn or body.floats(1)
        branches = {side: self._branch(value, turn) for side in ("then_branch", "else_branch")}
        condition = body.add("Cast", turn, to=TensorProto.BOOL)
        value, self._turn = body.add_node("If", (condition,), 2, **branches).output
        return value

    def reshape(self, value: str, shape: Integers) -> str:
        """A Reshape, a round later. This suits values of any type, which Dropout does not."""
        body = self._body
        sizes = body.integers(shape)
        if self._left:
            one = body.add("Cast", self(body.floats(1)), to=TensorProto.INT64)
            sizes = body.add("Mul", sizes, one)
        return body.add("Reshape", value, sizes)

    def _branch(self, *values: str) -> GraphProto:
        inner = self._body.nested()
        results = [inner.add("Dropout", value) for value in values]
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in results]
        return helper.make_graph(inner.nodes, "pause", [], outputs)
