"""Attention: softmax(steps(scale * q @ k.T)) @ v for each head."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, cast

import numpy as np

from kpgemm.shared.ops.algebra import Algebra, V
from kpgemm.shared.ops.heads import Heads, Order
from kpgemm.shared.ops.tags import Fields, TaggedOp, read_float, write_float

StepKind = Literal[
    "bias", "keep", "drop", "causal", "causal-end", "times", "floor", "ceiling", "cap"
]
Softmax = Literal["plain", "nan-to-zero", "empty-to-zero"]
MAX_SHIFT = 2**30
MAX_STEPS = 8
_MAX_STEPS_IN_VERSION_3 = 5
_FLAGS = ("adds", "zeroes", "opposite")
PRECISIONS = ("f32", "bf16", "int16", "int8")


@dataclass(frozen=True)
class Step:
    """One change to the scores s, which are shaped (batch, heads, queries, keys).

    bias        s + the next input, a float32 tensor
    keep        hides the scores where the next input, a bool tensor, is false
    drop        hides them where it is true
    causal      hides key j from query i if j > i
    causal-end  hides it if j > i + keys - queries, as with a cache
    times       s * value
    floor       max(s, value)
    ceiling     min(s, value)
    cap         value * tanh(s / value)

    A hidden score becomes `value`, or with `adds` it becomes s + value. With `zeroes`, its
    probability is also multiplied by 0 after the softmax, as Keras does.

    A causal step adds `shift` to its bound, and with `opposite` it hides all the other keys
    instead. Two such steps make a sliding window.
    """

    kind: StepKind
    value: float = 0.0
    adds: bool = False
    zeroes: bool = False
    opposite: bool = False
    shift: int = 0

    @property
    def is_window(self) -> bool:
        return self.opposite or self.shift != 0

    @property
    def takes_input(self) -> bool:
        return self.kind in ("bias", "keep", "drop")

    def write(self) -> str:
        if self.kind == "bias":
            return self.kind
        flags = [flag for flag in _FLAGS if getattr(self, flag)]
        shift = [f"shift={self.shift}"] if self.shift else []
        return ":".join([self.kind, write_float(self.value), *flags, *shift])

    @classmethod
    def read(cls, text: str) -> Self:
        kind, *parts = text.split(":")
        value = read_float(parts[0]) if parts else 0.0
        adds, zeroes, opposite = (flag in parts for flag in _FLAGS)
        shift = int(text.partition(":shift=")[2] or 0)
        return cls(cast(StepKind, kind), value, adds, zeroes, opposite, shift)

    def rescaled(self, ops: Algebra[V], scores: V) -> V:
        """The scores after `times`, `floor`, `ceiling` or `cap`."""
        value = ops.floats(self.value)
        if self.kind == "floor":  # Some hosts' maximum drops a NaN.
            return ops.apply("where", ops.apply("less", scores, value), value, scores)
        if self.kind == "ceiling":
            return ops.apply("where", ops.apply("less", value, scores), value, scores)
        if self.kind == "cap":
            scores = ops.apply("tanh", ops.apply("div", scores, value))
        return ops.apply("mul", scores, value)

    def masked(self, ops: Algebra[V], mask: V, scores: V) -> V:
        value = ops.floats(self.value)
        if self.adds:
            return ops.apply("add", scores, self.choose(ops, mask, value, ops.floats(0)))
        return self.choose(ops, mask, value, scores)

    def choose(self, ops: Algebra[V], mask: V, hidden: V, shown: V) -> V:
        choices = (shown, hidden) if self.kind == "keep" else (hidden, shown)
        return ops.apply("where", mask, *choices)

    def hidden_keys(self, ops: Algebra[V], scores: V) -> V:
        """A (queries, keys) mask that is true where this causal step hides a score."""
        sizes = ops.shape(scores)
        queries, keys = ops.item(sizes, 2), ops.item(sizes, 3)
        last_seen = ops.range(queries)
        if self.kind == "causal-end":
            last_seen = ops.apply("add", last_seen, ops.apply("sub", keys, queries))
        if self.is_window:
            last_seen = ops.apply("add", last_seen, ops.integers([self.shift + self.opposite]))
        sides = [ops.unsqueeze(last_seen, (1,)), ops.range(keys)]
        return ops.apply("less", *(sides[::-1] if self.opposite else sides))


@dataclass(frozen=True)
class Attention(TaggedOp):
    """The inputs are the one to three that q, k and v name, then one for each step that takes one.

    Query head h reads key and value head h // (heads // kv_heads). A batch of 1 broadcasts, and so
    does a step's input, whose rank is at most 4. A single query broadcasts against the rows of the
    steps' inputs; to a causal step it is still the only one. The output is (batch, queries, heads *
    value_size) or another `out` order. The softmax of a row with NaN, with +inf or with only -inf
    is NaN: `nan-to-zero` makes all those rows' probabilities 0, and `empty-to-zero` only the last
    kind's. The runtime may round the operands of both products to `precision`; the body never does.
    """

    kind: ClassVar[str] = "attention"

    heads: int
    kv_heads: int
    size: int
    value_size: int
    q: Heads
    k: Heads
    v: Heads
    out: Order = "blw"
    scale: float = 1.0
    steps: tuple[Step, ...] = ()
    softmax: Softmax = "plain"
    precision: str = "f32"

    @property
    def version(self) -> int:
        has_new_step = any(step.is_window or step.kind == "ceiling" for step in self.steps)
        is_new = (
            self.precision != "f32" or has_new_step or len(self.steps) > _MAX_STEPS_IN_VERSION_3
        )
        return 4 if is_new else 3

    @property
    def operand_count(self) -> int:
        """How many inputs hold q, k and v."""
        return 1 + max(self.q.input, self.k.input, self.v.input)

    @property
    def fields(self) -> Fields:
        return super().fields | {
            "q": self.q.write(self.size),
            "k": self.k.write(self.size),
            "v": self.v.write(self.value_size),
            "steps": "+".join(step.write() for step in self.steps) or None,
            "precision": None if self.precision == "f32" else self.precision,
        }

    @property
    def inputs(self) -> Mapping[str, str]:
        inputs = {f"x{index}": "float32" for index in range(self.operand_count)}
        for index, step in enumerate(self.steps):
            if step.takes_input:
                inputs[f"{step.kind}{index}"] = "float32" if step.kind == "bias" else "bool"
        return inputs

    def body(self, ops: Algebra[V], inputs: Sequence[V]) -> V:
        """In ONNX, a causal step needs opset 11, and other masks and softmaxes need opset 9."""
        q = self.q.view(ops, inputs, self.heads, self.size)
        k = self.k.view(ops, inputs, self.kv_heads, self.size)
        v = self.v.view(ops, inputs, self.kv_heads, self.value_size)
        if self.kv_heads != self.heads:
            shared = [head * self.kv_heads // self.heads for head in range(self.heads)]
            k, v = (ops.gather(each, ops.integers(shared), 1) for each in (k, v))
        scores = ops.matmul(q, ops.transpose(k, (0, 1, 3, 2)))
        scores = ops.apply("mul", scores, ops.floats(self.scale))
        y = ops.matmul(self._probabilities(ops, scores, iter(inputs[self.operand_count :])), v)
        if self.out == "bhld":
            return y
        y = ops.transpose(y, (0, 2, 1, 3) if self.out == "blw" else (2, 0, 1, 3))
        return ops.reshape_end(y, 2, (self.heads * self.value_size,), rank=4)

    def _probabilities(self, ops: Algebra[V], scores: V, inputs: Iterator[V]) -> V:
        zeroing, unmasked = [], scores  # a mask may add rows, which causal steps do not count
        for step in self.steps:
            if step.kind in ("times", "floor", "ceiling", "cap"):
                scores = step.rescaled(ops, scores)
            elif step.kind == "bias":
                scores = ops.apply("add", scores, next(inputs))
            else:
                mask = next(inputs) if step.takes_input else step.hidden_keys(ops, unmasked)
                scores = step.masked(ops, mask, scores)
                if step.zeroes:
                    zeroing.append(step.choose(ops, mask, ops.floats(0), ops.floats(1)))
        result = ops.softmax(scores)
        if self.softmax != "plain":
            if self.softmax == "nan-to-zero":
                void = ops.apply("is_nan", result)
            else:
                lowest = ops.floats(np.finfo(np.float32).min)
                void = ops.reduce("all", ops.apply("less", scores, lowest), -1)
            result = ops.apply("where", void, ops.floats(0), result)
        for factor in zeroing:
            result = ops.apply("mul", result, factor)
        return result

    @classmethod
    def from_fields(cls, fields: Mapping[str, str], /, **given: Any) -> Self:
        return super().from_fields(
            fields,
            q=Heads.read(fields["q"], int(fields["size"])),
            k=Heads.read(fields["k"], int(fields["size"])),
            v=Heads.read(fields["v"], int(fields["value-size"])),
            steps=tuple(map(Step.read, fields["steps"].split("+"))) if "steps" in fields else (),
            precision=fields.get("precision", "f32"),
        )
