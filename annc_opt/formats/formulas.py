"""What the transformer ops compute, in stock ops of any format."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, Protocol

import numpy as np

from kpgemm._ops.attention import Attention, Step
from kpgemm._ops.gate import Gate
from kpgemm._ops.heads import Heads
from kpgemm._ops.norm import Norm
from kpgemm._ops.rotary import Rotary

Elementwise = Literal[
    "add", "sub", "mul", "div", "less", "where", "square", "sqrt", "tanh", "is_nan"
]


class Algebra(Protocol):
    """Writes a format's stock ops. Values are names, and an axis that is not given is the last."""

    def floats(self, values: float | Sequence[float]) -> str: ...
    def apply(self, function: Elementwise, *operands: str) -> str: ...
    def activate(self, activation: str | None, x: str) -> str: ...
    def transpose(self, x: str, axes: tuple[int, ...]) -> str: ...
    def columns(self, x: str, start: int, stop: int) -> str: ...
    def join(self, parts: Sequence[str], axis: int) -> str: ...
    def gather(self, x: str, indices: Sequence[int], axis: int) -> str: ...
    def matmul(self, a: str, b: str) -> str: ...
    def mean(self, x: str) -> str:
        """The axis stays, with a size of 1."""

    def reshape_features(self, x: str, sizes: tuple[int, ...]) -> str:
        """Keep the first two axes, and give the rest these sizes."""

    def softmax(self, scores: str) -> str:
        """For a rank of 4."""

    def all(self, condition: str) -> str:
        """The axis stays, with a size of 1."""

    def later_keys(self, scores: str, *, from_end: bool) -> str:
        """A (queries, keys) mask that is true where a causal step hides a score."""


def attention(algebra: Algebra, op: Attention, *inputs: str) -> str:
    q = _heads(algebra, op.q, inputs, op.heads, op.size)
    k = _heads(algebra, op.k, inputs, op.kv_heads, op.size)
    v = _heads(algebra, op.v, inputs, op.kv_heads, op.value_size)
    if op.kv_heads != op.heads:
        shared = [head * op.kv_heads // op.heads for head in range(op.heads)]
        k, v = algebra.gather(k, shared, 1), algebra.gather(v, shared, 1)
    scores = algebra.matmul(q, algebra.transpose(k, (0, 1, 3, 2)))
    scores = algebra.apply("mul", scores, algebra.floats(op.scale))
    y = algebra.matmul(_weights(algebra, op, scores, iter(inputs[op.operand_count :])), v)
    if op.out == "bhld":
        return y
    y = algebra.transpose(y, (0, 2, 1, 3) if op.out == "blw" else (2, 0, 1, 3))
    return algebra.reshape_features(y, (op.heads * op.value_size,))


def norm(algebra: Algebra, op: Norm, x: str, *others: str) -> str:
    rest = iter(others)
    if op.residual:
        x = algebra.apply("add", x, next(rest))
    if op.centered:
        x = algebra.apply("sub", x, algebra.mean(x))
    variance = algebra.mean(algebra.apply("square", x))
    spread = algebra.apply("sqrt", algebra.apply("add", variance, algebra.floats(op.epsilon)))
    y = algebra.apply("div", x, spread)
    if op.scale:
        y = algebra.apply("mul", y, next(rest))
    return algebra.apply("add", y, next(rest)) if op.bias else y


def gate(algebra: Algebra, op: Gate, x: str) -> str:
    a, b = algebra.columns(x, 0, op.size), algebra.columns(x, op.size, 2 * op.size)
    if op.swapped:
        a, b = b, a
    return algebra.apply("mul", algebra.activate(op.activation, a), b)


def rotary(algebra: Algebra, op: Rotary, x: str, cosines: str, sines: str) -> str:
    x = _heads(algebra, op.x, [x], op.heads, op.size)
    half = op.rotated // 2
    if op.interleaved:
        partners = algebra.gather(x, [i ^ 1 for i in range(op.rotated)], 3)
        signs = [-1.0, 1.0] * half
    else:
        halves = [algebra.columns(x, half, op.rotated), algebra.columns(x, 0, half)]
        partners = algebra.join(halves, 3)
        signs = [-1.0] * half + [1.0] * half
    turned = algebra.apply("mul", partners, algebra.apply("mul", sines, algebra.floats(signs)))
    if op.rotated == op.size:
        return algebra.apply("add", algebra.apply("mul", x, cosines), turned)
    y = algebra.apply("mul", algebra.columns(x, 0, op.rotated), cosines)
    return algebra.join(
        [algebra.apply("add", y, turned), algebra.columns(x, op.rotated, op.size)], 3
    )


# By kind of op.
FORMULAS: dict[str, Callable[..., str]] = {
    "attention": attention,
    "gate": gate,
    "norm": norm,
    "rotary": rotary,
}


def _heads(algebra: Algebra, heads: Heads, inputs: Sequence[str], count: int, size: int) -> str:
    """The heads as (batch, heads, length, size)."""
    x = inputs[heads.input]
    if heads.order == "bhld":
        return x
    if heads.step in (0, size):
        x = algebra.columns(x, heads.start, heads.start + count * size)
    else:
        starts = range(heads.start, heads.start + count * heads.step, heads.step)
        x = algebra.join([algebra.columns(x, start, start + size) for start in starts], 2)
    x = algebra.reshape_features(x, (count, size))
    return algebra.transpose(x, (0, 2, 1, 3) if heads.order == "blw" else (1, 2, 0, 3))


def _weights(algebra: Algebra, op: Attention, scores: str, inputs: Iterator[str]) -> str:
    zeroing, unmasked = [], scores  # a mask may add rows, which causal steps do not count
    for step in op.steps:
        operand = next(inputs) if step.takes_input else ""
        if step.kind in ("causal", "causal-end"):
            operand = algebra.later_keys(unmasked, from_end=step.kind == "causal-end")
        scores = _stepped(algebra, step, operand, scores)
        if step.zeroes:
            zeroing.append(_choose(algebra, step, operand, algebra.floats(0), algebra.floats(1)))
    weights = algebra.softmax(scores)
    if op.softmax != "plain":
        if op.softmax == "nan-to-zero":
            void = algebra.apply("is_nan", weights)
        else:
            lowest = algebra.floats(float(np.finfo(np.float32).min))
            void = algebra.all(algebra.apply("less", scores, lowest))
        weights = algebra.apply("where", void, algebra.floats(0), weights)
    for factor in zeroing:
        weights = algebra.apply("mul", weights, factor)
    return weights


def _stepped(algebra: Algebra, step: Step, operand: str, scores: str) -> str:
    if step.kind == "bias":
        return algebra.apply("add", scores, operand)
    value = algebra.floats(step.value)
    if step.kind == "times":
        return algebra.apply("mul", scores, value)
    if step.kind == "floor":  # Some hosts' maximum drops a NaN.
        return algebra.apply("where", algebra.apply("less", scores, value), value, scores)
    if step.kind == "cap":
        capped = algebra.apply("tanh", algebra.apply("div", scores, value))
        return algebra.apply("mul", capped, value)
    if step.adds:
        return algebra.apply(
            "add", scores, _choose(algebra, step, operand, value, algebra.floats(0))
        )
    return _choose(algebra, step, operand, value, scores)


def _choose(algebra: Algebra, step: Step, mask: str, hidden: str, shown: str) -> str:
    choices = (shown, hidden) if step.kind == "keep" else (hidden, shown)
    return algebra.apply("where", mask, *choices)
