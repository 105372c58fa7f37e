"""What follows a product or a convolution, and can be done in its call.

before:  activation(reshape(op(x, w) * scale + bias) + residual)
after:   reshape(call(x, packed w * scale, bias, residual))

Each step joins only if nothing else reads the value before it.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Generic, TypeVar

from annc_opt.ir import Constant, Node, Value, View, ops
from annc_opt.ir.constant import FLOAT64
from annc_opt.ir.ops import ANY_RANK
from annc_opt.passes.context import Context
from annc_opt.passes.matmul import activations, scales
from annc_opt.passes.matmul.fused import Fused
from annc_opt.passes.matmul.scales import Affine

MAX_STEPS = 32

F = TypeVar("F", bound=Fused)


def extend(
    fused: F, view: View, context: Context, fold_scales: bool = True, is_image: bool = False
) -> F:
    """A convolution, for which `is_image` is set, can take more activations than a product."""
    steps = _Steps(fused, fold_scales, "gelu" not in view.lacks)
    state = best = fused
    for _ in range(MAX_STEPS):
        node = state.result.sole_reader
        if not (node and node.result and context.is_free(node)):
            break
        if (after := steps.take(state, node)) is None:
            break
        state = replace(after, nodes=(*state.nodes, node), result=node.result)
        if not node.is_a(ops.Reshape, ops.Identity):  # these are worth passing only to get further
            best = state
        if state.activation:
            break
    scalar = partial(_scalar, state)
    found = None if state.activation else activations.match(state.result, context, scalar, is_image)
    if found and found.name not in view.lacks and (result := found.nodes[-1].result):
        best = replace(
            state, activation=found.name, nodes=(*state.nodes, *found.nodes), result=result
        )
    return replace(best, folded=(*best.folded, *steps.folded.folds())) if steps.has_folded else best


def passes_through(node: Node) -> bool:
    return bool((op := node.means(ops.Identity)) and not op.is_named)


def bias_values(fused: Fused) -> Constant | None:
    """The bias as n values, if it is constant."""
    bias = fused.bias.constant if isinstance(fused.bias, Value) else fused.bias
    return bias and bias.reshape((-1,))


class _Steps(Generic[F]):
    """Takes nodes in one at a time, and gathers their scales so that the weight is rounded once."""

    def __init__(self, start: F, fold_scales: bool, has_gelu: bool) -> None:
        bias = bias_values(start)
        self.folded = Affine(shift=bias and bias.cast(FLOAT64))
        self.has_folded = False
        self._scaled = scales.scaler(start.weight, -2 if start.is_left else -1)
        self._fold_scales = fold_scales
        self._has_gelu = has_gelu

    def take(self, state: F, node: Node) -> F | None:
        if passes_through(node):
            return state
        if node.is_a(ops.Reshape) and node.operands[0] is state.result:
            return _reshaped(state, node) if state.takes_reshape() else None
        others = [each for each in node.operands if each is not state.result]
        if len(others) == len(node.operands):
            return None
        if node.is_a(ops.BiasGelu):
            return _with_bias_gelu(state, node) if self._has_gelu else None
        with contextlib.suppress(ValueError):
            return self._fold(state, node, others)
        return _added(state, node, others[0]) if node.is_a(ops.Add) else None

    def _fold(self, state: F, node: Node, others: Sequence[Value]) -> F:
        if state.features is None or (state.bias and not self.folded.shift):
            raise ValueError("the features or the bias are unknown")
        step = scales.affine(node, state.result, state.features, state.ranks)
        if step.scale and (state.residual or not self._fold_scales):
            raise ValueError("no scale can be folded here")
        folded = self.folded.then(step)
        weight = self._scaled(folded.scale) if step.scale and folded.scale else state.weight
        # A bias that is added just as the graph holds it needs no new tensor.
        stored = others[0].constant if node.is_a(ops.Add) and not state.bias else None
        is_stored = stored and stored.size == state.n and not stored.is_computed
        self.folded, self.has_folded = folded, self.has_folded or not is_stored
        return replace(state, weight=weight, bias=others[0] if is_stored else folded.shift)


def _added(state: F, node: Node, other: Value) -> F | None:
    """The state after adding a value that is not folded."""
    if node.expect(ops.Add).is_bias and node.operands[1] is other:
        # The op demands as many values as there are features, unless a residual widened them.
        ends_in_n = state.features == (state.n,) and not state.is_left
        fits = ends_in_n and not state.bias and not (state.residual and state.n == 1)
        return replace(state, bias=other) if fits else None
    return replace(state, residual=other) if state.takes_residual() else None


def _with_bias_gelu(state: F, node: Node) -> F | None:
    """The state after a node that ONNX Runtime's optimizer made of both."""
    y, bias = node.operands
    if y is not state.result or state.bias or not scales.is_bias(bias, state):
        return None
    name = "gelu" if node.expect(ops.BiasGelu).approximate == "none" else "gelu-tanh"
    return replace(state, bias=bias, activation=name)


def _reshaped(state: F, node: Node) -> F:
    """Whatever is done to each element or each feature can be done before a reshape."""
    sizes = _last_entries(node.operands[1])
    tails = (tuple(sizes[at:]) for at in reversed(range(len(sizes))))
    features = next((t for t in tails if min(t) > 0 and math.prod(t) == state.n), None)
    is_whole = node.operands[1].integers is not None
    return replace(
        state,
        ranks=range(len(sizes), len(sizes) + 1 if is_whole else ANY_RANK.stop),
        features=None if state.is_left else features,
        reshapes=(*state.reshapes, node),
    )


def _last_entries(shape: Value) -> Sequence[int]:
    """As many of a shape's last entries as are certain to exist; -1 for an unknown one."""
    if (whole := shape.integers) is not None:
        return whole
    maker = shape.producer
    if maker and maker.is_a(ops.Stack):
        return [size for each in maker.operands for size in each.integers or [-1]]
    entries: list[int] = []
    for part in reversed(maker.operands if maker and maker.is_a(ops.Concat) else ()):
        if part.integers is None:
            break
        entries[:0] = part.integers
    return entries


def _scalar(state: Fused, value: Value) -> float | None:
    constant = value.constant
    if not constant or constant.size != 1 or constant.dtype.kind not in "fiu":
        return None
    is_harmless = scales.keeps_rank(constant.shape, state.result, state.ranks)
    return float(constant.evaluate().item()) if is_harmless else None
