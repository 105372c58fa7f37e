"""Attention: softmax(steps(scale * q @ k.T)) @ v for each head."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, Self, cast

from kpgemm._ops.heads import Heads, Order
from kpgemm._ops.tags import Fields, read_float, write_float, write_spec

StepKind = Literal["bias", "keep", "drop", "causal", "causal-end", "times", "floor", "cap"]
Softmax = Literal["plain", "nan-to-zero", "empty-to-zero"]
MAX_STEPS = 5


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
    cap         value * tanh(s / value)

    A hidden score becomes `value`, or with `adds` it becomes s + value. With `zeroes`, its
    probability is also multiplied by 0 after the softmax, as Keras does.
    """

    kind: StepKind
    value: float = 0.0
    adds: bool = False
    zeroes: bool = False

    @property
    def takes_input(self) -> bool:
        return self.kind in ("bias", "keep", "drop")

    def write(self) -> str:
        if self.kind == "bias":
            return self.kind
        flags = [flag for flag in ("adds", "zeroes") if getattr(self, flag)]
        return ":".join([self.kind, write_float(self.value), *flags])

    @classmethod
    def read(cls, text: str) -> Self:
        kind, *parts = text.split(":")
        value = read_float(parts[0]) if parts else 0.0
        return cls(cast(StepKind, kind), value, "adds" in parts, "zeroes" in parts)


@dataclass(frozen=True)
class Attention:
    """The inputs are the one to three that q, k and v name, then one for each step that takes one.

    Query head h reads key and value head h // (heads // kv_heads). A batch of 1 broadcasts, and so
    does a step's input, whose rank is at most 4. A single query broadcasts against the rows of the
    steps' inputs; to a causal step it is still the only one. The output is (batch, queries, heads *
    value_size) or another `out` order. The softmax of a row with NaN, with +inf or with only -inf
    is NaN: `nan-to-zero` makes all those rows' probabilities 0, and `empty-to-zero` only the last
    kind's.
    """

    kind: ClassVar[str] = "attention"
    version: ClassVar[int] = 3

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

    @property
    def operand_count(self) -> int:
        """How many inputs hold q, k and v."""
        return 1 + max(self.q.input, self.k.input, self.v.input)

    @property
    def tags(self) -> Mapping[str, str]:
        fields: Fields = {
            "heads": self.heads,
            "kv-heads": self.kv_heads,
            "size": self.size,
            "value-size": self.value_size,
            "q": self.q.write(self.size),
            "k": self.k.write(self.size),
            "v": self.v.write(self.value_size),
            "out": self.out,
            "scale": write_float(self.scale),
            "steps": "+".join(step.write() for step in self.steps) or None,
            "softmax": self.softmax,
        }
        return {"spec": write_spec(self.kind, fields)}

    @property
    def inputs(self) -> Mapping[str, str]:
        inputs = {f"x{index}": "float32" for index in range(self.operand_count)}
        for index, step in enumerate(self.steps):
            if step.takes_input:
                inputs[f"{step.kind}{index}"] = "float32" if step.kind == "bias" else "bool"
        return inputs

    @classmethod
    def from_fields(cls, fields: Mapping[str, str]) -> Self:
        size, value_size = int(fields["size"]), int(fields["value-size"])
        return cls(
            int(fields["heads"]),
            int(fields["kv-heads"]),
            size,
            value_size,
            Heads.read(fields["q"], size),
            Heads.read(fields["k"], size),
            Heads.read(fields["v"], value_size),
            cast(Order, fields["out"]),
            read_float(fields["scale"]),
            tuple(map(Step.read, fields["steps"].split("+"))) if "steps" in fields else (),
            cast(Softmax, fields["softmax"]),
        )
